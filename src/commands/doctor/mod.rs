//! `doctor`: what this machine can run, and whether a model is computed and read rightly on it.

mod builds;
mod candle_model;
mod logits;
pub mod recorder;

use anyhow::Result;
use ibb_chat::ChatOptions;
use ibb_engine::devices::{BUILT_FOR_CUDA, Machine, Resources, describe_gpus, free_memory};
use ibb_engine::model;
use ibb_files::Role;
use ibb_files::units::size_text;
use ibb_hub::{Source, cache_dir};
use ibb_kernels::SimdLevel;
use ibb_results::report::{Column, Outline, Table};
#[cfg(feature = "cuda")]
pub use logits::logit_error;
use serde::{Deserialize, Serialize};

use crate::models::{load_chat, locate, open_weights};
use crate::run::{lineup, workload};
use crate::settings::LoadOptions;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    /// The finding is worth knowing, but a run can go on.
    Note,
    Skipped,
    Failed,
}

#[derive(Serialize, Deserialize)]
pub struct Check {
    pub name: String,
    pub status: Status,
    pub detail: String,
}

#[derive(Serialize, Deserialize)]
pub struct Diagnosis {
    pub version: String,
    pub checks: Vec<Check>,
}

pub struct ModelUnderTest {
    pub model: String,
    pub loading: LoadOptions,
    pub chat: ChatOptions,
}

impl Check {
    fn new(name: &str, status: Status, detail: String) -> Self {
        Self { name: name.to_owned(), status, detail }
    }

    fn of(name: &str, outcome: Result<String>) -> Self {
        outcome.map_or_else(
            |error| Self::new(name, Status::Failed, format!("{error:#}")),
            |detail| Self::new(name, Status::Ok, detail),
        )
    }
}

/// Fails only if the model cannot be found, or its folder leaves open what to check.
pub fn diagnose(model: Option<&ModelUnderTest>, source: &Source, resources: &Resources) -> Result<Diagnosis> {
    let mut checks = machine_checks(source);
    if let Some(model) = model {
        checks.extend(model_checks(model, source, resources)?);
    }
    Ok(Diagnosis { version: env!("CARGO_PKG_VERSION").to_owned(), checks })
}

fn machine_checks(source: &Source) -> Vec<Check> {
    let build = BUILT_FOR_CUDA.map_or("CPUs".to_owned(), |release| format!("CUDA {release} and CPUs"));
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let levels: Vec<_> = SimdLevel::available().into_iter().map(SimdLevel::name).collect();
    let mut checks = vec![
        Check::new(
            "program",
            Status::Ok,
            format!("ibb-local {}, built for {build}", env!("CARGO_PKG_VERSION")),
        ),
        Check::new(
            "cpu",
            Status::Ok,
            format!("{threads} threads, {} of memory free", size_text(free_memory())),
        ),
        Check::of(
            "instruction sets",
            SimdLevel::from_environment()
                .map(|level| format!("{} is used, of {}", level.name(), levels.join(", "))),
        ),
    ];
    match describe_gpus() {
        Ok(gpus) if gpus.is_empty() => {
            checks.push(Check::new("gpu", Status::Note, "none is visible, so runs use the CPU".to_owned()))
        }
        Ok(gpus) => checks.extend(gpus.into_iter().map(|(is_usable, line)| {
            Check::new("gpu", if is_usable { Status::Ok } else { Status::Note }, line)
        })),
        Err(error) => checks.push(Check::new("gpu", Status::Note, format!("{error:#}"))),
    }
    if BUILT_FOR_CUDA.is_none() {
        checks.extend(builds::checks(&source.digests));
    }
    checks.push(match &source.bundle {
        None => Check::new("cache", Status::Ok, cache_dir().display().to_string()),
        Some(bundle) => {
            let checked = bundle.check_part("", |_| true, &source.digests);
            Check::of("bundle", checked.map(|()| format!("{} matches its manifest", bundle.dir.display())))
        }
    });
    checks
}

fn model_checks(
    ModelUnderTest { model: name, loading, chat }: &ModelUnderTest,
    source: &Source,
    resources: &Resources,
) -> Result<Vec<Check>> {
    let files = locate(source, name, loading.adapter.as_deref())?;
    let chat = load_chat(&files, loading.adapter.as_deref(), chat, Role::Candidate);
    let mut notes = Vec::new();
    let round_trip = chat.and_then(|chat| {
        notes.extend(chat.notes().into_iter().map(|note| ("files", format!("it {note}"))));
        chat.check_tool_use()?;
        notes.extend(
            chat.omissions(&[]).into_iter().map(|what| ("omission", format!("its template drops {what}"))),
        );
        Ok(format!("it shows the tools, and a call that it writes is read back as {}", chat.dialect.name))
    });
    let mut checks = vec![Check::of("template", round_trip)];
    checks.extend(notes.into_iter().map(|(name, detail)| Check::new(name, Status::Note, detail)));
    let adapter = loading.adapter.as_deref().map(model::Adapter::open).transpose()?;
    let placed = (|| {
        lineup::check_before_download(&files, loading.quantisation, workload::of_official_suite(), resources)
            .map_err(|error| ("memory", error))?;
        let stored =
            open_weights(&files, adapter, loading.quantisation).map_err(|error| ("weights", error))?;
        checks.push(Check::new(
            "weights",
            Status::Ok,
            format!("{} layers, {}", stored.spec.stored_layers(), files.pinned_name()),
        ));
        let machine = Machine::new(resources, &[&stored]).map_err(|error| ("devices", error))?;
        let fall_backs = machine.devices.fall_backs.iter();
        checks.extend(fall_backs.map(|sentence| Check::new("self-test", Status::Note, sentence.clone())));
        let mut workload = workload::of_official_suite();
        workload.longest = workload.longest.min(stored.spec.context);
        let allocation = machine.allocate(name, &stored, workload).map_err(|error| ("memory", error))?;
        checks.push(Check::new(
            "memory",
            Status::Ok,
            format!("for the official suite it {}", machine.memory_text(&allocation)),
        ));
        Ok((stored, machine, allocation.stages))
    })();
    checks.push(match placed {
        Err((name, error)) => Check::of(name, Err(error)),
        Ok(_) if loading.adapter.is_some() || loading.quantisation.is_some() => Check::new(
            "logits",
            Status::Skipped,
            "candle-transformers would compute the model without the adapter, and unquantised".to_owned(),
        ),
        Ok((stored, machine, stages)) => logits::check(&files, &stored, &machine, &stages)
            .unwrap_or_else(|error| Check::of("logits", Err(error))),
    });
    Ok(checks)
}

impl Diagnosis {
    pub fn failures(&self) -> usize {
        self.checks.iter().filter(|check| check.status == Status::Failed).count()
    }

    pub fn outline(&self) -> Outline {
        let row = |Check { name, status, detail }: &Check| {
            vec![format!("{status:?}").to_lowercase(), name.clone(), detail.clone()]
        };
        let table = Table::new(
            "Checks",
            ["status", "check", "detail"].map(Column::text),
            self.checks.iter().map(row),
        );
        let headline = match self.failures() {
            0 => "No check failed.".to_owned(),
            count => format!("Checks that FAILED: {count}."),
        };
        Outline::new("Doctor".to_owned(), Vec::new(), &headline, Vec::new(), vec![table])
    }
}
