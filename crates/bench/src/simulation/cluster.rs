//! The real planner, engines and router, joined in virtual time.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use ibb_engine::devices::{Datasheet, Gpus, Placer, Resources, StepTimer};
use ibb_engine::model::{Cost, StepShape};
use ibb_engine::replicas::{Assignment, ConcurrencyLimits, Router};
use ibb_engine::{Completion, ConversationId, Engine, Sequence, Usage};

use super::gpu::Gpu;
use super::suite::{Suite, Trial};

const GPU: &str = "H100";
/// The assumed time to render and tokenise a request, on a core of its own.
const PREPARATION: Duration = Duration::from_millis(5);

/// A rule of the router, which a simulation can go without.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    LongestFirst,
    WaitingGroups,
    Migration,
}

/// How a suite is played. Without `split` and `concurrency`, the planner chooses as it does in a run.
#[derive(Clone, Copy)]
pub struct Setup {
    pub gpus: usize,
    pub split: Option<usize>,
    pub concurrency: Option<usize>,
    pub without: Option<Rule>,
    /// How regular the replies are, from 0 to 1. Without it nothing is drafted.
    pub regularity: Option<f64>,
}

#[derive(Debug)]
pub struct Outcome {
    /// The totals of all engines. Its seconds are the simulated time of the phase.
    pub usage: Usage,
    pub split: usize,
    pub cache_bytes: usize,
    /// What the planner estimated that the phase would take.
    pub forecast_seconds: f64,
}

enum Event {
    Stepped(usize, Vec<Completion>),
    Ready(Box<Sequence>),
}

struct Replica {
    engine: Engine,
    shapes: Receiver<StepShape>,
    /// When the step under way ends.
    busy_until: Option<Duration>,
}

struct Cluster<'a> {
    replicas: Vec<Replica>,
    timer: StepTimer<'a>,
    /// When each GPU will have finished the steps that have been started.
    gpus_free_at: Vec<Duration>,
    router: Router,
    without: Option<Rule>,
    trials: Vec<Trial>,
    has_sampled: Vec<bool>,
    ended: usize,
    now: Duration,
    /// Pending events, ordered by time and then by when they were made.
    events: BTreeMap<(Duration, usize), Event>,
    events_scheduled: usize,
}

impl Rule {
    pub const ALL: [Self; 3] = [Self::LongestFirst, Self::WaitingGroups, Self::Migration];
}

impl Setup {
    pub fn on(gpus: usize) -> Self {
        Self { gpus, split: None, concurrency: None, without: None, regularity: None }
    }
}

pub fn play(
    cost: &Cost,
    suite: Suite,
    Setup { gpus, split, concurrency, without, regularity }: Setup,
) -> Result<Outcome> {
    let datasheet = Datasheet::named(GPU).context("the simulated GPU is not in the table")?;
    let resources =
        Resources { split, concurrency, no_speculation: regularity.is_none(), ..Resources::default() };
    let placer = Placer::of_gpus(Gpus { count: gpus, datasheet, size: None }, &resources)?;
    let allocation = placer.allocate("the model", cost, suite.workload, suite.demand(), None)?;
    let pools = &allocation.plan.pools;
    let split = allocation.stages.len();
    let count = gpus - gpus % split;
    let replica = |_| {
        let (sender, shapes) = channel();
        let mut engine = Engine::new(
            Box::new(Gpu::new(pools, regularity.unwrap_or(0.0), sender)),
            pools,
            allocation.profile.step_rows,
        );
        engine.expect_growth(allocation.plan.expected_growth);
        engine.speculate(&allocation.step_seconds);
        Replica { engine, shapes, busy_until: None }
    };
    let limits =
        ConcurrencyLimits { total: allocation.concurrency, per_replica: allocation.engine_concurrency };
    let mut cases = suite.cases;
    if without != Some(Rule::LongestFirst) {
        Router::sort_longest_first(&mut cases, count, |case| case.expected_requests);
    }
    let router = Router::new(cases.iter().map(|case| case.trials.len()), count, limits);
    let trials = Vec::from_iter(cases.into_iter().flat_map(|case| case.trials));
    let mut cluster = Cluster {
        replicas: (0..count).map(replica).collect(),
        timer: placer.timer(cost, &allocation.stages),
        gpus_free_at: vec![Duration::ZERO; count],
        router,
        without,
        has_sampled: vec![false; trials.len()],
        trials,
        ended: 0,
        now: Duration::ZERO,
        events: BTreeMap::new(),
        events_scheduled: 0,
    };
    cluster.run()?;
    let clock = Usage { seconds: cluster.now.as_secs_f64(), ..Usage::default() };
    let usage = cluster.replicas.iter_mut().fold(clock, |usage, replica| usage + replica.engine.take_usage());
    Ok(Outcome {
        usage,
        split,
        cache_bytes: allocation.cache_bytes,
        forecast_seconds: allocation.forecast.seconds,
    })
}

