//! Turns messages into tokens through a model's chat template, and generated tokens into a reply.
//!
//! [`Chat`] is the entry point. It is made of four parts:
//! - `folder` reads the configs of a model and of its adapter;
//! - `template` renders a conversation, and makes up for each template's quirks;
//! - `tokenizer` loads the tokenizer as `transformers` does, or builds it from a GGUF or tiktoken file;
//! - `dialect` parses reasoning and tool calls out of a model's text.

mod chat;
mod dialect;
mod folder;
mod options;
mod template;
mod tokenizer;

pub use chat::answer::ReasoningTokens;
pub use chat::{Chat, Prompt};
#[cfg(feature = "fuzzing")]
pub use dialect::properties;
pub use dialect::{DIALECTS, Dialect, Reply, ToolCall};
pub use options::ChatOptions;
pub use template::quirks::ToolPlace;
pub use template::sandbox::Sandbox;
pub use tokenizer::read_tokenizer;
