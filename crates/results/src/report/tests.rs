use ibb_pyjson::{Value, object};
use serde_json::json;

use super::figures::{fraction, interval, percent_below, rounded_or};
use super::*;
use crate::metrics::{Estimate, Share};
use crate::record::{Fitness, Identity, RunRecord, Scope, SuiteRecord};
use crate::store::{RunFolder, ScoreNotes, TrialKey};

/// Eight cases and one pass: one passed, one failed at the judge, six are unscored.
fn outline(scope: Scope, of: usize, fit: bool, edit: impl FnOnce(&mut RunRecord)) -> Outline {
    let results = tempfile::tempdir().unwrap();
    let folder = RunFolder::open(results.path(), "run", false).unwrap();
    for (case_id, verdict, axis) in [("a", "PASS", "plain"), ("b", "FAIL", "<b>|\u{1b}[2J")] {
        let checks = object! { "A1" => object! { "ok" => true } };
        let score: Value =
            object! { "verdict" => verdict, "fail_reason" => "R", "axis" => axis, "checks" => checks };
        folder.save_score(TrialKey { case_id, pass: 1 }, score, "", None).unwrap();
    }
    let mut record =
        RunRecord { passes: 1, case_ids: ('a'..='h').map(String::from).collect(), ..RunRecord::default() };
    let local = record.ibb_local_mut();
    let (name, fingerprint) = ("my-cases/case_bank".to_owned(), "0123456789abcdef".to_owned());
    local.suite = SuiteRecord { name, fingerprint, n_cases: of, scope, ..SuiteRecord::default() };
    local.score = Some(Identity::default().with(&json!({ "weights_sha256": ["0a"] })));
    local.judge_probes = Some(Fitness { fit, fingerprint: Some(String::new()), ..Fitness::default() });
    (local.self_judged, local.warnings.identical_passes) = (true, true);
    (local.throughput.candidate.prompt_tokens, local.throughput.candidate.generated_tokens) = (1, 90);
    local.throughput.candidate.seconds = 1.0;
    edit(&mut record);
    RunReport::read(folder.path(), record).outline()
}

#[test]
fn the_headline_carries_its_scope_and_its_caveats() {
    let figures = "pass^1: 1/8 (12%), 95% interval 2.2% to 47.1%; gates only: 2/8 (25%); unscored trials: 6";
    for render in [Outline::markdown, |outline: &Outline| outline.terminal(None)] {
        for (scope, of, name) in [
            (Scope::Official, 8, "IndicBankBench"),
            (Scope::Unverified, 8, "Unverified copy of the official suite,"),
            (Scope::Local, 8, "Local suite \"my-cases\""),
            (Scope::Subset, 54, "Subset"),
            (Scope::Starter, 8, "Starter suite"),
            (Scope::Starter, 24, "Starter suite subset"),
        ] {
            let report = render(&outline(scope, of, true, |_| ()));
            for part in [
                &format!("{name} {figures}\n"),
                "my-cases, fingerprint 0123456789ab",
                "judged itself",
                "passes of a case identical",
                "90 tokens/s",
                "12%, 6 unscored",
            ] {
                assert!(report.contains(part), "{part} is not in\n{report}");
            }
            assert!(!report.contains("by domain") && !report.contains("avg@"));
            assert_eq!(report.contains("IndicBankBench pass"), scope == Scope::Official);
        }
    }
}

#[test]
fn only_a_fit_or_accepted_judges_figure_leads() {
    let bound =
        "IndicBankBench pass^1: at most 8/8 (100%), 95% interval 67.6% to 100.0% (upper bound, gates only)";
    let unfit = outline(Scope::Official, 8, false, |_| ());
    assert_eq!(unfit.headline, format!("{bound}; by an unfit judge: 1/8 (12%); unscored trials: 6"));
    assert!(unfit.terminal(None).contains("phishing") && !unfit.terminal(None).contains("Rely on"));
    let absent = outline(Scope::Official, 8, false, RunRecord::remove_judge);
    assert!(absent.headline.starts_with(bound) && !absent.terminal(None).contains("12%"));
    let accepted =
        outline(Scope::Official, 8, false, |record| record.ibb_local_mut().accept_judge = true).headline;
    assert!(accepted.starts_with("IndicBankBench pass^1: 1/8") && accepted.ends_with("--accept-judge"));
}

