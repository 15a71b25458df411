//! A decoder's weights, in whatever types a `WeightSource` yields.

pub trait WeightTypes {
    /// A matrix in one piece, whose rows may be looked up or multiplied by head.
    type Table;
    type Matrix;
    type GatedMatrix;
    type Vector;
    type Norm;
    type Recurrence;
    type Experts;
}

/// The weights of some consecutive layers, with the embedding if they start the model and the head if they
/// end it.
pub struct Weights<P: WeightTypes> {
    pub embedding: Option<P::Table>,
    pub embedding_norm: Option<P::Norm>,
    pub layer_inputs: Option<LayerInputs<P>>,
    pub final_norm: Option<P::Norm>,
    /// The LM head. The last stage has none if it also holds the embedding and that serves as the head.
    pub head: Option<P::Table>,
    pub layers: Vec<LayerWeights<P>>,
}

/// The weights of the per-layer embedding, a slice of which goes to each layer.
pub struct LayerInputs<P: WeightTypes> {
    pub embedding: P::Table,
    pub projection: P::Matrix,
    pub norm: P::Norm,
}

pub struct LayerWeights<P: WeightTypes> {
    pub before_mixer: P::Norm,
    pub mixer: MixerWeights<P>,
    pub mixer_out: P::Matrix,
    /// The output projection's bias, already multiplied by the branch's scale.
    pub mixer_bias: Option<P::Vector>,
    pub after_mixer: Option<P::Norm>,
    /// The norm before the MLP. A parallel block has none, and nor has a layer without an MLP.
    pub before_mlp: Option<P::Norm>,
    pub mlp: Option<MlpWeights<P>>,
    pub moe: Option<MoeWeights<P>>,
    pub after_mlp: Option<P::Norm>,
    pub input_gate: Option<InputGate<P>>,
    pub scalar: Option<f32>,
}

pub enum MixerWeights<P: WeightTypes> {
    Attention(AttentionWeights<P>),
    Latent(LatentWeights<P>),
    Recurrent(RecurrentWeights<P>),
}

pub struct AttentionWeights<P: WeightTypes> {
    pub qkv: P::Matrix,
    pub qkv_bias: Option<P::Vector>,
    pub query_norm: Option<P::Norm>,
    pub key_norm: Option<P::Norm>,
    /// The norms over all query heads and over all key heads.
    pub whole_norms: Option<[P::Norm; 2]>,
    pub value_norm: Option<P::Norm>,
    pub sinks: Option<P::Vector>,
    pub gate: Option<P::Matrix>,
}

pub struct LatentWeights<P: WeightTypes> {
    /// The projection to the latent and its rope key.
    pub latents: P::Matrix,
    pub latent_norm: P::Norm,
    /// The first half of a low-rank projection to the queries, and the norm after it.
    pub query_reduction: Option<(P::Matrix, P::Norm)>,
    pub queries: P::Matrix,
    /// By head, these take a query into the latents' space, and attention's output from there to a value.
    pub to_latents: P::Table,
    pub to_values: P::Table,
    pub indexer: Option<IndexerWeights<P>>,
}

pub struct IndexerWeights<P: WeightTypes> {
    pub queries: P::Matrix,
    pub keys: P::Matrix,
    pub key_norm: P::Norm,
    pub key_bias: P::Vector,
    pub head_weights: P::Matrix,
}

pub struct RecurrentWeights<P: WeightTypes> {
    pub projection: P::Matrix,
    pub recurrence: P::Recurrence,
    pub norm: P::Norm,
    pub gate: P::Matrix,
}

pub struct MlpWeights<P: WeightTypes> {
    pub gate_up: P::GatedMatrix,
    pub down: P::Matrix,
    pub gate: Option<P::Matrix>,
}

pub struct MoeWeights<P: WeightTypes> {
    pub router: P::Matrix,
    pub router_bias: Option<P::Vector>,
    pub experts: P::Experts,
    /// The projections to the width that the experts work in, and back.
    pub latent: Option<[P::Matrix; 2]>,
    pub norms: Option<MoeNorms<P>>,
}

pub struct MoeNorms<P: WeightTypes> {
    pub after_dense: P::Norm,
    pub before_router: P::Norm,
    pub before_experts: P::Norm,
    pub after_experts: P::Norm,
}

pub struct InputGate<P: WeightTypes> {
    pub gate: P::Matrix,
    pub projection: P::Matrix,
    pub norm: P::Norm,
}
