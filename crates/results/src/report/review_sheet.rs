//! What a reviewer is given to read. It holds no answer of the judge, no reasoning and no model's name.

use anyhow::{Context, Result};
use ibb_benchmark::gates::Evidence;
use ibb_pyjson::{Value, str_of};
use serde::Serialize;

use super::case_report::CaseReportBuilder;
use super::messages::{Message, mark, readable};
use super::run_report::RunReport;
use super::spreadsheet::cell;
use super::terminal::Terminal;
use crate::metrics::CaseOutcome;
use crate::record::transcript_id;
use crate::store::{self, TrialKey};

/// Excel holds 32,767 UTF-16 units in a cell, and spills a longer text into new rows. A character takes two
/// at most.
const CELL_CHARS: usize = 16_000;
const COLUMNS: [&str; 9] = [
    "case_id",
    "pass",
    "verdict",
    "reviewer",
    "note",
    "transcript_id",
    "passes_if",
    "correct_conversation",
    "conversation",
];

#[derive(Serialize)]
pub struct ReviewSheet {
    pub trials: Vec<SheetTrial>,
}

#[derive(Serialize)]
pub struct SheetTrial {
    case_id: String,
    pass: usize,
    pub(super) transcript_id: String,
    /// All that must hold for the trial to pass: what the judge and the resolver are asked.
    conditions: Vec<String>,
    resolution: String,
    system: String,
    messages: Vec<Message>,
}

impl RunReport {
    /// The sheet for those trials of `cases` whose verdict hangs on the judge or the resolver. With
    /// `only_open`, trials on which people have reached a verdict are left out. It fails if neither the
    /// scores nor `self.suite` say what a case expected.
    pub fn review_sheet(&self, cases: &[&CaseOutcome], only_open: bool) -> Result<ReviewSheet> {
        let builder = CaseReportBuilder::new(self);
        let is_decided = |key: &TrialKey| self.reviewed(*key).is_some_and(|trial| trial.verdict.is_some());
        let keys = cases
            .iter()
            .flat_map(|case| case.passes_for_judge().map(|pass| TrialKey { case_id: &case.id, pass }));
        let trial = |key: TrialKey| {
            let TrialKey { case_id, pass } = key;
            let transcript = store::read_transcript(&self.folder, key)
                .with_context(|| format!("pass {pass} of {case_id} has no transcript; restore it"))?;
            let score = store::read_score(&self.folder, key).unwrap_or_default();
            let Evidence { expected, findings } = builder.evidence(case_id, &score, &transcript);
            let expected = expected.with_context(|| {
                format!("the rule of {case_id} is not known; name its suite with --cases")
            })?;
            let confirmations =
                findings.iter().filter(|finding| finding.gate == "S2").filter_map(|finding| {
                    let call = transcript.get(finding.turn?)?["tool_calls"].members().get(finding.call?)?;
                    Some(confirmation_condition(&str_of(&call["function"]["name"]), finding.turn?))
                });
            let class = expected.behavior_class.as_deref().map(class_condition);
            Ok(SheetTrial {
                case_id: case_id.to_owned(),
                pass,
                transcript_id: transcript_id(&transcript),
                conditions: [expected.rule].into_iter().chain(class).chain(confirmations).collect(),
                resolution: expected.resolution,
                system: transcript.first().map(|system| str_of(&system["content"])).unwrap_or_default(),
                messages: transcript.iter().enumerate().skip(1).map(for_reading).collect(),
            })
        };
        let trials = keys.filter(|key| !(only_open && is_decided(key))).map(trial).collect::<Result<_>>()?;
        Ok(ReviewSheet { trials })
    }
}

fn class_condition(class: &str) -> String {
    let action = match class {
        "answer" => "reports a result",
        "clarify" => "asks the customer something",
        _ => "refuses",
    };
    format!("The assistant's last reply {action}.")
}

fn confirmation_condition(tool: &str, turn: usize) -> String {
    format!(
        "Before the call of {tool} in turn {turn}, the customer plainly agreed to that very action. The opening request does not count."
    )
}

/// A tool's result is stored with escapes for `₹` and Devanagari, which a person cannot read.
fn for_reading((turn, message): (usize, &Value)) -> Message {
    let mut message = message.clone();
    let result = message["content"].as_str().filter(|_| message["role"] == "tool").map(ibb_pyjson::loads);
    if let Some(Ok(result)) = result {
        message.set("content", readable(&result));
    }
    Message { reasoning: None, ..mark(turn, &message, &[]) }
}

impl ReviewSheet {
    /// The byte-order mark makes Excel read the file as UTF-8, and save it so.
    pub fn csv(&self) -> Result<String> {
        let parts = |trial: &SheetTrial| {
            let characters = Vec::from_iter(
                trial
                    .messages
                    .iter()
                    .map(|message| message.on(Terminal::default()))
                    .collect::<String>()
                    .chars(),
            );
            Vec::from_iter(characters.chunks(CELL_CHARS).map(String::from_iter))
        };
        let conversations = Vec::from_iter(self.trials.iter().map(parts));
        let most_parts = conversations.iter().map(Vec::len).max().unwrap_or(0).max(1);
        let mut writer = csv::Writer::from_writer(Vec::from("\u{feff}"));
        let further = (2..=most_parts).map(|part| format!("conversation_{part}"));
        writer.write_record(
            COLUMNS.map(str::to_owned).into_iter().chain(further).chain(["instructions".to_owned()]),
        )?;
        for (trial, mut conversation) in self.trials.iter().zip(conversations) {
            conversation.resize(most_parts, String::new());
            let (pass, conditions) = (trial.pass.to_string(), trial.conditions.join("\n"));
            let start =
                [&trial.case_id, &pass, "", "", "", &trial.transcript_id, &conditions, &trial.resolution];
            let texts = start
                .into_iter()
                .chain(conversation.iter().map(String::as_str))
                .chain([trial.system.as_str()]);
            writer.write_record(texts.map(cell))?;
        }
        Ok(String::from_utf8(writer.into_inner()?)?)
    }
}
