//! `ibb-local verify`, of a run or of a bundle.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use ibb_hub::bundle::{Bundle, Fault};
use ibb_results::store::StoredRun;
use ibb_results::verify::Verification;
use serde::Serialize;
use serde_json::json;

use super::output::{failure_if, json_text, print};
use super::stored::SuiteFlags;
use crate::commands::stored_cases::StoredCases;
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Arguments {
    /// A run id under --results, a run's folder, or a folder that `ibb-local bundle` made
    #[arg(value_name = "RUN|BUNDLE")]
    target: PathBuf,
    /// Where run folders are
    #[arg(long, value_name = "DIR", default_value = "results")]
    results: PathBuf,
    /// Print {"ok", "files", "faults"}, and for a run its "digest"
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    suite: SuiteFlags,
}

#[derive(Serialize)]
struct RunOutcome {
    ok: bool,
    #[serde(flatten)]
    verification: Verification,
    /// Why the gates could not be worked out again, if they could not.
    gates_unchecked: Option<String>,
}

pub fn execute(Arguments { target, results, json, suite }: Arguments) -> Result<ExitCode, Failure> {
    let holds_run = |folder: &Path| folder.join("run.json").exists() || folder.join("cases").is_dir();
    let is_run = holds_run(&target) || holds_run(&results.join(&target)) && Bundle::open(&target).is_err();
    if is_run || !target.exists() {
        return verify_run(StoredRun::open(&results, &target)?, suite, json);
    }
    if suite.names_suite() {
        let name = target.display();
        return Err(anyhow!("{name} is not a run; leave out --cases, --reference and --prompt").into());
    }
    verify_bundle(&target, json)
}

fn verify_run(run: StoredRun, suite: SuiteFlags, json: bool) -> Result<ExitCode, Failure> {
    let name = run.path.display().to_string();
    let mut verification = Verification::of_files(&run).map_err(Failure::Fault)?;
    let stored = suite.of_run(&run).and_then(|suite| StoredCases::new(run, &suite));
    if let Ok(StoredCases { run, cases, chosen, is_unchanged, .. }) = &stored {
        verification.check_gates(run, cases, &chosen.suite.fingerprint(), *is_unchanged);
    }
    let has_changed = (!verification.unconfirmed.is_empty()).then(|| {
        "the suite at hand is not the one that the run recorded, which may explain these results".to_owned()
    });
    let gates_unchecked = stored.err().map(|error| format!("{error:#}")).or(has_changed);
    let ok = verification.faults.is_empty() && gates_unchecked.is_none();
    let outcome = RunOutcome { ok, verification, gates_unchecked };
    print(&if json { json_text(&outcome) } else { outcome.text(&name) }).map(|()| failure_if(!ok))
}

impl RunOutcome {
    fn text(&self, name: &str) -> String {
        let Verification { digest, files, sealed, trials, graded_with_other_suite, unconfirmed, faults } =
            &self.verification;
        let mut lines = Vec::from_iter(faults.iter().map(ToString::to_string));
        if !faults.is_empty() {
            lines.push(format!("{name} has been altered or damaged. Restore these files from a copy, and move out any that were added."));
        }
        lines.extend(unconfirmed.iter().map(ToString::to_string));
        if let Some(cause) = &self.gates_unchecked {
            lines.push(format!("The gates cannot be checked without the run's suite (see --cases): {cause}"));
        }
        if self.ok {
            lines.push(match sealed {
                true => format!("All {files} files of {name} match its SHA256SUMS."),
                false => format!(
                    "{name} has no SHA256SUMS, so its {files} files were checked only against each other."
                ),
            });
            lines.push(format!("Trials whose gates and verdict were worked out again, and agree: {trials}."));
        }
        if *graded_with_other_suite > 0 {
            lines.push(format!(
                "Trials that `grade` decided with another suite: {graded_with_other_suite}. To check them, name that suite with --cases."
            ));
        }
        lines.push(format!("Digest: {digest}"));
        lines.join("\n")
    }
}

fn verify_bundle(dir: &Path, json: bool) -> Result<ExitCode, Failure> {
    let bundle = Bundle::open(dir)?;
    let (faults, files) = (bundle.verify().map_err(Failure::Fault)?, bundle.manifest.files.len());
    print(&match &faults[..] {
        _ if json => json_text(&json!({ "ok": faults.is_empty(), "files": files, "faults": faults })),
        [] => format!("All {files} files of {} match its manifest.", dir.display()),
        faults => format!(
            "{}\nCopy missing and altered files again, and remove added ones.",
            Vec::from_iter(faults.iter().map(Fault::to_string)).join("\n")
        ),
    })?;
    Ok(failure_if(!faults.is_empty()))
}
