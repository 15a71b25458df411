//! The stage `speed`: models at full depth, in the planner's own budget, in the middle of a run.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use anyhow::Result;
use ibb_engine::devices::{Allocation, LoadedCopy, Machine};
use ibb_engine::model::StoredModel;
use ibb_engine::{Engine, Request};
use ibb_kernels::cuda::{Calls, Roofline, Timeline};
use ibb_results::record::Generation;
use indexmap::IndexMap;
use serde_json::json;

use super::fast_forward::FastForward;
use super::report::Finding;
use super::roofline::{Work, sampled_rows};
use super::scale::Length;
use super::workload::{Player, Workload};
use super::{GpuCheck, device, grammar, models};
use crate::commands::doctor::Status;

/// So many steps of a timing are timed by operation. They are evenly spaced in time, so that a kind of step
/// is likely to be among them as it is costly.
const TIMED_STEPS: usize = 3;

struct Timing {
    name: String,
    workload: Workload,
    template: Request,
    concurrency: Option<usize>,
}

#[derive(Default)]
struct Played {
    seconds: f64,
    gap_seconds: f64,
    work: Work,
    timed_steps: Vec<Vec<Calls>>,
}

fn candidate_request() -> Request {
    let sampling = crate::settings::sampling_params(&Generation::REFERENCE);
    Request { sampling, ..Request::new(0, Vec::new(), 0) }
}

fn timings(check: &GpuCheck, name: &str, model: &StoredModel) -> Result<Vec<Timing>> {
    let scale = &check.scale;
    let timing = |what: &str, workload, template, concurrency: Option<usize>| Timing {
        name: format!("{name}, {what}"),
        workload,
        template,
        concurrency: concurrency.or(check.options.resources.concurrency).or(scale.concurrency),
    };
    let mut timings = vec![
        timing("short", scale.short, candidate_request(), None),
        timing("reasoning", scale.reasoning, candidate_request(), None),
    ];
    if name == models::JUDGE {
        let request = grammar::judge_request(model.spec.vocabulary)?;
        let limited =
            |count| timing(&format!("judging {count}"), scale.judging, request.clone(), Some(count));
        timings.extend(scale.judge_concurrencies.map(limited));
        timings.push(timing("judging", scale.judging, request, None));
    }
    Ok(timings)
}

/// Plays for that long, and on to a step that samples, since only such a step waits for the device.
fn play(player: &mut Player, length: Length, ceilings: Roofline) -> Result<Played> {
    let mut played = Played::default();
    let start = Instant::now();
    let mut has_waited = false;
    loop {
        let progress = length.progress(start.elapsed(), played.work.steps);
        if progress >= 1.0 && has_waited {
            return Ok(Played { seconds: start.elapsed().as_secs_f64(), ..played });
        }
        let timed = played.timed_steps.len();
        let is_timed = timed < TIMED_STEPS && progress * TIMED_STEPS as f64 >= timed as f64;
        let ((), Timeline { operations, gap_seconds }) = Timeline::record(is_timed, || player.step())?;
        has_waited = sampled_rows(&operations) > 0;
        played.gap_seconds += gap_seconds;
        played.timed_steps.extend(is_timed.then(|| operations.clone()));
        played.work.add(operations, player.engine.last_step_rows(), ceilings);
    }
}

/// Lists the operations with their shares of the timed steps, the largest first.
fn shares(steps: &[Vec<Calls>]) -> String {
    let mut seconds = IndexMap::<String, f64>::new();
    for calls in steps.iter().flatten() {
        let name = json!(calls.shape)["operation"].as_str().unwrap_or_default().to_owned();
        *seconds.entry(name).or_default() += calls.seconds;
    }
    let total: f64 = seconds.values().sum();
    let sorted = seconds.sorted_by(|_, a, _, b| b.total_cmp(a));
    Vec::from_iter(sorted.map(|(name, seconds)| format!("{name} {:.0}%", 100.0 * seconds / total))).join(", ")
}

