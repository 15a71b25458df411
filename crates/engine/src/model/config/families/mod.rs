//! A family is a function from `config.json` to a `ModelSpec`.

mod dense;
mod gemma;
mod latent;
mod mamba;
mod moe;
mod qwen;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use crate::model::config::reader::Config;
use crate::model::config::scheme::Scheme;
use crate::model::config::spec::ModelSpec;

const TIES: &str = "tie_word_embeddings";
/// Words in the names of the classes that put another head on a decoder.
const OTHER_TASKS: [&str; 3] = ["Classification", "QuestionAnswering", "Reward"];

pub struct Family {
    /// The text model's `model_type`, and then those of the multimodal models that nest it.
    pub model_types: &'static [&'static str],
    pub covers: &'static str,
    /// The released model whose logits the tests compare. Every family has a tiny model's compared.
    pub checked_on: Option<&'static str>,
    describe: fn(Config) -> Result<ModelSpec>,
}

const fn family(
    model_types: &'static [&'static str],
    covers: &'static str,
    describe: fn(Config) -> Result<ModelSpec>,
) -> Family {
    Family { model_types, covers, checked_on: None, describe }
}

impl Family {
    const fn checked_on(self, model: &'static str) -> Self {
        Self { checked_on: Some(model), ..self }
    }
}

pub const FAMILIES: &[Family] = &[
    family(&["gemma4_text", "gemma4"], "Gemma 4 E2B, E4B, 26B-A4B, 31B", gemma::gemma4),
    family(&["gemma4_unified_text", "gemma4_unified"], "Gemma 4 12B", gemma::gemma4_unified),
    family(&["gemma3_text", "gemma3"], "Gemma 3", gemma::gemma3),
    family(&["qwen2"], "Qwen2.5, QwQ", qwen::qwen2),
    family(&["qwen3"], "Qwen3", qwen::qwen3),
    family(&["qwen3_moe"], "Qwen3 with experts", qwen::qwen3_moe),
    family(&["qwen3_vl_text", "qwen3_vl"], "Qwen3-VL", qwen::qwen3_vl),
    family(&["qwen3_vl_moe_text", "qwen3_vl_moe"], "Qwen3-VL with experts", qwen::qwen3_vl_moe),
    family(&["qwen3_next"], "Qwen3-Next", qwen::qwen3_next),
    family(&["qwen3_5_text", "qwen3_5"], "Qwen3.5, 3.6, 3.8", qwen::qwen3_5),
    family(&["qwen3_5_moe_text", "qwen3_5_moe"], "Qwen3.5 and 3.6 with experts", qwen::qwen3_5_moe),
    family(&["llama"], "Llama 3.x, SmolLM2, Sarvam-1", dense::llama)
        .checked_on("HuggingFaceTB/SmolLM2-135M-Instruct"),
    family(&["mistral", "mistral3"], "Mistral 7B, Nemo, Small 3.x, Sarvam-M", dense::mistral),
    family(&["ministral"], "Ministral 8B", dense::mistral),
    family(&["ministral3"], "Ministral 3", dense::ministral3),
    family(&["mixtral"], "Mixtral", moe::mixtral),
    family(&["mistral4"], "Mistral Small 4", latent::mistral4),
    family(&["muse_glimmer_text", "muse_glimmer"], "Muse Glimmer", dense::muse_glimmer),
    family(&["phi3"], "Phi-4, Phi-4-mini", dense::phi3),
    family(&["cohere2"], "Command R7B, Command A, Tiny Aya", dense::cohere2),
    family(&["smollm3"], "SmolLM3", dense::smollm3).checked_on("HuggingFaceTB/SmolLM3-3B"),
    family(&["granite"], "Granite 3.x", dense::granite),
    family(&["granitemoehybrid"], "Granite 4.0, 4.0-H", mamba::granite4)
        .checked_on("ibm-granite/granite-4.0-350m"),
    family(&["glm4_moe"], "GLM-4.5, GLM-4.5-Air", moe::glm4_moe),
    family(&["glm4_moe_lite"], "GLM-4.7-Flash", latent::glm4_moe_lite),
    family(&["glm_moe_dsa"], "GLM-5 to 5.3", latent::glm_moe_dsa),
    family(&["sarvam_mla"], "Sarvam-105B", latent::sarvam_mla),
    family(&["sarvam_moe"], "Sarvam-30B", moe::sarvam_moe),
    family(&["param2moe"], "Param2", moe::param2),
    family(&["gpt_oss"], "gpt-oss", moe::gpt_oss),
    family(&["minimax_m2"], "MiniMax M2 to M2.7", moe::minimax_m2),
    family(&["nemotron_h"], "Nemotron 3, Nemotron-H", mamba::nemotron_h),
    family(&["deepseek_v3"], "DeepSeek V3, V3.1, R1", latent::deepseek_v3),
    family(&["deepseek_v32"], "DeepSeek V3.2", latent::deepseek_v32),
    family(&["kimi_k2", "kimi_k25"], "Kimi K2 to K2.7", latent::deepseek_v3),
];

fn family_of(config: Config) -> Result<&'static Family> {
    let model_type: String = config.required("model_type")?;
    let family = FAMILIES.iter().find(|family| family.model_types.contains(&model_type.as_str()));
    family.with_context(|| {
        format!("the architecture `{model_type}` is not supported (`ibb-local models` lists those that are)")
    })
}

pub fn describe(config: &Value) -> Result<ModelSpec> {
    let outer = Config(config);
    let family = family_of(Config(config))?;
    refuse_other_uses(outer)?;
    let mut model = if config["model_type"] == family.model_types[0] {
        (family.describe)(outer)?
    } else {
        let text = outer.section("text_config").context("`text_config` is missing")?;
        let mut text = text.with_defaults(json!({"model_type": family.model_types[0]}));
        // Either level may tie the head, and Mistral 3 ties it unless one of them objects.
        let ties = [outer.optional(TIES)?, Config(&text).optional::<bool>(TIES)?].into_iter().flatten().max();
        if let Some(ties) = ties.or((config["model_type"] == "mistral3").then_some(true)) {
            text[TIES] = ties.into();
        }
        (family_of(Config(&text))?.describe)(Config(&text))?
    };
    let sections = [outer, Config(&config["text_config"])];
    let quantisation = sections.iter().find_map(|config| {
        config.section(config.first_present(["quantization_config", "compression_config"]))
    });
    model.scheme = quantisation.map(Scheme::read).transpose()?.map(Arc::new);
    Ok(model)
}

/// Refuses a checkpoint that is no text generator, or that sends `transformers` to other files.
fn refuse_other_uses(config: Config) -> Result<()> {
    config.refuse(&["transformers_weights", "configuration_files"])?;
    config.require_value("is_causal", true)?;
    let is_other = |class: &String| OTHER_TASKS.iter().any(|task| class.contains(task));
    if let Some(class) = config.or("architectures", Vec::new())?.into_iter().find(is_other) {
        bail!("`architectures` names {class}, which does not generate text");
    }
    Ok(())
}
