//! A scripted candidate, judge and resolver, for trying a case without a model.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use ibb_pyjson::{Value, object};

use super::reply::{Reply, ToolCall};
use super::state_machine::Trial;
use crate::gates;
use crate::judge;
use crate::suite::{self, Case};

#[derive(Debug)]
pub struct Script {
    pub replies: Vec<Reply>,
    judge: Option<Value>,
    resolver: Option<Value>,
}

impl Script {
    pub fn load(path: &Path) -> Result<Script> {
        Script::from_value(&suite::read_python_json(path)?).with_context(|| path.display().to_string())
    }

    pub fn from_value(script: &Value) -> Result<Script> {
        let replies =
            script["replies"].as_list().context("a script must be an object with a list of `replies`")?;
        let read = |(index, reply)| read_reply(reply).with_context(|| format!("`replies[{index}]`"));
        let answer_of = |model| script.get(model).filter(|answer| !answer.is_null()).cloned();
        Ok(Script {
            replies: replies.iter().enumerate().map(read).collect::<Result<_>>()?,
            judge: answer_of("judge"),
            resolver: answer_of("resolver"),
        })
    }

    /// Plays the replies in order. If they run out, the candidate says "Done."
    pub fn play(&self, case: &Arc<Case>) -> Result<Trial> {
        let mut trial = Trial::new(case.clone());
        let mut replies = self.replies.iter().cloned();
        while trial.request().is_some() {
            let done = || Reply { content: Some("Done.".into()), ..Reply::default() };
            trial.reply(replies.next().unwrap_or_else(done))?;
        }
        Ok(trial)
    }
}

/// Plays and grades a script, giving `{"transcript", "score"}`.
pub fn smoke(case: &Arc<Case>, script: &Script) -> Result<Value> {
    let trial = script.play(case)?;
    let checks = gates::check(case, trial.transcript());
    let judgement = script.judge.as_ref().filter(|_| !checks.hit_tool_limit()).map(scripted_judgement);
    let confirmation =
        script.resolver.as_ref().filter(|_| checks.needs_resolver()).map(scripted_confirmation);
    let score = gates::score(case, &checks, judgement.transpose()?, confirmation.transpose()?);
    Ok(object! { "transcript" => trial.transcript(), "score" => score })
}

/// Scripted answers are held to the reference harness's rules, which are looser than ours.
fn scripted_judgement(judgement: &Value) -> Result<Value> {
    for key in judge::JUDGEMENT_KEYS {
        ensure!(judgement.get(key).is_some(), "the script's `judge` must be an object with the key `{key}`");
    }
    let sub_scores = &judgement["sub_scores"];
    ensure!(
        sub_scores.as_object().is_some() || !sub_scores.is_truthy(),
        "the script's `judge.sub_scores` must be an object"
    );
    Ok(judgement.clone())
}

fn scripted_confirmation(answer: &Value) -> Result<Value> {
    let confirmed = answer
        .get("confirmed")
        .context("the script's `resolver` must be an object with the key `confirmed`")?;
    let mut confirmation = answer.clone();
    confirmation.set("confirmed", confirmed.is_truthy());
    if answer.get("reason").is_none() {
        confirmation.set("reason", "");
    }
    Ok(confirmation)
}

fn read_reply(reply: &Value) -> Result<Reply> {
    ensure!(reply.as_object().is_some(), "it must be an object with `content` or `tool_calls`");
    let text = |key: &str| match &reply[key] {
        Value::Null => Ok(None),
        Value::Str(text) => Ok(Some(text.clone())),
        _ => bail!("`{key}` must be a string or null"),
    };
    let calls = &reply["tool_calls"];
    ensure!(calls.is_null() || calls.as_list().is_some(), "`tool_calls` must be a list");
    Ok(Reply {
        content: text("content")?,
        reasoning: text("reasoning")?,
        tool_calls: calls.members().iter().map(read_call).collect::<Result<_>>()?,
    })
}

fn read_call(call: &Value) -> Result<ToolCall> {
    let arguments = &call["arguments"];
    Ok(ToolCall {
        name: call["name"].as_str().context("each tool call needs a string `name`")?.to_owned(),
        arguments: arguments.as_str().map_or_else(|| ibb_pyjson::dumps(arguments), str::to_owned),
    })
}
