//! Typed access to `config.json`, with errors that name the key.

use anyhow::{Context, Result, bail, ensure};
use ibb_kernels::{Activation, Heads};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// This count is more than any released model has. A damaged config must not exhaust memory.
const MAX_COUNT: usize = 1024;

#[derive(Clone, Copy)]
pub struct Config<'a>(pub &'a Value);

impl<'a> Config<'a> {
    /// A key that is absent or null gives `None`.
    pub fn section(self, key: &str) -> Option<Config<'a>> {
        self.0.get(key).filter(|value| !value.is_null()).map(Config)
    }

    /// Returns a copy with the keys of `defaults` that are absent here. A null stays null.
    pub fn with_defaults(self, mut defaults: Value) -> Value {
        for (key, value) in self.0.as_object().into_iter().flatten() {
            defaults[key] = value.clone();
        }
        defaults
    }

    pub fn optional<T: DeserializeOwned>(self, key: &str) -> Result<Option<T>> {
        let read =
            |section: Config| T::deserialize(section.0).with_context(|| format!("`{key}` is {}", section.0));
        self.section(key).map(read).transpose()
    }

    pub fn or<T: DeserializeOwned>(self, key: &str, default: T) -> Result<T> {
        Ok(self.optional(key)?.unwrap_or(default))
    }

    pub fn required<T: DeserializeOwned>(self, key: &str) -> Result<T> {
        self.optional(key)?.with_context(|| format!("`{key}` is missing"))
    }

    /// A positive whole number, required unless it has a default.
    pub fn size(self, key: &str, default: Option<usize>) -> Result<usize> {
        let size = self.optional::<u32>(key)?.map(|size| size as usize).or(default);
        let size = size.with_context(|| format!("`{key}` is missing"))?;
        ensure!(size > 0, "`{key}` is 0");
        Ok(size)
    }

    /// A number of layers, heads or experts. It is bounded, since a spec may list them one by one.
    pub fn count(self, key: &str, default: Option<usize>) -> Result<usize> {
        let count = self.size(key, default)?;
        ensure!(count <= MAX_COUNT, "`{key}` is {count}, and at most {MAX_COUNT} is implemented");
        Ok(count)
    }

    /// The first of a setting's spellings that is present, or else the last.
    pub fn first_present<const N: usize>(self, keys: [&str; N]) -> &str {
        keys.into_iter().find(|key| self.section(key).is_some()).unwrap_or(keys[N - 1])
    }

    /// For each layer, whether `layer_types` gives it the `special` kind, under any of its names, and not full
    /// attention.
    pub fn layers_of(
        self,
        special: &[&str],
        layers: usize,
        default: impl Fn(usize) -> bool,
    ) -> Result<Vec<bool>> {
        let kinds: Option<Vec<String>> = self.per_layer("layer_types", layers)?;
        let is_special = |index: usize| match kinds.as_ref().map(|kinds| kinds[index].as_str()) {
            None => Ok(default(index)),
            Some("attention" | "full_attention") => Ok(false),
            Some(kind) if special.contains(&kind) => Ok(true),
            Some(other) => {
                bail!("`layer_types` has {other} layers, which are not implemented for this architecture")
            }
        };
        (0..layers).map(is_special).collect()
    }

    /// Reads a list of the layers' kinds, which may also be a string with a letter for each.
    pub fn layer_kinds(self, key: &str) -> Result<Option<Vec<String>>> {
        match self.0[key].as_str() {
            Some(letters) => Ok(Some(letters.chars().map(String::from).collect())),
            None => self.optional(key),
        }
    }

    /// Refuses any other value of a setting that is present.
    pub fn require_value(self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        let implemented = implemented.into();
        let value = self.section(key).map(|value| value.0);
        let is_same = |value: &Value| {
            *value == implemented || value.as_f64().is_some_and(|number| implemented.as_f64() == Some(number))
        };
        ensure!(
            value.is_none_or(is_same),
            "`{key}` is {}, and only {implemented} is implemented",
            self.0[key]
        );
        Ok(())
    }

    /// Reads a list that must have an entry for each layer.
    pub fn per_layer<T: DeserializeOwned>(self, key: &str, layers: usize) -> Result<Option<Vec<T>>> {
        let list: Option<Vec<T>> = self.optional(key)?;
        ensure!(
            list.as_ref().is_none_or(|list| list.len() >= layers),
            "`{key}` has fewer than {layers} entries"
        );
        Ok(list)
    }

    /// Refuses settings that would change the arithmetic, unless they are off.
    pub fn refuse(self, keys: &[&str]) -> Result<()> {
        for key in keys {
            if let Some(Config(value)) =
                self.section(key).filter(|Config(value)| **value != false && **value != 0)
            {
                bail!("`{key}` is {value}, which is not implemented");
            }
        }
        Ok(())
    }

    pub fn activation(self, key: &str) -> Result<Activation> {
        match self.or(key, "silu".to_owned())?.as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
            other => bail!("`{key}` is {other}, which is not implemented"),
        }
    }

    /// Reads the attention heads' counts and size, with `defaults` for the keys that are absent.
    pub fn heads(self, defaults: Heads) -> Result<Heads> {
        let heads = Heads {
            query: self.count("num_attention_heads", Some(defaults.query))?,
            key_value: self.count("num_key_value_heads", Some(defaults.key_value))?,
            size: self.count("head_dim", Some(defaults.size))?,
        };
        ensure!(
            heads.query.is_multiple_of(heads.key_value),
            "`num_key_value_heads` does not divide `num_attention_heads`"
        );
        Ok(heads)
    }
}
