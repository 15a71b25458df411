//! Tensors and keys beside those that the decoder reads.

use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use ibb_files::ModelFolder;
use ibb_files::input::read_json;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::json;

use super::{fixture, tiny_files, tiny_models};
use crate::model::config::families;
use crate::model::{self, Adapter, StoredModel};

/// Opens a tiny model with a further shard of these tensors.
fn open_with(name: &str, extras: &[&str]) -> Result<StoredModel> {
    let files = tiny_files(name);
    let folder = tempfile::tempdir()?;
    let shard = folder.path().join("extras.safetensors");
    let zero = Tensor::zeros(1, DType::F32, &Device::Cpu)?;
    candle_core::safetensors::save(&extras.iter().map(|name| (*name, zero.clone())).collect(), &shard)?;
    StoredModel::open(families::describe(&files.config)?, &[files.weights()?, vec![shard]].concat(), None)
}

#[test]
fn every_family_refuses_a_config_with_fewer_layers_than_its_weights() {
    for name in tiny_models() {
        let files = tiny_files(&name);
        let mut model = families::describe(&files.config).unwrap();
        model.layers.pop();
        let error = StoredModel::open(model, &files.weights().unwrap(), None).err().expect(&name).to_string();
        // Gemma 4's second embedding has a slice for each layer.
        assert!(error.contains("`num_hidden_layers`") || error.contains("per_layer"), "{name}: {error}");
    }
}

#[test]
fn an_unused_tensor_of_the_text_model_is_refused() {
    for (name, tensor) in [
        ("llama", "model.layers.0.self_attn.q_proj.bias"),
        ("llama", "model.layers.0.self_attn.q_norm.weight"),
        ("llama", "model.layers.0.self_attn.q_proj.lora_A.weight"),
        ("llama", "base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"),
        ("llama", "model.layers.0.mlp.up_proj.pre_quant_scale"),
        ("llama", "model.layers.0.mlp.down_proj.weight_scale"),
        ("llama", "model.layers.0.layer_scale"),
        ("llama", "model.layers.0.self_attn.kv_head_norm.weight"),
        ("llama", "model.embed_positions.weight"),
        ("llama", "lm_head.bias"),
        ("qwen3-moe", "model.layers.1.mlp.experts.99.up_proj.weight"),
        ("glm4-moe", "model.layers.9.input_layernorm.weight"),
        ("qwen35", "model.layers.0.mlp.up_proj.weight"),
    ] {
        let error = open_with(name, &[tensor]).err().expect(tensor).to_string();
        assert!(error.contains(tensor), "{error}");
    }
}

#[test]
fn a_tensor_of_integers_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let shard = folder.path().join("integers.safetensors");
    // Between them these have dense, FP8, MXFP4, expert and recurrent tensors, and a LoRA's.
    for (name, has_adapter) in
        [("llama", false), ("qwen3", false), ("gpt-oss-mxfp4", false), ("qwen35-moe", false), ("qwen2", true)]
    {
        let files = tiny_files(name);
        let spec = families::describe(&files.config).unwrap();
        let [lora_config, lora_weights] = Adapter::files(&fixture("adapters").join(name));
        let weights = if has_adapter { vec![lora_weights] } else { files.weights().unwrap() };
        let bytes: Vec<_> = weights.iter().map(|file| fs::read(file).unwrap()).collect();
        let tensors: Vec<_> =
            bytes.iter().flat_map(|bytes| SafeTensors::deserialize(bytes).unwrap().tensors()).collect();
        let open = |tensors: Vec<(String, TensorView)>| {
            if !has_adapter {
                safetensors::serialize_to_file(tensors, None, &shard)?;
                return StoredModel::open(spec.clone(), std::slice::from_ref(&shard), None);
            }
            let [config_copy, weights_copy] = Adapter::files(folder.path());
            fs::copy(&lora_config, config_copy)?;
            safetensors::serialize_to_file(tensors, None, &weights_copy)?;
            StoredModel::open(spec.clone(), &files.weights()?, Some(Adapter::open(folder.path())?))
        };
        open(tensors.clone()).expect(name);

        // Later layers repeat the first one's kinds of tensor.
        let is_tried = |key: &str| !key.contains("layers.") || key.contains("layers.0.");
        for (index, (key, stored)) in tensors.iter().enumerate().filter(|(_, (key, _))| is_tried(key)) {
            let mut others = tensors.clone();
            others.remove(index);
            if !has_adapter && open(others.clone()).is_ok_and(|model| model.spec.tied_head == spec.tied_head)
            {
                // The decoder never reads this tensor.
                continue;
            }
            for dtype in [
                Dtype::BOOL,
                Dtype::U8,
                Dtype::I8,
                Dtype::U16,
                Dtype::I16,
                Dtype::U32,
                Dtype::I32,
                Dtype::U64,
                Dtype::I64,
            ] {
                if dtype == stored.dtype() {
                    continue;
                }
                let zeros = vec![0; stored.shape().iter().product::<usize>() * dtype.bitsize() / 8];
                let integers = TensorView::new(dtype, stored.shape().to_vec(), &zeros).unwrap();
                let opened = open([others.clone(), vec![(key.clone(), integers)]].concat());
                let error = format!(
                    "{:#}",
                    opened.err().unwrap_or_else(|| panic!("{name}: {key} was read as {dtype:?}"))
                );
                assert!(error.contains(key), "{name}: {error}");
            }
        }
    }
}

