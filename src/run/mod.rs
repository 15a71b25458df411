//! A run from end to end: check, play, score, report.

mod conclusion;
mod examiner;
mod machine;
mod manifest;
mod merge;
mod participant;
mod phases;
mod placement;
mod play;
mod preflight;
mod progress;
mod provenance;
mod replay_requests;
mod score;
mod settings;
mod shard;
mod sizing;
mod suites;
mod trace;
mod warnings;
mod worker;

use crate::store::RunFolder;
pub use conclusion::Outcome;
use conclusion::conclude;
pub use machine::Machine;
use manifest::Manifest;
pub use merge::{Merge, merge};
use phases::Phases;
use play::Assignment;
use preflight::{Inputs, Setup};
pub use replay_requests::replay_requests;
pub use settings::{Generation, Loading, MAX_PASSES, Resources, Settings, SuiteChoice};
pub use shard::Shard;
pub use sizing::Shape;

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
    let finished =
        Phases::new(&setup, &folder, &mut manifest)?.run(&assignments).and_then(|()| conclude(&folder));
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
    let (names, stages) = (&setup.machine.devices.names, setup.for_candidate.stages.len());
    if names.len() > 1 {
        let unused = &names[names.len() - names.len() % stages..];
        let unused =
            if unused.is_empty() { String::new() } else { format!("; left over: {}", unused.join(", ")) };
        eprintln!(
            "Copies of the candidate: {}{unused}",
            setup.machine.groups(&setup.for_candidate).join(", ")
        );
    }
    setup.warnings.sentences().iter().for_each(|warning| eprintln!("Warning: {warning}"));
}
