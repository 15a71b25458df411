//! Parsers for flags' values, which check what they can without touching the system.

use clap::builder::{PossibleValuesParser, TypedValueParser};
use ibb_engine::devices::{Datasheet, Gpus, MAX_DEVICES};
use ibb_engine::model::Quantisation;
use ibb_results::record::Shard;

pub fn positive(text: &str) -> Result<usize, String> {
    let number = text.parse::<u32>().ok().filter(|&number| number > 0);
    number.map(|number| number as usize).ok_or_else(|| "give a whole number of 1 or more".to_owned())
}

pub fn temperature(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|value| (0.0..=100.0).contains(value))
        .ok_or_else(|| "give a number from 0 to 100".to_owned())
}

pub fn share(text: &str) -> Result<f64, String> {
    text.parse()
        .ok()
        .filter(|&value| value > 0.0 && value <= 1.0)
        .ok_or_else(|| "give a number above 0 and at most 1".to_owned())
}

pub fn percentage(text: &str) -> Result<f64, String> {
    let value = text.trim_end_matches('%').parse().ok().filter(|value| (0.0..=100.0).contains(value));
    value.ok_or_else(|| "give a percentage from 0 to 100".to_owned())
}

pub fn shard(text: &str) -> Result<Shard, String> {
    text.split_once('/')
        .and_then(|(index, count)| Some(Shard { index: index.parse().ok()?, count: count.parse().ok()? }))
        .filter(|shard| shard.is_valid())
        .ok_or_else(|| format!("give I/N, such as 2/8, with I from 1 to N and N at most {}", u16::MAX))
}

const FORMATS: [Quantisation; 2] = [Quantisation::Q8_0, Quantisation::Q4K];

pub fn quantisation_named(name: &str) -> Option<Quantisation> {
    FORMATS.into_iter().find(|format| format.name() == name)
}

pub fn quantisation() -> impl TypedValueParser<Value = Quantisation> {
    PossibleValuesParser::new(FORMATS.map(Quantisation::name))
        .try_map(|name| quantisation_named(&name).ok_or("there is no such format"))
}

/// `2GiB` and `2G` are powers of two, `2GB` is a power of ten, and a bare number is bytes.
pub fn bytes(text: &str) -> Result<usize, String> {
    let text = text.to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let factor = match unit.as_bytes() {
        [] | b"b" => Some(1.0),
        [prefix, rest @ ..] => {
            b"kmgt".iter().position(|known| known == prefix).and_then(|power| match rest {
                [] | b"ib" => Some(1024_f64.powi(power as i32 + 1)),
                b"b" => Some(1000_f64.powi(power as i32 + 1)),
                _ => None,
            })
        }
    };
    let bytes = number.trim().parse::<f64>().ok().zip(factor).map(|(number, factor)| number * factor);
    bytes
        .filter(|&bytes| bytes >= 1.0)
        .map(|bytes| bytes as usize)
        .ok_or_else(|| "give a size such as 512MiB or 2GiB".to_owned())
}

/// A GPU's name or size, after an optional count such as `2x`.
pub fn gpus(text: &str) -> Result<Gpus, String> {
    let is_count = |count: &str| count.trim().bytes().all(|byte| byte.is_ascii_digit());
    let (count, kind) =
        text.split_once(['x', 'X', '×', '*']).filter(|(count, _)| is_count(count)).unwrap_or(("1", text));
    let count = count.trim().parse().ok().filter(|count| (1..=MAX_DEVICES).contains(count));
    let count = count.ok_or_else(|| format!("give a count from 1 to {MAX_DEVICES} before the x"))?;
    if let Some(datasheet) = Datasheet::named(kind) {
        return Ok(Gpus { count, datasheet, size: None });
    }
    let size = bytes(kind.trim()).ok().filter(|size| (1 << 30..=1 << 42).contains(size)).ok_or_else(|| {
        format!(
            "give each GPU's memory, from 1GiB to 4TiB, as in 8x80GiB, or one of these names, as in 2xL40S: {}. GPUs from before the A100, such as the T4 and V100, cannot be used",
            Datasheet::all_names().join(", ")
        )
    })?;
    Ok(Gpus { count, datasheet: Datasheet::nearest(size), size: Some(size) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gpus_are_a_count_and_a_name_or_a_size() {
        for (text, count, name, size) in [
            ("2xL40S", 2, "L40S", None),
            ("H100", 1, "H100", None),
            ("1xa100-40gb", 1, "A100-40GB", None),
            ("4 X rtx 4090", 4, "RTX-4090", None),
            ("RTX3090", 1, "RTX-3090", None),
            ("8x80GiB", 8, "H100", Some(80 << 30)),
            ("2×48g", 2, "L40S", Some(48 << 30)),
        ] {
            let parsed = gpus(text).unwrap();
            assert_eq!((parsed.count, &*parsed.datasheet.full_name(), parsed.size), (count, name, size));
        }
        for text in ["", "x", "2x", "0xH100", "65xH100", "-1xH100", "2x80", "2xT4", "1x9999TiB", "2x2xH100"] {
            assert!(gpus(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        for (text, expected) in
            [("2GiB", 2 << 30), ("1.5 mib", 3 << 19), ("3G", 3 << 30), ("2GB", 2_000_000_000), ("77", 77)]
        {
            assert_eq!(bytes(text), Ok(expected));
        }
        for text in ["", "GiB", "-1GiB", "0", "2XiB", "2Gi", "nan", "२GiB"] {
            assert!(bytes(text).is_err(), "{text}");
        }
    }
}
