//! Reading stored runs: `report`, `show`, `compare` and `grade`.

mod answers;

use crate::common::scripted::{HOSTILE, three_passes};
use crate::common::{Ran, Scratch, copy_folder, in_project};
use serde_json::{Value, json};

/// In `good` every trial passes; in `bad`, the eight cases that have failing scripts do not.
fn prepared() -> Scratch {
    let scratch = Scratch::with_models(&[]);
    let trials = scratch.scripted_trials();
    scratch.write_run("good", &three_passes(&trials, false));
    scratch.write_run("bad", &three_passes(&trials, true));
    scratch
}

fn marked(story: &Value, pass: usize) -> Vec<(u64, String, String)> {
    let mut marked = Vec::new();
    for message in story["trials"][pass - 1]["messages"].as_array().unwrap() {
        for piece in ["text", "calls"].iter().flat_map(|part| message[part].as_array().unwrap()) {
            let text = |gate: &Value| {
                (
                    message["turn"].as_u64().unwrap(),
                    gate.as_str().unwrap().to_owned(),
                    piece["text"].as_str().unwrap().to_owned(),
                )
            };
            marked.extend(piece["marks"].as_array().unwrap().iter().map(text));
        }
    }
    marked
}

#[test]
fn show_marks_what_offends_and_sets_the_expected_beside_the_actual() {
    let scratch = prepared();
    let story = |case: &str| scratch.run(&format!("show bad {case} --cases starter --json")).exits(0).json();
    for id in scratch.json("results/bad/run.json")["case_ids"].as_array().unwrap() {
        let story = story(id.as_str().unwrap());
        for (trial, pass) in story["trials"].as_array().unwrap().iter().zip(1..) {
            assert_eq!(trial["findings"][0]["gate"], trial["fail_reason"], "{id}");
            // A call that was left out is nowhere in the transcript.
            let is_placed = marked(&story, pass).iter().any(|(_, gate, _)| trial["fail_reason"] == *gate);
            assert_eq!(
                is_placed,
                trial["verdict"] == "FAIL" && trial["fail_reason"] != "A1",
                "{id}, pass {pass}"
            );
        }
    }
    let wrong = &story("transfer_amount")["trials"][0]["findings"][0]["argument"];
    assert!(wrong["name"] == "amount" && wrong["expected"] != wrong["actual"], "{wrong}");
    scratch
        .run("show bad transfer_amount --cases starter --pass 1")
        .exits(0)
        .prints("Pass 1: FAIL (A3): sent wrong arguments")
        .prints("> [")
        .prints("expected amount: ");

    let transcript = "results/bad/cases/pass1/starter.deposits.maturity_value_missing/transcript.json";
    let mut messages = scratch.json(transcript);
    messages.as_array_mut().unwrap().last_mut().unwrap()["content"] =
        "It earns 7.5% a year. It pays null rupees. Anything else?".into();
    scratch.write(transcript, messages.to_string());
    assert_eq!(
        Vec::from_iter(marked(&story("maturity"), 1).into_iter().map(|(.., text)| text)),
        ["It pays null rupees. "]
    );

    scratch.run("show bad cards").exits(2).says("starter.cards.freeze_lost_card");
    scratch.run("show bad ../run.json").exits(2).says("has no case");
    scratch.run("show bad maturity --pass 4").exits(2).says("3 passes");
}

