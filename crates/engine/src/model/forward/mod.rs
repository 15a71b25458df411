//! The forward pass. A decoder is a pipeline of stages, and a stage runs some layers on one device.

pub mod decoder;
mod layer;
pub mod linear;
mod mixers;
pub mod pipeline;
mod stage;
