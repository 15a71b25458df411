//! Open devices of any kind, behind one type.

use anyhow::{Result, ensure};

use super::ceilings::{Ceilings, CeilingsOrigin, Efficiency};
use super::list::DeviceList;
use super::loading::Backends;
use crate::model::ModelSpec;

#[derive(Clone, Default)]
pub struct DeviceChoice {
    pub list: DeviceList,
    /// Whether candle's own operations take the place of our kernels.
    pub portable: bool,
    /// Whether a GPU must give a row the same bits in any batch, as the CPU always does.
    pub exact: bool,
}

/// How a kind of device is best used.
#[derive(Clone, Copy)]
pub struct DeviceProfile {
    /// The token budget of a step. It is large enough that reading the weights is a small part of the step.
    pub step_rows: usize,
    pub max_conversations: usize,
    /// Memory that is not the model's, on each device.
    pub reserve_bytes: usize,
    /// Whether the reserve leaves out the activations, which are then estimated from the model's shapes.
    pub counts_activations: bool,
    /// The share of the remaining memory that the KV budget takes by default.
    pub cache_share: f64,
    /// The most that one layer's cache may take.
    pub largest_cache_bytes: usize,
    /// A factor on bf16 sizes, which is two where weights and caches are held in f32.
    pub size_factor: usize,
    pub efficiency: Efficiency,
    /// The ceilings of a device that has not been measured.
    pub usual_ceilings: Ceilings,
}

impl DeviceChoice {
    pub(super) fn check(&self) -> Result<()> {
        ensure!(!(self.exact && self.portable), "--backend portable cannot be --exact; drop one of them");
        Ok(())
    }
}

impl DeviceProfile {
    /// The profile for a model that leaves no room for the activations of full steps, if they are counted.
    pub fn with_short_steps(self) -> Option<Self> {
        let (step_rows, max_conversations) = (self.step_rows.min(256), self.max_conversations.min(32));
        self.counts_activations.then_some(Self { step_rows, max_conversations, ..self })
    }

    /// The activations of a full step, unless the reserve covers them.
    pub(super) fn activation_bytes(&self, spec: &ModelSpec, has_head: bool) -> usize {
        let logits = usize::from(has_head) * self.max_conversations * spec.vocabulary * size_of::<f32>();
        let activations = self.step_rows * spec.row_bytes() + logits;
        if self.counts_activations { activations } else { 0 }
    }
}

pub const GPU_PROFILE: DeviceProfile = DeviceProfile {
    step_rows: 2048,
    max_conversations: 512,
    // The reserve is for cuBLAS, for kernels that the driver loads on first use, and for the slice of a narrow
    // matrix that is unpacked for cuBLAS.
    reserve_bytes: 768 << 20,
    counts_activations: true,
    cache_share: 0.95,
    largest_cache_bytes: usize::MAX,
    size_factor: 1,
    efficiency: Efficiency::GPU,
    usual_ceilings: Ceilings { flops: 250e12, bandwidth: 1.5e12, origin: CeilingsOrigin::Assumed },
};

/// Measures the FLOP/s and the bandwidth of the device with this index.
pub(super) type Gauge = Box<dyn Fn(usize) -> Result<(f64, f64)> + Send + Sync>;

pub struct Devices {
    pub names: Vec<String>,
    /// A name that tells this backend's arithmetic from any other's.
    pub backend_name: String,
    /// Whether a row gets the same bits in any batch.
    pub is_exact: bool,
    pub profile: DeviceProfile,
    /// The free memory of each device. Devices that are the same hardware share its memory evenly.
    pub free_bytes: Vec<usize>,
    /// A sentence for each kernel that failed its self-test.
    pub fall_backs: Vec<String>,
    /// There is none if the backend does not use what a roofline measures.
    pub(super) gauge: Option<Gauge>,
    pub(super) backends: Box<dyn Backends>,
}

/// A run on the CPU may take a hundred times as long, so this must not scroll by unseen.
pub fn warn_loudly(lines: &[String]) {
    let rule = "!".repeat(80);
    log::error!("{rule}\nWARNING: {}\n{rule}", lines.join("\n"));
}
