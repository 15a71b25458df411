//! Splitting a model into stages changes no bit of its logits.

use std::sync::Arc;

use candle_core::Device;
use ibb_kernels::{Backend, Cpu, Portable, SimdLevel};

use super::{logits, pipeline_logits, tiny};
use crate::model::Pipeline;

/// Between them, the models hand over per-layer inputs, and use each handoff twice in a step.
fn assert_splits_change_nothing<B: Backend>(backend: impl Fn() -> B) {
    for (name, stages) in [
        ("gemma4-shared", &[0..1, 1..2, 2..6][..]),
        ("qwen3-moe", &[0..1, 1..2, 2..3, 3..4]),
        ("glm5", &[0..1, 1..3]),
    ] {
        let (model, expected) = tiny(name);
        assert!(stages[1..].iter().all(|stage| model.spec.cuts().contains(&stage.start)));
        let backends: Vec<_> = stages.iter().map(|_| Arc::new(backend())).collect();
        let pipeline = Pipeline::load(&backends, stages, &model).unwrap();
        let split = pipeline_logits(&pipeline, &model, &expected.tokens, 4);
        assert!(split == logits(backend(), &model, &expected.tokens, 4), "{name} differs");
    }
}

#[test]
fn a_selection_stays_on_one_stage_with_the_layers_that_share_it() {
    assert_eq!(tiny("glm5").0.spec.cuts(), [1]);
}

#[test]
fn a_split_changes_no_logit_on_the_host() {
    assert_splits_change_nothing(|| Cpu::new(SimdLevel::from_environment().unwrap(), 1).unwrap());
    assert_splits_change_nothing(|| Portable::new(Device::Cpu));
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU, or the stand-in of scripts/cuda-test.sh"]
fn a_split_changes_no_logit_on_cuda() {
    use ibb_kernels::cuda::{Cuda, Routes};

    assert_splits_change_nothing(|| Cuda::new(0, Routes::fastest(), true).unwrap());
}
