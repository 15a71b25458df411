//! What reports say about people's reviews.

use ibb_pyjson::first_chars;

use super::figures::{counted, interval, kappa_text, percent, percent_within};
use super::outline::Outline;
use super::run_report::RunReport;
use super::table::{Column, Table};
use crate::metrics::Estimate;
use crate::record::{Review, ReviewVerdict};
use crate::review::{FEWEST_CASES, JudgeErrors, ReviewSummary, ReviewedTrial};

/// How much of a note a table shows. `show` prints it whole.
const NOTE_CHARS: usize = 100;

impl RunReport {
    /// The report of `review`, or `None` for a run without reviews.
    pub fn review_outline(&self) -> Option<Outline> {
        let review = self.review.as_ref()?;
        let figure = review.figure().unwrap_or_else(|| "not corrected yet".to_owned());
        let headline = format!("{} pass^{}, {figure}", self.scope_name(), self.summary.passes);
        let title = format!("Review of {}", self.record.run_id);
        Some(Outline::new(title, review.facts(), &headline, review.caveats(), review.tables()))
    }
}

impl JudgeErrors {
    pub fn sentence(&self) -> String {
        format!(
            "false passes: {}/{}; false fails: {}/{}; kappa {}",
            self.false_passes,
            self.should_fail,
            self.false_fails,
            self.should_pass,
            kappa_text(self.kappa)
        )
    }

    /// A row for the random sample and one for the trials picked by hand, where the judge has a verdict on any.
    pub fn table(sampled: &Self, picked_by_hand: &Self) -> Table {
        let rate = |rate: Option<Estimate>| rate.map_or("none".to_owned(), percent_within);
        let row = |(name, errors): (&str, &Self)| {
            vec![
                name.to_owned(),
                format!("{}/{}", errors.false_passes, errors.should_fail),
                rate(errors.false_pass_rate),
                format!("{}/{}", errors.false_fails, errors.should_pass),
                rate(errors.false_fail_rate),
                kappa_text(errors.kappa),
            ]
        };
        let figures =
            ["false passes", "rate (95% interval)", "false fails", "rate (95% interval)", "Cohen's kappa"];
        let groups = [("random sample", sampled), ("picked by hand", picked_by_hand)].into_iter();
        Table::new(
            "The judge against the reviewers",
            [Column::text("trials")].into_iter().chain(figures.map(Column::figure)),
            groups.filter(|(_, errors)| errors.should_fail + errors.should_pass > 0).map(row),
        )
    }
}

impl Review {
    pub(super) fn sentence(&self, note_chars: usize) -> String {
        let note = if self.note.is_empty() {
            String::new()
        } else {
            format!(" ({})", first_chars(&self.note, note_chars))
        };
        format!("{}: {}{note}", self.reviewer, self.verdict.name())
    }
}

impl ReviewedTrial {
    /// The trials on which the judge and the reviewers differ or the reviewers tie, and all that were picked by hand.
    pub fn table(trials: &[Self]) -> Table {
        let is_notable = |trial: &&Self| {
            !trial.sampled || trial.verdict.is_none() || trial.judge.is_some() && trial.judge != trial.verdict
        };
        let row = |trial: &Self| {
            vec![
                trial.case_id.clone(),
                trial.pass.to_string(),
                if trial.sampled { "at random" } else { "by hand" }.to_owned(),
                trial.judge.map_or("none", ReviewVerdict::name).to_owned(),
                trial.verdict.map_or("tie", ReviewVerdict::name).to_owned(),
                Vec::from_iter(trial.reviews.iter().map(|review| review.sentence(NOTE_CHARS))).join("; "),
            ]
        };
        Table::new(
            "Reviewed trials that are disputed, or were picked by hand",
            ["case", "pass", "picked", "judge", "reviewers", "reviews"].map(Column::text),
            trials.iter().filter(is_notable).map(row),
        )
    }
}

