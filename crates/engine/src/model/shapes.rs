//! The shapes at which a device's kernels must be checked before they run some models.

use anyhow::Result;
use ibb_kernels::cuda::{IndexerShape, LatentShape, MoeShape, Shapes, padded_vocabulary};
use ibb_kernels::{Activation, Heads, Rule};

use super::config::spec::{Indexer, LatentAttention, Mixer, ModelSpec, Moe, MoeKind};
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
                Mixer::Latent(attention @ LatentAttention { heads, rank, rope_size, value_size, .. }) => {
                    let (query_size, top_k) = (attention.query_size(), attention.top_k());
                    note(
                        &mut shapes.latents,
                        [LatentShape { heads, rank, rope_size, query_size, value_size, top_k }],
                    );
                    let indexer = |Indexer { heads, size, top_k, .. }| IndexerShape { heads, size, top_k };
                    note(&mut shapes.indexers, attention.indexer().map(indexer));
                    // Its queries are rotated like any others.
                    note(
                        &mut shapes.attentions,
                        [(Heads { query: 1, key_value: 1, size: query_size }, None)],
                    );
                }
                Mixer::Recurrent(shape) => {
                    let run = match shape.rule {
                        Rule::GatedDelta => shape.value_size,
                        Rule::Mamba2 => shape.value_width() / shape.key_heads,
                    };
                    note(&mut shapes.recurrences, [shape]);
                    note(&mut shapes.norms, [(shape.value_width(), run)]);
                    note(&mut shapes.gates, [(shape.value_width(), Activation::Silu)]);
                }
            }
            let moe = |Moe { count, top_k, width, kind, groups, latent, .. }: Moe, layouts| MoeShape {
                hidden: latent.unwrap_or(hidden),
                groups,
                width,
                count,
                top_k,
                has_correction_bias: kind == MoeKind::Sigmoid,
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
