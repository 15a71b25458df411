//! Turns a GGUF file's keys into the `config.json` that they were converted from. Where the converter leaves
//! a setting out, it is what llama.cpp assumes for that architecture.

use anyhow::{Context, Result, bail, ensure};
use ibb_files::gguf::Gguf;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::reader::Config;

/// Keys that change the arithmetic, in ways that none of our families has.
const REFUSED: [&str; 9] = [
    "attn_logit_softcapping",
    "router_logit_softcapping",
    "attention.max_alibi_bias",
    "attention.clamp_kqv",
    "rope.scaling.alpha",
    "rope.scaling.yarn_ext_factor",
    "swiglu_clamp_exp",
    "num_loops",
    "pooling_type",
];
/// The keys that have one meaning in every architecture, and their names in `config.json`.
const RENAMED: [(&str, &str); 24] = [
    ("embedding_length", "hidden_size"),
    ("context_length", "max_position_embeddings"),
    ("attention.causal", "is_causal"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_eps"),
    ("attention.shared_kv_layers", "num_kv_shared_layers"),
    ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("expert_shared_count", "n_shared_experts"),
    ("expert_group_count", "n_group"),
    ("expert_group_used_count", "topk_group"),
    ("expert_weights_scale", "routed_scaling_factor"),
    ("expert_weights_norm", "norm_topk_prob"),
    ("leading_dense_block_count", "first_k_dense_replace"),
    ("full_attention_interval", "full_attention_interval"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];
const ROPE_RENAMED: [(&str, &str); 7] = [
    ("rope.freq_base", "rope_theta"),
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_truncate", "truncate"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
];

pub fn architecture(model: &Gguf) -> &str {
    model.metadata["general.architecture"].as_str().unwrap_or_default()
}

/// The keys of the file's architecture, without that prefix.
struct Keys<'a> {
    model: &'a Gguf,
    own: Value,
    layers: usize,
}

fn extend(config: &mut Value, more: Value) {
    *config = Config(&more).with_defaults(config.take());
}

impl Keys<'_> {
    fn read(&self) -> Config<'_> {
        Config(&self.own)
    }

    fn renamed(&self, names: &[(&str, &str)]) -> Value {
        let present = names.iter().filter_map(|(own, name)| Some((*name, self.own.get(own)?.clone())));
        Value::from_iter(present)
    }

    fn has(&self, tensor: &str) -> bool {
        self.model.tensors.contains_key(tensor)
    }

    /// A setting that is given once, or for each layer.
    fn by_layer<T: DeserializeOwned + Clone>(&self, key: &str) -> Result<Option<Vec<T>>> {
        if self.own[key].is_array() {
            return self.read().per_layer(key, self.layers);
        }
        Ok(self.read().optional(key)?.map(|one| vec![one; self.layers]))
    }

    /// The first layer's value. The shapes of the tensors show if another's differs.
    fn first(&self, key: &str) -> Result<Option<u32>> {
        Ok(self.by_layer(key)?.map(|all| all[0]))
    }

    fn layer_types(&self, key: &str, special: &str) -> Result<Value> {
        let flags: Option<Vec<bool>> = if self.own[key].is_array() { self.by_layer(key)? } else { None };
        let name = |is_special: bool| if is_special { special } else { "full_attention" };
        Ok(flags.map_or(Value::Null, |flags| flags.into_iter().map(name).collect()))
    }

    fn rope(&self, head_size: usize) -> Result<Value> {
        let mut rope = self.renamed(&ROPE_RENAMED);
        let kind = self.read().or("rope.scaling.type", "none".to_owned())?;
        // The factors of `longrope` are tensors.
        rope["rope_type"] =
            if matches!(kind.as_str(), "none" | "longrope") { "default" } else { &kind }.into();
        // The half keeps the product from being rounded down.
        let rotated = self.read().size("rope.dimension_count", Some(head_size))?;
        let share = if rotated < head_size { (rotated as f64 + 0.5) / head_size as f64 } else { 1.0 };
        rope["partial_rotary_factor"] = share.into();
        Ok(rope)
    }

    fn common(&self) -> Result<Value> {
        let keys = self.read();
        let embedding = self.model.tensors.get("token_embd.weight").context("it has no token_embd.weight")?;
        let hidden = keys.size("embedding_length", None)?;
        let heads = self.first("attention.head_count")?.filter(|&heads| heads > 0);
        let heads = heads.context("`attention.head_count` is missing")?;
        let head_size = keys.count("attention.key_length", Some(hidden / heads as usize))?;
        let window = keys.optional::<u32>("attention.sliding_window")?.filter(|&window| window > 0);
        let mut config = self.renamed(&RENAMED);
        extend(
            &mut config,
            json!({
                "num_hidden_layers": self.layers,
                "vocab_size": embedding.1.shape.first(),
                "intermediate_size": self.first("feed_forward_length")?.or(self.first("expert_feed_forward_length")?),
                "num_attention_heads": heads,
                "num_key_value_heads": self.first("attention.head_count_kv")?.unwrap_or(heads),
                "head_dim": head_size,
                "num_local_experts": keys.or("expert_count", 0)?,
                "tie_word_embeddings": !self.has("output.weight"),
                "attention_bias": self.has("blk.0.attn_q.bias") || self.has("blk.0.attn_qkv.bias"),
                "sliding_window": window,
                "layer_types": self.layer_types("attention.sliding_window_pattern", "sliding_attention")?,
                "rope_parameters": self.rope(head_size)?,
            }),
        );
        if let Some(period) = self.own["attention.sliding_window_pattern"].as_u64() {
            config["sliding_window_pattern"] = period.into();
        }
        Ok(config)
    }

    fn granite(&self, config: &Value) -> Result<Value> {
        let keys = self.read();
        let head_size = Config(config).size("head_dim", None)?;
        // Granite 4 fuses its gate and up projections, which an adapter's names follow.
        let is_fourth = keys.section("ssm.conv_kernel").is_some();
        let has_rope = keys.or("rope.scaling.finetuned", true)?;
        ensure!(is_fourth || has_rope, "`rope.scaling.finetuned` is false, which is not implemented");
        Ok(json!({
            "model_type": if is_fourth { "granitemoehybrid" } else { "granite" },
            "attention_multiplier": keys.or("attention.scale", (head_size as f64).sqrt().recip())?,
            "logits_scaling": self.own["logit_scale"],
            "layer_types": vec!["attention"; self.layers],
            "position_embedding_type": if has_rope { "rope" } else { "nope" },
            "shared_intermediate_size": keys.section("expert_shared_feed_forward_length")
                .map_or(&config["intermediate_size"], |width| width.0),
        }))
    }

    fn mistral3(&self, config: &Value) -> Value {
        let Some(rate) = self.own.get("attention.temperature_scale") else {
            return json!({"model_type": "mistral"});
        };
        let own = json!({
            "llama_4_scaling_beta": rate,
            "mscale": 1.0,
            "mscale_all_dim": self.own["rope.scaling.yarn_log_multiplier"],
        });
        let rope = Config(&own).with_defaults(config["rope_parameters"].clone());
        json!({"model_type": "ministral3", "rope_parameters": rope})
    }

    fn phi3(&self, config: &Value) -> Result<Value> {
        let mut rope = config["rope_parameters"].clone();
        if let Some((_, factors)) = self.model.tensors.get("rope_factors_long.weight") {
            let ones = vec![1.0; factors.shape.iter().product::<usize>().min(1024)];
            let amplitude = self.read().or("rope.scaling.attn_factor", 1.0)?;
            let own = json!({"rope_type": "longrope", "long_factor": ones, "short_factor": ones, "attention_factor": amplitude});
            extend(&mut rope, own);
        }
        Ok(json!({"model_type": "phi3", "rope_parameters": rope}))
    }

    fn gemma3(&self, config: &Value) -> Result<Value> {
        const LAYERS_OF_27B: usize = 62;
        let size = |key: &str| Config(config).size(key, None);
        let scalar = match self.layers {
            LAYERS_OF_27B => size("hidden_size")? / size("num_attention_heads")?,
            _ => size("head_dim")?,
        };
        let windowed = json!({"rope_theta": self.read().or("rope.freq_base_swa", 1e4)?});
        Ok(json!({
            "model_type": "gemma3_text",
            "query_pre_attn_scalar": scalar,
            "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": windowed},
        }))
    }

    fn gemma4(&self, config: &Value) -> Result<Value> {
        let keys = self.read();
        let windowed: Vec<bool> = self
            .by_layer("attention.sliding_window_pattern")?
            .context("it does not say which layers have a window")?;
        let key_heads: Vec<u32> = self.by_layer("attention.head_count_kv")?.context("it has no KV heads")?;
        let widths: Vec<u32> = self.by_layer("feed_forward_length")?.context("it has no MLP width")?;
        let sizes = [keys.size("attention.key_length", None)?, keys.size("attention.key_length_swa", None)?];
        let of_layer = |layer: usize| {
            let heads = json!({"head_dim": sizes[usize::from(windowed[layer])], "num_key_value_heads": key_heads[layer]});
            (layer.to_string(), heads)
        };
        let first_full = windowed.iter().position(|is_windowed| !is_windowed).unwrap_or(0);
        let has = |module: &str| self.has(&format!("blk.{first_full}.{module}.weight"));
        // The columns that do not turn are given by the tensor `rope_freqs`.
        let rope = |key: &str, default: f64| anyhow::Ok(json!({"rope_theta": keys.or(key, default)?}));
        Ok(json!({
            "model_type": "gemma4_text",
            "per_layer_config": Value::from_iter((0..self.layers).map(of_layer)),
            "hidden_size_per_layer_input": keys.or("embedding_length_per_layer_input", 0)?,
            "attention_k_eq_v": has("attn_k") && !has("attn_v"),
            "use_double_wide_mlp": widths[self.layers - 1] != widths[0],
            "enable_moe_block": config["num_local_experts"] != 0,
            "num_experts": config["num_local_experts"],
            "top_k_experts": config["num_experts_per_tok"],
            "rope_parameters": {
                "full_attention": rope("rope.freq_base", 1e6)?,
                "sliding_attention": rope("rope.freq_base_swa", 1e4)?,
            },
        }))
    }

    fn qwen3_5(&self, model_type: &str) -> Result<Value> {
        let size = |key: &str| self.read().size(key, None);
        Ok(json!({
            "model_type": model_type,
            "linear_value_head_dim": size("ssm.inner_size")? / size("ssm.time_step_rank")?,
            "layer_types": self.layer_types("attention.recurrent_layers", "linear_attention")?,
        }))
    }

    fn sigmoid_moe(&self, model_type: &str) -> Result<Value> {
        const SIGMOID: u32 = 2;
        self.read().require_value("expert_gating_func", SIGMOID)?;
        Ok(json!({"model_type": model_type, "use_qk_norm": self.has("blk.0.attn_q_norm.weight")}))
    }

    /// The settings that differ by architecture.
    fn particular(&self, architecture: &str, config: &Value) -> Result<Value> {
        let is_dense = config["num_local_experts"] == 0;
        Ok(match architecture {
            "llama" if is_dense => json!({"model_type": "llama"}),
            "smollm3" => {
                let turns: Option<Vec<bool>> = self.by_layer("attention.rope_pattern")?;
                let turns = turns.map(|turns| Vec::from_iter(turns.into_iter().map(u8::from)));
                json!({"model_type": "smollm3", "no_rope_layers": turns})
            }
            "granite" if is_dense => self.granite(config)?,
            "mistral3" if is_dense => self.mistral3(config),
            "phi3" => self.phi3(config)?,
            "cohere2" => json!({"model_type": "cohere2", "logit_scale": self.own["logit_scale"]}),
            "qwen2" | "qwen3" => json!({"model_type": architecture}),
            "qwen3moe" => json!({"model_type": "qwen3_moe", "norm_topk_prob": true}),
            "qwen35" => self.qwen3_5("qwen3_5_text")?,
            "qwen35moe" => self.qwen3_5("qwen3_5_moe_text")?,
            "gemma3" => self.gemma3(config)?,
            "gemma4" => self.gemma4(config)?,
            "glm4moe" => self.sigmoid_moe("glm4_moe")?,
            "bailingmoe2" => self.sigmoid_moe("sarvam_moe")?,
            "gpt-oss" => {
                let rope = Config(&config["rope_parameters"]).with_defaults(json!({"truncate": false}));
                json!({"model_type": "gpt_oss", "rope_parameters": rope})
            }
            _ => bail!(
                "the architecture `{architecture}`{} is not supported (`ibb-local models` lists those that are)",
                if is_dense { "" } else { " with experts" }
            ),
        })
    }
}

pub fn config(model: &Gguf) -> Result<Value> {
    let architecture = architecture(model);
    let kind = model.metadata["general.type"].as_str().unwrap_or("model");
    ensure!(kind == "model", "`general.type` is {kind}, and only a whole model can be run");
    Config(&model.metadata).refuse(&["prism.hadamard.version"])?;
    let own =
        model.metadata.as_object().into_iter().flatten().filter_map(|(key, value)| {
            Some((key.strip_prefix(architecture)?.strip_prefix('.')?, value.clone()))
        });
    let own = Value::from_iter(own);
    Config(&own).refuse(&REFUSED)?;
    let drafting_layers: usize = Config(&own).or("nextn_predict_layers", 0)?;
    let layers = Config(&own).count("block_count", None)?.saturating_sub(drafting_layers);
    ensure!(layers > 0, "it has only layers that draft tokens");
    let keys = Keys { model, own, layers };
    let mut config = keys.common()?;
    let particular = keys.particular(architecture, &config)?;
    extend(&mut config, particular);
    if let Some(name) = keys.own.get("hidden_activation") {
        config["hidden_activation"] = if name == "gelu" { "gelu_pytorch_tanh".into() } else { name.clone() };
    }
    Ok(config)
}