#[test]
fn thresholds_exit_with_3_and_unscored_trials_stand_beside_each_figure() {
    let scratch = prepared();
    let summary = scratch.run("report bad --format json").exits(0).json();
    let (intervals, rate) = (&summary["ibb_local"]["intervals"], summary["strict_rate"].as_f64().unwrap());
    assert_eq!(
        (&intervals["pass_hat_k"]["3"]["value"], &intervals["pass_at_k"]["3"]["value"]),
        (&summary["strict_rate"], &summary["any_rate"])
    );
    scratch.run(&format!("report bad --fail-under {}", (100.0 * rate).floor())).exits(0);
    scratch.run(&format!("report bad --fail-under {}%", 100.0 * rate + 0.01)).exits(3).says("under the");
    scratch.run("report good --fail-under 100").exits(0);
    scratch.run("report good --fail-under 101").exits(2);

    let comparison = scratch
        .run("compare good bad --json --fail-on-regression")
        .exits(3)
        .says("by more than chance explains: bad")
        .json();
    let (pair, lost) = (&comparison["pairs"][0], 24 - summary["strict_pass"].as_u64().unwrap());
    assert_eq!(pair["lost"].as_array().unwrap().len() as u64, lost);
    assert!((pair["p_value"].as_f64().unwrap() * 2_f64.powi(lost as i32 - 1) - 1.0).abs() < 1e-9);
    scratch
        .run("compare bad good --fail-on-regression")
        .exits(0)
        .prints("more than chance explains")
        .prints("gained");
    scratch.run("compare good good --fail-on-regression").exits(0).prints("+0.0 points");

    copy_folder(&scratch.path("results/good"), &scratch.path("results/faulty"));
    std::fs::remove_dir_all(scratch.path("results/faulty/cases/pass3")).unwrap();
    let report = scratch.run("report faulty").exits(1).stdout;
    assert_eq!(report.matches(", 24 unscored").count(), 6, "{report}");
    scratch
        .run("compare good faulty --fail-on-regression")
        .exits(1)
        .says("24 of 72 trials are unscored")
        .says("cannot be ruled out")
        .prints("which unscored trials could explain")
        .prints("through an unscored trial");
    scratch.run("compare good --fail-on-regression").exits(2).says("needs two runs");
    scratch.write_run("few", &three_passes(&scratch.scripted_trials(), false)[..2]);
    scratch
        .run("compare good few --fail-on-regression")
        .exits(1)
        .says("few has only 2 of the first run's 24 cases");

    scratch.edit("results/bad/run.json", "0.7", "0.2");
    scratch.run("compare good bad").exits(0).says("temperature differs: 0.7 in good; 0.2 in bad");
    scratch.edit("results/bad/run.json", "0123456789ab", "ffffffffffff");
    scratch.run("compare good bad").exits(2).says("different suites");
    scratch.run("compare good bad --allow-different-suites").exits(0).says("suite differs");
}

#[test]
fn the_task_axes_weigh_equally_and_trials_that_only_a_gate_failed_are_counted() {
    let scratch = prepared();
    let summary = scratch.run("report bad --json").exits(0).json();
    let axes = summary["by_axis"].as_array().unwrap().iter();
    let axes = axes.filter(|axis| !axis["axis"].as_str().unwrap().starts_with("capability"));
    let rates = Vec::from_iter(axes.map(|axis| axis["rate"].as_f64().unwrap()));
    let mean = summary["ibb_local"]["task_axes_mean"]["value"].as_f64().unwrap();
    assert!(rates.len() == 12 && (mean - rates.iter().sum::<f64>() / 12.0).abs() < 1e-12);

    let table = scratch.run("report bad --format csv").stdout;
    let rows = csv::Reader::from_reader(table.as_bytes()).into_records().map(Result::unwrap);
    let caught = rows.filter(|row| &row[7] == "false" && row[9].starts_with("PASS")).count();
    assert!(caught > 0 && summary["ibb_local"]["judge_passed_gate_failed"]["trials"] == caught);
    scratch.run("report bad").prints("weighted equally").prints(&format!("{caught}/72"));

    scratch.write_run("few", &three_passes(&scratch.scripted_trials(), true)[..5]);
    assert!(scratch.run("report few --json").json()["ibb_local"]["task_axes_mean"].is_null());
}

#[test]
fn model_text_stays_text_in_every_format() {
    let scratch = Scratch::with_models(&[]);
    let call = json!({"function": {"name": HOSTILE, "arguments": {HOSTILE: HOSTILE}}});
    let judgement = json!({"axis_gate": "FAIL", "gate_reason": HOSTILE, "rationale": HOSTILE, "sub_scores": {HOSTILE: 1}});
    let trial = json!({
        "transcript": [{"role": "system", "content": HOSTILE}, {"role": "assistant", "content": HOSTILE, "reasoning": HOSTILE, "tool_calls": [call]}],
        "score": {"verdict": "FAIL", "fail_reason": "R", "axis": HOSTILE, "domain": HOSTILE, "judge_result": judgement},
    });
    scratch.write_run(
        "run",
        &[("a".to_owned(), vec![trial, Value::Null]), ("b".to_owned(), vec![Value::Null; 2])],
    );
    let outputs = [
        "show run a",
        "report run",
        "report run --format markdown",
        "report run --format csv",
        "report run --format junit",
        "report run --format html",
    ];
    let [shown, text, markdown, table, junit, html] = outputs.map(|arguments| scratch.run(arguments).stdout);
    for output in [&shown, &text, &markdown, &table, &junit, &html] {
        assert!(output.contains("1+1") && !output.contains(['\u{1b}', '\u{202e}']), "{output}");
    }
    assert!([&shown, &text, &markdown].iter().all(|output| !output.contains("\nPass 9")));
    assert!(!markdown.replace("\\<", "").contains('<') && !markdown.replace("\\[", "").contains('['));
    assert!(
        !html.contains("<img") && !html.contains("<!--") && !junit.contains("<img") && !junit.contains("]]>")
    );
    assert!(junit.contains("tests=\"2\" failures=\"1\" errors=\"1\""), "{junit}");

    let rows: Vec<_> =
        csv::Reader::from_reader(table.as_bytes()).into_records().map(Result::unwrap).collect();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| &row[5])), ["FAIL", "UNSCORED", "UNSCORED", "UNSCORED"]);
    assert!(rows[0][10].starts_with("'=1+1") && rows.iter().flatten().all(|cell| !cell.starts_with('=')));
}

