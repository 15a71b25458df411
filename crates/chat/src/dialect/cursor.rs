//! A position in a reply, and the small steps that all dialects' readers are made of.

use ibb_pyjson::Value;

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    pub rest: &'a str,
}

impl<'a> Cursor<'a> {
    /// Runs `read`, and moves the cursor only if it succeeds.
    pub fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut ahead = *self;
        let found = read(&mut ahead)?;
        *self = ahead;
        Some(found)
    }

    /// Whether `token` is next, after whitespace.
    pub fn sees(&self, token: &str) -> bool {
        self.rest.trim_start().starts_with(token)
    }

    pub fn is_at_end(&self) -> bool {
        self.rest.trim_start().is_empty()
    }

    /// Takes whitespace and `token`, or nothing.
    pub fn expect(&mut self, token: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(token)?;
        Some(())
    }

    pub fn eat(&mut self, token: &str) -> bool {
        self.expect(token).is_some()
    }

    /// Takes the text before `marker`, and the marker.
    pub fn until(&mut self, marker: &str) -> Option<&'a str> {
        let (before, after) = self.rest.split_once(marker)?;
        self.rest = after;
        Some(before)
    }

    /// Takes the text before the first of `markers`, and that marker if there is one. Each starts with `<`.
    pub fn until_any(&mut self, markers: &[&'static str]) -> (&'a str, Option<&'static str>) {
        let text = self.take_rest();
        for (at, _) in text.match_indices('<') {
            if let Some(marker) = markers.iter().find(|marker| text[at..].starts_with(**marker)) {
                self.rest = &text[at + marker.len()..];
                return (&text[..at], Some(marker));
            }
        }
        (text, None)
    }

    pub fn take_rest(&mut self) -> &'a str {
        std::mem::take(&mut self.rest)
    }

    /// Takes whitespace and at least one character that `belongs`.
    pub fn word(&mut self, belongs: impl Fn(char) -> bool) -> Option<&'a str> {
        let text = self.rest.trim_start();
        let (word, rest) = text.split_at(text.find(|c| !belongs(c)).unwrap_or(text.len()));
        self.rest = rest;
        Some(word).filter(|word| !word.is_empty())
    }

    /// Takes the name of a tool or an argument.
    pub fn name(&mut self) -> Option<&'a str> {
        self.word(|c| !c.is_whitespace() && (!c.is_ascii_punctuation() || "_-.".contains(c)))
    }

    /// Reads one whole value, so a marker inside a string is never taken for syntax.
    pub fn json(&mut self) -> Option<Value> {
        let (value, length) = ibb_pyjson::loads_prefix(self.rest).ok()?;
        self.rest = &self.rest[length..];
        Some(value)
    }

    /// Takes a call's `closer`, which may be missing before the end or the next `opener`.
    pub fn close(&mut self, opener: &str, closer: &str) -> Option<()> {
        (self.eat(closer) || self.is_at_end() || self.sees(opener)).then_some(())
    }

    /// Takes items separated by commas, an optional trailing comma, and `closer`.
    pub fn list<T>(&mut self, closer: &str, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(closer) {
            items.push(item(self)?);
            if !self.sees(closer) {
                self.expect(",")?;
            }
        }
        Some(items)
    }
}
