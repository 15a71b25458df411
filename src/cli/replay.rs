//! `ibb-local replay`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use super::flags::MachineFlags;
use super::output::{failure_if, print_either};
use super::stored::{RunFlags, SuiteFlags, recorded};
use super::values;
use crate::devices::{DeviceChoice, DeviceList};
use crate::run::{self, Failure, Resources};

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
    /// The same for its adapter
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
    let mut arguments = recorded(&run)?.with_context(|| {
        format!("{} does not record how it was played, as the reference harness's runs do not; only `rejudge` and `grade` can repeat part of it", run.path.display())
    })?;
    suite.overrule(&mut arguments.cases, &mut arguments.shared_files);
    arguments.model = model.map_or(arguments.model, |model| vec![model]);
    arguments.adapter = adapter.or(arguments.adapter);
    let mut settings = arguments.settings_without_judge()?;

    // The run's own backend, unless another is asked for.
    let (given, then) = (Resources::from(machine), &settings.resources.devices);
    let is_default =
        given.devices.list == DeviceList::Auto && !given.devices.portable && !given.devices.exact;
    let devices = if is_default {
        then.clone()
    } else {
        DeviceChoice {
            exact: given.devices.exact || then.exact && !given.devices.portable,
            ..given.devices.clone()
        }
    };
    settings.resources = Resources { devices, ..given };
    let replay = run::replay(&run, &settings, sample)?;
    print_either(json, &replay, &replay.outline()).map(|()| failure_if(replay.differing > 0))
}
