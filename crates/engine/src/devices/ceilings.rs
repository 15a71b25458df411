//! How long a device takes over a step: its ceilings, and the shares of them that our kernels reach.

use std::ops::Range;

use serde::Serialize;

use crate::model::{Cost, Kernel, StepShape, Work};

/// A device's peak rates, as a roofline measures them.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ceilings {
    /// Floating-point operations a second.
    pub flops: f64,
    /// Bytes of memory a second.
    pub bandwidth: f64,
    pub origin: CeilingsOrigin,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CeilingsOrigin {
    Measured,
    Datasheet,
    /// The rates are those of a usual device of the kind.
    Assumed,
}

/// How near a backend comes to a device's ceilings.
#[derive(Clone, Copy)]
pub struct Efficiency {
    /// The share of the peak FLOP/s in matmuls, with the norms and activations around them.
    matmul: f64,
    experts: f64,
    attention: f64,
    recurrence: f64,
    /// The share of the peak bandwidth.
    bandwidth: f64,
    /// The FLOPs that unpacking one narrow weight is worth.
    unpacking_flops: f64,
    /// The seconds that any step takes, for scheduling and sampling.
    step_overhead: f64,
    /// The seconds that each layer adds to that, in operations too short to reach a ceiling.
    layer_overhead: f64,
    /// The bytes a second at which activations go from one stage to the next.
    handover_bandwidth: f64,
}

impl Efficiency {
    /// These follow the rates in docs/performance.md, which has none for experts and recurrence.
    pub const CPU: Self = Self {
        matmul: 0.78,
        experts: 0.65,
        attention: 0.58,
        recurrence: 0.25,
        bandwidth: 0.8,
        unpacking_flops: 6.0,
        step_overhead: 100e-6,
        layer_overhead: 20e-6,
        handover_bandwidth: 2e9,
    };

    /// These are estimates from the kernels' machine code. None was measured on a GPU.
    pub const GPU: Self = Self {
        matmul: 0.74,
        experts: 0.21,
        attention: 0.28,
        recurrence: 0.01,
        bandwidth: 0.86,
        // Six instructions of the ordinary cores take as long as this many FLOPs of the tensor cores.
        unpacking_flops: 120.0,
        step_overhead: 500e-6,
        layer_overhead: 55e-6,
        handover_bandwidth: 10e9,
    };
}

/// Times the steps of one engine.
pub struct StepTimer<'a> {
    pub cost: &'a Cost,
    ceilings: Ceilings,
    efficiency: Efficiency,
    /// Each pipeline stage's share of a step.
    pub stage_shares: Vec<f64>,
}

impl<'a> StepTimer<'a> {
    pub fn new(cost: &'a Cost, ceilings: Ceilings, efficiency: Efficiency, stages: &[Range<usize>]) -> Self {
        let share = |layers: &Range<usize>| cost.layer_shares[layers.clone()].iter().sum();
        Self { cost, ceilings, efficiency, stage_shares: stages.iter().map(share).collect() }
    }

    fn work_seconds(&self, kernel: Kernel, Work { flops, bytes, quantised }: Work) -> f64 {
        let Self { ceilings, efficiency, .. } = self;
        let share = match kernel {
            Kernel::Matmul => efficiency.matmul,
            Kernel::Experts => efficiency.experts,
            Kernel::Attention => efficiency.attention,
            Kernel::Recurrence => efficiency.recurrence,
        };
        let compute =
            (flops / share + quantised * efficiency.unpacking_flops / efficiency.matmul) / ceilings.flops;
        let memory = bytes / (efficiency.bandwidth * ceilings.bandwidth);
        // The two overlap only in part, so a kernel is furthest from both ceilings where they meet.
        compute.hypot(memory)
    }

    /// The time of a step through all stages, if it waits for none of them.
    pub fn seconds(&self, step: &StepShape) -> f64 {
        let Efficiency { step_overhead, layer_overhead, handover_bandwidth, .. } = self.efficiency;
        let spec = &self.cost.spec;
        let cuts = (self.stage_shares.len() - 1) as f64;
        let row_bytes =
            (spec.hidden + spec.per_layer_input.unwrap_or(0) * spec.layers.len()) * size_of::<f32>();
        let handover = (step.prompt_rows + step.sampled_rows) * row_bytes as f64 / handover_bandwidth;
        let mut seconds =
            step_overhead + layer_overhead * spec.layers.len() as f64 + cuts * (step_overhead + handover);
        self.cost.each_work(step, |kernel, work| seconds += self.work_seconds(kernel, work));
        seconds
    }
}
