//! The dialects that write a block of `<invoke name="f">` elements, each with a
//! `<parameter name="key">` for each argument: `minimax`, `dsml`, and the calls of `muse`.

use ibb_pyjson::{Object, Value};

use super::call::{Call, add_argument, join, schema_of, tool_call};
use super::cursor::Cursor;
use super::raw_value::{typed, write_value};
use super::reply::ToolCall;

/// Each pair of tags is an opener and a closer.
pub struct InvokeTags {
    pub block: [&'static str; 2],
    invoke: [&'static str; 2],
    parameter: [&'static str; 2],
    /// Whether a parameter says in a `string` attribute if its value is text or JSON.
    marks_strings: bool,
}

pub const MINIMAX: InvokeTags = InvokeTags {
    block: ["<minimax:tool_call>", "</minimax:tool_call>"],
    invoke: ["<invoke name=", "</invoke>"],
    parameter: ["<parameter name=", "</parameter>"],
    marks_strings: false,
};

pub const DSML: InvokeTags = InvokeTags {
    block: ["<｜DSML｜function_calls>", "</｜DSML｜function_calls>"],
    invoke: ["<｜DSML｜invoke name=", "</｜DSML｜invoke>"],
    parameter: ["<｜DSML｜parameter name=", "</｜DSML｜parameter>"],
    marks_strings: true,
};

pub const ATEM: InvokeTags = InvokeTags {
    block: ["<atem:function_calls>", "</atem:function_calls>"],
    invoke: ["<atem:invoke name=", "</atem:invoke>"],
    parameter: ["<atem:parameter name=", "</atem:parameter>"],
    marks_strings: false,
};

impl InvokeTags {
    pub fn inner(&self) -> [&'static str; 5] {
        [self.block[1], self.invoke[0], self.invoke[1], self.parameter[0], self.parameter[1]]
    }

    /// Reads the calls after the block's opener. A broken one ends the list and stays text.
    pub fn read(&self, cursor: &mut Cursor, tools: &[Value]) -> Option<Vec<ToolCall>> {
        let calls: Vec<ToolCall> =
            std::iter::from_fn(|| cursor.attempt(|cursor| self.read_call(cursor, tools))).collect();
        cursor.eat(self.block[1]);
        (!calls.is_empty()).then_some(calls)
    }

    fn read_call(&self, cursor: &mut Cursor, tools: &[Value]) -> Option<ToolCall> {
        cursor.expect(self.invoke[0])?;
        let name = undoubled(attribute(cursor)?, tools);
        cursor.expect(">")?;
        let schema = schema_of(tools, name);
        let mut arguments = Object::new();
        while cursor.eat(self.parameter[0]) {
            let key = attribute(cursor)?;
            let is_string = match self.marks_strings && cursor.eat("string=") {
                true => Some(attribute(cursor)?.parse::<bool>().ok()?),
                false => None,
            };
            cursor.expect(">")?;
            let text = self.read_value(cursor)?;
            let value = match is_string {
                Some(true) => text.into(),
                Some(false) => ibb_pyjson::loads(text).unwrap_or_else(|_| text.into()),
                None => typed(text, key, schema),
            };
            add_argument(&mut arguments, key, value)?;
        }
        cursor.expect(self.invoke[1]).map(|()| tool_call(name, &arguments.into()))
    }

    /// Nothing tells a quoted tag from syntax, so a value ends at its first tag, which must be its closer.
    fn read_value<'a>(&self, cursor: &mut Cursor<'a>) -> Option<&'a str> {
        let (text, tag) = cursor.until_any([self.invoke, self.parameter].as_flattened());
        (tag? == self.parameter[1]).then_some(text)
    }

    pub fn write(&self, calls: &[Call]) -> String {
        let Self { block: [open, close], invoke: [invoke, end_invoke], parameter: [parameter, end], .. } =
            self;
        let calls = join(calls, "", |call| {
            let arguments = join(call.arguments.entries(), "", |(key, value)| {
                let is_string = value.as_str().is_some();
                let mark =
                    if self.marks_strings { format!(" string=\"{is_string}\"") } else { String::new() };
                format!("{parameter}\"{key}\"{mark}>{}{end}\n", write_value(value))
            });
            format!("{invoke}\"{}\">\n{arguments}{end_invoke}\n", call.name)
        });
        format!("{open}\n{calls}{close}")
    }
}

/// Takes the value of an attribute, in either kind of quotes or in none.
fn attribute<'a>(cursor: &mut Cursor<'a>) -> Option<&'a str> {
    let Some(quote) = ["\"", "'"].into_iter().find(|quote| cursor.eat(quote)) else { return cursor.name() };
    let value = cursor.word(|c| !quote.contains(c) && !"<>\n".contains(c))?.trim_end();
    cursor.expect(quote).map(|()| value)
}

/// Muse Glimmer's template lists the tool `f` as the namespace `f.*`, so the model may call `f.f`.
fn undoubled<'a>(name: &'a str, tools: &[Value]) -> &'a str {
    let is_tool = |name| schema_of(tools, name).is_some();
    match name.split_once('.') {
        Some((namespace, tool)) if namespace == tool && is_tool(tool) && !is_tool(name) => tool,
        _ => name,
    }
}
