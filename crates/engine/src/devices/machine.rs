//! This machine's devices and memory, and engines sized to them.

use std::ops::Range;
use std::sync::OnceLock;

use anyhow::{Result, ensure};
use ibb_files::parallel::on_threads;
use ibb_files::units::size_text;

use super::ceilings::{Ceilings, CeilingsOrigin};
use super::forecast::{Demand, Forecast};
use super::list::DeviceList;
use super::memory_planner::MemoryNeed;
use super::opened::{DeviceChoice, DeviceProfile, Devices};
use super::placement::Placer;
use super::{cpu, cuda};
use crate::engine::Engine;
use crate::kv_cache::budget::{CachePlan, Workload};
use crate::model::{Cost, StoredModel};

/// A smaller model is bound by overheads and not by the device's ceilings, so it is not worth measuring them.
const MEASURED_WEIGHT_BYTES: usize = 128 << 20;

/// The machine's resources that a run may use. On one backend they change how long a run takes and not its
/// results, although a GPU needs `exact` for that.
#[derive(Clone, Default)]
pub struct Resources {
    pub devices: DeviceChoice,
    /// How many devices share one copy of a model.
    pub split: Option<usize>,
    pub threads: Option<usize>,
    pub concurrency: Option<usize>,
    pub cache_bytes: Option<usize>,
    pub no_speculation: bool,
}

impl Resources {
    /// Makes hashing, templates and grammar masks keep to `--threads` too.
    pub fn limit_thread_pool(&self) {
        rayon::ThreadPoolBuilder::new().num_threads(self.threads.unwrap_or(0)).build_global().ok();
    }

    pub(super) fn thread_count(&self) -> usize {
        self.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from))
    }

    pub(super) fn check_split(&self, count: usize) -> Result<()> {
        let split = self.split.unwrap_or(1);
        ensure!(split <= count, "--split {split} needs that many devices, and there are {count}; lower it");
        Ok(())
    }
}

pub struct Machine {
    pub threads: usize,
    pub devices: Devices,
    pub(super) resources: Resources,
    measured: OnceLock<Option<Ceilings>>,
}

/// How one model will use the machine.
pub struct Allocation {
    /// The work that the KV cache is sized for, here and again once the weights are loaded.
    pub workload: Workload,
    /// The devices' profile, with shorter steps if the model would not fit otherwise.
    pub profile: DeviceProfile,
    /// The KV cache budget of each engine.
    pub cache_bytes: usize,
    /// The most trials in play at once, on all engines together.
    pub concurrency: usize,
    /// The most trials in play at once on one engine.
    pub engine_concurrency: usize,
    /// The pool sizes of each engine.
    pub plan: CachePlan,
    /// The pipeline stages: the layers on each of the devices that share one copy of the weights.
    pub stages: Vec<Range<usize>>,
    /// How many tokens all prompts start with, if the caller knows.
    pub common_prefix: usize,
    /// The least memory that the fullest device must have free.
    pub least: MemoryNeed,
    /// The estimated time of a decode step of as many rows as the index, all of them sampled and at their
    /// usual depth, up to the profile's `max_conversations`. It is empty if nothing is to be drafted.
    pub step_seconds: Vec<f64>,
    pub forecast: Forecast,
}

impl Allocation {
    /// The devices of each copy of the weights.
    pub fn groups(&self, names: &[String]) -> Vec<String> {
        names.chunks_exact(self.stages.len()).map(|group| group.join("+")).collect()
    }

    /// Describes the memory that is needed, and how much is free on the fullest of these devices.
    pub fn memory_text(&self, names: &[String], free_bytes: &[usize]) -> String {
        let least = self.least;
        let free = free_bytes.iter().copied().min().unwrap_or(0);
        let [total, weights, cache, work, free] =
            [least.total(), least.weights, least.cache, least.work, free].map(size_text);
        format!(
            "needs {total} ({weights} of weights, at least {cache} of KV cache, {work} to work in), and {free} is free on {}",
            self.groups(names).join(", ")
        )
    }
}

/// An engine, and the devices that it runs on.
pub struct Replica {
    pub devices: String,
    pub engine: Engine,
}

/// GPUs first test their kernels at the shapes of `models`.
fn open_devices(choice: &DeviceChoice, threads: usize, models: &[&StoredModel]) -> Result<Devices> {
    choice.check()?;
    let ordinals = match &choice.list {
        DeviceList::Cpus(count) => return cpu::open(*count, threads, choice.portable),
        DeviceList::Gpus(ordinals) => ordinals.clone(),
        DeviceList::Auto => cuda::usable(),
    };
    if ordinals.is_empty() {
        cpu::open(1, threads, choice.portable)
    } else {
        cuda::open(&ordinals, choice, models)
    }
}

impl Machine {
    pub fn new(resources: &Resources, models: &[&StoredModel]) -> Result<Self> {
        let threads = resources.thread_count();
        let devices = open_devices(&resources.devices, threads, models)?;
        resources.check_split(devices.names.len())?;
        Ok(Self { threads, devices, resources: resources.clone(), measured: OnceLock::new() })
    }

    pub fn backend_name(&self) -> String {
        self.devices.backend_name.clone()
    }

    /// Narrow weights have other kernels than the same values in bf16, and so other bits.
    pub fn backend_name_for(&self, model: &StoredModel) -> String {
        self.backend_name() + model.narrow_format().map_or("", |_| " with narrow weights")
    }

    /// The devices of each copy of the weights.
    pub fn groups(&self, allocation: &Allocation) -> Vec<String> {
        allocation.groups(&self.devices.names)
    }

    /// The ceilings of the slowest device while all are busy. A failure here costs only the estimates.
    fn measure(&self) -> Option<Ceilings> {
        let rates = on_threads(0..self.devices.names.len(), self.devices.gauge.as_ref()?);
        let rates = rates.into_iter().collect::<Result<Vec<_>>>();
        let rates =
            rates.inspect_err(|error| log::debug!("The devices cannot be measured: {error:#}")).ok()?;
        let (flops, bandwidth) = rates.into_iter().reduce(|a, b| (a.0.min(b.0), a.1.min(b.1)))?;
        log::debug!("Measured {:.0} GFLOP/s and {:.1} GB/s on each device", flops / 1e9, bandwidth / 1e9);
        (flops.is_normal() && bandwidth.is_normal()).then_some(Ceilings {
            flops,
            bandwidth,
            origin: CeilingsOrigin::Measured,
        })
    }

    /// Places models of at most `weight_bytes`. The devices are measured at most once.
    pub fn placer(&self, weight_bytes: usize) -> Placer {
        let Devices { names, free_bytes, profile, .. } = &self.devices;
        let measured =
            (weight_bytes >= MEASURED_WEIGHT_BYTES).then(|| *self.measured.get_or_init(|| self.measure()));
        Placer {
            names: names.clone(),
            free_bytes: free_bytes.clone(),
            profile: *profile,
            ceilings: measured.flatten().unwrap_or(profile.usual_ceilings),
            resources: self.resources.clone(),
        }
    }

    /// Places a model for a caller that knows no more of its work than the cache is sized by.
    pub fn allocate(&self, name: &str, model: &StoredModel, workload: Workload) -> Result<Allocation> {
        self.placer(model.weight_bytes).allocate(
            name,
            &Cost::new(model)?,
            workload,
            Demand::of(workload),
            None,
        )
    }

    /// Describes the memory that an allocation needs, and how much is free.
    pub fn memory_text(&self, allocation: &Allocation) -> String {
        allocation.memory_text(&self.devices.names, &self.devices.free_bytes)
    }
}
