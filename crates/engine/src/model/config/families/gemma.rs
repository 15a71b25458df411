//! Gemma 3 and Gemma 4.

use anyhow::{Context, Result, bail, ensure};
use ibb_kernels::Heads;
use serde_json::{Value, json};

use super::dense::{WINDOWED, mlp, set_windows, without_rope};
use super::moe::moe;
use crate::model::config::names::TensorNames;
use crate::model::config::reader::Config;
use crate::model::config::rope;
use crate::model::config::spec::{
    Block, EmbeddingScale, KvSource, Layer, Mixer, ModelSpec, MoeKind, NormKind, QkNorm, Rope, SelfAttention,
};

const FULL: &str = "full_attention";

/// Adds Gemma's defaults, since the released configs leave out whatever equals them.
fn with_shared_defaults(config: Config, own: Value) -> Value {
    Config(&config.with_defaults(own)).with_defaults(json!({
        "hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh", "max_position_embeddings": 131_072,
        "tie_word_embeddings": true,
    }))
}

fn shared(config: Config) -> Result<(ModelSpec, Heads)> {
    config.refuse(&["attention_bias", "attn_logit_softcapping"])?;
    let (mut model, heads) = without_rope(config)?;
    model.block = Block::Sandwiched;
    model.embedding_scale = EmbeddingScale::RootOfWidth;
    model.logit_cap = config.optional("final_logit_softcapping")?;
    model.attention.qk_norm = Some(QkNorm::ByHead);
    Ok((model, heads))
}

fn rope_index(ropes: &mut Vec<Rope>, rope: Rope) -> Option<[usize; 2]> {
    let index = ropes.iter().position(|known| *known == rope).unwrap_or_else(|| {
        ropes.push(rope);
        ropes.len() - 1
    });
    Some([index; 2])
}

pub fn gemma3(config: Config) -> Result<ModelSpec> {
    let config = with_shared_defaults(
        config,
        json!({"vocab_size": 262_208, "num_hidden_layers": 26, "sliding_window": 4096}),
    );
    let config = Config(&config);
    config.refuse(&["use_bidirectional_attention"])?;
    let (mut model, heads) = shared(config)?;
    model.norm = NormKind::RmsPlusOne;
    for (kind, theta_key, theta) in [(FULL, "rope_theta", 1e6), (WINDOWED, "rope_local_base_freq", 1e4)] {
        let own = Config(&config.0["rope_parameters"][kind])
            .with_defaults(json!({"rope_theta": config.or(theta_key, theta)?}));
        let older = if kind == FULL { &config.0["rope_scaling"] } else { &Value::Null };
        model.ropes.push(rope::full_rotary(Config(&Config(older).with_defaults(own)), heads.size)?);
    }
    let period =
        config.size(config.first_present(["sliding_window_pattern", "_sliding_window_pattern"]), Some(6))?;
    let scale = 1.0 / (config.size("query_pre_attn_scalar", Some(256))? as f32).sqrt();
    let windowed = set_windows(&mut model, config, |index| (index + 1) % period != 0)?;
    for (attention, is_windowed) in model.attentions_mut().zip(windowed) {
        attention.scale = scale;
        attention.rope = Some([usize::from(is_windowed); 2]);
    }
    Ok(model)
}

pub fn gemma4_unified(config: Config) -> Result<ModelSpec> {
    let mut config =
        config.with_defaults(json!({"max_position_embeddings": 262_144, "sliding_window": 1024}));
    (config["hidden_size_per_layer_input"], config["enable_moe_block"]) = (json!(0), json!(false));
    gemma4(Config(&config))
}

