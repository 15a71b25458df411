//! The shapes at which a device's kernels must be checked before they run some models.

use anyhow::Result;
use ibb_kernels::Activation;
use ibb_kernels::cuda::{MixtureShape, Shapes};

use super::Description;
use super::weights::{ExpertTensors, Nothing, Source, Weights};

struct Collector<'a> {
    shapes: &'a mut Shapes,
    activation: Activation,
}

fn note<T: PartialEq>(list: &mut Vec<T>, shape: T) {
    if !list.contains(&shape) {
        list.push(shape);
    }
}

fn outputs(parts: &[(String, usize)]) -> usize {
    parts.iter().map(|(_, rows)| rows).sum()
}

impl Source<Nothing> for Collector<'_> {
    fn table(&mut self, _: &str, _: usize, _: usize) -> Result<()> {
        Ok(())
    }

    fn matrix(&mut self, parts: &[(String, usize)], inputs: usize) -> Result<()> {
        note(&mut self.shapes.products, (inputs, outputs(parts)));
        Ok(())
    }

    fn gated_matrix(&mut self, parts: &[(String, usize)], inputs: usize) -> Result<()> {
        note(&mut self.shapes.gates, (outputs(parts) / 2, self.activation));
        self.matrix(parts, inputs)
    }

    fn norm(&mut self, _: Option<&str>, _: usize, _: f32) -> Result<()> {
        Ok(())
    }

    fn experts(&mut self, tensors: &ExpertTensors) -> Result<()> {
        let ([count, hidden, width], chosen) = (tensors.down.1, tensors.chosen);
        note(
            &mut self.shapes.mixtures,
            MixtureShape { hidden, width, count, chosen, activation: self.activation },
        );
        Ok(())
    }

    fn scalar(&mut self, _: &str) -> Result<f32> {
        Ok(1.0)
    }
}

pub fn shapes(models: &[&Description]) -> Result<Shapes> {
    let mut shapes = Shapes::default();
    for model in models {
        let Description { hidden, vocabulary, activation, ref layers, .. } = **model;
        Weights::read(model, 0..layers.len(), &mut Collector { shapes: &mut shapes, activation })?;
        note(&mut shapes.products, (hidden, vocabulary));
        note(&mut shapes.norms, (hidden, hidden));
        note(&mut shapes.vocabularies, vocabulary);
        for layer in layers {
            note(&mut shapes.attentions, (layer.attention.heads, layer.attention.window));
        }
        if let Some(width) = model.per_layer_input {
            note(&mut shapes.norms, (width * layers.len(), width));
            note(&mut shapes.gates, (width, activation));
        }
    }
    Ok(shapes)
}
