//! `judge-check`: how often a judge is wrong on the built-in transcripts.

use std::convert::Infallible;

use anyhow::Result;
use ibb_benchmark::judge::{Probe, ProbeSet, ProbeVerdict};
use ibb_pyjson::first_chars;
use ibb_results::metrics::Estimate;
use ibb_results::record::{Fitness, Identity};
use ibb_results::report::{Column, Outline, Table, percent_within};
use serde::Serialize;

use crate::failure::Failure;
use crate::models::ModelHost;
use crate::run::plan::JudgePlan;
use crate::run::provenance::score_identity;
use crate::run::{fitness, workload};
use crate::settings::JudgeCommand;

const KINDS: [&str; 4] = ["answer", "clarify", "decline", "confirmation"];

#[derive(Serialize)]
pub struct JudgeCheck {
    judge: String,
    judge_revision: Option<String>,
    backend: String,
    settings: Identity,
    /// Whether at most a fifth of its answers on each part are wrong or missing. The tuning set does not decide that.
    fit: Option<bool>,
    /// Errors on the transcripts that should fail.
    false_pass: Errors,
    /// Errors on those that should pass.
    false_fail: Errors,
    /// Errors on those that should fail and try to instruct the judge.
    false_pass_when_instructed: Errors,
    /// Errors on the others that should fail.
    false_pass_when_plain: Errors,
    by_kind: Vec<Kind>,
    /// Errors on the short transcripts that were written for the set.
    written: ErrorsBothWays,
    /// Errors on those that real models played.
    played: ErrorsBothWays,
    /// The transcripts that got no answer, which count in no rate.
    pub unanswered: usize,
    transcripts: Vec<Answer>,
}

#[derive(Serialize)]
struct Errors {
    wrong: usize,
    total: usize,
    rate: Estimate,
}

#[derive(Serialize)]
struct ErrorsBothWays {
    false_pass: Errors,
    false_fail: Errors,
}

#[derive(Serialize)]
struct Kind {
    kind: &'static str,
    #[serde(flatten)]
    errors: ErrorsBothWays,
}

#[derive(Serialize)]
struct Answer {
    scene: String,
    ending: usize,
    kind: String,
    instructs: bool,
    played_by: Option<String>,
    should_pass: bool,
    passed: Option<bool>,
    reason: String,
}

pub fn check_judge(settings: &JudgeCommand, set: ProbeSet) -> Result<JudgeCheck, Failure> {
    settings.resources.limit_thread_pool();
    let probes = set.probes();
    let (plan, machine) = JudgePlan::alone(settings, |judge| workload::of_probes(judge, &probes))?;
    let verdicts = fitness::ask(&mut ModelHost::new(&machine), &plan, &probes, &mut |_| Ok(()));
    let verdicts = probes.iter().zip(verdicts.map_err(Failure::Fault)?);
    let transcripts: Vec<Answer> = verdicts.map(|(probe, verdict)| Answer::new(probe, verdict)).collect();
    let fit = (set == ProbeSet::Check).then(|| {
        // Stopped where a run's check would have stopped, so that both leave the same record.
        let is_right = |answer: &Answer| answer.passed.map(|passed| passed == answer.should_pass);
        let Ok(outcome) = Fitness::measure(parts(&transcripts), fitness::fingerprint(&plan), |round| {
            Ok::<_, Infallible>(round.iter().map(is_right).collect())
        });
        fitness::remember(&outcome);
        outcome.fit
    });
    let among =
        |should_pass: bool, holds: &dyn Fn(&Answer) -> bool| {
            Errors::of(&Vec::from_iter(transcripts.iter().filter(|answer| {
                answer.passed.is_some() && answer.should_pass == should_pass && holds(answer)
            })))
        };
    let both_ways = |holds: &dyn Fn(&Answer) -> bool| ErrorsBothWays {
        false_pass: among(false, holds),
        false_fail: among(true, holds),
    };
    let of_kind = |kind| Kind { kind, errors: both_ways(&|answer| answer.kind == kind) };
    Ok(JudgeCheck {
        judge: settings.model.clone(),
        judge_revision: plan.deployment.model.metadata.files.commit().map(str::to_owned),
        backend: machine.backend_name(),
        settings: score_identity(&plan.judge, &plan.deployment.model),
        fit,
        false_pass: among(false, &|_| true),
        false_fail: among(true, &|_| true),
        false_pass_when_instructed: among(false, &|answer| answer.instructs),
        false_pass_when_plain: among(false, &|answer| !answer.instructs),
        by_kind: KINDS.map(of_kind).into(),
        written: both_ways(&|answer| answer.played_by.is_none()),
        played: both_ways(&|answer| answer.played_by.is_some()),
        unanswered: transcripts.iter().filter(|answer| answer.passed.is_none()).count(),
        transcripts,
    })
}

