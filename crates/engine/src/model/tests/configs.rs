//! What is read from a config, and what is refused.

use std::fs;

use serde_json::{Value, json};

use super::{fixture, tiny_files};
use crate::model::config::families;
use crate::model::{self, Adapter, ModelSpec, StoredModel};

fn edited(name: &str, changes: Value) -> Value {
    let mut config = tiny_files(name).config;
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn edited_text(name: &str, changes: Value) -> Value {
    crate::model::config::reader::Config(&changes)
        .with_defaults(tiny_files(name).config["text_config"].take())
}

#[test]
fn every_spelling_of_shared_indexers_gives_the_same_layers() {
    let shared = |mut changes: Value| {
        // Unless it is given, the fixture's own list is removed.
        changes["indexer_types"] = changes["indexer_types"].take();
        let layers = families::describe(&edited("glm5", changes)).unwrap().layers;
        Vec::from_iter(layers.iter().map(|layer| layer.borrows_selection()))
    };
    for changes in [
        json!({"indexer_types": ["full", "shared", "full"]}),
        json!({"index_topk_pattern": "FSF"}),
        json!({"index_topk_freq": 2, "index_skip_topk_offset": 1}),
    ] {
        assert_eq!(shared(changes), [false, true, false]);
    }
    assert_eq!(shared(json!({})), [false; 3]);
}

#[test]
fn a_latent_layer_caches_its_latent_and_rope_key_alone() {
    let bytes =
        |name: &str| model::cost_from_config(&tiny_files(name), None).unwrap().cache_bytes_per_token();
    assert_eq!(bytes("deepseek3"), 2 * (32 + 16) * 2);
    // Two of its three layers also keep an indexer's key.
    assert_eq!(bytes("glm5"), (3 * (32 + 16) + 2 * 32) * 2);
}

#[test]
fn both_spellings_of_rope_give_the_same_frequencies() {
    let newer = tiny_files("llama").config;
    let mut scaling = newer["rope_parameters"].clone();
    let theta = scaling.as_object_mut().unwrap().remove("rope_theta");
    let older =
        edited("llama", json!({"rope_parameters": null, "rope_theta": theta, "rope_scaling": scaling}));
    assert_eq!(families::describe(&older).unwrap().ropes, families::describe(&newer).unwrap().ropes);
}

#[test]
fn what_is_not_implemented_or_does_not_fit_is_refused_by_name() {
    for (name, changes, cause) in [
        ("llama", json!({"model_type": "rwkv"}), "`rwkv` is not supported"),
        ("llama", json!({"mlp_bias": true}), "mlp_bias"),
        ("llama", json!({"is_causal": false}), "is_causal"),
        ("llama", json!({"logit_scale": 0.5}), "logit_scale"),
        ("llama", json!({"architectures": ["LlamaForSequenceClassification"]}), "does not generate"),
        ("llama", json!({"transformers_weights": "other.safetensors"}), "transformers_weights"),
        ("llama", json!({"num_hidden_layers": 1}), "`num_hidden_layers` in config.json is 1"),
        ("gemma4-shared", json!({"attn_logit_softcapping": 50.0}), "attn_logit_softcapping"),
        ("llama", json!({"attention_bias": true}), "no tensor model.layers.0.self_attn.q_proj.bias"),
        ("llama", json!({"rope_parameters": {"rope_type": "dynamic"}}), "dynamic"),
        ("llama", json!({"partial_rotary_factor": 0.5}), "partial_rotary_factor"),
        ("llama", json!({"quantization_config": {"quant_method": "bitsandbytes"}}), "bitsandbytes"),
        ("qwen3-moe", json!({"norm_topk_prob": false}), "norm_topk_prob"),
        ("glm4-moe", json!({"n_group": 4}), "n_group"),
        ("mistral4", json!({"text_config": edited_text("mistral4", json!({"n_group": 2}))}), "n_group"),
        ("deepseek3", json!({"scoring_func": "softmax"}), "scoring_func"),
        ("deepseek3", json!({"moe_layer_freq": 2}), "moe_layer_freq"),
        ("deepseek3", json!({"q_lora_rank": null}), "no tensor model.layers.0.self_attn.q_proj.weight"),
        ("deepseek32", json!({"index_head_dim": 8}), "cannot hold"),
        ("glm5", json!({"indexer_types": ["shared", "full", "full"]}), "no indexer"),
        ("glm5", json!({"indexer_rope_interleave": false}), "indexer_rope_interleave"),
        ("nemotron", json!({"hybrid_override_pattern": "MEE*-ME"}), "follows no mixer"),
        ("nemotron", json!({"hybrid_override_pattern": "MEM*-"}), "the weights have 7 layers"),
        ("nemotron", json!({"time_step_limit": [0.0, 0.1]}), "time_step_limit"),
        ("granite-h", json!({"mamba_d_conv": 3}), "mamba_d_conv"),
        ("minimax", json!({"qk_norm_type": "per_head"}), "qk_norm_type"),
        ("llama", json!({"model_type": "deepseek_v4"}), "`deepseek_v4` is not supported"),
        ("llama", json!({"model_type": "glm5_next"}), "`glm5_next` is not supported"),
        ("llama", json!({"model_type": "minimax_m3_vl"}), "`minimax_m3_vl` is not supported"),
        ("sarvam", json!({"score_function": "softmax"}), "score_function"),
        ("gpt-oss", json!({"swiglu_limit": 5}), "swiglu_limit"),
        ("llama", json!({"hidden_act": "relu"}), "relu"),
        ("llama", json!({"num_key_value_heads": 0}), "num_key_value_heads"),
        ("llama", json!({"hidden_size": "wide"}), "hidden_size"),
        ("llama", json!({"intermediate_size": 44}), "mlp.gate_proj.weight has shape [40, 48]"),
        ("smollm3", json!({"tie_word_embeddings": false}), "no tensor lm_head.weight"),
        ("granite", json!({"layer_types": ["mamba", "attention"]}), "no tensor model.layers.0.mamba"),
        ("granite3", json!({"layer_types": ["mamba", "attention"]}), "mamba"),
        (
            "granite",
            json!({"num_local_experts": 4, "num_experts_per_tok": 2}),
            "no tensor model.layers.0.block_sparse_moe",
        ),
        ("gemma4-shared", json!({"num_kv_shared_layers": 5}), "num_kv_shared_layers"),
    ] {
        let weights = tiny_files(name).weights().unwrap();
        let opened = families::describe(&edited(name, changes))
            .and_then(|model| StoredModel::open(model, &weights, None));
        let error = format!("{:#}", opened.err().expect(cause));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn gemma3_reads_both_spellings_of_its_two_ropes() {
    let older = tiny_files("gemma3").config;
    let mut newer = older.clone();
    let text = newer["text_config"].as_object_mut().unwrap();
    text.retain(|key, _| !key.starts_with("rope_"));
    text.insert(
        "rope_parameters".into(),
        json!({
            "full_attention": {"rope_type": "linear", "factor": 8, "rope_theta": 5000},
            "sliding_attention": {"rope_theta": 300},
        }),
    );
    assert_eq!(families::describe(&older).unwrap().ropes, families::describe(&newer).unwrap().ropes);
}

#[test]
fn the_head_is_tied_by_either_level_unless_the_checkpoint_has_its_own() {
    let open = |name: &str, outer: Value, inner: Value| {
        let mut config = edited(name, json!({"tie_word_embeddings": outer}));
        config["text_config"]["tie_word_embeddings"] = inner;
        let stored = StoredModel::open(families::describe(&config)?, &tiny_files(name).weights()?, None);
        stored.map(|stored| stored.spec.tied_head)
    };
    for (outer, inner) in
        [(json!(null), json!(true)), (json!(false), json!(true)), (json!(true), json!(false))]
    {
        assert!(open("qwen35", outer.clone(), inner.clone()).unwrap());
        assert!(!open("qwen35-moe", outer, inner).unwrap());
    }
    assert!(
        open("qwen35", json!(null), json!(false))
            .unwrap_err()
            .to_string()
            .contains("no tensor lm_head.weight")
    );
}

#[test]
fn no_damaged_setting_makes_a_panic() {
    for name in super::tiny_models() {
        let files = tiny_files(&name);
        let mut damaged = 0;
        let scope = if files.config.get("text_config").is_some() { "/text_config" } else { "" };
        let keys = |scope: &str| {
            let section = files.config.pointer(scope).and_then(Value::as_object).into_iter().flatten();
            section.map(|(key, _)| format!("{scope}/{key}")).collect::<Vec<_>>()
        };
        for key in ["", "/rope_parameters", "/rope_scaling"]
            .into_iter()
            .flat_map(|inner| keys(&format!("{scope}{inner}")))
        {
            for value in [
                json!(null),
                json!(0),
                json!(1),
                json!(-1),
                json!(4_000_000_000_u32),
                json!("x"),
                json!([]),
                json!({}),
            ] {
                let mut config = files.config.clone();
                *config.pointer_mut(&key).unwrap() = value;
                let open = |model: ModelSpec| StoredModel::open(model, &files.weights()?, None);
                damaged += usize::from(families::describe(&config).and_then(open).is_err());
            }
        }
        assert!(damaged > 50, "{name}");
    }
}

#[test]
fn an_adapter_that_is_no_plain_lora_or_is_for_another_model_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let [config, weights] = Adapter::files(&fixture("adapters/phi3"));
    let [config_copy, weights_copy] = Adapter::files(folder.path());
    fs::copy(weights, weights_copy).unwrap();
    for (name, key, value, cause) in [
        ("phi3", "use_dora", json!(true), "use_dora"),
        ("phi3", "kasa_config", json!({"beta": 0.1}), "kasa_config"),
        ("phi3", "peft_type", json!("IA3"), "IA3"),
        ("phi3", "init_lora_weights", json!("pissa_niter_4"), "pissa"),
        ("phi3", "init_lora_weights", json!("astra"), "astra"),
        ("phi3", "target_parameters", json!(["experts.down_proj"]), "stacked experts"),
        ("phi3", "ensure_weight_tying", json!(true), "ensure_weight_tying"),
        ("granite3", "r", json!(4), "nothing for its tensor"),
    ] {
        let mut settings = ibb_files::input::read_json::<serde_json::Value>(&config).unwrap();
        settings[key] = value;
        fs::write(&config_copy, settings.to_string()).unwrap();
        let opened = Adapter::open(folder.path())
            .and_then(|adapter| model::open(&tiny_files(name), Some(adapter), None));
        let error = format!("{:#}", opened.err().expect(cause));
        assert!(error.contains(cause) && error.contains(folder.path().to_str().unwrap()), "{error}");
    }
    let opened =
        model::open(&tiny_files("llama"), Some(Adapter::open(&fixture("adapters/qwen2")).unwrap()), None);
    assert!(format!("{:#}", opened.err().unwrap()).contains("do not make a matrix of the model's shape"));
}
