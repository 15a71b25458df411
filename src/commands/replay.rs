//! `replay`: whether stored trials come out the same when they are played again.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::channel;

use anyhow::{Result, ensure};
use ibb_benchmark::suite::Suite;
use ibb_engine::Workload;
use ibb_engine::devices::{Machine, Resources};
use ibb_files::Role;
use ibb_files::digest::sha256_hex;
use ibb_pyjson::{Value, dumps};
use ibb_results::record::{Identity, PlayTrace};
use ibb_results::report::{Column, Outline, Table};
use ibb_results::store::{self, StoredRun};
use serde::Serialize;

use crate::failure::Failure;
use crate::models::{ModelHost, ModelMetadata, Phase, ResolvedModel};
use crate::run::lineup::check_before_download;
use crate::run::play::{PlayDialogue, TrialEnd};
use crate::run::provenance::play_identity;
use crate::run::trials::{PlannedTrial, by_case};
use crate::run::workload;
use crate::settings::{CandidateOptions, SuiteChoice};

/// The most that a trial's log-probabilities may differ on average, in nats.
/// Other roundings give a few hundredths; a wrong weight, tenths or more.
const TOLERANCE: f64 = 0.1;

#[derive(Serialize)]
pub struct Replay {
    run: String,
    backend: String,
    /// The number of trials that the sample was drawn from.
    played: usize,
    pub differing: usize,
    tolerance: f64,
    trials: Vec<Replayed>,
}

#[derive(Serialize)]
struct Replayed {
    case_id: String,
    pass: usize,
    stored_backend: String,
    /// `exact`, or `log-probabilities` where the stored tokens were fed.
    method: &'static str,
    tokens: usize,
    /// Whether it has the same tokens and transcript, and for fed tokens the same log-probabilities too.
    identical: bool,
    agrees: bool,
    mean_difference: Option<f64>,
    max_difference: Option<f64>,
    detail: String,
}

struct Stored {
    transcript: Vec<Value>,
    trace: PlayTrace,
    /// Whether its backend is this one, and promises the same bits under any batching.
    is_exact: bool,
}

pub struct ReplaySettings {
    pub model: String,
    pub candidate: CandidateOptions,
    pub suite: SuiteChoice,
    pub resources: Resources,
    /// How many trials to play again.
    pub sample: usize,
}

pub fn replay(run: &StoredRun, settings: &ReplaySettings) -> Result<Replay, Failure> {
    settings.resources.limit_thread_pool();
    let generation = settings.candidate.generation;
    let suite = settings.suite.load()?.suite;
    let source = &settings.suite.source;
    let metadata = ModelMetadata::of_candidate(source, &settings.model, &settings.candidate)?;
    // The trials are chosen once the weights have been hashed, so only the weights can be checked here.
    let least = Workload { longest: 1, shared: 1, private: 0, group_size: 1 };
    check_before_download(&metadata.files, metadata.quantisation, least, &settings.resources)?;
    let model = Arc::new(ResolvedModel::new(metadata, source)?);
    let (planned_trials, played) =
        choose(run, &suite, &play_identity(&model, &generation, &suite), settings.sample)?;
    let machine = Machine::new(&settings.resources, &[&model.weights])?;
    let cases: Vec<_> = planned_trials.iter().map(|planned| planned.case.clone()).collect();
    let shape = workload::of_candidate(&model.metadata, generation.max_tokens, &cases, 1)?;
    let deployment = shape.deploy(model.clone(), &machine)?;

    let backend = machine.backend_name_for(&model.weights);
    let read = |planned: &PlannedTrial| {
        let played = run.played(planned.key())?;
        let trace = played.trace.candidate.unwrap_or_default();
        let is_exact = machine.devices.is_exact && trace.backend == backend;
        Some((
            (planned.case.id.clone(), planned.pass),
            Stored { transcript: played.transcript, trace, is_exact },
        ))
    };
    let stored: HashMap<_, _> = planned_trials.iter().filter_map(read).collect();
    let stored_of = |planned: &PlannedTrial| &stored[&(planned.case.id.clone(), planned.pass)];
    let (sender, results) = channel();
    let compare = |planned: &PlannedTrial, ending: TrialEnd| {
        Ok(sender.send(Replayed::new(planned, stored_of(planned), ending))?)
    };
    let open = |planned| {
        let stored = stored_of(planned);
        let mut play = PlayDialogue::new(&model.metadata, generation, planned, &backend, &compare);
        play.forced_replies = if stored.is_exact { &[] } else { &stored.trace.calls };
        Ok(play)
    };
    let phase = Phase { role: Role::Candidate, label: "Replaying", finished_earlier: 0 };
    let groups = by_case(&Vec::from_iter(&planned_trials));
    ModelHost::new(&machine)
        .generate(&deployment, phase, groups, open, &mut |_| Ok(()))
        .map_err(Failure::Fault)?;

    let mut trials: Vec<Replayed> = results.try_iter().collect();
    trials.sort_by(|a, b| (&a.case_id, a.pass).cmp(&(&b.case_id, b.pass)));
    let differing = trials.iter().filter(|trial| !trial.agrees).count();
    Ok(Replay {
        run: run.path.display().to_string(),
        backend,
        played,
        differing,
        tolerance: TOLERANCE,
        trials,
    })
}

