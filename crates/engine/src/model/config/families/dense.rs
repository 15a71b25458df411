//! Llama, and the families that differ from it in a few settings.

use anyhow::{Result, ensure};
use ibb_kernels::Heads;
use serde_json::json;

use crate::model::config::names::TensorNames;
use crate::model::config::reader::Config;
use crate::model::config::rope;
use crate::model::config::spec::{
    AttentionStyle, Block, EmbeddingScale, KvSource, Layer, Mixer, Mlp, MlpLayout, ModelSpec, NormKind,
    OutputGate, QkNorm, Rope, SelfAttention,
};

pub const WINDOWED: &str = "sliding_attention";

pub fn mlp(width: usize, module: &'static str) -> Option<Mlp> {
    Some(Mlp { width, layout: MlpLayout::Separate(module), gate: None })
}

/// Builds Llama without rope, from the keys that most families share.
pub fn without_rope(config: Config) -> Result<(ModelSpec, Heads)> {
    config.refuse(&["mlp_bias"])?;
    config.require_value("is_causal", true)?;
    let hidden = config.size("hidden_size", None)?;
    let query = config.count("num_attention_heads", None)?;
    let heads = config.heads(Heads { query, key_value: query, size: hidden / query })?;
    let attention = SelfAttention {
        heads,
        scale: 1.0 / (heads.size as f32).sqrt(),
        window: None,
        rope: None,
        source: KvSource::Projected,
    };
    let layer = Layer {
        mixer: Mixer::Attention(attention),
        mlp: mlp(config.size("intermediate_size", None)?, "mlp"),
        experts: None,
    };
    let has_biases = config.or("attention_bias", false)?;
    let model = ModelSpec {
        vocabulary: config.size("vocab_size", None)?,
        hidden,
        context: config.size("max_position_embeddings", Some(2048))?,
        norm: NormKind::Rms,
        norm_epsilon: config.or("rms_norm_eps", 1e-6)?,
        final_norm: None,
        after_branch_epsilon: None,
        embedding_norm: false,
        block: Block::Sequential,
        activation: config.activation(config.first_present(["hidden_activation", "hidden_act"]))?,
        embedding_scale: EmbeddingScale::Factor(1.0),
        branch_scale: 1.0,
        logit_scale: 1.0,
        logit_cap: None,
        tied_head: config.or("tie_word_embeddings", false)?,
        attention: AttentionStyle {
            qkv_bias: has_biases,
            output_bias: has_biases,
            ..AttentionStyle::default()
        },
        layer_scalars: false,
        per_layer_input: None,
        names: TensorNames::DEFAULT,
        scheme: None,
        quantisation: None,
        caveat: None,
        ropes: Vec::new(),
        layers: vec![layer; config.count("num_hidden_layers", None)?],
    };
    Ok((model, heads))
}

/// Builds Llama with one rope in every layer. The rope covers the whole head unless `may_be_partial`.
pub fn with_rope(config: Config, may_be_partial: bool) -> Result<ModelSpec> {
    let (mut model, heads) = without_rope(config)?;
    let parameters = rope::parameters(config);
    let (rope, order) = match may_be_partial {
        true => rope::partial_rotary(Config(&parameters), heads.size)?,
        false => (rope::full_rotary(Config(&parameters), heads.size)?, None),
    };
    model.ropes = vec![rope];
    model.attention.head_order = order;
    model.caveat = rope::caveat(Config(&parameters))?;
    for attention in model.attentions_mut() {
        attention.rope = Some([0, 0]);
    }
    Ok(model)
}

/// Gives `sliding_window` to the layers of that type, or without `layer_types` to those that `default`
/// picks. Returns whether each layer is of that type.
pub fn set_windows(
    model: &mut ModelSpec,
    config: Config,
    default: impl Fn(usize) -> bool,
) -> Result<Vec<bool>> {
    let window = config.section("sliding_window").map(|_| config.size("sliding_window", None)).transpose()?;
    let windowed =
        config.layers_of(&[WINDOWED], model.layers.len(), |index| window.is_some() && default(index))?;
    ensure!(
        window.is_some() || !windowed.contains(&true),
        "`layer_types` has window layers, but there is no `sliding_window`"
    );
    // A window that no conversation can outgrow is dropped, since it would only cost a pool of its own.
    let window = window.filter(|&window| window < model.context);
    for (attention, &is_windowed) in model.attentions_mut().zip(&windowed) {
        attention.window = window.filter(|_| is_windowed);
    }
    Ok(windowed)
}

pub fn llama(config: Config) -> Result<ModelSpec> {
    config.refuse(&["use_sliding_window", "layer_rope_theta", "attention_sinks"])?;
    // vLLM applies `logit_scale` to these families, and `transformers` does not.
    config.require_value("logit_scale", 1.0)?;
    let model = with_rope(config, false)?;
    config.layers_of(&[], model.layers.len(), |_| false)?;
    Ok(model)
}

pub fn smollm3(config: Config) -> Result<ModelSpec> {
    let defaults = json!({"rope_theta": 2e6, "tie_word_embeddings": true, "max_position_embeddings": 32_768});
    let mut model = llama(Config(&config.with_defaults(defaults)))?;
    // Despite its name, this list has 1 where a layer does use rope.
    let uses_rope: Option<Vec<u8>> = config.per_layer("no_rope_layers", model.layers.len())?;
    let interval = config.size("no_rope_layer_interval", Some(4))?;
    for (index, attention) in model.attentions_mut().enumerate() {
        let has_rope = uses_rope.as_ref().map_or((index + 1) % interval != 0, |list| list[index] != 0);
        attention.rope = attention.rope.filter(|_| has_rope);
    }
    Ok(model)
}

