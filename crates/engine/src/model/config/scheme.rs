//! What a checkpoint's `quantization_config` says. Its tensors tell their own formats, so this serves to refuse
//! a format before its download, to settle what tensors leave open, and to predict their sizes.

use anyhow::{Context, Result, bail, ensure};
use ibb_kernels::{Code, Number, Offset};
use serde_json::Value;

use super::reader::Config;

const REMEDY: &str = "use the model's bf16 checkpoint, with --quantize if it would not fit, or one of the formats in docs/quantised.md";
/// The class that stands for all of a model's matrices in a list of targets.
pub const EVERY_MATRIX: &str = "Linear";

/// The tool whose way of packing integers a checkpoint has.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Packer {
    /// The checkpoint has no integers.
    #[default]
    None,
    Awq,
    /// The first version of the format stores each zero point less one.
    Gptq {
        is_first_version: bool,
    },
    CompressedTensors,
}

/// The format of the modules that match one of `targets`.
#[derive(Clone, Debug)]
pub struct Rule {
    pub targets: Vec<String>,
    pub code: Code,
    /// The rows and the inputs that one scale covers, unless it covers whole rows.
    pub block: Option<[usize; 2]>,
    pub scale: Number,
    pub offset: Offset,
}

#[derive(Clone, Debug, Default)]
pub struct Scheme {
    pub packer: Packer,
    pub rules: Vec<Rule>,
    /// Patterns of the modules that are not quantised.
    pub ignored: Vec<String>,
    /// Whether the makers' kernels would quantise these too.
    pub quantises_activations: bool,
    pub quantises_cache: bool,
}

impl Rule {
    fn new(code: Code, block: Option<[usize; 2]>, scale: Number) -> Self {
        Self { targets: vec![EVERY_MATRIX.to_owned()], code, block, scale, offset: Offset::Symmetric }
    }

    fn nvfp4() -> Self {
        Self::new(Code::Fp4, Some([1, 16]), Number::E4M3)
    }

    fn mxfp4() -> Self {
        Self::new(Code::Fp4, Some([1, 32]), Number::E8M0)
    }
}

pub fn integer_code(bits: usize) -> Option<Code> {
    Code::ALL.into_iter().find(|code| code.bits() == bits && !matches!(code, Code::Fp4 | Code::Fp8))
}

fn integers(config: Config, key: &str) -> Result<Code> {
    let bits = config.size(key, None)?;
    integer_code(bits).with_context(|| format!("`{key}` is {bits}, which is not implemented"))
}

/// A group size of -1 stands for whole rows.
fn group_of(config: Config, default: i64) -> Result<Option<[usize; 2]>> {
    let size = u32::try_from(config.or("group_size", default)?).ok().filter(|&size| size > 0);
    Ok(size.map(|size| [1, size as usize]))
}

fn block_of(config: Config, key: &str) -> Result<Option<[usize; 2]>> {
    let block: Option<[u32; 2]> = config.optional(key)?;
    ensure!(block.is_none_or(|block| !block.contains(&0)), "`{key}` has a 0");
    Ok(block.map(|block| block.map(|side| side as usize)))
}

fn one_of(config: Config, key: &str, implemented: &[&str]) -> Result<String> {
    let value = config.or(key, implemented[0].to_owned())?.to_lowercase();
    ensure!(implemented.contains(&value.as_str()), "`{key}` is {value}, which is not implemented");
    Ok(value)
}

/// Refuses sections that would change the weights or the arithmetic, unless they are empty.
fn refuse_sections(config: Config, keys: &[&str]) -> Result<()> {
    let is_set = |key: &&&str| config.0[**key].as_object().is_some_and(|section| !section.is_empty());
    keys.iter().find(is_set).map_or(Ok(()), |key| bail!("`{key}` is set, which is not implemented"))
}

impl Scheme {
    /// `config` is a `quantization_config`, or the `quantization` of ModelOpt's own file.
    pub fn read(config: Config) -> Result<Self> {
        let unnamed = if config.0.get("quant_algo").is_some() { "modelopt" } else { "an unnamed method" };
        let method = config.or("quant_method", unnamed.to_owned())?;
        let mut scheme = Self::default();
        let read = match method.to_lowercase().as_str() {
            "fp8" | "fbgemm_fp8" => scheme.fp8(config),
            "mxfp4" => {
                scheme.rules.push(Rule { targets: vec!["experts".to_owned()], ..Rule::mxfp4() });
                Ok(())
            }
            "awq" => scheme.awq(config),
            "gptq" => scheme.gptq(config),
            "compressed-tensors" | "compressed_tensors" => scheme.compressed_tensors(config),
            "modelopt" | "modelopt_fp4" | "modelopt_mixed" => scheme.model_opt(config),
            _ => bail!("the weights are quantised with {method}, which is not read; {REMEDY}"),
        };
        if let Err(cause) = read {
            bail!("the weights are quantised with {method}, but {cause:#}; {REMEDY}");
        }
        for key in ["modules_to_not_convert", "ignore", "exclude_modules", "ignored_layers"] {
            scheme.ignored.extend(config.or(key, Vec::new())?);
        }
        scheme.read_cache(config);
        Ok(scheme)
    }

