//! What a run records of itself in `run.json`, `trace.json` and `reviews.json`, as plain data.

mod agreement;
mod command;
mod fitness;
mod flags;
mod format_1;
mod identity;
mod official;
mod reviews;
mod run;
mod run_file;
mod scope;
mod settings;
pub mod shard;
mod throughput;
mod trace;
mod urls;
mod warnings;

pub use agreement::{Agreement, AgreementRate, Flip};
pub use command::shell_line;
pub use fitness::{Fitness, JudgeStatus};
pub use identity::Identity;
pub use official::{OFFICIAL, OFFICIAL_CASES};
pub use reviews::{Review, ReviewLog, ReviewVerdict, Sample, transcript_id};
pub use run::{
    CaseLabels, IbbLocalRecord, ImportedFrom, MachineRecord, RejudgedFrom, RunRecord, Selection, SuiteRecord,
};
pub use run_file::{FORMAT_VERSION, MAX_PASSES, NewerFormat};
pub use scope::Scope;
pub use settings::{
    CandidateSettings, ChatSettings, Generation, JudgeSettings, RecordedSettings, SuiteSettings,
};
pub use shard::{Shard, ShardRecord};
pub use throughput::{PhaseUsage, StepCounts, Throughput};
pub use trace::{
    CONTEXT_ERROR, JudgeTrace, PlayTrace, TRIAL_FORMAT_VERSION, Trace, TraceHeader, TracedCompletion,
};
pub(crate) use urls::text_without_secrets;
pub use warnings::Warnings;

/// How the reference harness writes a time.
pub(crate) const TIME_FORMAT: &str = "%Y-%m-%d %H:%M:%S";

/// The local time.
pub fn now() -> String {
    chrono::Local::now().format(TIME_FORMAT).to_string()
}
