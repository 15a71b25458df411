//! The names that llama.cpp's converter gives the tensors of `transformers`.

/// The modules outside the layers.
const OUTER: [(&str, &str); 7] = [
    ("embed_tokens", "token_embd"),
    ("word_embeddings", "token_embd"),
    ("norm", "output_norm"),
    ("lm_head", "output"),
    ("embed_tokens_per_layer", "per_layer_token_embd"),
    ("per_layer_model_projection", "per_layer_model_proj"),
    ("per_layer_projection_norm", "per_layer_proj_norm"),
];

/// The modules of a layer, whose tensors keep their `.weight` or `.bias`.
const MODULES: [(&str, &str); 41] = [
    ("input_layernorm", "attn_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
    ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
    ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.qkv_proj", "attn_qkv"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("attention.query_key_value", "attn_qkv"),
    ("attention.dense", "attn_output"),
    ("attention.query_layernorm", "attn_q_norm"),
    ("attention.key_layernorm", "attn_k_norm"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.gate_up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("shared_mlp.output_linear", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.router", "ffn_gate_inp"),
    ("router.proj", "ffn_gate_inp"),
    ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
    ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
    ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
    ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("shared_mlp.input_linear", "ffn_gate"),
];

/// The tensors of a layer that are no module's weight or bias.
const TENSORS: [(&str, &str); 10] = [
    ("self_attn.sinks", "attn_sinks.weight"),
    ("layer_scalar", "layer_output_scale.weight"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("mlp.gate.e_score_correction_bias", "exp_probs_b.bias"),
    ("mlp.gate.expert_bias", "exp_probs_b.bias"),
    ("router.scale", "ffn_gate_inp.scale"),
    ("router.per_expert_scale", "ffn_down_exps.scale"),
    ("mlp.experts.gate_up_proj_bias", "ffn_gate_exps.bias"),
    ("mlp.experts.down_proj_bias", "ffn_down_exps.bias"),
];

/// Where a tensor is in the file.
pub struct Place {
    pub layer: Option<usize>,
    /// The name without the layer's prefix.
    pub tensor: String,
    /// The index in a stack of experts.
    pub expert: Option<usize>,
}

fn look_up(table: &[(&str, &'static str)], name: &str) -> Option<&'static str> {
    table.iter().find(|(own, _)| *own == name).map(|&(_, theirs)| theirs)
}

impl Place {
    pub fn of(name: &str) -> Option<Self> {
        let Some((layer, name)) = name.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) else {
            let (module, kind) = name.rsplit_once('.')?;
            return Some(Self {
                layer: None,
                tensor: format!("{}.{kind}", look_up(&OUTER, module)?),
                expert: None,
            });
        };
        let layer = Some(layer.parse().ok()?);
        if let Some(tensor) = look_up(&TENSORS, name) {
            return Some(Self { layer, tensor: tensor.to_owned(), expert: None });
        }
        let (module, kind) = name.rsplit_once('.')?;
        if let Some(expert) = module.trim_start_matches("mlp.").strip_prefix("experts.") {
            let (index, projection) = expert.strip_suffix("_proj")?.split_once('.')?;
            let tensor = format!("ffn_{projection}_exps.{kind}");
            return Some(Self { layer, tensor, expert: Some(index.parse().ok()?) });
        }
        let module = look_up(&MODULES, &module.replace("shared_experts", "shared_expert"))?;
        Some(Self { layer, tensor: format!("{module}.{kind}"), expert: None })
    }

    pub fn module(&self) -> &str {
        self.tensor.split('.').next().unwrap_or_default()
    }

    /// The place of the same tensor of another module.
    pub fn in_module(&self, module: &str) -> Self {
        Self { tensor: self.tensor.replacen(self.module(), module, 1), ..*self }
    }

    pub fn name(&self) -> String {
        self.layer.map_or(self.tensor.clone(), |layer| format!("blk.{layer}.{}", self.tensor))
    }
}
