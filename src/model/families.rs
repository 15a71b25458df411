//! A family is a function from `config.json` to a description.

use anyhow::{Context, Result, bail, ensure};
use ibb_kernels::Heads;
use serde_json::{Value, json};

use super::config::Config;
use super::description::{
    Description, EmbeddingScale, KeySource, Layer, Mixture, Mlp, MlpLayout, SelfAttention,
};
use super::rope;

type Family = fn(Config) -> Result<Description>;

/// By `model_type`.
const FAMILIES: [(&str, Family); 5] = [
    ("gemma4", |config| gemma4(config.section("text_config").context("`text_config` is missing")?)),
    ("gemma4_text", gemma4),
    ("granitemoehybrid", granite4),
    ("llama", |config| llama(config, 10_000.0)),
    ("smollm3", smollm3),
];
/// More than any released model has; a damaged config must not exhaust memory.
const MAX_LAYERS: usize = 1024;

pub fn describe(config: &Value) -> Result<Description> {
    let config = Config(config);
    let model_type: String = config.required("model_type")?;
    let Some((_, family)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        bail!(
            "the architecture `{model_type}` is not supported (supported: {})",
            FAMILIES.map(|(name, _)| name).join(", ")
        );
    };
    if let Some(quantization) = config.section("quantization_config") {
        let method = quantization.or("quant_method", "an unnamed method".to_owned())?;
        bail!("the weights are quantised with {method}, and only bf16, f16 and f32 are read");
    }
    family(config)
}

fn layer_count(config: Config, default: Option<usize>) -> Result<usize> {
    let layers = config.size("num_hidden_layers", default)?;
    ensure!(layers <= MAX_LAYERS, "`num_hidden_layers` is {layers}");
    Ok(layers)
}

fn llama(config: Config, default_theta: f64) -> Result<Description> {
    config.refuse(&["attention_bias", "mlp_bias", "use_sliding_window"])?;
    let layers = layer_count(config, None)?;
    let layer_types: Vec<String> = config.per_layer("layer_types", layers)?.unwrap_or_default();
    if let Some(other) =
        layer_types.iter().find(|kind| !matches!(kind.as_str(), "attention" | "full_attention"))
    {
        bail!("`layer_types` has {other} layers, which are not implemented for this architecture");
    }
    let hidden = config.size("hidden_size", None)?;
    let query = config.size("num_attention_heads", None)?;
    let heads = config.heads(Heads { query, key_value: query, size: hidden / query })?;
    let layer = Layer {
        attention: SelfAttention {
            heads,
            scale: 1.0 / (heads.size as f32).sqrt(),
            window: None,
            rope: Some(0),
            source: KeySource::Projected,
        },
        mlp: Mlp { width: config.size("intermediate_size", None)?, layout: MlpLayout::Separate },
        experts: None,
    };
    Ok(Description {
        vocabulary: config.size("vocab_size", None)?,
        hidden,
        context: config.size("max_position_embeddings", Some(2048))?,
        norm_epsilon: config.or("rms_norm_eps", 1e-6)?,
        activation: config.activation("hidden_act", "silu")?,
        embedding_scale: EmbeddingScale::Factor(1.0),
        branch_scale: 1.0,
        logit_scale: 1.0,
        logit_cap: None,
        tied_head: config.or("tie_word_embeddings", false)?,
        norms_after_branches: false,
        head_norms: false,
        layer_scalars: false,
        per_layer_input: None,
        ropes: vec![rope::of_model(config, default_theta, heads.size)?],
        layers: vec![layer; layers],
    })
}

fn smollm3(config: Config) -> Result<Description> {
    let mut model = llama(config, 2_000_000.0)?;
    model.tied_head = config.or("tie_word_embeddings", true)?;
    model.context = config.size("max_position_embeddings", Some(32_768))?;
    // Despite its name, this list has 1 where a layer does use rope.
    let uses_rope: Option<Vec<u8>> = config.per_layer("no_rope_layers", model.layers.len())?;
    let interval = config.size("no_rope_layer_interval", Some(4))?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        let turns = uses_rope.as_ref().map_or((index + 1) % interval != 0, |list| list[index] != 0);
        layer.attention.rope = turns.then_some(0);
    }
    Ok(model)
}

/// The dense, attention-only models of Granite 4.
fn granite4(config: Config) -> Result<Description> {
    let mut model = llama(config, 10_000.0)?;
    ensure!(
        config.section("layer_types").is_some(),
        "without `layer_types` every layer is Mamba, which is not implemented"
    );
    let experts = config.or("num_local_experts", 8)?;
    ensure!(
        experts == 0,
        "`num_local_experts` is {experts}, and experts are not implemented for this architecture"
    );
    model.embedding_scale = EmbeddingScale::Factor(config.or("embedding_multiplier", 1.0)?);
    model.branch_scale = config.or("residual_multiplier", 1.0)?;
    model.logit_scale = 1.0 / config.or::<f32>("logits_scaling", 1.0)?;
    let scale = config.or("attention_multiplier", 1.0)?;
    ensure!(scale > 0.0, "`attention_multiplier` is {scale}");
    let turns = config.optional::<String>("position_embedding_type")?.is_some_and(|kind| kind == "rope");
    let layout = MlpLayout::Fused { gate_up: "shared_mlp.input_linear", down: "shared_mlp.output_linear" };
    let mlp = Mlp { width: config.size("shared_intermediate_size", Some(1024))?, layout };
    for layer in &mut model.layers {
        layer.attention.scale = scale;
        layer.attention.rope = turns.then_some(0);
        layer.mlp = mlp;
    }
    Ok(model)
}

