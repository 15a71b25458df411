//! `ibb-local replay`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use ibb_chat::{ChatOptions, Dialect};
use ibb_engine::devices::{DeviceChoice, DeviceList, Resources};
use ibb_results::record::{CandidateSettings, ChatSettings};

use super::flags::MachineFlags;
use super::output::{failure_if, print_either};
use super::stored::{RunFlags, SuiteFlags};
use super::values;
use crate::commands::replay::{ReplaySettings, replay};
use crate::failure::Failure;
use crate::settings::{CandidateOptions, LoadOptions};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    run: RunFlags,
    /// How many trials to play again
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = values::positive)]
    sample: usize,
    /// The run's candidate, if it has moved; its files must be the same
    #[arg(long, value_name = "MODEL")]
    model: Option<String>,
    /// The run's adapter, if it has moved
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    suite: SuiteFlags,
    #[command(flatten)]
    machine: MachineFlags,
}

pub fn execute(
    Arguments { run, sample, model, adapter, json, suite, machine }: Arguments,
) -> Result<ExitCode, Failure> {
    let run = run.open()?;
    let own = run.record.ibb_local.as_ref();
    let (own, played) = own.zip(own.and_then(|own| own.settings.candidate.as_ref())).with_context(|| {
        format!("{} does not record how it was played, as imported runs and the reference harness's do not; only `rejudge` and `grade` can repeat part of it", run.path.display())
    })?;
    let unreadable =
        || format!("the run.json of {} records settings that cannot be read; restore it", run.path.display());
    let quantisation =
        played.quantize.as_deref().map(|name| values::quantisation_named(name).with_context(unreadable));
    let mut chat = chat_options(&played.chat).with_context(unreadable)?;
    // The record names the model by its pinned id, which does not bring the preset's tool format.
    chat.tools_in_prompt = chat.tools_in_prompt.or(own.warnings.tools_in_prompt.then_some(true));
    let suite = suite.overruling(&own.settings.suite)?;
    let loading = LoadOptions {
        adapter: adapter.or(played.adapter.as_ref().map(PathBuf::from)),
        quantisation: quantisation.transpose()?,
    };
    let settings = ReplaySettings {
        model: model.unwrap_or_else(|| played.model.clone()),
        candidate: CandidateOptions { loading, generation: played.generation, context: played.context, chat },
        suite,
        resources: resources(machine.into(), played, own.machine.exact),
        sample,
    };
    let replay = replay(&run, &settings)?;
    print_either(json, &replay, &replay.outline()).map(|()| failure_if(replay.differing > 0))
}

/// `None` if the dialect is not one of this release's.
fn chat_options(chat: &ChatSettings) -> Option<ChatOptions> {
    Some(ChatOptions {
        template: chat.template.as_ref().map(PathBuf::from),
        arguments: chat
            .template_args
            .iter()
            .map(|(key, value)| (key.clone(), ibb_pyjson::to_value(value)))
            .collect(),
        thinking: chat.thinking,
        dialect: match &chat.dialect {
            Some(name) => Some(Dialect::named(name)?),
            None => None,
        },
        tools_in_prompt: chat.tools_in_prompt,
        ..ChatOptions::default()
    })
}

/// The run's own backend, unless another is asked for.
fn resources(given: Resources, played: &CandidateSettings, was_exact: bool) -> Resources {
    let DeviceChoice { list, portable, exact } = given.devices.clone();
    let devices = if list == DeviceList::Auto && !portable && !exact {
        let list = if played.on_cpu { DeviceList::Cpus(1) } else { DeviceList::Auto };
        DeviceChoice { list, portable: played.portable, exact: was_exact }
    } else {
        DeviceChoice { list, portable, exact: exact || was_exact && !portable }
    };
    Resources { devices, ..given }
}
