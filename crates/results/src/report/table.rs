//! A table of a report, and the printer that aligns it for a terminal.

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Width, presets};
use serde::Serialize;

use super::text::one_line;

/// The spaces between two columns.
const GAP: u16 = 2;
/// Words up to this length, such as figures, are never broken. Longer ones, such as digests, may be.
const LONGEST_WHOLE_WORD: usize = 16;

#[derive(Serialize)]
pub struct Table {
    pub title: String,
    /// Explains the terms that first stand in this table.
    pub note: Option<String>,
    pub columns: Vec<Column>,
    pub rows: Vec<Vec<String>>,
}

#[derive(Clone, Serialize)]
pub struct Column {
    pub name: String,
    pub is_figure: bool,
    /// Whether its cells stay on one line, however narrow the terminal.
    #[serde(skip)]
    is_whole: bool,
}

impl Table {
    pub fn new(
        title: &str,
        columns: impl IntoIterator<Item = Column>,
        rows: impl IntoIterator<Item = Vec<String>>,
    ) -> Self {
        Self {
            title: title.to_owned(),
            note: None,
            columns: Vec::from_iter(columns),
            rows: Vec::from_iter(rows),
        }
    }

    pub(super) fn with_note(self, note: &str) -> Self {
        Self { note: Some(note.to_owned()), ..self }
    }

    pub(super) fn header(&self) -> Vec<String> {
        self.columns.iter().map(|column| column.name.clone()).collect()
    }

    /// The header and the rows, without the title. See [`aligned`]. A table of figures that is too wide even
    /// when wrapped comes in parts, each of which repeats the columns that name the rows.
    pub fn terminal(&self, indent: u16, width: Option<u16>) -> String {
        let rows = [&[self.header()], self.rows.as_slice()].concat();
        let part = |indices: &Vec<usize>| {
            let columns = Vec::from_iter(indices.iter().map(|&index| self.columns[index].clone()));
            let cells = |row: &Vec<String>| indices.iter().map(|&index| row[index].clone()).collect();
            aligned(&columns, &Vec::from_iter(rows.iter().map(cells)), indent, width)
        };
        Vec::from_iter(self.parts(&rows, indent, width).iter().map(part)).join("\n\n")
    }

    /// The indices of the columns of each part.
    fn parts(&self, rows: &[Vec<String>], indent: u16, width: Option<u16>) -> Vec<Vec<usize>> {
        let (Some(width), Some(first_figure)) =
            (width, self.columns.iter().position(|column| column.is_figure))
        else {
            return vec![Vec::from_iter(0..self.columns.len())];
        };
        let width = usize::from(width);
        let labels = first_figure.max(1);
        let needed = |index: usize| {
            // The labels may take two fifths of the line before they wrap.
            let whole = rows.iter().map(|row| row[index].chars().count()).max().unwrap_or(0);
            let unwrapped = if index < labels { whole.min(2 * width / 5 / labels) } else { 0 };
            let padding = if index == 0 { indent } else { GAP };
            narrowest(&self.columns[index], rows, index).max(unwrapped) + usize::from(padding)
        };
        let mut parts = Vec::new();
        let mut part = Vec::from_iter(0..labels);
        for index in labels..self.columns.len() {
            if part.len() > labels && part.iter().copied().chain([index]).map(needed).sum::<usize>() > width {
                parts.push(std::mem::replace(&mut part, Vec::from_iter(0..labels)));
            }
            part.push(index);
        }
        parts.push(part);
        parts
    }
}

/// The width below which a column would break a short word, or a figure or an id beneath its header.
fn narrowest(column: &Column, rows: &[Vec<String>], index: usize) -> usize {
    let words = rows.iter().flat_map(|row| row[index].split(' '));
    let whole = rows.iter().skip(1).filter(|_| column.is_whole).map(|row| row[index].chars().count());
    words.map(|word| word.chars().count().min(LONGEST_WHOLE_WORD)).chain(whole).max().unwrap_or(0)
}

impl Column {
    pub fn text(name: &str) -> Self {
        Self { name: name.to_owned(), is_figure: false, is_whole: false }
    }

