//! What a report says, apart from how it looks.

use serde::Serialize;

use super::paths::PathShortener;
use super::patterns::Patterns;
use super::table::Table;

/// Pairs of a label and its text.
pub type Facts = Vec<(String, String)>;

#[derive(Serialize)]
pub struct Outline {
    pub title: String,
    /// Plain paragraphs that open a report on runs, of which the first is the answer. An outline without
    /// them ends with its headline.
    pub answer: Vec<String>,
    pub patterns: Patterns,
    pub facts: Facts,
    /// The result in one line.
    pub headline: String,
    /// What must be read together with the headline.
    pub caveats: Vec<String>,
    pub tables: Vec<Table>,
    /// Further lists of facts, each with its title.
    pub appendices: Vec<(String, Facts)>,
}

impl Outline {
    /// Tables without rows are left out.
    pub fn new(
        title: String,
        facts: Vec<(&str, String)>,
        headline: &str,
        caveats: Vec<String>,
        mut tables: Vec<Table>,
    ) -> Self {
        tables.retain(|table| !table.rows.is_empty());
        Self {
            title,
            answer: Vec::new(),
            patterns: Patterns::default(),
            facts: owned(facts),
            headline: headline.to_owned(),
            caveats,
            tables,
            appendices: Vec::new(),
        }
    }

    pub(super) fn opening_with(self, answer: Vec<String>, patterns: Patterns) -> Self {
        Self { answer, patterns, ..self }
    }

    /// The facts of a report that opens with its answer, led by its headline.
    pub(super) fn facts_with_headline(&self) -> Facts {
        let headline = (!self.headline.is_empty()).then(|| ("In one line".to_owned(), self.headline.clone()));
        headline.into_iter().chain(self.facts.iter().cloned()).collect()
    }

    pub fn with_appendix(mut self, title: &str, facts: Vec<(&str, String)>) -> Self {
        self.appendices.extend((!facts.is_empty()).then(|| (title.to_owned(), owned(facts))));
        self
    }

    pub(super) fn without_paths(mut self, shortener: &PathShortener) -> Self {
        let facts = self.facts.iter_mut().chain(self.appendices.iter_mut().flat_map(|(_, facts)| facts));
        let texts = facts
            .map(|(_, text)| text)
            .chain(&mut self.answer)
            .chain(&mut self.caveats)
            .chain([&mut self.headline]);
        for text in texts {
            *text = shortener.apply(text);
        }
        self
    }
}

fn owned(facts: Vec<(&str, String)>) -> Facts {
    facts.into_iter().map(|(label, text)| (label.to_owned(), text)).collect()
}
