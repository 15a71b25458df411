//! An outline as Markdown. Whatever came from a case or a model stays text.

use super::outline::{Facts, Outline};
use super::patterns::{PatternCount, Patterns};
use super::table::{Column, Table};
use super::text::one_line;

impl Outline {
    pub fn markdown(&self) -> String {
        let list = |facts: &Facts| {
            lines(facts.iter().map(|(label, text)| format!("- {}: {}", escape(label), escape(text))))
        };
        let mut blocks = vec![format!("# {}", escape(&self.title))];
        match self.answer.split_first() {
            Some((answer, terms)) => {
                blocks.push(format!("**{}**", escape(answer.trim())));
                blocks.extend(terms.iter().map(|paragraph| escape(paragraph)));
            }
            None => blocks.extend([list(&self.facts), format!("## {}", escape(&self.headline))]),
        }
        // With nothing before it, a caveat's first characters could start a heading or a list.
        blocks.extend(self.caveats.iter().map(|caveat| format!("> Note: {}", escape(caveat))));
        for table in pattern_table(&self.patterns).iter().chain(&self.tables) {
            blocks.push(format!("## {}", escape(&table.title)));
            blocks.extend(table.note.as_deref().map(escape));
            blocks.push(markdown_table(table));
        }
        let about = (!self.answer.is_empty()).then(|| ("Details".to_owned(), self.facts_with_headline()));
        for (title, facts) in about.iter().chain(&self.appendices) {
            blocks.extend([format!("## {}", escape(title)), list(facts)]);
        }
        blocks.join("\n\n") + "\n"
    }
}

fn pattern_table(patterns: &Patterns) -> Option<Table> {
    let counts = match &patterns.runs[..] {
        [] => vec![Column::figure("trials")],
        runs => runs.iter().map(|name| Column::figure(name)).collect(),
    };
    let columns =
        ["gate", "pattern"].map(Column::text).into_iter().chain(counts).chain([Column::text("example")]);
    let row = |PatternCount { pattern, trials, command, .. }: &PatternCount| {
        let counts = trials.iter().map(usize::to_string);
        [pattern.gate.clone(), pattern.text.clone()]
            .into_iter()
            .chain(counts)
            .chain([command.clone()])
            .collect()
    };
    let table = Table::new(&patterns.title, columns, patterns.leading().iter().map(row));
    (!table.rows.is_empty()).then(|| table.with_note(&format!("{} {}", patterns.note, patterns.listing)))
}

fn markdown_table(table: &Table) -> String {
    let line = |cells: Vec<String>| format!("| {} |", cells.join(" | "));
    let escaped = |row: &Vec<String>| line(row.iter().map(|cell| escape(cell)).collect());
    let rule = table.columns.iter().map(|column| if column.is_figure { "---:" } else { "---" }.to_owned());
    lines([escaped(&table.header()), line(rule.collect())].into_iter().chain(table.rows.iter().map(escaped)))
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
}

/// Labels are full of underscores, which within a word mean nothing and are left alone.
fn escape(text: &str) -> String {
    let characters: Vec<char> = one_line(text).chars().collect();
    let mut escaped = String::new();
    for (index, &character) in characters.iter().enumerate() {
        let is_word = |index: Option<usize>| {
            index.and_then(|index| characters.get(index)).is_some_and(|c| c.is_alphanumeric())
        };
        let is_markup = match character {
            '_' => !(is_word(index.checked_sub(1)) && is_word(Some(index + 1))),
            _ => "\\`*[]<>|&~$".contains(character),
        };
        escaped.extend(is_markup.then_some('\\').into_iter().chain([character]));
    }
    escaped
}
