//! A run from end to end: check, play, score, report.

mod examiner;
mod machine;
mod manifest;
mod participant;
mod phases;
mod play;
mod preflight;
mod progress;
mod provenance;
mod replay_requests;
mod score;
mod settings;
mod sizing;
mod suites;
mod trace;
mod worker;

use std::path::PathBuf;

use anyhow::Result;

use crate::engine::Usage;
use crate::pyjson::{self, Value, object};
use crate::store::RunFolder;
use crate::{metrics, report};
pub use machine::Machine;
use manifest::Manifest;
use phases::Phases;
use play::Assignment;
use preflight::{Inputs, Setup};
pub use replay_requests::replay_requests;
pub use settings::{Generation, Resources, Settings, SuiteChoice};
pub use sizing::Shape;
use trace::Tally;

pub struct Outcome {
    pub folder: PathBuf,
    /// `summary.json`.
    pub summary: Value,
    pub report: String,
    pub unscored: usize,
}

pub enum Failure {
    /// Something that the user gave is wrong; nothing was run.
    Refused(anyhow::Error),
    /// The work began and could not go on.
    Fault(anyhow::Error),
}

impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        Self::Refused(error)
    }
}

fn now() -> String {
    chrono::Local::now().format("%Y-%m-%d %H:%M:%S").to_string()
}

pub fn run(settings: &Settings) -> Result<Outcome, Failure> {
    // Hashing, templates and grammar masks keep to --threads too. Zero means all cores.
    rayon::ThreadPoolBuilder::new().num_threads(settings.resources.threads.unwrap_or(0)).build_global().ok();
    let inputs = Inputs::gather(settings)?;
    let setup = Setup::new(settings, &inputs)?;

    let folder = RunFolder::open(&settings.results, &inputs.run_id, settings.fresh)?;
    let mut manifest = setup.manifest(&now());
    manifest.resume(&folder)?;

    let assignments = assign(&setup, &manifest);
    announce(&setup);
    let finished = Phases::new(&setup, &folder, &mut manifest)?
        .run(&assignments)
        .and_then(|()| conclude(&setup, &folder, &manifest, &assignments));
    finished.map_err(|error| {
        Failure::Fault(
            error.context("the run stopped (finished trials are kept; repeat the command to resume)"),
        )
    })
}

/// A case's passes are neighbours, so they are played together and share its prompt.
fn assign(setup: &Setup, manifest: &Manifest) -> Vec<Assignment> {
    let mut assignments = Vec::new();
    for case in &setup.inputs.cases {
        let fingerprints = manifest.fingerprints(&case.fingerprint);
        for pass in 1..=setup.settings.passes {
            let (play_fingerprint, score_fingerprint) = fingerprints.clone();
            assignments.push(Assignment { case: case.clone(), pass, play_fingerprint, score_fingerprint });
        }
    }
    assignments
}

fn announce(setup: &Setup) {
    eprintln!(
        "Run {}: {} cases x {} passes; {}, {} threads, KV budget {}, up to {} trials at once",
        setup.inputs.run_id,
        setup.inputs.cases.len(),
        setup.settings.passes,
        setup.machine.backend_name(),
        setup.machine.threads,
        machine::size_text(setup.for_candidate.cache_bytes),
        setup.for_candidate.concurrency
    );
    setup.warnings.iter().for_each(|warning| eprintln!("Warning: {warning}"));
}

fn usage_text(usage: Usage) -> String {
    format!(
        "{}; {} prompt tokens, {:.0}% from cache; {} generated; {:.0} tokens/s",
        progress::duration_text(usage.seconds),
        usage.prompt_tokens,
        100.0 * usage.cache_share(),
        usage.generated_tokens,
        usage.tokens_per_second()
    )
}

/// Writes the summary and the report, from what is in the folder.
fn conclude(
    setup: &Setup,
    folder: &RunFolder,
    manifest: &Manifest,
    assignments: &[Assignment],
) -> Result<Outcome> {
    let (inputs, throughput) = (setup.inputs, manifest.throughput);
    let trials = assignments.iter().filter_map(|assignment| phases::played(folder, assignment));
    let tally = Tally::count(trials, setup.settings.generation.max_tokens);
    let context = report::Context {
        suite_name: inputs.chosen.suite.name.clone(),
        suite_fingerprint: inputs.chosen.suite.fingerprint(),
        scope: inputs.chosen.scope(inputs.cases.len()),
        self_judged: inputs.is_self_judged(),
        judge_probes: manifest.judge_probes.map(|probes| (probes.right, probes.total)),
        notices: [setup.warnings.clone(), tally.notices()].concat(),
        throughput: [("Candidate", throughput.candidate), ("Judge", throughput.judge)]
            .map(|(label, usage)| (label.to_owned(), usage_text(usage)))
            .into(),
        generated_at: now(),
    };
    let figures =
        metrics::summarize(folder.path(), &folder.read_meta()?.unwrap_or_else(|| manifest.to_value()));
    let mut summary = figures.to_value();
    summary.set(
        "ibb_local",
        object! {
            "format_version" => crate::store::FORMAT_VERSION,
            "scope" => context.scope.name(),
            "gates_only" => pyjson::to_value(&figures.gates_only),
            "judge_probes" => pyjson::to_value(&manifest.judge_probes),
            "unreliable_judge" => manifest.judge_probes.is_some_and(|probes| probes.right < probes.total),
            "counts" => pyjson::to_value(&tally),
            "notices" => context.notices.clone(),
            "throughput" => pyjson::to_value(&throughput),
        },
    );
    folder.write_summary(&summary)?;
    folder.write_report(&report::markdown(&figures, &context))?;
    Ok(Outcome {
        folder: folder.path().to_owned(),
        summary,
        report: report::terminal(&figures, &context),
        unscored: figures.unscored,
    })
}