/// Returns the sample, and how many trials it was drawn from. Trials are ranked by a hash, so a larger
/// sample holds a smaller one.
fn choose(
    run: &StoredRun,
    suite: &Suite,
    settings: &Identity,
    sample: usize,
) -> Result<(Vec<PlannedTrial>, usize)> {
    let recorded = run.record.ibb_local.as_ref().map(|own| own.play.clone()).unwrap_or_default();
    let (path, changed) = (run.path.display(), recorded.changes_to(settings));
    ensure!(
        changed.is_empty(),
        "{path} was played with other files or by another version; name those with --model and --cases:{changed}"
    );
    let mut trials = Vec::new();
    for key in store::trial_keys(&run.record) {
        trials.extend(run.played(key).map(|played| (key, played.trace.header.play_fingerprint)));
    }
    let played = trials.len();
    ensure!(played > 0, "{path} has no finished trial; repeat its command to play some");
    trials.sort_by_cached_key(|(key, _)| sha256_hex(format!("{}|{}", key.case_id, key.pass).as_bytes()));
    trials.truncate(sample);
    trials.sort_by_key(|(key, _)| (key.case_id, key.pass));
    let mut planned_trials = Vec::new();
    for (key, fingerprint) in trials {
        let case = suite.cases.iter().find(|case| {
            case.id == key.case_id && Identity::chain(Some(&recorded), &case.fingerprint) == fingerprint
        });
        ensure!(
            case.is_some(),
            "the suite {} does not have {} as it was played; name the one that does with --cases",
            suite.name,
            key.case_id
        );
        planned_trials
            .extend(case.map(|case| PlannedTrial::new(&run.record, case.clone(), key.pass, fingerprint)));
    }
    Ok((planned_trials, played))
}

impl Replayed {
    fn new(planned: &PlannedTrial, stored: &Stored, TrialEnd { transcript, trace, error }: TrialEnd) -> Self {
        let calls = || stored.trace.calls.iter().zip(&trace.calls);
        let pairs = calls().flat_map(|(old, new)| old.log_probabilities.iter().zip(&new.log_probabilities));
        let differences: Vec<f64> = pairs.map(|(old, new)| f64::from(old - new).abs()).collect();
        let other_turn = (0..transcript.len().max(stored.transcript.len()))
            .find(|&turn| transcript.get(turn).map(dumps) != stored.transcript.get(turn).map(dumps));
        let other_reply = calls().position(|(old, new)| {
            (old.prompt_tokens, &old.token_ids) != (new.prompt_tokens, &new.token_ids)
        });
        let fault = match (error, other_turn, other_reply) {
            (Some((kind, message)), ..) => Some(format!("{kind}: {message}")),
            (_, Some(turn), _) => Some(format!("the transcript differs from turn {turn} on")),
            (.., Some(index)) => Some(format!("the tokens of reply {} differ", index + 1)),
            _ if !stored.is_exact && differences.is_empty() => {
                Some("the run has stored no log-probabilities to compare".to_owned())
            }
            _ => None,
        };
        let differences = Some(differences).filter(|differences| !differences.is_empty() && fault.is_none());
        let mean = differences
            .as_ref()
            .map(|differences| differences.iter().sum::<f64>() / differences.len() as f64);
        let is_close = mean.is_none_or(|mean| mean <= if stored.is_exact { 0.0 } else { TOLERANCE });
        Self {
            case_id: planned.case.id.clone(),
            pass: planned.pass,
            stored_backend: stored.trace.backend.clone(),
            method: if stored.is_exact { "exact" } else { "log-probabilities" },
            tokens: stored.trace.calls.iter().map(|call| call.token_ids.len()).sum(),
            identical: fault.is_none() && mean.is_none_or(|mean| mean == 0.0),
            agrees: fault.is_none() && is_close,
            mean_difference: mean,
            max_difference: differences.map(|differences| differences.into_iter().fold(0.0, f64::max)),
            detail: fault
                .unwrap_or_else(|| if is_close { "" } else { "the log-probabilities differ" }.to_owned()),
        }
    }
}

impl Replay {
    pub fn outline(&self) -> Outline {
        let row = |trial: &Replayed| {
            let result = match (trial.identical, trial.agrees) {
                (true, _) => "identical".to_owned(),
                (_, true) => "within tolerance".to_owned(),
                _ => format!("DIFFERS: {}", trial.detail),
            };
            let [mean, max] = [trial.mean_difference, trial.max_difference]
                .map(|nats| nats.map_or(String::new(), |nats| format!("{nats:.4}")));
            vec![
                trial.case_id.clone(),
                trial.pass.to_string(),
                trial.tokens.to_string(),
                mean,
                max,
                trial.method.to_owned(),
                result,
            ]
        };
        let columns = [Column::text("case")]
            .into_iter()
            .chain(["pass", "tokens", "mean, nats", "most, nats"].map(Column::figure));
        let table = Table::new(
            "Trials, and how their log-probabilities differ",
            columns.chain(["method", "result"].map(Column::text)),
            self.trials.iter().map(row),
        );
        let (count, identical) =
            (self.trials.len(), self.trials.iter().filter(|trial| trial.identical).count());
        let headline = format!(
            "Identical: {identical} of {count}; within tolerance: {}; differing: {}",
            count - identical - self.differing,
            self.differing
        );
        let fed = self.trials.iter().find(|trial| trial.method != "exact").map(|trial| {
            format!(
                "Nothing promises that {} gives the bits of {}. So the stored tokens were fed, and a trial agrees if its log-probabilities differ by at most {TOLERANCE} nats on average.",
                self.backend, trial.stored_backend
            )
        });
        let facts =
            vec![("Sample", format!("{count} of {} trials", self.played)), ("Backend", self.backend.clone())];
        Outline::new(format!("Replay of {}", self.run), facts, &headline, Vec::from_iter(fed), vec![table])
    }
}
