//! Families that mix Mamba-2 layers with attention: Granite 4 and Nemotron-H.

use anyhow::{Context, Result, bail, ensure};
use ibb_kernels::{Activation, RecurrentShape, Rule};
use serde_json::{Value, json};

use super::dense::{fuse_mlps, granite, mlp, without_rope};
use super::moe::{moe, sigmoid_experts};
use crate::model::config::names::TensorNames;
use crate::model::config::reader::Config;
use crate::model::config::spec::{Block, Layer, Mixer, ModelSpec, Moe, MoeKind};

/// `keys` name the settings for the heads, their size, the groups and the size of the state.
fn mamba2(config: Config, keys: [&str; 4]) -> Result<Mixer> {
    config.refuse(&["mamba_proj_bias", "use_bias"])?;
    config.require_value(config.first_present(["mamba_conv_bias", "use_conv_bias"]), true)?;
    config
        .require_value(config.first_present(["mamba_d_conv", "conv_kernel"]), RecurrentShape::CONV_KERNEL)?;
    config.require_value("mamba_hidden_act", "silu")?;
    let key = config.first_present(["mamba_dt_limit", "time_step_limit"]);
    if let Some([least, most]) = config.optional::<[Value; 2]>(key)? {
        let is_unbounded = most == json!({"__float__": "Infinity"}) || most.as_f64() > Some(f32::MAX.into());
        ensure!(
            least.as_f64() == Some(0.0) && is_unbounded,
            "`{key}` bounds the time step, which is not implemented"
        );
    }
    let [value_heads, value_size, key_heads, key_size] = keys.map(|key| config.count(key, None));
    let (value_heads, key_heads) = (value_heads?, key_heads?);
    ensure!(value_heads.is_multiple_of(key_heads), "`{}` does not divide `{}`", keys[2], keys[0]);
    let (key_size, value_size) = (key_size?, value_size?);
    Ok(Mixer::Recurrent(RecurrentShape { rule: Rule::Mamba2, key_heads, key_size, value_heads, value_size }))
}

pub fn granite4(config: Config) -> Result<ModelSpec> {
    let mut config = config.with_defaults(json!({
        "mamba_n_heads": 128, "mamba_d_head": "auto", "mamba_n_groups": 1, "mamba_d_state": 256, "num_experts_per_tok": 2,
        "num_local_experts": 8,
    }));
    let kinds = json!({"layer_types": config["layer_types"].take()});
    if config["mamba_d_head"] == "auto" {
        let width =
            Config(&config).size("mamba_expand", Some(2))? * Config(&config).size("hidden_size", None)?;
        config["mamba_d_head"] = (width / Config(&config).count("mamba_n_heads", None)?).into();
    }
    let config = Config(&config);
    let mut model = granite(config)?;
    model.names = TensorNames::GRANITE;
    let has_rope = config.optional::<String>("position_embedding_type")?.is_some_and(|kind| kind == "rope");
    for attention in model.attentions_mut() {
        attention.rope = attention.rope.filter(|_| has_rope);
    }
    let shared = config.size("shared_intermediate_size", Some(1024))?;
    fuse_mlps(&mut model, shared, ["shared_mlp.input_linear", "shared_mlp.output_linear"]);
    let experts =
        || moe(config, ["num_local_experts", "num_experts_per_tok", "intermediate_size"], MoeKind::Softmax);
    let experts = (config.or("num_local_experts", 0)? != 0).then(experts).transpose()?;
    let is_mamba = Config(&kinds).layers_of(&["mamba", "linear_attention"], model.layers.len(), |_| true)?;
    for (layer, is_mamba) in model.layers.iter_mut().zip(is_mamba) {
        layer.experts = experts;
        if is_mamba {
            config.refuse(&["attention_bias"])?;
            config.require_value("hidden_act", "silu")?;
            layer.mixer =
                mamba2(config, ["mamba_n_heads", "mamba_d_head", "mamba_n_groups", "mamba_d_state"])?;
        }
    }
    Ok(model)
}

/// The checkpoint's layers have one branch each. An MLP or MoE joins the mixer before it, as one of our layers.
pub fn nemotron_h(config: Config) -> Result<ModelSpec> {
    config.refuse(&["attention_bias", "sliding_window"])?;
    config.require_value("mlp_hidden_act", "relu2")?;
    let key = config.first_present(["layers_block_type", "layer_types", "hybrid_override_pattern"]);
    let kinds = config.layer_kinds(key)?.with_context(|| format!("`{key}` is missing"))?;
    let mut config = config.with_defaults(json!({
        "head_dim": config.or("attention_head_dim", 128)?, "num_key_value_heads": 8, "max_position_embeddings": 4096,
        "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "ssm_state_size": 128,
    }));
    config["num_hidden_layers"] = kinds.len().into();
    let config = Config(&config);
    let (mut model, _) = without_rope(config)?;
    model.norm_epsilon = config.or("layer_norm_epsilon", 1e-5)?;
    (model.block, model.activation, model.names) =
        (Block::BranchLayers, Activation::ReluSquared, TensorNames::NEMOTRON);
    let Layer { mixer: attention, .. } = std::mem::take(&mut model.layers).swap_remove(0);
    let groups = config.first_present(["mamba_n_groups", "n_groups"]);
    for kind in kinds {
        let alone = |mixer: Mixer| Layer { mixer, mlp: None, experts: None };
        match (kind.as_str(), model.layers.last_mut().filter(|last| last.mlp.is_none())) {
            ("M" | "mamba" | "linear_attention", _) => {
                model.layers.push(alone(mamba2(
                    config,
                    ["mamba_num_heads", "mamba_head_dim", groups, "ssm_state_size"],
                )?));
            }
            ("*" | "attention" | "full_attention", _) => model.layers.push(alone(attention.clone())),
            ("-" | "mlp", Some(last)) => last.mlp = mlp(config.size("intermediate_size", None)?, "mixer"),
            ("E" | "moe", Some(last)) => {
                let latent = config.section("moe_latent_size").map(|_| config.size("moe_latent_size", None));
                last.experts = Some(Moe { latent: latent.transpose()?, ..sigmoid_experts(config)? });
                last.mlp =
                    mlp(config.size("moe_shared_expert_intermediate_size", None)?, "mixer.shared_experts");
            }
            (other, _) => bail!(
                "`{key}` has a layer `{other}` that is unknown or follows no mixer, which is not implemented"
            ),
        }
    }
    Ok(model)
}