pub fn gemma4(config: Config) -> Result<ModelSpec> {
    let config = with_shared_defaults(config, json!({"vocab_size": 262_144, "num_hidden_layers": 30}));
    let config = Config(&config);
    ensure!(
        config.0["use_bidirectional_attention"] != "all",
        "`use_bidirectional_attention` is all, which is not implemented"
    );
    let (mut model, usual_heads) = shared(config)?;
    model.attention.value_norm = true;
    model.layer_scalars = true;
    model.per_layer_input =
        Some(config.or::<u32>("hidden_size_per_layer_input", 256)? as usize).filter(|&width| width > 0);
    let count = model.layers.len();
    let mut windowed = config.layers_of(&[WINDOWED], count, |index| (index + 1) % 6 != 0)?;
    // `transformers` makes the last layer a full one whatever the config says.
    windowed[count - 1] = false;
    let first_shared = count.saturating_sub(config.or("num_kv_shared_layers", 0)?);
    let width = config.size("intermediate_size", None)?;
    let shared_width = if config.or("use_double_wide_mlp", false)? { 2 * width } else { width };
    model.names = TensorNames { router: "router.proj", experts: "experts", ..model.names };
    let experts = || moe(config, ["num_experts", "top_k_experts", "moe_intermediate_size"], MoeKind::Normed);
    let experts = config.or("enable_moe_block", false)?.then(experts).transpose()?;

    for (index, &is_windowed) in windowed.iter().enumerate() {
        let heads = gemma4_heads(config, usual_heads, index, is_windowed)?;
        let rope = rope_index(&mut model.ropes, gemma4_rope(config, is_windowed, heads.size)?);
        let source = if index >= first_shared {
            let owner = windowed[..first_shared].iter().rposition(|&other| other == is_windowed);
            let owner = owner
                .filter(|&owner| model.layers[owner].attention().is_some_and(|owner| owner.heads == heads));
            KvSource::Layer(
                owner.context("`num_kv_shared_layers` leaves a layer with no cache of its shape to read")?,
            )
        } else if !is_windowed && config.or("attention_k_eq_v", false)? {
            KvSource::KeysAsValues
        } else {
            KvSource::Projected
        };
        let window = is_windowed.then(|| config.size("sliding_window", Some(512))).transpose()?;
        model.layers[index] = Layer {
            mixer: Mixer::Attention(SelfAttention { heads, scale: 1.0, window, rope, source }),
            mlp: mlp(if index >= first_shared { shared_width } else { width }, "mlp"),
            experts,
        };
    }
    Ok(model)
}

fn gemma4_heads(config: Config, mut heads: Heads, index: usize, is_windowed: bool) -> Result<Heads> {
    if let Some(overrides) = config.section("per_layer_config") {
        // The keys are layer numbers, padded with zeros to one length.
        let mut entries = overrides.0.as_object().into_iter().flatten();
        let Some((_, layer)) = entries.find(|(key, _)| key.parse() == Ok(index)) else { return Ok(heads) };
        let mut keys = layer.as_object().into_iter().flat_map(|layer| layer.keys());
        if let Some(key) = keys.find(|key| !matches!(key.as_str(), "head_dim" | "num_key_value_heads")) {
            bail!("`per_layer_config` sets `{key}`, which is not implemented");
        }
        return Config(layer).heads(heads);
    }
    if !is_windowed {
        heads.size = config.count("global_head_dim", Some(512))?;
        if config.or("attention_k_eq_v", false)? {
            heads.key_value = config.count("num_global_key_value_heads", Some(heads.key_value))?;
            ensure!(
                heads.query.is_multiple_of(heads.key_value),
                "`num_global_key_value_heads` does not divide the query heads"
            );
        }
    }
    Ok(heads)
}

fn gemma4_rope(config: Config, is_windowed: bool, head_size: usize) -> Result<Rope> {
    let (kind, theta, default) = match is_windowed {
        true => (WINDOWED, 1e4, json!({})),
        false => (FULL, 1e6, json!({"rope_type": "proportional", "partial_rotary_factor": 0.25})),
    };
    let parameters = match config.section("rope_parameters") {
        Some(by_kind) => {
            by_kind.section(kind).with_context(|| format!("`rope_parameters` lacks `{kind}`"))?
        }
        None => Config(&default),
    };
    rope::full_rotary(Config(&parameters.with_defaults(json!({"rope_theta": theta}))), head_size)
}
