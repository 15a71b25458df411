//! `run.json`: what was run, and how.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Number, Value};

use super::agreement::Agreement;
use super::fitness::{Fitness, JudgeStatus};
use super::identity::Identity;
use super::scope::Scope;
use super::settings::RecordedSettings;
use super::shard::{Shard, ShardRecord};
use super::throughput::Throughput;
use super::warnings::Warnings;

/// The content of `run.json`: the reference harness's keys in its order, and then ours.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RunRecord {
    pub run_id: String,
    /// How many times each case is played. The noun "pass" always means such a repetition, and never a verdict.
    pub passes: usize,
    pub n_cases: usize,
    pub case_ids: Vec<String>,
    pub case_meta: IndexMap<String, CaseLabels>,
    pub case_bank_hash: Option<String>,
    pub started_at: String,
    pub candidate_model: String,
    pub candidate_base_url: Option<String>,
    pub temperature: Option<Number>,
    pub top_p: Option<Number>,
    pub max_tokens: Option<usize>,
    pub seed: Option<Number>,
    pub candidate_extra_body: Value,
    /// The judge's name, or `None` in a run that no judge has scored.
    pub judge_model: Option<String>,
    pub judge_base_url: Option<String>,
    pub judge_extra_body: Value,
    pub prompt_path: Option<String>,
    pub prompt_hash: Option<String>,
    pub harness_hash: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub candidate_label: Option<String>,
    /// Keys that another version of the reference harness has written.
    #[serde(flatten)]
    pub other_keys: Map<String, Value>,
    /// The keys that this program adds, or `None` in a run of the reference harness.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ibb_local: Option<IbbLocalRecord>,
}

/// A case's labels. The reference harness copies them from the case, whatever their type.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct CaseLabels {
    pub axis: Value,
    pub domain: Value,
    pub tool: Value,
}

/// What `run.json` has under `ibb_local`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct IbbLocalRecord {
    pub format_version: usize,
    /// The program's version.
    pub version: String,
    pub suite: SuiteRecord,
    pub selection: Selection,
    pub shard: Option<ShardRecord>,
    pub candidate_revision: Option<String>,
    pub judge_revision: Option<String>,
    pub verdict_only: bool,
    pub accept_judge: bool,
    pub self_judged: bool,
    pub warnings: Warnings,
    /// All that decides a transcript, besides its case.
    pub play: Identity,
    /// All that decides a score, besides its transcript. Absent in a run without a judge.
    pub score: Option<Identity>,
    #[serde(flatten)]
    pub machine: MachineRecord,
    pub settings: RecordedSettings,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejudged_from: Option<RejudgedFrom>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub imported_from: Option<ImportedFrom>,
    /// The command that repeats the run. It is written from `settings`, and never read back.
    #[serde(skip_deserializing)]
    pub command: String,
    /// The agreement with the scores of the run that this one rejudges.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agreement: Option<Agreement>,
    /// The judge's check or, in a run without a judge, the check that the candidate failed.
    pub judge_probes: Option<Fitness>,
    pub throughput: Throughput,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SuiteRecord {
    pub name: String,
    pub fingerprint: String,
    /// A digest of the cases and the tools without the system prompt. Older runs have none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cases_fingerprint: Option<String>,
    /// The size of the whole suite.
    pub n_cases: usize,
    pub scope: Scope,
    /// The dataset's commit, if the cases were downloaded.
    pub revision: Option<String>,
}

/// The flags that chose the run's cases from its suite.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub only: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub domains: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub axes: Vec<String>,
    /// The id of the run in `--failed-in`. That run may change, so `only` lists the cases that it gave.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_in: Option<String>,
    pub limit: Option<usize>,
}

/// How the latest start that played a trial used its machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct MachineRecord {
    pub backend: Option<String>,
    pub devices: Vec<String>,
    pub exact: bool,
    pub threads: Option<usize>,
    pub concurrency: Option<usize>,
    pub kv_budget_bytes: Option<usize>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RejudgedFrom {
    pub path: String,
    pub judge_model: Option<String>,
    /// The new judge's backend.
    pub backend: String,
}

