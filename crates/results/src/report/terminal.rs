//! An outline as text for a terminal, a pipe or a file. Whatever came from a case or a model stays text.

use anstyle::{AnsiColor, Style};

use super::figures::counted;
use super::outline::{Facts, Outline};
use super::patterns::{PatternCount, Patterns};
use super::table::{Column, Table, aligned};
use super::text::one_line;

/// The spaces before each row of a table.
const INDENT: u16 = 2;

pub(super) const STRONG: Style = Style::new().bold();
pub(super) const GOOD: Style = AnsiColor::Green.on_default();
pub(super) const BAD: Style = AnsiColor::Red.on_default();
pub(super) const CAUTION: Style = AnsiColor::Yellow.on_default();
const COMMAND: Style = AnsiColor::Cyan.on_default();

/// Where text is shown. The default is a pipe or a file: no wrapping and no colour.
#[derive(Clone, Copy, Default)]
pub struct Terminal {
    pub width: Option<u16>,
    pub has_colour: bool,
}

impl Terminal {
    /// Styles each line on its own, as pagers need.
    pub(super) fn paint(self, style: Style, text: &str) -> String {
        let style = if self.has_colour { style } else { Style::new() };
        let line =
            |line: &str| if line.is_empty() { String::new() } else { format!("{style}{line}{style:#}") };
        Vec::from_iter(text.split('\n').map(line)).join("\n")
    }

    fn paragraph(self, text: &str, indent: u16) -> String {
        aligned(&[Column::text("")], &[vec![text.to_owned()]], indent, self.width)
    }

    fn title(self, text: &str) -> String {
        self.paint(STRONG, &self.paragraph(text, 0))
    }

    /// A paragraph that hangs from `label`.
    fn item(self, label: &str, style: Style, text: &str) -> String {
        let paragraph = self.paragraph(text, label.len() as u16);
        self.paint(style, label) + paragraph.get(label.len()..).unwrap_or_default()
    }

    /// A command stays on one line, so that it can be copied.
    fn command(self, command: &str, indent: usize) -> String {
        " ".repeat(indent) + &self.paint(COMMAND, &one_line(command))
    }

    fn facts(self, title: &str, facts: &Facts) -> String {
        let rows: Vec<_> = facts.iter().map(|(label, text)| vec![label.clone(), text.clone()]).collect();
        let list = aligned(&[Column::text(""), Column::text("")], &rows, INDENT, self.width);
        format!("{}\n{list}", self.title(title)).trim_end().to_owned()
    }

    fn table(self, table: &Table) -> String {
        let note = table.note.iter().map(|note| self.paragraph(note, INDENT));
        lines([self.title(&table.title), table.terminal(INDENT, self.width)].into_iter().chain(note))
    }

    fn patterns(self, patterns: &Patterns) -> Option<String> {
        let rows = Some(patterns.leading()).filter(|rows| !rows.is_empty())?;
        let words = |row: &PatternCount| format!("{} ({})", row.pattern.text, row.pattern.gate);
        let numbered = || (1..).zip(rows);
        let mut text = vec![self.title(&patterns.title)];
        if patterns.runs.is_empty() {
            for (number, row) in numbered() {
                let label = format!("  {number}. ");
                let line = format!("{}: {}", words(row), counted(row.trials.iter().sum(), "trial"));
                text.extend([self.item(&label, BAD, &line), self.command(&row.command, label.len())]);
            }
        } else {
            let columns = [Column::text("trials that")]
                .into_iter()
                .chain(patterns.runs.iter().map(|run| Column::figure(run)));
            let cells = numbered().map(|(number, row)| {
                [format!("{number}. {}", words(row))]
                    .into_iter()
                    .chain(row.trials.iter().map(usize::to_string))
                    .collect()
            });
            text.push(Table::new("", columns, cells).terminal(INDENT, self.width));
            text.extend(
                numbered().map(|(number, row)| format!("  {number}.{}", self.command(&row.command, 1))),
            );
        }
        text.extend([self.paragraph(&patterns.note, INDENT), self.command(&patterns.listing, 5)]);
        Some(text.join("\n"))
    }
}

impl Outline {
    /// The text without colour, wrapped to `width` if there is one.
    pub fn terminal(&self, width: Option<u16>) -> String {
        self.on(Terminal { width, has_colour: false })
    }

    pub fn on(&self, terminal: Terminal) -> String {
        let tables = self.tables.iter().map(|table| terminal.table(table));
        let appendices = self.appendices.iter().map(|(title, facts)| terminal.facts(title, facts));
        let blocks: Vec<_> = if self.answer.is_empty() {
            let ending = lines([terminal.title(&self.headline)].into_iter().chain(self.caveats_on(terminal)));
            [terminal.facts(&self.title, &self.facts)]
                .into_iter()
                .chain(tables)
                .chain(appendices)
                .chain([ending])
                .collect()
        } else {
            let facts = Some(self.facts_with_headline()).filter(|facts| !facts.is_empty());
            let facts = facts.map(|facts| terminal.facts(&self.title, &facts));
            [self.opening_on(terminal)].into_iter().chain(tables).chain(facts).chain(appendices).collect()
        };
        blocks.join("\n\n") + "\n"
    }

    /// The answer, its caveats and the leading patterns, which fit on about one screen.
    pub fn opening_on(&self, terminal: Terminal) -> String {
        let paragraph = |(index, text): (usize, &String)| match index {
            0 => terminal.title(text),
            _ => terminal.paragraph(text, 0),
        };
        let answer = lines(self.answer.iter().enumerate().map(paragraph).chain(self.caveats_on(terminal)));
        Vec::from_iter([answer].into_iter().chain(terminal.patterns(&self.patterns))).join("\n\n")
    }

    fn caveats_on(&self, terminal: Terminal) -> impl Iterator<Item = String> {
        self.caveats.iter().map(move |caveat| terminal.item("  ! ", CAUTION, caveat))
    }
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
}
