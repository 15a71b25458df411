//! `rejudge`: a new run of a stored run's transcripts, scored by another judge.

use std::path::Path;

use anyhow::{Result, ensure};

use super::archive::Archive;
use super::command::{absolute, judge_arguments, suite_arguments};
use super::conclusion::{Outcome, conclude};
use super::driver::Driver;
use super::lone_judge::{JudgeSettings, LoneJudge};
use super::manifest::{Manifest, Throughput};
use super::phases::Phases;
use super::play::Assignment;
use super::provenance::score_settings;
use super::settings::{Generation, SuiteChoice};
use super::warnings::Warnings;
use super::{Failure, now, sizing};
use crate::digest::sha256_hex;
use crate::metrics::{Agreement, summarize};
use crate::pyjson::{self, Object, Value, dumps, object};
use crate::store::{self, RunFolder, TrialKey};
use crate::suite::case_bank_hash;

pub struct Rejudging<'a> {
    pub judge: JudgeSettings,
    pub suite: &'a SuiteChoice,
    pub results: &'a Path,
    pub run_id: &'a str,
    pub fresh: bool,
}

pub fn rejudge(archive: &Archive, order: &Rejudging) -> Result<Outcome, Failure> {
    let (Archive { run, before, cases, .. }, passes) = (archive, archive.before.subject.summary.passes);
    check_target(archive, order)?;
    let max_tokens = run.meta["max_tokens"].as_usize().unwrap_or(Generation::REFERENCE.max_tokens);
    let judge =
        LoneJudge::new(&order.judge, |examiner| sizing::of_judge(examiner, max_tokens, cases, passes))?;
    let (folder, mut manifest) =
        (RunFolder::open(order.results, order.run_id, order.fresh)?, manifest(archive, order, &judge));
    manifest.resume(folder.path())?;
    manifest.throughput.candidate = Throughput::of_run(&run.meta).candidate;

    let work = || {
        if folder.read_meta()?.is_none() {
            // So that a copy which is interrupted is known for one.
            folder.write_meta(&manifest.to_value())?;
        }
        let assignments = copy_trials(archive, &folder, &manifest)?;
        let mut phases = Phases::begin(&folder, manifest, &assignments)?;
        for error in store::read_errors(&run.path, &run.meta) {
            let key = TrialKey { case_id: &error.case_id, pass: error.pass };
            if run.played(key).is_none() {
                folder.record_error(key, Path::new(&error.case_path), &error.kind, &error.message)?;
            }
        }
        let mut driver = Driver::new(&judge.machine);
        phases.try_judge(&mut driver, judge.seated(), None)?;
        phases.score(&mut driver, judge.seated())?;
        let after = summarize(folder.path(), &phases.manifest.to_value());
        phases.manifest.agreement = Some(Agreement::between(&before.subject.summary, &after));
        folder.write_meta(&phases.manifest.to_value())?;
        conclude(&folder)
    };
    work().map_err(Failure::stopped)
}

fn check_target(
    Archive { run, .. }: &Archive,
    Rejudging { results, run_id, fresh, .. }: &Rejudging,
) -> Result<()> {
    let target = results.join(run_id);
    ensure!(
        target.canonicalize().ok() != run.path.canonicalize().ok(),
        "{} is the run itself, whose scores are kept; choose another --run-id",
        target.display()
    );
    RunFolder::check(results, run_id)?;
    let is_ours = |meta: Value| meta["ibb_local"]["rejudged_from"]["path"] == origin(&run.path).as_str();
    ensure!(
        *fresh || store::read_meta(&target)?.is_none_or(is_ours),
        "{} holds another run; choose another --run-id, or add --fresh to move it aside",
        target.display()
    );
    Ok(())
}

fn origin(run: &Path) -> String {
    run.canonicalize().unwrap_or_else(|_| absolute(run)).display().to_string()
}

/// The stored run's, with all that concerns the judge replaced.
fn manifest(
    Archive { run, before, chosen, is_unchanged, .. }: &Archive,
    order: &Rejudging,
    judge: &LoneJudge,
) -> Manifest {
    let (old, cases, judging) = (&run.meta, &before.subject.summary.cases, &order.judge.judging);
    let mut common = Value::from(Object::from_iter(
        old.entries().filter(|(key, _)| *key != "ibb_local").map(|(key, value)| (key.clone(), value.clone())),
    ));
    for (key, value) in [
        ("run_id", order.run_id.into()),
        ("n_cases", cases.len().into()),
        ("case_ids", cases.iter().map(|case| &case.id).collect()),
        ("started_at", now().into()),
        ("judge_model", Value::from(&order.judge.model)),
        ("judge_base_url", Value::Null),
        ("judge_extra_body", object! {}),
    ] {
        common.set(key, value);
    }
    if !is_unchanged {
        common.set("case_bank_hash", case_bank_hash(&chosen.suite.cases));
    }
    let mut ours = old.get("ibb_local").cloned().unwrap_or_else(|| {
        let identity =
            dumps(&["run_id", "candidate_model", "started_at"].iter().map(|&key| &old[key]).collect());
        object! { "play" => object! { "reference_run" => sha256_hex(identity.as_bytes()) } }
    });
    let (score, play) = (score_settings(&judge.examiner, &judge.participant), &ours["play"]);
    let is_self_judged =
        ["weights_sha256", "adapter_sha256", "number_format"].iter().all(|&key| play[key] == score[key]);
    let arguments = object! {
        "play" => &ours["arguments"]["play"],
        "machine" => &ours["arguments"]["machine"],
        "suite" => suite_arguments(order.suite, chosen),
        "judge" => judge_arguments(judging, &judge.participant),
    };
    for (key, value) in [
        ("version", env!("CARGO_PKG_VERSION").into()),
        ("suite", chosen.record(cases.len())),
        ("judge_revision", judge.participant.files.commit().into()),
        ("verdict_only", judging.verdict_only.into()),
        ("self_judged", is_self_judged.into()),
        ("warnings", pyjson::to_value(&Warnings::of_run(old).with_judge(judging, &judge.participant))),
        ("score", score),
        (
            "rejudged_from",
            object! { "path" => origin(&run.path), "judge_model" => &old["judge_model"], "backend" => judge.machine.backend_name() },
        ),
        ("arguments", arguments),
        ("agreement", Value::Null),
    ] {
        ours.set(key, value);
    }
    Manifest::new(common, ours)
}

/// Leaves alone what an earlier start has copied, and perhaps scored.
fn copy_trials(
    Archive { run, cases, .. }: &Archive,
    folder: &RunFolder,
    manifest: &Manifest,
) -> Result<Vec<Assignment>> {
    let mut assignments = Vec::new();
    for (case, pass) in cases.iter().flat_map(|case| (1..=manifest.passes()).map(move |pass| (case, pass))) {
        let key = TrialKey { case_id: &case.id, pass };
        let Some(played) = run.played(key) else {
            folder.save_unfinished(key, &store::read_transcript(&run.path, key).unwrap_or_default())?;
            continue;
        };
        let text = |transcript: &[Value]| dumps(&transcript.into());
        let is_copied = folder.played(key).is_some_and(|copy| {
            copy.play_fingerprint == played.play_fingerprint
                && text(&copy.transcript) == text(&played.transcript)
        });
        if !is_copied {
            folder.save_played(key, &played.transcript, played.trace, &played.play_fingerprint)?;
        }
        assignments.push(manifest.assignment(case.clone(), pass, played.play_fingerprint));
    }
    Ok(assignments)
}
