//! Reading and writing `reviews.json`.

use std::path::Path;

use anyhow::{Context, Result};
use ibb_files::{atomic, input};

use super::files;
use super::folder::RunFolder;
use super::layout::REVIEWS;
use crate::record::ReviewLog;

/// The run's reviews. A run without the file has none.
pub fn read_reviews(run: &Path) -> Result<ReviewLog> {
    let path = run.join(REVIEWS);
    if path.exists() { input::read_json(&path) } else { Ok(ReviewLog::default()) }
}

impl RunFolder {
    /// Adds to the run's reviews. If that changes them, the reports and the checksums are discarded.
    pub fn update_reviews<T>(&self, update: impl FnOnce(&mut ReviewLog) -> T) -> Result<T> {
        let earlier = read_reviews(&self.path)?;
        let mut log = earlier.clone();
        let outcome = update(&mut log);
        if log != earlier {
            self.discard_reports()?;
            let (path, text) = (self.path.join(REVIEWS), ibb_pyjson::dumps2(&ibb_pyjson::to_value(&log)));
            // People's work cannot be made again, so it is synced to disk.
            atomic::write_durably(&path, text.as_bytes()).with_context(|| files::cannot_write(&path))?;
        }
        Ok(outcome)
    }
}
