//! Whole runs on fake models. Threads decide which replica does what, so a fault is tied to the steps of
//! all replicas together, and each assertion holds for any interleaving.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use ibb_kernels::{OutOfMemory, SamplingParams};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::*;
use crate::devices::MemoryNeed;
use crate::fake::{self, Call};
use crate::{CachePlan, Completion, PoolKind, PoolSize, Request, Usage};

const POOLS: [PoolSize; 2] = [
    PoolSize { kind: PoolKind::FullAttention, pages: 400 },
    PoolSize { kind: PoolKind::SlidingWindow(70), pages: 200 },
];
const PASSES: usize = 3;
const COMMON_TOKENS: usize = 70;
/// A case's prompt has this token plus its number, and no reply does.
const FIRST_CASE_TOKEN: u32 = 1000;
/// No run of [`cases`] has fewer steps, since one of its replies is this long.
const LEAST_STEPS: usize = 60;

/// The replies of each trial.
type Replies = BTreeMap<u64, Vec<Vec<u32>>>;

#[derive(Clone)]
struct Script {
    trial: u64,
    /// Each request's prompt is appended to the previous prompt and reply.
    requests: Vec<Request>,
}

#[derive(Default)]
struct Ledger {
    replies: Mutex<Replies>,
    open: AtomicUsize,
    most_open: AtomicUsize,
}

struct Conversation<'a> {
    script: Script,
    history: Vec<u32>,
    replies: Vec<Vec<u32>>,
    ledger: &'a Ledger,
}

impl Ledger {
    fn open(&self, script: Script) -> Conversation<'_> {
        self.most_open.fetch_max(self.open.fetch_add(1, SeqCst) + 1, SeqCst);
        Conversation { script, history: Vec::new(), replies: Vec::new(), ledger: self }
    }
}

impl Dialogue for Conversation<'_> {
    fn advance(&mut self, answer: Option<Completion>) -> Result<Option<Request>> {
        self.history.extend(answer.iter().flat_map(|answer| &answer.tokens));
        self.replies.extend(answer.map(|answer| answer.tokens));
        let Some(request) = self.script.requests.get(self.replies.len()) else {
            self.ledger.open.fetch_sub(1, SeqCst);
            let earlier = self.ledger.replies.lock().unwrap().insert(self.script.trial, self.replies.clone());
            ensure!(earlier.is_none(), "a trial was played twice");
            return Ok(None);
        };
        self.history.extend(&request.prompt);
        Ok(Some(Request { prompt: self.history.clone(), ..request.clone() }))
    }
}

fn request(prompt: Vec<u32>, seed: u64, max_tokens: usize) -> Request {
    let sampling = SamplingParams { temperature: 1.0, ..SamplingParams::GREEDY };
    Request { sampling, seed, ..Request::new(0, prompt, max_tokens) }
}

/// Trials of up to three requests, some under a grammar, and one of none.
fn cases(count: usize) -> Vec<Vec<Script>> {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    let schema = json!({"type": "object", "additionalProperties": false, "required": ["why"],
        "properties": {"why": {"type": "string", "minLength": 10, "maxLength": 20}}});
    let guide = fake::grammars().guide(&schema, None).unwrap();
    let mut cases = vec![Vec::new(); count];
    for trial in 0..count * PASSES {
        let case = trial / PASSES;
        let prompt =
            [vec![9; COMMON_TOKENS], vec![FIRST_CASE_TOKEN + case as u32], vec![1; 20 + case * 7 % 50]]
                .concat();
        let mut requests = vec![request(prompt, rng.random(), LEAST_STEPS - trial * 7 % 50)];
        for _ in 0..rng.random_range(0..3) {
            let guide = rng.random_bool(0.5).then(|| guide.clone());
            requests.push(Request { guide, ..request(vec![8; 10], rng.random(), 40) });
        }
        requests.retain(|_| trial != 4);
        cases[case].push(Script { trial: trial as u64, requests });
    }
    cases
}