fn gemma4(config: Config) -> Result<Description> {
    config.refuse(&["attention_bias"])?;
    let bidirectional: Option<String> = config.optional("use_bidirectional_attention")?;
    ensure!(
        bidirectional.as_deref() != Some("all"),
        "`use_bidirectional_attention` is all, which is not implemented"
    );
    let windowed = gemma4_windowed_layers(config)?;
    let first_shared = windowed.len().saturating_sub(config.or("num_kv_shared_layers", 0)?);
    let width = config.size("intermediate_size", Some(9216))?;
    let shared_width = if config.or("use_double_wide_mlp", false)? { 2 * width } else { width };
    let experts = config.or("enable_moe_block", false)?.then(|| gemma4_mixture(config)).transpose()?;

    let mut ropes = Vec::new();
    let mut layers: Vec<Layer> = Vec::new();
    for (index, &is_windowed) in windowed.iter().enumerate() {
        let heads = gemma4_heads(config, index, is_windowed)?;
        let frequencies = gemma4_rope(config, is_windowed, heads.size)?;
        let rope = ropes.iter().position(|known| *known == frequencies).unwrap_or_else(|| {
            ropes.push(frequencies);
            ropes.len() - 1
        });
        let source = if index >= first_shared {
            let owner = windowed[..first_shared].iter().rposition(|&other| other == is_windowed);
            let owner = owner.filter(|&owner| layers[owner].attention.heads == heads);
            KeySource::Layer(
                owner.context("`num_kv_shared_layers` leaves a layer with no cache of its shape to read")?,
            )
        } else if !is_windowed && config.or("attention_k_eq_v", false)? {
            KeySource::KeysAsValues
        } else {
            KeySource::Projected
        };
        let window = is_windowed.then(|| config.size("sliding_window", Some(512))).transpose()?;
        layers.push(Layer {
            attention: SelfAttention { heads, scale: 1.0, window, rope: Some(rope), source },
            mlp: Mlp {
                width: if index >= first_shared { shared_width } else { width },
                layout: MlpLayout::Separate,
            },
            experts,
        });
    }
    Ok(Description {
        vocabulary: config.size("vocab_size", Some(262_144))?,
        hidden: config.size("hidden_size", Some(2304))?,
        context: config.size("max_position_embeddings", Some(131_072))?,
        norm_epsilon: config.or("rms_norm_eps", 1e-6)?,
        activation: config.activation("hidden_activation", "gelu_pytorch_tanh")?,
        embedding_scale: EmbeddingScale::RootOfWidth,
        branch_scale: 1.0,
        logit_scale: 1.0,
        logit_cap: config.optional("final_logit_softcapping")?,
        tied_head: config.or("tie_word_embeddings", true)?,
        norms_after_branches: true,
        head_norms: true,
        layer_scalars: true,
        per_layer_input: Some(config.or("hidden_size_per_layer_input", 256)?).filter(|&width| width > 0),
        ropes,
        layers,
    })
}

fn gemma4_windowed_layers(config: Config) -> Result<Vec<bool>> {
    let count = layer_count(config, Some(30))?;
    let kinds: Option<Vec<String>> = config.per_layer("layer_types", count)?;
    let is_windowed = |index: usize| match kinds.as_ref().map(|kinds| kinds[index].as_str()) {
        // `transformers` makes the last layer a full one whatever the config says.
        _ if index + 1 == count => Ok(false),
        None => Ok(!(index + 1).is_multiple_of(6)),
        Some("sliding_attention") => Ok(true),
        Some("full_attention") => Ok(false),
        Some(other) => bail!("`layer_types` has {other} layers, which are not implemented"),
    };
    (0..count).map(is_windowed).collect()
}

fn gemma4_heads(config: Config, index: usize, is_windowed: bool) -> Result<Heads> {
    let mut heads = config.heads(Heads { query: 8, key_value: 4, size: 256 })?;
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
        heads.size = config.size("global_head_dim", Some(512))?;
        if config.or("attention_k_eq_v", false)? {
            heads.key_value = config.size("num_global_key_value_heads", Some(heads.key_value))?;
            ensure!(
                heads.query.is_multiple_of(heads.key_value),
                "`num_global_key_value_heads` does not divide the query heads"
            );
        }
    }
    Ok(heads)
}

fn gemma4_rope(config: Config, is_windowed: bool, head_size: usize) -> Result<Vec<f32>> {
    let (kind, theta, default) = match is_windowed {
        true => ("sliding_attention", 1e4, json!({})),
        false => ("full_attention", 1e6, json!({"rope_type": "proportional", "partial_rotary_factor": 0.25})),
    };
    let parameters = match config.section("rope_parameters") {
        Some(by_kind) => {
            by_kind.section(kind).with_context(|| format!("`rope_parameters` lacks `{kind}`"))?
        }
        None => Config(&default),
    };
    rope::frequencies(parameters, theta, head_size)
}

fn gemma4_mixture(config: Config) -> Result<Mixture> {
    let (count, chosen) = (config.size("num_experts", None)?, config.size("top_k_experts", None)?);
    ensure!(chosen <= count, "`top_k_experts` exceeds `num_experts`");
    Ok(Mixture { count, chosen, width: config.size("moe_intermediate_size", None)? })
}
