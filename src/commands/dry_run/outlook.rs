//! Whether a run's models fit some devices, how they are placed there, and about how long they take.

use anyhow::Result;
use ibb_engine::devices::{Allocation, Ceilings, CeilingsOrigin, Demand, DoesNotFit, Placer};
use ibb_files::units::{duration_text, size_text};
use ibb_results::report::{Column, Table};
use serde::Serialize;

use super::Roles;
use crate::run::lineup::{Lineup, SizedModel};

/// A fit judge's check ends after about this many transcripts, and an unfit one's sooner.
const CHECK_TRIALS: usize = 82;

/// The trials that each phase has yet to do.
#[derive(Clone, Copy)]
pub struct Remaining {
    pub to_play: usize,
    pub to_judge: usize,
    pub checks_judge: bool,
}

#[derive(Serialize)]
pub struct Outlook {
    pub fits: bool,
    /// Why the run would be refused.
    problems: Vec<String>,
    /// A model that does not fit has none.
    placement: Roles<Option<Placement>>,
    /// Absent unless both models fit.
    estimate: Option<Estimate>,
    #[serde(skip)]
    is_on_slower_route: bool,
}

#[derive(Serialize)]
struct Placement {
    /// The number of devices that share one copy of the weights.
    split: usize,
    /// The devices of each copy.
    copies: Vec<String>,
    weight_bytes: usize,
    /// The KV budget of each device.
    cache_bytes: usize,
    /// An estimate of how many trials there is room for, on all devices together.
    trials_at_once: usize,
    memory: String,
}

#[derive(Serialize)]
struct Estimate {
    /// The time of all phases, without downloading and loading.
    seconds: f64,
    judge_check: PhaseEstimate,
    candidate: PhaseEstimate,
    judge: PhaseEstimate,
    ceilings: Ceilings,
}

#[derive(Serialize)]
struct PhaseEstimate {
    trials: usize,
    computed_prompt_tokens: usize,
    generated_tokens: usize,
    seconds: f64,
    /// The tokens that the model is assumed to write for one trial.
    assumed_tokens_a_trial: usize,
    assumes_reasoning: bool,
}

impl Placement {
    fn of(placer: &Placer, model: &SizedModel, allocation: &Allocation) -> Self {
        Self {
            split: allocation.stages.len(),
            copies: allocation.groups(&placer.names),
            weight_bytes: model.cost.weight_bytes,
            cache_bytes: allocation.cache_bytes,
            trials_at_once: allocation.forecast.room,
            memory: allocation.memory_text(&placer.names, &placer.free_bytes),
        }
    }

    fn text(&self) -> String {
        let copies = match self.copies.len() {
            1 => "1 copy".to_owned(),
            count => format!("{count} copies"),
        };
        let split =
            if self.split > 1 { format!(" split over {} devices", self.split) } else { String::new() };
        let (budget, room) = (size_text(self.cache_bytes), self.trials_at_once);
        format!(
            "{copies}{split}, with a KV budget of {budget} a device and room for about {room} trials at once"
        )
    }
}

impl PhaseEstimate {
    fn of(placer: &Placer, model: &SizedModel, allocation: &Allocation, demand: Demand) -> Self {
        let trials = demand.trials;
        let prompts = (trials as f64 * demand.prompt_per_trial()).round() as usize;
        Self {
            trials,
            computed_prompt_tokens: prompts + trials.min(1) * demand.common_prefix,
            generated_tokens: trials * demand.generated,
            seconds: placer.forecast(&model.cost, allocation, demand).seconds,
            assumed_tokens_a_trial: demand.generated,
            assumes_reasoning: model.shape.may_reason,
        }
    }

    fn assumption(&self) -> String {
        let reasoning = if self.assumes_reasoning { "with" } else { "without" };
        format!("{} tokens a trial, {reasoning} reasoning", self.assumed_tokens_a_trial)
    }
}

