//! One tensor in an open file, any rows of which can be read on any thread. The file is not mapped: a mapped
//! file that is cut short, as `cp` does before it writes, kills the process.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device, Tensor};
use half::bf16;
use half::slice::HalfFloatSliceExt;
use ibb_kernels::HostMatrix;

use super::tensors::StackSlice;

/// The bytes of a file from an offset on.
pub struct FileRange {
    path: PathBuf,
    file: File,
    start: u64,
}

/// A tensor of plain floats.
pub struct FileTensor {
    bytes: FileRange,
    dtype: DType,
    shape: Vec<usize>,
}

#[cfg(unix)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, offset)
}

#[cfg(windows)]
fn read_exact_at(file: &File, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let read = std::os::windows::fs::FileExt::seek_read(file, bytes, offset)?;
    if read == bytes.len() { Ok(()) } else { Err(io::ErrorKind::UnexpectedEof.into()) }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

impl FileRange {
    pub fn open(path: &Path, start: u64) -> Result<Self> {
        let file = File::open(path).with_context(|| cannot_read(path))?;
        Ok(Self { path: path.to_owned(), file, start })
    }

    pub fn skip(self, bytes: usize) -> Self {
        Self { start: self.start + bytes as u64, ..self }
    }

    fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        read_exact_at(&self.file, bytes, self.start + offset as u64).with_context(|| cannot_read(&self.path))
    }

    pub fn read_vec(&self, offset: usize, length: usize) -> Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.read(offset, &mut bytes).map(|()| bytes)
    }
}

impl FileTensor {
    pub fn new(bytes: FileRange, dtype: DType, shape: &[usize]) -> Self {
        Self { bytes, dtype, shape: shape.to_vec() }
    }

    /// Narrows the tensor to one index of its first axis.
    pub fn slice(self, index: usize) -> Result<Self> {
        ensure!(self.shape.first() > Some(&index), "a tensor of shape {:?} has no slice {index}", self.shape);
        let offset = self.offset(index);
        Ok(Self::new(self.bytes.skip(offset), self.dtype, &self.shape[1..]))
    }

    /// Gives the tensor, or one expert of it, with a row for each output.
    pub fn matrix(self, slice: Option<StackSlice>) -> Result<Box<dyn HostMatrix>> {
        Ok(match slice {
            None => Box::new(self),
            Some(StackSlice { index, is_transposed: false, .. }) => Box::new(self.slice(index)?),
            Some(StackSlice { index, .. }) => Box::new(self.slice(index)?.load()?.t()?),
        })
    }

    pub fn load(&self) -> Result<Tensor> {
        self.read_tensor(0, &self.shape)
    }

    pub fn floats(&self) -> Result<Vec<f32>> {
        Ok(self.load()?.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?)
    }

    /// Where an index of the first axis starts.
    fn offset(&self, index: usize) -> usize {
        index * self.shape[1..].iter().product::<usize>() * self.dtype.size_in_bytes()
    }

    fn read_tensor(&self, offset: usize, shape: &[usize]) -> Result<Tensor> {
        let count: usize = shape.iter().product();
        // The usual format is read in place, since an embedding may take gigabytes.
        if self.dtype == DType::BF16 {
            let mut values = vec![bf16::ZERO; count];
            self.bytes.read(offset, bytemuck::cast_slice_mut(values.reinterpret_cast_mut()))?;
            return Ok(Tensor::from_vec(values, shape, &Device::Cpu)?);
        }
        let raw = self.bytes.read_vec(offset, count * self.dtype.size_in_bytes())?;
        Ok(Tensor::from_raw_buffer(&raw, self.dtype, shape, &Device::Cpu)?)
    }

    /// Reads as many rows from `first` on as have that many values.
    fn rows(&self, first: usize, values: usize) -> Result<Tensor> {
        let (_, columns) = self.dims2()?;
        self.read_tensor(self.offset(first), &[values / columns, columns])
    }
}

impl HostMatrix for FileTensor {
    fn dims2(&self) -> Result<(usize, usize)> {
        let [rows, columns] = self.shape[..] else {
            bail!("a tensor of shape {:?} is no matrix", self.shape)
        };
        Ok((rows, columns))
    }

    fn read_f32(&self, first: usize, out: &mut [f32]) -> Result<()> {
        self.rows(first, out.len())?.read_f32(0, out)
    }

    fn read_bf16(&self, first: usize, out: &mut [bf16]) -> Result<()> {
        if self.dtype == DType::BF16 {
            return self.bytes.read(self.offset(first), bytemuck::cast_slice_mut(out.reinterpret_cast_mut()));
        }
        self.rows(first, out.len())?.read_bf16(0, out)
    }
}