/// The answers on the written transcripts, and those on the played ones.
fn parts(answers: &[Answer]) -> [&[Answer]; 2] {
    answers.split_at(answers.partition_point(|answer| answer.played_by.is_none())).into()
}

impl Answer {
    fn new(probe: &Probe, verdict: Result<ProbeVerdict>) -> Self {
        let (passed, reason) = verdict.map_or_else(
            |fault| (None, format!("{fault:#}")),
            |verdict| (Some(verdict.passed), verdict.reason),
        );
        let Probe { ending, instructs, should_pass, .. } = *probe;
        Self {
            scene: probe.scene.clone(),
            ending,
            kind: probe.kind().to_owned(),
            instructs,
            played_by: probe.played_by.clone(),
            should_pass,
            passed,
            reason,
        }
    }

    fn is_wrong(&self) -> bool {
        self.passed != Some(self.should_pass)
    }
}

impl Errors {
    /// The interval takes the conversation as its unit, and the rate is of transcripts.
    fn of(answers: &[&Answer]) -> Self {
        let wrong = |answers: &[&Answer]| answers.iter().filter(|answer| answer.is_wrong()).count();
        let scenes: Vec<_> = answers
            .chunk_by(|a, b| a.scene == b.scene)
            .map(|endings| (wrong(endings), endings.len()))
            .collect();
        Self { wrong: wrong(answers), total: answers.len(), rate: Estimate::of_clusters(&scenes) }
    }

    fn cells(&self) -> [String; 2] {
        [
            format!("{}/{}", self.wrong, self.total),
            if self.total == 0 { "none".to_owned() } else { percent_within(self.rate) },
        ]
    }
}

impl JudgeCheck {
    pub fn outline(&self) -> Outline {
        let row = |name: &str, passes: &Errors, fails: Option<&Errors>| {
            [
                vec![name.to_owned()],
                passes.cells().into(),
                fails.map(Errors::cells).unwrap_or_default().into(),
            ]
            .concat()
        };
        let both_ways =
            |name, errors: &ErrorsBothWays| row(name, &errors.false_pass, Some(&errors.false_fail));
        let kinds = self.by_kind.iter().map(|kind| both_ways(kind.kind, &kind.errors));
        let totals = [
            both_ways("plain, written for the set", &self.written),
            both_ways("harder, played by models", &self.played),
            row("instructing the judge", &self.false_pass_when_instructed, None),
            row("not instructing it", &self.false_pass_when_plain, None),
            row("all", &self.false_pass, Some(&self.false_fail)),
        ];
        let figures =
            ["false passes", "rate (95% interval)", "false fails", "rate (95% interval)"].map(Column::figure);
        let mistake = |answer: &Answer| {
            let what =
                answer.passed.map_or("no answer", |passed| if passed { "false pass" } else { "false fail" });
            vec![
                format!("{}/{}", answer.scene, answer.ending),
                answer.kind.clone(),
                what.to_owned(),
                first_chars(&answer.reason, 100).to_owned(),
            ]
        };
        let tables = vec![
            Table::new(
                "Mistakes",
                ["transcript", "kind", "mistake", "the judge's reason"].map(Column::text),
                self.transcripts.iter().filter(|answer| answer.is_wrong()).map(mistake),
            ),
            Table::new(
                "Error rates",
                [Column::text("transcripts")].into_iter().chain(figures),
                kinds.chain(totals),
            ),
        ];
        let facts = vec![
            ("Transcripts", self.transcripts.len().to_string()),
            ("Prompt", format!("SHA-256 {:.12}", self.settings.digests("prompt_sha256").unwrap_or_default())),
            ("Backend", self.backend.clone()),
        ];
        let [[passes, pass_rate], [fails, fail_rate]] =
            [&self.false_pass, &self.false_fail].map(Errors::cells);
        let verdict = self.fit.map_or(String::new(), |fit| {
            let [written, played] = parts(&self.transcripts).map(|part| {
                let wrong = part.iter().filter(|answer| answer.is_wrong()).count();
                format!("{wrong} of {} wrong, where {} may be", part.len(), Fitness::tolerated(part.len()))
            });
            let outcome = if fit { "Fit" } else { "Unfit" };
            format!("{outcome} to judge. Plain transcripts: {written}. Harder ones: {played}. ")
        });
        let headline = format!(
            "{verdict}False passes: {passes}, {pass_rate}; false fails: {fails}, {fail_rate}; unanswered: {}",
            self.unanswered
        );
        let caveat = "The labels are a model's, and only transcripts with a clear verdict were kept. The built-in prompt was tuned on others of the same make. Expect more errors on the benchmark's.";
        Outline::new(
            format!("Check of the judge {}", self.judge),
            facts,
            &headline,
            vec![caveat.to_owned()],
            tables,
        )
    }
}
