//! The engine as the benchmarks drive it.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use ibb_kernels::Quantisation;

use crate::devices::DeviceChoice;
use crate::engine::{Engine, Request, Workload};
use crate::hub::ModelFiles;
use crate::model;
use crate::run::{Machine, Resources};

pub struct Subject {
    engine: Engine,
    pub config_file: PathBuf,
    pub weight_files: Vec<PathBuf>,
    pub backend: String,
}

impl Subject {
    /// Loads a model as a run does, with the default threads and KV budget. A GPU is not self-tested,
    /// since that needs the program's own binary.
    pub fn load(name: &str, device: &str, longest: usize) -> Result<Self> {
        Self::load_as(name, device, longest, None)
    }

    pub fn load_as(name: &str, device: &str, longest: usize, format: Option<Quantisation>) -> Result<Self> {
        let files = ModelFiles::locate(name)?;
        let stored = model::open(&files, None, format)?;
        let devices = DeviceChoice {
            list: device.parse().map_err(|error| anyhow!("{error}"))?,
            ..DeviceChoice::default()
        };
        let machine = Machine::new(&Resources { devices, ..Resources::default() }, &[])?;
        let workload = Workload { longest, shared: longest, private: 0, group_size: 1 };
        let allocation = machine.allocate(name, &stored, workload.into())?;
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
            self.engine.submit(Request::greedy(index, sequence.clone(), 1));
        }
        while !self.engine.is_idle() {
            for completion in self.engine.step()? {
                sequences[completion.conversation].extend(completion.tokens);
            }
        }
        Ok(self.engine.take_usage().computed_prompt_tokens)
    }
}
