//! The engine against a cache-free twin, on a fake model in which any wrong page changes a token.

use std::collections::HashSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::Result;
use ibb_kernels::{Batch, Draw, PAGE_TOKENS, Sampling};
use llguidance::toktrie::ApproximateTokEnv;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use super::sequence::Sequence;
use super::*;

const STOP: u32 = 0;

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Few enough tokens that sequences often agree for a while, and then part inside a page.
fn choose(state: u64, draw: &Draw) -> u32 {
    let random = hash((state, (draw.uniform * 1.3) as u8));
    let Some(bits) = draw.allowed else {
        return if random.is_multiple_of(60) { STOP } else { 1 + (random >> 32) as u32 % 3 };
    };
    let allowed: Vec<u32> = (0..bits.len() as u32 * 32)
        .filter(|token| bits[*token as usize / 32] >> (token % 32) & 1 == 1)
        .collect();
    allowed[random as usize % allowed.len()]
}

/// A layer for each pool, last pool first. A layer stores each row's state, and then makes it a
/// digest of all the stored states that the row sees.
struct FakeModel {
    pools: Vec<(PoolSize, Vec<[u64; PAGE_TOKENS]>)>,
    sampled: Vec<u64>,
}

fn engine(pools: &[PoolSize], step_rows: usize) -> Engine {
    let model = FakeModel {
        pools: pools.iter().map(|&pool| (pool, vec![[0; PAGE_TOKENS]; pool.pages])).collect(),
        sampled: Vec::new(),
    };
    Engine::new(Box::new(model), pools, step_rows)
}

fn digest(states: impl Iterator<Item = u64>) -> u64 {
    states.fold(1, |digest, state| (digest ^ state).wrapping_mul(0x100_0000_01b3).rotate_left(7))
}

impl Model for FakeModel {
    fn forward(&mut self, batch: &Batch) -> Result<()> {
        let mut states: Vec<u64> = batch.rows.iter().map(|row| hash((row.token, row.position))).collect();
        for ((size, pages), pool) in self.pools.iter_mut().zip(&batch.pools).rev() {
            for write in &pool.writes {
                pages[write.page as usize][write.slot as usize] = states[write.row as usize];
            }
            for copy in &pool.copies {
                let source = pages[copy.from as usize];
                pages[copy.to as usize][copy.slots.clone()].copy_from_slice(&source[copy.slots.clone()]);
            }
            for (state, row) in states.iter_mut().zip(&batch.rows) {
                *state = digest(
                    row.visible(size.window)
                        .map(|at| pages[row.page(&pool.tables, at / PAGE_TOKENS)][at % PAGE_TOKENS]),
                );
            }
        }
        self.sampled = batch.sampled.iter().map(|&row| states[row as usize]).collect();
        Ok(())
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<Vec<u32>> {
        assert_eq!(draws.len(), self.sampled.len());
        Ok(self.sampled.iter().zip(draws).map(|(&state, draw)| choose(state, draw)).collect())
    }
}

/// The same model for one request, with no pages, batches or sharing.
fn twin(pools: &[PoolSize], request: Request) -> Completion {
    let mut sequence = Sequence::new(request);
    let mut layers = vec![Vec::new(); pools.len()];
    while sequence.finish.is_none() {
        let mut state = 0;
        for position in layers[0].len()..sequence.tokens.len() {
            state = hash((sequence.tokens[position], position as u32));
            for (stored, pool) in layers.iter_mut().zip(pools).rev() {
                stored.push(state);
                state = digest(
                    stored[stored.len().saturating_sub(pool.window.unwrap_or(usize::MAX))..].iter().copied(),
                );
            }
        }
        sequence.prepare_mask();
        sequence.accept(choose(state, &sequence.draw()));
    }
    sequence.into_completion().unwrap()
}

/// A conversation whose template drops the replies of a user turn when the next turn begins.
struct Talk {
    id: usize,
    prompt: Vec<u32>,
    common: usize,
    turn_start: usize,
    names_points: bool,
    calls_left: usize,
}

impl Talk {
    fn request(&self) -> Request {
        Request {
            resume_points: if self.names_points { vec![self.common, self.turn_start] } else { Vec::new() },
            sampling: Sampling { temperature: 1.0, ..Sampling::GREEDY },
            seed: hash((self.id, self.calls_left)),
            // Long replies outgrow what admission left for them, which forces preemptions.
            stop_tokens: if self.id.is_multiple_of(2) { vec![STOP] } else { Vec::new() },
            ..Request::greedy(self.id, self.prompt.clone(), 200)
        }
    }

