//! Phase two: a stored transcript goes through the gates, the judge and the resolver.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context, Result};

use super::examiner::{Asked, Examiner};
use super::play::Assignment;
use super::trace::JudgeTrace;
use super::worker::Dialogue;
use crate::engine::{Completion, Request};
use crate::gates::{self, Checks};
use crate::judge::{self, Probe};
use crate::pyjson::{self, Value};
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
    examiner: &'a Examiner<'a>,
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
        examiner: &'a Examiner<'a>,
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
        let (key, trace) = (self.assignment.key(), pyjson::to_value(&self.trace));
        if score["verdict"] != "INCOMPLETE" {
            return self.folder.save_score(key, score, score_fingerprint, trace);
        }
        self.folder.save_unscored(key, trace)?;
        self.folder.record_error(key, &case.path, "JudgeError", &self.trace.faults.join("; "))
    }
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

/// Tries the judge on a transcript whose verdict is plain.
pub struct Probing<'a> {
    examiner: &'a Examiner<'a>,
    probe: Probe,
    right_answers: &'a AtomicUsize,
    asked: Option<Asked>,
}

impl<'a> Probing<'a> {
    pub fn new(examiner: &'a Examiner<'a>, probe: Probe, right_answers: &'a AtomicUsize) -> Self {
        Self { examiner, probe, right_answers, asked: None }
    }

    pub fn request(examiner: &Examiner, probe: Probe) -> Result<(Request, Asked)> {
        examiner.ask(&probe.question(&examiner.prompts), PROBE_DATE)
    }
}

impl Dialogue for Probing<'_> {
    fn advance(&mut self, answer: Option<Completion>) -> Result<Option<Request>> {
        let Some((asked, answer)) = self.asked.take().zip(answer) else {
            let (request, asked) = Self::request(self.examiner, self.probe)?;
            self.asked = Some(asked);
            return Ok(Some(request));
        };
        // A probe that got no answer says nothing of the judge, and the trials would fare no better.
        let answer = self
            .examiner
            .read(&asked, answer, &mut JudgeTrace::default())
            .context("the judge could not answer a probe")?;
        if judge::parse_judgement(&answer).is_ok_and(|judgement| self.probe.is_right(&judgement)) {
            self.right_answers.fetch_add(1, Ordering::Relaxed);
        }
        Ok(None)
    }
}
