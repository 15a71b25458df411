//! The inference engine: token requests in, completions out.
//!
//! | Module | Job |
//! |---|---|
//! | `engine` | One step of a replica |
//! | `scheduler` | Continuous batching, chunked prefill and preemption |
//! | `kv_cache` | The block manager: paged KV pools and the prefix cache |
//! | `sampling` | Token masks: guided decoding and suppressed tokens |
//! | `model` | Configs, weights (safetensors, GGUF, quantised formats, LoRA) and the forward pass |
//! | `devices` | Opening devices, the cost of a step on them, memory planning and pipeline stages |
//! | `replicas` | Data parallelism: routing conversations over several engines |

pub mod devices;
mod engine;
#[cfg(test)]
mod fake;
mod kv_cache;
pub mod model;
pub mod replicas;
mod sampling;
mod scheduler;
#[cfg(test)]
mod tests;

pub use engine::Engine;
pub use kv_cache::budget::{CachePlan, PoolCost, PoolKind, PoolSize, Workload, fits};
pub use kv_cache::prefix_cache::common_length;
pub use model::interface::Model;
pub use sampling::guided_decoding::{Grammars, Reasoning};
pub use sampling::suppression::Suppression;
pub use sampling::vocabulary::Encoder;
pub use scheduler::request::{Completion, ConversationId, Finish, Request, StopCheck, Usage};
pub use scheduler::sequence::Sequence;
