//! Token requests in, completions out: continuous batching over a prefix tree of KV pages.

mod budget;
mod cursor;
mod grammar;
mod pool;
mod request;
mod scheduler;
mod sequence;
#[cfg(test)]
mod tests;
mod tree;
mod vocabulary;

use anyhow::Result;
use ibb_kernels::{Batch, Draw};
use rayon::prelude::*;

pub use budget::{Plan, PoolCost, PoolSize, Workload, fits};
pub use grammar::{Grammars, Reasoning};
pub use request::{Completion, ConversationId, Finish, Request, Usage};
use scheduler::Scheduler;
pub use tree::common_length;
pub use vocabulary::Encoder;

pub trait Model: Send {
    /// Computes the batch's rows, and logits for those that sample.
    fn forward(&mut self, batch: &Batch) -> Result<()>;

    /// Draws a token from each row of those logits.
    fn sample(&mut self, draws: &[Draw]) -> Result<Vec<u32>>;
}

pub struct Engine {
    model: Box<dyn Model>,
    scheduler: Scheduler,
    batch: Batch,
}

impl Engine {
    /// `step_rows` is the size of step that prompts are cut to fill.
    pub fn new(model: Box<dyn Model>, pools: &[PoolSize], step_rows: usize) -> Self {
        Self { model, scheduler: Scheduler::new(pools, step_rows), batch: Batch::default() }
    }

    pub fn submit(&mut self, request: Request) {
        self.scheduler.submit(request);
    }

    /// Lets the pages of a conversation be evicted first.
    pub fn end_conversation(&mut self, conversation: ConversationId) {
        self.scheduler.end_conversation(conversation);
    }

    pub fn is_idle(&self) -> bool {
        self.scheduler.is_idle()
    }

    pub fn last_step_rows(&self) -> usize {
        self.batch.rows.len()
    }

    /// The tokens counted since the last call. The engine reads no clock, so `seconds` is zero.
    pub fn take_usage(&mut self) -> Usage {
        std::mem::take(&mut self.scheduler.usage)
    }

    /// Chooses a batch, runs it, and records the tokens. After an error the engine is unusable.
    pub fn step(&mut self) -> Result<Vec<Completion>> {
        self.scheduler.schedule(&mut self.batch);
        let mut sampling = self.scheduler.sampling();
        if !self.batch.rows.is_empty() {
            // Masks do not depend on the logits, so other threads make them meanwhile.
            rayon::in_place_scope(|scope| {
                if sampling.iter().any(|sequence| sequence.request.guide.is_some()) {
                    scope.spawn(|_| sampling.par_iter_mut().for_each(|sequence| sequence.prepare_mask()));
                }
                self.model.forward(&self.batch)
            })?;
        }
        let draws: Vec<Draw> = sampling.iter().map(|sequence| sequence.draw()).collect();
        let drawn = if draws.is_empty() { Vec::new() } else { self.model.sample(&draws)? };
        Ok(self.scheduler.record(&drawn))
    }
}
