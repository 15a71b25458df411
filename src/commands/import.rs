//! `import`: a run from transcripts that were played elsewhere.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use ibb_benchmark::suite::{Entry, Suite, case_bank_hash};
use ibb_benchmark::trial::play_recorded;
use ibb_files::digest::sha256_hex;
use ibb_files::input::{GENERATED_BYTES, read_text};
use ibb_pyjson::{Value, dumps};
use ibb_results::record::{
    self, IbbLocalRecord, Identity, ImportedFrom, MAX_PASSES, RecordedSettings, RunRecord,
};
use ibb_results::report::RunReport;
use ibb_results::store::{self, RunFolder};
use serde_json::json;

use crate::failure::Failure;
use crate::run::provenance::{absolute, harness_hash, suite_settings};
use crate::run::score::apply_gates;
use crate::run::trials::PlannedTrial;
use crate::settings::SuiteChoice;
use crate::suites::{ChosenSuite, labels};

/// More refused lines than this are counted, not listed.
const MAX_LISTED: usize = 20;

pub struct Import<'a> {
    pub file: &'a Path,
    /// The name of the model that wrote the transcripts.
    pub model: String,
    pub suite: SuiteChoice,
    pub results: &'a Path,
    pub run_id: &'a str,
    pub fresh: bool,
}

/// Each trial's line and transcript, by its case's id and its pass.
type Transcripts = HashMap<(String, usize), (usize, Vec<Value>)>;

/// Writes nothing unless every line can be used.
pub fn import(settings: &Import) -> Result<RunReport, Failure> {
    RunFolder::check(settings.results, settings.run_id)?;
    let text = read_text(settings.file, GENERATED_BYTES)?;
    let chosen = settings.suite.load()?;
    let transcripts =
        read_lines(&text, &chosen.suite).with_context(|| settings.file.display().to_string())?;
    let passes = transcripts.keys().map(|(_, pass)| *pass).max().unwrap_or(1);
    let mut cases = chosen.suite.cases.clone();
    cases.retain(|case| (1..=passes).any(|pass| transcripts.contains_key(&(case.id.clone(), pass))));
    let record = record(settings, &text, &chosen, &cases, passes);
    let folder = open_folder(settings, &record)?;

    let write = || {
        folder.discard_reports()?;
        folder.write_record(&record)?;
        folder.write_errors(passes, &[])?;
        for trial in PlannedTrial::all(&record, &cases, passes) {
            match transcripts.get(&(trial.case.id.clone(), trial.pass)) {
                Some((_, transcript)) => {
                    folder.save_played(trial.key(), transcript, None, &trial.play_fingerprint)?;
                    apply_gates(&folder, &trial)?;
                }
                None => {
                    let cause = "the imported file has no line for this trial";
                    folder.record_error(trial.key(), &trial.case.path, "ImportError", cause)?;
                }
            }
        }
        RunReport::write(&folder, record.clone())
    };
    write().map_err(Failure::stopped)
}

/// Only an interrupted import of the same transcripts is written over.
fn open_folder(Import { results, run_id, fresh, .. }: &Import, record: &RunRecord) -> Result<RunFolder> {
    let folder = RunFolder::open(results, run_id, *fresh)?;
    let source = |record: &RunRecord| {
        let own = record.ibb_local.as_ref()?;
        Some((own.play.clone(), own.suite.fingerprint.clone(), record.is_judged()))
    };
    let is_interrupted = |earlier: RunRecord| source(&earlier) == source(record) && !folder.has_reports();
    ensure!(
        store::read_record(folder.path())?.is_none_or(is_interrupted),
        "{} already holds a run; choose another --run-id, or add --fresh to move it aside",
        folder.path().display()
    );
    Ok(folder)
}

/// Names all refused lines at once, so that they can be mended in one go.
fn read_lines(text: &str, suite: &Suite) -> Result<Transcripts> {
    let cases: HashMap<_, _> = suite.cases.iter().map(|case| (case.id.as_str(), case)).collect();
    let mut transcripts = Transcripts::new();
    let mut faults = Vec::new();
    for (line, number) in text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty()) {
        let mut read = || {
            let trial = ibb_pyjson::loads(line)
                .context("it is not JSON (the file must have one object on each line)")?;
            let (id, messages) = trial["case_id"]
                .as_str()
                .zip(trial["messages"].as_list())
                .context("it must be an object with a string `case_id`, a `pass` and a list of `messages`")?;
            let case = cases.get(id).with_context(|| {
                format!("the suite {} has no case {id:?}; name the right suite with --cases", suite.name)
            })?;
            let pass = read_pass(&trial["pass"])?;
            let transcript =
                play_recorded(&case.open(), messages).with_context(|| format!("{id}, pass {pass}"))?;
            match transcripts.insert((id.to_owned(), pass), (number, transcript)) {
                Some((earlier, _)) => {
                    Err(anyhow!("line {earlier} already has pass {pass} of {id}; number the passes apart"))
                }
                None => Ok(()),
            }
        };
        if let Err(fault) = read() {
            faults.push(format!("\n  line {number}: {fault:#}"));
        }
    }
    ensure!(
        faults.is_empty(),
        "nothing was imported; mend these lines, or remove them to leave their trials out ({} in all):{}",
        faults.len(),
        faults[..faults.len().min(MAX_LISTED)].concat()
    );
    ensure!(!transcripts.is_empty(), "it is empty; give a line of JSON for each trial");
    Ok(transcripts)
}

fn read_pass(pass: &Value) -> Result<usize> {
    let number =
        if pass.is_null() { Some(1.0) } else { pass.as_f64().or_else(|| pass.as_str()?.parse().ok()) };
    let number = number.filter(|number| number.fract() == 0.0 && (1.0..=MAX_PASSES as f64).contains(number));
    number.map(|number| number as usize).with_context(|| {
        format!("`pass` is {}; give the number of the repetition, from 1 to {MAX_PASSES}", dumps(pass))
    })
}

fn record(
    settings: &Import,
    text: &str,
    chosen: &ChosenSuite,
    cases: &[Arc<Entry>],
    passes: usize,
) -> RunRecord {
    let suite = &chosen.suite;
    let sha256 = sha256_hex(text.as_bytes());
    let play = json!({
        "imported_sha256": sha256,
        "prompt_sha256": suite.prompt_fingerprint(),
        "tools_sha256": suite.tools_fingerprint(),
    });
    let own = IbbLocalRecord {
        version: env!("CARGO_PKG_VERSION").to_owned(),
        suite: chosen.record(),
        play: Identity::default().with(&play),
        settings: RecordedSettings {
            suite: suite_settings(&settings.suite, chosen),
            ..RecordedSettings::default()
        },
        imported_from: Some(ImportedFrom { path: absolute(settings.file), sha256 }),
        ..IbbLocalRecord::default()
    };
    let mut record = RunRecord {
        run_id: settings.run_id.to_owned(),
        passes,
        case_bank_hash: Some(case_bank_hash(&suite.cases)),
        started_at: record::now(),
        candidate_model: settings.model.clone(),
        candidate_extra_body: json!({}),
        judge_extra_body: json!({}),
        prompt_path: Some(chosen.reference.prompt_path.display().to_string()),
        prompt_hash: Some(suite.prompt_hash().to_owned()),
        harness_hash: Some(harness_hash()),
        ibb_local: Some(own),
        ..RunRecord::default()
    };
    record.set_cases(cases.iter().map(labels));
    record
}
