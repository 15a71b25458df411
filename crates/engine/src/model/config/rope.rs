//! Rope frequencies, rounded step by step as `transformers` rounds them: an angle is a position
//! times a frequency, so at long contexts the last bit shows.

use std::f32::consts::TAU;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use ibb_kernels::QueryScaling;
use serde_json::{Value, json};

use super::reader::Config;
use super::spec::Rope;

/// Collects a config's rope parameters from `rope_parameters` or the older `rope_scaling`, with the
/// top-level keys that may stand beside either.
pub fn parameters(config: Config) -> Value {
    let mut beside = json!({});
    for key in
        ["rope_theta", "partial_rotary_factor", "max_position_embeddings", "original_max_position_embeddings"]
    {
        beside[key] = config.0[key].clone();
    }
    let own = config.section("rope_scaling").or(config.section("rope_parameters"));
    own.unwrap_or(Config(&Value::Null)).with_defaults(beside)
}

/// Builds the rope of a family that rotates the whole head.
pub fn full_rotary(parameters: Config, head_size: usize) -> Result<Rope> {
    let (rope, order) = partial_rotary(parameters, head_size)?;
    ensure!(order.is_none(), "`partial_rotary_factor` is not implemented for this architecture");
    Ok(rope)
}

/// Builds a rope over the first columns of a head. If those are not all, it also returns the column order
/// that puts each pair where the backends expect it. The other columns follow each half, and have a
/// frequency of zero.
pub fn partial_rotary(parameters: Config, head_size: usize) -> Result<(Rope, Option<Vec<u32>>)> {
    ensure!(head_size.is_multiple_of(2), "a head of {head_size} columns cannot turn in pairs");
    let kind = kind(parameters)?;
    let share: f64 = parameters.or("partial_rotary_factor", 1.0)?;
    let (pairs, all_pairs) = ((share * head_size as f64 / 2.0) as usize, head_size / 2);
    ensure!((1..=all_pairs).contains(&pairs), "`partial_rotary_factor` is {share}");
    // Proportional rope pairs its columns across the whole head, and counts its frequencies by it.
    let span = if kind == "proportional" { all_pairs } else { pairs };
    let (mut frequencies, amplitude) =
        frequencies(parameters, &kind, parameters.or("rope_theta", 10_000.0)?, span)?;
    frequencies.truncate(pairs);
    let rope = Rope { frequencies, amplitudes: vec![amplitude; pairs], query_scaling: None };
    Ok((rope.widened(head_size)?, (span < all_pairs).then(|| paired_order(head_size, 0..2 * span, false))))
}

impl Rope {
    /// The same rope for a head of `size` columns in their [`paired_order`], which leaves the others as they are.
    pub fn widened(&self, size: usize) -> Result<Self> {
        ensure!(
            size.is_multiple_of(2) && size / 2 >= self.frequencies.len(),
            "a head of {size} columns cannot hold the {} pairs that turn",
            self.frequencies.len()
        );
        let mut rope = self.clone();
        rope.frequencies.resize(size / 2, 0.0);
        rope.amplitudes.resize(size / 2, 1.0);
        Ok(rope)
    }
}

/// The order of a head's columns that puts the `rotated` ones where backends pair them: the first of each pair at
/// the start of the head, and the second at the start of its second half. As stored, a pair is two neighbours if
/// `is_interleaved`, and otherwise half of `rotated` apart.
pub fn paired_order(size: usize, rotated: Range<usize>, is_interleaved: bool) -> Vec<u32> {
    let pairs = rotated.len() / 2;
    let others = Vec::from_iter((0..size).filter(|column| !rotated.contains(column)));
    let (step, distance) = if is_interleaved { (2, 1) } else { (1, pairs) };
    let half = |side: usize| {
        let first = rotated.start + side * distance;
        let others = others[side * others.len() / 2..(side + 1) * others.len() / 2].iter().copied();
        (0..pairs).map(move |pair| first + pair * step).chain(others)
    };
    half(0).chain(half(1)).map(|column| column as u32).collect()
}

/// Reads the scaling of queries by their position.
pub fn query_scaling(config: Config) -> Result<QueryScaling> {
    let parameters = parameters(config);
    Ok(QueryScaling {
        rate: Config(&parameters).required("llama_4_scaling_beta")?,
        period: Config(&parameters).size("original_max_position_embeddings", None)? as u32,
    })
}

fn kind(parameters: Config) -> Result<String> {
    parameters.or("rope_type", parameters.or("type", "default".to_owned())?)
}

/// YaRN's factor on a rope that is stretched by `factor`.
fn magnitude(factor: f64, scale: f64) -> f64 {
    if factor <= 1.0 { 1.0 } else { 0.1 * scale * libm::log(factor) + 1.0 }
}

