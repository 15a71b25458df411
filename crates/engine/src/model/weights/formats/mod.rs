//! The formats that quantised weights are stored in, each read as the kernels' narrow rows.

pub mod ggml;
mod packed;
pub mod quantisation;
pub mod safetensors;

use ibb_kernels::{Code, Layout, Number};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    /// The name that users know it by.
    pub name: &'static str,
    pub layout: Layout,
}

impl Format {
    /// Names a format of safetensors checkpoints, where many tools write the same one.
    pub fn of(layout: Layout) -> Self {
        let name = match layout.code {
            Code::Int2 => "int2",
            Code::Int3 => "int3",
            Code::Int4 => "int4",
            Code::Int5 => "int5",
            Code::Int6 => "int6",
            Code::Int8 => "int8",
            Code::Fp4 if layout.scale == Number::E8M0 => "mxfp4",
            Code::Fp4 => "nvfp4",
            Code::Fp8 => "fp8",
        };
        Self { name, layout }
    }
}