/// The replies that the cache-free twin gives.
fn twins(cases: &[Vec<Script>]) -> Replies {
    let ledger = Ledger::default();
    for script in cases.iter().flatten() {
        let mut dialogue = ledger.open(script.clone());
        let mut answer = None;
        while let Some(request) = dialogue.advance(answer).unwrap() {
            answer = Some(fake::twin(&POOLS, request));
        }
    }
    ledger.replies.into_inner().unwrap()
}

/// `fault` is told the replica of each call to a model.
fn replicas(count: usize, fault: impl Fn(usize, Call) -> Result<()> + Send + Sync + 'static) -> Vec<Replica> {
    let fault = Arc::new(fault);
    let replica = |index| {
        let fault = fault.clone();
        let engine = fake::faulty_engine(&POOLS, 64, move |call| fault(index, call));
        Replica { devices: format!("fake:{index}"), engine }
    };
    (0..count).map(replica).collect()
}

/// Whichever replica takes one of these steps fails there: an even one by an error, an odd one by a panic.
fn failing_at(steps: BTreeSet<usize>) -> impl Fn(usize, Call) -> Result<()> {
    let taken = AtomicUsize::new(0);
    move |_, call| {
        let Call::Forward(_) = call else { return Ok(()) };
        match steps.get(&taken.fetch_add(1, SeqCst)) {
            Some(step) if step % 2 == 0 => bail!("broken at step {step}"),
            Some(step) => panic!("broken at step {step}"),
            None => Ok(()),
        }
    }
}

#[derive(Default)]
struct Record {
    usage: Usage,
    requests: usize,
    warnings: Vec<String>,
    ended: usize,
    most_open: usize,
    finished_earlier: usize,
    no_speculation: bool,
    /// A channel that gets a message for each step.
    listener: Option<Sender<()>>,
}

impl Observer for Record {
    fn requested(&mut self, _: &Request) -> Result<()> {
        self.requests += 1;
        Ok(())
    }

    fn stepped(&mut self, _: &[Completion], usage: Usage, ended: Ended) -> Result<()> {
        (self.usage, self.ended) = (self.usage + usage, ended.count);
        if let Some(listener) = &self.listener {
            listener.send(())?;
        }
        Ok(())
    }

    fn finished_earlier(&self) -> usize {
        self.finished_earlier
    }

    fn warn(&mut self, warning: &str) {
        self.warnings.push(warning.to_owned());
    }
}

fn allocation((concurrency, engine_concurrency): (usize, usize)) -> Allocation {
    let plan = CachePlan { pools: POOLS.to_vec(), expected_growth: 0 };
    Allocation {
        profile: crate::devices::GPU_PROFILE,
        workload: crate::Workload { longest: 0, shared: 0, private: 0, group_size: 1 },
        cache_bytes: 0,
        least: MemoryNeed { weights: 0, cache: 0, work: 0 },
        concurrency,
        engine_concurrency,
        plan,
        stages: Vec::new(),
        common_prefix: COMMON_TOKENS,
        step_seconds: crate::fake::step_seconds(),
        forecast: Default::default(),
    }
}

impl Record {
    fn play(
        &mut self,
        replicas: &mut Vec<Replica>,
        cases: &[Vec<Script>],
        limits: (usize, usize),
    ) -> Result<Replies> {
        let group =
            |case: &Vec<Script>| Group { trials: case.clone(), expected_requests: case[0].requests.len() };
        let ledger = Ledger::default();
        let groups = cases.iter().map(group).collect();
        let mut allocation = allocation(limits);
        if self.no_speculation {
            allocation.step_seconds.clear();
        }
        run_dialogues(replicas, groups, |script| Ok(ledger.open(script)), &allocation, self)?;
        self.most_open = ledger.most_open.into_inner();
        Ok(ledger.replies.into_inner().unwrap())
    }
}

