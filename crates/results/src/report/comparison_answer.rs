//! The plain sentences that open a comparison: which model is better, or that the runs cannot tell.

use indexmap::IndexSet;

use super::answer::TERMS;
use super::comparison::Comparison;
use super::figures::{counted, in_all_trials, percent};
use super::run_report::RunReport;
use crate::metrics::{Estimate, Pair};
use crate::record::JudgeStatus;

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
        vec![finding, terms]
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

    /// `winner` is the better run of `pair`, if there is one.
    fn verdict(&self, ground: &str, pair: &Pair, winner: Option<usize>) -> String {
        match winner {
            Some(winner) => {
                let loser = if winner == pair.first { pair.second } else { pair.first };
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
        // People's reviews outrank any judge.
        if let Some(Estimate { low, high, .. }) = pair.corrected {
            let winner = (low > 0.0).then_some(pair.second).or((high < 0.0).then_some(pair.first));
            let verdict = self.verdict("Corrected by people's reviews, ", pair, winner);
            return format!("{verdict} {counts}, before that correction{}.", self.title_suffix());
        }
        let cause = match pair.winner() {
            Some(_) => "Chance is unlikely to explain that",
            None if pair.hangs_on_unscored() => "Trials that have no score could explain that",
            None => "Chance could explain that",
        };
        format!("{} {counts}. {cause}.", self.verdict(self.ground(), pair, pair.winner()))
    }

    fn of_several(&self) -> String {
        let ranked = self.ranked();
        let leader = ranked[0];
        let is_beaten = |run: &usize| {
            let is_with_run = |pair: &&Pair| pair.first == *run || pair.second == *run;
            self.pairs.iter().filter(is_with_run).any(|pair| pair.winner() == Some(leader))
        };
        let (beaten, rivals): (Vec<usize>, Vec<usize>) = ranked[1..].iter().copied().partition(is_beaten);
        let listed =
            |runs: &[usize]| Vec::from_iter(runs.iter().map(|&run| self.names[run].as_str())).join(", ");
        let (ground, model, summary) = (self.ground(), self.model(leader), &self.summaries[leader]);
        let figure = format!(
            "passed {} of {} ({}) {}",
            summary.strict.count,
            counted(summary.strict.total, "case"),
            percent(summary.strict.rate()),
            in_all_trials(summary.passes)
        );
        if rivals.is_empty() {
            return format!(
                "{ground}{model} is the best of the {} runs. It {figure}, and chance is unlikely to explain its lead.",
                ranked.len()
            );
        }
        let better = if beaten.is_empty() {
            String::new()
        } else {
            format!(" It is better than {}.", listed(&beaten))
        };
        format!(
            "{ground}{} runs cannot tell which model is best. {model} {figure}, but is not clearly ahead of {}.{better}",
            if ground.is_empty() { "These" } else { "these" },
            listed(&rivals)
        )
    }
}
