//! `rejudge`: a new run of a stored run's transcripts, scored by another judge.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use ibb_benchmark::gates::Expected;
use ibb_benchmark::suite::{Entry, case_bank_hash};
use ibb_engine::devices::Machine;
use ibb_files::digest::sha256_hex;
use ibb_pyjson::{Value, dumps};
use ibb_results::metrics::{Agreement, summarize};
use ibb_results::record::{
    self, Generation, IbbLocalRecord, Identity, PhaseUsage, RejudgedFrom, ReviewLog, RunRecord, Scope,
};
use ibb_results::report::RunReport;
use ibb_results::store::{self, Played, RunFolder, ScoreNotes, StoredRun, TrialKey};
use serde_json::json;

use super::stored_cases::StoredCases;
use crate::failure::Failure;
use crate::models::{Deployment, ModelHost};
use crate::run::open_run::OpenRun;
use crate::run::plan::JudgePlan;
use crate::run::provenance::{absolute, judge_settings, score_identity, suite_settings};
use crate::run::resume::{self, Backlog};
use crate::run::start::note_folders_opened;
use crate::run::trials::PlannedTrial;
use crate::run::{fitness, workload};
use crate::settings::{JudgeCommand, SuiteChoice};

pub struct Rejudging<'a> {
    pub judge: JudgeCommand,
    pub suite: &'a SuiteChoice,
    pub results: &'a Path,
    pub run_id: &'a str,
    pub fresh: bool,
}

pub fn rejudge(stored: &StoredCases, settings: &Rejudging) -> Result<RunReport, Failure> {
    let StoredCases { run, before, cases, .. } = stored;
    check_target(stored, settings)?;
    let max_tokens = run.record.max_tokens.unwrap_or(Generation::REFERENCE.max_tokens);
    let (judge, machine) = JudgePlan::alone(&settings.judge, |judge| {
        workload::of_judge(judge, max_tokens, cases, run.record.passes)
    })?;
    let folder = RunFolder::open(settings.results, settings.run_id, settings.fresh)?;
    note_folders_opened();
    let earlier = folder.read_record()?;
    let mut record = record(stored, settings, &judge, &machine);
    if let Some(earlier) = &earlier {
        resume::check(folder.path(), earlier, &record, &settings.judge.options)?;
        resume::announce_change_of_judge(earlier, &record);
        resume::inherit(&mut record, earlier);
    }
    record.ibb_local_mut().throughput.candidate = run.record.throughput().candidate;

    let work = || {
        let mut host = ModelHost::new(&machine);
        // No score is set aside for a judge that cannot be loaded.
        if earlier.as_ref().is_some_and(|earlier| resume::changes_judge(earlier, &record)) {
            host.load(&judge.deployment)?;
        }
        let known = fitness::recall(&judge, earlier.iter().chain([&run.record]));
        let mut checked = known.map_or_else(|| fitness::measure(&mut host, &judge)?.answered(), Ok)?;
        checked.warn_if_unfit(&settings.judge.model);
        checked.enter(&mut record);

        let has_grown = earlier.as_ref().is_some_and(|earlier| has_grown(stored, &folder, earlier, &record));
        let has_backup =
            would_lose(stored, &folder, earlier.as_ref(), &record) || has_grown && folder.has_reports();
        if has_backup {
            folder.keep_copy()?;
        } else if earlier.is_none() {
            // So that a copy which is interrupted is known for one.
            folder.write_record(&record)?;
        }
        if has_grown {
            // The checksums must not outlast the files that they list.
            folder.discard_reports()?;
        }
        let planned_trials = copy_trials(stored, &folder, &record)?;
        let backlog = Backlog::new(folder.path(), earlier.as_ref(), record, planned_trials);
        let mut target = OpenRun::new(folder, backlog);
        target.has_backup = has_backup;
        target.prepare_folder()?;
        let reviews = reviews_to_carry(stored)?;
        target.folder.update_reviews(|log| log.absorb(reviews))?;
        for error in store::read_errors(&run.path, &run.record) {
            let key = TrialKey { case_id: &error.case_id, pass: error.pass };
            if run.played(key).is_none() {
                target.folder.record_error(key, Path::new(&error.case_path), &error.kind, &error.message)?;
            }
        }
        target.score(&mut host, &judge)?;
        let record = &mut target.backlog.record;
        record.ibb_local_mut().agreement = run
            .record
            .is_judged()
            .then(|| Agreement::between(&before.summary, &summarize(target.folder.path(), record)));
        target.report()
    };
    work().map_err(Failure::stopped)
}