#[test]
fn any_replicas_give_the_same_replies_within_their_limits_and_keep_cases_whole() {
    let cases = cases(20);
    let expected = twins(&cases);
    for count in [1, 2, 8] {
        for (total, per_replica) in [(1, 1), (2, 2), (5, 4), (16, 2), (500, 100)] {
            let homes = Arc::new(Mutex::new(BTreeSet::new()));
            let seen = homes.clone();
            let mut replicas = replicas(count, move |replica, call| {
                let Call::Forward(batch) = call else { return Ok(()) };
                let conversations: BTreeSet<u32> = batch.rows.iter().map(|row| row.table).collect();
                ensure!(conversations.len() <= per_replica, "a step is over the cap");
                let cases = batch.rows.iter().filter(|row| row.token >= FIRST_CASE_TOKEN);
                seen.lock().unwrap().extend(cases.map(|row| (row.token, replica)));
                Ok(())
            });
            let mut record = Record::default();
            let start = Instant::now();
            assert_eq!(record.play(&mut replicas, &cases, (total, per_replica)).unwrap(), expected);
            assert!(record.usage.seconds <= start.elapsed().as_secs_f64(), "seconds are wall time");
            assert_eq!((replicas.len(), record.ended, record.warnings), (count, expected.len(), Vec::new()));
            assert!(record.most_open <= total);
            assert_eq!(homes.lock().unwrap().len(), cases.len(), "a case was on two replicas");
        }
    }
}

#[test]
fn each_case_is_computed_once_and_the_common_prefix_once_a_replica() {
    let mut cases = cases(10);
    cases.iter_mut().flatten().for_each(|script| script.requests.truncate(1));
    let own: usize = cases.iter().map(|case| case[0].requests[0].prompt.len() - COMMON_TOKENS).sum();
    for (count, limits) in [(1, (1, 1)), (1, (100, 100)), (8, (500, 100))] {
        let mut record = Record::default();
        record.play(&mut replicas(count, |_, _| Ok(())), &cases, limits).unwrap();
        // A prompt's last token is always computed.
        let most = count * COMMON_TOKENS + own + record.requests;
        assert!((own..=most).contains(&(record.usage.computed_prompt_tokens as usize)), "{:?}", record.usage);
    }
}

#[test]
fn replicas_that_fail_at_any_step_are_named_and_stay_out_and_change_no_reply() {
    let cases = cases(10);
    let expected = twins(&cases);
    for seed in 0..40 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let count = [2, 3, 8][rng.random_range(0..3)];
        let limits = [(1, 1), (2, 2), (7, 4), (500, 100)][rng.random_range(0..4)];
        let steps: BTreeSet<usize> = (1..count).map(|_| rng.random_range(0..LEAST_STEPS)).collect();
        let mut replicas = replicas(count, failing_at(steps.clone()));
        let mut record = Record::default();
        assert_eq!(record.play(&mut replicas, &cases, limits).unwrap(), expected, "seed {seed}");
        assert_eq!(record.requests, expected.values().map(Vec::len).sum::<usize>());
        // A later phase neither uses nor counts them.
        assert_eq!(record.play(&mut replicas, &cases, limits).unwrap(), expected, "seed {seed}");

        assert_eq!(replicas.len(), count - steps.len());
        assert_eq!([record.usage.failed_replicas as usize, record.warnings.len()], [steps.len(); 2]);
        let warned_of = |text: String| record.warnings.iter().any(|warning| warning.contains(&text));
        assert!(steps.iter().all(|step| warned_of(format!("broken at step {step}"))));
        for devices in (0..count).map(|index| format!("fake:{index}")) {
            assert_ne!(replicas.iter().any(|replica| replica.devices == devices), warned_of(devices));
        }
    }
}

