//! The configs of the check's models: small invented ones, and the shapes of released ones.

use serde_json::{Value, json};

pub fn llama(
    layers: usize,
    hidden: usize,
    mlp: usize,
    [query, key_value, size]: [usize; 3],
    vocabulary: usize,
) -> Value {
    json!({
        "model_type": "llama", "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp,
        "num_attention_heads": query, "num_key_value_heads": key_value, "head_dim": size,
        "vocab_size": vocabulary, "rope_theta": 500_000, "max_position_embeddings": 131_072,
    })
}

/// A config with all that the family can have: windows, two head sizes, shared KV caches, experts and
/// per-layer inputs.
pub fn gemma4(hidden: usize, head_size: usize, window: usize, experts: usize, vocabulary: usize) -> Value {
    json!({
        "model_type": "gemma4_text", "num_hidden_layers": 4, "hidden_size": hidden, "intermediate_size": hidden,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 2, "sliding_window": window, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": head_size, "global_head_dim": 2 * head_size, "attention_k_eq_v": true,
        "num_global_key_value_heads": 1, "hidden_size_per_layer_input": hidden / 4, "enable_moe_block": experts > 0,
        "num_experts": experts, "top_k_experts": experts / 4, "moe_intermediate_size": hidden / 4,
        "vocab_size": vocabulary, "final_logit_softcapping": 30,
    })
}

pub fn qwen3_5(hidden: usize, head_size: usize, vocabulary: usize) -> Value {
    json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 3, "full_attention_interval": 3, "hidden_size": hidden,
        "intermediate_size": hidden, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 2 * head_size,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": head_size,
        "linear_value_head_dim": head_size, "vocab_size": vocabulary,
    })
}

pub fn gpt_oss(hidden: usize, head_size: usize, vocabulary: usize) -> Value {
    json!({
        "model_type": "gpt_oss", "num_hidden_layers": 2, "hidden_size": hidden, "intermediate_size": hidden / 2,
        "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": head_size, "num_local_experts": 8,
        "num_experts_per_tok": 2, "vocab_size": vocabulary,
    })
}

/// A config with latent attention, an indexer that the next layer shares, and routing by groups.
pub fn sparse_latent(
    hidden: usize,
    [heads, rank, rope_size]: [usize; 3],
    top_k: usize,
    vocabulary: usize,
) -> Value {
    json!({
        "model_type": "glm_moe_dsa", "num_hidden_layers": 3, "index_topk_pattern": "FSF", "hidden_size": hidden,
        "intermediate_size": hidden, "num_attention_heads": heads, "q_lora_rank": hidden / 2, "kv_lora_rank": rank,
        "qk_rope_head_dim": rope_size, "qk_nope_head_dim": rope_size, "v_head_dim": rope_size, "index_n_heads": heads,
        "index_head_dim": 2 * rope_size, "index_topk": top_k, "first_k_dense_replace": 2, "n_routed_experts": 8,
        "n_group": 4, "topk_group": 2, "num_experts_per_tok": 2, "moe_intermediate_size": hidden / 4, "vocab_size": vocabulary,
    })
}

pub fn nemotron_h(hidden: usize, head_size: usize, vocabulary: usize) -> Value {
    json!({
        "model_type": "nemotron_h", "hybrid_override_pattern": "M*-ME", "hidden_size": hidden, "intermediate_size": hidden,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": head_size, "mamba_num_heads": 4, "n_groups": 2,
        "mamba_head_dim": head_size, "ssm_state_size": 2 * head_size, "n_routed_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": hidden / 4, "moe_shared_expert_intermediate_size": hidden / 2, "vocab_size": vocabulary,
    })
}

/// The shape of a released model.
#[derive(Clone)]
pub struct Released {
    pub name: &'static str,
    pub config: Value,
    /// The fewest layers among which there is one of each kind, and at least two.
    pub few_layers: usize,
    /// The number format in which its checkpoint is written.
    pub format: &'static str,
}

impl Released {
    fn in_bf16(name: &'static str, few_layers: usize, config: Value) -> Self {
        Self { name, config, few_layers, format: "bf16" }
    }

    /// The config with which random weights are made in the checkpoint's format.
    pub fn stored_config(&self) -> Value {
        let mut config = self.config.clone();
        config["quantization_config"] = match self.format {
            "gptq" => json!({"quant_method": "gptq", "bits": 4, "group_size": 128}),
            "mxfp4" => json!({"quant_method": "mxfp4"}),
            _ => Value::Null,
        };
        config
    }

    pub fn with_few_layers(mut self) -> Self {
        self.config["num_hidden_layers"] = self.few_layers.into();
        self
    }

