//! Every route of every operation against the portable backend, on shapes that fill no tile, under
//! AddressSanitizer.

use ibb_kernels::cuda::{IndexerShape, LatentShape, MoeShape, Operation, Route, Shapes};
use ibb_kernels::{Activation, ExpertGroups, Heads, Layout, RecurrentShape, Rule};

use crate::stand_in::{Build, failure, self_test};

pub fn attention(
    query: usize,
    key_value: usize,
    size: usize,
    window: Option<usize>,
) -> (Heads, Option<usize>) {
    (Heads { query, key_value, size }, window)
}

pub fn shapes() -> Shapes {
    let moe = |hidden, width, count, top_k, activation| MoeShape {
        hidden,
        width,
        count,
        top_k,
        groups: None,
        has_correction_bias: false,
        has_biases: false,
        layouts: [None; 2],
        activation,
    };
    let layout = |inputs, sample: usize| Some(Layout::samples(inputs)[sample]);
    let delta = |key_heads, key_size, value_heads, value_size| RecurrentShape {
        rule: Rule::GatedDelta,
        key_heads,
        key_size,
        value_heads,
        value_size,
    };
    let mamba = |shape| RecurrentShape { rule: Rule::Mamba2, ..shape };
    let latent = |heads, rank, rope_size, top_k| LatentShape {
        heads,
        rank,
        rope_size,
        query_size: 24,
        value_size: 9,
        top_k,
    };
    Shapes {
        latents: vec![
            latent(1, 8, 8, None),
            latent(35, 24, 16, Some(7)),
            latent(2, 512, 64, Some(30)),
            latent(1, 256, 64, Some(600)),
        ],
        indexers: vec![
            IndexerShape { heads: 3, size: 8, top_k: 1 },
            IndexerShape { heads: 17, size: 24, top_k: 100 },
        ],
        matmuls: vec![(2, 1), (70, 83), (264, 136), (33, 264)],
        norms: vec![(1, 1), (84, 42), (256, 256), (2300, 575), (2304, 1152)],
        gates: vec![
            (1, Activation::Silu),
            (84, Activation::GeluTanh),
            (2056, Activation::Silu),
            (30, Activation::SwiGluOai),
            (20, Activation::ReluSquared),
        ],
        attentions: vec![
            attention(2, 2, 8, None),
            attention(6, 2, 64, Some(600)),
            attention(5, 1, 80, Some(1)),
            attention(2, 1, 128, None),
            attention(2, 1, 256, Some(64)),
            attention(3, 1, 512, Some(70)),
            attention(32, 1, 16, Some(33)),
        ],
        moes: vec![
            moe(40, 22, 7, 3, Activation::GeluTanh),
            MoeShape { has_correction_bias: true, ..moe(136, 72, 37, 2, Activation::Silu) },
            MoeShape {
                has_correction_bias: true,
                groups: Some(ExpertGroups { count: 5, kept: 2 }),
                ..moe(24, 13, 35, 3, Activation::ReluSquared)
            },
            MoeShape {
                layouts: [layout(32, 2), layout(32, 5)],
                ..moe(32, 32, 3, 1, Activation::ReluSquared)
            },
            MoeShape { has_biases: true, ..moe(9, 3, 2, 2, Activation::SwiGluOai) },
            MoeShape { layouts: [layout(288, 2), layout(32, 5)], ..moe(288, 32, 3, 1, Activation::Silu) },
            MoeShape {
                layouts: [layout(32, 8), None],
                has_biases: true,
                ..moe(32, 13, 3, 2, Activation::SwiGluOai)
            },
        ],
        recurrences: vec![
            delta(1, 16, 2, 8),
            delta(2, 128, 6, 24),
            delta(17, 48, 34, 8),
            mamba(delta(2, 32, 6, 4)),
            mamba(delta(1, 256, 2, 20)),
        ],
        // The first is deep enough to be split.
        narrow: [(Layout::samples(608)[2], 136)]
            .into_iter()
            .chain(Layout::samples(288).map(|layout| (layout, 3)))
            .collect(),
        vocabularies: vec![2, 269, 4096, 20_011],
        large_offsets: false,
    }
}

#[track_caller]
fn assert_passes(test: (Operation, Route), exact: bool, shapes: &Shapes) {
    let failure = failure(Build::Sanitised.serve(&mut self_test(test, exact, shapes)));
    assert!(failure.is_none(), "{test:?}: {}", failure.unwrap_or_default());
}

#[test]
#[ignore = "needs the stand-in"]
fn every_route_agrees_with_the_portable_backend() {
    for operation in Operation::ALL {
        operation.routes().iter().for_each(|&route| assert_passes((operation, route), false, &shapes()));
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn exact_routes_give_a_row_the_same_bits_in_any_batch() {
    let shapes = Shapes {
        attentions: vec![attention(3, 1, 64, None), attention(1, 1, 512, Some(70))],
        latents: shapes().latents[1..2].to_vec(),
        ..shapes()
    };
    for operation in [
        Operation::Matmul,
        Operation::Norms,
        Operation::Attention,
        Operation::LatentAttention,
        Operation::Indexer,
        Operation::Moe,
        Operation::Dequantize,
    ] {
        for &route in operation.routes().iter().filter(|&&route| operation.can_be_exact(route)) {
            assert_passes((operation, route), true, &shapes);
        }
    }
}

#[test]
#[ignore = "needs the stand-in"]
fn offsets_pass_32_bits() {
    let shapes = Shapes {
        large_offsets: true,
        attentions: vec![attention(2, 2, 64, Some(100))],
        latents: shapes().latents[1..2].to_vec(),
        indexers: shapes().indexers[..1].to_vec(),
        norms: vec![(1100, 1100)],
        recurrences: shapes().recurrences[..1].to_vec(),
        ..shapes()
    };
    for operation in [
        Operation::Elementwise,
        Operation::Rope,
        Operation::Attention,
        Operation::LatentAttention,
        Operation::Indexer,
        Operation::Recurrence,
    ] {
        for &route in operation.routes().iter().filter(|&&route| route != Route::Portable) {
            assert_passes((operation, route), false, &shapes);
        }
    }
    for operation in [Operation::Elementwise, Operation::Attention] {
        let refusal =
            failure(Build::Fast.serve(&mut self_test((operation, Route::Portable), false, &shapes)));
        assert!(refusal.is_some_and(|text| text.contains("cannot read 2^32 values")));
    }
}
