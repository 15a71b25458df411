//! The tensors that a config implies, so that a model can be sized before it is downloaded.

use std::collections::HashMap;

use anyhow::{Result, bail};
use ibb_kernels::{Layout, Number};
use parking_lot::Mutex;
use regex::Regex;

use super::formats::Format;
use super::stored_matrix::StoredMatrix;
use super::tensors::{HEAD, StackSlice, Tensors};
use crate::model::config::scheme::{EVERY_MATRIX, Rule, Scheme};

const NOT_HERE: &str = "the weights are only predicted";
/// The prefixes under which checkpoints nest the decoder.
const PREFIXES: [&str; 4] = ["model.", "backbone.", "model.language_model.", "language_model.model."];

/// A name, which stands for the modules within it too, or a glob or a regular expression of names.
enum Pattern {
    Name(String),
    Expression(Regex),
}

impl Pattern {
    /// An expression that only Python can read is passed over, which can only make the sizes less exact.
    fn all(texts: &[String]) -> Vec<Self> {
        let of = |text: &String| match text.strip_prefix("re:") {
            Some(expression) => Regex::new(&format!("^(?:{expression})")).ok().map(Self::Expression),
            None if text.contains('*') => {
                let glob = regex::escape(text).replace(r"\*", ".*");
                Regex::new(&format!(r"(?:^|\.){glob}(?:\.|$)")).ok().map(Self::Expression)
            }
            None => Some(Self::Name(format!(".{text}."))),
        };
        texts.iter().filter_map(of).collect()
    }

    fn any_matches(patterns: &[Self], modules: &[String]) -> bool {
        modules.iter().any(|module| {
            let dotted = format!(".{module}.");
            patterns.iter().any(|pattern| match pattern {
                Self::Name(name) => dotted.contains(name),
                Self::Expression(expression) => expression.is_match(module),
            })
        })
    }
}

pub struct PredictedTensors {
    rules: Vec<(Vec<Pattern>, Rule)>,
    ignored: Vec<Pattern>,
    /// The index of each matrix's rule, which all the experts of a stack share.
    known: Mutex<HashMap<String, Option<usize>>>,
}

impl PredictedTensors {
    pub fn new(scheme: &Scheme) -> Self {
        let rules = scheme.rules.iter().map(|rule| (Pattern::all(&rule.targets), rule.clone()));
        Self { rules: rules.collect(), ignored: Pattern::all(&scheme.ignored), known: Mutex::default() }
    }

    fn rule_of(&self, name: &str) -> Option<usize> {
        // Tools name the matrices of a stack as they would those of its first expert.
        let module = name.trim_end_matches(".weight").replace("experts.gate_up_proj", "experts.0.gate_proj");
        let module = module.replace("experts.up_proj", "experts.0.up_proj");
        let module = module.replace("experts.down_proj", "experts.0.down_proj");
        let module = module.replace("shared_experts.0.", "shared_experts.");
        let modules = match name {
            HEAD => vec![module],
            _ => PREFIXES.map(|prefix| format!("{prefix}{module}")).into(),
        };
        if Pattern::any_matches(&self.ignored, &modules) {
            return None;
        }
        // The embedding is no linear layer, and the head and the routers are quantised only on request.
        let is_usual = name.starts_with("layers.") && !name.ends_with(".gate.weight");
        let named = self.rules.iter().position(|(targets, _)| Pattern::any_matches(targets, &modules));
        let takes_all =
            |(_, rule): &(_, Rule)| is_usual && rule.targets.iter().any(|target| target == EVERY_MATRIX);
        named.or_else(|| self.rules.iter().position(takes_all))
    }
}

impl Tensors for PredictedTensors {
    fn has(&self, _: &str) -> bool {
        false
    }

    fn check(&self, _: &str, _: &[usize]) -> Result<()> {
        Ok(())
    }

    fn floats(&self, _: &str, _: &[usize]) -> Result<Vec<f32>> {
        bail!(NOT_HERE)
    }

    fn matrix(&self, name: &str, shape: [usize; 2], _: Option<StackSlice>) -> Result<StoredMatrix<'_>> {
        let rule = *self.known.lock().entry(name.to_owned()).or_insert_with(|| self.rule_of(name));
        let Some((_, Rule { code, block, scale, offset, .. })) = rule.map(|index| &self.rules[index]) else {
            return Ok(StoredMatrix::floats(shape, || bail!(NOT_HERE)));
        };
        let inputs = shape[1];
        let layout = Layout {
            inputs,
            code: *code,
            group: block.map_or(inputs, |[_, group]| group.min(inputs)),
            scale: *scale,
            offset: *offset,
            block: (*scale == Number::E4M3).then_some(inputs),
        };
        Ok(StoredMatrix::narrow(shape[0], Format::of(layout), || bail!(NOT_HERE)))
    }
}
