//! Drives dialogues through an engine. The engine has a thread to itself; templates, tokenising,
//! gates and files stay on the others.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Instant;

use anyhow::{Result, anyhow};
use rayon::prelude::*;

use super::machine::Allocation;
use crate::engine::{Completion, ConversationId, Engine, Request, Usage};

/// A series of requests, each made from the answer to the last.
pub trait Dialogue: Send {
    /// The next request, or `None` at the end. An error ends the whole run.
    fn advance(&mut self, answer: Option<Completion>) -> Result<Option<Request>>;
}

pub trait Observer {
    fn requested(&mut self, request: &Request) -> Result<()>;

    /// After each step: its completions and cost, and how many dialogues have ended so far.
    fn stepped(&mut self, completions: &[Completion], usage: Usage, ended: usize) -> Result<()>;
}

enum Command {
    Submit(Box<Request>),
    End(ConversationId),
}

type Step = Result<(Vec<Completion>, Usage)>;

/// Plays every dialogue to its end, as many at a time as the allocation allows, starting them in order.
pub fn drive<D: Dialogue>(
    engine: &mut Engine,
    dialogues: impl Iterator<Item = D>,
    allocation: &Allocation,
    observer: &mut dyn Observer,
) -> Result<()> {
    std::thread::scope(|scope| {
        let ((commands, orders), (reports, steps)) = (channel(), channel());
        scope.spawn(move || serve(engine, &orders, &reports));
        Director { commands, allocation, live: HashMap::new(), ended: 0, observer }.direct(dialogues, &steps)
    })
}

/// Steps the engine until the other side hangs up.
fn serve(engine: &mut Engine, orders: &Receiver<Command>, reports: &Sender<Step>) {
    let mut clock = Instant::now();
    loop {
        let awaited = if engine.is_idle() { orders.recv().map(Some) } else { Ok(None) };
        let Ok(awaited) = awaited else { return };
        for command in awaited.into_iter().chain(orders.try_iter()) {
            match command {
                Command::Submit(request) => engine.submit(*request),
                Command::End(conversation) => engine.end_conversation(conversation),
            }
        }
        let step = engine.step().map(|completions| {
            let seconds = std::mem::replace(&mut clock, Instant::now()).elapsed().as_secs_f64();
            (completions, Usage { seconds, ..engine.take_usage() })
        });
        let failed = step.is_err();
        if reports.send(step).is_err() || failed {
            return;
        }
    }
}

struct Director<'a, D> {
    commands: Sender<Command>,
    allocation: &'a Allocation,
    live: HashMap<ConversationId, D>,
    ended: usize,
    observer: &'a mut dyn Observer,
}

impl<D: Dialogue> Director<'_, D> {
    fn direct(mut self, dialogues: impl Iterator<Item = D>, steps: &Receiver<Step>) -> Result<()> {
        let concurrency = self.allocation.concurrency;
        let mut waiting = dialogues.enumerate().fuse();
        loop {
            while self.live.len() < concurrency {
                // A few at a time, so that the engine starts before all prompts are rendered.
                let count = (concurrency - self.live.len()).min(rayon::current_num_threads());
                let starting: Vec<_> =
                    waiting.by_ref().take(count).map(|(id, dialogue)| (id, dialogue, None)).collect();
                if starting.is_empty() {
                    break;
                }
                self.advance(starting)?;
            }
            if self.live.is_empty() {
                return self.observer.stepped(&[], Usage::default(), self.ended);
            }
            let (completions, usage) =
                steps.recv().map_err(|_| anyhow!("the engine stopped unexpectedly"))??;
            self.observer.stepped(&completions, usage, self.ended)?;
            let with_dialogue = |completion: Completion| {
                let (id, dialogue) = self.live.remove_entry(&completion.conversation)?;
                Some((id, dialogue, Some(completion)))
            };
            let answered = completions.into_iter().filter_map(with_dialogue).collect();
            self.advance(answered)?;
        }
    }

    fn advance(&mut self, dialogues: Vec<(ConversationId, D, Option<Completion>)>) -> Result<()> {
        let advanced = dialogues
            .into_par_iter()
            .map(|(id, mut dialogue, answer)| Ok((id, dialogue.advance(answer)?, dialogue)));
        for (id, request, dialogue) in advanced.collect::<Result<Vec<_>>>()? {
            let command = match request {
                Some(mut request) => {
                    request.conversation = id;
                    request.resume_points.push(self.allocation.common_prefix);
                    self.observer.requested(&request)?;
                    self.live.insert(id, dialogue);
                    Command::Submit(Box::new(request))
                }
                None => {
                    self.ended += 1;
                    Command::End(id)
                }
            };
            // If the engine has stopped, its error is waiting among the steps.
            self.commands.send(command).ok();
        }
        Ok(())
    }
}
