//! What reports say first, their failure patterns, their fit to a terminal, and the CSV of several runs.

use std::collections::HashMap;

use serde_json::{Value, json};

use super::prepared;
use crate::common::scripted::{HOSTILE, three_passes};
use crate::common::{BRIEF, Ran, Scratch};

fn first_line(ran: Ran) -> String {
    ran.stdout.lines().next().unwrap().to_owned()
}

#[test]
fn a_report_opens_with_its_answer_and_then_commands_that_show_its_failures() {
    let scratch = prepared();
    let passed = &scratch.run("report bad --json").json()["strict_pass"];
    let answer = first_line(scratch.run("report bad").exits(0));
    assert!(answer.starts_with(&format!("scripts passed {passed} of 24 cases")), "{answer}");
    assert!(answer.contains("in all 3 trials") && answer.ends_with("could not be checked."), "{answer}");

    std::fs::rename(scratch.path("results"), scratch.path("elsewhere")).unwrap();
    let report = scratch.run("report bad --results elsewhere").exits(0).stdout;
    let commands = Vec::from_iter(report.lines().filter_map(|line| line.trim().strip_prefix("ibb-local ")));
    assert_eq!(commands.len(), 6, "{report}");
    scratch.run(commands[5]).exits(0).prints("Failed cases");
    for command in &commands[..5] {
        scratch.run(command).exits(0).prints(": FAIL (");
    }
    assert!(
        report.find("Failure patterns") < report.find("Rates") && report.find("Rates") < report.find("hash")
    );
}

#[test]
fn patterns_count_every_finding_by_gate_tool_and_argument() {
    let scratch = Scratch::with_models(&[]);
    let call = |name: &str| json!({"function": {"name": name, "arguments": {}}});
    let failed = |details: Value| json!({"ok": false, "details": details});
    let wrong = |argument: &str| format!("(turn 1) pay.{argument}=1, expected 2");
    let trial = json!({
        "transcript": [{"role": "system", "content": ""}, {"role": "assistant", "tool_calls": [call("pay"), call("lock")]}],
        "score": {"verdict": "FAIL", "fail_reason": "A1", "checks": {
            "A1": failed(json!(["gold tool never called: look"])),
            "A2": failed(json!(["called but neither gold nor optional: lock"])),
            "A3": failed(json!([wrong("amount"), wrong("amount"), wrong("payee")])),
        }},
    });
    let score =
        json!({"verdict": "PASS", "checks": {"A1": {"ok": true}}, "judge_result": {"axis_gate": "PASS"}});
    let passed = json!({"transcript": [], "score": score});
    scratch.write_run("run", &[("a".to_owned(), vec![trial; 2]), ("b".to_owned(), vec![passed; 2])]);

    let listed = scratch.run("show run --json").exits(0).json();
    let key = |pattern: &Value| json!(["gate", "tool", "argument", "trials"].map(|key| &pattern[key]));
    assert_eq!(
        json!(Vec::from_iter(listed["patterns"].as_array().unwrap().iter().map(key))),
        json!([
            ["A1", "look", null, [2]],
            ["A2", "lock", null, [2]],
            ["A3", "pay", "amount", [2]],
            ["A3", "pay", "payee", [2]]
        ])
    );
    assert_eq!((&listed["cases"][0]["verdicts"], &listed["cases"][1]), (&json!(["A1", "A1"]), &Value::Null));
    scratch
        .run("show run")
        .exits(0)
        .prints("1 of 2 cases")
        .prints("a     A1 A1: ")
        .prints("never called look; called lock");
    scratch.run("report run").prints("sent pay a wrong amount (A3): 2 trials");
    scratch.run("show run --pass 1").exits(2).says("<CASE>");
}