#[test]
fn the_answer_says_which_model_on_what_how_good_and_how_far_to_trust_it() {
    let answer = |fit, edit: fn(&mut RunRecord)| {
        let named = |record: &mut RunRecord| {
            record.candidate_model = "/models/tiny".to_owned();
            edit(record);
        };
        outline(Scope::Official, 8, fit, named).answer.remove(0)
    };
    assert_eq!(
        answer(true, |_| ()),
        "tiny passed 1 of 8 cases (12%) in one trial each, on IndicBankBench. The judge that graded the replies passed its check. The run is incomplete, with 6 trials unscored."
    );
    let bound = "tiny passed at most 8 of 8 cases (100%) in one trial each, on IndicBankBench. That is an upper bound and not a score, since";
    assert!(answer(false, |_| ()).starts_with(&format!("{bound} the judge failed its check.")));
    assert!(
        answer(false, RunRecord::remove_judge)
            .starts_with(&format!("{bound} no judge has read the replies."))
    );
    // What an unfit judge objects to is no pattern.
    let patterns = [true, false].map(|fit| outline(Scope::Official, 8, fit, |_| ()).patterns.rows.len());
    assert_eq!(patterns, [1, 0]);
}

#[test]
fn scores_that_were_graded_against_other_cases_lose_the_official_name() {
    let results = tempfile::tempdir().unwrap();
    let folder = RunFolder::open(results.path(), "run", false).unwrap();
    let mut record = RunRecord { passes: 1, case_ids: vec!["a".to_owned()], ..RunRecord::default() };
    record.ibb_local_mut().suite =
        SuiteRecord { scope: Scope::Official, fingerprint: "0a".to_owned(), ..SuiteRecord::default() };
    for (suite, scope) in [("0a", Scope::Official), ("0b", Scope::Modified)] {
        let mut score = object! { "verdict" => "PASS" };
        ScoreNotes::add(&mut score, Default::default(), Some(suite.to_owned()));
        folder.save_score(TrialKey { case_id: "a", pass: 1 }, score, "", None).unwrap();
        assert_eq!(RunReport::read(folder.path(), record.clone()).scope(), scope);
    }
}

#[test]
fn nearly_all_is_not_printed_as_all_nor_nearly_none_as_none() {
    let of = |count, total| fraction(Share { count, total });
    assert_eq!(
        [of(796, 799), of(799, 799), of(795, 799)],
        ["796/799 (99.6%)", "799/799 (100%)", "795/799 (99%)"]
    );
    assert_eq!([of(1, 799), of(0, 799), of(1, 9000)], ["1/799 (0.1%)", "0/799 (0%)", "1/9000 (0.01%)"]);
    assert_eq!(interval(Estimate { value: 0.5, low: 0.0002, high: 0.9998 }), "0.02% to 99.98%");
    assert_eq!([rounded_or(100, 0.9975), rounded_or(44, 0.446)], ["99.8%", "44%"]);
    assert_eq!(percent_below(Share { count: 99_999, total: 100_000 }, 100.0).unwrap(), "99.99%");
}

#[test]
fn labels_stay_text_and_columns_line_up() {
    let outline = outline(Scope::Official, 8, true, |_| ());
    assert!(outline.markdown().contains(r"| \<b\>\| \[2J | 0 | 1 | 0% |"));
    let table = "  axis      passed  cases  rate     95% interval\n  <b>| [2J       0      1    0%    0.0% to 79.3%\n";
    assert!(outline.terminal(None).contains(table));
    assert_eq!(
        printable("a\u{1b}[2J\r\u{202e}\u{9b}\nशेष\u{200d}"),
        "a\\u001b[2J\\u000d\\u202e\\u009b\nशेष\u{200d}"
    );
}
