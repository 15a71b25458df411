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
    summarize(folder.path(), &object! { "run_id" => "run", "passes" => 1, "case_ids" => case_ids })
}

fn context(scope: Scope, probes_right: usize) -> Context {
    Context {
        suite_name: "my-cases".into(),
        suite_fingerprint: "0123456789abcdef".into(),
        scope,
        self_judged: true,
        judge_probes: Some((probes_right, 6)),
        notices: vec!["Two replies were cut.".into()],
        throughput: vec![("candidate".into(), "90 tokens/s".into())],
        generated_at: "2026-02-10 09:30".into(),
    }
}

#[test]
fn the_headline_carries_its_scope_and_its_caveats() {
    let figures = "pass^1: 1/8 (12%); gates only: 2/8 (25%); unscored trials: 6";
    for render in [markdown, terminal] {
        for (scope, probes_right, headline) in [
            (Scope::Official, 6, format!("IndicBankBench {figures}\n")),
            (Scope::Subset { of: 54 }, 5, format!("Subset {figures}; unreliable judge\n")),
            (Scope::Starter { of: 8 }, 6, format!("Starter suite {figures}\n")),
            (Scope::Starter { of: 24 }, 6, format!("Starter suite subset {figures}\n")),
        ] {
            let report = render(&summary(), &context(scope, probes_right));
            for part in
                [&headline, "my-cases, fingerprint 0123456789ab", "judged itself", "were cut", "90 tokens/s"]
            {
                assert!(report.contains(part), "{part} is not in\n{report}");
            }
            assert!(!report.contains("by domain") && !report.contains("avg@"));
        }
    }
}

#[test]
fn labels_stay_text_and_columns_line_up() {
    let (summary, context) = (summary(), context(Scope::Official, 6));
    assert!(markdown(&summary, &context).contains(r"| \<b\>\| \[2J | 0 | 1 | 0% |"));
    let table =
        "  axis      passed  cases  rate\n  <b>| [2J       0      1    0%\n  plain          1      1  100%\n";
    assert!(terminal(&summary, &context).contains(table));
}
