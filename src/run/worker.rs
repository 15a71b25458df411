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

    /// After each step: its completions and cost, and the dialogues that have ended so far.
    fn stepped(&mut self, completions: &[Completion], usage: Usage, ended: Ended) -> Result<()>;
}

/// Some dialogues, and the tokens of their requests and replies.
#[derive(Clone, Copy, Default)]
pub struct Ended {
    pub count: usize,
    pub prompt_tokens: usize,
    pub generated_tokens: usize,
}

struct Live<D> {
    id: ConversationId,
    dialogue: D,
    prompt_tokens: usize,
    generated_tokens: usize,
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
        Director { commands, allocation, live: HashMap::new(), ended: Ended::default(), observer }
            .direct(dialogues, &steps)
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
    live: HashMap<ConversationId, Live<D>>,
    ended: Ended,
    observer: &'a mut dyn Observer,
}

impl<D: Dialogue> Director<'_, D> {
    fn direct(mut self, dialogues: impl Iterator<Item = D>, steps: &Receiver<Step>) -> Result<()> {
        let concurrency = self.allocation.concurrency;
        let mut waiting = dialogues
            .enumerate()
            .map(|(id, dialogue)| Live { id, dialogue, prompt_tokens: 0, generated_tokens: 0 })
            .fuse();
        loop {
            while self.live.len() < concurrency {
                // A few at a time, so that the engine starts before all prompts are rendered.
                let count = (concurrency - self.live.len()).min(rayon::current_num_threads());
                let starting: Vec<_> = waiting.by_ref().take(count).map(|live| (live, None)).collect();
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
                let mut live = self.live.remove(&completion.conversation)?;
                live.generated_tokens += completion.tokens.len();
                Some((live, Some(completion)))
            };
            let answered = completions.into_iter().filter_map(with_dialogue).collect();
            self.advance(answered)?;
        }
    }

    fn advance(&mut self, dialogues: Vec<(Live<D>, Option<Completion>)>) -> Result<()> {
        let advanced =
            dialogues.into_par_iter().map(|(mut live, answer)| Ok((live.dialogue.advance(answer)?, live)));
        for (request, mut live) in advanced.collect::<Result<Vec<_>>>()? {
            let command = match request {
                Some(mut request) => {
                    request.conversation = live.id;
                    request.resume_points.push(self.allocation.common_prefix);
                    self.observer.requested(&request)?;
                    live.prompt_tokens += request.prompt.len();
                    self.live.insert(live.id, live);
                    Command::Submit(Box::new(request))
                }
                None => {
                    self.ended.count += 1;
                    self.ended.prompt_tokens += live.prompt_tokens;
                    self.ended.generated_tokens += live.generated_tokens;
                    Command::End(live.id)
                }
            };
            // If the engine has stopped, its error is waiting among the steps.
            self.commands.send(command).ok();
        }
        Ok(())
    }
}
