//! An outline as Markdown and as plain text. Labels from cases and models stay text in both.

use super::outline::{Column, Outline, Table};

pub(super) fn markdown(outline: &Outline) -> String {
    let list = |items: &[(String, String)]| {
        lines(items.iter().map(|(label, text)| format!("- {}: {}", escape(label), escape(text))))
    };
    let mut blocks = vec![
        format!("# {}", escape(&outline.title)),
        list(&outline.facts),
        format!("## {}", outline.headline),
    ];
    blocks.extend(outline.caveats.iter().map(|caveat| format!("> {}", escape(caveat))));
    for table in &outline.tables {
        blocks.extend([format!("## {}", table.title), markdown_table(table)]);
    }
    if !outline.throughput.is_empty() {
        blocks.extend(["## Throughput".to_owned(), list(&outline.throughput)]);
    }
    blocks.join("\n\n") + "\n"
}

/// The headline comes last, where it is still on screen when the run ends.
pub(super) fn terminal(outline: &Outline) -> String {
    let list = |items: &[(String, String)]| {
        let rows: Vec<_> = items.iter().map(|(label, text)| vec![label.clone(), text.clone()]).collect();
        aligned(&[Column::Text(""); 2], &rows)
    };
    let mut blocks = vec![format!("{}\n{}", printable(&outline.title), list(&outline.facts))];
    for table in &outline.tables {
        let rows = [&[header(table)], table.rows.as_slice()].concat();
        blocks.push(format!("{}\n{}", table.title, aligned(&table.columns, &rows)));
    }
    if !outline.throughput.is_empty() {
        blocks.push(format!("Throughput\n{}", list(&outline.throughput)));
    }
    let caveats = outline.caveats.iter().map(|caveat| format!("  {}", printable(caveat)));
    blocks.push(lines([outline.headline.clone()].into_iter().chain(caveats)));
    blocks.join("\n\n") + "\n"
}

fn header(table: &Table) -> Vec<String> {
    table.columns.iter().map(|(Column::Text(name) | Column::Figure(name))| (*name).to_owned()).collect()
}

fn markdown_table(table: &Table) -> String {
    let rule = table.columns.iter().map(|column| match column {
        Column::Text(_) => "---".to_owned(),
        Column::Figure(_) => "---:".to_owned(),
    });
    let body = table.rows.iter().map(|row| row.iter().map(|cell| escape(cell)).collect());
    let rows = [header(table), rule.collect()].into_iter().chain(body);
    lines(rows.map(|cells| format!("| {} |", cells.join(" | "))))
}

fn aligned(columns: &[Column], rows: &[Vec<String>]) -> String {
    let width_of = |index: usize| rows.iter().map(|row| row[index].chars().count()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..columns.len()).map(width_of).collect();
    lines(rows.iter().map(|row| {
        let cells = row.iter().zip(columns).zip(&widths).map(|((cell, column), width)| {
            let cell = printable(cell);
            let padding = " ".repeat(width - cell.chars().count());
            match column {
                Column::Text(_) => format!("  {cell}{padding}"),
                Column::Figure(_) => format!("  {padding}{cell}"),
            }
        });
        cells.collect::<String>().trim_end().to_owned()
    }))
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.collect::<Vec<_>>().join("\n")
}

fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Underscores are left alone: labels are full of them, and within a word they mean nothing.
fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in printable(text).chars() {
        if "\\`*[]<>|&".contains(character) {
            escaped.push('\\');
        }
        escaped.push(character);
    }
    escaped
}