#[test]
fn a_guided_reply_starts_afresh_on_another_replica() {
    let mut cases = cases(10);
    cases.iter_mut().flatten().for_each(|script| script.requests.retain(|request| request.guide.is_some()));
    let expected = twins(&cases);
    // Every request has a guide, and samples at least ten tokens.
    let mut replicas = replicas(2, failing_at([6].into()));
    assert_eq!(Record::default().play(&mut replicas, &cases, (1, 1)).unwrap(), expected);
    assert_eq!(replicas.len(), 1);
}

#[test]
fn the_last_failure_stops_the_run_with_its_cause() {
    for count in [1, 3] {
        let mut replicas = replicas(count, |_, _| bail!("bad weights"));
        let mut record = Record::default();
        let error = record.play(&mut replicas, &cases(1), (8, 8)).unwrap_err();
        assert!(format!("{error:#}").ends_with("failed, and no other is left: bad weights"), "{error:#}");
        assert_eq!((record.usage.failed_replicas, record.warnings.len()), (count as u64, count - 1));
        assert_eq!((replicas.len(), record.ended), (0, 0), "no trial may end on a fault of ours");
    }
}

/// Adds the NaN token to the first request of a case's first pass, and to the last request of its other
/// passes.
fn add_nan_token(case: &mut [Script]) {
    for (pass, script) in case.iter_mut().enumerate() {
        let request = if pass == 0 { script.requests.first_mut() } else { script.requests.last_mut() };
        if let Some(request) = request {
            request.prompt.extend([fake::NAN_TOKEN, 8]);
        }
    }
}

#[test]
fn logits_that_are_not_finite_cost_only_their_trials_and_a_replica_that_alone_has_them() {
    let mut cases = cases(10);
    add_nan_token(&mut cases[0]);
    add_nan_token(&mut cases[6]);
    let expected = twins(&cases);
    assert_eq!(expected.values().filter(|replies| replies.contains(&Vec::new())).count(), 2 * PASSES);
    for seed in 0..60 {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let count = [1, 2, 3, 8][rng.random_range(0..4)];
        let limits = [(1, 1), (2, 2), (7, 4), (500, 100)][rng.random_range(0..4)];
        // The first `broken` replicas give NaN for good after so many samples, and one other may fail
        // outright.
        let broken = rng.random_range(0..count);
        let sound_samples = rng.random_range(0..LEAST_STEPS);
        let failing =
            BTreeSet::from_iter((count > broken + 1 && seed % 2 == 0).then(|| rng.random_range(0..30) * 2));
        let samples = AtomicUsize::new(0);
        let silent = Arc::new(Mutex::new(BTreeSet::new()));
        let fail = failing_at(failing.clone());
        let seen = silent.clone();
        let mut replicas = replicas(count, move |replica, call| match call {
            Call::Sample { .. } if samples.fetch_add(1, SeqCst) >= sound_samples && replica < broken => {
                seen.lock().unwrap().insert(replica);
                bail!(fake::SilentFault)
            }
            call => fail(replica, call),
        });
        let mut record = Record::default();
        assert_eq!(record.play(&mut replicas, &cases, limits).unwrap(), expected, "seed {seed}");

        let condemned = record.warnings.iter().filter(|warning| warning.contains("logits are not finite"));
        let condemned = condemned.count();
        let silent = silent.lock().unwrap().len();
        assert!(condemned <= silent && count - replicas.len() == condemned + failing.len(), "seed {seed}");
        assert!(
            broken == 0 || limits.0 == 1 || replicas.iter().all(|replica| replica.devices != "fake:0"),
            "seed {seed}"
        );
    }
}