/// The factor that latent attention puts on its scores, since YaRN's own would reach only the rotated columns.
pub fn score_factor(parameters: Config) -> Result<f64> {
    if kind(parameters)? == "default" {
        return Ok(1.0);
    }
    Ok(magnitude(stretch(parameters)?.1, parameters.or("mscale_all_dim", 0.0)?).powi(2))
}

/// Returns the inverse frequencies, and the factor on their cosines and sines.
fn frequencies(parameters: Config, kind: &str, theta: f64, pairs: usize) -> Result<(Vec<f32>, f32)> {
    let periods = (0..pairs).map(|pair| libm::pow(theta, f64::from(pair as f32 / pairs as f32)) as f32);
    let plain = periods.clone().map(f32::recip);
    let factor: f32 = parameters.or("factor", 1.0)?;
    Ok(match kind {
        "default" => (plain.collect(), 1.0),
        "linear" | "proportional" => (plain.map(|frequency| frequency / factor).collect(), 1.0),
        "llama3" => {
            let original: f32 = parameters.required("original_max_position_embeddings")?;
            let (low, high): (f32, f32) =
                (parameters.required("low_freq_factor")?, parameters.required("high_freq_factor")?);
            let stretch = |frequency: f32| {
                let unchanged = ((original / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                (1.0 - unchanged) * frequency / factor + unchanged * frequency
            };
            (plain.map(stretch).collect(), 1.0)
        }
        "yarn" | "deepseek_yarn" => yarn(parameters, theta, &periods.collect::<Vec<_>>())?,
        "longrope" | "su" => longrope(parameters, &periods.collect::<Vec<_>>())?,
        other => bail!("rope type `{other}` is not implemented"),
    })
}

/// The context that the model was first trained on, and the factor by which rope stretches it.
fn stretch(parameters: Config) -> Result<(f64, f64)> {
    let longest = parameters.size("max_position_embeddings", Some(1))?;
    let original = parameters.size("original_max_position_embeddings", Some(longest))? as f64;
    Ok((original, parameters.or("factor", longest as f64 / original)?))
}

fn yarn(parameters: Config, theta: f64, periods: &[f32]) -> Result<(Vec<f32>, f32)> {
    let (original, factor) = stretch(parameters)?;
    let pairs = periods.len() as f64;
    let nonzero = |key: &str| anyhow::Ok(parameters.optional::<f64>(key)?.filter(|&value| value != 0.0));
    // This is the index of the pair that rotates so many times over the original context.
    let pair_at =
        |turns: f64| pairs * libm::log(original / (turns * std::f64::consts::TAU)) / libm::log(theta);
    let (low, high) =
        (pair_at(nonzero("beta_fast")?.unwrap_or(32.0)), pair_at(nonzero("beta_slow")?.unwrap_or(1.0)));
    let (low, high) = if parameters.or("truncate", true)? { (low.floor(), high.ceil()) } else { (low, high) };
    let (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
    let ramp_length = if low == high { 0.001 } else { (high - low) as f32 };
    let blend = |(pair, period): (usize, &f32)| {
        let kept = 1.0 - ((pair as f32 - low as f32) / ramp_length).clamp(0.0, 1.0);
        (factor as f32 * period).recip() * (1.0 - kept) + period.recip() * kept
    };
    let amplitude = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
        (Some(scale), Some(of_all)) => magnitude(factor, scale) / magnitude(factor, of_all),
        _ => magnitude(factor, 1.0),
    };
    Ok((
        periods.iter().enumerate().map(blend).collect(),
        parameters.or("attention_factor", amplitude as f32)?,
    ))
}

/// `transformers` changes from the short factors to the long ones when a sequence passes the original
/// context, and discards its cache. A shared cache needs one set, so a model with an extended context
/// always uses the long factors, as in vLLM.
fn longrope(parameters: Config, periods: &[f32]) -> Result<(Vec<f32>, f32)> {
    let (original, factor) = stretch(parameters)?;
    parameters.refuse(&["short_mscale", "long_mscale"])?;
    let key = if factor > 1.0 { "long_factor" } else { "short_factor" };
    let factors: Vec<f32> = parameters.required(key)?;
    ensure!(factors.len() == periods.len(), "`{key}` has not {} entries", periods.len());
    let amplitude = if factor > 1.0 { (1.0 + libm::log(factor) / libm::log(original)).sqrt() } else { 1.0 };
    let frequencies = factors.iter().zip(periods).map(|(factor, period)| (factor * period).recip());
    Ok((frequencies.collect(), parameters.or("attention_factor", amplitude as f32)?))
}

pub fn caveat(parameters: Config) -> Result<Option<String>> {
    if parameters.section("long_factor").is_none() {
        return Ok(None);
    }
    let (original, factor) = stretch(parameters)?;
    Ok((factor > 1.0).then(|| format!("has its long rope factors at every length, as in vLLM with a context of more than {original} tokens; `transformers` has the short ones up to that length.")))
}
