//! Families with multi-head latent attention (MLA), some of which select their keys with an indexer.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::dense::without_rope;
use super::moe::{add_experts, sigmoid_experts};
use crate::model::config::reader::Config;
use crate::model::config::rope;
use crate::model::config::spec::{Indexer, LatentAttention, Mixer, ModelSpec, Moe, MoeKind, Selection};

/// A selection is kept for every row of a step, so a damaged config must not make it huge.
const MAX_TOP_K: usize = 1 << 16;

/// Builds a model with dense MLPs. Its ropes are those of the queries and of the keys.
fn latent(config: Config) -> Result<ModelSpec> {
    config.refuse(&["attention_bias"])?;
    let (mut model, heads) = without_rope(config)?;
    let (key_size, rope_size) =
        (config.count("qk_nope_head_dim", None)?, config.count("qk_rope_head_dim", None)?);
    let mut parameters = rope::parameters(config);
    // `qk_rope_head_dim` already says how much of a head is rotated.
    parameters["partial_rotary_factor"] = Value::Null;
    let of_keys = rope::full_rotary(Config(&parameters), rope_size)?;
    model.ropes = vec![of_keys.widened(key_size + rope_size)?, of_keys];
    let attention = LatentAttention {
        heads: heads.query,
        query_rank: config.section("q_lora_rank").map(|_| config.size("q_lora_rank", None)).transpose()?,
        rank: config.count("kv_lora_rank", Some(512))?,
        key_size,
        rope_size,
        value_size: config.count("v_head_dim", None)?,
        scale: (rope::score_factor(Config(&parameters))? / ((key_size + rope_size) as f64).sqrt()) as f32,
        is_interleaved: config.or("rope_interleave", true)?,
        selection: Selection::All,
    };
    model.layers.iter_mut().for_each(|layer| layer.mixer = Mixer::Latent(attention));
    Ok(model)
}

pub fn deepseek_v3(config: Config) -> Result<ModelSpec> {
    let config = config.with_defaults(json!({
        "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "n_group": 8,
        "topk_group": 4, "first_k_dense_replace": 3, "routed_scaling_factor": 2.5, "max_position_embeddings": 4096,
    }));
    let mut model = latent(Config(&config))?;
    add_experts(&mut model, Config(&config), sigmoid_experts(Config(&config))?)?;
    Ok(model)
}

pub fn sarvam_mla(config: Config) -> Result<ModelSpec> {
    deepseek_v3(Config(&config.with_defaults(json!({
        "q_lora_rank": null, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1,
    }))))
}

pub fn glm4_moe_lite(config: Config) -> Result<ModelSpec> {
    deepseek_v3(Config(&config.with_defaults(json!({
        "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256, "n_group": 1, "topk_group": 1,
        "first_k_dense_replace": 1, "routed_scaling_factor": 1.8, "rms_norm_eps": 1e-5, "max_position_embeddings": 202_752,
    }))))
}

pub fn mistral4(config: Config) -> Result<ModelSpec> {
    let config = config.with_defaults(json!({
        "q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "first_k_dense_replace": 0, "max_position_embeddings": 1_048_576,
    }));
    let config = Config(&config);
    let experts = Moe { kind: MoeKind::Softmax, ..sigmoid_experts(config)? };
    ensure!(
        experts.groups.is_none(),
        "choosing among `n_group` groups is not implemented for this architecture"
    );
    let mut model = latent(config)?;
    model.ropes[0].query_scaling = Some(rope::query_scaling(config)?);
    add_experts(&mut model, config, experts)?;
    Ok(model)
}

/// Gives an indexer to the layers that `has_own` picks. The others reuse the selection of the last that has one.
fn add_indexers(model: &mut ModelSpec, config: Config, is_interleaved: bool, has_own: &[bool]) -> Result<()> {
    config.require_value("rope_interleave", true)?;
    config.require_value("indexer_rope_interleave", is_interleaved)?;
    ensure!(config.section("q_lora_rank").is_some(), "`q_lora_rank` is missing, and the indexer needs it");
    ensure!(has_own[0], "the first layer has no indexer of its own, and none before it to share");
    let indexer = Indexer {
        heads: config.count("index_n_heads", None)?,
        size: config.count("index_head_dim", Some(128))?,
        top_k: config.size("index_topk", Some(2048))?,
        is_interleaved,
    };
    ensure!(
        indexer.top_k <= MAX_TOP_K,
        "`index_topk` is {}, and at most {MAX_TOP_K} is implemented",
        indexer.top_k
    );
    model.ropes.push(model.ropes[1].widened(indexer.size)?);
    for (layer, &has_own) in model.layers.iter_mut().zip(has_own) {
        if let Mixer::Latent(attention) = &mut layer.mixer {
            attention.selection =
                if has_own { Selection::Own(indexer) } else { Selection::Earlier { top_k: indexer.top_k } };
        }
    }
    Ok(())
}

pub fn deepseek_v32(config: Config) -> Result<ModelSpec> {
    let config = config
        .with_defaults(json!({"q_lora_rank": 1536, "index_n_heads": 64, "max_position_embeddings": 163_840}));
    let mut model = deepseek_v3(Config(&config))?;
    let has_own = vec![true; model.layers.len()];
    add_indexers(&mut model, Config(&config), false, &has_own)?;
    Ok(model)
}

pub fn glm_moe_dsa(config: Config) -> Result<ModelSpec> {
    let config =
        config.with_defaults(json!({"q_lora_rank": 2048, "index_n_heads": 32, "first_k_dense_replace": 3}));
    let config = Config(&config);
    let mut model = glm4_moe_lite(Config(&config.with_defaults(json!({"routed_scaling_factor": 2.5}))))?;
    let layers = model.layers.len();
    let key = config.first_present(["indexer_types", "index_topk_pattern"]);
    let (period, offset) = (config.or("index_topk_freq", 1)?.max(1), config.or("index_skip_topk_offset", 2)?);
    let has_own = |index: usize, kind: Option<&str>| match kind {
        None => Ok((index + 1).saturating_sub(offset).is_multiple_of(period)),
        Some("full" | "F") => Ok(true),
        Some("shared" | "S") => Ok(false),
        Some(other) => bail!("`{key}` has {other} layers, which are not implemented"),
    };
    let kinds = config.layer_kinds(key)?;
    ensure!(
        kinds.as_ref().is_none_or(|kinds| kinds.len() >= layers),
        "`{key}` has fewer than {layers} entries"
    );
    let has_own = (0..layers).map(|index| has_own(index, kinds.as_ref().map(|kinds| kinds[index].as_str())));
    add_indexers(&mut model, config, true, &has_own.collect::<Result<Vec<_>>>()?)?;
    Ok(model)
}
