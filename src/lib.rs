//! `ibb-local` is a program: its interface is the command line and the run folder. What this
//! library exports serves its own binary and benchmarks, and may change in any release.

mod bank;
#[doc(hidden)]
pub mod bench;
mod chat;
mod cli;
mod devices;
mod engine;
mod gates;
#[cfg(feature = "cuda")]
mod gpu_check;
mod hub;
mod judge;
mod metrics;
mod model;
mod parallel;
mod pyjson;
mod report;
mod run;
mod store;
mod suite;
mod trial;

#[doc(hidden)]
pub use cli::main;
