//! A judge that is loaded without a candidate.

use anyhow::{Context, Result};

use super::driver::Seat;
use super::examiner::Examiner;
use super::machine::{Allocation, Machine};
use super::participant::{Applicant, Participant};
use super::phases::Judge;
use super::settings::{Judging, Resources};
use super::sizing::Shape;
use crate::chat::Role;
use crate::hub::Source;

pub struct JudgeSettings {
    pub model: String,
    pub judging: Judging,
    pub resources: Resources,
    pub source: Source,
}

pub struct LoneJudge {
    pub participant: Participant,
    pub examiner: Examiner,
    pub machine: Machine,
    allocation: Allocation,
}

impl LoneJudge {
    pub fn new(settings: &JudgeSettings, shape: impl FnOnce(&Examiner) -> Result<Shape>) -> Result<Self> {
        let JudgeSettings { model, judging, resources, source } = settings;
        let applicant = Applicant::open_judge(source, model, judging)?;
        let examiner = applicant.examiner(judging)?;
        let shape = shape(&examiner).with_context(|| applicant.cannot_judge())?;
        let participant = applicant.admit(source)?;
        let machine = Machine::new(resources, &[&participant.model])?;
        let allocation = machine.allocate(model, &participant.model, shape)?;
        Ok(Self { participant, examiner, machine, allocation })
    }

    pub fn seated(&self) -> Judge<'_> {
        Judge {
            examiner: &self.examiner,
            seat: Seat { role: Role::Judge, participant: &self.participant, allocation: &self.allocation },
        }
    }
}
