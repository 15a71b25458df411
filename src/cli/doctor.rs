//! `ibb-local doctor`.

use std::path::PathBuf;
use std::process::ExitCode;

use ibb_engine::model::Quantisation;

use super::chat_flags::CandidateChat;
use super::flags::{MachineFlags, SourceFlags};
use super::output::{failure_if, print_either};
use super::values;
use crate::commands::doctor::{self, ModelUnderTest};
use crate::failure::Failure;
use crate::settings::LoadOptions;

#[derive(clap::Args)]
pub struct Arguments {
    /// Also check this model's template, memory and logits; it is downloaded if need be
    #[arg(long, value_name = "MODEL")]
    model: Option<String>,
    /// A PEFT LoRA folder to check with the model
    #[arg(long, value_name = "DIR", requires = "model")]
    adapter: Option<PathBuf>,
    /// Check the model in this number format
    #[arg(long, value_name = "FORMAT", value_parser = values::quantisation(), requires = "model")]
    quantize: Option<Quantisation>,
    /// Check and time one GPU on generated models, in under ten minutes; this needs a CUDA build
    #[arg(long, conflicts_with_all = ["model", "bundle", "split"])]
    gpu: bool,
    /// Print {"version", "checks"}
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    chat: CandidateChat,
    #[command(flatten)]
    source: SourceFlags,
    #[command(flatten)]
    machine: MachineFlags,
    #[cfg(feature = "cuda")]
    #[command(flatten)]
    check: super::gpu::CheckFlags,
}

pub fn execute(arguments: Arguments) -> Result<ExitCode, Failure> {
    let Arguments { model, adapter, quantize, gpu, json, chat, source, machine, .. } = arguments;
    if gpu {
        #[cfg(feature = "cuda")]
        return super::gpu::check(arguments.check, machine.into(), json);
        #[cfg(not(feature = "cuda"))]
        return Err(Failure::Refused(anyhow::anyhow!(
            "--gpu needs a CUDA build, and this is the one for CPUs; run the build that `ibb-local doctor` names"
        )));
    }
    let model = model.map(|model| ModelUnderTest {
        model,
        loading: LoadOptions { adapter, quantisation: quantize },
        chat: chat.into(),
    });
    let diagnosis = doctor::diagnose(model.as_ref(), &source.open()?, &machine.into())?;
    print_either(json, &diagnosis, &diagnosis.outline()).map(|()| failure_if(diagnosis.failures() > 0))
}