    pub fn figure(name: &str) -> Self {
        Self { name: name.to_owned(), is_figure: true, is_whole: true }
    }

    /// For ids, which a reader copies into a command.
    pub fn id(name: &str) -> Self {
        Self { is_whole: true, ..Self::text(name) }
    }
}

/// Lines up the rows by the width that their text takes on screen, in which a combining sign has no part.
/// Cells wrap to fit the terminal's `width`. A pipe or a file has no width, and gets one line for each row.
pub(super) fn aligned(columns: &[Column], rows: &[Vec<String>], indent: u16, width: Option<u16>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(presets::NOTHING);
    table.add_rows(rows.iter().map(|row| row.iter().map(|cell| one_line(cell))));
    if let Some(width) = width {
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
    }
    let content_widths = table.column_max_content_widths();
    for (index, (printed, column)) in table.column_iter_mut().zip(columns).enumerate() {
        let padding = if index == 0 { indent } else { GAP };
        let narrowest = usize::from(content_widths[index]).min(narrowest(column, rows, index)) as u16;
        printed.set_padding((padding, 0));
        printed
            .set_constraint(ColumnConstraint::LowerBoundary(Width::Fixed(narrowest.saturating_add(padding))));
        if column.is_figure {
            printed.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table(rows: &[[&str; 3]]) -> Table {
        let columns = [Column::text("axis"), Column::figure("rate"), Column::text("meaning")];
        Table::new("", columns, rows.iter().map(|row| row.map(str::to_owned).to_vec()))
    }

    #[test]
    fn combining_signs_take_no_column() {
        // The three labels have 3, 5 and 7 characters, and take 2, 4 and 5 columns.
        let text =
            table(&[["शेष", "5%", "a"], ["हिंदी", "50%", "b"], ["क्रेडिट", "100%", "c"]]).terminal(2, None);
        let lines = ["  axis   rate  meaning", "  शेष       5%  a", "  हिंदी    50%  b", "  क्रेडिट  100%  c"];
        assert_eq!(text, lines.join("\n"));
    }

    #[test]
    fn long_cells_wrap_on_a_terminal_and_nowhere_else() {
        let meaning = "cases that passed every time, in each of the passes";
        let table = table(&[["happy", "12.5%", meaning]]);
        assert_eq!(table.terminal(0, None), format!("axis    rate  meaning\nhappy  12.5%  {meaning}"));
        assert_eq!(table.terminal(0, Some(65)), table.terminal(0, None));
        let wrapped =
            "happy  12.5%  cases that passed every\n              time, in each of the\n              passes";
        assert_eq!(table.terminal(0, Some(38)), format!("axis    rate  meaning\n{wrapped}"));
    }

    #[test]
    fn a_table_of_many_figures_comes_in_parts_that_fit() {
        let columns = [Column::text("rate")].into_iter().chain(["a", "b", "c"].map(Column::figure));
        let row = ["mean", "1% (0% to 2%)", "2% (1% to 3%)", "3% (2% to 4%)"].map(str::to_owned);
        let lines = [
            "rate              a              b",
            "mean  1% (0% to 2%)  2% (1% to 3%)",
            "",
            "rate              c",
            "mean  3% (2% to 4%)",
        ];
        assert_eq!(Table::new("", columns, [row.to_vec()]).terminal(0, Some(40)), lines.join("\n"));
    }

    #[test]
    fn no_width_loses_text_breaks_a_figure_or_parts_a_sign_from_its_letter() {
        let table = table(&[["happy", "12.5%", &"शेष".repeat(40)], ["", "", &"z".repeat(64)]]);
        for width in 0..120 {
            let text = table.terminal(2, Some(width));
            assert!(text.contains("happy  12.5%"), "{text}");
            assert_eq!(["शे", "ष", "z"].map(|part| text.matches(part).count()), [40, 40, 64], "{text}");
            let widest = text.lines().map(|line| line.chars().filter(|&c| c != 'े').count()).max().unwrap();
            assert!(widest <= usize::from(width).max(32), "{width}\n{text}");
        }
    }
}