/// The file from which `import` took the transcripts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ImportedFrom {
    pub path: String,
    /// The digest of the file's text, as UTF-8 with plain line ends.
    pub sha256: String,
}

impl RunRecord {
    /// Our keys, which a record gains when this program first writes to it.
    pub fn ibb_local_mut(&mut self) -> &mut IbbLocalRecord {
        self.ibb_local.get_or_insert_default()
    }

    pub fn shard(&self) -> Option<Shard> {
        Some(self.ibb_local.as_ref()?.shard.as_ref()?.shard)
    }

    /// What decides the scores, in a run of ours that has a judge.
    pub fn judge(&self) -> Option<&Identity> {
        self.ibb_local.as_ref()?.score.as_ref()
    }

    /// Whether one judge scored both runs, with one adapter, number format, prompt and set of settings.
    pub fn has_judge_of(&self, other: &Self) -> bool {
        match (&self.ibb_local, &other.ibb_local) {
            (None, None) => {
                self.judge_model == other.judge_model && self.judge_extra_body == other.judge_extra_body
            }
            (Some(own), Some(other)) => own.score == other.score,
            _ => false,
        }
    }

    /// Whether both runs chose from the same cases with the same tools. Their system prompts may differ.
    pub fn has_suite_of(&self, other: &Self) -> bool {
        let has_same_files = self.case_bank_hash == other.case_bank_hash;
        let (Some(own), Some(other)) = (&self.ibb_local, &other.ibb_local) else { return has_same_files };
        let tools = [own, other].map(|record| record.play.digests("tools_sha256"));
        own.suite.fingerprint == other.suite.fingerprint
            || match (&own.suite.cases_fingerprint, &other.suite.cases_fingerprint) {
                (Some(own), Some(other)) => own == other,
                _ => has_same_files && tools[0].is_some() && tools[0] == tools[1],
            }
    }

    pub fn imported_from(&self) -> Option<&ImportedFrom> {
        self.ibb_local.as_ref()?.imported_from.as_ref()
    }

    pub fn fitness(&self) -> Option<&Fitness> {
        self.ibb_local.as_ref()?.judge_probes.as_ref()
    }

    /// Whether a judge is named that has done nothing yet, not even its check.
    pub fn awaits_judge(&self) -> bool {
        self.ibb_local.as_ref().is_some_and(|own| {
            own.score.is_some() && own.judge_probes.is_none() && own.throughput.judge.prompt_tokens == 0
        })
    }

    pub fn is_judged(&self) -> bool {
        self.ibb_local.as_ref().is_none_or(|local| local.score.is_some())
    }

    pub fn is_verdict_only(&self) -> bool {
        self.ibb_local.as_ref().is_some_and(|local| local.verdict_only)
    }

    pub fn warnings(&self) -> Vec<String> {
        self.ibb_local.as_ref().map(|local| local.warnings.sentences(&local.settings)).unwrap_or_default()
    }

    pub fn throughput(&self) -> Throughput {
        self.ibb_local.as_ref().map(|local| local.throughput).unwrap_or_default()
    }

    pub fn judge_status(&self) -> JudgeStatus {
        let Some(local) = &self.ibb_local else { return JudgeStatus::Reference };
        match local.judge_probes.as_ref().filter(|check| check.fingerprint.is_some() || check.wrong() > 0) {
            _ if local.score.is_none() => JudgeStatus::Absent,
            Some(Fitness { fit: true, .. }) => JudgeStatus::Fit,
            _ if local.accept_judge => JudgeStatus::Accepted,
            Some(_) => JudgeStatus::Unfit,
            None => JudgeStatus::Unchecked,
        }
    }

    /// Makes it the record of a run that applies the gates alone.
    pub fn remove_judge(&mut self) {
        self.judge_model = None;
        let local = self.ibb_local_mut();
        (local.score, local.judge_revision, local.settings.judge.model) = (None, None, None);
        local.self_judged = false;
        local.warnings.judge.clear();
    }
}
