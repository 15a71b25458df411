//! `reviews.json`: the samples that were drawn for review, and people's verdicts. It only ever grows.

use ibb_files::digest::sha256_hex;
use ibb_pyjson::Value;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ReviewLog {
    pub samples: Vec<Sample>,
    /// The ids of the cases that were picked by hand for a sheet.
    pub picked: Vec<String>,
    /// The reviews in the order in which they were added. A reviewer's latest on a trial counts.
    pub reviews: Vec<Review>,
}

/// A random sample of a run's cases.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub seed: u64,
    pub cases: usize,
    /// A digest of the ids that it was drawn from. It is no random sample of any other set of cases.
    pub population_sha256: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Review {
    pub case_id: String,
    pub pass: usize,
    pub verdict: ReviewVerdict,
    pub reviewer: String,
    pub note: String,
    /// The [`transcript_id`] of what the reviewer read. The review lapses if the trial is played differently.
    pub transcript_id: String,
    /// The trial's play fingerprint, if it has one. It changes with the case, even if the transcript does not.
    pub play_fingerprint: Option<String>,
    pub added_at: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum ReviewVerdict {
    Pass,
    Fail,
}

/// A short digest of a transcript. It starts with a letter, so that no spreadsheet takes it for a number.
pub fn transcript_id(transcript: &[Value]) -> String {
    format!("t{:.15}", sha256_hex(ibb_pyjson::dumps(&transcript.into()).as_bytes()))
}

impl ReviewVerdict {
    pub fn of(has_passed: bool) -> Self {
        if has_passed { Self::Pass } else { Self::Fail }
    }

    pub fn name(self) -> &'static str {
        if self == Self::Pass { "PASS" } else { "FAIL" }
    }
}

impl Sample {
    pub fn new(seed: u64, cases: usize, case_ids: &[&str]) -> Self {
        let mut sorted = case_ids.to_vec();
        sorted.sort_unstable();
        Self {
            seed,
            cases: cases.min(sorted.len()),
            population_sha256: sha256_hex(sorted.join("\n").as_bytes()),
        }
    }

    /// The places in `case_ids` of the sample's cases, or `None` if it was drawn from other cases. Cases are
    /// ranked by a hash of the seed and their id, so a larger sample extends a smaller one, any start of a
    /// sample is a random sample too, and runs of the same cases get the same sample.
    pub fn draw(&self, case_ids: &[&str]) -> Option<Vec<usize>> {
        let mut places = Vec::from_iter(0..case_ids.len());
        places
            .sort_by_cached_key(|&place| sha256_hex(format!("{}|{}", self.seed, case_ids[place]).as_bytes()));
        places.truncate(self.cases);
        (*self == Self::new(self.seed, self.cases, case_ids)).then_some(places)
    }
}

impl Review {
    /// Whether both are one reviewer's, however the name is capitalised, on one play of a trial.
    pub fn replaces(&self, other: &Self) -> bool {
        (&self.case_id, self.pass, &self.transcript_id) == (&other.case_id, other.pass, &other.transcript_id)
            && self.play_fingerprint == other.play_fingerprint
            && self.reviewer.to_lowercase() == other.reviewer.to_lowercase()
    }
}

impl ReviewLog {
    fn latest_like(&self, review: &Review) -> Option<&Review> {
        self.reviews.iter().rfind(|earlier| review.replaces(earlier))
    }

    /// Whether the review has the opposite verdict to its reviewer's latest on that trial.
    pub fn is_reversed_by(&self, review: &Review) -> bool {
        self.latest_like(review).is_some_and(|latest| latest.verdict != review.verdict)
    }

    /// Adds a review, unless it repeats its reviewer's latest. Returns whether it was added.
    pub fn add(&mut self, review: Review) -> bool {
        let latest = self.latest_like(&review);
        let is_new =
            latest.is_none_or(|latest| (latest.verdict, &latest.note) != (review.verdict, &review.note));
        self.reviews.extend(is_new.then_some(review));
        is_new
    }

    /// Takes over whatever `other` has and this log lacks.
    pub fn absorb(&mut self, mut other: Self) {
        other.samples.retain(|sample| !self.samples.contains(sample));
        other.reviews.retain(|review| !self.reviews.contains(review));
        other.picked.retain(|case_id| !self.picked.contains(case_id));
        self.samples.extend(other.samples);
        self.picked.extend(other.picked);
        if !other.reviews.is_empty() {
            self.reviews.extend(other.reviews);
            // An older verdict of the other log must not pass for its reviewer's latest.
            self.reviews.sort_by(|a, b| a.added_at.cmp(&b.added_at));
        }
    }
}