pub fn granite(config: Config) -> Result<ModelSpec> {
    let mut model = llama(config)?;
    model.embedding_scale = EmbeddingScale::Factor(config.or("embedding_multiplier", 1.0)?);
    model.branch_scale = config.or("residual_multiplier", 1.0)?;
    model.logit_scale = 1.0 / config.or::<f32>("logits_scaling", 1.0)?;
    let scale = config.or("attention_multiplier", 1.0)?;
    ensure!(scale > 0.0, "`attention_multiplier` is {scale}");
    for attention in model.attentions_mut() {
        attention.scale = scale;
    }
    Ok(model)
}

pub fn fuse_mlps(model: &mut ModelSpec, width: usize, [gate_up, down]: [&'static str; 2]) {
    let mlp = Mlp { width, layout: MlpLayout::Fused { gate_up, down }, gate: None };
    model.layers.iter_mut().for_each(|layer| layer.mlp = Some(mlp));
}

pub fn mistral(config: Config) -> Result<ModelSpec> {
    let config = config.with_defaults(
        json!({"sliding_window": 4096, "num_key_value_heads": 8, "max_position_embeddings": 131_072}),
    );
    let mut model = with_rope(Config(&config), false)?;
    set_windows(&mut model, Config(&config), |_| true)?;
    Ok(model)
}

pub fn ministral3(config: Config) -> Result<ModelSpec> {
    let config = config.with_defaults(json!({"sliding_window": null, "head_dim": 128, "rms_norm_eps": 1e-5, "max_position_embeddings": 262_144}));
    let mut model = mistral(Config(&config))?;
    let query_scaling = rope::query_scaling(Config(&config))?;
    model.ropes.push(Rope { query_scaling: Some(query_scaling), ..model.ropes[0].clone() });
    for attention in model.attentions_mut() {
        attention.rope = Some([1, 0]);
    }
    Ok(model)
}

pub fn phi3(config: Config) -> Result<ModelSpec> {
    let config = config.with_defaults(json!({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}));
    let (config, parameters) = (Config(&config), rope::parameters(Config(&config)));
    config.refuse(&["attention_bias", "lm_head_bias"])?;
    ensure!(
        parameters["rope_type"] != "yarn" && parameters["type"] != "yarn",
        "this architecture's `yarn` is an older longrope; name it so in the config"
    );
    let mut model = with_rope(config, true)?;
    model.names.fused_qkv = Some("self_attn.qkv_proj");
    fuse_mlps(&mut model, config.size("intermediate_size", None)?, ["mlp.gate_up_proj", "mlp.down_proj"]);
    set_windows(&mut model, config, |_| true)?;
    Ok(model)
}

pub fn cohere2(config: Config) -> Result<ModelSpec> {
    let config = config.with_defaults(
        json!({"sliding_window": 4096, "tie_word_embeddings": true, "max_position_embeddings": 8192}),
    );
    let config = Config(&config);
    config.refuse(&["use_qk_norm"])?;
    let mut model = with_rope(config, false)?;
    model.norm = NormKind::LayerNorm;
    model.block = Block::Parallel;
    model.norm_epsilon = config.or("layer_norm_eps", 1e-5)?;
    model.logit_scale = config.or("logit_scale", 0.0625)?;
    let size = 2 * model.ropes[0].frequencies.len();
    model.attention.head_order = Some(rope::paired_order(size, 0..size, true));
    let period = config.size("sliding_window_pattern", Some(4))?;
    let windowed = set_windows(&mut model, config, |index| (index + 1) % period != 0)?;
    for (attention, is_windowed) in model.attentions_mut().zip(windowed) {
        attention.rope = attention.rope.filter(|_| is_windowed);
    }
    Ok(model)
}

pub fn muse_glimmer(config: Config) -> Result<ModelSpec> {
    let config = config.with_defaults(json!({
        "head_dim": 128, "num_key_value_heads": 2, "rms_norm_eps": 1e-5, "sliding_window": 2048,
        "max_position_embeddings": 131_072,
    }));
    let config = Config(&config);
    let mut model = with_rope(config, false)?;
    (model.block, model.norm, model.final_norm) =
        (Block::Sandwiched, NormKind::RmsPlusOne, Some(NormKind::Rms));
    model.after_branch_epsilon = Some(config.or("post_norm_eps", 1e-8)?);
    model.embedding_norm = true;
    model.logit_scale = config.or("output_multiplier", 0.196_116_14)?;
    model.logit_cap = Some(config.or("final_logit_softcapping", 20.0)?);
    (model.attention.qk_norm, model.attention.gate) = (Some(QkNorm::Weightless), Some(OutputGate::OwnMatrix));
    let layers = model.layers.len();
    let is_local = |index: usize| !(layers - 1 - index).is_multiple_of(4);
    set_windows(&mut model, config, is_local)?;
    let factor: f32 = config.or("qk_scale_factor", 3.87)?;
    ensure!(factor > 0.0, "`qk_scale_factor` is {factor}");
    let theta = Config(&rope::parameters(config)).or("rope_theta", 10_000.0)?;
    let thetas: Option<Vec<f64>> = config.per_layer("layer_rope_theta", layers)?;
    ensure!(
        thetas.iter().flatten().all(|own| [0.0, theta].contains(own)),
        "`layer_rope_theta` has another base than `rope_theta`, which is not implemented"
    );
    for (index, attention) in model.attentions_mut().enumerate() {
        attention.scale *= factor;
        attention.rope =
            attention.rope.filter(|_| thetas.as_ref().map_or(is_local(index), |all| all[index] != 0.0));
    }
    Ok(model)
}
