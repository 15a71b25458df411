//! Preemption, eviction and speculation change no token and no bit of a log-probability, on the CPU backend.

use std::sync::Arc;

use ibb_kernels::{Cpu, SamplingParams, SimdLevel};

use super::{downloaded, tiny};
use crate::model::{Pipeline, StoredModel};
use crate::{Engine, Request, Workload};

const PROMPT_TOKENS: u32 = 70;

fn assert_pressure_changes_nothing(name: &str, model: &StoredModel, reply_tokens: usize) {
    let cpu = Cpu::new(SimdLevel::from_environment().unwrap(), rayon::current_num_threads()).unwrap();
    let layers = 0..model.spec.layers.len();
    let pipeline = Pipeline::load(&[Arc::new(cpu)], &[layers], model).unwrap();
    let costs = model.spec.pools();
    let run = |sequences_held: usize, step_seconds: &[f64]| {
        let longest = PROMPT_TOKENS as usize + reply_tokens;
        let workload = Workload { longest, shared: 0, private: longest, group_size: 1 };
        let pools = workload.plan(&costs, sequences_held * workload.least_bytes(&costs)).unwrap().pools;
        // The engine expects no growth, so it admits more than will fit.
        let mut engine = Engine::new(Box::new(pipeline.decoder(&pools).unwrap()), &pools, 256);
        engine.speculate(step_seconds);
        for id in 0..6 {
            let sampling = SamplingParams { temperature: 1.0, ..SamplingParams::GREEDY };
            let request = Request::new(id, (1..=PROMPT_TOKENS).collect(), reply_tokens);
            engine.submit(Request { sampling, seed: id as u64, ..request });
        }
        let mut completions = Vec::new();
        while !engine.is_idle() {
            for completion in engine.step().unwrap() {
                engine.end_conversation(completion.conversation);
                completions.push(completion);
            }
        }
        completions.sort_by_key(|completion| completion.conversation);
        (completions, engine.take_usage())
    };
    let (expected, roomy) = run(12, &[]);
    let (completions, tight) = run(2, &crate::fake::step_seconds());
    assert!(completions == expected, "{name} differs");
    assert!(
        roomy.preemptions == 0
            && tight.preemptions > 0
            && tight.computed_prompt_tokens > roomy.computed_prompt_tokens
            && tight.drafted_tokens > 0,
        "{name} was not pressed: {tight:?} against {roomy:?}"
    );
}

#[test]
fn tiny_models_repeat_under_eviction_and_preemption() {
    for name in ["gemma4-shared", "gemma4-experts", "gpt-oss", "granite", "glm5"] {
        assert_pressure_changes_nothing(name, &tiny(name).0, 400);
    }
}

#[test]
#[ignore = "downloads a model"]
fn the_real_model_repeats_under_eviction_and_preemption() {
    let name = "ibm-granite/granite-4.0-350m";
    assert_pressure_changes_nothing(name, &crate::model::open(&downloaded(name), None, None).unwrap(), 190);
}
