//! A run's record and figures, from which every report on it is made.

use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use ibb_benchmark::suite::Suite;

use super::paths::short;
use super::patterns::Occurrence;
use crate::metrics::{self, Summary, Tally};
use crate::record::{self, JudgeStatus, RunRecord, Scope};
use crate::review::{ReviewSummary, ReviewedTrial};
use crate::store::{self, TrialKey};

/// A run, as far as its folder tells. Reports need neither a model nor the suite.
pub struct RunReport {
    pub folder: PathBuf,
    pub record: RunRecord,
    pub summary: Summary,
    /// The figures on the gates alone.
    pub on_gates: Summary,
    pub judge_status: JudgeStatus,
    /// What people's reviews amount to, if the run has any.
    pub review: Option<ReviewSummary>,
    pub(super) tally: Tally,
    pub(super) generated_at: String,
    /// The numbers of cases and passes in the folder, if `record` covers only some of them.
    pub part_of: Option<(usize, usize)>,
    /// The suite, which supplies what a case expected where its scores do not say.
    pub suite: Option<Arc<Suite>>,
    pub(super) occurrences: OnceLock<Vec<Occurrence>>,
}

impl RunReport {
    /// Reads the trials of `record` in `folder`, and changes nothing.
    pub fn read(folder: &Path, record: RunRecord) -> Self {
        let summary = metrics::summarize(folder, &record);
        // A file that cannot be read is named by the check that comes before any report.
        let reviews = store::read_reviews(folder).unwrap_or_default();
        Self {
            review: ReviewSummary::of(&summary.cases, &reviews, |review| {
                store::is_as_reviewed(folder, review)
            }),
            folder: folder.to_owned(),
            on_gates: summary.on_gates(),
            summary,
            judge_status: record.judge_status(),
            tally: Tally::of(folder, &record),
            generated_at: record::now(),
            part_of: None,
            suite: None,
            occurrences: OnceLock::new(),
            record,
        }
    }

    /// Lets the figures of an unfit judge stand, for this reading alone.
    pub fn accept_judge(&mut self) {
        if matches!(self.judge_status, JudgeStatus::Unfit | JudgeStatus::Unchecked) {
            self.judge_status = JudgeStatus::Accepted;
        }
    }

    /// The run's id today, which differs from the recorded one if the folder has been copied or renamed.
    pub(super) fn folder_name(&self) -> String {
        let folder = self.folder.canonicalize().unwrap_or_else(|_| self.folder.clone());
        folder.file_name().unwrap_or_default().display().to_string()
    }

    /// What a command in the current folder must call this run: its id under `results`, or else its path.
    pub fn argument(&self) -> String {
        let here = std::env::current_dir().unwrap_or_default();
        let path = self.folder.strip_prefix(here).unwrap_or(&self.folder);
        match path.strip_prefix("results") {
            Ok(id) if id.components().count() == 1 && !id.exists() => id.display().to_string(),
            _ if path == Path::new("") => ".".to_owned(),
            _ => path.display().to_string(),
        }
    }

    /// The candidate's label, or else the model with any adapter.
    pub(super) fn candidate(&self) -> String {
        let settings = self.record.ibb_local.as_ref().and_then(|local| local.settings.candidate.as_ref());
        let model = short(&self.record.candidate_model);
        match (&self.record.candidate_label, settings.and_then(|settings| settings.adapter.as_ref())) {
            (Some(label), _) => label.clone(),
            (None, Some(adapter)) => format!("{model} with the adapter {}", short(adapter)),
            (None, None) => model,
        }
    }

    pub(super) fn reviewed(&self, key: TrialKey) -> Option<&ReviewedTrial> {
        self.review
            .as_ref()?
            .reviewed
            .iter()
            .find(|trial| trial.case_id == key.case_id && trial.pass == key.pass)
    }

    pub(super) fn scope(&self) -> Scope {
        let Some(local) = &self.record.ibb_local else { return Scope::Unknown };
        let mut graded_with = self.summary.cases.iter().flat_map(|case| &case.regraded);
        match local.suite.scope {
            Scope::Official if graded_with.any(|suite| *suite != local.suite.fingerprint) => Scope::Modified,
            scope => scope,
        }
    }

    pub(super) fn is_self_judged(&self) -> bool {
        self.record.ibb_local.as_ref().is_some_and(|local| local.self_judged)
    }

    /// Sentences on the rules and settings that took effect.
    pub(super) fn notices(&self) -> Vec<String> {
        let shard = self.record.shard().map(|shard| {
            format!("This is shard {shard}. `ibb-local merge` joins the shards into the whole run.")
        });
        let part = self.part_of.map(|(cases, passes)| {
            format!(
                "This is a part of the run, which stays whole in its folder (cases {cases}, passes {passes})."
            )
        });
        let imported = self.record.imported_from().map(|source| {
            format!(
                "The transcripts were imported from {}. Which model wrote them, and with what settings, could not be checked.",
                short(&source.path)
            )
        });
        imported
            .into_iter()
            .chain(shard)
            .chain(part)
            .chain(self.record.warnings())
            .chain(self.tally.notices())
            .collect()
    }
}
