//! candle-transformers' own models, for the families and settings where they agree with `transformers`.

use std::collections::HashMap;
use std::panic;
use std::path::PathBuf;

use anyhow::{Result, anyhow, bail, ensure};
use candle_core::{DType, Device, Tensor};
use candle_nn::VarBuilder;
use candle_transformers::models::smol::smollm3;
use candle_transformers::models::{
    granitemoehybrid as granite, llama, mistral, phi3, qwen2, qwen3, qwen3_moe,
};
use ibb_engine::replicas::without_panic;
use serde_json::{Value, from_value, json};

/// Takes some tokens and the position of the first, and gives the last one's logits.
type Forward = Box<dyn FnMut(&Tensor, usize) -> candle_core::Result<Tensor>>;

pub(super) struct CandleModel {
    build: fn(Value, VarBuilder) -> Result<Forward>,
    config: Value,
}

macro_rules! caching_itself {
    ($model:ty) => {
        |config, weights| {
            let mut model = <$model>::new(&from_value(config)?, weights)?;
            Ok(Box::new(move |tokens, position| model.forward(tokens, position)))
        }
    };
}

impl CandleModel {
    /// Prepares a model for sequences of up to `length` tokens. An error says why there is none to trust.
    pub fn of(config: &Value, length: usize) -> Result<Self> {
        let family = config["model_type"].as_str().unwrap_or_default();
        let build: fn(Value, VarBuilder) -> Result<Forward> = match family {
            "llama" => |config, weights| {
                let config = from_value::<llama::LlamaConfig>(config)?.into_config(false);
                let model = llama::Llama::load(weights, &config)?;
                let mut cache = llama::Cache::new(true, DType::F32, &config, &Device::Cpu)?;
                Ok(Box::new(move |tokens, position| model.forward(tokens, position, &mut cache)))
            },
            "granitemoehybrid" => |config, weights| {
                let config = from_value::<granite::GraniteMoeHybridConfig>(config)?.into_config(false);
                let mut cache = granite::GraniteMoeHybridCache::new(true, DType::F32, &config, &Device::Cpu)?;
                let model = granite::GraniteMoeHybrid::load(weights, &config)?;
                Ok(Box::new(move |tokens, position| model.forward(tokens, position, &mut cache)))
            },
            "mistral" => caching_itself!(mistral::Model),
            "phi3" => caching_itself!(phi3::Model),
            "qwen2" => caching_itself!(qwen2::ModelForCausalLM),
            "qwen3" => caching_itself!(qwen3::ModelForCausalLM),
            "qwen3_moe" => caching_itself!(qwen3_moe::ModelForCausalLM),
            "smollm3" => caching_itself!(smollm3::ModelForCausalLM),
            _ => bail!("candle-transformers has no `{family}` that agrees with transformers"),
        };
        let has_mamba = config["layer_types"]
            .as_array()
            .is_none_or(|kinds| kinds.iter().any(|kind| kind == "mamba" || kind == "linear_attention"));
        ensure!(
            family != "granitemoehybrid" || !has_mamba && config["num_local_experts"] == 0,
            "candle-transformers has neither Mamba layers nor experts for `{family}`"
        );
        ensure!(config["quantization_config"].is_null(), "candle-transformers does not read FP8 weights");
        ensure!(
            config["sliding_window"].as_u64().is_none_or(|window| window >= length as u64),
            "the model's window is too short to compare"
        );
        let mut config = config.clone();
        let rope = [&config["rope_parameters"], &config["rope_scaling"]]
            .into_iter()
            .find(|rope| rope.is_object())
            .cloned()
            .unwrap_or_default();
        match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
            "default" => config["rope_scaling"] = Value::Null,
            "llama3" if family == "llama" => config["rope_scaling"] = rope.clone(),
            other => bail!("candle-transformers' `{family}` does not follow the rope type {other}"),
        }
        // candle-transformers' configs have the older spellings, and few defaults.
        let defaults = [
            ("rope_theta", rope["rope_theta"].clone()),
            ("partial_rotary_factor", rope["partial_rotary_factor"].clone()),
            ("num_experts", config["num_local_experts"].clone()),
            ("max_window_layers", json!(0)),
        ];
        for (key, value) in defaults {
            if config[key].is_null() && !value.is_null() {
                config[key] = value;
            }
        }
        // No window takes effect at this length, and the rope tables need be no longer.
        (config["use_sliding_window"], config["sliding_window"]) =
            (json!(false), if family == "qwen2" { json!(length) } else { Value::Null });
        config["max_position_embeddings"] = json!(length);
        if let Some(kinds) = config.get_mut("layer_types").and_then(Value::as_array_mut) {
            kinds.iter_mut().for_each(|kind| *kind = json!("attention"));
        }
        Ok(Self { build, config })
    }

    /// Computes logits in f32 on the CPU, after the first `prompt` tokens and after each later one.
    pub fn logits(self, weights: &[PathBuf], tokens: &[u32], prompt: usize) -> Result<Vec<Vec<f32>>> {
        let mut tensors = HashMap::new();
        for file in weights {
            for (name, tensor) in candle_core::safetensors::load(file, &Device::Cpu)? {
                tensors.insert(name, tensor.to_dtype(DType::F32)?);
            }
        }
        let weights = VarBuilder::from_tensors(tensors, DType::F32, &Device::Cpu);
        let mut forward = quietly(|| (self.build)(self.config, weights))?;
        let steps =
            std::iter::once(0..prompt).chain((prompt..tokens.len()).map(|position| position..position + 1));
        steps
            .map(|step| {
                let tokens = Tensor::new(&tokens[step.clone()], &Device::Cpu)?.unsqueeze(0)?;
                quietly(|| Ok(forward(&tokens, step.start)?.flatten_all()?.to_vec1()?))
            })
            .collect()
    }
}

/// candle-transformers unwraps some of its errors, such as a tensor of a shape that it does not expect.
fn quietly<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let printing = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let outcome = without_panic(work);
    panic::set_hook(printing);
    outcome.map_err(|error| {
        anyhow!(format!("{error:#}").replace("panicked: called `Result::unwrap()` on an `Err` value: ", ""))
    })
}
