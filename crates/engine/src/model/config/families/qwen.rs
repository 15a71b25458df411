//! Qwen2.5, Qwen3, Qwen3-VL, Qwen3-Next and Qwen3.5.

use anyhow::{Result, ensure};
use ibb_kernels::{RecurrentShape, Rule};
use serde_json::{Value, json};

use super::dense::{mlp, set_windows, with_rope};
use super::moe::moe;
use crate::model::config::reader::Config;
use crate::model::config::spec::{Mixer, Mlp, ModelSpec, MoeKind, NormKind, OutputGate, QkNorm};

/// Builds a model whose sliding window is on only if the config asks for it, and then from layer
/// `first_window` on.
fn windowed(config: Config, first_window: usize) -> Result<ModelSpec> {
    let mut config = config.with_defaults(json!({"sliding_window": 4096, "max_position_embeddings": 32_768}));
    if !Config(&config).or("use_sliding_window", false)? {
        config["sliding_window"] = Value::Null;
    }
    let mut model = with_rope(Config(&config), false)?;
    set_windows(&mut model, Config(&config), |index| index >= first_window)?;
    Ok(model)
}

pub fn qwen2(config: Config) -> Result<ModelSpec> {
    let mut model = windowed(config, config.or("max_window_layers", 28)?)?;
    model.attention.qkv_bias = true;
    model.attention.output_bias = false;
    Ok(model)
}

pub fn qwen3(config: Config) -> Result<ModelSpec> {
    let mut model = windowed(
        Config(&config.with_defaults(json!({"head_dim": 128}))),
        config.or("max_window_layers", 28)?,
    )?;
    model.attention.qk_norm = Some(QkNorm::ByHead);
    Ok(model)
}

/// Gives experts, and the `shared` one, to the layers that are not dense.
fn add_sparse_layers(model: &mut ModelSpec, config: Config, shared: Option<Mlp>) -> Result<()> {
    let count = config.first_present(["num_local_experts", "num_experts"]);
    let experts = moe(config, [count, "num_experts_per_tok", "moe_intermediate_size"], MoeKind::Softmax)?;
    let dense = config.or("mlp_only_layers", Vec::new())?;
    let step = config.size("decoder_sparse_step", Some(1))?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if !dense.contains(&index) && (index + 1) % step == 0 {
            (layer.mlp, layer.experts) = (shared, Some(experts));
        }
    }
    Ok(())
}

pub fn qwen3_moe(config: Config) -> Result<ModelSpec> {
    Config(&config.with_defaults(json!({"norm_topk_prob": false}))).require_value("norm_topk_prob", true)?;
    let mut model = windowed(config, 0)?;
    model.attention.qk_norm = Some(QkNorm::ByHead);
    add_sparse_layers(&mut model, config, None)?;
    Ok(model)
}

/// For text, the three axes of a multimodal rope have one position, so it is an ordinary rope.
fn text_of_vl(config: Config) -> Value {
    config
        .with_defaults(json!({"rope_theta": 5e5, "max_position_embeddings": 128_000, "norm_topk_prob": true}))
}

pub fn qwen3_vl(config: Config) -> Result<ModelSpec> {
    qwen3(Config(&text_of_vl(config)))
}

pub fn qwen3_vl_moe(config: Config) -> Result<ModelSpec> {
    qwen3_moe(Config(&text_of_vl(config)))
}

pub fn qwen3_5(config: Config) -> Result<ModelSpec> {
    let config = config.with_defaults(
        json!({"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32_768}),
    );
    let config = Config(&config);
    config.require_value("linear_conv_kernel_dim", RecurrentShape::CONV_KERNEL)?;
    config.require_value("hidden_act", "silu")?;
    config.require_value("attn_output_gate", true)?;
    if config.0["output_gate_type"] != "swish" {
        config.require_value("output_gate_type", "silu")?;
    }
    let mut model = with_rope(config, true)?;
    model.norm = NormKind::RmsPlusOne;
    model.attention.qk_norm = Some(QkNorm::ByHead);
    model.attention.gate = Some(OutputGate::AfterEachQuery);
    config.refuse(&["attention_bias"])?;
    let shape = RecurrentShape {
        rule: Rule::GatedDelta,
        key_heads: config.count("linear_num_key_heads", Some(16))?,
        key_size: config.count("linear_key_head_dim", Some(128))?,
        value_heads: config.count("linear_num_value_heads", Some(32))?,
        value_size: config.count("linear_value_head_dim", Some(128))?,
    };
    ensure!(
        shape.value_heads.is_multiple_of(shape.key_heads),
        "`linear_num_key_heads` does not divide `linear_num_value_heads`"
    );
    let period = config.size("full_attention_interval", Some(4))?;
    let recurrent =
        config.layers_of(&["linear_attention"], model.layers.len(), |index| (index + 1) % period != 0)?;
    for (layer, _) in model.layers.iter_mut().zip(recurrent).filter(|(_, is_recurrent)| *is_recurrent) {
        layer.mixer = Mixer::Recurrent(shape);
    }
    Ok(model)
}

pub fn qwen3_5_moe(config: Config) -> Result<ModelSpec> {
    let width = config.size("shared_expert_intermediate_size", Some(512))?;
    let mut model = qwen3_5(Config(&config.with_defaults(json!({"intermediate_size": width}))))?;
    let shared =
        mlp(width, "mlp.shared_expert").map(|mlp| Mlp { gate: Some("mlp.shared_expert_gate"), ..mlp });
    add_sparse_layers(&mut model, config, shared)?;
    Ok(model)
}

pub fn qwen3_next(config: Config) -> Result<ModelSpec> {
    config.require_value("norm_topk_prob", true)?;
    let mut model = qwen3_5_moe(config)?;
    model.names.is_delta_by_key_head = true;
    Ok(model)
}