impl ReviewSummary {
    /// The corrected figure, as the end of a headline.
    pub(super) fn figure(&self) -> Option<String> {
        let (corrected, sample) = self.corrected.zip(self.sample.as_ref())?;
        Some(format!(
            "corrected by a review of {}: {}, 95% interval {}",
            counted(sample.decided, "case"),
            percent(corrected.value),
            interval(corrected)
        ))
    }

    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let sample = self.sample.as_ref().map(|sample| {
            let (trials, cases) = (counted(self.errors.trials, "trial"), counted(sample.cases, "case"));
            ("Reviewed", format!("{trials} of {cases} drawn with seed {}", sample.seed))
        });
        let errors = (self.errors.should_fail + self.errors.should_pass > 0)
            .then(|| ("Judge's error", self.errors.sentence()));
        sample.into_iter().chain(errors).collect()
    }

    pub(super) fn tables(&self) -> Vec<Table> {
        let rows = self.reviewer_agreement.iter().map(|pair| {
            let agreement = &pair.agreement;
            vec![
                pair.reviewers.join(" and "),
                format!("{}/{}", agreement.agreed, agreement.trials),
                percent_within(agreement.rate),
                kappa_text(agreement.kappa),
            ]
        });
        let figures = ["agreed", "rate (95% interval)", "Cohen's kappa"].map(Column::figure);
        vec![
            ReviewedTrial::table(&self.reviewed),
            JudgeErrors::table(&self.errors, &self.picked_by_hand),
            Table::new(
                "Agreement between reviewers",
                [Column::text("reviewers")].into_iter().chain(figures),
                rows,
            ),
        ]
    }

    pub(super) fn caveats(&self) -> Vec<String> {
        let [open, not_reached, seeds] = self
            .sample
            .as_ref()
            .map_or([0; 3], |sample| [sample.open, sample.not_reached, sample.seeds_drawn]);
        let (picked, is_corrected) = (self.picked_by_hand.trials, self.corrected.is_some());
        let caveats = [
            (!is_corrected, "No case of a random sample is decided, so nothing is corrected; `ibb-local review --sample` draws one.".to_owned()),
            (self.ties > 0, format!("Trials on which the reviewers tie: {}. Another reviewer can settle them.", self.ties)),
            (open > 0, format!("Sampled cases that a tie or a skipped trial leaves open: {open}. On their open trials the figure follows the judge, or the gates if there is none, and the interval covers either outcome.")),
            (not_reached > 0, format!("Sampled cases that the reviewers have not reached: {not_reached}.")),
            (
                is_corrected && !self.conclusive,
                format!("Until a sample of {FEWEST_CASES} cases or of the whole run is all decided, only the whole interval can decide a threshold."),
            ),
            (seeds > 1, format!("Samples were drawn with {seeds} seeds, and the one with the most reviews counts.")),
            (picked > 0, format!("Reviewed trials that were picked by hand, and have no part in the estimate: {picked}.")),
            (self.lapsed > 0, format!("Reviews that no longer count, since their trial has changed: {}.", self.lapsed)),
            (is_corrected, self.advice()),
        ];
        caveats.into_iter().filter(|(applies, _)| *applies).map(|(_, caveat)| caveat).collect()
    }

    fn advice(&self) -> String {
        let points = (1e4 * self.wanted_width).round() / 100.0;
        let (decided, open, seed) =
            self.sample.as_ref().map_or((0, 0, 0), |sample| (sample.decided, sample.open, sample.seed));
        let narrowing = |work: String, more: usize| {
            format!(
                "{work} would narrow the corrected interval to {points} points: review with --sample {} --seed {seed} --only-open.",
                decided + open + more
            )
        };
        match self.more_cases {
            Some(0) if self.corrected.is_some_and(|rate| rate.high - rate.low <= self.wanted_width) => {
                format!("The corrected interval is at most {points} points wide.")
            }
            Some(0) => narrowing("Settling the open cases".to_owned(), 0),
            Some(more) if open == 0 => narrowing(format!("About {}", counted(more, "more case")), more),
            Some(more) => narrowing(format!("Settling the open cases, and about {more} more,"), more),
            None => format!(
                "The run has too few cases for any review to narrow the corrected interval to {points} points."
            ),
        }
    }
}
