//! The coordinator carries out the router's decisions. It only passes messages, so no replica waits for
//! another's templates or files.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};

use super::dialogue::{Dialogue, Ended, Observer};
use super::not_finite::{NanCheck, NanTally};
use super::router::{Assignment, Router};
use super::worker::{Command, Report, Step, without_panic};
use crate::scheduler::request::{Completion, ConversationId, Request, Usage};
use crate::scheduler::sequence::Sequence;

pub struct Link {
    pub devices: String,
    pub commands: Sender<Command>,
}

pub enum Event<D> {
    Report(usize, Report),
    /// The thread pool has advanced a dialogue to its next request, or to its end (`None`).
    Advanced(ConversationId, Result<Option<Box<(D, Request)>>>),
}

/// Work for the thread pool.
enum Job<T, D> {
    Open(T),
    Answer(D, Completion),
}

struct InFlight<D> {
    /// The dialogue, unless the thread pool has it.
    dialogue: Option<D>,
    /// The current request, while no replica has it.
    unsent: Option<Box<Sequence>>,
    /// The replica that has the current request.
    sent_to: Option<usize>,
    /// A copy of the request, to send again if the replica fails.
    backup: Option<Request>,
    /// A reply that ended at non-finite logits, while another replica (`sent_to`) checks them.
    nan_check: Option<NanCheck>,
    has_sampled: bool,
    met_not_finite: bool,
    generated_tokens: usize,
}

pub struct Coordinator<'a, T, D> {
    router: Router,
    links: Vec<Link>,
    /// Each conversation's trial, until it starts.
    trials: Vec<Option<T>>,
    in_flight: HashMap<ConversationId, InFlight<D>>,
    jobs: Vec<(ConversationId, Job<T, D>)>,
    /// The number of jobs that the thread pool has not finished.
    advancing: usize,
    common_prefix: usize,
    ended: Ended,
    nan_tally: NanTally,
    clock: Instant,
    observer: &'a mut dyn Observer,
}

impl<T, D: Dialogue> Job<T, D> {
    fn run(self, open: impl Fn(T) -> Result<D>) -> Result<Option<Box<(D, Request)>>> {
        let (mut dialogue, answer) = match self {
            Self::Open(trial) => (open(trial)?, None),
            Self::Answer(dialogue, answer) => (dialogue, Some(answer)),
        };
        Ok(dialogue.advance(answer)?.map(|request| Box::new((dialogue, request))))
    }
}

impl<D> InFlight<D> {
    fn new() -> Self {
        Self {
            dialogue: None,
            unsent: None,
            sent_to: None,
            backup: None,
            nan_check: None,
            has_sampled: false,
            met_not_finite: false,
            generated_tokens: 0,
        }
    }
}

impl<'a, T: Send, D: Dialogue> Coordinator<'a, T, D> {
    pub fn new(
        router: Router,
        links: Vec<Link>,
        trials: impl Iterator<Item = T>,
        common_prefix: usize,
        observer: &'a mut dyn Observer,
    ) -> Self {
        let trials: Vec<_> = trials.map(Some).collect();
        Self {
            router,
            links,
            nan_tally: NanTally::new(trials.len(), observer.finished_earlier()),
            trials,
            in_flight: HashMap::new(),
            jobs: Vec::new(),
            advancing: 0,
            common_prefix,
            ended: Ended::default(),
            clock: Instant::now(),
            observer,
        }
    }

