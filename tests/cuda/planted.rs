//! The checks can fail: each fault planted in a copy of the kernels is caught.

use std::process::Command;

use ibb_kernels::cuda::{Operation, Shapes};

use crate::common::{Ran, Scratch, copy_folder, in_project};
use crate::ragged::{attention, shapes};
use crate::stand_in::{Build, failure, self_test, setting};

const WRONG_VALUE: &str = " and not ";

/// A copy of the kernels with one edit, compiled for the shim.
pub struct Planted(Scratch, Build);

impl Planted {
    pub fn new(build: Build, file: &str, right: &str, wrong: &str) -> Self {
        let scratch = Scratch::with_models(&[]);
        copy_folder(&in_project("kernels/cuda"), &scratch.path("cuda"));
        scratch.edit(&format!("cuda/{file}"), right, wrong);
        let mut make = Command::new("make");
        make.arg("-C").arg(in_project("kernels/stand-in")).arg(build.name());
        let folders = [("KERNELS", scratch.path("cuda")), ("MODULE_OUT", scratch.path("out"))];
        for (name, path) in
            ["OUT", "TOOLKIT", "CANDLE_KERNELS"].map(|name| (name, setting(name))).into_iter().chain(folders)
        {
            make.arg(format!("{name}={}", path.display()));
        }
        Ran::from(make.output().unwrap()).exits(0);
        Self(scratch, build)
    }

    pub fn serve<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        self.1
            .serve(command)
            .env("STAND_IN_KERNELS", self.0.path("out").join(self.1.name()).join("kernels.so"))
    }

    pub fn failure(&self, operation: Operation, large_offsets: bool) -> Option<String> {
        let shapes = Shapes {
            attentions: vec![attention(4, 1, 64, Some(100))],
            norms: vec![(1104, 1104)],
            large_offsets,
            ..shapes()
        };
        // This is the first route that uses a kernel of ours, and not cuBLAS.
        let route = operation.routes()[usize::from(operation == Operation::Matmul)];
        failure(self.serve(&mut self_test((operation, route), false, &shapes)))
    }
}

#[track_caller]
fn assert_caught(operation: Operation, file: &str, right: &str, wrong: &str) {
    let failure = Planted::new(Build::Fast, file, right, wrong).failure(operation, false);
    assert!(
        failure.as_ref().is_some_and(|text| text.contains(WRONG_VALUE)),
        "{right} as {wrong} gave {failure:?}"
    );
}

#[test]
#[ignore = "needs the stand-in"]
fn a_wrong_index_is_caught_in_each_operation() {
    assert_caught(Operation::Attention, "fragments.cuh", "depth + lane / 8 % 2 * 8", "depth + lane / 16 * 8");
    assert_caught(
        Operation::Attention,
        "attention.cuh",
        "position - first < length",
        "position - first <= length",
    );
    assert_caught(Operation::Matmul, "matmul_tensor.cuh", "part % 2 * 2 + i", "i * 2 + part % 2");
    assert_caught(Operation::Moe, "moe.cuh", "args.scales[own]", "args.scales[lane]");
    assert_caught(Operation::Rope, "rope.cuh", "slot < copy.end_slot", "slot <= copy.end_slot");
    assert_caught(Operation::Gating, "rowwise.cuh", "args.up_start + column", "column");
    assert_caught(
        Operation::Recurrence,
        "recurrence.cuh",
        "head / (args.value_heads / args.key_heads)",
        "head % args.key_heads",
    );
    assert_caught(
        Operation::Dequantize,
        "narrow.cuh",
        "__uint_as_float(units[1])",
        "__uint_as_float(units[0])",
    );
    assert_caught(Operation::LatentAttention, "latent.cuh", "unsigned(selected[index])", "index");
    assert_caught(Operation::Indexer, "indexer.cuh", "tied++ < ties", "++tied < ties");
    assert_caught(Operation::Sampling, "sampling.cuh", "request.top_k - 1", "request.top_k");
}

#[test]
#[ignore = "needs the stand-in"]
fn a_missing_barrier_or_wait_is_caught() {
    for comment in ["  // The keys are here", "  // The values are here"] {
        assert_caught(
            Operation::Attention,
            "attention_tensor.cuh",
            &format!("__syncthreads();{comment}"),
            comment,
        );
    }
    assert_caught(
        Operation::Matmul,
        "matmul_tensor.cuh",
        "wait_copies<STAGES - 2>",
        "wait_copies<STAGES - 1>",
    );
    assert_caught(Operation::Norms, "common.cuh", "= value;\n    __syncthreads();", "= value;");
}

#[test]
#[ignore = "needs the stand-in"]
fn the_sanitiser_catches_a_read_past_the_end() {
    let guard = "if (column >= args.width) return;\n    const float value";
    let planted = Planted::new(Build::Sanitised, "rowwise.cuh", guard, &guard.replace(">=", ">"));
    let failure = planted.failure(Operation::Elementwise, false);
    assert!(failure.as_ref().is_some_and(|text| text.contains("AddressSanitizer")), "{failure:?}");
}

#[test]
#[ignore = "needs the stand-in"]
fn an_offset_in_32_bits_is_caught_only_far_into_the_cache() {
    let planted = Planted::new(Build::Fast, "attention.cuh", "u64(page) * PAGE_TOKENS", "page * PAGE_TOKENS");
    assert_eq!(planted.failure(Operation::Attention, false), None);
    assert!(planted.failure(Operation::Attention, true).is_some_and(|text| text.contains(WRONG_VALUE)));
}
