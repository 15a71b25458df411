//! What a caller gives the replicas to run, and how it follows their progress.

use anyhow::Result;

use crate::scheduler::request::{Completion, Request, Usage};

/// A series of requests, each made from the answer to the last.
pub trait Dialogue: Send {
    /// The next request, or `None` at the end. An error ends the whole run.
    fn advance(&mut self, answer: Option<Completion>) -> Result<Option<Request>>;
}

/// Trials that share a prompt, and so a replica.
pub struct Group<T> {
    pub trials: Vec<T>,
    /// An estimate of each trial's length, so that long groups are routed first.
    pub expected_requests: usize,
}

impl<T> Group<T> {
    pub fn of_one(trial: T) -> Self {
        Self { trials: vec![trial], expected_requests: 1 }
    }
}

pub trait Observer {
    fn requested(&mut self, request: &Request) -> Result<()>;

    /// Is called after each step of any replica, with the step's completions and usage, and the totals of
    /// the dialogues that have ended so far. The seconds add up to the wall time.
    fn stepped(&mut self, completions: &[Completion], usage: Usage, ended: Ended) -> Result<()>;

    /// The number of this phase's trials that an earlier command finished. A resumed run may have only
    /// failing trials left, and those must not be taken for most of the phase.
    fn finished_earlier(&self) -> usize {
        0
    }

    fn warn(&mut self, warning: &str) {
        log::warn!("{warning}");
    }
}

/// The number of dialogues that have ended, and the tokens of their replies.
#[derive(Clone, Copy, Default)]
pub struct Ended {
    pub count: usize,
    pub generated_tokens: usize,
}