/// `weights` are loaded by the model's first timing, and kept for the others.
fn time(
    check: &GpuCheck,
    machine: &Machine,
    (model, weights): (&StoredModel, &mut Option<Box<dyn LoadedCopy>>),
    timing: &Timing,
    ceilings: Roofline,
) -> Result<Finding> {
    let Timing { name, workload, template, concurrency } = timing;
    let allocation = match machine.allocate("the model", model, workload.shape()) {
        Ok(allocation) => allocation,
        Err(refusal) => return Ok(Finding::new(name, Status::Skipped, format!("{refusal:#}"))),
    };
    let Allocation { cache_bytes, plan, stages, .. } = &allocation;
    let (profile, vocabulary) = (&allocation.profile, model.spec.vocabulary);
    let full_batch = workload.full_batch(&model.spec.pools(), *cache_bytes).min(profile.max_conversations);
    let concurrency = concurrency.unwrap_or(allocation.concurrency);

    let computes = Arc::new(AtomicBool::new(false));
    let weights = match weights {
        Some(weights) => weights,
        None => weights.insert(machine.devices.load(stages, model)?),
    };
    // This waits for the device, which then has the last timing's cache back.
    weights.free_bytes()?;
    let model = weights.decoders(&plan.pools)?.remove(0);
    let model = Box::new(FastForward { model, vocabulary, computes: computes.clone() });
    let mut engine = Engine::new(model, &plan.pools, profile.step_rows);
    engine.expect_growth(plan.expected_growth);
    let mut player = Player::new(engine, *workload, vocabulary, concurrency, template.clone());
    // The first conversations start together. Those that replace them are of all ages.
    while player.finished_trials < full_batch.min(concurrency) {
        player.step()?;
    }
    computes.store(true, Relaxed);
    play(&mut player, check.scale.warm_up, ceilings)?;
    let warm_up = player.engine.take_usage();
    let Played { seconds, gap_seconds, work, timed_steps } = play(&mut player, check.scale.timing, ceilings)?;
    let usage = ibb_engine::Usage { seconds, ..player.engine.take_usage() };

    let batch = work.sampled_rows as f64 / work.steps as f64;
    let share = work.seconds_in_full_batches(full_batch, ceilings) / seconds;
    let share_as_batched = work.seconds_as_batched / seconds;
    let gap_seconds = gap_seconds / work.steps as f64;
    let mut detail = format!(
        "{:.0}% of the roofline of a full batch ({:.0}% as batched); {:.0} prompt and {:.0} generated tokens/s; batch {batch:.0} of {full_batch}; gap {:.1} ms; {}",
        100.0 * share,
        100.0 * share_as_batched,
        usage.computed_prompt_tokens as f64 / seconds,
        usage.generated_tokens as f64 / seconds,
        1e3 * gap_seconds,
        shares(&timed_steps),
    );
    let fitted = warm_up.shrinkings + usage.shrinkings == 0;
    if !fitted {
        detail.insert_str(0, "a step ran OUT OF MEMORY; ");
    }
    let figures = json!({
        "share": share, "share_as_batched": share_as_batched, "batch": batch, "full_batch": full_batch,
        "concurrency": concurrency, "cache_bytes": cache_bytes, "steps": work.steps, "gap_seconds": gap_seconds,
        "usage": usage, "backend": machine.backend_name(), "timed_steps": timed_steps,
    });
    Ok(Finding::verdict(name, fitted, detail).with(figures))
}

pub fn measure(check: &GpuCheck) -> Result<()> {
    let timed = check.scale.timed_models()?;
    let machine = check.open_as_asked(&Vec::from_iter(timed.iter().map(|(_, model)| model)))?;
    let ceilings = device::ceilings(check)?;
    for (name, model) in &timed {
        let mut weights = None;
        for timing in timings(check, name, model)? {
            check
                .attempt(&timing.name, |_| time(check, &machine, (model, &mut weights), &timing, ceilings))?;
        }
    }
    Ok(())
}
