//! The command line that repeats a run.

use ibb_files::digest::sha256_hex;

use super::flags::Flags;
use super::run::RunRecord;
use super::settings::{CandidateSettings, ChatSettings};

impl RunRecord {
    /// The command that repeats a run of ours, with defaults written out.
    pub fn command(&self, show_path: fn(&str) -> String) -> Option<String> {
        let local = self.ibb_local.as_ref()?;
        let settings = &local.settings;
        let mut flags = Flags::new(show_path);
        let start = match &settings.candidate {
            Some(CandidateSettings {
                model,
                adapter,
                quantize,
                generation,
                context,
                chat,
                on_cpu,
                portable,
            }) => {
                flags.paths("--model", [model]);
                flags.paths("--adapter", adapter);
                flags.add("--quantize", quantize);
                flags.add("--candidate-label", &self.candidate_label);
                flags.suite(&settings.suite);
                flags.add("--only", &local.selection.only);
                flags.add("--domain", &local.selection.domains);
                flags.add("--axis", &local.selection.axes);
                flags.add("--limit", local.selection.limit);
                flags.add("--passes", [self.passes]);
                flags.add("--seed", [generation.seed]);
                flags.add("--temperature", [generation.temperature]);
                flags.add("--top-p", [generation.top_p]);
                flags.add("--top-k", generation.top_k);
                flags.add("--max-tokens", [generation.max_tokens]);
                flags.add("--context", context);
                // A pinned name brings no preset, so the preset's tool format is spelt out.
                let tools_in_prompt = chat.tools_in_prompt.or(local.warnings.tools_in_prompt.then_some(true));
                flags.chat("--", &ChatSettings { tools_in_prompt, ..chat.clone() });
                flags.add("--devices", on_cpu.then_some("cpu"));
                flags.add("--backend", portable.then_some("portable"));
                flags.switch("--exact", local.machine.exact);
                flags.add("--shard", self.shard());
                vec!["run".to_owned()]
            }
            None => {
                flags.suite(settings.scored_suite.as_ref()?);
                vec!["rejudge".to_owned(), show_path(&local.rejudged_from.as_ref()?.path)]
            }
        };
        flags.judge(&settings.judge);
        flags.switch("--verdict-only", local.verdict_only);
        flags.switch("--accept-judge", local.accept_judge);
        let line = shell_line(start.into_iter().chain(flags.words()));
        // Under the default id it would resume this run.
        Some(format!("ibb-local {line} --run-id repeat-{:.8}", sha256_hex(line.as_bytes())))
    }
}

pub fn shell_line(words: impl Iterator<Item = String>) -> String {
    let quote = |word: String| shlex::try_quote(&word).map(String::from).unwrap_or(word);
    words.map(quote).collect::<Vec<_>>().join(" ")
}
