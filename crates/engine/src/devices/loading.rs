//! Loads a model onto open devices: first every copy of the weights, and then the KV caches, which take what
//! is left.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use ibb_files::parallel::on_threads;
use ibb_files::units::size_text;
use ibb_kernels::{Backend, OutOfMemory, release_freed_memory};

use super::cache_sizing::{CacheSizing, LoadedStage};
use super::cpu;
use super::machine::{Allocation, Machine, Replica};
use super::opened::Devices;
use crate::engine::Engine;
use crate::kv_cache::budget::PoolSize;
use crate::model::interface::Model;
use crate::model::{Pipeline, StoredModel};

/// The user is told of a budget that differs from the planned one by more than this share.
const NOTABLE_CHANGE: f64 = 0.1;

/// The backends of some devices, whatever their type.
pub(super) trait Backends: Send + Sync {
    /// Loads one copy of the weights, with a stage on each device from `first` on.
    fn load(&self, first: usize, stages: &[Range<usize>], model: &StoredModel)
    -> Result<Box<dyn LoadedCopy>>;
}

/// A [`Pipeline`], whatever its backend.
pub trait LoadedCopy: Send {
    /// The free memory of each stage's device.
    fn free_bytes(&self) -> Result<Vec<usize>>;
    /// Makes a decoder for each stage, each with a KV cache of these pools.
    fn decoders(&self, pools: &[PoolSize]) -> Result<Vec<Box<dyn Model>>>;
}

impl<B: Backend> Backends for Vec<Arc<B>> {
    fn load(
        &self,
        first: usize,
        stages: &[Range<usize>],
        model: &StoredModel,
    ) -> Result<Box<dyn LoadedCopy>> {
        Ok(Box::new(Pipeline::load(&self[first..], stages, model)?))
    }
}

impl<B: Backend> LoadedCopy for Pipeline<B> {
    fn free_bytes(&self) -> Result<Vec<usize>> {
        self.backends()
            .map(|backend| Ok(backend.free_device_bytes()?.unwrap_or_else(cpu::free_memory)))
            .collect()
    }

    fn decoders(&self, pools: &[PoolSize]) -> Result<Vec<Box<dyn Model>>> {
        self.backends().map(|_| Ok(Box::new(self.decoder(pools)?) as _)).collect()
    }
}

impl Devices {
    /// Loads one copy of the weights, with a stage on each of the first devices.
    pub fn load(&self, stages: &[Range<usize>], model: &StoredModel) -> Result<Box<dyn LoadedCopy>> {
        self.backends.load(0, stages, model)
    }
}

impl Machine {
    /// Loads the model's replicas. Devices that fail while others load are left out, with a warning.
    pub fn replicas(&self, model: &StoredModel, allocation: &Allocation) -> Result<Vec<Replica>> {
        let stages = &allocation.stages;
        let groups = self.groups(allocation);
        let copies = on_threads(0..groups.len(), |group| {
            self.devices.backends.load(group * stages.len(), stages, model)
        });
        release_freed_memory();
        // Copies may share a device, so all are measured before any has its cache.
        let with_pools = |(group, copy): (usize, Result<Box<dyn LoadedCopy>>)| {
            let copy = copy?;
            anyhow::Ok((self.pools(group, &*copy, model, allocation)?, copy))
        };
        let sized: Vec<_> = copies.into_iter().enumerate().map(with_pools).collect();

        let mut replicas = Vec::new();
        let mut errors = Vec::new();
        for (devices, sized) in groups.iter().zip(sized) {
            match sized.and_then(|(pools, copy)| Ok((copy.decoders(&pools)?, pools))) {
                Ok((decoders, pools)) => replicas.extend(decoders.into_iter().map(|decoder| Replica {
                    devices: devices.clone(),
                    engine: Engine::new(decoder, &pools, allocation.profile.step_rows),
                })),
                Err(error) => errors.push(self.loading_error(error, devices)),
            }
        }
        if replicas.is_empty() {
            return Err(errors.swap_remove(0));
        }
        for error in errors {
            log::warn!("{error:#}. The other devices go on without it.");
        }
        Ok(replicas)
    }

    /// The pools of each engine of a copy: those of `--memory`, or else what its devices now have room for.
    fn pools(
        &self,
        group: usize,
        copy: &dyn LoadedCopy,
        model: &StoredModel,
        allocation: &Allocation,
    ) -> Result<Vec<PoolSize>> {
        if self.resources.cache_bytes.is_some() {
            return Ok(allocation.plan.pools.clone());
        }
        let groups = self.groups(allocation);
        let used = &self.devices.names[..groups.len() * allocation.stages.len()];
        let own = used[group * allocation.stages.len()..].iter();
        let stages =
            own.zip(&allocation.stages).zip(copy.free_bytes()?).map(|((device, layers), free_bytes)| {
                let sharers = used.iter().filter(|other| *other == device).count();
                LoadedStage { device, layers: layers.clone(), free_bytes: free_bytes / sharers }
            });
        let sizing = CacheSizing {
            spec: &model.spec,
            workload: allocation.workload,
            profile: allocation.profile,
            stages: stages.collect(),
        };
        let (budget, pools) = sizing.size()?;
        let planned = allocation.cache_bytes;
        let is_notable = budget.abs_diff(planned) as f64 > NOTABLE_CHANGE * planned as f64;
        log::log!(
            if is_notable { log::Level::Info } else { log::Level::Debug },
            "With the weights loaded, the KV budget on {} is {}; {} was planned.",
            groups[group],
            size_text(budget),
            size_text(planned)
        );
        Ok(pools)
    }

    fn loading_error(&self, error: anyhow::Error, devices: &str) -> anyhow::Error {
        let remedy = match (error.is::<OutOfMemory>(), self.resources.cache_bytes) {
            (true, Some(_)) => " (free its memory, or lower --memory)",
            (true, None) => " (free its memory)",
            (false, _) => "",
        };
        error.context(format!("loading onto {devices} failed{remedy}"))
    }
}
