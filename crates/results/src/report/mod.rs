//! Results for people and for other programs: the terminal, Markdown, HTML, CSV, JUnit and transcripts.

mod answer;
mod case_report;
mod comparability;
mod comparison;
mod comparison_answer;
mod comparison_outline;
mod failed_cases;
mod figures;
mod findings;
mod headline;
mod html;
mod junit;
mod markdown;
mod messages;
mod outline;
mod paths;
mod patterns;
mod provenance;
mod review_outline;
mod review_sheet;
mod run_outline;
mod run_report;
mod show;
mod spreadsheet;
mod summary_file;
mod table;
mod terminal;
#[cfg(test)]
mod tests;
mod text;
mod transcripts;
mod writing;

pub use comparison::Comparison;
pub use figures::{agreement_tables, counted, percent_below, percent_within};
pub use outline::Outline;
pub use run_report::RunReport;
pub(crate) use spreadsheet::cell_text;
pub use spreadsheet::trials_csv;
pub use table::{Column, Table};
pub use terminal::Terminal;
pub use text::printable;
