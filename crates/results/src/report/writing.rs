//! The reports that a run leaves in its folder.

use anyhow::Result;

use super::run_report::RunReport;
use crate::record::RunRecord;
use crate::store::RunFolder;

impl RunReport {
    /// Writes the summary, the reports and the checksums of `record` into its folder.
    pub fn write(folder: &RunFolder, record: RunRecord) -> Result<Self> {
        let report = Self::read(folder.path(), record);
        let summary = report.summary_file();
        folder.write_reports(
            &report.outline().markdown(),
            &report.html(),
            &summary,
            summary.ibb_local.sealed,
        )?;
        Ok(report)
    }
}
