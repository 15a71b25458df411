//! Starts the binary on one of the stand-in's two builds.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use ibb_kernels::cuda::{Operation, Route, Routes, Shapes};
use serde_json::json;

use crate::common::Ran;

#[derive(Clone, Copy, PartialEq)]
pub enum Build {
    Fast,
    Sanitised,
}

impl Build {
    pub fn name(self) -> &'static str {
        if self == Self::Fast { "fast" } else { "sanitised" }
    }

    pub fn serve(self, command: &mut Command) -> &mut Command {
        if self == Self::Sanitised {
            let runtime = Command::new("g++").arg("-print-file-name=libasan.so").output().unwrap();
            command.env("LD_PRELOAD", Ran::from(runtime).stdout.trim()).env("ASAN_OPTIONS", "detect_leaks=0");
        }
        command.env("LD_LIBRARY_PATH", setting("OUT").join(self.name()))
    }
}

/// One of the variables of the stand-in's Makefile.
pub fn setting(name: &str) -> PathBuf {
    env::var_os(format!("CUDA_TEST_{name}")).expect("run these tests with scripts/cuda-test.sh").into()
}

pub fn self_test((operation, route): (Operation, Route), exact: bool, shapes: &Shapes) -> Command {
    let routes = Routes::fastest().with(operation, route);
    let order =
        json!({"ordinal": 0, "routes": routes, "exact": exact, "operations": [operation], "shapes": shapes});
    let mut command = Command::new(env!("CARGO_BIN_EXE_ibb-local"));
    command.arg("self-test").arg(order.to_string());
    command
}

/// All that a self-test printed, unless it opened the device and passed.
pub fn failure(self_test: &mut Command) -> Option<String> {
    let Ran { code, stdout, stderr } = self_test.output().unwrap().into();
    assert!(stdout.starts_with("answer null\n"), "the device did not open: {stdout}{stderr}");
    (code != Some(0) || stdout != "answer null\nanswer null\n" || !stderr.is_empty())
        .then(|| stdout + &stderr)
}
