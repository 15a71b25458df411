//! Mixture-of-experts (MoE) families: Mixtral, those with a sigmoid router, and gpt-oss.

use anyhow::{Result, bail, ensure};
use ibb_kernels::{Activation, ExpertGroups};
use serde_json::json;

use super::dense::{mistral, mlp, set_windows, with_rope};
use crate::model::config::names::TensorNames;
use crate::model::config::reader::Config;
use crate::model::config::spec::{ModelSpec, Moe, MoeKind, QkNorm};

/// `keys` name the settings for the number of experts, the number that a token is routed to, and their
/// width.
pub fn moe(config: Config, keys: [&str; 3], kind: MoeKind) -> Result<Moe> {
    let count = config.count(keys[0], None)?;
    let top_k = config.count(keys[1], None)?;
    ensure!(top_k <= count, "`{}` exceeds `{}`", keys[1], keys[0]);
    Ok(Moe {
        count,
        top_k,
        width: config.size(keys[2], None)?,
        kind,
        factor: 1.0,
        groups: None,
        latent: None,
    })
}

/// Reads the experts and the router of DeepSeek-V3, which many families share.
pub fn sigmoid_experts(config: Config) -> Result<Moe> {
    config.require_value("norm_topk_prob", true)?;
    config.require_value("scoring_func", "sigmoid")?;
    config.require_value("topk_method", "noaux_tc")?;
    let count = config.first_present(["num_experts", "num_local_experts", "n_routed_experts"]);
    let experts = moe(config, [count, "num_experts_per_tok", "moe_intermediate_size"], MoeKind::Sigmoid)?;
    let groups =
        ExpertGroups { count: config.count("n_group", Some(1))?, kept: config.count("topk_group", Some(1))? };
    let size = experts.count / groups.count;
    ensure!(
        groups.kept == groups.count
            || groups.kept < groups.count
                && size >= 2
                && size * groups.count == experts.count
                && size * groups.kept >= experts.top_k,
        "`topk_group` of `n_group` groups do not fit `{count}` and `num_experts_per_tok`"
    );
    let groups = (groups.kept < groups.count).then_some(groups);
    Ok(Moe { factor: config.or("routed_scaling_factor", 1.0)?, groups, ..experts })
}

/// Gives the experts, and a shared one, to the layers that are not dense.
pub fn add_experts(model: &mut ModelSpec, config: Config, experts: Moe) -> Result<()> {
    config.require_value("moe_layer_freq", 1)?;
    let shared = config.count(config.first_present(["num_shared_experts", "n_shared_experts"]), Some(1))?;
    let kinds: Option<Vec<String>> = config.per_layer("mlp_layer_types", model.layers.len())?;
    let dense = config.or("first_k_dense_replace", 1)?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        match kinds.as_ref().map_or(if index < dense { "dense" } else { "sparse" }, |kinds| &kinds[index]) {
            "dense" => {}
            "sparse" => {
                (layer.mlp, layer.experts) =
                    (mlp(shared * experts.width, "mlp.shared_experts"), Some(experts))
            }
            other => bail!("`mlp_layer_types` has {other} layers, which are not implemented"),
        }
    }
    Ok(())
}

/// Replaces every MLP with experts of its width.
fn only_experts(model: &mut ModelSpec, config: Config, kind: MoeKind) -> Result<()> {
    let count = config.first_present(["num_experts", "num_local_experts"]);
    let experts = moe(config, [count, "num_experts_per_tok", "intermediate_size"], kind)?;
    model.layers.iter_mut().for_each(|layer| (layer.mlp, layer.experts) = (None, Some(experts)));
    Ok(())
}

pub fn mixtral(config: Config) -> Result<ModelSpec> {
    let config =
        config.with_defaults(json!({"sliding_window": null, "rope_theta": 1e6, "rms_norm_eps": 1e-5}));
    let mut model = ModelSpec { names: TensorNames::MIXTRAL, ..mistral(Config(&config))? };
    only_experts(&mut model, Config(&config), MoeKind::Softmax)?;
    Ok(model)
}

pub fn minimax_m2(config: Config) -> Result<ModelSpec> {
    config.refuse(&["attention_bias", "shared_intermediate_size", "sliding_window"])?;
    config.require_value("use_qk_norm", true)?;
    config.require_value("qk_norm_type", "per_layer")?;
    config.require_value("use_routing_bias", true)?;
    config.require_value("scoring_func", "sigmoid")?;
    let size = config.count("head_dim", Some(128))?;
    let config = config.with_defaults(json!({
        "head_dim": size, "partial_rotary_factor": config.size("rotary_dim", Some(size))? as f64 / size as f64,
        "num_key_value_heads": 8, "rope_theta": 5e6, "max_position_embeddings": 196_608,
    }));
    let mut model = ModelSpec { names: TensorNames::MIXTRAL, ..with_rope(Config(&config), true)? };
    model.attention.qk_norm = Some(QkNorm::Whole);
    only_experts(&mut model, Config(&config), MoeKind::Sigmoid)?;
    Ok(model)
}

pub fn glm4_moe(config: Config) -> Result<ModelSpec> {
    let config = config.with_defaults(
        json!({"partial_rotary_factor": 0.5, "rms_norm_eps": 1e-5, "max_position_embeddings": 131_072}),
    );
    let config = Config(&config);
    let mut model = with_rope(config, true)?;
    model.attention.qk_norm = config.or("use_qk_norm", false)?.then_some(QkNorm::ByHead);
    model.attention.qkv_bias = config.or(config.first_present(["use_qkv_bias", "attention_bias"]), false)?;
    model.attention.output_bias = false;
    add_experts(&mut model, config, sigmoid_experts(config)?)?;
    Ok(model)
}

pub fn sarvam_moe(config: Config) -> Result<ModelSpec> {
    config.require_value("score_function", "sigmoid")?;
    config.refuse(&["use_bias"])?;
    let mut model = glm4_moe(Config(&config.with_defaults(json!({
        "partial_rotary_factor": 1.0, "rms_norm_eps": 1e-6, "rope_theta": 8e6, "head_dim": 64, "use_qk_norm": true,
        "routed_scaling_factor": 2.5,
    }))))?;
    model.names = TensorNames::SARVAM;
    Ok(model)
}

pub fn param2(config: Config) -> Result<ModelSpec> {
    sarvam_moe(Config(&config.with_defaults(json!({
        "rope_theta": 5e5, "tie_word_embeddings": true, "n_shared_experts": 2, "max_position_embeddings": 32_768,
    }))))
}

pub fn gpt_oss(config: Config) -> Result<ModelSpec> {
    config.require_value("swiglu_limit", 7.0)?;
    config.require_value("swiglu_alpha", 1.702)?;
    let config = config.with_defaults(json!({
        "rope_theta": 150_000, "head_dim": 64, "sliding_window": 128, "rms_norm_eps": 1e-5, "attention_bias": true,
        "max_position_embeddings": 131_072,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096},
    }));
    let config = Config(&config);
    let mut model = with_rope(config, false)?;
    model.activation = Activation::SwiGluOai;
    model.attention.sinks = true;
    model.names.router = "mlp.router";
    only_experts(&mut model, config, MoeKind::Biased)?;
    set_windows(&mut model, config, |index| index % 2 == 0)?;
    Ok(model)
}
