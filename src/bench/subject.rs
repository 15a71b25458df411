//! The engine as the benchmarks drive it.

use std::path::PathBuf;

use anyhow::Result;

use crate::engine::{Engine, Request, Workload};
use crate::hub::ModelFiles;
use crate::model;
use crate::run::{Machine, Resources, Shape};

pub struct Subject {
    engine: Engine,
    pub config_file: PathBuf,
    pub weight_files: Vec<PathBuf>,
    pub level: &'static str,
}

impl Subject {
    /// Loads a model as a run does, with the default threads and KV budget.
    pub fn load(name: &str, longest: usize) -> Result<Self> {
        let files = ModelFiles::locate(name)?;
        let stored = model::open(&files)?;
        let machine = Machine::new(Resources { threads: None, concurrency: None, cache_bytes: None })?;
        let workload = Workload { longest, shared: longest, private: 0, group_size: 1 };
        let allocation =
            machine.allocate(name, &stored, Shape { workload, common_prefix: 0, oversized: 0 })?;
        let engine = machine.engine(&stored, &allocation)?;
        Ok(Self {
            engine,
            config_file: files.config_path(),
            weight_files: files.weights()?,
            level: machine.level.name(),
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
