//! The keys of a config, which are the flags of `run`, and the kinds of value that they take.

use clap::{Arg, ArgAction, Args, Command};

use crate::cli::run::Arguments;

pub const CANDIDATES: &str = "candidates";
pub const LABEL: &str = "label";
pub const MODEL: &str = "model";

/// The flags that each of the candidates may set for itself.
pub const OF_CANDIDATE: [&str; 15] = [
    MODEL,
    "adapter",
    "quantize",
    "prompt",
    "chat-template",
    "template-arg",
    "thinking",
    "dialect",
    "tool-format",
    "temperature",
    "top-p",
    "top-k",
    "max-tokens",
    "context",
    "seed",
];

/// The flags that a file may not set, each with the reason.
pub const ONLY_TYPED: [(&str, &str); 2] = [
    ("config", "one config cannot include another; copy its keys here"),
    ("fresh", "every resume would start the runs again; give --fresh on the command line"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Switch,
    Integer,
    Number,
    Text,
    /// A file or a folder.
    Path,
    /// A path if there is such a file or folder, and otherwise the name of a model or of a run.
    PathOrName,
    /// `KEY=VALUE`, or a table of those.
    Variables,
}

pub fn command() -> Command {
    Arguments::augment_args(Command::new("run").no_binary_name(true))
}

pub fn key_of(flag: &Arg) -> &str {
    flag.get_long().unwrap_or_default()
}

pub fn is_switch(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::SetTrue)
}

pub fn is_list(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Append)
}

/// The kind follows from the word that stands for the value in `--help`.
pub fn kind_of(flag: &Arg) -> Kind {
    match flag.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str()) {
        _ if is_switch(flag) => Kind::Switch,
        "N" | "K" => Kind::Integer,
        "T" | "P" | "PERCENT" => Kind::Number,
        "FILE" | "DIR" | "PATH" => Kind::Path,
        "MODEL" | "RUN" => Kind::PathOrName,
        "KEY=VALUE" => Kind::Variables,
        _ => Kind::Text,
    }
}

/// The values of a flag that takes one of a few words. Any other flag has none.
pub fn choices(flag: &Arg) -> Vec<String> {
    flag.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect()
}
