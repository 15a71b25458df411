//! Turns a question for the judge into a request under a grammar, and the completion into its answer.

use anyhow::{Context, Result, bail, ensure};
use ibb_benchmark::judge::{Probe, Prompts, Question};
use ibb_chat::{Chat, ReasoningTokens};
use ibb_engine::{Completion, Finish, Grammars, Reasoning, Request};
use ibb_files::Role;
use ibb_pyjson::object;
use ibb_results::record::{JudgeTrace, TracedCompletion};

use super::play::traced_call;
use crate::models::{Limits, ModelMetadata};
use crate::settings::JudgeOptions;

/// More than the bounded strings of an answer can take, even at one token a byte.
const MAX_ANSWER_TOKENS: usize = 6144;

pub struct Judge {
    pub prompts: Prompts,
    pub chat: Chat,
    grammars: Grammars,
    limits: Limits,
    pub reasoning_tokens: usize,
}

/// What is needed to read the answer to a request.
pub struct Asked {
    prompt_tokens: usize,
    reasoning: Option<Reasoning>,
}

impl Asked {
    /// The most tokens that reasoning may take.
    pub fn reasoning_tokens(&self) -> usize {
        self.reasoning.as_ref().map_or(0, |reasoning| reasoning.max_tokens)
    }
}

impl Judge {
    pub fn new(model: &ModelMetadata, options: &JudgeOptions) -> Result<Self> {
        let chat = model.chat.with_role(&model.files, &options.chat, Role::Judge)?;
        chat.check_instructions().with_context(|| model.cannot_judge())?;
        let prompts = options.prompts()?;
        let grammars =
            chat.encoder().and_then(|encoder| Grammars::load(chat.vocabulary(), &chat.stop_tokens, encoder));
        let grammars = grammars.with_context(|| {
            format!("{} cannot be used under a grammar; choose another --judge", chat.origin.file.display())
        })?;
        Ok(Self {
            prompts,
            chat,
            grammars,
            limits: model.limits.as_judge(),
            reasoning_tokens: options.reasoning_tokens(),
        })
    }

    pub fn ask(&self, question: &Question, date: &str) -> Result<(Request, Asked)> {
        let messages = [
            object! { "role" => "system", "content" => &question.system },
            object! { "role" => "user", "content" => self.chat.quote(&question.user)? },
        ];
        let prompt = self.chat.prompt(&messages, &[], date)?;
        let (tokens, reasoning) = self.chat.prefill_answer(prompt)?;
        self.limits.check_tokens(&tokens)?;
        let room = self.limits.room_after(&tokens)?;
        // In a short context, reasoning leaves at least half of the room to the answer.
        let reasoning_tokens = self.reasoning_tokens.min(room - MAX_ANSWER_TOKENS.min(room / 2));
        let reasoning = reasoning.map(|ReasoningTokens { open, close, separator, opened_by_prompt }| {
            Reasoning { open, close, separator, opened_by_prompt, max_tokens: reasoning_tokens }
        });
        let guide = Some(self.grammars.guide(&question.schema, reasoning.clone())?);
        let asked = Asked { prompt_tokens: tokens.len(), reasoning };
        Ok((
            Request {
                guide,
                suppression: self.limits.suppression(&self.chat),
                ..Request::new(0, tokens, room.min(reasoning_tokens + MAX_ANSWER_TOKENS))
            },
            asked,
        ))
    }

    /// The request that puts one transcript of the judge's check to it.
    pub fn ask_probe(&self, probe: &Probe) -> Result<(Request, Asked)> {
        self.ask(&probe.question(&self.prompts), &probe.date)
    }

    /// The answer without the reasoning before it. The whole reply goes into `trace`.
    pub fn read(&self, asked: &Asked, completion: Completion, trace: &mut JudgeTrace) -> Result<String> {
        let closed_at = asked
            .reasoning
            .as_ref()
            .and_then(|reasoning| completion.tokens.iter().position(|&token| token == reasoning.close));
        let at_limit = asked.reasoning.as_ref().zip(closed_at).is_some_and(|(reasoning, closed_at)| {
            closed_at >= reasoning.max_tokens + usize::from(!reasoning.opened_by_prompt)
        });
        let answer_start = asked
            .reasoning
            .as_ref()
            .zip(closed_at)
            .map_or(0, |(reasoning, at)| at + 1 + reasoning.separator.len());
        let answer = self.chat.decode(completion.tokens.get(answer_start..).unwrap_or_default())?;
        let (finish, text) = (completion.finish.clone(), self.chat.decode(&completion.tokens)?);
        trace.calls.push(TracedCompletion {
            unclosed_reasoning: at_limit,
            ..traced_call(asked.prompt_tokens, completion, text)
        });
        if let Finish::Failed(cause) = finish {
            bail!(cause);
        }
        ensure!(finish == Finish::GrammarComplete, "the answer was cut at the end of the judge's context");
        Ok(answer)
    }
}