impl Cluster<'_> {
    fn run(&mut self) -> Result<()> {
        self.assign();
        while let Some(((time, _), event)) = self.events.pop_first() {
            self.now = time;
            let replica = match event {
                Event::Stepped(replica, completions) => {
                    self.stepped(replica, completions);
                    replica
                }
                Event::Ready(sequence) => {
                    let replica =
                        self.router.replica_of(sequence.conversation()).context("a trial has no replica")?;
                    self.replicas[replica].engine.submit_sequence(*sequence);
                    replica
                }
            };
            self.keep_busy(replica)?;
        }
        ensure!(self.ended == self.trials.len(), "only {} trials ended", self.ended);
        Ok(())
    }

    fn stepped(&mut self, replica: usize, completions: Vec<Completion>) {
        self.replicas[replica].busy_until = None;
        let mut sampled = self.replicas[replica].engine.last_sampled().to_vec();
        if self.without == Some(Rule::Migration) {
            // A router that hears of first tokens alone takes no reply for a long one.
            sampled.retain(|&conversation| !std::mem::replace(&mut self.has_sampled[conversation], true));
        }
        self.router.stepped(replica, &sampled);
        for Completion { conversation, tokens, .. } in completions {
            self.trials[conversation].add_reply(tokens);
            self.advance(conversation);
        }
        self.assign();
    }

    fn advance(&mut self, conversation: ConversationId) {
        if let Some(request) = self.trials[conversation].request(conversation) {
            self.schedule(self.now + PREPARATION, Event::Ready(Box::new(Sequence::new(request))));
        } else if let Some(replica) = self.router.end(conversation) {
            self.replicas[replica].engine.end_conversation(conversation);
            self.ended += 1;
        }
    }

    fn assign(&mut self) {
        while let Some(Assignment { conversation, from, to }) = self.router.assign(true) {
            if self.without == Some(Rule::WaitingGroups) {
                // A router that hears of a first token at once sees no group waiting.
                self.router.stepped(to, &[conversation]);
            }
            let Some(Replica { engine, busy_until, .. }) = from.map(|from| &mut self.replicas[from]) else {
                self.advance(conversation);
                continue;
            };
            if let Some(sequence) = engine.withdraw(conversation) {
                let released = busy_until.unwrap_or(self.now);
                self.schedule(released, Event::Ready(Box::new(sequence)));
            }
        }
    }

    /// Runs a step now, and holds its results back until it would have gone through its stages.
    fn keep_busy(&mut self, index: usize) -> Result<()> {
        let replica = &mut self.replicas[index];
        if replica.busy_until.is_some() || replica.engine.is_idle() || replica.engine.is_blocked() {
            return Ok(());
        }
        let completions = replica.engine.step()?;
        let seconds: f64 = replica.shapes.try_iter().map(|shape| self.timer.seconds(&shape)).sum();
        let shares = &self.timer.stage_shares;
        let mut end = self.now;
        for (free_at, share) in self.gpus_free_at[index - index % shares.len()..].iter_mut().zip(shares) {
            end = end.max(*free_at) + Duration::from_secs_f64(share * seconds);
            *free_at = end;
        }
        replica.busy_until = Some(end);
        self.schedule(end, Event::Stepped(index, completions));
        Ok(())
    }

    fn schedule(&mut self, time: Duration, event: Event) {
        self.events_scheduled += 1;
        self.events.insert((time, self.events_scheduled), event);
    }
}
