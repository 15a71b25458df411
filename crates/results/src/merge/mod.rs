//! Joins the shards of a run into the folder that the unsharded run would have left.

mod consistency;
mod joined;
mod part;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use part::Part;

use crate::record::RunRecord;
use crate::report::RunReport;
use crate::store::{RunFolder, Seal};

/// A merge that has been checked, and holds its shards and its folder.
pub struct Merge {
    parts: Vec<Part>,
    folder: RunFolder,
    record: RunRecord,
}

impl Merge {
    /// `shards` are run ids under `results`, or paths. An error here means that nothing was merged.
    pub fn prepare(shards: &[PathBuf], results: &Path, run_id: &str, fresh: bool) -> Result<Self> {
        RunFolder::check(results, run_id)?;
        let parts = open_parts(shards, results)?;
        parts.iter().try_for_each(|part| check_apart(part, results, run_id))?;
        let record = joined::record(&parts, &joined::cases(&parts)?, run_id);
        parts.iter().try_for_each(|part| part.run.check_intact())?;
        let folder = RunFolder::open(results, run_id, fresh)?;
        Seal::of(folder.path()).check_records()?;
        folder.check_replaceable().map(|()| Self { parts, folder, record })
    }

    pub fn write(self) -> Result<RunReport> {
        let Self { parts, folder, record } = self;
        let cases = Vec::from_iter(joined::cases(&parts)?.into_iter().map(|(id, part)| (id, &part.run)));
        if folder.would_lose_to(&cases)? {
            folder.keep_copy()?;
        }
        folder.replace_with(&cases, &record)?;
        let with_unscored: Vec<_> = parts.iter().filter(|part| part.has_unscored()).collect();
        if !with_unscored.is_empty() {
            log::warn!(
                "Trials are unscored in {}. To try them again, repeat the run of each, and then the merge.",
                part::names(&with_unscored)
            );
        }
        RunReport::write(&folder, record)
    }
}

/// Opens the shards in their order, and checks that they are all the finished shards of one run.
fn open_parts(shards: &[PathBuf], results: &Path) -> Result<Vec<Part>> {
    let (mut parts, mut faults) = (Vec::new(), Vec::new());
    for name in shards {
        match Part::open(results, name) {
            Ok(part) => parts.push(part),
            Err(error) => faults.push(format!("{error:#}")),
        }
    }
    refuse("these runs cannot be merged", &faults)?;
    parts.sort_by_key(|part| part.shard.shard.index);
    refuse(
        "these shards are not of one run; leave out the odd ones, or run them again like the others",
        &consistency::differences(&parts),
    )?;
    let mut faults = consistency::overlaps_and_gaps(&parts);
    faults.extend(parts.iter().filter_map(|part| Some(format!("{:#}", part.check_finished().err()?))));
    refuse("these shards do not make a whole run", &faults)?;
    Ok(parts)
}

/// Names all faults at once, so that they can be mended in one go.
fn refuse(heading: &str, faults: &[String]) -> Result<()> {
    ensure!(faults.is_empty(), "{heading}:\n  {}", faults.join("\n  "));
    Ok(())
}

fn check_apart(part: &Part, results: &Path, run_id: &str) -> Result<()> {
    let target = results.join(run_id);
    let real_target = target.canonicalize().or_else(|_| results.canonicalize().map(|dir| dir.join(run_id)));
    let (Ok(real_target), Ok(source)) = (real_target, part.run.path.canonicalize()) else { return Ok(()) };
    ensure!(
        !real_target.starts_with(&source) && !source.starts_with(&real_target),
        "merging into {} would change the shard {}; choose another --run-id or --results",
        target.display(),
        part.name
    );
    Ok(())
}
