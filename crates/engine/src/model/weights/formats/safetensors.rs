//! Recognises a quantised matrix of a safetensors checkpoint by its tensors' names, types and shapes.

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use ibb_kernels::{Code, Layout, Number, Offset};
use safetensors::Dtype;

use super::Format;
use super::packed::{Codes, PackedMatrix, transposed, unpack};
use crate::model::config::scheme::{Packer, Scheme, integer_code};
use crate::model::weights::shards::Safetensors;
use crate::model::weights::stored_matrix::StoredMatrix;

const SCALES: [&str; 4] = ["_scale_inv", "_scale", "_weight_scale", "_scales"];
const MXFP4_GROUP: usize = 32;
const NVFP4_GROUP: usize = 16;
/// The nibble of a word in which AWQ keeps each of eight consecutive outputs.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// The names under which a matrix's codes may be stored.
pub fn code_names(name: &str) -> [String; 4] {
    let module = name.strip_suffix(".weight").unwrap_or(name);
    [name.to_owned(), format!("{name}_packed"), format!("{name}_blocks"), format!("{module}.qweight")]
}

/// A matrix that is looked for, perhaps as one expert of a stack.
pub struct Wanted<'a> {
    pub files: &'a Safetensors,
    pub scheme: &'a Scheme,
    /// The name that it would have in bf16.
    pub name: String,
    pub shape: [usize; 2],
    /// Its index in a stack, and the stack's length.
    pub slice: Option<(usize, usize)>,
    /// Whether, unless it is packed, it has a row for each input.
    pub is_transposed: bool,
}

/// One of a matrix's tensors, or its slice of a stack.
#[derive(Clone)]
struct Part<'a> {
    files: &'a Safetensors,
    name: String,
    dtype: Dtype,
    shape: &'a [usize],
    index: usize,
}

impl Part<'_> {
    fn values(&self) -> usize {
        self.shape.iter().product()
    }

    fn length(&self) -> usize {
        self.values() * self.dtype.bitsize() / 8
    }

    fn in_file(&self) -> Result<Codes> {
        Ok(Codes::InFile(self.files.range(&self.name)?.skip(self.index * self.length())))
    }

    fn read(&self) -> Result<Vec<u8>> {
        self.files.range(&self.name)?.read_vec(self.index * self.length(), self.length())
    }

    /// Reads a matrix column by column.
    fn read_transposed(&self) -> Result<Vec<u8>> {
        Ok(transposed(&self.read()?, self.shape.last().copied().unwrap_or(1), self.dtype.bitsize() / 8))
    }

    fn expect(&self, dtype: Dtype, shape: &[usize]) -> Result<()> {
        let Self { name, dtype: found, shape: own, .. } = self;
        ensure!(*found == dtype, "tensor {name} is stored as {found:?}, and not as {dtype:?}");
        ensure!(*own == shape, "tensor {name} has shape {own:?}, but config.json implies {shape:?}");
        Ok(())
    }

    /// The format of a tensor of scales. A byte is a power of two only in the microscaling formats.
    fn number(&self, group: usize) -> Result<Number> {
        Ok(match self.dtype {
            Dtype::F32 => Number::F32,
            Dtype::F16 => Number::F16,
            Dtype::BF16 => Number::Bf16,
            Dtype::F8_E4M3 => Number::E4M3,
            Dtype::F8_E8M0 => Number::E8M0,
            Dtype::U8 if group == MXFP4_GROUP => Number::E8M0,
            other => bail!("tensor {} is stored as {other:?}, which is no format of scales", self.name),
        })
    }
}

/// How a matrix's tensors are laid out, beyond what its [`Layout`] says.
#[derive(Clone)]
struct Found<'a> {
    layout: Layout,
    rows: usize,
    rows_per_scale: usize,
    packer: Packer,
    is_transposed: bool,
    codes: Part<'a>,
    scales: Part<'a>,
    zero_points: Option<Part<'a>>,
    /// The scales' unit, and whether it divides them.
    unit: Option<(Part<'a>, bool)>,
    /// Each input's group.
    groups: Option<Part<'a>>,
}