    /// Notes a quantised KV cache, which ModelOpt may name in its own file alone.
    pub fn read_cache(&mut self, config: Config) {
        self.quantises_cache |=
            ["kv_cache_scheme", "kv_cache_quant_algo"].iter().any(|key| config.section(key).is_some());
    }

    fn fp8(&mut self, config: Config) -> Result<()> {
        one_of(config, "fmt", &["e4m3", "float8_e4m3fn"])?;
        self.rules.push(Rule::new(Code::Fp8, block_of(config, "weight_block_size")?, Number::F32));
        self.quantises_activations = true;
        Ok(())
    }

    fn zero_point_rule(&mut self, code: Code, config: Config) -> Result<()> {
        let rule = Rule::new(code, group_of(config, 128)?, Number::F16);
        self.rules.push(Rule { offset: Offset::ZeroPoint, ..rule });
        Ok(())
    }

    fn awq(&mut self, config: Config) -> Result<()> {
        config.require_value("bits", 4)?;
        one_of(config, config.first_present(["format", "version"]), &["gemm"])?;
        ensure!(config.0["backend"] != "llm-awq", "`backend` is llm-awq, which is not implemented");
        self.packer = Packer::Awq;
        self.zero_point_rule(Code::Int4, config)
    }

    fn gptq(&mut self, config: Config) -> Result<()> {
        config.refuse(&["is_marlin_format"])?;
        refuse_sections(config, &["adapter"])?;
        one_of(config, "pack_dtype", &["int32"])?;
        let version =
            one_of(config, config.first_present(["checkpoint_format", "format"]), &["gptq", "gptq_v2"])?;
        self.packer = Packer::Gptq { is_first_version: version == "gptq" };
        self.zero_point_rule(integers(config, "bits")?, config)?;
        if config.or("lm_head", false)? {
            self.rules[0].targets.push("lm_head".to_owned());
        }
        Ok(())
    }

    fn compressed_tensors(&mut self, config: Config) -> Result<()> {
        const FORMATS: [&str; 8] = [
            "pack-quantized",
            "int-quantized",
            "float-quantized",
            "naive-quantized",
            "nvfp4-pack-quantized",
            "mxfp4-pack-quantized",
            "mxfp8-quantized",
            "mixed-precision",
        ];
        refuse_sections(config, &["transform_config", "moe_sparsity_config"])?;
        one_of(Config(&config.0["sparsity_config"]), "format", &["dense"]).context("in `sparsity_config`")?;
        self.packer = Packer::CompressedTensors;
        for (name, group) in config.0["config_groups"].as_object().into_iter().flatten() {
            let group = Config(group);
            ensure!(group.0.is_object(), "the group {name} only names a preset");
            self.quantises_activations |= group.section("input_activations").is_some();
            let Some(weights) = group.section("weights") else { continue };
            one_of(if group.section("format").is_some() { group } else { config }, "format", &FORMATS)?;
            let block = block_of(weights, "block_structure")?.or(group_of(weights, -1)?);
            let bits = weights.size("num_bits", Some(8))?;
            let rule = match (one_of(weights, "type", &["int", "float"])?.as_str(), bits, block) {
                ("int", ..) => Rule::new(integers(weights, "num_bits")?, block, Number::Bf16),
                (_, 8, _) => Rule::new(Code::Fp8, block, Number::Bf16),
                (_, 4, Some([1, 16])) => Rule::nvfp4(),
                (_, 4, Some([1, 32])) => Rule::mxfp4(),
                _ => bail!("the group {name} has floats of {bits} bits in a form that is not implemented"),
            };
            let is_symmetric = weights.or("symmetric", true)?;
            ensure!(
                is_symmetric || integer_code(bits) == Some(rule.code),
                "the group {name} has floats with zero points, which are not implemented"
            );
            let offset = if is_symmetric { Offset::Symmetric } else { Offset::ZeroPoint };
            self.rules.push(Rule { targets: group.or("targets", Vec::new())?, offset, ..rule });
        }
        Ok(())
    }

    fn model_opt(&mut self, config: Config) -> Result<()> {
        let mut add = |algorithm: &Value, target: &str| {
            let (rule, has_activations) = match algorithm.as_str() {
                None => return Ok(()),
                Some("FP8" | "FP8_PER_CHANNEL_PER_TOKEN") => (Rule::new(Code::Fp8, None, Number::F32), true),
                Some("FP8_PB_WO") => (Rule::new(Code::Fp8, Some([128, 128]), Number::F32), false),
                Some(name @ ("NVFP4" | "W4A16_NVFP4")) => (Rule::nvfp4(), name == "NVFP4"),
                Some(other) => bail!("`quant_algo` is {other}, which is not implemented"),
            };
            self.quantises_activations |= has_activations;
            self.rules.push(Rule { targets: vec![target.to_owned()], ..rule });
            Ok(())
        };
        if config.0["quant_algo"] != "MIXED_PRECISION" {
            return add(&config.0["quant_algo"], EVERY_MATRIX);
        }
        let mut layers = config.0["quantized_layers"].as_object().into_iter().flatten();
        layers.try_for_each(|(module, layer)| add(&layer["quant_algo"], module))
    }
}
