//! The engine as the benchmarks drive it.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use ibb_engine::devices::{DeviceChoice, Machine, Resources};
use ibb_engine::model::Quantisation;
use ibb_engine::model::{self, Cost, StoredModel};
use ibb_engine::{Engine, Request, Workload};
use ibb_hub::ModelFiles;

fn open(files: &ModelFiles, format: Option<Quantisation>) -> Result<StoredModel> {
    files.fetch_weights()?;
    model::open(files, None, format)
}

pub(crate) fn open_named(name: &str) -> Result<StoredModel> {
    open(&ModelFiles::locate(name)?, None)
}

/// The arithmetic and the memory traffic that a model's tokens take.
pub fn cost_of(name: &str) -> Result<Cost> {
    Cost::new(&open_named(name)?)
}

pub struct LoadedModel {
    engine: Engine,
    pub config_file: PathBuf,
    pub weight_files: Vec<PathBuf>,
    pub backend: String,
}

impl LoadedModel {
    /// Loads a model as a run does, with the default threads and KV budget. A GPU is not self-tested,
    /// since that needs the program's own binary.
    pub fn load(name: &str, device: &str, longest: usize) -> Result<Self> {
        Self::load_as(name, device, longest, None)
    }

    pub fn load_as(name: &str, device: &str, longest: usize, format: Option<Quantisation>) -> Result<Self> {
        let files = ModelFiles::locate(name)?;
        let stored = open(&files, format)?;
        let devices = DeviceChoice {
            list: device.parse().map_err(|error| anyhow!("{error}"))?,
            ..DeviceChoice::default()
        };
        let machine = Machine::new(&Resources { devices, ..Resources::default() }, &[])?;
        let workload = Workload { longest, shared: longest, private: 0, group_size: 1 };
        let allocation = machine.allocate(name, &stored, workload)?;
        Ok(Self {
            engine: machine.replicas(&stored, &allocation)?.remove(0).engine,
            config_file: files.config_path(),
            weight_files: files.weights()?,
            backend: machine.backend_name(),
        })
    }

    /// Extends each sequence by its likeliest token, and returns how many rows that took.
    pub fn extend(&mut self, sequences: &mut [Vec<u32>]) -> Result<u64> {
        for (index, sequence) in sequences.iter().enumerate() {
            self.engine.submit(Request::new(index, sequence.clone(), 1));
        }
        while !self.engine.is_idle() {
            for completion in self.engine.step()? {
                sequences[completion.conversation].extend(completion.tokens);
            }
        }
        Ok(self.engine.take_usage().computed_prompt_tokens)
    }
}