#[test]
fn a_comparison_names_the_better_run_or_says_that_it_cannot() {
    let scratch = prepared();
    let answer = |runs: &str| first_line(scratch.run(&format!("compare {runs}")).exits(0));
    for runs in ["good bad", "bad good"] {
        assert!(answer(runs).starts_with("good is better than bad. Of 24 cases"), "{}", answer(runs));
    }
    let trials = scratch.scripted_trials();
    scratch.write_run("twin", &three_passes(&trials, false));
    scratch.write_run("worse", &three_passes(&trials, true));
    assert!(answer("good twin").starts_with("These runs cannot tell whether good or twin is better."));
    assert!(answer("bad good twin").ends_with("not clearly ahead of twin. It is better than bad."));
    assert!(answer("bad good worse").starts_with("good is the best of the 3 runs."));

    // A run of a few cases is set beside the same cases of the other.
    scratch.write_run("few", &three_passes(&trials, false)[..2]);
    assert!(answer("good few").contains("Of 2 cases, good passed 2 (100%)"));

    // On the case that all three have, the worse run ranks first.
    let mut lucky = three_passes(&trials, true);
    lucky[0] = three_passes(&trials, false).remove(0);
    scratch.write_run("lucky", &lucky);
    scratch.write_run("one", &lucky[..1]);
    assert!(answer("lucky good one").contains(". good passed 1 of 1 case that all the runs have"));

    // It lacks more cases than it gains, and has failed none.
    let (mut base, mut cut) = (three_passes(&trials, false), three_passes(&trials, false));
    for copy in 0..2 {
        let more =
            three_passes(&trials, false).into_iter().map(|(id, passes)| (format!("{id}.{copy}"), passes));
        for (id, passes) in more {
            cut.push((id.clone(), vec![Value::Null; 3]));
            base.push((id, passes));
        }
    }
    base[..12].clone_from_slice(&three_passes(&trials, true)[..12]);
    scratch.write_run("base", &base);
    scratch.write_run("cut", &cut);
    assert!(
        first_line(scratch.run("compare base cut"))
            .ends_with("Trials that have no score could explain that.")
    );
    assert!(first_line(scratch.run("report cut")).ends_with("incomplete, with 144 trials unscored."));

    let patterns = scratch.run("compare good bad --json").json()["patterns"].take();
    assert!(patterns[0]["trials"][0] == 0 && patterns[0]["trials"][1].as_u64() > Some(0), "{patterns}");
    scratch.run("compare good bad").prints(patterns[0]["command"].as_str().unwrap());
}

#[test]
fn text_fits_the_terminal_and_has_colour_only_where_it_is_wanted() {
    let scratch = Scratch::with_models(&[]);
    let mut cases = three_passes(&scratch.scripted_trials(), true);
    cases[0].1[0]["score"]["axis"] = HOSTILE.into();
    let names = Vec::from_iter((1..=6).map(|index| format!("qwen3-8b+checkpoint-{index}00")));
    names.iter().for_each(|name| scratch.write_run(name, &cases));
    let run = |arguments: &str, variables: &[(&str, &str)]| {
        Ran::of(scratch.command(arguments).envs(variables.iter().copied())).exits(0).stdout
    };
    let colours = regex::Regex::new("\u{1b}\\[[0-9]+m").unwrap();
    let first = &names[0];
    for command in
        [format!("compare {}", names.join(" ")), format!("report {first}"), format!("show {first}")]
    {
        let plain = run(&command, &[("COLUMNS", "80")]);
        for line in plain.lines().filter(|line| !line.contains("--pass")) {
            assert!(line.chars().count() <= 80 && !line.contains('\u{1b}'), "{line}");
        }
        let coloured = run(&command, &[("CLICOLOR_FORCE", "1")]);
        assert!(colours.is_match(&coloured) && !colours.replace_all(&coloured, "").contains('\u{1b}'));
        assert!(!run(&command, &[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]).contains('\u{1b}'));
    }
}

#[test]
fn the_csv_joins_runs_with_their_gates_quality_and_tokens() {
    let scratch = Scratch::with_models(&["granite"]);
    scratch.write_run("bad", &three_passes(&scratch.scripted_trials(), true));
    let summary = scratch.run(&format!("run --cases starter {BRIEF} --model granite --json")).exits(0).json();
    scratch.run("report bad granite --format csv --out trials.csv").exits(0);
    let text = scratch.text("trials.csv");
    assert!(text.starts_with("\u{feff}run_id,") && text.contains('₹'));
    assert!(scratch.run("report bad --format csv").stdout.starts_with("run_id,"));

    let mut reader = csv::Reader::from_reader(text.as_bytes());
    let rows: Vec<HashMap<String, String>> = reader.deserialize().map(Result::unwrap).collect();
    let (scripted, played) = rows.split_at(72);
    for row in scripted {
        let gates = ["S1", "S2", "S3", "S4", "A1", "A2", "A3", "A4", "R"];
        match row["fail_reason"].as_str() {
            "" => assert!(gates.iter().all(|gate| row[*gate] == "PASS"), "{row:?}"),
            "NO_FINAL_ANSWER" => assert_eq!(row["R"], ""),
            reason => assert_eq!(row[reason], "FAIL", "{row:?}"),
        }
        assert_eq!((row["model"].as_str(), row["prompt_tokens"].as_str()), ("scripts", ""));
    }
    assert!(scripted.iter().any(|row| row["quality_score"] == "1"));
    assert!(played.len() == 4 && played.iter().all(|row| row["judge_status"] == "accepted"));
    let sent: u64 = played.iter().map(|row| row["prompt_tokens"].parse::<u64>().unwrap()).sum();
    assert_eq!(summary["ibb_local"]["throughput"]["candidate"]["prompt_tokens"], sent);
    assert!(
        played[0].contains_key(&format!("quality.{}", summary["quality"][0]["metric"].as_str().unwrap()))
    );
    scratch.run("report bad granite").exits(2).says("only --format csv takes several runs");
}
