//! Rope frequencies, rounded step by step as `transformers` rounds them: an angle is a position
//! times a frequency, so at long contexts the last bit shows.

use std::f32::consts::TAU;

use anyhow::{Result, bail, ensure};

use super::config::Config;

/// The frequencies of a config in either spelling: `rope_parameters`, or the older `rope_theta`
/// with `rope_scaling`.
pub fn of_model(config: Config, default_theta: f64, head_size: usize) -> Result<Vec<f32>> {
    config.refuse(&["rope_interleaved"])?;
    ensure!(
        config.or("partial_rotary_factor", 1.0)? == 1.0,
        "`partial_rotary_factor` is not implemented for this architecture"
    );
    let parameters = config.section("rope_scaling").or(config.section("rope_parameters"));
    frequencies(
        parameters.unwrap_or(Config(&serde_json::Value::Null)),
        config.or("rope_theta", default_theta)?,
        head_size,
    )
}

pub fn frequencies(parameters: Config, default_theta: f64, head_size: usize) -> Result<Vec<f32>> {
    let theta = parameters.or("rope_theta", default_theta)?;
    let plain = (0..head_size / 2).map(|pair| {
        let exponent = (2 * pair) as f32 / head_size as f32;
        1.0 / libm::pow(theta, f64::from(exponent)) as f32
    });
    let kind = parameters.or("rope_type", parameters.or("type", "default".to_owned())?)?;
    let factor: f32 = parameters.or("factor", 1.0)?;
    let share: f64 = parameters.or("partial_rotary_factor", 1.0)?;
    ensure!(
        share == 1.0 || kind == "proportional",
        "`partial_rotary_factor` is not implemented for {kind} rope"
    );
    Ok(match kind.as_str() {
        "default" => plain.collect(),
        "linear" => plain.map(|frequency| frequency / factor).collect(),
        "proportional" => {
            let turning = (share * head_size as f64 / 2.0) as usize;
            plain
                .enumerate()
                .map(|(pair, frequency)| if pair < turning { frequency / factor } else { 0.0 })
                .collect()
        }
        "llama3" => {
            let original: f32 = parameters.required("original_max_position_embeddings")?;
            let (low, high): (f32, f32) =
                (parameters.required("low_freq_factor")?, parameters.required("high_freq_factor")?);
            let stretch = |frequency: f32| {
                let unchanged = ((original / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - unchanged) * frequency / factor + unchanged * frequency
            };
            plain.map(stretch).collect()
        }
        other => bail!("rope type `{other}` is not implemented"),
    })
}
