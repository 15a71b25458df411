//! Every family, on every backend.

use candle_core::Device;
use ibb_kernels::{Portable, SimdLevel};

use super::{Expected, fixture, tiny, tiny_files, tiny_models};
use crate::model::{self, Adapter, FAMILIES};

#[test]
fn every_family_has_a_tiny_model() {
    let configs: Vec<_> = tiny_models().iter().map(|name| tiny_files(name).config).collect();
    for family in FAMILIES {
        let model_type = family.model_types[0];
        assert!(
            configs
                .iter()
                .any(|config| config.get("text_config").unwrap_or(config)["model_type"] == model_type),
            "{model_type}"
        );
    }
}

#[test]
fn adapters_agree_with_peft() {
    for name in ["qwen2", "phi3"] {
        let folder = fixture("adapters").join(name);
        let expected = Expected::load(&format!("adapters/{name}"));
        let adapted = model::open(&tiny_files(name), Some(Adapter::open(&folder).unwrap()), None).unwrap();
        let [adapted_error, base_error] = [&adapted, &tiny(name).0]
            .map(|model| expected.errors(Portable::new(Device::Cpu), model).pop().unwrap());
        assert!(
            adapted_error < 1e-4 && base_error > 0.5,
            "{name} is off by {adapted_error}, and by {base_error} without its adapter"
        );
        assert!(expected.cpu_error(SimdLevel::from_environment().unwrap(), &adapted) < 0.12);
    }
}

#[test]
fn tiny_models_agree_on_every_backend() {
    for name in &tiny_models() {
        let (model, expected) = tiny(name);
        let error = expected.errors(Portable::new(Device::Cpu), &model).pop().unwrap();
        println!("{name} portable: {error}, transformers in bf16: {:?}", expected.bf16_error);
        assert!(error < 1e-4, "{name} is off by {error} in f32");
        for level in SimdLevel::available() {
            let error = expected.cpu_error(level, &model);
            println!("{name} {}: {error}", level.name());
            // What is left comes from rounding the cache, and perhaps activations, to bf16.
            let tolerance = expected.tolerance(level.rounds_activations(), &model);
            assert!(error < tolerance, "{name} is off by {error} on {}", level.name());
        }
    }
}

#[test]
fn the_indexer_drops_tokens_that_would_change_the_logits() {
    for name in ["deepseek32", "glm5"] {
        let (mut files, (sparse, expected)) = (tiny_files(name), tiny(name));
        assert!(2 * files.config["index_topk"].as_u64().unwrap() < expected.tokens.len() as u64);
        files.config["index_topk"] = expected.tokens.len().into();
        let errors = expected.errors(Portable::new(Device::Cpu), &model::open(&files, None, None).unwrap());
        assert!(
            errors[0] > expected.tolerance(true, &sparse),
            "{name} is within {errors:?} with dense attention"
        );
    }
}

#[test]
#[cfg(feature = "cuda")]
#[ignore = "needs a GPU, or the stand-in of scripts/cuda-test.sh"]
fn tiny_models_agree_on_every_cuda_route() {
    use ibb_kernels::cuda::{Cuda, Operation, Routes};

    for name in &tiny_models() {
        let (model, expected) = tiny(name);
        // These models use every operation between them.
        let takes_all =
            ["gemma4-shared", "gemma4-experts", "gpt-oss", "qwen35-moe", "cohere2", "ministral3", "glm4-moe"]
                .iter()
                .chain(&["deepseek32", "nemotron-latent"])
                .any(|listed| listed == name);
        for (rank, exact) in [(0, false), (0, true), (1, false), (2, false), (3, false)]
            .into_iter()
            .take(if takes_all { 5 } else { 1 })
        {
            let routes = Operation::ALL.into_iter().fold(Routes::PORTABLE, |routes, operation| {
                // The last but one is the plain route, for every operation.
                let all = operation.routes();
                routes.with(operation, all[(rank + all.len()).saturating_sub(4)])
            });
            let error = expected.rounded_error(Cuda::new(0, routes, exact).unwrap(), &model);
            println!("{name} {routes:?}: {error}");
            assert!(error < expected.tolerance(true, &model), "{name} is off by {error} on {routes:?}");
        }
    }
}

fn assert_real_model_agrees(id: &str) {
    assert!(FAMILIES.iter().any(|family| family.checked_on == Some(id)));
    let model = model::open(&super::downloaded(id), None, None).unwrap();
    let expected = Expected::load(&format!("real/{}", id.split_once('/').unwrap().1));
    let level = SimdLevel::from_environment().unwrap();
    let error = expected.cpu_error(level, &model);
    println!("{id} {}: {error}", level.name());
    assert!(error < if level.rounds_activations() { 0.1 } else { 0.03 }, "{id} is off by {error}");
}

#[test]
#[ignore = "downloads a model"]
fn granite_agrees_at_3000_tokens() {
    assert_real_model_agrees("ibm-granite/granite-4.0-350m");
}

#[test]
#[ignore = "downloads a model"]
fn smollm2_agrees_at_3000_tokens() {
    assert_real_model_agrees("HuggingFaceTB/SmolLM2-135M-Instruct");
}

#[test]
#[ignore = "downloads a model"]
fn smollm3_agrees_at_3000_tokens() {
    assert_real_model_agrees("HuggingFaceTB/SmolLM3-3B");
}
