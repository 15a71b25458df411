//! `transformers` 5 takes only the vocabulary from many a `tokenizer.json`, and splits text as the
//! tokenizer's class does. A file that was saved under the wrong class then gives other ids here than there.

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use tokenizers::{NormalizerWrapper, PreTokenizerWrapper, Tokenizer};

pub const QWEN2_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
/// Unlike Qwen2's, this pattern keeps an Indic vowel sign with its letter.
pub const QWEN3_5_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
pub const MISTRAL_PATTERN: &str = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const QWEN2: &str = "Qwen2Tokenizer";
const QWEN3_5: &str = "Qwen3_5Tokenizer";
const MISTRAL_FIX: &str = "fix_mistral_regex";
/// The model types whose family's class is used whatever `tokenizer_class` says.
const FORCED_CLASS_MODELS: [&str; 4] = ["qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"];
/// The model types, besides Mistral's and Granite's, whose file is used whatever `tokenizer_class` says.
const FILE_MODELS: [&str; 5] = ["phi3", "glm4_moe", "glm4_moe_lite", "minimax_m2", "mixtral"];
/// Text of the benchmark's kinds, which no normaliser changes.
const SAMPLE: &str = "मेरा खाता बंद कीजिए। என் கணக்கு. I'm told it's ₹12,500.75 (A/c 004217).\n\n{\"account_id\": \"SB-0042\", \"toPayee\": null}\n";

#[derive(Clone, Default)]
pub struct Splitting {
    /// The class or key whose way of splitting text took the place of the file's.
    pub replaced_by: Option<&'static str>,
    /// A note for the report, which completes a sentence whose subject is the model.
    pub note: Option<String>,
}

/// A normaliser and a pre-tokenizer, as `tokenizer.json` has them.
type Steps = [Value; 2];

fn steps_of(tokenizer: &Tokenizer) -> Steps {
    [json!(tokenizer.get_normalizer()), json!(tokenizer.get_pre_tokenizer())]
}

fn set_steps(tokenizer: &mut Tokenizer, [normaliser, splitter]: &Steps) -> Result<()> {
    let normaliser: Option<NormalizerWrapper> = serde_json::from_str(&normaliser.to_string())?;
    tokenizer.with_normalizer(normaliser).map_err(|error| anyhow!("{error}"))?;
    tokenizer.with_pre_tokenizer(serde_json::from_str::<Option<PreTokenizerWrapper>>(&splitter.to_string())?);
    Ok(())
}

/// Returns `None` for a class that takes `tokenizer.json` as it is.
fn steps_of_class(class: &str, config: &Value) -> Option<Steps> {
    let prefix_space = config["add_prefix_space"].as_bool();
    let bytes = |use_regex: bool| json!({"type": "ByteLevel", "add_prefix_space": prefix_space == Some(true), "trim_offsets": true, "use_regex": use_regex});
    let then_bytes =
        |first: Value, use_regex| json!({"type": "Sequence", "pretokenizers": [first, bytes(use_regex)]});
    let split = |pattern: &str| {
        then_bytes(
            json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}),
            false,
        )
    };
    let nfc = json!({"type": "NFC"});
    Some(match class {
        QWEN2 => [nfc, split(QWEN2_PATTERN)],
        QWEN3_5 => [nfc, split(QWEN3_5_PATTERN)],
        MISTRAL_FIX => [Value::Null, split(MISTRAL_PATTERN)],
        "GPT2Tokenizer" => [Value::Null, bytes(true)],
        "CohereTokenizer" => [nfc, then_bytes(json!({"type": "Digits", "individual_digits": true}), true)],
        "GemmaTokenizer" => {
            [json!({"type": "Replace", "pattern": {"String": " "}, "content": "▁"}), Value::Null]
        }
        "LlamaTokenizer" => {
            let later = if config["legacy"] == true { "always" } else { "first" };
            let scheme = if prefix_space == Some(false) { "never" } else { later };
            [
                Value::Null,
                json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false}),
            ]
        }
        _ => return None,
    })
}

