//! The command that repeats a run: with models pinned, paths absolute, and defaults written out.

use std::path::{Path, PathBuf};

use super::participant::Participant;
use super::preflight::Setup;
use super::settings::{Judging, Settings, SuiteChoice};
use super::suites::ChosenSuite;
use crate::chat::{ChatOptions, Role, ToolPlace};
use crate::digest::sha256_hex;
use crate::pyjson::{Value, str_of};

#[derive(Default)]
struct Arguments(Vec<String>);

impl Arguments {
    fn add(&mut self, flag: &str, values: impl IntoIterator<Item = impl ToString>) {
        for value in values.into_iter().map(|value| value.to_string()) {
            self.0.extend(if value.starts_with('-') {
                vec![format!("{flag}={value}")]
            } else {
                vec![flag.to_owned(), value]
            });
        }
    }

    fn path(&mut self, flag: &str, path: Option<&PathBuf>) {
        self.add(flag, path.map(|path| absolute(path).display().to_string()));
    }

    fn switch(&mut self, flag: &str, is_on: bool) {
        self.0.extend(is_on.then(|| flag.to_owned()));
    }

    fn chat(&mut self, options: &ChatOptions, role: Role) {
        let options = ChatOptions { template: options.template.as_deref().map(absolute), ..options.clone() };
        options.flags_and_values(role).into_iter().for_each(|(flag, value)| self.add(&flag, [value]));
    }
}

pub fn absolute(path: &Path) -> PathBuf {
    std::path::absolute(path).unwrap_or_else(|_| path.to_owned())
}

pub fn suite_arguments(suite: &SuiteChoice, chosen: &ChosenSuite) -> Vec<String> {
    let mut arguments = Arguments::default();
    arguments.path("--bundle", suite.source.bundle.as_ref().map(|bundle| &bundle.dir));
    arguments.add("--cases", chosen.place.pinned.iter().map(|path| path.display()));
    arguments.path("--reference", suite.reference.as_ref());
    arguments.path("--prompt", suite.prompt.as_ref());
    arguments.0
}

/// All that decides the transcripts, besides the machine.
pub fn play_arguments(setup: &Setup) -> Vec<String> {
    let (inputs, mut arguments) = (setup.inputs, Arguments::default());
    let Settings { loading, suite, generation, .. } = inputs.settings;
    let (settings, candidate) = (inputs.settings, &inputs.candidate);
    arguments.add("--model", [candidate.files.pinned_name()]);
    arguments.path("--adapter", loading.adapter.as_ref());
    arguments.add("--quantize", loading.quantisation.map(|format| format.name()));
    arguments.add("--candidate-label", &settings.candidate_label);
    arguments.0.extend(suite_arguments(suite, &inputs.selection.chosen));
    arguments.add("--only", &settings.only);
    arguments.add("--limit", settings.limit);
    arguments.add("--passes", [settings.passes]);
    arguments.add("--seed", [generation.seed]);
    arguments.add("--temperature", [generation.temperature]);
    arguments.add("--top-p", [generation.top_p]);
    arguments.add("--top-k", generation.top_k);
    arguments.add("--max-tokens", [generation.max_tokens]);
    arguments.add("--context", settings.context);
    // A pinned name brings no preset.
    let tools_in_prompt = (candidate.chat.habits.tool_place == ToolPlace::Prompt).then_some(true);
    arguments.chat(
        &ChatOptions {
            tools_in_prompt: settings.chat.tools_in_prompt.or(tools_in_prompt),
            ..settings.chat.clone()
        },
        Role::Candidate,
    );
    arguments.0
}

pub fn machine_arguments(setup: &Setup) -> Vec<String> {
    let (resources, mut arguments) = (&setup.inputs.settings.resources, Arguments::default());
    arguments.add("--devices", setup.machine.devices.names.first().filter(|name| *name == "cpu"));
    arguments.add("--backend", resources.devices.portable.then_some("portable"));
    arguments.switch("--exact", resources.devices.exact);
    arguments.0
}

/// All that decides the scores.
pub fn judge_arguments(judging: &Judging, judge: &Participant) -> Vec<String> {
    let mut arguments = Arguments::default();
    arguments.add("--judge", judging.model.as_ref().map(|_| judge.files.pinned_name()));
    arguments.add("--judge-quantize", judging.loading.quantisation.map(|format| format.name()));
    arguments.path("--judge-prompt", judging.prompt.as_ref());
    arguments.add("--judge-reasoning-tokens", [judging.reasoning_tokens]);
    arguments.chat(&judging.chat, Role::Judge);
    arguments.switch("--verdict-only", judging.verdict_only);
    arguments.0
}

/// From what `run.json` has under `ibb_local`.
pub fn command(ours: &Value) -> String {
    let list = |part: &str| ours["arguments"][part].members().iter().map(str_of);
    let shard = Some(&ours["shard"]).filter(|shard| shard.is_truthy());
    let shard = shard.map(|shard| {
        ["--shard".to_owned(), format!("{}/{}", str_of(&shard["index"]), str_of(&shard["count"]))]
    });
    let start = match ours["rejudged_from"]["path"].as_str().filter(|_| list("play").len() == 0) {
        // The reference harness played it.
        Some(path) => ["rejudge", path].map(str::to_owned).into_iter().chain(list("suite")).collect(),
        None => vec!["run".to_owned()],
    };
    let words = start.into_iter().chain(list("play")).chain(list("machine"));
    let line = shell_line(words.chain(shard.into_iter().flatten()).chain(list("judge")));
    // Under the default id it would resume this run, or replace the scores of the one that was rejudged.
    format!("ibb-local {line} --run-id repeat-{:.8}", sha256_hex(line.as_bytes()))
}

pub fn shell_line(words: impl Iterator<Item = String>) -> String {
    let quote = |word: String| shlex::try_quote(&word).map(String::from).unwrap_or(word);
    words.map(quote).collect::<Vec<_>>().join(" ")
}
