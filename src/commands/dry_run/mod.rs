//! `--dry-run`: what a command would do. It fetches no weights, loads no model and writes no run.

mod elsewhere;
mod outlook;

use anyhow::Result;
pub use elsewhere::plan_for;
use ibb_engine::devices::{DoesNotFit, Machine};
use ibb_hub::check_disk;
use ibb_results::record::SuiteRecord;
use ibb_results::report::{Column, Outline, Table};
use ibb_results::store;
use outlook::{Outlook, Remaining};
use serde::Serialize;

use crate::run::fitness;
use crate::run::plan::{CandidatePlan, RunPlan};
use crate::run::preflight::{CheckedCandidate, Preflight};
use crate::run::start::Records;
use crate::run::trials::TrialState;
use crate::run::workload::WorkloadShape;
use crate::settings::Settings;

/// The plan for one candidate.
pub trait DryRun: Serialize {
    fn fits(&self) -> bool;
    fn outline(&self) -> Outline;
}

#[derive(Serialize)]
pub struct Plan {
    #[serde(flatten)]
    work: Work,
    /// Absent while weights are still to be downloaded, or if a model does not fit.
    machine: Option<MachineState>,
    #[serde(flatten)]
    outlook: Outlook,
}

#[derive(Serialize)]
struct Work {
    run_id: String,
    folder: String,
    model: String,
    judge: String,
    /// Whether the judge scores only if it passes its check.
    judge_must_be_fit: bool,
    suite: SuiteRecord,
    cases: usize,
    passes: usize,
    trials: usize,
    tokens: Roles<Tokens>,
    awaits_download: bool,
}

#[derive(Serialize)]
struct Roles<T> {
    candidate: T,
    judge: T,
}

/// The tokens in each case's first request. Later ones depend on the replies.
#[derive(Serialize)]
struct Tokens {
    shortest: usize,
    mean: usize,
    longest: usize,
    common_prefix: usize,
    /// The sum over all trials.
    sent: usize,
    /// The tokens left to compute when the common prefix and each case's prompt are computed once.
    to_compute: usize,
}

/// What is known once the weights have been hashed.
#[derive(Serialize)]
struct MachineState {
    backend: String,
    threads: usize,
    concurrency: usize,
    memory: Roles<String>,
    /// Absent until the judge has taken its check.
    judge_fit: Option<bool>,
    played: usize,
    scored: usize,
    warnings: Vec<String>,
}

pub fn plan(settings: &Settings) -> Result<Vec<Plan>> {
    settings.resources.limit_thread_pool();
    let preflight = Preflight::new(settings)?;
    let awaits_download = preflight.awaits_download()?;
    let work = |index| Work::of(settings, &preflight, index, awaits_download);
    let works = Vec::from_iter((0..settings.candidates.len()).map(work));
    let lineup = preflight.lineup();
    let problem = if awaits_download {
        check_disk(preflight.model_files()).err()
    } else {
        match RunPlan::new(settings, preflight) {
            Ok(run_plan) => return plan_with_weights(&run_plan, works),
            Err(error) if error.is::<DoesNotFit>() => Some(error),
            Err(error) => return Err(error),
        }
    };
    let lineup = lineup?;
    let placer = Machine::new(&settings.resources, &[])?.placer(lineup.most_weight_bytes());
    let plan = |(index, work): (usize, Work)| {
        let remaining = Remaining { to_play: work.trials, to_judge: work.trials, checks_judge: index == 0 };
        let mut outlook = Outlook::new(&placer, &lineup, index, remaining)?;
        // The problem may lie with another candidate, or with weights that are larger than the config says.
        if let Some(problem) = problem.as_ref().filter(|_| outlook.fits) {
            outlook.add_problem(problem.to_string());
        }
        Ok(Plan { work, machine: None, outlook })
    };
    works.into_iter().enumerate().map(plan).collect()
}

fn plan_with_weights(run_plan: &RunPlan, works: Vec<Work>) -> Result<Vec<Plan>> {
    let placer = run_plan.machine.placer(run_plan.lineup.most_weight_bytes());
    let plan = |(index, work): (usize, Work)| {
        let candidate = &run_plan.candidates[index];
        let folder = run_plan.settings.results.join(&candidate.run_id).display().to_string();
        let work = Work { run_id: candidate.run_id.clone(), folder, ..work };
        let state = MachineState::of(run_plan, candidate)?;
        let has_no_judge = work.judge_must_be_fit && state.judge_fit == Some(false);
        let remaining = Remaining {
            to_play: work.trials.saturating_sub(state.played),
            to_judge: if has_no_judge { 0 } else { work.trials.saturating_sub(state.scored) },
            checks_judge: index == 0 && state.judge_fit.is_none(),
        };
        let outlook = Outlook::new(&placer, &run_plan.lineup, index, remaining)?;
        Ok(Plan { work, machine: Some(state), outlook })
    };
    works.into_iter().enumerate().map(plan).collect()
}

