//! What the compiler made of the kernels, for each architecture.

use std::fs;
use std::path::Path;
use std::process::Command;

use regex::Regex;

use crate::common::{Ran, Scratch, in_project};
use crate::stand_in::setting;

const ARCHITECTURES: [&str; 4] = ["sm_80", "sm_90", "sm_100", "sm_120"];
/// A multiprocessor has 65,536 registers, and a block of attention 128 threads.
const THREE_BLOCKS: u32 = 168;

/// Those of the architectures that the toolkit has. Releases before 12.8 lack the last two.
pub fn architectures(toolkit: &Path) -> Vec<&'static str> {
    let listed = Ran::of(Command::new(toolkit.join("bin/nvcc")).arg("--list-gpu-code")).exits(0).stdout;
    let has = |architecture: &&str| listed.split_whitespace().any(|code| code == *architecture);
    let architectures: Vec<_> = ARCHITECTURES.into_iter().filter(has).collect();
    assert!(architectures.starts_with(&ARCHITECTURES[..2]), "{listed}");
    architectures
}

fn dump(toolkit: &Path, image: &Path, architecture: &str, what: &str) -> String {
    let mut command = Command::new(toolkit.join("bin/cuobjdump"));
    command
        .args([what, "--gpu-architecture", architecture])
        .arg(image)
        .env("NVDISASM_PATH", toolkit.join("bin"));
    Ran::from(command.output().unwrap()).exits(0).stdout
}

fn assert_lean(toolkit: &Path, image: &Path) {
    let sources = crate::common::files_under(&in_project("kernels/cuda"));
    let kernels: usize =
        sources.iter().map(|file| fs::read_to_string(file).unwrap().matches("\nKERNEL(").count()).sum();
    let usage = Regex::new(r"Function (\w+):\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)").unwrap();
    for architecture in architectures(toolkit) {
        let report = dump(toolkit, image, architecture, "--dump-resource-usage");
        assert_eq!(usage.find_iter(&report).count(), kernels, "{report}");
        for (_, [name, registers, stack, local]) in usage.captures_iter(&report).map(|found| found.extract())
        {
            println!("{architecture} {name}: {registers} registers");
            // Spills go to the stack. So does the precise sine's reduction of huge angles.
            let allowed_stack = if name == "rope_cos_sin" { 32 } else { 0 };
            assert!(
                stack.parse::<u32>().unwrap() <= allowed_stack && local == "0",
                "{name} spills on {architecture}"
            );
            let is_wide = name.ends_with("_256") || name.ends_with("_512");
            assert!(
                is_wide || registers.parse::<u32>().unwrap() <= THREE_BLOCKS,
                "{name} has {registers} registers"
            );
        }
        for function in dump(toolkit, image, architecture, "--dump-sass").split("Function : ").skip(1) {
            let name = function.lines().next().unwrap();
            for instruction in ["HMMA.16816.F32.BF16", "LDSM", "LDGSTS"] {
                assert_eq!(
                    function.contains(instruction),
                    name.contains("_tensor"),
                    "{instruction} in {name}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs the CUDA toolkit"]
fn the_embedded_kernels_use_tensor_cores_and_do_not_spill() {
    let scratch = Scratch::with_models(&[]);
    fs::write(scratch.path("kernels.fatbin"), ibb_kernels::cuda::IMAGE).unwrap();
    assert_lean(&setting("TOOLKIT"), &scratch.path("kernels.fatbin"));
}

#[test]
#[ignore = "needs the CUDA toolkits"]
fn so_do_those_of_the_other_cuda_release() {
    let (scratch, toolkit) = (Scratch::with_models(&[]), setting("OTHER_TOOLKIT"));
    let mut nvcc = Command::new(toolkit.join("bin/nvcc"));
    nvcc.current_dir(in_project("kernels/cuda")).args([
        "-std=c++17",
        "-O3",
        "--fatbin",
        "--threads=2",
        "-I",
        "ptx",
        "module.cu",
    ]);
    for architecture in architectures(&toolkit) {
        // As in `kernels/build.rs`, the newer ones are assembled from the code for 9.0.
        let source = if architecture == "sm_80" { "compute_80" } else { "compute_90" };
        nvcc.arg(format!("-gencode=arch={source},code={architecture}"));
    }
    Ran::from(nvcc.arg("-o").arg(scratch.path("kernels.fatbin")).output().unwrap()).exits(0);
    assert_lean(&toolkit, &scratch.path("kernels.fatbin"));
}
