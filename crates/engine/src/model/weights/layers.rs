//! A decoder's weights, in whatever types a `WeightSource` yields.

pub trait WeightTypes {
    /// A matrix whose rows may be looked up.
    type Table;
    type Matrix;
    type GatedMatrix;
    type Vector;
    type Norm;
    type Delta;
    type Experts;
}

/// The weights of some consecutive layers, with the embedding if they start the model and the head if they
/// end it.
pub struct Weights<P: WeightTypes> {
    pub embedding: Option<P::Table>,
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
    /// The norm before the MLP. A parallel block has none.
    pub before_mlp: Option<P::Norm>,
    pub mlp: Option<MlpWeights<P>>,
    pub moe: Option<MoeWeights<P>>,
    pub after_mlp: Option<P::Norm>,
    pub input_gate: Option<InputGate<P>>,
    pub scalar: Option<f32>,
}

pub enum MixerWeights<P: WeightTypes> {
    Attention(AttentionWeights<P>),
    Delta(DeltaWeights<P>),
}

pub struct AttentionWeights<P: WeightTypes> {
    pub qkv: P::Matrix,
    pub qkv_bias: Option<P::Vector>,
    pub query_norm: Option<P::Norm>,
    pub key_norm: Option<P::Norm>,
    pub value_norm: Option<P::Norm>,
    pub sinks: Option<P::Vector>,
    pub gate: Option<P::Matrix>,
}

pub struct DeltaWeights<P: WeightTypes> {
    pub projection: P::Matrix,
    pub rule: P::Delta,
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