impl Outlook {
    /// The outlook for the candidate with this index.
    pub fn new(placer: &Placer, lineup: &Lineup, index: usize, remaining: Remaining) -> Result<Self> {
        let mut problems = Vec::new();
        let mut if_it_fits = |outcome: Result<Allocation>| match outcome {
            Err(error) if error.is::<DoesNotFit>() => {
                problems.push(error.to_string());
                Ok(None)
            }
            outcome => outcome.map(Some),
        };
        let playing = if_it_fits(lineup.allocate_candidate(placer, index))?;
        let judging = if_it_fits(lineup.allocate_judge(placer))?;
        problems.dedup();
        let (candidate, judge) = (&lineup.candidates[index], &lineup.judge);
        let estimate = playing.as_ref().zip(judging.as_ref()).map(|(playing, judging)| {
            let of_judge =
                |trials| PhaseEstimate::of(placer, judge, judging, Demand { trials, ..judge.shape.demand });
            let judge_check = of_judge(if remaining.checks_judge { CHECK_TRIALS } else { 0 });
            let judge = of_judge(remaining.to_judge);
            let demand = Demand { trials: remaining.to_play, ..candidate.shape.demand };
            let candidate = PhaseEstimate::of(placer, candidate, playing, demand);
            let seconds = judge_check.seconds + candidate.seconds + judge.seconds;
            Estimate { seconds, judge_check, candidate, judge, ceilings: placer.ceilings }
        });
        let choice = &placer.resources.devices;
        Ok(Self {
            fits: problems.is_empty(),
            problems,
            placement: Roles {
                candidate: playing.map(|allocation| Placement::of(placer, candidate, &allocation)),
                judge: judging.map(|allocation| Placement::of(placer, judge, &allocation)),
            },
            estimate,
            is_on_slower_route: choice.portable || choice.exact && placer.names[0] != "cpu",
        })
    }

    pub fn add_problem(&mut self, problem: String) {
        self.fits = false;
        self.problems.push(problem);
    }

    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let Roles { candidate, judge } = &self.placement;
        let facts_of = |placement: &Option<Placement>, memory, place| match placement {
            Some(placement) => vec![(memory, placement.memory.clone()), (place, placement.text())],
            None => vec![(memory, "does not fit".to_owned())],
        };
        let candidate = facts_of(candidate, "Candidate's memory", "Candidate's placement");
        [candidate, facts_of(judge, "Judge's memory", "Judge's placement")].concat()
    }

    pub fn headline(&self) -> String {
        let verdict = match self.estimate.as_ref().filter(|_| self.fits) {
            Some(estimate) => {
                format!(
                    "Both models fit, and the run takes an estimated {}.",
                    duration_text(estimate.seconds)
                )
            }
            None => "The run does NOT fit.".to_owned(),
        };
        format!("{verdict} Dry run: nothing was played or written.")
    }

    pub fn caveats(&self) -> Vec<String> {
        let mut caveats = Vec::from_iter(self.problems.iter().map(|problem| format!("There is {problem}.")));
        let Some(Estimate { candidate, judge, ceilings, .. }) = &self.estimate else { return caveats };
        caveats.push(format!(
            "The estimate assumes that the candidate writes {}, and the judge {}. Longer replies take longer, and downloading and loading are not counted.",
            candidate.assumption(),
            judge.assumption()
        ));
        let origin = match ceilings.origin {
            CeilingsOrigin::Measured => "as measured just now",
            CeilingsOrigin::Datasheet => {
                "from its datasheet; the program's speed on a GPU has not been measured"
            }
            CeilingsOrigin::Assumed => "which was assumed and not measured",
        };
        let (flops, bandwidth) = (ceilings.flops / 1e12, ceilings.bandwidth / 1e9);
        caveats.push(format!(
            "It takes each device to reach {flops:.2} TFLOP/s and {bandwidth:.0} GB/s, {origin}."
        ));
        if self.is_on_slower_route {
            caveats.push("It does not allow for --backend portable or --exact, which are slower.".to_owned());
        }
        caveats
    }

    pub fn table(&self) -> Table {
        let phases = self.estimate.iter().flat_map(|Estimate { judge_check, candidate, judge, .. }| {
            [("checking the judge", judge_check), ("playing", candidate), ("judging", judge)]
        });
        let row = |(name, phase): (&str, &PhaseEstimate)| {
            let counts = [phase.trials, phase.computed_prompt_tokens, phase.generated_tokens];
            let figures =
                counts.map(|count| count.to_string()).into_iter().chain([duration_text(phase.seconds)]);
            [name.to_owned()].into_iter().chain(figures).collect()
        };
        let figures =
            ["trials", "prompt tokens to compute", "tokens to generate", "time"].map(Column::figure);
        let rows = phases.filter(|(_, phase)| phase.trials > 0).map(row);
        Table::new("Estimate", [Column::text("phase")].into_iter().chain(figures), rows)
    }
}
