//! A dialect is the format in which a family of models writes reasoning and tool calls.
//!
//! `table` lists the dialects, each described by a [`Dialect`]. `read` turns a model's text into a
//! [`Reply`], with the parsers in `json`, `section`, `tagged`, `invoke`, `pythonic`, `gemma4`, `harmony`
//! and `muse`.

mod call;
mod channel;
mod cursor;
#[cfg(test)]
mod garbled_tests;
mod gemma4;
mod harmony;
mod invoke;
mod json;
#[cfg(test)]
mod linear_time;
mod literal;
mod muse;
mod parts;
#[cfg(any(test, feature = "fuzzing"))]
pub mod properties;
mod pythonic;
mod raw_value;
mod read;
mod reply;
mod scan;
mod section;
mod spec;
mod table;
mod tagged;
#[cfg(test)]
mod tests;

pub use call::to_json;
pub use reply::{Reply, ToolCall};
pub use section::kimi_call_id;
pub use spec::Dialect;
pub use table::{DIALECTS, HERMES};
