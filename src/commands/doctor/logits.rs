//! Our logits, on the devices that a run would use, against candle-transformers'.

use std::ops::Range;

use anyhow::{Result, anyhow};
use ibb_chat::read_tokenizer;
use ibb_engine::devices::Machine;
use ibb_engine::devices::free_memory;
use ibb_engine::model::StoredModel;
use ibb_files::units::size_text;
use ibb_hub::ModelFiles;

use super::candle_model::CandleModel;
use super::recorder::{Forced, Recorder};
use super::{Check, Status};

const TEXT: &str = "The customer asked how much was left in her savings account after the rent had gone out. The assistant \
    looked it up, told her that the balance stood at 48,250 rupees, and asked whether she wanted to see the last five entries.";
const MAX_TOKENS: usize = 48;
const DECODED_TOKENS: usize = 4;
/// The error allowed, in standard deviations of the logits. Rounding to bf16 gives a few hundredths, and a
/// wrong setting gives most of one.
const TOLERANCE: f32 = 0.15;

pub(super) fn check(
    files: &ModelFiles,
    model: &StoredModel,
    machine: &Machine,
    stages: &[Range<usize>],
) -> Result<Check> {
    let (tokenizer, _) = read_tokenizer(files)?;
    let mut tokens =
        tokenizer.encode_fast(TEXT, true).map_err(|error| anyhow!("{error}"))?.get_ids().to_vec();
    tokens.truncate(MAX_TOKENS);
    let prompt = tokens.len().saturating_sub(DECODED_TOKENS).max(1);
    // Our model runs even if there is nothing to compare with, since it refuses logits that are not finite.
    let sequences = [Forced { prompt: tokens[..prompt].to_vec(), reply: tokens[prompt..].to_vec() }];
    let ours = Recorder::load(machine, stages, model, &sequences, MAX_TOKENS)?.logits()?;

    let skipped =
        |cause: String| Ok(Check::new("logits", Status::Skipped, format!("ours are finite, but {cause}")));
    if files.gguf.is_some() || model.narrow_format().is_some() {
        return skipped("candle-transformers is compared only on safetensors of plain floats".to_owned());
    }
    let candle_model = match CandleModel::of(&files.config, tokens.len()) {
        Ok(candle_model) => candle_model,
        Err(cause) => return skipped(cause.to_string()),
    };
    // candle-transformers holds the weights in f32, beside the file that is being read.
    let needed = 3 * model.weight_bytes;
    if needed > free_memory() {
        return skipped(format!("candle-transformers would need {} of the host's memory", size_text(needed)));
    }
    let expected = match candle_model.logits(&files.weights()?, &tokens, prompt) {
        Ok(expected) => expected,
        Err(error) => {
            // The error's later lines are a backtrace.
            let cause = error.to_string().lines().next().unwrap_or_default().to_owned();
            return skipped(format!("candle-transformers cannot load this checkpoint ({cause})"));
        }
    };
    let mut errors: Vec<f32> =
        ours.values().zip(&expected).map(|(ours, expected)| logit_error(ours, expected)).collect();
    errors.sort_by(f32::total_cmp);
    // A rounding can send one token to another expert.
    let has_experts = model.spec.layers.iter().any(|layer| layer.experts.is_some());
    let error = errors[if has_experts { errors.len() / 2 } else { errors.len() - 1 }];
    let detail = format!(
        "on {}, {error:.4} standard deviations from candle-transformers' at {} positions (limit {TOLERANCE})",
        machine.backend_name(),
        errors.len()
    );
    Ok(Check::new("logits", if error < TOLERANCE { Status::Ok } else { Status::Failed }, detail))
}

/// The root-mean-square error over the spread of the expected logits.
pub fn logit_error(actual: &[f32], expected: &[f32]) -> f32 {
    let mean = expected.iter().sum::<f32>() / expected.len() as f32;
    let spread: f32 = expected.iter().map(|logit| (logit - mean).powi(2)).sum();
    (actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / spread).sqrt().abs()
}
