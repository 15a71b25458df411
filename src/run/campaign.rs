//! The runs of one command: each candidate plays, and then one judge scores them all.

use anyhow::{Result, bail};

use super::conclusion::{Outcome, conclude};
use super::driver::{Driver, Seat};
use super::manifest::Manifest;
use super::phases::{Judge, Phases};
use super::play::Candidate;
use super::preflight::{Draft, Inputs, Selection, Setup};
use super::settings::Settings;
use super::{Failure, now};
use crate::chat::Role;
use crate::status_line::size_text;
use crate::store::RunFolder;

/// `all` differ in their candidate alone.
pub fn drafts<'a>(all: &'a [Settings], selection: &'a Selection) -> Result<Vec<Draft<'a>>> {
    let mut drafts: Vec<Draft> = Vec::new();
    for settings in all {
        let draft = Draft::new(settings, selection)?;
        if let Some(twin) = drafts.iter().find(|other| other.run_id == draft.run_id) {
            bail!(
                "{} and {} would share the run folder {}; name each model once, and rename a folder if need be",
                twin.settings.model,
                settings.model,
                draft.run_id
            );
        }
        drafts.push(draft);
    }
    Ok(drafts)
}

pub fn run(all: &[Settings]) -> Result<Vec<Outcome>, Failure> {
    all[0].resources.limit_pool();
    let selection = Selection::new(&all[0])?;
    let inputs = drafts(all, &selection)?.into_iter().map(Draft::admit).collect::<Result<Vec<_>>>()?;
    let machine = Inputs::machine(&inputs)?;
    let setups = inputs.iter().map(|inputs| Setup::new(inputs, &machine)).collect::<Result<Vec<_>>>()?;

    let (mut folders, mut manifests) = (Vec::new(), Vec::new());
    for setup in &setups {
        let Inputs { settings, run_id, .. } = setup.inputs;
        let (folder, mut manifest) =
            (RunFolder::open(&settings.results, run_id, settings.fresh)?, setup.manifest(&now()));
        manifest.resume(folder.path())?;
        folders.push(folder);
        manifests.push(manifest);
    }
    let mut driver = Driver::new(&machine);
    all[0].request_log.as_deref().map_or(Ok(()), |path| driver.log_requests(path))?;
    let finished =
        work(driver, &setups, &folders, manifests).and_then(|()| folders.iter().map(conclude).collect());
    finished.map_err(Failure::stopped)
}

fn work<'a>(
    mut driver: Driver<'a>,
    setups: &'a [Setup],
    folders: &[RunFolder],
    manifests: Vec<Manifest>,
) -> Result<()> {
    let assignments: Vec<_> =
        manifests.iter().map(|manifest| manifest.assignments(&setups[0].inputs.selection.cases)).collect();
    let mut runs = Vec::new();
    for (index, manifest) in manifests.into_iter().enumerate() {
        announce(&setups[index]);
        let phases = Phases::begin(&folders[index], manifest, &assignments[index])?;
        phases.announce_resumption(assignments[index].len());
        runs.push((&setups[index], phases));
    }
    // A candidate that is also the judge plays last, and stays loaded.
    runs.sort_by_key(|(setup, _)| setup.inputs.is_self_judged());
    let Setup { inputs, for_judge, .. } = runs[runs.len() - 1].0;
    let judge = Judge {
        examiner: &inputs.examiner,
        seat: Seat { role: Role::Judge, participant: inputs.judge(), allocation: for_judge },
    };
    // With several candidates, the judge is loaded only once, and so is tried after they have played.
    if let [(_, only)] = &mut runs[..] {
        only.try_judge(&mut driver, judge, None)?;
    }
    for (Setup { inputs, for_candidate, .. }, phases) in &mut runs {
        let seat = Seat { role: Role::Candidate, participant: &inputs.candidate, allocation: for_candidate };
        phases.play(&mut driver, seat, Candidate::of(&inputs.candidate, inputs.settings.generation))?;
    }
    let mut probes = runs.iter().find_map(|(_, phases)| phases.manifest.judge_probes);
    for (_, phases) in &mut runs {
        probes = Some(phases.try_judge(&mut driver, judge, probes)?);
        phases.score(&mut driver, judge)?;
    }
    Ok(())
}

fn announce(Setup { inputs, machine, for_candidate, warnings, .. }: &Setup) {
    tell!(
        "Run {}: {} cases x {} passes; {}, {} threads, KV budget {}, up to {} trials at once",
        inputs.run_id,
        inputs.selection.cases.len(),
        inputs.settings.passes,
        machine.backend_name(),
        machine.threads,
        size_text(for_candidate.cache_bytes),
        for_candidate.concurrency
    );
    let (names, stages) = (&machine.devices.names, for_candidate.stages.len());
    if names.len() > 1 {
        let unused = &names[names.len() - names.len() % stages..];
        let unused =
            if unused.is_empty() { String::new() } else { format!("; left over: {}", unused.join(", ")) };
        tell!("Copies of the candidate: {}{unused}", machine.groups(for_candidate).join(", "));
    }
    warnings.sentences().iter().for_each(|warning| tell!("Warning: {warning}"));
}
