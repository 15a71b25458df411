//! Places a model on devices that need not be open, or even present: the split with the most throughput,
//! the KV budget, and the time that it will take.

use std::fmt;
use std::ops::Range;

use anyhow::{Context, Result, bail};
use ibb_files::units::size_text;

use super::ceilings::{Ceilings, StepTimer};
use super::datasheets::{Gpus, free_of};
use super::forecast::{Demand, Engines, Forecast};
use super::list::DeviceList;
use super::machine::{Allocation, Resources};
use super::memory_planner::{MemoryNeed, MemoryPlanner};
use super::opened::{DeviceProfile, GPU_PROFILE};
use super::{cpu, cuda};
use crate::kv_cache::budget::Workload;
use crate::model::Cost;

/// A deeper split is chosen only if it takes at most this share of the time. That is far more than noise in
/// the ceilings moves the ratio, so equal choices do not alternate from run to run.
const DEEPER_SPLIT_TIME: f64 = 0.9;

/// A model needs more memory than the devices, or `--memory`, give it.
#[derive(Debug)]
pub struct DoesNotFit(pub String);

impl fmt::Display for DoesNotFit {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for DoesNotFit {}

/// Devices are taken to be alike: each is as full as the fullest, and as slow as the slowest.
pub struct Placer {
    pub names: Vec<String>,
    pub free_bytes: Vec<usize>,
    pub profile: DeviceProfile,
    pub ceilings: Ceilings,
    pub resources: Resources,
}

fn gpu_name(ordinal: usize) -> String {
    format!("cuda:{ordinal}")
}

impl Placer {
    pub fn of_gpus(gpus: Gpus, resources: &Resources) -> Result<Self> {
        resources.check_split(gpus.count)?;
        Ok(Self {
            names: (0..gpus.count).map(gpu_name).collect(),
            free_bytes: vec![gpus.free_bytes(); gpus.count],
            profile: GPU_PROFILE,
            ceilings: gpus.datasheet.ceilings(),
            resources: resources.clone(),
        })
    }

    /// Tries `place` on this machine before the weights are at hand.
    pub fn check_unopened<T>(resources: &Resources, place: impl FnOnce(&Self) -> Result<T>) -> Result<()> {
        let placer = Self::of_unopened_machine(resources)?;
        let outcome = place(&placer).map(drop);
        if outcome.is_err() && resources.devices.list == DeviceList::Auto && placer.names[0] == cpu::NAME {
            // This warns of a GPU that cannot be used, which may be why the model does not fit.
            cuda::usable();
        }
        outcome
    }

    /// This machine, with nothing opened or measured, and so with GPUs that are taken to be idle. A GPU
    /// must stay closed until its self-test, which needs the weights.
    fn of_unopened_machine(resources: &Resources) -> Result<Self> {
        let gpus = match &resources.devices.list {
            DeviceList::Cpus(_) => Vec::new(),
            DeviceList::Gpus(ordinals) => cuda::sizes(Some(ordinals))?,
            DeviceList::Auto => cuda::sizes(None)?,
        };
        let (names, free_bytes, profile) = if gpus.is_empty() {
            let count = if let DeviceList::Cpus(count) = resources.devices.list { count } else { 1 };
            let profile = cpu::profile(resources.thread_count() / count, resources.devices.portable);
            (vec![cpu::NAME.to_owned(); count], vec![cpu::free_memory() / count; count], profile)
        } else {
            let share = |&(ordinal, bytes): &(usize, usize)| {
                (gpu_name(ordinal), free_of(bytes) / gpus.iter().filter(|gpu| gpu.0 == ordinal).count())
            };
            let (names, free_bytes): (Vec<_>, Vec<_>) = gpus.iter().map(share).unzip();
            (names, free_bytes, GPU_PROFILE)
        };
        resources.check_split(names.len())?;
        Ok(Self {
            names,
            free_bytes,
            profile,
            ceilings: profile.usual_ceilings,
            resources: resources.clone(),
        })
    }