    fn hear(&mut self, reply: &[u32]) {
        self.calls_left -= 1;
        if self.calls_left.is_multiple_of(3) {
            self.prompt.truncate(self.turn_start.saturating_sub(2));
            self.prompt.extend([7; 20]);
            self.turn_start = self.prompt.len();
        } else {
            self.prompt.extend(reply.iter().chain(&[8; 70]));
        }
    }
}

/// Cases of three passes, all with a common start.
fn talks(rng: &mut ChaCha8Rng, cases: usize, common: usize, own: std::ops::Range<usize>) -> Vec<Talk> {
    let mut talks = Vec::new();
    for _ in 0..cases {
        let own: Vec<u32> = (0..rng.random_range(own.clone())).map(|_| rng.random_range(1..4)).collect();
        let prompt = [vec![9; common], own].concat();
        for _ in 0..3 {
            talks.push(Talk {
                id: talks.len(),
                names_points: true,
                common,
                turn_start: prompt.len(),
                prompt: prompt.clone(),
                calls_left: rng.random_range(1..7),
            });
        }
    }
    talks
}

/// Plays the talks, checking each reply against the twin's. Returns the least number of prompt
/// tokens that had to be computed: those new to the tree, and each prompt's last.
fn play(engine: &mut Engine, pools: &[PoolSize], mut talks: Vec<Talk>, concurrency: usize) -> u64 {
    let (mut started, mut live, mut least) = (0, 0, 0);
    let mut prefixes = HashSet::new();
    let mut count_new = |tokens: &[u32]| {
        let digests = tokens.iter().scan(0, |digest, token| {
            *digest = hash((*digest, token));
            Some(*digest)
        });
        digests.filter(|digest| prefixes.insert(*digest)).count() as u64
    };
    for _ in 0..1_000_000 {
        while live < concurrency && started < talks.len() {
            engine.submit(talks[started].request());
            (started, live) = (started + 1, live + 1);
        }
        if engine.is_idle() {
            return least;
        }
        for completion in engine.step().unwrap() {
            let talk = &mut talks[completion.conversation];
            assert_eq!(completion, twin(pools, talk.request()));
            least += count_new(&talk.prompt).max(1);
            count_new(&[&talk.prompt, &completion.tokens[..completion.tokens.len() - 1]].concat());
            talk.hear(&completion.tokens);
            if talk.calls_left > 0 {
                engine.submit(talk.request());
            } else {
                engine.end_conversation(talk.id);
                live -= 1;
            }
        }
    }
    panic!("the engine makes no progress");
}

fn costs(windows: &[usize]) -> Vec<PoolCost> {
    let windows = windows.iter().copied().map(Some);
    std::iter::once(None).chain(windows).map(|window| PoolCost { window, page_bytes: 1 }).collect()
}

#[test]
fn any_schedule_gives_the_twins_tokens_and_returns_every_page() {
    let (mut evicting_runs, mut preempting_runs) = (0, 0);
    for seed in 0..150 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let costs = costs([&[][..], &[1], &[64], &[100], &[30, 129]][rng.random_range(0..5)]);
        let workload = Workload { longest: 1050, shared: 200, private: 200, group_size: 3 };
        let spare = [0, 3, 15, 500][rng.random_range(0..4)];
        let pools = workload.plan(&costs, workload.least_bytes(&costs) + spare).unwrap().pools;
        let mut engine = engine(&pools, [1, 17, 64, 256][rng.random_range(0..4)]);
        let common = [0, 64, 100][rng.random_range(0..3)];
        let talks = talks(&mut rng, 4, common, 1..200);
        let least = play(&mut engine, &pools, talks, rng.random_range(1..14));
        let usage = engine.take_usage();
        evicting_runs += usize::from(usage.computed_prompt_tokens > least * 11 / 10);
        preempting_runs += usize::from(usage.preemptions > 0);
        for pool in engine.scheduler.tree().pools() {
            assert_eq!(pool.available(false), pool.size.pages, "seed {seed} leaves pages held or pinned");
        }
    }
    assert!(
        evicting_runs > 20 && preempting_runs > 20,
        "{evicting_runs} runs evicted, {preempting_runs} preempted"
    );
}

