//! Once its buffers have grown, a forward pass of the CPU backend allocates nothing.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use ibb_kernels::*;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_repeated_pass_allocates_nothing() -> Result<()> {
    // One thread, since which of several grows its own scratch buffers, and when, is a race.
    let cpu = Cpu::new(SimdLevel::from_environment()?, 1)?;
    let (heads, width) = (Heads { query: 2, key_value: 1, size: 32 }, 64);
    let ones = |rows: usize| Tensor::ones((rows, width), DType::F32, &Device::Cpu);
    let (square, tall) = (cpu.matrix(&ones(width)?)?, cpu.matrix(&ones(2 * width)?)?);
    let gated = || cpu.gated_matrix(&ones(2 * width)?);
    let gate_up = gated()?;
    let norm =
        Norm { weight: cpu.vector(&ones(1)?.flatten_all()?)?, width, epsilon: 1e-5, subtract_mean: false };
    let experts = Experts {
        up: UpProjections::Gated(vec![gated()?, gated()?, gated()?, gated()?]),
        groups: Some(ExpertGroups { count: 2, kept: 1 }),
        down: (0..4).map(|_| cpu.matrix(&ones(width)?)).collect::<Result<_>>()?,
        scales: vec![1.0; 4],
        correction_bias: None,
        biases: None,
        top_k: 1,
        activation: Activation::Silu,
    };
    let rows: Vec<Row> = (600..620).map(|position| Row { token: 1, position, table: 0 }).collect();
    let pool = PoolBatch {
        tables: (0..10).collect(),
        writes: (0..20).map(|row| SlotWrite { row, page: 9, slot: 24 + row }).collect(),
        copies: vec![PageCopy { from: 8, to: 9, slots: 0..24 }],
    };
    let mut batch = Batch { rows, pools: vec![pool], ..Batch::default() };
    batch.push_run(0..20, Some(0), 0);
    let shape =
        RecurrentShape { rule: Rule::GatedDelta, key_heads: 1, key_size: 16, value_heads: 1, value_size: 16 };
    let vector = |length: usize| cpu.vector(&Tensor::ones(length, DType::F32, &Device::Cpu)?);
    let recurrence = |rule: Rule| {
        anyhow::Ok(Recurrence {
            shape: RecurrentShape { rule, ..shape },
            conv_weights: vector(RecurrentShape::CONV_KERNEL * shape.channels())?,
            conv_biases: vector(shape.channels())?,
            decay_rates: vector(1)?,
            decay_biases: vector(1)?,
            skips: vector(1)?,
        })
    };
    let recurrences = [recurrence(Rule::GatedDelta)?, recurrence(Rule::Mamba2)?];
    let (to_recurrence, mut states) = (cpu.matrix(&ones(shape.row_width())?)?, cpu.states(shape, 1)?);
    let (mut latents, mut selection) = (cpu.latent_cache(width, 10)?, cpu.empty()?);
    let (cos_sin, weights) =
        (cpu.upload(&ones(20)?.narrow(1, 0, 16)?)?, cpu.upload(&ones(20)?.narrow(1, 0, 2)?)?);
    let attentions = [&batch.rows[..1], &batch.rows].map(|rows| Attention {
        heads,
        scale: 1.0,
        window: None,
        latent_rank: None,
        rows,
        tables: &batch.pools[0].tables,
    });
    let latent =
        [Attention { heads: Heads { size: width, ..heads }, latent_rank: Some(32), ..attentions[1] }];
    let transform =
        HeadTransform { heads, query_norm: None, key_norm: None, value_norm: None, cos_sin: None };
    let (mut cache, mut x, mut y) = (cpu.cache(heads, 10)?, cpu.empty()?, cpu.empty()?);
    let (mut normed, mut inner) = (cpu.empty_operand()?, cpu.empty_operand()?);

    let mut pass = || -> Result<usize> {
        let (before, plan) = (ALLOCATIONS.get(), &mut ());
        let step = cpu.begin(&batch, &attentions, plan)?;
        cpu.embed(&square, &step, 1.0, &mut x)?;
        cpu.operand(&x, Some(&norm), &mut normed)?;
        cpu.linear(&normed, &tall, &mut y)?;
        cpu.rope_and_store(&mut y, &transform, Some((&mut cache, &step, 0)))?;
        for index in 0..attentions.len() {
            cpu.attend(&y, &cache, (&step, index), None, &mut inner)?;
        }
        cpu.linear_add(&inner, &square, 1.0, &mut x)?;
        cpu.linear_gated(&normed, &gate_up, Activation::Silu, &mut inner)?;
        cpu.experts(&normed, &x, &experts, &mut y)?;
        cpu.add(&mut x, 1.0, &y, Some(&norm))?;
        cpu.sigmoid_gate(&mut normed, &x)?;
        let latent_step = Step { attentions: &latent, ..step };
        cpu.store_latent(&mut x, &cos_sin, &mut latents, (&step, 0))?;
        cpu.linear(&normed, &tall, &mut y)?;
        cpu.select_positions([&y, &weights], &latents, (&latent_step, 0), 100, &mut selection)?;
        cpu.attend_latent(&y, &latents, (&latent_step, 0), Some(&selection), &mut inner)?;
        cpu.linear_by_head(&inner, &square, &mut y)?;
        for layer in &recurrences {
            cpu.linear(&normed, &to_recurrence, &mut y)?;
            cpu.recurrence(&mut y, layer, &mut states, &step, &mut x)?;
        }
        Ok(ALLOCATIONS.get() - before)
    };
    assert!(pass()? > 0, "the allocations are not being counted");
    assert_eq!(pass()?, 0);
    Ok(())
}
