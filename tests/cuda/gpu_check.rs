//! `scripts/gpu-check.sh` and `doctor --gpu`, with tiny models. PyTorch runs on the CPU.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::{env, fs};

use ibb_kernels::cuda::{IMAGE, Operation};
use serde_json::Value;

use crate::common::{Ran, Scratch, in_project};
use crate::planted::Planted;
use crate::stand_in::{Build, setting};

const PROGRAM: &str = env!("CARGO_BIN_EXE_ibb-local");

const SANITIZER: &str = r#"shift 6 && "$@" && echo "========= ERROR SUMMARY: 0 errors""#;
/// Gives a row for each kernel that was launched and that the pattern of `--kernel-id` matches.
const NCU: &str = r#"pattern=$(echo "$5" | cut -d: -f4) && shift 7 && STAND_IN_LOG=launches "$@" || exit 1
echo '"ID","Kernel Name","Metric Name","Metric Unit","Metric Value"'
grep -oP 'launch \K\w+' launches | grep -E "$pattern" | sort -u |
    sed 's/.*/"0","&","gpu__time_duration.sum","ns","1,024"/'"#;

fn mock(scratch: &Scratch, name: &str, body: &str) {
    let path = format!("tools/{name}");
    scratch.write(&path, format!("#!/bin/sh\n{body}\n"));
    fs::set_permissions(scratch.path(&path), fs::Permissions::from_mode(0o755)).unwrap();
}

/// The mocks come first on the `PATH`, and then the Python that has PyTorch.
fn script(scratch: &Scratch, binary: &str, flags: &str) -> Command {
    let folders = [scratch.path("tools"), setting("PYTHON").parent().unwrap().to_owned()];
    let path = env::var_os("PATH").unwrap();
    let mut command = scratch.command_of(in_project("scripts/gpu-check.sh"), "--tiny --report report.md");
    // PyTorch's threads would spin while other tests hold the cores.
    command.args([binary, "--"]).args(flags.split_whitespace()).env("OMP_NUM_THREADS", "1");
    // The stand-in is slow, and slower still on a busy machine.
    command.env("IBB_LOCAL_SELF_TEST_SECONDS", "600");
    command.env("PATH", env::join_paths(folders.into_iter().chain(env::split_paths(&path))).unwrap());
    command
}

struct Report {
    markdown: String,
    json: Value,
}

impl Report {
    #[track_caller]
    fn of(scratch: &Scratch, command: &mut Command, code: i32) -> Self {
        let ran = Ran::of(command);
        assert_eq!(ran.code, Some(code), "{}{}", ran.stdout, ran.stderr);
        Self { markdown: scratch.text("report.md"), json: scratch.json("report.json") }
    }

    fn checks(&self, stage: &str, status: &str) -> Vec<&Value> {
        let stages = self.json["stages"].as_array().unwrap().iter().filter(|found| found["name"] == stage);
        let checks = stages.flat_map(|found| found["checks"].as_array().unwrap());
        checks.filter(|check| check["status"] == status).collect()
    }

    #[track_caller]
    fn assert_has(&self, stage: &str, status: &str, text: &str) {
        let has_text = |check: &&Value| format!("{} {}", check["name"], check["detail"]).contains(text);
        assert!(self.checks(stage, status).iter().any(has_text), "no {status} {text}: {}", self.markdown);
    }
}

#[test]
#[ignore = "needs the stand-in and PyTorch"]
fn a_packed_binary_is_small_and_passes_every_stage() {
    let scratch = Scratch::with_models(&[]);
    let packing = ["-c", "strip -o ibb-local \"$0\" && gzip -1 ibb-local", PROGRAM];
    Ran::of(scratch.command_of("sh", "").args(packing)).exits(0);
    assert!(fs::metadata(scratch.path("ibb-local.gz")).unwrap().len() < 60 << 20);
    mock(&scratch, "compute-sanitizer", SANITIZER);
    mock(&scratch, "ncu", NCU);
    // CUDA's libraries are only where PyTorch's wheels put them.
    fs::create_dir_all(scratch.path("packages/nvidia/cu13")).unwrap();
    symlink(setting("OUT").join("fast"), scratch.path("packages/nvidia/cu13/lib")).unwrap();
    let mut command = script(&scratch, "ibb-local.gz", "--seconds 6000 --threads 2");
    command.env_remove("LD_LIBRARY_PATH").env("PYTHONPATH", scratch.path("packages"));

    let report = Report::of(&scratch, &mut command, 0);
    assert!(report.markdown.contains("No check failed.") && !report.markdown.contains("skipped"));
    let stages =
        report.json["stages"].as_array().unwrap().iter().map(|stage| stage["name"].as_str().unwrap());
    let passed = stages.map(|stage| format!("{stage} {}", report.checks(stage, "ok").len()));
    assert_eq!(
        Vec::from_iter(passed).join(", "),
        "device 3, kernels 7, logits 6, split 5, transformers 10, memory 2, speed 15, pytorch 15, sanitizer 2, \
         ncu 4, cpu 2, cpu-pytorch 2"
    );
    report.assert_has("kernels", "ok", "attention=tensor-core");
    report.assert_has("speed", "ok", "Gemma 4 31B, judging");
    report.assert_has("ncu", "ok", "time 1,024 ns");
    for operation in ["sum", "products", "attention", "experts", "norms", "gating", "sampling"] {
        let is_compared = |check: &&Value| check["figures"]["ratios"][operation].as_f64() > Some(0.0);
        assert!(report.checks("pytorch", "ok").iter().any(is_compared), "{operation} has no ratio");
    }
    assert!(!scratch.path("report-logs/scratch").exists());
}