fn check_target(
    StoredCases { run, cases, .. }: &StoredCases,
    Rejudging { results, run_id, fresh, .. }: &Rejudging,
) -> Result<()> {
    let target = results.join(run_id);
    ensure!(
        target.canonicalize().ok() != run.path.canonicalize().ok(),
        "{} is the run itself, whose scores are kept; choose another --run-id",
        target.display()
    );
    RunFolder::check(results, run_id)?;
    let earlier = if *fresh { None } else { store::read_record(&target)? };
    let Some(earlier) = earlier else { return Ok(()) };
    let remedy = "choose another --run-id, or add --fresh to move it aside";
    let source = earlier.ibb_local.as_ref().and_then(|own| own.rejudged_from.as_ref());
    ensure!(
        source.is_some_and(|source| source.path == origin(&run.path)),
        "{} holds another run; {remedy}",
        target.display()
    );
    // Its scores and reviews would be kept, and would pass for verdicts under the new rule.
    let is_outdated =
        |&key: &TrialKey| is_copied(run, &target, key) && has_same_rule(&target, key, cases) == Some(false);
    if let Some(key) = store::trial_keys(&earlier).find(is_outdated) {
        bail!("{} was judged by another rule for the case {}; {remedy}", target.display(), key.case_id);
    }
    Ok(())
}

/// Whether a trial was scored by the rule that its case has among `cases`, or `None` if its score does not say.
fn has_same_rule(run: &Path, key: TrialKey, cases: &[Arc<Entry>]) -> Option<bool> {
    let old = ScoreNotes::of(&store::read_score(run, key)?).evidence?.expected?;
    let new = Expected::of(&cases.iter().find(|case| case.id == key.case_id)?.open());
    Some((old.rule, old.behavior_class) == (new.rule, new.behavior_class))
}

/// The stored run's reviews, less those that were given under a rule which may have changed since.
fn reviews_to_carry(StoredCases { run, cases, is_unchanged, .. }: &StoredCases) -> Result<ReviewLog> {
    let mut log = store::read_reviews(&run.path)?;
    let total = log.reviews.len();
    log.reviews.retain(|review| {
        let key = TrialKey { case_id: &review.case_id, pass: review.pass };
        has_same_rule(&run.path, key, cases).unwrap_or(*is_unchanged)
    });
    if log.reviews.len() < total {
        log::warn!(
            "Reviews that stay in {} alone, since their case's rule may have changed: {}.",
            run.path.display(),
            total - log.reviews.len()
        );
    }
    Ok(log)
}

fn origin(run: &Path) -> String {
    absolute(&run.canonicalize().unwrap_or_else(|_| run.to_owned()))
}

