//! The parts of the program that the benchmarks drive.

mod cost;
mod null;
mod scripted;
pub mod simulation;
mod subject;

pub use cost::Cost;
pub use null::NullEngine;
pub use scripted::ScriptedTrials;
pub use subject::Subject;
