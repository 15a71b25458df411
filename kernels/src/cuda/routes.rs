//! The ways in which each operation can be done, from the fastest to the most widely proven.

use std::fmt;

use serde::{Deserialize, Serialize};

/// What falls back as one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    Products,
    /// Embedding, selecting, biases and scaling.
    Rows,
    Norms,
    Gating,
    /// With the write to the cache.
    Rope,
    Attention,
    Recurrence,
    Experts,
    /// Of quantised weights.
    Widening,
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
    pub const ALL: [Self; 10] = [
        Self::Products,
        Self::Rows,
        Self::Norms,
        Self::Gating,
        Self::Rope,
        Self::Attention,
        Self::Recurrence,
        Self::Experts,
        Self::Widening,
        Self::Sampling,
    ];

    /// In the order in which they are tried.
    pub fn routes(self) -> &'static [Route] {
        const ALL: &[Route] = &[Route::Cublas, Route::TensorCore, Route::Plain, Route::Portable];
        match self {
            Self::Products => ALL,
            Self::Attention | Self::Experts => &ALL[1..],
            Self::Rows
            | Self::Norms
            | Self::Gating
            | Self::Rope
            | Self::Recurrence
            | Self::Widening
            | Self::Sampling => &ALL[2..],
        }
    }

    /// Whether a row's bits can be the same in any batch. candle gives cuBLAS the batch's own shapes.
    pub fn can_be_exact(self, route: Route) -> bool {
        route != Route::Portable || !matches!(self, Self::Products | Self::Attention | Self::Experts)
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
        formatter.pad(&format!("{self:?}").to_lowercase())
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