#[test]
fn each_distinct_token_is_computed_once() {
    let pools = [PoolSize { window: None, pages: 4000 }];
    for concurrency in [1, 64] {
        let mut engine = engine(&pools, 256);
        let talks = talks(&mut ChaCha8Rng::seed_from_u64(1), 8, 300, 400..900);
        let least = play(&mut engine, &pools, talks, concurrency);
        let computed = engine.take_usage().computed_prompt_tokens;
        assert!(computed.abs_diff(least) * 100 <= least, "computed {computed} for {least} distinct tokens");
    }
}

#[test]
fn a_small_window_pool_keeps_the_resume_points_of_rewritten_history() {
    // Each prompt alone is longer than the window pool.
    let pools = [PoolSize { window: None, pages: 4000 }, PoolSize { window: Some(64), pages: 36 }];
    let [named, unnamed] = [true, false].map(|names_points| {
        let mut engine = engine(&pools, 128);
        let mut talks = talks(&mut ChaCha8Rng::seed_from_u64(2), 6, 300, 2400..2600);
        talks.iter_mut().for_each(|talk| talk.names_points = names_points);
        let least = play(&mut engine, &pools, talks, 3);
        engine.take_usage().computed_prompt_tokens as f64 / least as f64
    });
    assert!(
        named < 1.02 && unnamed > 1.05,
        "computed {named} times the distinct tokens, and {unnamed} without"
    );
}

#[test]
fn memory_does_not_grow_with_the_number_of_cases() {
    let pools = [PoolSize { window: None, pages: 100_000 }];
    let touched = [40, 160].map(|cases| {
        let mut engine = engine(&pools, 256);
        play(&mut engine, &pools, talks(&mut ChaCha8Rng::seed_from_u64(3), cases, 10, 200..300), 6);
        engine.scheduler.tree().pools()[0].touched()
    });
    assert!(touched[1] < touched[0] * 11 / 10, "{touched:?}");
}

#[test]
fn a_request_that_cannot_fit_fails_alone() {
    let mut engine = engine(&[PoolSize { window: None, pages: 4 }], 64);
    for (conversation, length) in [100, 5, 0, 500].into_iter().enumerate() {
        engine.submit(Request::greedy(conversation, vec![1; length], 60));
    }
    let mut finishes = vec![None; 4];
    while !engine.is_idle() {
        for completion in engine.step().unwrap() {
            finishes[completion.conversation] = Some(matches!(completion.finish, Finish::Failed(_)));
        }
    }
    assert_eq!(finishes, [true, false, true, true].map(Some));
}

#[test]
fn a_guide_bounds_reasoning_and_forces_the_schema() {
    let (open, close) = (257, 258);
    let grammars = Grammars::new(&ApproximateTokEnv::single_byte_env(), &[STOP]).unwrap();
    let schema = json!({"type": "object", "additionalProperties": false, "required": ["id", "gate"],
        "properties": {"id": {"const": "a.b"}, "gate": {"enum": ["PASS", "FAIL"]}}});
    let mut reasoned = 0;
    for seed in 0..40 {
        let max_tokens = seed as usize % 4 * 3;
        let reasoning =
            Reasoning { open, close, separator: vec![10], opened_by_prompt: seed % 3 == 0, max_tokens };
        let mut engine = engine(&[PoolSize { window: None, pages: 8 }], 64);
        let guide = Some(grammars.guide(&schema, Some(reasoning)).unwrap());
        engine.submit(Request { guide, ..Request::greedy(0, vec![seed], 100) });
        let completion = std::iter::repeat_with(|| engine.step().unwrap()).flatten().next().unwrap();

        assert_eq!(completion.finish, Finish::GrammarComplete);
        let answer_start = completion.tokens.iter().position(|&token| token == close).map_or(0, |at| at + 2);
        assert!(answer_start <= max_tokens + 3);
        reasoned += usize::from(answer_start > 0);
        let answer: String =
            completion.tokens[answer_start..].iter().map(|&byte| byte as u8 as char).collect();
        assert!(
            [r#"{"id": "a.b", "gate": "PASS"}"#, r#"{"id": "a.b", "gate": "FAIL"}"#]
                .contains(&answer.as_str()),
            "{answer}"
        );
    }
    assert!((15..40).contains(&reasoned));
}