/// Whether `other` steps would give other ids, by their pattern or on a sample.
fn differs(tokenizer: &mut Tokenizer, other: &Steps) -> Result<bool> {
    let own = steps_of(tokenizer);
    let pattern =
        |[_, splitter]: &Steps| splitter["pretokenizers"][0]["pattern"]["Regex"].as_str().map(str::to_owned);
    if let Some((ours, theirs)) = pattern(&own).zip(pattern(other))
        && (ours != theirs || own[0] != other[0])
    {
        return Ok(true);
    }
    // Some steps treat the text after a marker otherwise than a prompt's start.
    let marker = tokenizer.get_added_vocabulary().get_vocab().keys().min().cloned().unwrap_or_default();
    let sample = format!("{marker}{SAMPLE}");
    let ids = |tokenizer: &Tokenizer| {
        tokenizer.encode_fast(sample.as_str(), false).ok().map(|ids| ids.get_ids().to_vec())
    };
    let before = ids(tokenizer);
    set_steps(tokenizer, other)?;
    let after = ids(tokenizer);
    set_steps(tokenizer, &own).map(|()| before != after)
}

/// Follows `transformers` where it corrects a file to its family's pattern. Any other class is only a
/// label that `transformers` 4 did not act on, so the file stands and the difference is named.
pub fn apply(tokenizer: &mut Tokenizer, model_config: &Value, config: &Value) -> Result<Splitting> {
    let model_type = model_config["model_type"].as_str().unwrap_or_default();
    let is_mistral = model_type.starts_with("mistral") || model_type.starts_with("ministral");
    let is_byte_level = json!(tokenizer.get_decoder()).to_string().contains("ByteLevel");
    let family = match model_type {
        _ if model_type.starts_with("qwen3_5") => Some(QWEN3_5),
        _ if model_type.starts_with("qwen") => Some(QWEN2),
        _ => (is_mistral && is_byte_level && config[MISTRAL_FIX] == true).then_some(MISTRAL_FIX),
    };
    let declared = config["tokenizer_class"].as_str().map(|class| class.trim_end_matches("Fast"));
    let takes_file = is_mistral || model_type.starts_with("granite") || FILE_MODELS.contains(&model_type);
    let used = match declared {
        _ if takes_file || FORCED_CLASS_MODELS.contains(&model_type) => family,
        Some("LlamaTokenizer") if is_byte_level => None,
        declared => declared.or(family),
    };
    let mut differing = |class: Option<&str>| {
        let steps = class.and_then(|class| steps_of_class(class, config));
        steps.map_or(Ok(false), |steps| differs(tokenizer, &steps))
    };
    let from_family = differing(family)?;
    let from_used = used != family && differing(used)?;
    let note = match (family, used) {
        (Some(class), _) if from_family && used == family => {
            steps_of_class(class, config).map(|steps| set_steps(tokenizer, &steps)).transpose()?;
            let note = format!(
                "has a tokenizer.json that splits text by another pattern than `{class}`. As in `transformers`, the pattern of \
                 `{class}` is used; if the model was trained with the file's, it sees other tokens than it did then."
            );
            return Ok(Splitting { replaced_by: family, note: Some(note) });
        }
        (Some(class), _) if from_family => Some(format!(
            "has a tokenizer.json that splits text by another pattern than its family's `{class}`. The file's is used; \
             check that the model was trained with it."
        )),
        (_, Some(class)) if from_used => Some(format!(
            "has a tokenizer.json that splits text otherwise than its `tokenizer_class`, {class}. The file is followed, \
             so some text gets other tokens than in `transformers` 5."
        )),
        _ => config.get("auto_map").map(|_| {
            "names its tokenizer's own code in `auto_map`, which is never run; only its vocabulary's file is used.".to_owned()
        }),
    };
    Ok(Splitting { replaced_by: None, note })
}
