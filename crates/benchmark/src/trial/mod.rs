//! Playing a case: the conversation, what a candidate replies, and candidates that are scripted or recorded.

mod recorded;
mod reply;
mod script;
mod state_machine;
#[cfg(test)]
mod tests;

pub use recorded::{in_openai_form, play_recorded};
pub use reply::{Reply, ToolCall};
pub use script::{Script, smoke};
pub use state_machine::Trial;
