//! The plain sentences that open a run's report: which model, on what, how good, and how far to trust it.

use super::figures::{counted, in_all_trials, interval, percent};
use super::headline::suite_name;
use super::run_report::RunReport;
use crate::record::{JudgeStatus, Scope};

pub(super) const TERMS: &str = "A case is a scripted conversation with a bank's customer, and a trial is one playing of it. \
    Checks in code, the gates, test a trial's tool calls, and a second model, the judge, grades its replies.";

pub(super) const BY_REVIEWS: &str = "Corrected by people's reviews, ";

impl RunReport {
    pub(super) fn answer(&self) -> Vec<String> {
        let summary = &self.summary;
        let (share, bound) = match self.judge_status.supports_figure() {
            true => (summary.strict, ""),
            false => (summary.upper_bound(), "at most "),
        };
        let passes = summary.passes;
        let count =
            format!("{bound}{} of {} ({})", share.count, counted(share.total, "case"), percent(share.rate()));
        let setting = format!("{}, on {}", in_all_trials(passes), self.suite_in_words());
        // A conclusive review decides thresholds whatever the judge, so its figure is the answer.
        let audited =
            self.review.as_ref().filter(|review| review.conclusive).and_then(|review| review.corrected);
        let mut answer = match audited {
            Some(corrected) => format!(
                "{BY_REVIEWS}{} passed {} of the cases {setting}. Before that correction, it passed {count}.",
                self.candidate(),
                percent(corrected.value)
            ),
            None => format!("{} passed {count} {setting}. {}", self.candidate(), self.trust()),
        };
        if summary.unscored > 0 {
            answer +=
                &format!(" The run is incomplete, with {} unscored.", counted(summary.unscored, "trial"));
        }
        if let (None, Some(corrected)) = (audited, self.review.as_ref().and_then(|review| review.figure())) {
            answer += &format!(" The share, {corrected}.");
        }
        let terms = format!(
            "{TERMS} The share of cases that pass every trial is called pass^{passes}. On other cases of this kind, {} would \
             probably lie within {}, its 95% interval.",
            if bound.is_empty() || audited.is_some() { "it" } else { "the bound" },
            interval(audited.unwrap_or_else(|| share.estimate()))
        );
        vec![answer, terms]
    }

    fn trust(&self) -> &'static str {
        match self.judge_status {
            JudgeStatus::Fit => "The judge that graded the replies passed its check.",
            JudgeStatus::Reference => "The judge that graded the replies could not be checked.",
            JudgeStatus::Accepted => "That rests on a judge that is not shown to be fit.",
            JudgeStatus::Absent => {
                "That is an upper bound and not a score, since no judge has read the replies."
            }
            JudgeStatus::Unfit => "That is an upper bound and not a score, since the judge failed its check.",
            JudgeStatus::Unchecked => "That is an upper bound and not a score, since the judge is unchecked.",
        }
    }

    pub(super) fn suite_in_words(&self) -> String {
        let Some(local) = &self.record.ibb_local else {
            return "a suite that the run does not record".to_owned();
        };
        match self.scope() {
            Scope::Official => "IndicBankBench".to_owned(),
            Scope::Modified => "a modified official suite".to_owned(),
            Scope::Unverified => "an unverified copy of the official suite".to_owned(),
            Scope::Local => format!("the local suite \"{}\"", suite_name(local)),
            Scope::Starter if self.summary.strict.total == local.suite.n_cases => {
                "the starter suite".to_owned()
            }
            Scope::Starter => "a part of the starter suite".to_owned(),
            Scope::Subset => format!("a part of the suite \"{}\"", suite_name(local)),
            Scope::Unknown => "a suite that the run does not record".to_owned(),
        }
    }
}