#[test]
fn a_run_stops_early_only_when_most_of_its_trials_are_not_finite() {
    let play = |count: usize, with_nan: usize, finished_earlier: usize| {
        let mut cases = cases(count);
        cases[..with_nan].iter_mut().for_each(|case| add_nan_token(case));
        let mut record = Record { finished_earlier, ..Record::default() };
        let outcome = record.play(&mut replicas(2, |_, _| Ok(())), &cases, (6, 3));
        assert_eq!(record.usage.failed_replicas, 0);
        outcome.map(|_| ()).map_err(|error| (error.to_string(), record.ended))
    };
    let (error, ended) = play(60, 60, 0).unwrap_err();
    assert!(error.starts_with("stopped early, since most trials") && ended <= 9 * PASSES, "{error}");
    assert!(play(4, 4, 0).is_err());
    // One case alone, half of the cases, the first few of many, and all that a resumed run has left.
    for (count, with_nan, finished_earlier) in [(1, 1, 0), (4, 2, 0), (20, 7, 0), (10, 10, 30)] {
        assert_eq!(play(count, with_nan, finished_earlier), Ok(()), "{with_nan} of {count}");
    }
}

#[test]
fn each_batch_shrink_warns_once_and_a_replica_with_no_memory_at_all_fails() {
    let cases = cases(6);
    let mut replicas = replicas(2, |replica, call| match call {
        Call::Forward(batch) if batch.rows.len() > 10 * replica => Err(OutOfMemory.into()),
        _ => Ok(()),
    });
    let mut record = Record::default();
    assert_eq!(record.play(&mut replicas, &cases, (500, 100)).unwrap(), twins(&cases));
    assert_eq!((record.usage.shrinkings, record.usage.failed_replicas, replicas.len()), (6 + 3, 1, 1));
    record.warnings.retain(|warning| warning.starts_with("fake:1"));
    let warning = |rows| format!("fake:1 ran out of memory; its steps shrink to {rows} rows.");
    assert_eq!(record.warnings, [32, 16, 8].map(warning));
}

#[test]
fn a_long_reply_moves_to_an_idle_replica_and_survives_a_failure_of_either() {
    let script =
        |trial| Script { trial, requests: vec![request(vec![1; 30], trial, 1400), request(vec![8], 0, 5)] };
    let cases = [vec![script(0), script(1)]];
    let expected = twins(&cases);
    for failing in [None, Some(0), Some(1)] {
        let (listener, heard) = channel();
        // The permits keep the engines within a few steps of the coordinator, so that the migration is
        // never too late.
        (0..4).for_each(|_| listener.send(()).unwrap());
        let heard = Arc::new(Mutex::new(heard));
        let moved = Arc::new(AtomicUsize::new(0));
        let permits = heard.clone();
        let steps_after_move = moved.clone();
        let mut replicas = replicas(2, move |replica, call| {
            let Call::Forward(_) = call else { return Ok(()) };
            permits.lock().unwrap().recv_timeout(Duration::from_secs(600))?;
            let steps = steps_after_move.fetch_add(replica, SeqCst);
            ensure!(steps == 0 || failing != Some(replica), "broken");
            Ok(())
        });
        let mut record = Record { listener: Some(listener), no_speculation: true, ..Record::default() };
        assert_eq!(record.play(&mut replicas, &cases, (8, 8)).unwrap(), expected);
        assert!(moved.load(SeqCst) > 0);
        if failing.is_none() {
            assert_eq!(record.usage.generated_tokens, 2 * 1405, "a migration samples nothing again");
        }
    }
}

#[test]
fn a_dialogue_that_fails_or_panics_stops_the_run_and_spares_the_replicas() {
    for panics in [false, true] {
        let ledger = Ledger::default();
        let mut replicas = replicas(2, |_, _| Ok(()));
        let open = |script: Script| match script.trial {
            7 if panics => panic!("the disk is full"),
            7 => bail!("the disk is full"),
            _ => Ok(ledger.open(script)),
        };
        let groups = cases(4).into_iter().flatten().map(Group::of_one).collect();
        let error = run_dialogues(&mut replicas, groups, open, &allocation((4, 4)), &mut Record::default())
            .unwrap_err();
        assert!(error.to_string().ends_with("the disk is full"));
        assert_eq!(replicas.len(), 2);
    }
}
