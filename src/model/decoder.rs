//! The one decoder: a flat batch in, logits for the rows that sample out.
//!
//! Its layers are cut into stages, one a device. There are as many decoders as stages; they share the
//! weights, and each has its own caches, so that every device can have a batch to work on.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result};
use ibb_kernels::{Backend, Batch, Draw, OutOfMemory};

use super::loading::StoredModel;
use super::stage::{Stage, State};
use super::turns::{Turn, Turns};
use crate::engine::{Model, PoolSize};
use crate::parallel::on_threads;

const NO_LAYERS: &str = "the decoder has no layers";

pub struct Decoder<B: Backend> {
    places: Vec<Place<B>>,
    /// The last stage's, from the logits to the draw: another batch must not be queued between them.
    turn: Option<Turn>,
}

struct Place<B: Backend> {
    stage: Arc<Stage<B>>,
    turns: Arc<Turns>,
    state: State<B>,
}

impl<B: Backend> Decoder<B> {
    /// `layers` must be cut at [`super::Description::cuts`], and `pools` follow its `pools`.
    pub fn load_split(
        backends: &[Arc<B>],
        layers: &[Range<usize>],
        model: &StoredModel,
        pools: &[PoolSize],
    ) -> Result<Vec<Self>> {
        let load = |(backend, layers): (&Arc<B>, &Range<usize>)| {
            Ok((Arc::new(Stage::load(backend.clone(), model, layers.clone())?), Arc::new(Turns::default())))
        };
        let stages = on_threads(backends.iter().zip(layers), load).into_iter().collect::<Result<Vec<_>>>()?;
        let place = |(stage, turns): &(Arc<Stage<B>>, Arc<Turns>)| {
            Ok(Place { stage: stage.clone(), turns: turns.clone(), state: stage.state(pools)? })
        };
        let decoder = |_| Ok(Self { places: stages.iter().map(place).collect::<Result<_>>()?, turn: None });
        stages.iter().map(decoder).collect()
    }

    /// On one device.
    #[cfg(any(test, feature = "cuda"))]
    pub fn load(backend: Arc<B>, model: &StoredModel, pools: &[PoolSize]) -> Result<Self> {
        let layers = 0..model.description.layers.len();
        Ok(Self::load_split(&[backend], &[layers], model, pools)?.remove(0))
    }

    /// The last step's logits.
    #[cfg(any(test, feature = "cuda"))]
    pub fn logits(&self) -> Result<Vec<Vec<f32>>> {
        let Place { stage, state, .. } = self.places.last().context(NO_LAYERS)?;
        stage.logits(state)
    }
}

/// Passes the error on; if memory ran out, after making room for the smaller steps that follow.
fn recover<B: Backend, T>(stage: &Stage<B>, state: &mut State<B>, error: anyhow::Error) -> Result<T> {
    if error.is::<OutOfMemory>() {
        stage.shrink(state)?;
    }
    Err(error)
}

impl<B: Backend> Model for Decoder<B> {
    fn forward(&mut self, batch: &Batch) -> Result<()> {
        self.turn = None;
        let mut handed = None;
        for Place { stage, turns, state } in &mut self.places {
            let turn = turns.take();
            handed = stage.forward(batch, handed, state).or_else(|error| recover(stage, state, error))?;
            if handed.is_none() && !batch.sampled.is_empty() {
                self.turn = Some(turn);
            }
        }
        Ok(())
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<Vec<u32>> {
        let _turn = self.turn.take().context("no step has made logits to draw from")?;
        let Place { stage, state, .. } = self.places.last_mut().context(NO_LAYERS)?;
        stage.sample(state, draws).or_else(|error| recover(stage, state, error))
    }
}