impl<'a> Wanted<'a> {
    /// Finds a tensor and marks it as used. All of a stack's experts may share a single number.
    fn part(&self, name: &str) -> Result<Option<Part<'a>>> {
        let Some((dtype, shape)) = self.files.claim(name) else { return Ok(None) };
        let (shape, index) = match self.slice {
            Some((index, count)) if shape.first() == Some(&count) => (&shape[1..], index),
            Some((_, count)) if shape.iter().product::<usize>() > 1 => {
                bail!("tensor {name} has shape {shape:?}, but config.json implies {count} experts")
            }
            _ => (shape, 0),
        };
        Ok(Some(Part { files: self.files, name: name.to_owned(), dtype, shape, index }))
    }

    fn first_of(&self, suffixes: &[&str]) -> Result<Option<Part<'a>>> {
        suffixes
            .iter()
            .find_map(|suffix| self.part(&format!("{}{suffix}", self.name)).transpose())
            .transpose()
    }

    /// A tensor of the matrix's module.
    fn beside(&self, tensor: &str) -> Result<Option<Part<'a>>> {
        self.part(&format!("{}.{tensor}", self.name.strip_suffix(".weight").unwrap_or(&self.name)))
    }

    /// The rows and the inputs that one of these scales covers.
    fn block(&self, scales: &Part, code: Code, is_transposed: bool) -> Result<[usize; 2]> {
        let [rows, inputs] = self.shape;
        let grid = match *scales.shape {
            [down, across] | [down, 1, across, 1] if is_transposed => [across, down],
            [down, across] | [down, 1, across, 1] => [down, across],
            _ => [scales.values(), 1],
        };
        let stated = self.scheme.rules.iter().filter_map(|rule| rule.block);
        // Two scales are those of a gate and an up projection in one matrix.
        let whole_rows = [rows, 1, rows.div_ceil(2)].map(|rows| [rows, inputs]);
        // A GPTQ checkpoint may give each module a group size of its own.
        let is_implied = code == Code::Fp4 || self.scheme.packer != Packer::None;
        let implied = is_implied.then(|| [1, inputs.div_ceil(grid[1].max(1))]);
        let mut blocks = stated.chain(whole_rows).chain(implied);
        let block = blocks.find(|block| [rows.div_ceil(block[0]), inputs.div_ceil(block[1])] == grid);
        let block = block.with_context(|| {
            format!("tensor {} does not divide {} as config.json says", scales.name, self.name)
        })?;
        Ok([block[0], block[1].min(inputs)])
    }

    fn with_scales(
        &self,
        codes: Part<'a>,
        code: Code,
        scales: Option<Part<'a>>,
        is_transposed: bool,
    ) -> Result<Found<'a>> {
        let scales = scales.with_context(|| {
            format!(
                "tensor {} is stored as {:?}, but has no scales; use the model's bf16 checkpoint",
                codes.name, codes.dtype
            )
        })?;
        let [rows, inputs] = self.shape;
        let [rows_per_scale, group] = self.block(&scales, code, is_transposed)?;
        let scale = scales.number(group)?;
        Ok(Found {
            layout: Layout { inputs, code, group, scale, offset: Offset::Symmetric, block: None },
            rows,
            rows_per_scale,
            packer: self.scheme.packer,
            is_transposed,
            codes,
            scales,
            zero_points: None,
            unit: None,
            groups: None,
        })
    }

    /// FP8, or signed integers, with a byte for each weight.
    fn bytes(&self, codes: Part<'a>, code: Code) -> Result<Found<'a>> {
        let [rows, inputs] = self.shape;
        codes.expect(codes.dtype, &if self.is_transposed { [inputs, rows] } else { [rows, inputs] })?;
        self.with_scales(codes, code, self.first_of(&SCALES)?, self.is_transposed)
    }

    fn fp4(&self, codes: Part<'a>) -> Result<Found<'a>> {
        let [rows, inputs] = self.shape;
        ensure!(
            inputs.is_multiple_of(NVFP4_GROUP),
            "tensor {} cannot hold rows of {inputs} values",
            codes.name
        );
        match codes.shape {
            [_, _, _] => codes.expect(Dtype::U8, &[rows, inputs / MXFP4_GROUP, MXFP4_GROUP / 2])?,
            _ => codes.expect(Dtype::U8, &[rows, inputs / 2])?,
        }
        let mut found = self.with_scales(codes, Code::Fp4, self.first_of(&SCALES)?, false)?;
        let divisor = self.first_of(&["_global_scale"])?.map(|unit| (unit, true));
        found.unit = divisor.or(self.first_of(&["_scale_2", "_weight_scale_2"])?.map(|unit| (unit, false)));
        if let Some((unit, _)) = &found.unit {
            found.files().dtype(&unit.name)?;
            ensure!(rows.is_multiple_of(unit.values()), "tensor {} has shape {:?}", unit.name, unit.shape);
            found.layout.block = Some(inputs);
        }
        ensure!(
            found.unit.is_some() || found.layout.scale != Number::E4M3,
            "tensor {} is NVFP4, but has no global scale",
            found.codes.name
        );
        Ok(found)
    }

    /// The integer code of which a row takes this many words.
    fn code_in(&self, codes: &Part, words: Option<&usize>) -> Result<Code> {
        let inputs = self.shape[1];
        let fits = |code: &Code| Some(&(inputs * code.bits()).div_ceil(32)) == words;
        (2..=8).filter_map(integer_code).find(fits).with_context(|| {
            format!(
                "tensor {} has shape {:?}, but config.json implies rows of {inputs}",
                codes.name, codes.shape
            )
        })
    }

    /// compressed-tensors' integers, in words or in bytes.
    fn compressed_integers(&self, codes: Part<'a>) -> Result<Found<'a>> {
        let rows = self.shape[0];
        let mut found = if codes.dtype == Dtype::I8 {
            self.bytes(codes, Code::Int8)?
        } else {
            let code = self.code_in(&codes, codes.shape.last())?;
            codes.expect(Dtype::I32, &[rows, (self.shape[1] * code.bits()).div_ceil(32)])?;
            self.with_scales(codes, code, self.first_of(&SCALES)?, false)?
        };
        found.zero_points = self.first_of(&["_zero_point"])?;
        found.groups = self.first_of(&["_g_idx"])?;
        match &found.zero_points {
            Some(zeros) if zeros.dtype == Dtype::I8 => zeros.expect(Dtype::I8, found.scales.shape)?,
            Some(zeros) => {
                zeros.expect(
                    Dtype::I32,
                    &[(rows * found.layout.code.bits()).div_ceil(32), found.layout.groups()],
                )?;
                found.scales.expect(found.scales.dtype, &[rows, found.layout.groups()])?;
            }
            None => {}
        }
        Ok(found)
    }

    /// AWQ and GPTQ keep every tensor with a column for each output.
    fn awq_or_gptq(&self, codes: Part<'a>) -> Result<Found<'a>> {
        let [rows, inputs] = self.shape;
        let code = match self.scheme.packer {
            Packer::Awq => {
                ensure!(
                    rows.is_multiple_of(8) && inputs.is_multiple_of(2),
                    "tensor {} cannot be packed",
                    codes.name
                );
                codes.expect(Dtype::I32, &[inputs, rows / 8]).map(|()| Code::Int4)?
            }
            Packer::Gptq { .. } => {
                let code = self.code_in(&codes, codes.shape.first())?;
                codes.expect(Dtype::I32, &[(inputs * code.bits()).div_ceil(32), rows]).map(|()| code)?
            }
            _ => bail!(
                "config.json does not say how tensor {} is packed; add its `quantization_config`",
                codes.name
            ),
        };
        let mut found = self.with_scales(codes, code, self.beside("scales")?, true)?;
        let groups = found.layout.groups();
        found.scales.expect(found.scales.dtype, &[groups, rows])?;
        let zeros =
            self.beside("qzeros")?.with_context(|| format!("tensor {} has no qzeros", found.codes.name))?;
        zeros.expect(Dtype::I32, &[groups, (rows * code.bits()).div_ceil(32)])?;
        found.zero_points = Some(zeros);
        found.groups = self.beside("g_idx")?;
        Ok(found)
    }

    /// Returns `None` if the matrix is stored as plain floats, or not at all.
    pub fn find(&self) -> Result<Option<StoredMatrix<'a>>> {
        let names = code_names(&self.name);
        let Some(codes) = names.iter().find_map(|name| self.part(name).transpose()).transpose()? else {
            return Ok(None);
        };
        let has_integers = self.scheme.packer == Packer::CompressedTensors;
        let mut found = match codes.dtype {
            _ if codes.name == names[3] => self.awq_or_gptq(codes)?,
            Dtype::F8_E4M3 => self.bytes(codes, Code::Fp8)?,
            Dtype::U8 => self.fp4(codes)?,
            Dtype::I8 | Dtype::I32 if has_integers => self.compressed_integers(codes)?,
            _ if codes.name == self.name => return Ok(None),
            other => bail!("tensor {} is stored as {other:?}; use the model's bf16 checkpoint", codes.name),
        };
        if found.zero_points.is_some() {
            found.layout.offset = Offset::ZeroPoint;
        }
        if let Some(groups) = &found.groups {
            groups.expect(Dtype::I32, &[self.shape[1]])?;
        }
        Ok(Some(StoredMatrix::narrow(self.shape[0], Format::of(found.layout), move || {
            Ok(Box::new(found.open()?))
        })))
    }
}

impl Found<'_> {
    fn files(&self) -> &Safetensors {
        self.codes.files
    }

    /// Turns AWQ's words of eight outputs into bytes of two inputs, with a row for each output.
    fn awq_codes(&self) -> Result<Vec<u8>> {
        let words = self.codes.read_transposed()?;
        let inputs = self.layout.inputs;
        let mut codes = Vec::with_capacity(words.len());
        for words in words.as_chunks().0.chunks(inputs) {
            for nibble in AWQ_NIBBLES {
                let code = |word: [u8; 4]| (u32::from_le_bytes(word) >> (4 * nibble)) as u8 & 15;
                codes.extend(words.as_chunks().0.iter().map(|&[low, high]| code(low) | code(high) << 4));
            }
        }
        Ok(codes)
    }

    /// The zero point of each scale, as an unsigned code.
    fn zero_points(&self, part: &Part) -> Result<Vec<u8>> {
        let bits = self.layout.code.bits();
        let mask = u8::MAX >> (8 - bits);
        if part.dtype == Dtype::I8 {
            return Ok(part
                .read()?
                .into_iter()
                .map(|zero| zero.wrapping_add(1 << (bits - 1)) & mask)
                .collect());
        }
        let packed = if self.is_transposed { part.read()? } else { part.read_transposed()? };
        let mut zeros = vec![0; self.layout.groups() * self.rows];
        for (zeros, packed) in
            zeros.chunks_mut(self.rows).zip(packed.chunks(packed.len() / self.layout.groups()))
        {
            unpack(packed, bits, zeros);
        }
        match self.packer {
            Packer::Awq => {
                zeros
                    .as_chunks_mut::<8>()
                    .0
                    .iter_mut()
                    .for_each(|word| *word = AWQ_NIBBLES.map(|nibble| word[nibble]));
            }
            Packer::Gptq { is_first_version: true } => {
                zeros.iter_mut().for_each(|zero| *zero = zero.wrapping_add(1) & mask);
            }
            _ => {}
        }
        Ok(transposed(&zeros, self.rows, 1))
    }

    /// Sorts the inputs by their groups, unless they are in that order.
    fn input_order(&self, part: &Part) -> Result<Option<Vec<u32>>> {
        let groups = Vec::from_iter(part.read()?.as_chunks().0.iter().copied().map(i32::from_le_bytes));
        // compressed-tensors leaves an order that it never set as -1.
        if groups.iter().all(|&group| group == -1) {
            return Ok(None);
        }
        let mut order = Vec::from_iter(0..groups.len() as u32);
        order.sort_by_key(|&input| groups[input as usize]);
        let is_in_place =
            |(column, &input): (usize, &u32)| groups[input as usize] as usize == column / self.layout.group;
        ensure!(
            order.iter().enumerate().all(is_in_place),
            "tensor {} does not put {} inputs in each group",
            part.name,
            self.layout.group
        );
        Ok((!order.is_sorted()).then_some(order))
    }

    fn units(&self, (part, divides): &(Part, bool)) -> Result<Vec<f32>> {
        let all: Vec<f32> = self.files().load(&part.name)?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
        let own = all[part.index * part.values()..][..part.values()].iter();
        Ok(own.map(|&unit| if *divides { unit.recip() } else { unit }).collect())
    }

    fn open(&self) -> Result<PackedMatrix> {
        let codes = match self.packer {
            _ if !self.is_transposed => self.codes.in_file()?,
            Packer::Awq => Codes::InMemory(self.awq_codes()?),
            _ => Codes::InMemory(self.codes.read_transposed()?),
        };
        Ok(PackedMatrix {
            name: self.codes.name.clone(),
            layout: self.layout,
            rows: self.rows,
            codes,
            row_bytes: self.codes.length() / self.rows,
            is_signed: self.codes.dtype == Dtype::I8,
            scales: if self.is_transposed { self.scales.read_transposed()? } else { self.scales.read()? },
            rows_per_scale: self.rows_per_scale,
            zero_points: self.zero_points.as_ref().map_or(Ok(Vec::new()), |part| self.zero_points(part))?,
            units: self.unit.as_ref().map_or(Ok(Vec::new()), |unit| self.units(unit))?,
            input_order: self.groups.as_ref().map_or(Ok(None), |part| self.input_order(part))?,
        })
    }
}
