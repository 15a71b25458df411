//! The ways in which each operation can be done, from the fastest to the most widely proven.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A group of kernels that is tested, and falls back to another route, as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    Matmul,
    /// Embedding lookup, row selection, biases and scaling.
    Elementwise,
    Norms,
    Gating,
    /// RoPE and the write to the KV cache.
    Rope,
    Attention,
    /// Latent attention, the write to its cache and its matmuls by head.
    LatentAttention,
    /// The indexer of sparse attention.
    Indexer,
    Recurrence,
    Moe,
    /// Dense matmuls and embeddings with narrow weights.
    Dequantize,
    Sampling,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Route {
    Cublas,
    TensorCore,
    /// Our kernel without assembly.
    Plain,
    /// candle's operations, on the same device.
    Portable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Routes([Route; Operation::ALL.len()]);

impl Operation {
    pub const ALL: [Self; 12] = [
        Self::Matmul,
        Self::Elementwise,
        Self::Norms,
        Self::Gating,
        Self::Rope,
        Self::Attention,
        Self::LatentAttention,
        Self::Indexer,
        Self::Recurrence,
        Self::Moe,
        Self::Dequantize,
        Self::Sampling,
    ];

    /// Lists the operation's routes in the order in which they are tried.
    pub fn routes(self) -> &'static [Route] {
        const ALL: &[Route] = &[Route::Cublas, Route::TensorCore, Route::Plain, Route::Portable];
        match self {
            Self::Matmul => ALL,
            Self::Attention | Self::LatentAttention | Self::Indexer | Self::Moe | Self::Dequantize => {
                &ALL[1..]
            }
            Self::Elementwise
            | Self::Norms
            | Self::Gating
            | Self::Rope
            | Self::Recurrence
            | Self::Sampling => &ALL[2..],
        }
    }

    /// Whether a row's bits can be the same in any batch. candle gives cuBLAS the batch's own shapes.
    pub fn can_be_exact(self, route: Route) -> bool {
        route != Route::Portable
            || !matches!(
                self,
                Self::Matmul | Self::Attention | Self::LatentAttention | Self::Indexer | Self::Moe
            )
    }
}

impl Routes {
    pub const PORTABLE: Self = Self([Route::Portable; Operation::ALL.len()]);

    pub fn fastest() -> Self {
        Self(Operation::ALL.map(|operation| operation.routes()[0]))
    }

    pub fn of(&self, operation: Operation) -> Route {
        self.0[operation as usize]
    }

    pub fn with(mut self, operation: Operation, route: Route) -> Self {
        self.0[operation as usize] = route;
        self
    }

    /// The operation's next route, if it has one.
    pub fn after(&self, operation: Operation) -> Option<Route> {
        operation.routes().iter().copied().skip_while(|&route| route != self.of(operation)).nth(1)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        // Run records and the self-test's messages use these words, so they must not change.
        formatter.pad(match self {
            Self::Matmul => "products",
            Self::Elementwise => "rows",
            Self::Norms => "norms",
            Self::Gating => "gating",
            Self::Rope => "rope",
            Self::Attention => "attention",
            Self::LatentAttention => "latent-attention",
            Self::Indexer => "indexer",
            Self::Recurrence => "recurrence",
            Self::Moe => "experts",
            Self::Dequantize => "widening",
            Self::Sampling => "sampling",
        })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(match self {
            Self::Cublas => "cuBLAS",
            Self::TensorCore => "tensor-core",
            Self::Plain => "plain",
            Self::Portable => "portable",
        })
    }
}