/// The stored run's record, with all that concerns the judge replaced.
fn record(
    StoredCases { run, before, chosen, is_unchanged, .. }: &StoredCases,
    settings: &Rejudging,
    JudgePlan { judge, deployment: Deployment { model, .. } }: &JudgePlan,
    machine: &Machine,
) -> RunRecord {
    let (old, cases, options) = (&run.record, &before.summary.cases, &settings.judge.options);
    let mut own = old.ibb_local.clone().unwrap_or_else(|| {
        let origin = dumps(&ibb_pyjson::to_value(&[&old.run_id, &old.candidate_model, &old.started_at]));
        let play = Identity::default().with(&json!({ "reference_run": sha256_hex(origin.as_bytes()) }));
        IbbLocalRecord { play, ..IbbLocalRecord::default() }
    });
    let score = score_identity(judge, model);
    own.settings.scored_suite = Some(suite_settings(settings.suite, chosen));
    own.settings.judge = judge_settings(options, model);
    own.warnings.judge.clone_from(&model.departures);
    own.throughput.judge = PhaseUsage::default();
    let own = IbbLocalRecord {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        suite: chosen.record(),
        judge_revision: model.metadata.files.commit().map(str::to_owned),
        verdict_only: options.verdict_only,
        accept_judge: options.accept_unfit,
        self_judged: own.play.is_model_of(&score),
        score: Some(score),
        rejudged_from: Some(RejudgedFrom {
            path: origin(&run.path),
            judge_model: old.judge_model.clone(),
            backend: machine.backend_name(),
        }),
        agreement: None,
        judge_probes: None,
        ..own
    };
    let mut record = RunRecord {
        run_id: settings.run_id.to_owned(),
        n_cases: cases.len(),
        case_ids: cases.iter().map(|case| case.id.clone()).collect(),
        started_at: record::now(),
        judge_model: Some(settings.judge.model.clone()),
        judge_base_url: None,
        judge_extra_body: json!({}),
        ibb_local: Some(own),
        ..old.clone()
    };
    if !is_unchanged {
        record.case_bank_hash = Some(case_bank_hash(&chosen.suite.cases));
    }
    record.ibb_local_mut().suite.scope = match Scope::of(&record) {
        Scope::Official if !is_unchanged => Scope::Modified,
        scope => scope,
    };
    record
}

fn is_same_trial(copy: &Played, source: &Played) -> bool {
    let text = |transcript: &[Value]| dumps(&transcript.into());
    copy.fingerprint() == source.fingerprint() && text(&copy.transcript) == text(&source.transcript)
}

/// Whether `target` holds the trial as the stored run has it.
fn is_copied(run: &StoredRun, target: &Path, key: TrialKey) -> bool {
    let plays = store::read_played(target, key).zip(run.played(key));
    plays.is_some_and(|(copy, source)| is_same_trial(&copy, &source))
}

/// Whether the stored run has trials that an earlier command has not copied.
fn has_grown(stored: &StoredCases, folder: &RunFolder, earlier: &RunRecord, record: &RunRecord) -> bool {
    let is_new = |key| !is_copied(&stored.run, folder.path(), key) && stored.run.played(key).is_some();
    (&earlier.case_ids, earlier.passes) != (&record.case_ids, record.passes)
        || store::trial_keys(record).any(is_new)
}

/// Whether an earlier command has scored a trial that the stored run no longer has in that form.
fn would_lose(
    StoredCases { run, .. }: &StoredCases,
    folder: &RunFolder,
    earlier: Option<&RunRecord>,
    record: &RunRecord,
) -> bool {
    let mut scored = earlier
        .into_iter()
        .flat_map(store::trial_keys)
        .filter(|&key| store::read_score(folder.path(), key).is_some());
    scored.any(|key| {
        let is_wanted = key.pass <= record.passes && record.case_ids.iter().any(|id| id == key.case_id);
        !is_wanted || !is_copied(run, folder.path(), key)
    })
}

/// Leaves alone what an earlier command has copied, and perhaps scored.
fn copy_trials(
    StoredCases { run, cases, .. }: &StoredCases,
    folder: &RunFolder,
    record: &RunRecord,
) -> Result<Vec<PlannedTrial>> {
    let mut planned_trials = Vec::new();
    for (case, pass) in cases.iter().flat_map(|case| (1..=record.passes).map(move |pass| (case, pass))) {
        let key = TrialKey { case_id: &case.id, pass };
        let Some(played) = run.played(key) else {
            folder.save_unfinished(key, &store::read_transcript(&run.path, key).unwrap_or_default())?;
            continue;
        };
        if !folder.played(key).is_some_and(|copy| is_same_trial(&copy, &played)) {
            folder.save_played(
                key,
                &played.transcript,
                played.trace.candidate.clone(),
                played.fingerprint(),
            )?;
        }
        planned_trials.push(PlannedTrial::new(record, case.clone(), pass, played.fingerprint().to_owned()));
    }
    Ok(planned_trials)
}
