//! What `--quantize` does to a model's size and its predictions.

use candle_core::Device;
use ibb_kernels::{Cpu, Portable, SimdLevel};

use super::{logits, tiny, tiny_files};
use crate::model::{self, Cost, Quantisation};

fn cpu() -> Cpu {
    Cpu::new(SimdLevel::from_environment().unwrap(), rayon::current_num_threads()).unwrap()
}

/// The KL divergence in nats, averaged over positions.
fn divergence(expected: &[Vec<f32>], actual: &[Vec<f32>]) -> f64 {
    let log_probabilities = |logits: &Vec<f32>| {
        let total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        logits.iter().map(|&logit| f64::from(logit) - total).collect::<Vec<_>>()
    };
    let of_row = |(p, q)| {
        log_probabilities(p)
            .into_iter()
            .zip(log_probabilities(q))
            .map(|(p, q)| p.exp() * (p - q))
            .sum::<f64>()
    };
    expected.iter().zip(actual).map(of_row).sum::<f64>() / expected.len() as f64
}

#[test]
fn quantised_tiny_models_shrink_and_stay_close() {
    for name in ["phi3", "gpt-oss-mxfp4"] {
        let (bf16, expected) = tiny(name);
        let files = tiny_files(name);
        // Their rows are too short for q4_k, and take q8_0.
        let quantised = model::open(&files, None, Some(Quantisation::Q4K)).unwrap();
        assert!(quantised.weight_bytes < Cost::new(&bf16).unwrap().plain_bytes.0 * 9 / 10);
        let bf16 = logits(Portable::new(Device::Cpu), &bf16, &expected.tokens, 8);
        let found = divergence(&bf16, &logits(cpu(), &quantised, &expected.tokens, 8));
        assert!((1e-6..0.02).contains(&found), "{name} diverges by {found}");
    }
}

#[test]
fn latent_and_mamba_layers_take_narrow_weights() {
    for name in ["kimi", "granite-h", "nemotron-latent"] {
        let quantised = model::open(&tiny_files(name), None, Some(Quantisation::Q8_0)).unwrap();
        assert_eq!(quantised.narrow_format(), Some("q8_0"));
        let (stored, expected) = tiny(name);
        let stored = logits(Portable::new(Device::Cpu), &stored, &expected.tokens, 8);
        let found = divergence(&stored, &logits(cpu(), &quantised, &expected.tokens, 8));
        assert!((1e-7..0.02).contains(&found), "{name} diverges by {found}");
    }
}

#[test]
#[ignore = "downloads a model"]
fn a_quantised_real_model_stays_close() {
    let files = super::downloaded("ibm-granite/granite-4.0-350m");
    let tokenizer = tokenizers::Tokenizer::from_file(files.required("tokenizer.json").unwrap()).unwrap();
    let text = include_str!("../../../../../suites/starter/prompts/base_system_prompt.txt");
    let tokens = tokenizer.encode(text, false).unwrap().get_ids()[..360].to_vec();
    let [bf16, q8, q4] = [None, Some(Quantisation::Q8_0), Some(Quantisation::Q4K)].map(|format| {
        let model = model::open(&files, None, format).unwrap();
        println!("{format:?}: {} MiB", model.weight_bytes >> 20);
        logits(cpu(), &model, &tokens, 200)
    });
    let [q8, q4] = [q8, q4].map(|quantised| divergence(&bf16, &quantised));
    println!("KL divergence: q8_0 {q8:.4}, q4_k {q4:.4}");
    // Plain rounding to four bits, in groups of 32, costs this small model 0.86.
    assert!(0.0 < q8 && q8 < 0.02 && q8 < q4 && q4 < 0.8);
}