    /// Runs every trial to its end. Returning closes the workers' channels, which stops them.
    pub fn run(
        mut self,
        open: &(impl Fn(T) -> Result<D> + Sync),
        sender: &Sender<Event<D>>,
        events: Receiver<Event<D>>,
    ) -> Result<()> {
        rayon::in_place_scope(|pool| {
            while self.ended.count < self.trials.len() {
                self.assign();
                ensure!(!self.in_flight.is_empty(), "there is no replica with room for a trial");
                for (id, job) in self.jobs.drain(..) {
                    pool.spawn(move |_| {
                        sender.send(Event::Advanced(id, without_panic(|| job.run(open)))).ok();
                    });
                }
                match events.recv()? {
                    Event::Advanced(id, next) => self.advanced(id, next?)?,
                    Event::Report(replica, Report::Stepped(step)) => self.stepped(replica, step)?,
                    Event::Report(_, Report::Released(sequence)) => self.send(sequence),
                    Event::Report(replica, Report::Failed(cause)) => self.retire(replica, cause)?,
                }
            }
            self.account(&[], Usage::default())
        })
    }

    /// Starts trials only while the pool has a free thread, so that answers and grammar masks never
    /// queue behind hundreds of first prompts.
    fn assign(&mut self) {
        while let Some(Assignment { conversation, from, .. }) =
            self.router.assign(self.advancing < rayon::current_num_threads())
        {
            self.command(from, Command::Release(conversation));
            if let Some(trial) = self.trials[conversation].take() {
                self.in_flight.insert(conversation, InFlight::new());
                self.advance(conversation, Job::Open(trial));
            } else if let Some(sequence) = self.in_flight(conversation).unsent.take() {
                self.send(sequence);
            }
        }
    }

    fn advance(&mut self, id: ConversationId, job: Job<T, D>) {
        self.advancing += 1;
        self.jobs.push((id, job));
    }

    fn advanced(&mut self, id: ConversationId, next: Option<Box<(D, Request)>>) -> Result<()> {
        self.advancing -= 1;
        let Some((dialogue, mut request)) = next.map(|next| *next) else {
            let in_flight = self.in_flight.remove(&id).context("a dialogue ended twice")?;
            self.ended.count += 1;
            self.ended.generated_tokens += in_flight.generated_tokens;
            let replica = self.router.end(id);
            self.command(replica, Command::Release(id));
            return if in_flight.met_not_finite {
                self.nan_tally.failed(self.router.group_of(id))
            } else {
                Ok(())
            };
        };
        request.conversation = id;
        request.resume_points.push(self.common_prefix);
        self.observer.requested(&request)?;
        let backup = (self.router.replica_count() > 1).then(|| request.clone());
        let in_flight = self.in_flight(id);
        in_flight.dialogue = Some(dialogue);
        in_flight.backup = backup;
        self.send(Box::new(Sequence::new(request)));
        Ok(())
    }

    /// Sends a request to its conversation's replica, or keeps it until there is one.
    fn send(&mut self, sequence: Box<Sequence>) {
        let id = sequence.conversation();
        let replica = self.router.replica_of(id);
        self.in_flight(id).sent_to = replica;
        match replica {
            Some(_) => self.command(replica, Command::Submit(sequence)),
            None => self.in_flight(id).unsent = Some(sequence),
        }
    }

    fn stepped(&mut self, replica: usize, step: Step) -> Result<()> {
        if let Some(rows) = step.shrunk_to {
            let devices = &self.links[replica].devices;
            self.observer.warn(&format!("{devices} ran out of memory; its steps shrink to {rows} rows."));
        }
        self.router.stepped(replica, &step.sampled);
        for &id in &step.sampled {
            self.count_as_sampling(id);
        }
        let mut replies = Vec::new();
        for completion in step.completions {
            replies.extend(self.verify(replica, completion));
        }
        self.account(&replies, step.usage)?;
        for completion in replies {
            self.count_as_sampling(completion.conversation);
            let in_flight = self.in_flight(completion.conversation);
            in_flight.generated_tokens += completion.tokens.len();
            in_flight.met_not_finite |= completion.finish.is_not_finite();
            in_flight.sent_to = None;
            in_flight.backup = None;
            let dialogue = in_flight.dialogue.take().context("a request was answered twice")?;
            self.advance(completion.conversation, Job::Answer(dialogue, completion));
        }
        Ok(())
    }

