//! Putting samples and reviews into a run's folder.

use anyhow::{Result, ensure};

use crate::metrics::Verdict;
use crate::record::{Review, ReviewLog, Sample};
use crate::report::RunReport;
use crate::store::{self, StoredRun};

/// Refuses a run from which no random sample of the whole can be drawn yet.
pub fn check_reviewable(RunReport { folder, record, summary, .. }: &RunReport) -> Result<()> {
    let name = folder.display();
    ensure!(record.shard().is_none(), "{name} is a shard; merge the shards, and review the merged run");
    let errors = store::read_errors(folder, record).len();
    let unscored: usize = summary.cases.iter().map(|case| case.count(&Verdict::Unscored)).sum();
    ensure!(
        unscored <= errors || folder.join(store::layout::SUMMARY).exists(),
        "{name} is unfinished; repeat its command to finish it, and then review it"
    );
    Ok(())
}

/// Records a sheet's cases before anyone reads them, which later tells those drawn from those picked by hand.
pub fn record_choice(run: StoredRun, sample: Option<Sample>, picked: Vec<String>) -> Result<()> {
    let choice = ReviewLog { samples: Vec::from_iter(sample), picked, reviews: Vec::new() };
    update(run, |log| log.absorb(choice)).map(drop)
}

/// Returns the run's new report, and the number of reviews that it did not have yet.
pub fn add_reviews(run: StoredRun, reviews: Vec<Review>) -> Result<(RunReport, usize)> {
    update(run, |history| {
        let add = |review: Review| {
            // Adding an old file again would otherwise undo a correction unseen.
            if history.is_reversed_by(&review) {
                let Review { reviewer, case_id, pass, verdict, .. } = &review;
                log::warn!(
                    "{reviewer:?} has changed a verdict to {}: {case_id}, pass {pass}.",
                    verdict.name()
                );
            }
            usize::from(history.add(review))
        };
        reviews.into_iter().map(add).sum()
    })
}

fn update<T>(run: StoredRun, change: impl FnOnce(&mut ReviewLog) -> T) -> Result<(RunReport, T)> {
    let record = run.record.clone();
    let folder = run.into_folder()?;
    let outcome = folder.update_reviews(change)?;
    // Reports that still hold are left alone, so that a signature does too.
    let report = match folder.has_reports() {
        true => RunReport::read(folder.path(), record),
        false => RunReport::write(&folder, record)?,
    };
    Ok((report, outcome))
}
