//! The dialects that put a section of calls between special tokens, and each call's name and JSON
//! arguments between others: `deepseek3`, `deepseek3.1` and `kimi`.

use ibb_pyjson::Value;

use super::call::{Call, join, to_json, tool_call};
use super::cursor::Cursor;
use super::reply::ToolCall;

pub struct SectionMarkers {
    /// The openers of the section and of a call. Each call is read from its own, so that a broken
    /// one spares its neighbours.
    pub openers: [&'static str; 2],
    pub separator: &'static str,
    pub call_end: &'static str,
    pub section_end: &'static str,
}

pub const DEEPSEEK: SectionMarkers = SectionMarkers {
    openers: ["<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>"],
    separator: "<｜tool▁sep｜>",
    call_end: "<｜tool▁call▁end｜>",
    section_end: "<｜tool▁calls▁end｜>",
};

pub const KIMI: SectionMarkers = SectionMarkers {
    openers: ["<|tool_calls_section_begin|>", "<|tool_call_begin|>"],
    separator: "<|tool_call_argument_begin|>",
    call_end: "<|tool_call_end|>",
    section_end: "<|tool_calls_section_end|>",
};

impl SectionMarkers {
    pub fn inner(&self) -> [&'static str; 3] {
        [self.separator, self.call_end, self.section_end]
    }

    /// Reads one call, whose text between the markers `read_body` knows.
    fn read(
        &self,
        cursor: &mut Cursor,
        read_body: impl FnOnce(&mut Cursor) -> Option<ToolCall>,
    ) -> Option<Vec<ToolCall>> {
        let [_, call_begin] = self.openers;
        cursor.eat(call_begin);
        let call = read_body(cursor)?;
        let is_closed = cursor.close(call_begin, self.call_end).is_some();
        (cursor.eat(self.section_end) || is_closed).then(|| vec![call])
    }

    /// Reads the separator and the JSON after it, which a call that is closed at once may leave out.
    fn read_arguments(&self, cursor: &mut Cursor) -> Option<Value> {
        cursor.expect(self.separator)?;
        if cursor.sees(self.call_end) { Some(Value::Null) } else { cursor.json() }
    }

    fn write(&self, bodies: impl Iterator<Item = String>, between: &str) -> String {
        let [section_begin, call_begin] = self.openers;
        let calls = join(bodies, between, |body| format!("{call_begin}{body}{}", self.call_end));
        format!("{section_begin}{calls}{}", self.section_end)
    }
}

/// Reads `function`, the separator, the name, and the arguments in a Markdown fence.
pub fn read_deepseek3(cursor: &mut Cursor, _: &[Value]) -> Option<Vec<ToolCall>> {
    DEEPSEEK.read(cursor, |cursor| {
        cursor.expect("function")?;
        cursor.expect(DEEPSEEK.separator)?;
        let name = cursor.name()?;
        cursor.expect("```json")?;
        let arguments = cursor.json()?;
        cursor.expect("```").map(|()| tool_call(name, &arguments))
    })
}

pub fn write_deepseek3(calls: &[Call]) -> String {
    let body = |Call { name, arguments }: &Call| {
        format!("function{}{name}\n```json\n{}\n```", DEEPSEEK.separator, to_json(arguments))
    };
    DEEPSEEK.write(calls.iter().map(body), "\n")
}

pub fn read_deepseek3_1(cursor: &mut Cursor, _: &[Value]) -> Option<Vec<ToolCall>> {
    DEEPSEEK.read(cursor, |cursor| {
        let name = cursor.name()?;
        Some(tool_call(name, &DEEPSEEK.read_arguments(cursor)?))
    })
}

pub fn write_deepseek3_1(calls: &[Call]) -> String {
    let body =
        |Call { name, arguments }: &Call| format!("{name}{}{}", DEEPSEEK.separator, to_json(arguments));
    DEEPSEEK.write(calls.iter().map(body), "")
}

/// Kimi names the tool only in the call's id. `index` counts the conversation's calls from 0.
pub fn kimi_call_id(name: &str, index: usize) -> String {
    format!("functions.{name}:{index}")
}

pub fn read_kimi(cursor: &mut Cursor, _: &[Value]) -> Option<Vec<ToolCall>> {
    KIMI.read(cursor, |cursor| {
        cursor.eat("functions.");
        let name = cursor.name()?;
        cursor.expect(":")?;
        cursor.word(|c| c.is_ascii_digit())?;
        Some(tool_call(name, &KIMI.read_arguments(cursor)?))
    })
}

pub fn write_kimi(calls: &[Call]) -> String {
    let body = |(index, call): (usize, &Call)| {
        format!("{}{}{}", kimi_call_id(call.name, index), KIMI.separator, to_json(call.arguments))
    };
    KIMI.write(calls.iter().enumerate().map(body), "")
}
