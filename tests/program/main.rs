//! Tests that drive the real binary in a scratch folder. They share one executable, since each costs a link.

mod air_gap;
mod browser;
mod cache;
mod chat;
#[path = "../common/mod.rs"]
mod common;
mod defaults;
mod devices;
mod files;
mod hub;
mod import;
mod integrity;
mod interruptions;
mod less_work;
mod own_cases;
mod planning;
mod provenance;
mod quantised;
mod reference;
mod refusals;
mod reproducibility;
mod results;
mod review;
mod run;
mod selection;
mod shards;
mod slurm;
mod slurm_cluster;
mod sweeps;
mod vectors;
mod weights;
