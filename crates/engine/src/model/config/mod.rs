//! Turns a model's `config.json`, or a GGUF file's keys, into a `ModelSpec`.

pub mod families;
pub mod gguf;
pub mod names;
pub mod reader;
pub mod rope;
pub mod scheme;
pub mod spec;