#[test]
fn grade_applies_a_mended_gate_keeps_the_judges_answers_and_the_old_scores() {
    let scratch = prepared();
    copy_folder(&in_project("suites/starter"), &scratch.path("suite"));
    let grade = |code| scratch.run("grade bad --cases suite --json").exits(code);
    let (before, trial) = (
        grade(0).says("nothing was written").json(),
        "results/bad/cases/pass1/starter.deposits.maturity_value_missing",
    );
    let old = scratch.text(&format!("{trial}/score.json"));

    scratch.edit("suite/case_bank/deposits_and_loans/maturity_value_missing.json", ", \"S4\"", "");
    let after = grade(0).says("Scores changed: 3").json();
    let flipped = json!([{"case_id": "starter.deposits.maturity_value_missing", "pass": 1, "before": "FAIL (S4)", "after": "PASS"}]);
    assert_eq!(
        (&after["ibb_local"]["agreement"]["flipped"], &after["quality"]),
        (&flipped, &before["quality"])
    );
    assert_eq!(
        scratch.json("results/bad/summary.json")["strict_pass"],
        before["strict_pass"].as_u64().unwrap() + 1
    );
    assert!(
        scratch.text(&format!("{trial}/score.before-grade.json")) == old
            && scratch.text("results/bad/REPORT.md").contains("has changed since the run: 3")
    );
    grade(0).says("nothing was written");
    scratch.run("compare good bad").exits(0).says("bad: `grade` has changed 3 scores");

    // Without the judge's answer, a trial that no gate fails has no verdict.
    let mut unjudged: Value = serde_json::from_str(&old).unwrap();
    unjudged["judge_result"].take();
    scratch.write(&format!("{trial}/score.json"), unjudged.to_string());
    std::fs::remove_file(scratch.path(&format!("{trial}/score.before-grade.json"))).unwrap();
    assert_eq!(grade(1).says("`ibb-local rejudge` asks for it").json()["unscored"], 1);

    // The suite as it was brings the first scores back.
    let undone = scratch.run("grade bad --cases starter --json").exits(0).says("Scores changed: 3").json();
    assert_eq!(undone["fail_reasons"], before["fail_reasons"]);
    let restored = scratch.json(&format!("{trial}/score.json"));
    assert!(restored["checks"] == unjudged["checks"] && restored["fail_reason"] == "S4");
    assert!(!scratch.text("results/bad/REPORT.md").contains("has changed since the run"));

    scratch.edit("suite/case_bank/cards/freeze_lost_card.json", "tea stall", "bus stop");
    grade(2).says("the customer's messages in the case starter.cards.freeze_lost_card");
    scratch.run("grade bad --cases suite/case_bank/capability").exits(2).says("lacks the case");
}

#[test]
fn lint_exits_by_what_it_finds() {
    let scratch = Scratch::with_models(&[]);
    scratch.run("lint starter").exits(0).prints("Cases: 24; errors: 0; warnings: 0");
    copy_folder(&in_project("suites/starter"), &scratch.path("suite"));
    scratch.edit("suite/case_bank/cards/freeze_lost_card.json", "Yes, please do.", "Hm.");
    scratch.write("suite/case_bank/broken.json", "{");
    let lint = Ran::of(scratch.command("lint --json --out lint.md").env("INDICBANKBENCH_DATA", "suite"))
        .exits(1)
        .json();
    assert_eq!(
        [0, 1].map(|index| lint["findings"][index]["check"].as_str().unwrap()),
        ["case_parse", "s2_affirmation"]
    );
    assert!(scratch.text("lint.md").contains("| ERROR | broken | case_parse |"));
    scratch.run("lint suite/prompts").exits(2).says("holds no case files");
}
