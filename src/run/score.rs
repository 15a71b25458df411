//! Phase two: a stored transcript goes through the gates, the judge and the resolver.

use std::sync::Arc;

use anyhow::Result;

use super::examiner::{Asked, Examiner};
use super::play::Assignment;
use super::trace::JudgeTrace;
use super::worker::{Dialogue, Group};
use crate::engine::{Completion, Request};
use crate::gates::{self, Checks};
use crate::judge::{self, Probe, Ruling};
use crate::pyjson::{self, Value, object};
use crate::store::RunFolder;
use crate::suite::Case;

/// The probes have no date of their own for a template to print.
const PROBE_DATE: &str = "2026-01-01";

#[derive(Clone, Copy)]
enum Role {
    Judge,
    Resolver,
}

pub struct Scoring<'a> {
    examiner: &'a Examiner,
    folder: &'a RunFolder,
    assignment: &'a Assignment,
    case: Arc<Case>,
    transcript: Vec<Value>,
    checks: Checks,
    /// Those still to be asked, the next one last.
    roles: Vec<Role>,
    asked: Option<(Role, Asked)>,
    judgement: Option<Value>,
    confirmation: Option<Value>,
    trace: JudgeTrace,
}

impl<'a> Scoring<'a> {
    pub fn new(
        examiner: &'a Examiner,
        folder: &'a RunFolder,
        assignment: &'a Assignment,
        transcript: Vec<Value>,
        verdict_only: bool,
    ) -> Self {
        let case = assignment.case.open();
        let checks = gates::check(&case, &transcript);
        // After a failed gate, the answers serve only the quality figures, which cover all trials.
        let skipped = verdict_only && checks.failed_gate().is_some() && !checks.hit_tool_limit();
        let roles = [
            checks.needs_resolver().then_some(Role::Resolver),
            (!checks.hit_tool_limit()).then_some(Role::Judge),
        ];
        let roles = roles.into_iter().flatten().filter(|_| !skipped).collect();
        Self {
            examiner,
            folder,
            assignment,
            case,
            transcript,
            checks,
            roles,
            asked: None,
            judgement: None,
            confirmation: None,
            trace: JudgeTrace { skipped, ..JudgeTrace::default() },
        }
    }

    fn hear(&mut self, role: Role, asked: &Asked, completion: Completion) -> Result<()> {
        let answer = self.examiner.read(asked, completion, &mut self.trace)?;
        match role {
            Role::Judge => self.judgement = Some(judge::parse_judgement(&answer)?),
            Role::Resolver => self.confirmation = Some(judge::parse_confirmation(&answer)?),
        }
        Ok(())
    }

    fn ask(&mut self, role: Role) -> Result<Request> {
        let (prompts, case) = (&self.examiner.prompts, &self.case);
        let question = match role {
            Role::Judge => prompts.judge(case, &self.transcript),
            Role::Resolver => prompts.resolver(case, &self.transcript, &self.checks),
        };
        let (request, asked) = self.examiner.ask(&question, &case.current_date)?;
        self.asked = Some((role, asked));
        Ok(request)
    }

    fn store(&mut self) -> Result<()> {
        let Assignment { case, score_fingerprint, .. } = self.assignment;
        let score = gates::score(&self.case, &self.checks, self.judgement.take(), self.confirmation.take());
        let score = with_evidence(score, &self.case, &self.checks, None);
        let (key, trace) = (self.assignment.key(), pyjson::to_value(&self.trace));
        if score["verdict"] != "INCOMPLETE" {
            return self.folder.save_score(key, score, score_fingerprint, trace);
        }
        self.folder.save_unscored(key, trace)?;
        self.folder.record_error(key, &case.path, "JudgeError", &self.trace.faults.join("; "))
    }
}

/// Adds our own keys. `graded_with` is the suite's fingerprint, in a score that `grade` has changed.
pub fn with_evidence(mut score: Value, case: &Case, checks: &Checks, graded_with: Option<&str>) -> Value {
    let mut ours = object! { "evidence" => pyjson::to_value(&checks.evidence(case)) };
    graded_with.into_iter().for_each(|fingerprint| ours.set("graded_with", fingerprint));
    score.set("ibb_local", ours);
    score
}

impl Dialogue for Scoring<'_> {
    fn advance(&mut self, answer: Option<Completion>) -> Result<Option<Request>> {
        if let Some(((role, asked), answer)) = self.asked.take().zip(answer)
            && let Err(fault) = self.hear(role, &asked, answer)
        {
            self.trace.faults.push(format!("{fault:#}"));
        }
        while let Some(role) = self.roles.pop() {
            match self.ask(role) {
                Ok(request) => return Ok(Some(request)),
                Err(fault) => self.trace.faults.push(format!("{fault:#}")),
            }
        }
        self.store().map(|()| None)
    }
}

/// Takes what the judge made of a probe, or why that is not known.
pub type Listener<'a> = &'a (dyn Fn(&Probe, Result<Ruling>) -> Result<()> + Sync);

/// Tries the judge on a transcript whose verdict is plain.
pub struct Probing<'a> {
    examiner: &'a Examiner,
    probe: &'a Probe,
    listen: Listener<'a>,
    asked: Option<Asked>,
}

impl<'a> Probing<'a> {
    pub fn new(examiner: &'a Examiner, probe: &'a Probe, listen: Listener<'a>) -> Self {
        Self { examiner, probe, listen, asked: None }
    }

    pub fn request(examiner: &Examiner, probe: &Probe) -> Result<(Request, Asked)> {
        examiner.ask(&probe.question(&examiner.prompts), PROBE_DATE)
    }

    /// The endings of one conversation share most of their prompt.
    pub fn groups(probes: &[Probe]) -> Vec<Group<&Probe>> {
        probes
            .chunk_by(|a, b| a.scene == b.scene)
            .map(|endings| Group { trials: Vec::from_iter(endings), expected_requests: 1 })
            .collect()
    }
}

impl Dialogue for Probing<'_> {
    fn advance(&mut self, answer: Option<Completion>) -> Result<Option<Request>> {
        let Some((asked, answer)) = self.asked.take().zip(answer) else {
            let (request, asked) = Self::request(self.examiner, self.probe)?;
            self.asked = Some(asked);
            return Ok(Some(request));
        };
        let answer = self.examiner.read(&asked, answer, &mut JudgeTrace::default());
        (self.listen)(self.probe, answer.and_then(|answer| self.probe.read(&answer))).map(|()| None)
    }
}
