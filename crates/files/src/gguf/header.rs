//! Parses the header of one GGUF file. candle's reader is not used, since it refuses a file with MXFP4 in it.

use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::digest::sha256_hex;
use crate::input::GENERATED_BYTES;

const DEFAULT_ALIGNMENT: u64 = 32;
/// The largest vocabularies have about a million tokens, scores and merges together.
const MAX_VALUES: u64 = 1 << 23;
const MAX_DIMENSIONS: u32 = 4;
const ARRAY: u32 = 9;

pub struct Header {
    pub(super) metadata: Value,
    pub(super) tensors: Vec<(String, TensorInfo)>,
    pub(super) bytes: u64,
    pub(super) data_start: u64,
    pub(super) sha256: String,
}

pub struct TensorInfo {
    /// The slowest axis comes first, as in safetensors.
    pub shape: Vec<usize>,
    /// The number of its `ggml_type`.
    pub ggml_type: u32,
    pub offset: u64,
}

/// Keeps what it has read, for the digest.
struct Parser<R> {
    source: R,
    seen: Vec<u8>,
    values: u64,
}

impl<R: Read> Parser<R> {
    fn take(&mut self, count: u64) -> Result<&[u8]> {
        let start = self.seen.len();
        ensure!(count <= GENERATED_BYTES - start as u64, "its header is too large");
        let read = self.source.by_ref().take(count).read_to_end(&mut self.seen)?;
        ensure!(read as u64 == count, "it ends within its header");
        Ok(&self.seen[start..])
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.take(N as u64)?.try_into()?)
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn u64(&mut self) -> Result<u64> {
        self.bytes().map(u64::from_le_bytes)
    }

    fn count(&mut self) -> Result<u64> {
        let count = self.u64()?;
        self.values = self.values.saturating_add(count);
        ensure!(self.values <= MAX_VALUES, "its header has too many entries");
        Ok(count)
    }

    fn string(&mut self) -> Result<String> {
        let length = self.u64()?;
        Ok(String::from_utf8_lossy(self.take(length)?).into_owned())
    }

    fn float(value: f64) -> Value {
        // A null would pass for an absent setting.
        if value.is_finite() { value.into() } else { json!({ "__float__": value.to_string() }) }
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => Self::float(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            8 => self.string()?.into(),
            ARRAY => {
                let kind = self.u32()?;
                ensure!(kind != ARRAY, "it has an array of arrays");
                (0..self.count()?).map(|_| self.value(kind)).collect::<Result<_>>()?
            }
            10 => self.u64()?.into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => Self::float(f64::from_le_bytes(self.bytes()?)),
            other => bail!("it has a value of the unknown type {other}"),
        })
    }

    fn tensor(&mut self) -> Result<(String, TensorInfo)> {
        let name = self.string()?;
        let dimensions = self.u32()?;
        ensure!(dimensions <= MAX_DIMENSIONS, "tensor {name} has {dimensions} axes");
        let mut shape: Vec<usize> =
            (0..dimensions).map(|_| Ok(self.u64()?.try_into()?)).collect::<Result<_>>()?;
        shape.reverse();
        let values = shape.iter().try_fold(1_usize, |values, &length| values.checked_mul(length));
        ensure!(
            values.is_some_and(|values| (1..1 << 48).contains(&values)),
            "tensor {name} has shape {shape:?}"
        );
        Ok((name, TensorInfo { shape, ggml_type: self.u32()?, offset: self.u64()? }))
    }
}

impl Header {
    pub fn read(source: impl Read) -> Result<Self> {
        let mut parser = Parser { source, seen: Vec::new(), values: 0 };
        ensure!(parser.bytes()? == *b"GGUF", "it does not start with GGUF");
        let version = parser.u32()?;
        ensure!(
            matches!(version, 2 | 3),
            "its version is {version}, and only 2 and 3 in little-endian are read"
        );
        let tensor_count = parser.count()?;
        let mut metadata = Map::new();
        for _ in 0..parser.count()? {
            let key = parser.string()?;
            let kind = parser.u32()?;
            let value = parser.value(kind).with_context(|| format!("at the key {key:.100}"))?;
            metadata.insert(key, value);
        }
        let tensors = (0..tensor_count).map(|_| parser.tensor()).collect::<Result<_>>()?;
        let alignment =
            metadata.get("general.alignment").and_then(Value::as_u64).unwrap_or(DEFAULT_ALIGNMENT);
        ensure!(alignment.is_power_of_two(), "`general.alignment` is {alignment}");
        let bytes = parser.seen.len() as u64;
        Ok(Self {
            metadata: metadata.into(),
            tensors,
            bytes,
            data_start: bytes.next_multiple_of(alignment),
            sha256: sha256_hex(&parser.seen),
        })
    }
}
