//! The tensor names in which the families' checkpoints differ.

#[derive(Clone, Copy, Debug)]
pub struct TensorNames {
    pub embedding: &'static str,
    pub final_norm: &'static str,
    /// The module that holds `q_proj`, `k_proj` and `v_proj`.
    pub attention: &'static str,
    /// The module that holds queries, keys and values in one matrix, if they are fused.
    pub fused_qkv: Option<&'static str>,
    pub attention_out: &'static str,
    pub head_norms: [&'static str; 2],
    pub recurrent: &'static str,
    /// Whether a Gated DeltaNet's projections are fused, with their rows sorted by key head (Qwen3-Next).
    pub is_delta_by_key_head: bool,
    pub router: &'static str,
    pub correction_bias: &'static str,
    pub experts: &'static str,
    /// An expert's gate, up and down projections, where each expert has its own module.
    pub expert_projections: [&'static str; 3],
    /// The stacks of all experts' up projections, with any gates, and of their down projections.
    pub expert_stacks: [&'static str; 2],
}

impl TensorNames {
    pub const DEFAULT: Self = Self {
        embedding: "embed_tokens.weight",
        final_norm: "norm",
        attention: "self_attn",
        fused_qkv: None,
        attention_out: "self_attn.o_proj",
        head_norms: ["self_attn.q_norm", "self_attn.k_norm"],
        recurrent: "linear_attn",
        is_delta_by_key_head: false,
        router: "mlp.gate",
        correction_bias: "mlp.gate.e_score_correction_bias",
        experts: "mlp.experts",
        expert_projections: ["gate_proj", "up_proj", "down_proj"],
        expert_stacks: ["gate_up_proj", "down_proj"],
    };

    pub const SARVAM: Self = Self {
        embedding: "word_embeddings.weight",
        fused_qkv: Some("attention.query_key_value"),
        attention_out: "attention.dense",
        head_norms: ["attention.query_layernorm", "attention.key_layernorm"],
        correction_bias: "mlp.gate.expert_bias",
        ..Self::DEFAULT
    };

    pub const MIXTRAL: Self = Self {
        router: "block_sparse_moe.gate",
        correction_bias: "block_sparse_moe.e_score_correction_bias",
        experts: "block_sparse_moe.experts",
        expert_projections: ["w1", "w3", "w2"],
        ..Self::DEFAULT
    };

    pub const GRANITE: Self = Self {
        recurrent: "mamba",
        router: "block_sparse_moe.router.layer",
        experts: "block_sparse_moe",
        expert_stacks: ["input_linear.weight", "output_linear.weight"],
        ..Self::DEFAULT
    };

    pub const NEMOTRON: Self = Self {
        embedding: "embeddings.weight",
        final_norm: "norm_f",
        attention: "mixer",
        attention_out: "mixer.o_proj",
        recurrent: "mixer",
        router: "mixer.gate",
        correction_bias: "mixer.gate.e_score_correction_bias",
        experts: "mixer.experts",
        expert_stacks: ["up_proj", "down_proj"],
        ..Self::DEFAULT
    };
}