#[test]
fn the_known_extras_of_released_checkpoints_load() {
    let mtp = families::describe(&tiny_files("glm4-moe").config).unwrap().layers.len();
    let mtp = ["eh_proj", "embed_tokens", "shared_head.head", "self_attn.q_proj"]
        .map(|module| format!("model.layers.{mtp}.{module}.weight"));
    open_with("glm4-moe", &mtp.each_ref().map(String::as_str)).unwrap();

    let last = families::describe(&tiny_files("gemma4-shared").config).unwrap().layers.len() - 1;
    let shared =
        ["k_proj", "v_proj", "k_norm"].map(|module| format!("model.layers.{last}.self_attn.{module}.weight"));
    open_with("gemma4-shared", &shared.each_ref().map(String::as_str)).unwrap();

    for (name, tensor) in [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("llama", "v_head.summary.weight"),
        ("qwen3", "model.layers.0.mlp.up_proj.input_scale"),
        ("qwen3", "model.layers.0.self_attn.k_scale"),
        ("ministral3", "language_model.model.layers.0.mlp.up_proj.activation_scale"),
        ("ministral3", "multi_modal_projector.norm.weight"),
        ("gemma3", "vision_tower.vision_model.encoder.layers.0.mlp.fc1.weight"),
        ("gemma4-experts", "model.audio_tower.layers.0.norm_out.weight"),
        ("gemma4-unified", "model.embed_vision.embedding_projection.weight"),
        ("qwen35", "mtp.layers.0.mlp.up_proj.weight"),
        ("qwen35", "model.visual.blocks.0.attn.qkv.weight"),
    ] {
        open_with(name, &[tensor]).map(drop).expect(tensor);
    }
}

#[test]
fn numbers_that_only_python_writes_are_read_and_never_taken_for_absent() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let read_with = |entries: &str| {
        let config = tiny_files("llama").config.to_string();
        fs::write(&file, format!("{}, {entries}}}", config.strip_suffix('}').unwrap())).unwrap();
        read_json::<serde_json::Value>(file.path()).unwrap()
    };
    let config = read_with(r#""limits": [-Infinity, NaN, 1e-05, 1000000000000000019884624838656]"#);
    assert_eq!(config["limits"], json!([{"__float__": "-Infinity"}, {"__float__": "NaN"}, 1e-5, 1e30]));
    families::describe(&config).unwrap();
    let error = families::describe(&read_with(r#""rms_norm_eps": Infinity"#)).unwrap_err().to_string();
    assert!(error.contains("rms_norm_eps") && error.contains("Infinity"), "{error}");
}

#[test]
#[ignore = "needs ../shared"]
fn released_configs_are_read_and_refused_only_for_their_architecture() {
    let folders =
        fs::read_dir(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../..")).join("../shared/configs"))
            .unwrap();
    let mut accepted = 0;
    for folder in folders.map(|folder| folder.unwrap().path()).filter(|folder| folder.is_dir()) {
        let files = ModelFolder::open("released", &folder).unwrap();
        match model::cost_from_config(&files, None).map_err(|error| format!("{error:#}")) {
            Ok(_) => accepted += 1,
            Err(error) => assert!(error.contains("is not supported"), "{error}"),
        }
    }
    assert!(accepted >= 90, "{accepted}");
}