    /// The same config with tiny values, so that a rehearsal reads the same keys.
    pub fn shrunk(mut self) -> Self {
        let tiny = json!({
            "hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 16, "vocab_size": 320,
            "num_attention_heads": 2, "num_key_value_heads": 1, "num_global_key_value_heads": 1, "head_dim": 32,
            "global_head_dim": 64, "sliding_window": 70, "num_experts": 4, "num_local_experts": 4, "top_k_experts": 2,
            "num_experts_per_tok": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 16,
            "linear_value_head_dim": 16, "q_lora_rank": 16, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16,
            "v_head_dim": 16, "n_routed_experts": 4, "mamba_num_heads": 2, "mamba_head_dim": 16, "n_groups": 1,
            "ssm_state_size": 32, "moe_shared_expert_intermediate_size": 16,
        });
        for (key, value) in self.config.as_object_mut().into_iter().flatten() {
            *value = tiny.get(key).unwrap_or(value).clone();
        }
        // Latent attention has a key for every head.
        if self.config.get("kv_lora_rank").is_some() {
            self.config["num_key_value_heads"] = tiny["num_attention_heads"].clone();
        }
        self.with_few_layers()
    }
}

fn large_gemma4(layers: usize, hidden: usize, mlp: usize, query_heads: usize) -> Value {
    json!({
        "model_type": "gemma4_text", "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": mlp,
        "num_attention_heads": query_heads, "num_key_value_heads": query_heads / 2, "head_dim": 256,
        "num_global_key_value_heads": query_heads / 8, "global_head_dim": 512, "attention_k_eq_v": true,
        "sliding_window": 1024, "hidden_size_per_layer_input": 0, "vocab_size": 262_144, "final_logit_softcapping": 30.0,
    })
}

pub const JUDGE: &str = "Gemma 4 31B";
pub const MIXTURE: &str = "Qwen3 30B-A3B";

/// The models that are timed at full depth.
pub fn timed() -> Vec<Released> {
    let mut gemma_with_experts = large_gemma4(30, 2816, 2112, 16);
    gemma_with_experts["enable_moe_block"] = true.into();
    for (key, value) in [("num_experts", 128), ("top_k_experts", 8), ("moe_intermediate_size", 704)] {
        gemma_with_experts[key] = value.into();
    }
    let qwen = json!({
        "model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 6144,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        "moe_intermediate_size": 768, "norm_topk_prob": true, "vocab_size": 151_936, "rope_theta": 1e6,
    });
    let gpt_oss = json!({
        "model_type": "gpt_oss", "num_hidden_layers": 24, "hidden_size": 2880, "intermediate_size": 2880,
        "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "num_local_experts": 32,
        "num_experts_per_tok": 4, "sliding_window": 128, "vocab_size": 201_088,
    });
    let llama = llama(32, 4096, 14_336, [32, 8, 128], 128_256);
    vec![
        Released::in_bf16("Llama 3.1 8B", 2, llama.clone()),
        Released::in_bf16(JUDGE, 6, large_gemma4(60, 5376, 21_504, 32)),
        Released::in_bf16(MIXTURE, 2, qwen),
        Released::in_bf16("Gemma 4 26B-A4B", 6, gemma_with_experts),
        Released { format: "gptq", ..Released::in_bf16("Llama 3.1 8B, GPTQ", 2, llama) },
        Released { format: "mxfp4", ..Released::in_bf16("gpt-oss 20B, MXFP4", 2, gpt_oss) },
    ]
}

/// The models that are compared with `transformers`, besides the timed ones.
pub fn untimed() -> Vec<Released> {
    let recurrent = json!({
        "model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 17_408,
        "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256, "linear_num_key_heads": 16,
        "linear_num_value_heads": 48, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "vocab_size": 248_320,
    });
    let qwen = json!({
        "model_type": "qwen3", "num_hidden_layers": 36, "hidden_size": 4096, "intermediate_size": 12_288,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936, "rope_theta": 1e6,
    });
    let latent = json!({
        "model_type": "glm4_moe_lite", "num_hidden_layers": 47, "hidden_size": 2048, "intermediate_size": 10_240,
        "num_attention_heads": 20, "num_key_value_heads": 20, "q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 192,
        "qk_rope_head_dim": 64, "v_head_dim": 256, "n_routed_experts": 64, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1536, "vocab_size": 154_880, "rope_theta": 1e6,
    });
    let mamba = json!({
        "model_type": "nemotron_h", "hybrid_override_pattern": "M*E", "hidden_size": 2688, "intermediate_size": 1856,
        "num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "mamba_num_heads": 64, "mamba_head_dim": 64,
        "n_groups": 8, "ssm_state_size": 128, "n_routed_experts": 128, "num_experts_per_tok": 6, "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712, "routed_scaling_factor": 2.5, "vocab_size": 131_072,
    });
    vec![
        Released::in_bf16("GLM-4.7-Flash", 2, latent),
        Released::in_bf16("Nemotron 3 Nano", 3, mamba),
        Released::in_bf16("Qwen3.5 27B", 4, recurrent),
        Released { format: "fp8", ..Released::in_bf16("Qwen3 8B, FP8", 2, qwen) },
    ]
}
