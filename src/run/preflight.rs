//! Checks all that could end a run later, before any trial starts or any file is written.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::examiner::Examiner;
use super::machine::{Allocation, Machine};
use super::participant::{Applicant, Participant};
use super::play::Candidate;
use super::settings::Settings;
use super::shard::{self, ShardRecord};
use super::sizing::{self, Shape};
use super::suites::ChosenSuite;
use super::warnings::Warnings;
use crate::chat::Chat;
use crate::engine;
use crate::hub::FileDigests;
use crate::judge::Prompts;
use crate::store::RunFolder;
use crate::suite::Entry;

/// The files that a run reads.
pub struct Inputs {
    pub run_id: String,
    pub chosen: ChosenSuite,
    /// Those that this run plays: in a shard, only its own.
    pub cases: Vec<Arc<Entry>>,
    pub shard: Option<ShardRecord>,
    pub prompts: Prompts,
    pub candidate: Participant,
    /// Absent when the candidate is the judge too.
    other_judge: Option<Participant>,
    pub judge_chat: Chat,
}

/// A run that is ready to start.
pub struct Setup<'a> {
    pub settings: &'a Settings,
    pub inputs: &'a Inputs,
    pub machine: Machine,
    pub candidate: Candidate<'a>,
    pub examiner: Examiner<'a>,
    pub for_candidate: Allocation,
    pub for_judge: Allocation,
    pub warnings: Warnings,
}

impl Inputs {
    /// The suite, the run id and both models' configs and templates are checked before any
    /// weights are downloaded.
    pub fn gather(settings: &Settings) -> Result<Self> {
        let chosen = settings.suite.load()?;
        let selected = chosen.suite.select(&settings.only, settings.limit)?;
        // A case of another shard counts too: mending it would change the suite under this one.
        selected.iter().try_for_each(|case| case.open().check_mocks())?;
        let cases = settings.shard.map_or_else(|| Ok(selected.clone()), |shard| shard.deal(&selected))?;
        let shard = settings.shard.map(|shard| ShardRecord {
            shard,
            merged_scope: chosen.scope(selected.len()).name().to_owned(),
            case_ids_sha256: shard::case_ids_digest(selected.iter().map(|case| case.id.as_str())),
        });
        let prompts =
            settings.judge_prompt.as_deref().map_or_else(|| Ok(Prompts::builtin()), Prompts::load)?;
        let candidate =
            Applicant::open_candidate(&settings.model, &settings.loading, settings.context, &settings.chat)?;
        let run_id = settings.run_id.clone().unwrap_or_else(|| {
            let name = candidate.default_run_id();
            settings.shard.map(|shard| shard.run_id(&name)).unwrap_or(name)
        });
        RunFolder::check(&settings.results, &run_id)?;
        let mut judge_options = settings.judge_chat.clone();
        if settings.judge.is_none() && judge_options.template.is_none() {
            judge_options.template.clone_from(&settings.chat.template);
        }
        let judge = settings
            .judge
            .as_deref()
            .filter(|judge| *judge != settings.model || settings.judge_loading != settings.loading)
            .map(|judge| Applicant::open_judge(judge, &settings.judge_loading, &judge_options))
            .transpose()?;
        let judge_chat = judge.as_ref().unwrap_or(&candidate).chat_as_judge(&judge_options)?;
        let mut digests = FileDigests::default();
        let candidate = candidate.admit(&mut digests)?;
        let other_judge = judge
            .map(|judge| judge.admit(&mut digests))
            .transpose()?
            .filter(|judge| !judge.has_weights_of(&candidate));
        Ok(Self { run_id, chosen, cases, shard, prompts, candidate, other_judge, judge_chat })
    }

    pub fn judge(&self) -> &Participant {
        self.other_judge.as_ref().unwrap_or(&self.candidate)
    }

    pub fn is_self_judged(&self) -> bool {
        self.other_judge.is_none()
    }
}

impl<'a> Setup<'a> {
    pub fn new(settings: &'a Settings, inputs: &'a Inputs) -> Result<Self> {
        let (player, judge) = (&inputs.candidate, inputs.judge());
        let candidate =
            Candidate { chat: &player.chat, generation: settings.generation, limits: player.limits };
        let examiner = Examiner::new(
            &inputs.judge_chat,
            judge.limits,
            inputs.prompts.clone(),
            settings.judge_reasoning_tokens,
        )?;
        let mut playing = sizing::of_candidate(&candidate, &inputs.cases, settings.passes)?;
        let mut judging = sizing::of_judge(&examiner, &candidate, &inputs.cases, settings.passes)
            .with_context(|| format!("{} cannot be the judge (choose another --judge)", judge.files.name))?;
        if inputs.is_self_judged() {
            // One engine serves both phases.
            playing.workload.longest = playing.workload.longest.max(judging.workload.longest);
            judging.workload = playing.workload;
        }
        let machine = Machine::new(&settings.resources, &[&player.model, &judge.model])?;
        let for_candidate = machine.allocate(&player.files.name, &player.model, playing);
        let for_judge = machine.allocate(&judge.files.name, &judge.model, judging);
        let least = |participant: &Participant, shape: Shape| {
            shape.workload.least_bytes(&participant.model.description.pools())
        };
        let (for_candidate, for_judge) = match (for_candidate, for_judge) {
            // Name the larger need, so that meeting it is enough.
            (_, Err(error)) if least(judge, judging) > least(player, playing) => return Err(error),
            (for_candidate, for_judge) => (for_candidate?, for_judge?),
        };

        let longest_possible =
            player.limits.context.min(playing.workload.longest + settings.generation.max_tokens);
        if !engine::fits(&for_candidate.plan.pools, longest_possible) {
            eprintln!(
                "Note: a reply of the full --max-tokens may not fit in the KV budget; its trial would be left unscored."
            );
        }
        let warnings = Warnings::new(settings, inputs, playing.oversized, &machine);
        Ok(Self { settings, inputs, machine, candidate, examiner, for_candidate, for_judge, warnings })
    }
}
