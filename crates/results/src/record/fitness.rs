//! Whether a judge has earned its figure.

use serde::{Deserialize, Serialize};

/// A judge that gets more than one in this many of the written transcripts wrong is unfit, and so is one that
/// does so on the played ones. Counted together, the many easy ones would hide a failure on the hard ones.
const TOLERATED_ONE_IN: usize = 5;
/// Fewer transcripts at a time would leave most of a batch empty.
const SMALLEST_ROUND: usize = 6;

/// A judge's check, as far as it had to go.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Fitness {
    pub right: usize,
    /// The transcripts that were put to the judge.
    pub total: usize,
    /// The transcripts that got no readable answer. They count as wrong.
    pub unanswered: usize,
    /// Those of `right` and of `total` that real models played. Only a judge that passes the written ones gets any.
    pub played_right: usize,
    pub played_total: usize,
    pub fit: bool,
    /// A digest of the judge, its prompt, its settings and the transcripts. A run of format 1 has none: its
    /// judge took only six probes.
    pub fingerprint: Option<String>,
}

/// How far a run's judged figures can be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum JudgeStatus {
    Fit,
    Unfit,
    /// The judge is unfit or unchecked, and `--accept-judge` lets its figures stand.
    Accepted,
    /// The judge has not taken the check yet, or has passed only the six probes of format 1.
    Unchecked,
    /// The reference harness's judge, which is on a server and cannot be checked.
    Reference,
    /// The run has no judged figures.
    Absent,
}

impl JudgeStatus {
    /// Whether the judged figure may be a headline, meet a threshold or rank a model.
    pub fn supports_figure(self) -> bool {
        matches!(self, Self::Fit | Self::Accepted | Self::Reference)
    }
}

impl Fitness {
    pub fn wrong(&self) -> usize {
        self.total.saturating_sub(self.right)
    }

    /// The judge's mistakes, in words that follow "it was".
    pub fn mistakes(&self) -> String {
        let Self { played_right, played_total, .. } = *self;
        let played_wrong = played_total.saturating_sub(played_right);
        let (wrong, total) =
            (self.wrong().saturating_sub(played_wrong), self.total.saturating_sub(played_total));
        match (&self.fingerprint, played_total) {
            (None, _) => format!("wrong on {wrong} of {total} probes"),
            (_, 0) => format!("wrong on {wrong} of {total} plain transcripts"),
            _ => format!(
                "wrong on {wrong} of {total} plain transcripts and {played_wrong} of {played_total} harder ones"
            ),
        }
    }

    /// The most wrong answers that a fit judge gives on a part of `size` transcripts.
    pub fn tolerated(size: usize) -> usize {
        size / TOLERATED_ONE_IN
    }

    /// Tries the judge on the written transcripts, and if it passes those, on the played ones. `ask` says of
    /// each transcript in a round whether the answer was right.
    pub fn measure<T, E>(
        [written, played]: [&[T]; 2],
        fingerprint: String,
        mut ask: impl FnMut(&[T]) -> Result<Vec<Option<bool>>, E>,
    ) -> Result<Self, E> {
        let first = Self::of_part(written, &mut ask)?;
        let second = if first.fit { Self::of_part(played, &mut ask)? } else { Self::default() };
        Ok(Self {
            right: first.right + second.right,
            total: first.total + second.total,
            unanswered: first.unanswered + second.unanswered,
            played_right: second.right,
            played_total: second.total,
            fit: second.fit,
            fingerprint: Some(fingerprint),
        })
    }

    /// Asks until the rest could not change the outcome. The rounds depend on the answers alone, and not on
    /// the machine.
    fn of_part<T, E>(
        transcripts: &[T],
        ask: &mut impl FnMut(&[T]) -> Result<Vec<Option<bool>>, E>,
    ) -> Result<Self, E> {
        let tolerated = Self::tolerated(transcripts.len());
        let mut fitness = Self::default();
        loop {
            let until_unfit = (tolerated + 1).saturating_sub(fitness.wrong());
            let until_fit = (transcripts.len() - tolerated).saturating_sub(fitness.right);
            if until_unfit == 0 || until_fit == 0 {
                return Ok(Self { fit: until_unfit > 0, ..fitness });
            }
            let left = &transcripts[fitness.total..];
            let round = &left[..until_unfit.min(until_fit).max(SMALLEST_ROUND).min(left.len())];
            let answers = ask(round)?;
            fitness.total += round.len();
            fitness.right += answers.iter().filter(|answer| **answer == Some(true)).count();
            fitness.unanswered += answers.iter().filter(|answer| answer.is_none()).count();
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::seq::SliceRandom;
    use rand_chacha::ChaCha8Rng;

    use super::*;

    fn measure(written: &[Option<bool>], played: &[Option<bool>]) -> Fitness {
        Fitness::measure([written, played], String::new(), |round| Ok::<_, ()>(round.to_vec())).unwrap()
    }

    #[test]
    fn stopping_early_gives_the_outcome_of_the_whole_check() {
        let rng = &mut ChaCha8Rng::seed_from_u64(0);
        let mut answers = |wrong: usize, size: usize| {
            let mistake = |index: usize| index.is_multiple_of(2).then_some(false);
            let mut answers = Vec::from_iter(
                (0..size).map(|index| if index < wrong { mistake(index) } else { Some(true) }),
            );
            answers.shuffle(rng);
            answers
        };
        for (written, played) in (0..=72).flat_map(|written| (0..=24).map(move |played| (written, played))) {
            let fitness = measure(&answers(written, 72), &answers(played, 24));
            assert_eq!(fitness.fit, written <= 14 && played <= 4, "{written} and {played} wrong");
        }
        assert_eq!(
            [Some(false), Some(true)].map(|answer| measure(&[answer; 72], &[answer; 24]).total),
            [15, 82]
        );
        assert_eq!(measure(&[None; 72], &[None; 24]).unanswered, 15);
    }

    #[test]
    fn the_mistakes_say_which_part_was_failed() {
        let mistakes = |written| measure(&[Some(written); 72], &[Some(false); 24]).mistakes();
        assert_eq!(mistakes(false), "wrong on 15 of 15 plain transcripts");
        assert_eq!(mistakes(true), "wrong on 0 of 58 plain transcripts and 6 of 6 harder ones");
    }
}