    pub fn timer<'a>(&self, cost: &'a Cost, stages: &[Range<usize>]) -> StepTimer<'a> {
        StepTimer::new(cost, self.ceilings, self.profile.efficiency, stages)
    }

    fn engine_count(&self, stages: &[Range<usize>]) -> usize {
        self.names.len() - self.names.len() % stages.len()
    }

    pub fn forecast(&self, cost: &Cost, allocation: &Allocation, demand: Demand) -> Forecast {
        let engines = Engines {
            timer: self.timer(cost, &allocation.stages),
            count: self.engine_count(&allocation.stages),
            pools: &allocation.plan.pools,
            step_rows: allocation.profile.step_rows,
            concurrency: allocation.concurrency,
        };
        engines.forecast(demand)
    }

    /// Places a model for a phase with `demand`. If it stays loaded for `other_phase`, the split is the
    /// best for both, and the same whichever of them is asked about.
    pub fn allocate(
        &self,
        name: &str,
        cost: &Cost,
        workload: Workload,
        demand: Demand,
        other_phase: Option<Demand>,
    ) -> Result<Allocation> {
        self.resources.devices.check()?;
        let place = |profile| self.allocate_with(profile, name, cost, workload, demand, other_phase);
        place(self.profile).or_else(|error| self.profile.with_short_steps().map_or(Err(error), place))
    }

    fn allocate_with(
        &self,
        profile: DeviceProfile,
        name: &str,
        cost: &Cost,
        workload: Workload,
        demand: Demand,
        other_phase: Option<Demand>,
    ) -> Result<Allocation> {
        // A backend that holds its weights in f32 keeps none narrow.
        let (weight_bytes, layer_bytes) = match profile.size_factor {
            1 => (cost.weight_bytes, &cost.layer_bytes),
            _ => (cost.plain_bytes.0, &cost.plain_bytes.1),
        };
        let planner = MemoryPlanner {
            spec: &cost.spec,
            weight_bytes,
            layer_bytes,
            workload,
            profile,
            free_bytes: self.free_bytes.iter().copied().min().context("there is no device")?,
        };
        let given = self.resources.cache_bytes;
        let most_stages = cost.spec.cuts().len() + 1;
        let splits = match self.resources.split {
            Some(_) => Vec::new(),
            None => planner.fitting_splits(self.names.len(), given),
        };
        let mut best: Option<(f64, Allocation)> = None;
        for stages in splits {
            let allocation = self.allocate_stages(name, cost, &planner, stages, demand)?;
            let other = other_phase.map_or(0.0, |other| self.forecast(cost, &allocation, other).seconds);
            let seconds = allocation.forecast.seconds + other;
            if best.as_ref().is_none_or(|(least, _)| seconds < DEEPER_SPLIT_TIME * least) {
                best = Some((seconds, allocation));
            }
        }
        if let Some((_, allocation)) = best {
            return Ok(allocation);
        }
        // Unless the split was given, nothing fits, and the error is that of the deepest split.
        let count = self.resources.split.unwrap_or(self.names.len().min(most_stages));
        let stages = planner.stages(count, given).with_context(|| {
            format!("{name} can be split over {most_stages} devices at most; lower --split")
        })?;
        self.allocate_stages(name, cost, &planner, stages, demand)
    }

    fn check_fit(
        &self,
        name: &str,
        planner: &MemoryPlanner,
        stages: &[Range<usize>],
        cache_bytes: usize,
    ) -> Result<()> {
        let (&free, fullest) = self.free_bytes.iter().zip(&self.names).min().context("there is no device")?;
        let Some(MemoryNeed { weights, cache, work }) =
            planner.peak_need(stages, cache_bytes).filter(|need| need.total() > free)
        else {
            return Ok(());
        };
        let most_stages = self.names.len().min(planner.spec.cuts().len() + 1);
        let remedy = match (planner.fits(stages, 0), stages.len() < most_stages) {
            (true, _) => "lower --memory",
            (false, true) => "raise --split",
            (false, false) => "free some, use more devices, or choose a smaller model",
        };
        let split =
            if stages.len() > 1 { format!(", split over {} devices", stages.len()) } else { String::new() };
        let [weights, cache, work, free] = [weights, cache, work, free].map(size_text);
        bail!(DoesNotFit(format!(
            "too little memory for {name}{split}: it needs {weights} for weights, {cache} of KV cache and {work} to work in, and {free} is free on {fullest}; {remedy}"
        )))
    }

    fn allocate_stages(
        &self,
        name: &str,
        cost: &Cost,
        planner: &MemoryPlanner,
        stages: Vec<Range<usize>>,
        demand: Demand,
    ) -> Result<Allocation> {
        let cache_bytes = self.resources.cache_bytes.unwrap_or_else(|| planner.default_budget(&stages));
        self.check_fit(name, planner, &stages, cache_bytes)?;
        let plan = planner.workload.plan(&cost.pools, cache_bytes).ok_or_else(|| {
            DoesNotFit(format!(
                "too little memory for {name}: a conversation of {} tokens needs {} of KV cache; raise --memory to at least that",
                planner.workload.longest,
                size_text(planner.least_budget())
            ))
        })?;

        let engines = self.engine_count(&stages);
        let per_engine = planner.profile.max_conversations;
        let concurrency = self.resources.concurrency.unwrap_or(engines * per_engine);
        let timer = self.timer(cost, &stages);
        let decode_step = |rows: usize| timer.seconds(&demand.step(&cost.pools, 0.0, rows as f64));
        let drafted_rows = if self.resources.no_speculation { 0 } else { per_engine + 1 };
        let mut allocation = Allocation {
            workload: planner.workload,
            profile: planner.profile,
            cache_bytes,
            concurrency,
            engine_concurrency: concurrency.div_ceil(engines).max(per_engine.min(concurrency)),
            plan,
            common_prefix: demand.common_prefix,
            least: planner.peak_need(&stages, planner.least_budget()).context("the model has no layers")?,
            stages,
            step_seconds: (0..drafted_rows).map(decode_step).collect(),
            forecast: Forecast::default(),
        };
        allocation.forecast = self.forecast(cost, &allocation, demand);
        Ok(allocation)
    }
}