#[test]
#[ignore = "needs the stand-in"]
fn faults_and_hangs_are_reported_and_the_check_goes_on_without_python() {
    let scratch = Scratch::with_models(&[]);
    mock(&scratch, "python3", "exit 127");
    mock(&scratch, "compute-sanitizer", "echo '========= ERROR SUMMARY: 3 errors'; exit 9");
    mock(&scratch, "ncu", "echo '==ERROR== ERR_NVGPUCTRPERM'; exit 1");
    let stages = "--stage kernels --stage transformers --stage sanitizer --stage ncu --seconds 6000";
    let mut command = script(&scratch, PROGRAM, stages);
    let report =
        Report::of(&scratch, Build::Fast.serve(&mut command).env("STAND_IN_FAULT", "matmul_tensor"), 1);
    report.assert_has("kernels", "failed", "experts=tensor-core");
    report.assert_has("kernels", "ok", "experts=plain");
    report.assert_has("transformers", "skipped", "PyTorch");
    report.assert_has("sanitizer", "failed", "3 errors");
    report.assert_has("ncu", "skipped", "ERR_NVGPUCTRPERM");

    let mut command = script(&scratch, PROGRAM, "--stage split --stage pytorch --seconds 6");
    let report = Report::of(&scratch, Build::Fast.serve(&mut command).env("STAND_IN_HANG", "embed"), 1);
    report.assert_has("split", "failed", "ran out of time");
    report.assert_has("pytorch", "skipped", "PyTorch");
}

#[test]
#[ignore = "needs the stand-in and PyTorch"]
fn both_comparisons_of_logits_show_a_fault_that_the_self_test_misses() {
    // A fork copies a page from its first slot on, which the self-test does not.
    let planted = Planted::new(
        Build::Fast,
        "rope.cuh",
        "slot >= copy.first_slot",
        "copy.first_slot > 0 && slot >= copy.first_slot",
    );
    assert_eq!(planted.failure(Operation::Rope, false), None);
    let scratch = Scratch::with_models(&[]);
    let mut command = script(&scratch, PROGRAM, "--stage logits --stage transformers --seconds 6000");
    let report = Report::of(&scratch, planted.serve(&mut command), 1);
    report.assert_has("logits", "failed", "\"dense\" \"error ");
    report.assert_has("transformers", "failed", "\"Llama 3.1 8B\" \"error ");
}

#[test]
#[ignore = "needs the stand-in"]
fn a_check_that_cannot_start_leaves_the_reason_in_its_report() {
    let scratch = Scratch::with_models(&[]);
    scratch.write("broken", "no program");
    scratch.write("cut.fatbin", &IMAGE[..100]);
    for (binary, (variable, value), reason) in [
        ("broken", ("STAND_IN_DEVICES", "1"), "broken cannot run the check here"),
        (PROGRAM, ("STAND_IN_DEVICES", "0"), "there is no cuda:0"),
        (PROGRAM, ("IBB_LOCAL_FATBIN", "cut.fatbin"), "cut.fatbin is not a whole fatbin"),
    ] {
        Ran::of(Build::Fast.serve(&mut script(&scratch, binary, "")).env(variable, value)).exits(2);
        let report = scratch.text("report.md");
        assert!(report.contains(reason), "{report}");
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn another_fatbin_is_loaded_and_named() {
    let scratch = Scratch::with_models(&[]);
    scratch.write("other.fatbin", IMAGE);
    let mut command = scratch.command("doctor --gpu --tiny --report report.md --stage device");
    let report =
        Report::of(&scratch, Build::Fast.serve(&mut command).env("IBB_LOCAL_FATBIN", "other.fatbin"), 0);
    report.assert_has("device", "note", "not the built-in ones");
    report.assert_has("device", "ok", "ceilings");
}
