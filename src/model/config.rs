//! Typed access to `config.json`, with errors that name the key.

use anyhow::{Context, Result, bail, ensure};
use ibb_kernels::{Activation, Heads};
use serde::de::DeserializeOwned;
use serde_json::Value;

#[derive(Clone, Copy)]
pub struct Config<'a>(pub &'a Value);

impl<'a> Config<'a> {
    /// A key that is absent or null gives `None`.
    pub fn section(self, key: &str) -> Option<Config<'a>> {
        self.0.get(key).filter(|value| !value.is_null()).map(Config)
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

    /// A per-layer list.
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

    pub fn activation(self, key: &str, default: &str) -> Result<Activation> {
        match self.or(key, default.to_owned())?.as_str() {
            "silu" | "swish" => Ok(Activation::Silu),
            "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
            other => bail!("`{key}` is {other}, which is not implemented"),
        }
    }

    /// The heads, with `defaults` for the keys that are absent.
    pub fn heads(self, defaults: Heads) -> Result<Heads> {
        let heads = Heads {
            query: self.size("num_attention_heads", Some(defaults.query))?,
            key_value: self.size("num_key_value_heads", Some(defaults.key_value))?,
            size: self.size("head_dim", Some(defaults.size))?,
        };
        ensure!(
            heads.query.is_multiple_of(heads.key_value),
            "`num_key_value_heads` does not divide `num_attention_heads`"
        );
        Ok(heads)
    }
}