    fn count_as_sampling(&mut self, id: ConversationId) {
        if !std::mem::replace(&mut self.in_flight(id).has_sampled, true) {
            self.nan_tally.count_sampling_trial();
        }
    }

    /// Returns the reply for the dialogue, if it is final. Non-finite logits are the model's fault only if
    /// every replica gets them from the same tokens, so the other replicas are asked in turn.
    fn verify(&mut self, replica: usize, completion: Completion) -> Option<Completion> {
        let id = completion.conversation;
        let in_flight = self.in_flight(id);
        let nan_check = match (in_flight.nan_check.take(), &in_flight.backup) {
            (None, Some(request)) if completion.finish.is_not_finite() => {
                NanCheck::new(request, completion, replica)
            }
            (None, _) => return Some(completion),
            (Some(mut nan_check), _) => {
                self.command(Some(replica), Command::Release(id));
                if !completion.tokens.is_empty() {
                    self.fail_replica(nan_check.replicas[0], replica, id);
                    return None;
                }
                nan_check.replicas.push(replica);
                nan_check
            }
        };
        let Some(other) = self.router.in_service().find(|other| !nan_check.replicas.contains(other)) else {
            return Some(nan_check.reply);
        };
        self.command(Some(other), Command::Submit(Box::new(Sequence::new(nan_check.request()))));
        let in_flight = self.in_flight(id);
        in_flight.sent_to = Some(other);
        in_flight.nan_check = Some(nan_check);
        None
    }

    /// Drops the replica whose logits `sound` has contradicted. The request starts afresh once it is gone.
    fn fail_replica(&mut self, broken: usize, sound: usize, id: ConversationId) {
        if self.router.in_service().any(|replica| replica == broken) {
            let sound = &self.links[sound].devices;
            let cause = anyhow!("its logits are not finite where those on {sound} are; check the device");
            self.command(Some(broken), Command::Fail(cause));
            self.in_flight(id).sent_to = Some(broken);
        } else if let Some(request) = self.in_flight(id).backup.clone() {
            self.send(Box::new(Sequence::new(request)));
        }
    }

    /// Starts a failed replica's requests afresh. They sample the same tokens on any replica.
    fn retire(&mut self, replica: usize, cause: anyhow::Error) -> Result<()> {
        self.router.retire(replica);
        self.account(&[], Usage { failed_replicas: 1, ..Usage::default() })?;
        let devices = &self.links[replica].devices;
        let left = self.router.replica_count();
        if left == 0 {
            return Err(cause.context(format!("the replica on {devices} failed, and no other is left")));
        }
        self.observer.warn(&format!(
            "the replica on {devices} failed, and its trials go to the {left} left: {cause:#}"
        ));
        let lost = self.in_flight.values().filter(|in_flight| in_flight.sent_to == Some(replica));
        let requests: Option<Vec<Request>> = lost.map(|in_flight| in_flight.backup.clone()).collect();
        for request in requests.context("a request was lost with its replica")? {
            self.in_flight(request.conversation).nan_check = None;
            self.send(Box::new(Sequence::new(request)));
        }
        Ok(())
    }

    fn account(&mut self, completions: &[Completion], usage: Usage) -> Result<()> {
        let now = Instant::now();
        let seconds = (now - std::mem::replace(&mut self.clock, now)).as_secs_f64();
        self.observer.stepped(completions, Usage { seconds, ..usage }, self.ended)
    }

    fn command(&self, replica: Option<usize>, command: Command) {
        if let Some(replica) = replica {
            // If the replica has stopped, its failure is waiting among the events.
            self.links[replica].commands.send(command).ok();
        }
    }

    fn in_flight(&mut self, id: ConversationId) -> &mut InFlight<D> {
        self.in_flight.get_mut(&id).expect("only a conversation in play is heard of")
    }
}
