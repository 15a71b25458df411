//! Loads one model at a time onto the machine's devices, and generates with it.

use std::sync::Arc;

use anyhow::{Context, Result};
use ibb_engine::devices::{Allocation, Machine, Replica};
use ibb_engine::replicas::{Dialogue, Ended, Group, Observer, run_dialogues};
use ibb_engine::{Completion, Request, Usage};
use ibb_files::Role;
use ibb_hub::ProgressDisplay;
use ibb_results::record::{PhaseUsage, StepCounts};
use serde_json::json;

use super::progress::Progress;
use super::resolved::ResolvedModel;
use crate::status_line::{StatusLine, while_showing};

/// A model, and how it is to use the machine's devices and memory.
pub struct Deployment {
    pub model: Arc<ResolvedModel>,
    pub allocation: Allocation,
}

/// One stretch of a model's work, such as playing all the trials of a run.
#[derive(Clone, Copy)]
pub struct Phase {
    pub role: Role,
    /// The first words of the progress line.
    pub label: &'static str,
    /// See [`Observer::finished_earlier`].
    pub finished_earlier: usize,
}

/// Is told the cost of each step of the engine.
pub type UsageSink<'a> = &'a mut dyn FnMut(PhaseUsage) -> Result<()>;

pub struct ModelHost<'a> {
    pub machine: &'a Machine,
    /// The model in memory, and those of its replicas that have not failed.
    loaded: Option<(Arc<ResolvedModel>, Vec<Replica>)>,
}

impl<'a> ModelHost<'a> {
    pub fn new(machine: &'a Machine) -> Self {
        Self { machine, loaded: None }
    }

    /// Does nothing if the model is already in memory, and otherwise drops the one that is.
    pub fn load(&mut self, Deployment { model, allocation }: &Deployment) -> Result<&mut Vec<Replica>> {
        let kept = self.loaded.take().filter(|(loaded, _)| Arc::ptr_eq(loaded, model));
        let replicas = match kept {
            Some((_, replicas)) => replicas,
            None => {
                log::info!("Loading {}", model.name());
                log::debug!("{} {}", model.name(), self.machine.memory_text(allocation));
                let activity = format!("Reading the weights of {} into memory", model.name());
                let replicas = while_showing(&activity, || self.machine.replicas(&model.weights, allocation));
                replicas.with_context(|| format!("cannot load {}", model.name()))?
            }
        };
        Ok(&mut self.loaded.insert((model.clone(), replicas)).1)
    }

    /// Opens a dialogue for each trial of `groups`, and answers its requests until it ends.
    pub fn generate<T: Send, D: Dialogue>(
        &mut self,
        deployment: &Deployment,
        phase: Phase,
        groups: Vec<Group<T>>,
        open: impl Fn(T) -> Result<D> + Sync,
        usage_sink: UsageSink,
    ) -> Result<()> {
        if groups.is_empty() {
            return Ok(());
        }
        let replicas = self.load(deployment)?;
        let progress = Progress::new(
            phase.label,
            groups.iter().map(|group| group.trials.len()).sum(),
            deployment.allocation.forecast,
        );
        let mut observer = PhaseObserver { phase, progress, line: StatusLine::default(), usage_sink };
        run_dialogues(replicas, groups, open, &deployment.allocation, &mut observer)
    }
}

fn stored_usage(usage: Usage) -> PhaseUsage {
    let Usage {
        seconds,
        prompt_tokens,
        computed_prompt_tokens,
        generated_tokens,
        steps,
        drafted_tokens,
        accepted_tokens,
        preemptions,
        shrinkings,
        failed_replicas,
    } = usage;
    PhaseUsage {
        seconds,
        prompt_tokens,
        computed_prompt_tokens,
        generated_tokens,
        step_counts: Some(StepCounts { steps, drafted_tokens, accepted_tokens }),
        preemptions,
        shrinkings,
        failed_replicas,
    }
}

struct PhaseObserver<'a> {
    phase: Phase,
    progress: Progress,
    line: StatusLine,
    usage_sink: UsageSink<'a>,
}

impl PhaseObserver<'_> {
    fn trace(&self, conversation: usize, kind: &str, tokens: &[u32]) {
        log::trace!(
            "Tokens: {}",
            json!({ "role": self.phase.role, "conversation": conversation, kind: tokens })
        );
    }
}

impl Observer for PhaseObserver<'_> {
    fn requested(&mut self, request: &Request) -> Result<()> {
        self.trace(request.conversation, "prompt", &request.prompt);
        Ok(())
    }

    fn stepped(&mut self, completions: &[Completion], usage: Usage, ended: Ended) -> Result<()> {
        for completion in completions {
            self.trace(completion.conversation, "reply", &completion.tokens);
        }
        let is_over = self.progress.update(usage, ended);
        self.line
            .show(ended.count as u64, self.progress.total as u64, is_over, &|| self.progress.line(ended));
        (self.usage_sink)(stored_usage(usage))
    }

    fn finished_earlier(&self) -> usize {
        self.phase.finished_earlier
    }
}
