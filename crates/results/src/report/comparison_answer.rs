//! The plain sentences that open a comparison: which model is better, or that the runs cannot tell.

use indexmap::IndexSet;

use super::answer::{BY_REVIEWS, TERMS};
use super::comparison::Comparison;
use super::figures::{counted, in_all_trials, percent};
use super::run_report::RunReport;
use crate::metrics::{Estimate, Pair, SIGNIFICANCE};
use crate::record::JudgeStatus;
use crate::statistics::holm;

impl Comparison<'_> {
    pub(super) fn answer(&self) -> Vec<String> {
        let finding = match &self.pairs[..] {
            [] => return self.runs[0].answer(),
            [pair] => self.of_two(pair),
            _ => self.of_several(),
        };
        let suites: IndexSet<_> = self.runs.iter().map(RunReport::suite_in_words).collect();
        let terms = format!(
            "The runs were made on {}. {TERMS} The share of cases that pass every trial is called pass^{}, and a point is one percent of the cases.",
            Vec::from_iter(suites).join(" and on "),
            self.summaries[0].passes
        );
        vec![finding + &self.unconfirmed_regressions(), terms]
    }

    /// A significant loss before the correction is a regression even where the reviews do not bear it out.
    fn unconfirmed_regressions(&self) -> String {
        let is_unconfirmed = |pair: &&Pair| {
            pair.is_regression && pair.corrected.is_some_and(|difference| difference.high >= 0.0)
        };
        let sentence = |pair: &Pair| {
            format!(
                " Before the correction, {} is worse than {} by more than chance explains, and that counts as a regression.",
                self.names[pair.second], self.names[pair.first]
            )
        };
        self.pairs.iter().filter(is_unconfirmed).map(sentence).collect()
    }

    /// The run's name, with its candidate unless the name says as much.
    fn model(&self, run: usize) -> String {
        let (name, candidate) = (&self.names[run], self.runs[run].candidate());
        let is_shared = self.runs.iter().all(|other| other.candidate() == candidate);
        if is_shared || name.contains(&candidate.replace('/', "_")) {
            name.clone()
        } else {
            format!("{name} ({candidate})")
        }
    }

    /// What the finding rests on, where that is less than a fit judge.
    fn ground(&self) -> &'static str {
        if self.why_on_gates.is_some() {
            "On the gates alone, "
        } else if self.runs.iter().any(|run| run.judge_status == JudgeStatus::Accepted) {
            "By a judge that is not shown to be fit, "
        } else {
            ""
        }
    }

    /// Whether one run has only cases that the other failed. On those, any run gains by chance and cannot lose.
    fn is_retry(&self, pair: &Pair) -> bool {
        let retries = |run: usize, source: usize| {
            let failed_in =
                self.runs[run].record.ibb_local.as_ref().and_then(|own| own.selection.failed_in.as_ref());
            failed_in == Some(&self.runs[source].record.run_id)
        };
        retries(pair.first, pair.second) || retries(pair.second, pair.first)
    }

    /// The better run of each pair and the worse, where the runs can tell. People's reviews outrank any judge.
    fn outcomes(&self) -> Vec<(usize, usize)> {
        let p_value = |pair: &Pair| pair.corrected.map_or(1.0, Estimate::p_value);
        let p_values = holm(&Vec::from_iter(self.pairs.iter().map(p_value)));
        let outcome = |(pair, p_value): (&Pair, f64)| {
            let order = |winner| (winner, if winner == pair.first { pair.second } else { pair.first });
            let Some(Estimate { low, high, .. }) = pair.corrected else {
                return pair.winner().map(order);
            };
            let (winner, loser) =
                order((low > 0.0).then_some(pair.second).or((high < 0.0).then_some(pair.first))?);
            // Trials without a score are no fault of the model.
            (p_value < SIGNIFICANCE && self.runs[loser].summary.unscored == 0).then_some((winner, loser))
        };
        self.pairs.iter().zip(p_values).filter(|(pair, _)| !self.is_retry(pair)).filter_map(outcome).collect()
    }

    fn verdict(&self, ground: &str, pair: &Pair) -> String {
        match self.outcomes().first() {
            Some(&(winner, loser)) => {
                format!("{ground}{} is better than {}.", self.model(winner), self.model(loser))
            }
            None => format!(
                "{ground}{} runs cannot tell whether {} or {} is better.",
                if ground.is_empty() { "These" } else { "these" },
                self.model(pair.first),
                self.model(pair.second)
            ),
        }
    }

    fn of_two(&self, pair: &Pair) -> String {
        let passed = |run: usize| {
            let strict = self.summaries[run].strict;
            format!("{} ({})", strict.count, percent(strict.rate()))
        };
        let counts = format!(
            "Of {}, {} passed {} {}, and {} passed {}",
            counted(pair.cases, "case"),
            self.names[pair.first],
            passed(pair.first),
            in_all_trials(pair.passes),
            self.names[pair.second],
            passed(pair.second)
        );
        if pair.corrected.is_some() {
            let verdict = self.verdict(BY_REVIEWS, pair);
            return format!("{verdict} {counts}, before that correction{}.", self.title_suffix());
        }
        let cause = match pair.winner() {
            _ if self.is_retry(pair) => {
                "These are only cases that one of them had failed; run the whole suite to choose"
            }
            Some(_) => "Chance is unlikely to explain that",
            None if pair.hangs_on_unscored() => "Trials that have no score could explain that",
            None => "Chance could explain that",
        };
        format!("{} {counts}. {cause}.", self.verdict(self.ground(), pair))
    }

    fn of_several(&self) -> String {
        let (mut ranked, outcomes) = (self.ranked(), self.outcomes());
        let reviewed = self.pairs.iter().filter(|pair| pair.corrected.is_some()).count();
        let (ground, caveat) = match reviewed {
            0 => (self.ground(), ""),
            all if all == self.pairs.len() => {
                let rate = |run: &usize| {
                    self.runs[*run]
                        .review
                        .as_ref()
                        .and_then(|review| review.corrected)
                        .map_or(0.0, |rate| rate.value)
                };
                ranked.sort_by(|a, b| rate(b).total_cmp(&rate(a)));
                (BY_REVIEWS, " The count is from before that correction.")
            }
            _ => (self.ground(), " Where both of two runs have people's reviews, those decide instead."),
        };
        // The ranking covers only the cases that all share, which one small run can make few.
        let is_unbeaten = |run: &usize| outcomes.iter().all(|(_, loser)| loser != run);
        let leader = ranked.iter().copied().find(is_unbeaten).unwrap_or(ranked[0]);
        let others = ranked.iter().copied().filter(|&run| run != leader);
        let (beaten, rivals): (Vec<usize>, Vec<usize>) =
            others.partition(|&run| outcomes.contains(&(leader, run)));
        let listed =
            |runs: &[usize]| Vec::from_iter(runs.iter().map(|&run| self.names[run].as_str())).join(", ");
        let (model, summary) = (self.model(leader), &self.summaries[leader]);
        let is_part = summary.cases.len() < self.runs[leader].summary.cases.len();
        let figure = format!(
            "passed {} of {}{} ({}) {}",
            summary.strict.count,
            counted(summary.strict.total, "case"),
            if is_part { " that all the runs have" } else { "" },
            percent(summary.strict.rate()),
            in_all_trials(summary.passes)
        );
        if rivals.is_empty() {
            return format!(
                "{ground}{model} is the best of the {} runs. It {figure}, and chance is unlikely to explain its lead.{caveat}",
                ranked.len()
            );
        }
        let better = if beaten.is_empty() {
            String::new()
        } else {
            format!(" It is better than {}.", listed(&beaten))
        };
        format!(
            "{ground}{} runs cannot tell which model is best. {model} {figure}, but is not clearly ahead of {}.{better}{caveat}",
            if ground.is_empty() { "These" } else { "these" },
            listed(&rivals)
        )
    }
}
