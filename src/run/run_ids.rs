//! Gives each candidate its run folder.
//!
//! Trainers give checkpoints the same names, so a default id grows by the folders above the adapter or
//! the model until it is neither another candidate's nor that of another model's stored run.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use ibb_files::names::ever_longer;
use ibb_results::record::Identity;
use ibb_results::store::{RunFolder, read_record};

use crate::models::ModelMetadata;
use crate::settings::{Candidate, NamedBy, RunName, Settings};

/// Where a candidate's weights lie on this machine. A model of the Hub or of a bundle has no path.
#[derive(PartialEq)]
struct Origin {
    model: Option<PathBuf>,
    adapter: Option<PathBuf>,
}

impl Origin {
    fn new(pinned_model: &str, adapter: Option<&Path>) -> Self {
        let real = |path: &Path| path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let model = Some(Path::new(pinned_model)).filter(|path| path.is_absolute());
        Self { model: model.map(real), adapter: adapter.map(real) }
    }

    fn of(candidate: &Candidate, model: &ModelMetadata) -> Self {
        Self::new(&model.files.pinned_name(), candidate.options.loading.adapter.as_deref())
    }
}

/// `has_weights` says whether the candidate with an index has the weights that a stored run played with. If
/// so, it resumes that run although its files have moved.
pub fn choose(
    settings: &Settings,
    models: &[&ModelMetadata],
    has_weights: impl Fn(usize, &Identity) -> bool,
) -> Result<Vec<String>> {
    let candidates = || settings.candidates.iter().zip(models);
    let choices =
        Vec::from_iter(candidates().map(|(candidate, model)| possible_ids(settings, candidate, model)));
    let mut run_ids: Vec<String> = Vec::new();
    for (index, (candidate, model)) in candidates().enumerate() {
        let (origin, ids) = (Origin::of(candidate, model), &choices[index]);
        let stored = |id: &str| stored_origin(&settings.results.join(id));
        let is_own = |id: &&String| stored(id).is_some_and(|(stored, _)| stored == origin);
        let is_free = |id: &&String| {
            choices.iter().filter(|ids| ids.contains(id)).count() == 1
                && stored(id).is_none_or(|(_, played)| has_weights(index, &played))
        };
        let run_id = ids.iter().find(is_own).or_else(|| ids.iter().find(is_free)).unwrap_or(&ids[0]);
        if let Some(twin) = run_ids.iter().position(|other| other == run_id) {
            bail!(
                "{} and {} would share the run folder {run_id}; name each model once, or give each of a config's [[candidates]] its own `label`",
                settings.candidates[twin].model,
                candidate.model
            );
        }
        check_folder(settings, run_id)?;
        run_ids.push(run_id.clone());
    }
    Ok(run_ids)
}

/// A record that cannot be read is left for the run to refuse by name.
fn stored_origin(run: &Path) -> Option<(Origin, Identity)> {
    let own = read_record(run).ok()??.ibb_local?;
    let played = own.settings.candidate?;
    Some((Origin::new(&played.model, played.adapter.as_deref().map(Path::new)), own.play))
}

fn check_folder(settings: &Settings, run_id: &str) -> Result<()> {
    RunFolder::check(&settings.results, run_id)?;
    if let Some(source) = settings.failed_in.as_ref().filter(|_| settings.fresh) {
        ensure!(
            settings.results.join(run_id).canonicalize().ok() != source.folder.canonicalize().ok(),
            "--fresh would move aside {}, which --failed-in reads; choose another --run-id",
            source.folder.display()
        );
    }
    Ok(())
}

/// The ids that a candidate could have, shortest first. There is at least one.
fn possible_ids(settings: &Settings, candidate: &Candidate, model: &ModelMetadata) -> Vec<String> {
    let prefix = match &settings.run_name {
        RunName::Exactly(run_id) => return vec![run_id.clone()],
        RunName::Prefixed(prefix) => prefix,
    };
    let names = match (candidate.named_by, &candidate.label, &candidate.prompt) {
        (NamedBy::Label, Some(label), _) => {
            vec![label.replace(|c: char| c.is_whitespace() || c.is_control() || "/\\:".contains(c), "_")]
        }
        (NamedBy::ModelAndPrompt, _, Some(prompt)) => {
            let stem = prompt.file_stem().unwrap_or_default().display();
            model_names(candidate, model).iter().map(|name| format!("{name}.{stem}")).collect()
        }
        _ => model_names(candidate, model),
    };
    let whole = names.into_iter().map(|name| format!("{prefix}{name}"));
    whole.map(|name| settings.shard.map(|shard| shard.run_id(&name)).unwrap_or(name)).collect()
}

/// Joins the names of the model, its adapter and its number format, in every length.
fn model_names(candidate: &Candidate, model: &ModelMetadata) -> Vec<String> {
    let origin = Origin::of(candidate, model);
    let bases = ever_longer(&model.files.plain_name(), &origin.model.unwrap_or_default());
    let adapters = origin.adapter.map_or(vec![String::new()], |folder| {
        let names = ever_longer(&folder.file_name().unwrap_or_default().to_string_lossy(), &folder);
        names.iter().map(|name| format!("+{name}")).collect()
    });
    let format = model.quantisation.map(|format| format!(".{}", format.name())).unwrap_or_default();
    let mut names = Vec::new();
    for (base_depth, base) in bases.iter().enumerate() {
        let joined = adapters.iter().map(|adapter| format!("{base}{adapter}{format}"));
        names.extend((base_depth..).zip(joined));
    }
    names.sort_by_key(|(depth, _)| *depth);
    names.into_iter().map(|(_, name)| name).collect()
}
