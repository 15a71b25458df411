//! A model's speed on the benchmark's lengths, against this GPU's roofline and the portable route.

use std::sync::Arc;
use std::sync::mpsc::channel;
use std::time::Instant;

use anyhow::Result;
use ibb_kernels::Backend;
use ibb_kernels::cuda::{Ceilings, Cuda, Routes};

use super::Say;
use super::meter::Meter;
use super::models::Scale;
use super::workload::{Limit, Played, Workload};
use crate::bench::Cost;
use crate::devices::GPU_PROFILE;
use crate::engine::{Engine, Request};
use crate::model::{Decoder, StoredModel};

const AIM: f64 = 0.5;
/// The portable route attends one sequence at a time, and would not get past the prompts of more.
const COMPARED_CASES: usize = 2;
/// For activations, which the portable route needs most of.
const WORK_BYTES: usize = 6 << 30;

struct Track<'a> {
    model: &'a StoredModel,
    cost: Arc<Cost>,
    ceilings: Ceilings,
    cache_bytes: usize,
}

impl Track<'_> {
    /// What was played, and its roofline in seconds.
    fn time(&self, backend: &Arc<Cuda>, workload: Workload, limit: Limit) -> Result<Option<(Played, f64)>> {
        // More could never be filled.
        let useful = workload.trials() * workload.shape().longest * self.cost.cache_bytes_per_token();
        let Some(plan) = workload.shape().plan(&self.model.description.pools(), self.cache_bytes.min(useful))
        else {
            return Ok(None);
        };
        let (model, (floors, seen)) = (Decoder::load(backend.clone(), self.model, &plan.pools)?, channel());
        let meter = Meter {
            model,
            cost: self.cost.clone(),
            ceilings: self.ceilings,
            pages: plan.pools[0].pages,
            floors,
        };
        let mut engine = Engine::new(Box::new(meter), &plan.pools, GPU_PROFILE.step_rows);
        // Loads the kernels and grows the buffers. No prompt of the workload starts with this token.
        engine.submit(Request::greedy(workload.trials(), vec![256; workload.prompt], 2));
        while !engine.is_idle() {
            engine.step()?;
        }
        engine.end_conversation(workload.trials());
        engine.take_usage();
        seen.try_iter().for_each(drop);

        let mut played =
            workload.play(&mut engine, plan.conversations.min(GPU_PROFILE.most_conversations), limit)?;
        // A step in which no row samples has not been waited for.
        let unfinished = Instant::now();
        backend.wait()?;
        played.usage.seconds += unfinished.elapsed().as_secs_f64();
        drop(engine);
        backend.wait()?;
        Ok(Some((played, seen.try_iter().sum())))
    }
}

pub fn measure(ordinal: usize, routes: Routes, model: &StoredModel, scale: &Scale, say: Say) -> Result<()> {
    let [ours, portable] =
        [routes, Routes::PORTABLE].map(|routes| Cuda::new(ordinal, routes, false).map(Arc::new));
    let (ours, portable) = (ours?, portable?);
    let ceilings = ours.ceilings(scale.ceiling_side)?;
    say(&format!(
        "\n## Speed\n\nMeasured here: {:.0} TFLOP/s in a bf16 product, and {:.0} GB/s in a copy. The model is dense, with {:.1} billion random weights.",
        ceilings.flops / 1e12,
        ceilings.bandwidth / 1e9,
        model.weight_bytes as f64 / 2e9
    ));
    let cache_bytes = ours.free_bytes()?.saturating_sub(model.weight_bytes + WORK_BYTES);
    let track = Track { model, cost: Arc::new(Cost::new(model)?), ceilings, cache_bytes };

    say(
        "\n| Workload | Trials finished | Prompt tokens | Generated | Seconds | Roofline | Share | Aim of 50% |",
    );
    say("|---|---|---|---|---|---|---|---|");
    for (name, workload) in scale.workloads {
        let Some((Played { usage, finished_trials, .. }, floor)) =
            track.time(&ours, workload, Limit::Time(scale.time_limit))?
        else {
            say("\nNot measured: the GPU has too little free memory for this model.");
            return Ok(());
        };
        let share = floor / usage.seconds;
        say(&format!(
            "| {name} | {finished_trials} of {} | {} | {} | {:.1} | {floor:.1} | {:.0}% | {} |",
            workload.trials(),
            usage.computed_prompt_tokens,
            usage.generated_tokens,
            usage.seconds,
            100.0 * share,
            if share >= AIM { "met" } else { "missed" }
        ));
    }

    say(&format!("\nThe same steps of {COMPARED_CASES} cases on both backends.\n"));
    say("| Workload | Steps | Portable, seconds | Ours, seconds | Ratio |\n|---|---|---|---|---|");
    for (name, workload) in scale.workloads {
        let workload = Workload { cases: COMPARED_CASES, ..workload };
        let Some((slow, _)) = track.time(&portable, workload, Limit::Time(scale.time_limit / 2))? else {
            continue;
        };
        let Some((fast, _)) = track.time(&ours, workload, Limit::Steps(slow.steps))? else { continue };
        let [slow_seconds, fast_seconds] = [slow.usage.seconds, fast.usage.seconds];
        say(&format!(
            "| {name} | {} | {slow_seconds:.1} | {fast_seconds:.1} | {:.1}x |",
            slow.steps,
            slow_seconds / fast_seconds
        ));
    }
    Ok(())
}
