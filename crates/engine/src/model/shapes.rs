//! The shapes at which a device's kernels must be checked before they run some models.

use anyhow::Result;
use ibb_kernels::Activation;
use ibb_kernels::cuda::{MoeShape, Shapes, padded_vocabulary};

use super::config::spec::{Mixer, ModelSpec, Moe, MoeKind};
use super::weights::stats::WeightStats;
use super::weights::stored_model::StoredModel;

fn note<T: PartialEq>(list: &mut Vec<T>, shapes: impl IntoIterator<Item = T>) {
    for shape in shapes {
        if !list.contains(&shape) {
            list.push(shape);
        }
    }
}

pub fn shapes(models: &[&StoredModel]) -> Result<Shapes> {
    let mut shapes = Shapes::default();
    for StoredModel { spec: model, tensors, .. } in models {
        let ModelSpec { hidden, vocabulary, activation, ref layers, .. } = *model;
        let WeightStats { matmuls, expert_layouts, .. } =
            WeightStats::of(model, 0..layers.len(), &**tensors)?;
        for (inputs, outputs, layout) in
            matmuls.into_iter().chain([(hidden, padded_vocabulary(vocabulary), None)])
        {
            match layout {
                None => note(&mut shapes.matmuls, [(inputs, outputs)]),
                Some(layout) => note(&mut shapes.narrow, [(layout, outputs)]),
            }
        }
        note(
            &mut shapes.norms,
            [(hidden, hidden)]
                .into_iter()
                .chain(model.per_layer_input.map(|width| (width * layers.len(), width))),
        );
        note(&mut shapes.gates, model.per_layer_input.map(|width| (width, activation)));
        note(&mut shapes.vocabularies, [vocabulary]);
        for layer in layers {
            match layer.mixer {
                Mixer::Attention(ref attention) => {
                    note(&mut shapes.attentions, [(attention.heads, attention.window)])
                }
                Mixer::Delta(shape) => {
                    note(&mut shapes.deltas, [shape]);
                    note(&mut shapes.norms, [(shape.value_width(), shape.value_size)]);
                    note(&mut shapes.gates, [(shape.value_width(), Activation::Silu)]);
                }
            }
            let moe = |Moe { count, top_k, width, kind }: Moe, layouts| MoeShape {
                hidden,
                width,
                count,
                top_k,
                has_correction_bias: matches!(kind, MoeKind::Sigmoid { .. }),
                has_biases: kind == MoeKind::Biased,
                layouts,
                activation,
            };
            note(
                &mut shapes.moes,
                layer
                    .experts
                    .into_iter()
                    .flat_map(|experts| expert_layouts.iter().map(move |&layouts| moe(experts, layouts))),
            );
            note(&mut shapes.gates, layer.mlp.map(|mlp| (mlp.width, activation)));
        }
    }
    Ok(shapes)
}
