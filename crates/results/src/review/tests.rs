use super::*;
use crate::metrics::{CaseOutcome, Verdict};
use crate::record::{Review, ReviewLog, ReviewVerdict, Sample};

/// 200 cases of two passes. A gate fails every fourth case, and the judge passes all others.
fn cases() -> Vec<CaseOutcome> {
    let first = |id| if id % 4 == 0 { Verdict::Failed("A1".to_owned()) } else { Verdict::Passed };
    (0..200).map(|id| crate::metrics::statistics_tests::case(id, vec![first(id), Verdict::Passed])).collect()
}

fn sample(seed: u64, size: usize) -> (Sample, Vec<usize>) {
    let cases = cases();
    let ids = Vec::from_iter(cases.iter().map(|case| case.id.as_str()));
    let sample = Sample::new(seed, size, &ids);
    (sample.clone(), sample.draw(&ids).unwrap())
}

fn reviews(reviewer: &str, ids: &[usize], passes: fn(usize) -> bool) -> Vec<Review> {
    let cases = cases();
    let review = |id: usize, pass| Review {
        case_id: id.to_string(),
        pass,
        verdict: ReviewVerdict::of(passes(id)),
        reviewer: reviewer.to_owned(),
        note: String::new(),
        transcript_id: "t0".to_owned(),
        added_at: String::new(),
    };
    ids.iter().flat_map(|&id| cases[id].passes_for_judge().map(move |pass| review(id, pass))).collect()
}

fn summarize(samples: &[&Sample], reviews: &[&[Review]]) -> ReviewSummary {
    let log = ReviewLog { samples: samples.iter().copied().cloned().collect(), reviews: reviews.concat() };
    ReviewSummary::of(&cases(), &log, |_| Some("t0".to_owned())).unwrap()
}

/// People fail a third of the cases that the judge passes, so the true rate is one half.
fn truth(id: usize) -> bool {
    id % 4 != 1
}

#[test]
fn only_the_random_sample_feeds_the_estimate() {
    let (drawn, ids) = sample(0, 60);
    let sampled = reviews("a", &ids, truth);
    let plain = summarize(&[&drawn], &[&sampled]);
    let corrected = plain.corrected.unwrap();
    assert!(
        plain.conclusive && corrected.low < 0.5 && (0.5..0.75).contains(&corrected.high),
        "{corrected:?}"
    );
    assert_eq!(plain.errors.false_passes, 2 * ids.iter().filter(|&&id| !truth(id)).count());
    assert_eq!([0.4, 0.7].map(|rate| plain.reaches(rate)), [Some(true), Some(false)]);

    let picked = reviews("a", &Vec::from_iter((0..200).filter(|id| !ids.contains(id))), |_| false);
    let mixed = summarize(&[&drawn], &[&sampled, &picked]);
    assert_eq!((mixed.corrected, mixed.errors.trials), (plain.corrected, sampled.len()));
    assert_eq!(mixed.picked_by_hand.false_passes, picked.len());
    assert_eq!(summarize(&[], &[&sampled]).corrected, None);
    let of_other_cases = Sample::new(0, 60, &["0", "1"]);
    assert_eq!(summarize(&[&of_other_cases], &[&sampled]).corrected, None);

    // Samples that were drawn and not worked on change nothing.
    let among = summarize(&[&sample(1, 60).0, &sample(0, 90).0, &drawn], &[&sampled]);
    assert!(among.corrected == plain.corrected && among.conclusive && among.sample.unwrap().seeds_drawn == 2);
}

#[test]
fn a_reviewer_who_stops_early_leaves_a_smaller_sample_and_one_who_skips_a_wider_interval() {
    let (drawn, ids) = sample(0, 100);
    let start = reviews("a", &ids[..40], truth);
    let stopped = summarize(&[&drawn], &[&start]);
    assert_eq!(stopped.corrected, summarize(&[&sample(0, 40).0], &[&start]).corrected);
    assert!(!stopped.conclusive && stopped.sample.as_ref().unwrap().not_reached == 60);
    assert_eq!([0.1, 0.5, 0.9].map(|rate| stopped.reaches(rate)), [Some(true), None, Some(false)]);

    let flattering = reviews("a", &Vec::from_iter(ids.iter().copied().filter(|&id| truth(id))), truth);
    let skipped = summarize(&[&drawn], &[&flattering]);
    assert!(skipped.corrected.unwrap().low < 0.5 && skipped.reaches(0.6).is_none());
}

#[test]
fn a_tie_is_open_until_a_majority_or_a_change_of_mind_settles_it() {
    let (drawn, ids) = sample(0, 60);
    let disputed = [*ids.iter().find(|&&id| id % 4 == 2).unwrap()];
    let (first, second) = (reviews("a", &ids, truth), reviews("b", &disputed, |_| false));
    let agreed = summarize(&[&drawn], &[&first]);
    let tied = summarize(&[&drawn], &[&first, &second]);
    assert_eq!((tied.ties, tied.sample.as_ref().unwrap().open, tied.conclusive), (2, 1, false));
    assert_eq!(tied.errors.trials, first.len() - 2);
    assert!(tied.corrected.unwrap().low < agreed.corrected.unwrap().low);
    let agreement = &tied.reviewer_agreement[0].agreement;
    assert_eq!((agreement.trials, agreement.agreed), (2, 0));
    for settling in ["c", "B"].map(|reviewer| reviews(reviewer, &disputed, truth)) {
        let settled = summarize(&[&drawn], &[&first, &second, &settling]);
        assert_eq!((settled.ties, settled.corrected), (0, agreed.corrected));
    }
}

#[test]
fn a_review_lapses_with_its_transcript_and_a_full_review_needs_no_judge() {
    let (drawn, ids) = sample(0, 500);
    let mut all = reviews("a", &ids, truth);
    let full = summarize(&[&drawn], &[&all]);
    assert_eq!(full.corrected, Some(crate::statistics::Estimate::of_counts(100, 200)));
    assert_eq!((full.reaches(0.5), full.more_cases), (Some(true), None));
    all[0].transcript_id = "t1".to_owned();
    let replayed = summarize(&[&drawn], &[&all]);
    assert_eq!((replayed.lapsed, replayed.errors.trials), (1, all.len() - 1));
}
