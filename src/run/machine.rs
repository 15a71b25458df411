//! This machine's threads and memory, and engines sized to them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ibb_kernels::{Cpu, Level, release_freed_memory};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use super::settings::Resources;
use super::sizing::Shape;
use crate::engine::{Engine, Plan};
use crate::model::{Decoder, StoredModel};

/// For activations, logits, tokenizers and the rest of the process.
const OVERHEAD_BYTES: usize = 384 << 20;
/// The share of the remaining memory that the KV budget takes by default.
const DEFAULT_CACHE_SHARE: f64 = 0.8;
/// Enough rows that reading the weights is a small part of a step, for up to eight threads.
const BASE_STEP_ROWS: usize = 256;

pub struct Machine {
    pub level: Level,
    pub threads: usize,
    backend: Arc<Cpu>,
    resources: Resources,
    free_bytes: usize,
}

/// How one model will use the machine.
pub struct Allocation {
    pub cache_bytes: usize,
    /// The most trials in play at once, on all engines together.
    pub concurrency: usize,
    /// The most on one engine.
    pub engine_concurrency: usize,
    /// Each engine's.
    pub plan: Plan,
    /// Where one case's prompts leave the others'.
    pub common_prefix: usize,
}

/// An engine, and the devices that it runs on.
pub struct Replica {
    pub devices: String,
    pub engine: Engine,
}

/// What the process can take without swapping or passing its control group's limit.
fn free_memory() -> usize {
    let mut system = System::new();
    system.refresh_memory();
    let own_group = sysinfo::get_current_pid().ok().and_then(|pid| {
        system.refresh_processes_specifics(
            ProcessesToUpdate::Some(&[pid]),
            false,
            ProcessRefreshKind::nothing(),
        );
        system.process(pid)?.cgroup_limits()
    });
    // A group's own figure for free memory counts the page cache as taken.
    let in_group = own_group
        .or_else(|| system.cgroup_limits())
        .map(|group| group.total_memory.saturating_sub(group.rss));
    system.available_memory().min(in_group.unwrap_or(u64::MAX)) as usize
}

/// Rounded up, in the form that `--memory` takes.
pub fn size_text(bytes: usize) -> String {
    if bytes < 10 << 30 {
        format!("{}MiB", bytes.div_ceil(1 << 20))
    } else {
        format!("{}GiB", bytes.div_ceil(1 << 30))
    }
}

impl Machine {
    pub fn new(resources: Resources) -> Result<Self> {
        let level = Level::from_environment()?;
        let threads =
            resources.threads.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
        Ok(Self {
            level,
            threads,
            backend: Arc::new(Cpu::new(level, threads)?),
            resources,
            free_bytes: free_memory(),
        })
    }

    pub fn backend_name(&self) -> String {
        format!("cpu {}", self.level.name())
    }

    fn step_rows(&self) -> usize {
        BASE_STEP_ROWS * self.threads.div_ceil(8).min(4)
    }

    pub fn allocate(
        &self,
        name: &str,
        model: &StoredModel,
        Shape { workload, common_prefix, .. }: Shape,
    ) -> Result<Allocation> {
        let costs = model.description.pools();
        let least = workload.least_bytes(&costs);
        let spare = self.free_bytes.saturating_sub(model.weight_bytes + OVERHEAD_BYTES);
        let cache_bytes =
            self.resources.cache_bytes.unwrap_or(least.max((spare as f64 * DEFAULT_CACHE_SHARE) as usize));
        ensure!(
            cache_bytes <= spare,
            "too little memory for {name}: it needs {} for weights, {} of KV cache and {} to work in, and {} is free; {}",
            size_text(model.weight_bytes),
            size_text(cache_bytes),
            size_text(OVERHEAD_BYTES),
            size_text(self.free_bytes),
            if least <= spare { "lower --memory" } else { "free some, or choose a smaller model" }
        );
        let plan = workload.plan(&costs, cache_bytes).with_context(|| {
            format!(
                "too little memory for {name}: a conversation of {} tokens needs {} of KV cache; raise --memory to at least that",
                workload.longest,
                size_text(least)
            )
        })?;
        // More trials than a step has rows would only wait.
        let concurrency = self.resources.concurrency.unwrap_or(plan.conversations.min(self.step_rows()));
        Ok(Allocation { cache_bytes, concurrency, engine_concurrency: concurrency, plan, common_prefix })
    }

    pub fn replicas(&self, model: &StoredModel, allocation: &Allocation) -> Result<Vec<Replica>> {
        Ok(vec![Replica { devices: "cpu".to_owned(), engine: self.engine(model, allocation)? }])
    }

    pub fn engine(&self, model: &StoredModel, allocation: &Allocation) -> Result<Engine> {
        let pools = &allocation.plan.pools;
        let decoder = Decoder::load(self.backend.clone(), model, pools)?;
        release_freed_memory();
        Ok(Engine::new(Box::new(decoder), pools, self.step_rows()))
    }
}
