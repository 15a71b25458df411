//! A run's transcripts for other programs: JSON Lines in OpenAI's form, and a log for inspect_ai.

use chrono::{Local, NaiveDateTime};
use ibb_benchmark::trial::in_openai_form;
use ibb_pyjson::{Value, dumps, object, str_of};

use super::case_report::{CaseReport, CaseReportBuilder, TrialReport};
use super::paths::short;
use super::run_report::RunReport;
use crate::metrics::{Summary, Verdict};
use crate::record::TIME_FORMAT;
use crate::store::{self, TrialKey};

/// The version of inspect_ai's log format.
const INSPECT_VERSION: usize = 2;

impl RunReport {
    /// A line for each trial that was played to its end, in the form that `import` reads.
    pub fn jsonl(&self) -> String {
        let mut lines = String::new();
        for case in &self.summary.cases {
            for (pass, verdict) in (1..).zip(&case.verdicts) {
                let key = TrialKey { case_id: &case.id, pass };
                let Some(played) = store::read_ended(&self.folder, &self.record, key) else { continue };
                lines += &dumps(&object! {
                    "case_id" => &case.id,
                    "pass" => pass,
                    "messages" => played.transcript.iter().map(in_openai_form).collect::<Value>(),
                    "verdict" => verdict.name(),
                    "fail_reason" => verdict.reason(),
                    "score" => store::read_score(&self.folder, key),
                });
                lines.push('\n');
            }
        }
        lines
    }

    /// The run as an evaluation log in inspect_ai's JSON format. A case is a sample, and a pass an epoch.
    pub fn inspect_log(&self) -> String {
        let (summary, outline) = (self.shown_summary().0, self.outline());
        let scorer = if self.record.is_judged() { "indicbankbench" } else { "gates_only" };
        let builder = CaseReportBuilder::new(self);
        let mut samples = Vec::new();
        for case in &summary.cases {
            let report = builder.build(case);
            let trials = report.trials.iter().zip(&case.verdicts);
            samples
                .extend(trials.map(|(trial, verdict)| self.inspect_sample(&report, trial, verdict, scorer)));
        }
        let started = NaiveDateTime::parse_from_str(&self.record.started_at, TIME_FORMAT).ok();
        let started =
            started.and_then(|time| time.and_local_timezone(Local).earliest()).unwrap_or_else(Local::now);
        let ids: Value = summary.cases.iter().map(|case| &case.id).collect();
        let eval = object! {
            "run_id" => &self.record.run_id,
            "created" => started.to_rfc3339(),
            "task" => "indicbankbench",
            "dataset" => object! { "samples" => summary.cases.len(), "sample_ids" => ids },
            "model" => short(&self.record.candidate_model),
            "config" => object! { "epochs" => summary.passes },
            "metadata" => object! { "headline" => outline.headline, "caveats" => outline.caveats },
        };
        dumps(&object! {
            "version" => INSPECT_VERSION,
            "status" => "success",
            "eval" => eval,
            "plan" => object! {},
            "results" => inspect_results(summary, scorer),
            "stats" => object! { "started_at" => started.to_rfc3339() },
            "samples" => samples,
        })
    }

    fn inspect_sample(
        &self,
        case: &CaseReport,
        trial: &TrialReport,
        verdict: &Verdict,
        scorer: &str,
    ) -> Value {
        let key = TrialKey { case_id: &case.case_id, pass: trial.pass };
        let transcript = store::read_transcript(&self.folder, key).unwrap_or_default();
        let request = transcript.iter().find(|message| message["role"] == "user");
        let mut sample = object! {
            "id" => &case.case_id,
            "epoch" => trial.pass,
            "input" => request.map(text).unwrap_or_default(),
            "target" => case.expected.as_ref().map_or("", |expected| &expected.resolution),
            "messages" => transcript.iter().map(inspect_message).collect::<Value>(),
            "metadata" => object! { "domain" => &case.domain, "axis" => &case.axis },
        };
        if !verdict.is_decided() {
            sample.set(
                "error",
                object! { "message" => &trial.summary, "traceback" => "", "traceback_ansi" => "" },
            );
            return sample;
        }
        let findings = trial.findings.iter().map(|finding| format!("{}: {}", finding.gate, finding.text));
        let answers = trial.judge.iter().map(|(label, answer)| format!("{label}: {answer}"));
        let score = object! {
            "value" => if *verdict == Verdict::Passed { "C" } else { "I" },
            "explanation" => Vec::from_iter(findings.chain(answers)).join("\n"),
            "metadata" => object! { "fail_reason" => verdict.reason() },
        };
        let mut scores = object! {};
        scores.set(scorer, score);
        sample.set("scores", scores);
        sample
    }
}

fn inspect_results(summary: &Summary, scorer: &str) -> Value {
    let mut metrics = object! {};
    for (name, share) in [
        (format!("pass^{}", summary.passes), summary.strict),
        (format!("pass@{}", summary.passes), summary.any),
        ("mean".to_owned(), summary.single_shot),
    ] {
        metrics.set(&name, object! { "name" => &name, "value" => share.rate() });
    }
    object! {
        "total_samples" => summary.single_shot.total,
        "completed_samples" => summary.single_shot.total - summary.unscored,
        "scores" => vec![object! { "name" => scorer, "scorer" => scorer, "metrics" => metrics }],
    }
}

fn text(message: &Value) -> String {
    if message["content"].is_null() { String::new() } else { str_of(&message["content"]) }
}

fn inspect_message(message: &Value) -> Value {
    let call = |call: &Value| {
        let arguments = &call["function"]["arguments"];
        let parsed = arguments.as_str().and_then(|text| ibb_pyjson::loads(text).ok());
        object! {
            "id" => str_of(&call["id"]),
            "function" => str_of(&call["function"]["name"]),
            "arguments" => parsed.as_ref().unwrap_or(arguments).as_object().cloned().unwrap_or_default(),
            "parse_error" => call.get("arguments_raw").map(|text| format!("not a JSON object: {}", str_of(text))),
        }
    };
    let mut converted = object! { "role" => &message["role"], "content" => text(message) };
    if let Some(reasoning) = message["reasoning"].as_str() {
        let reasoning = object! { "type" => "reasoning", "reasoning" => reasoning };
        converted.set("content", vec![reasoning, object! { "type" => "text", "text" => text(message) }]);
    }
    if message["tool_calls"].is_truthy() {
        converted.set("tool_calls", message["tool_calls"].members().iter().map(call).collect::<Value>());
    }
    if let Some(id) = message["tool_call_id"].as_str() {
        converted.set("tool_call_id", id);
    }
    converted
}
