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
        play_fingerprint: None,
        added_at: String::new(),
    };
    ids.iter().flat_map(|&id| cases[id].passes_for_judge().map(move |pass| review(id, pass))).collect()
}

fn summarize(samples: &[&Sample], reviews: &[&[Review]]) -> ReviewSummary {
    summarize_with_picks(samples, &[], reviews)
}

fn summarize_with_picks(samples: &[&Sample], picked: &[usize], reviews: &[&[Review]]) -> ReviewSummary {
    let log = ReviewLog {
        samples: samples.iter().copied().cloned().collect(),
        picked: picked.iter().map(usize::to_string).collect(),
        reviews: reviews.concat(),
    };
    ReviewSummary::of(&cases(), &log, |review| review.transcript_id == "t0").unwrap()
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

#[test]
fn cases_picked_by_hand_do_not_start_a_sample_that_holds_them() {
    let (drawn, ids) = sample(0, 100);
    let picked = Vec::from_iter(ids[50..].iter().copied().filter(|&id| id % 4 == 1));
    let by_hand = reviews("a", &picked, truth);
    let unread = summarize_with_picks(&[&drawn], &picked, &[&by_hand]);
    assert_eq!((unread.corrected, unread.picked_by_hand.trials), (None, by_hand.len()));
    let start = reviews("a", &ids[..40], truth);
    let begun = summarize_with_picks(&[&drawn], &picked, &[&by_hand, &start]);
    assert_eq!(begun.corrected, summarize(&[&drawn], &[&start]).corrected);
    let all = reviews("a", &ids, truth);
    assert!(summarize_with_picks(&[&drawn], &picked, &[&all]).conclusive);
}

#[test]
fn open_cases_leave_the_figure_and_the_advice_as_they_will_be_once_settled() {
    let (drawn, ids) = sample(0, 100);
    let all = reviews("a", &ids, truth);
    // As after a run has gained a pass.
    let first_pass = Vec::from_iter(
        all.iter()
            .filter(|review| review.pass == 1 || review.case_id.parse::<usize>().unwrap() % 4 == 0)
            .cloned(),
    );
    let (mut open, mut settled) = (summarize(&[&drawn], &[&first_pass]), summarize(&[&drawn], &[&all]));
    assert!(open.sample.as_ref().unwrap().open > 30 && !open.conclusive);
    assert_eq!(open.corrected.unwrap().value, settled.corrected.unwrap().value);
    for width in [0.15, 0.3] {
        open.want_width(width);
        settled.want_width(width);
        assert!(open.more_cases.is_some() && open.more_cases == settled.more_cases);
    }
}

#[test]
fn an_absorbed_verdict_does_not_overrule_its_reviewers_later_one() {
    let log_of = |passes: fn(usize) -> bool, added_at: &str| {
        let review = Review { added_at: added_at.to_owned(), ..reviews("a", &[1], passes).remove(0) };
        ReviewLog { reviews: vec![review], ..ReviewLog::default() }
    };
    let mut log = log_of(|_| false, "2026-01-02 09:00:00");
    log.absorb(log_of(|_| true, "2026-01-01 09:00:00"));
    assert_eq!(summarize(&[], &[&log.reviews]).reviewed[0].verdict, Some(ReviewVerdict::Fail));
}
