//! Values that stand raw between tags. Strings have no quotes there, so only the tool's schema tells
//! `0042` or `true` from a string.

use ibb_pyjson::Value;

use super::call::to_json;
use super::cursor::Cursor;
use super::literal::Notation;

fn declared_types(schema: &Value) -> Vec<&str> {
    let named = schema["type"].members().iter().chain([&schema["type"]]).filter_map(Value::as_str);
    let listed = schema["enum"].members().iter().any(|choice| choice.as_str().is_some()).then_some("string");
    let alternatives = ["anyOf", "oneOf"].into_iter().flat_map(|key| schema[key].members());
    named.chain(listed).chain(alternatives.flat_map(declared_types)).collect()
}

/// Text that is not of its declared type is passed on as it is, for the gates to judge.
pub fn typed(text: &str, key: &str, schema: Option<&Value>) -> Value {
    let types = schema.map(|schema| declared_types(&schema["properties"][key])).unwrap_or_default();
    if types.contains(&"string") {
        return if types.contains(&"null") && ["null", "None"].contains(&text) {
            Value::Null
        } else {
            text.into()
        };
    }
    // Some templates print `True` and `['a']`. Python's numbers would turn an id like 44_10 into one.
    let as_python = || {
        let mut cursor = Cursor { rest: text };
        let value = Notation::Python.value(&mut cursor, 0)?;
        (cursor.is_at_end() && !types.is_empty() && value.as_f64().is_none()).then_some(value)
    };
    ibb_pyjson::loads(text).ok().or_else(as_python).unwrap_or_else(|| text.into())
}

pub fn write_value(value: &Value) -> String {
    value.as_str().map_or_else(|| to_json(value), str::to_owned)
}
