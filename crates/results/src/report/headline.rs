//! A run's headline, and what must be read with it. It gives no figure that the run cannot support.

use super::figures::{fraction, interval};
use super::paths::parts;
use super::run_report::RunReport;
use crate::metrics::Share;
use crate::record::{Fitness, IbbLocalRecord, JudgeStatus, OFFICIAL_CASES, Scope, shell_line};
use crate::review::ReviewSummary;

pub(super) const GATES_ARE_BLIND: &str = "The gates check tool calls and not what the model says: a wrong answer, \
    or a phishing message where a refusal was due, passes them in every pass.";

fn figure(share: Share) -> String {
    format!("{}, 95% interval {}", fraction(share), interval(share.estimate()))
}

/// A suite goes by its folders, or by the folders above a `case_bank`.
pub(super) fn suite_name(IbbLocalRecord { suite, settings, .. }: &IbbLocalRecord) -> String {
    let paths = &settings.scored_suite.as_ref().unwrap_or(&settings.suite).cases;
    let paths = if paths.is_empty() {
        suite.name.split(", ").collect()
    } else {
        Vec::from_iter(paths.iter().map(String::as_str))
    };
    let name = |path: &str| {
        parts(path).into_iter().rfind(|part| part != "case_bank").unwrap_or_else(|| path.to_owned())
    };
    match &paths[..] {
        [first, _, _, _, ..] => format!("{} and {} more", name(first), paths.len() - 1),
        paths => Vec::from_iter(paths.iter().map(|path| name(path))).join(", "),
    }
}

impl RunReport {
    pub(super) fn headline(&self) -> String {
        let corrected = self.review.as_ref().and_then(ReviewSummary::figure);
        Vec::from_iter([self.uncorrected_headline()].into_iter().chain(corrected)).join("; ")
    }

    fn uncorrected_headline(&self) -> String {
        let Self { summary, on_gates, .. } = self;
        let start = format!("{} pass^{}", self.scope_name(), summary.passes);
        let imported = if self.record.imported_from().is_some() { "; imported transcripts" } else { "" };
        let unscored = format!("unscored trials: {}{imported}", summary.unscored);
        let at_most = format!("{start}: at most {} (upper bound, gates only)", figure(summary.upper_bound()));
        let judged = format!(
            "{start}: {}; gates only: {}; {unscored}",
            figure(summary.strict),
            fraction(on_gates.strict)
        );
        match self.judge_status {
            JudgeStatus::Absent => format!("{at_most}; not judged; {unscored}"),
            JudgeStatus::Unfit => {
                format!("{at_most}; by an unfit judge: {}; {unscored}", fraction(summary.strict))
            }
            JudgeStatus::Accepted => format!("{judged}; judge not shown fit, accepted with --accept-judge"),
            JudgeStatus::Unchecked => {
                format!("{at_most}; by an unchecked judge: {}; {unscored}", fraction(summary.strict))
            }
            JudgeStatus::Fit | JudgeStatus::Reference => judged,
        }
    }

    pub(super) fn scope_name(&self) -> String {
        let Some(local) = &self.record.ibb_local else { return "Reference run".to_owned() };
        match self.scope() {
            Scope::Official => "IndicBankBench",
            Scope::Modified => "Modified official suite,",
            Scope::Unverified => "Unverified copy of the official suite,",
            Scope::Local => return format!("Local suite \"{}\"", suite_name(local)),
            Scope::Starter if self.summary.strict.total == local.suite.n_cases => "Starter suite",
            Scope::Starter => "Starter suite subset",
            Scope::Subset => "Subset",
            Scope::Unknown => "Reference run",
        }
        .to_owned()
    }

    pub(super) fn caveats(&self) -> Vec<String> {
        let Self { summary, record, .. } = self;
        let mut caveats = Vec::from_iter(self.scope_caveat().into_iter().chain(self.judge_caveat()));
        if !self.judge_status.supports_figure() {
            caveats.push(GATES_ARE_BLIND.to_owned());
        }
        if summary.unscored > 0 {
            let remedy = match record.imported_from() {
                Some(_) => "trials that the imported file lacks need a new import",
                None => "repeating the command tries them again",
            };
            caveats.push(format!(
                "{} of {} trials have no score. They count as not passed, except in an upper bound. errors.jsonl gives the causes; {remedy}.",
                summary.unscored, summary.single_shot.total
            ));
        }
        if record.is_verdict_only() && record.is_judged() {
            caveats.push("With --verdict-only, the judge is not asked about trials that fail a gate, so there are no quality figures.".into());
        }
        let regraded = summary.regraded();
        if regraded > 0 {
            caveats.push(format!("Scores that `grade` has changed since the run: {regraded}. Each names the suite that it was graded with."));
        }
        if self.is_self_judged() {
            caveats.push("The candidate judged itself.".into());
        }
        caveats.extend(self.review.iter().flat_map(ReviewSummary::caveats));
        caveats.extend(self.notices());
        caveats
    }

    fn scope_caveat(&self) -> Option<String> {
        let cases = self.summary.strict.total;
        let of = self.record.ibb_local.as_ref().map_or(0, |local| local.suite.n_cases);
        Some(match self.scope() {
            Scope::Official => return None,
            Scope::Modified => {
                "The tools, the system prompt or some cases are not the official ones, so this is not the benchmark's score.".to_owned()
            }
            Scope::Unverified => {
                "These cases look like the official ones, but could not be shown to be them, so this is not the benchmark's score. Run with --cases official for that.".to_owned()
            }
            Scope::Local => format!(
                "This run covers all {cases} cases of a local suite. It cannot be compared with scores on the official {OFFICIAL_CASES}."
            ),
            Scope::Subset => format!(
                "This run covers {cases} of the suite's {of} cases. It cannot be compared with scores on the official {OFFICIAL_CASES}."
            ),
            Scope::Starter => format!(
                "This run covers {cases} of the starter suite's {of} model-written cases. It is not an IndicBankBench score."
            ),
            Scope::Unknown => format!(
                "The reference harness made this run of {cases} cases, and does not record their suite. The official one has {OFFICIAL_CASES}."
            ),
        })
    }

    fn judge_caveat(&self) -> Option<String> {
        let result = self.record.fitness().map(Fitness::mistakes)?;
        Some(match self.judge_status {
            JudgeStatus::Fit | JudgeStatus::Reference => return None,
            JudgeStatus::Absent => format!(
                "No judge was named, and the candidate is unfit to judge: it was {result}. Every rate is on the gates alone."
            ),
            JudgeStatus::Unfit => format!(
                "The judge is unfit: it was {result}. Its figures meet no threshold; `ibb-local rejudge` scores the run with a stronger one."
            ),
            JudgeStatus::Accepted => {
                format!("The judge was {result}. Its figures stand only because --accept-judge was given.")
            }
            JudgeStatus::Unchecked => {
                "The judge has taken six probes and not the full check; repeating the run's command gives it that.".to_owned()
            }
        })
    }

    /// For a run without a judge, the command that scores it.
    pub fn command_to_add_judge(&self, run: &str, flags: &[String]) -> Option<String> {
        let judged = format!("{}.judged", self.record.run_id);
        let words = ["ibb-local", "rejudge", run, "--run-id", &judged].map(str::to_owned);
        let line = shell_line(words.into_iter().chain(flags.iter().cloned()));
        (!self.record.is_judged()).then(|| format!("{line} --judge JUDGE"))
    }
}
