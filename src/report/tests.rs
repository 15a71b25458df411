use super::*;
use crate::metrics::summarize;
use crate::pyjson::{Value, object};
use crate::store::{RunFolder, TrialKey};

/// Eight cases and one pass: one passed, one failed at the judge, six are unscored.
fn summary() -> Summary {
    let results = tempfile::tempdir().unwrap();
    let folder = RunFolder::open(results.path(), "run", false).unwrap();
    for (case_id, verdict, axis) in [("a", "PASS", "plain"), ("b", "FAIL", "<b>|\u{1b}[2J")] {
        let checks = object! { "A1" => object! { "ok" => true } };
        let score =
            object! { "verdict" => verdict, "fail_reason" => "R", "axis" => axis, "checks" => checks };
        folder.save_score(TrialKey { case_id, pass: 1 }, score, "", Value::Null).unwrap();
    }
    let case_ids: Value = ('a'..='h').map(String::from).collect();
    let ours = object! { "suite" => object! { "name" => "my-cases", "fingerprint" => "0123456789abcdef" } };
    summarize(
        folder.path(),
        &object! { "run_id" => "run", "passes" => 1, "case_ids" => case_ids, "ibb_local" => ours },
    )
}

fn outline(scope: Scope, probes_right: usize) -> Outline {
    let context = Context {
        scope,
        self_judged: true,
        judge_probes: Some((probes_right, 6)),
        notices: vec!["Two replies were cut.".into()],
        throughput: vec![("candidate", "90 tokens/s".into())],
        agreement: None,
        generated_at: "2026-02-10 09:30".into(),
    };
    Subject { folder: PathBuf::new(), summary: summary(), context, suite: None }.outline()
}

#[test]
fn the_headline_carries_its_scope_and_its_caveats() {
    let figures = "pass^1: 1/8 (12%), 95% interval 2.2% to 47.1%; gates only: 2/8 (25%); unscored trials: 6";
    for render in [Outline::markdown, Outline::terminal] {
        for (scope, probes_right, headline) in [
            (Scope::Official, 6, format!("IndicBankBench {figures}\n")),
            (Scope::Subset { of: 54 }, 5, format!("Subset {figures}; unreliable judge\n")),
            (Scope::Starter { of: 8 }, 6, format!("Starter suite {figures}\n")),
            (Scope::Starter { of: 24 }, 6, format!("Starter suite subset {figures}\n")),
        ] {
            let report = render(&outline(scope, probes_right));
            for part in [
                &headline,
                "my-cases, fingerprint 0123456789ab",
                "judged itself",
                "were cut",
                "90 tokens/s",
                "12%, 6 unscored",
            ] {
                assert!(report.contains(part), "{part} is not in\n{report}");
            }
            assert!(!report.contains("by domain") && !report.contains("avg@"));
        }
    }
}

#[test]
fn labels_stay_text_and_columns_line_up() {
    let outline = outline(Scope::Official, 6);
    assert!(outline.markdown().contains(r"| \<b\>\| \[2J | 0 | 1 | 0% |"));
    let table = "  axis      passed  cases  rate     95% interval\n  <b>| [2J       0      1    0%    0.0% to 79.3%\n";
    assert!(outline.terminal().contains(table));
    assert_eq!(
        printable("a\u{1b}[2J\r\u{202e}\u{9b}\nशेष\u{200d}"),
        "a\\u001b[2J\\u000d\\u202e\\u009b\nशेष\u{200d}"
    );
}