impl Tokens {
    fn of(WorkloadShape { first_prompts, demand, workload, .. }: WorkloadShape, cases: usize) -> Self {
        let common_prefix = demand.common_prefix;
        Self {
            shortest: first_prompts.shortest,
            mean: workload.shared,
            longest: first_prompts.longest,
            common_prefix,
            sent: first_prompts.total * workload.group_size,
            to_compute: first_prompts.total - common_prefix * (cases - 1),
        }
    }
}

impl MachineState {
    fn of(plan: &RunPlan, candidate: &CandidatePlan) -> Result<Self> {
        let RunPlan { settings, machine, judge, .. } = plan;
        let allocation = &candidate.deployment.allocation;
        let run = settings.results.join(&candidate.run_id);
        let earlier = if settings.fresh { None } else { store::read_record(&run)? };
        let records = Records::new(plan, candidate, &run, earlier)?;
        let warnings = records.wanted.warnings();
        let mut checked = fitness::recall(judge, &records.earlier);
        let backlog = records.into_backlog(plan, &run, checked.as_mut())?;
        let reaching = |state: TrialState| if settings.fresh { 0 } else { backlog.count(state) };
        Ok(Self {
            backend: machine.backend_name(),
            threads: machine.threads,
            concurrency: allocation.concurrency,
            memory: Roles {
                candidate: machine.memory_text(allocation),
                judge: machine.memory_text(&judge.deployment.allocation),
            },
            judge_fit: checked.map(|checked| checked.fitness.fit),
            played: reaching(TrialState::Played),
            scored: reaching(TrialState::Scored),
            warnings,
        })
    }
}

impl Work {
    fn of(settings: &Settings, preflight: &Preflight, index: usize, awaits_download: bool) -> Self {
        let Preflight { candidates, run_ids, judge_shape, .. } = preflight;
        let CheckedCandidate { selection, model, shape } = &candidates[index];
        let run_id = &run_ids[index];
        let cases = selection.cases.len();
        Self {
            run_id: run_id.clone(),
            folder: settings.results.join(run_id).display().to_string(),
            model: model.files.name.clone(),
            judge: settings.judge.model.as_ref().unwrap_or(&model.files.name).clone(),
            judge_must_be_fit: settings.judge.needs_fit_judge(),
            suite: selection.chosen.record_of(&selection.cases),
            cases,
            passes: settings.passes,
            trials: cases * settings.passes,
            tokens: Roles { candidate: Tokens::of(*shape, cases), judge: Tokens::of(*judge_shape, cases) },
            awaits_download,
        }
    }
}

impl DryRun for Plan {
    fn fits(&self) -> bool {
        self.outlook.fits
    }

    fn outline(&self) -> Outline {
        let Self { work, machine, outlook } = self;
        let Work { judge, cases, passes, trials, suite, tokens, .. } = work;
        let judge = match (machine.as_ref().and_then(|machine| machine.judge_fit), work.judge_must_be_fit) {
            (Some(true), _) => format!("{judge}, which is fit"),
            (Some(false), true) => format!("none, since {judge} is unfit; name one with --judge"),
            (Some(false), false) => format!("{judge}, which is unfit"),
            (None, true) => format!("{judge}, if it passes its check"),
            (None, false) => judge.clone(),
        };
        let mut facts = vec![
            ("Candidate", work.model.clone()),
            ("Judge", judge),
            ("Suite", format!("{}, fingerprint {:.12}", suite.name, suite.fingerprint)),
            ("Trials", format!("{trials} (cases {cases}, passes {passes})")),
            ("Folder", work.folder.clone()),
        ];
        let mut caveats = outlook.caveats();
        if let Some(MachineState { backend, threads, concurrency, played, scored, warnings, .. }) = machine {
            facts.extend([
                ("Done so far", format!("{played} played, {scored} scored")),
                ("Machine", format!("{backend}, {threads} threads, up to {concurrency} trials at once")),
            ]);
            caveats.extend_from_slice(warnings);
        }
        facts.extend(outlook.facts());
        if work.awaits_download {
            caveats.push("Weights are still to be downloaded; `ibb-local pull` fetches them.".to_owned());
        }
        let row = |(role, tokens): (&str, &Tokens)| {
            let Tokens { shortest, mean, longest, common_prefix, sent, to_compute } = tokens;
            [role.to_owned()]
                .into_iter()
                .chain([shortest, mean, longest, common_prefix, sent, to_compute].map(usize::to_string))
                .collect()
        };
        let figures =
            ["shortest", "mean", "longest", "common to all", "sent in all", "to compute"].map(Column::figure);
        let table = Table::new(
            "Tokens in first requests",
            [Column::text("model")].into_iter().chain(figures),
            [("candidate", &tokens.candidate), ("judge", &tokens.judge)].map(row),
        );
        let title = format!("Plan for {}", work.run_id);
        Outline::new(title, facts, &outlook.headline(), caveats, vec![table, outlook.table()])
    }
}
