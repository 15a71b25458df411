//! Results for people and for other programs: the terminal, Markdown, HTML, CSV, JUnit and transcripts.

mod case_report;
mod comparability;
mod comparison;
mod comparison_outline;
mod exports;
mod figures;
mod findings;
mod headline;
mod html;
mod messages;
mod outline;
mod paths;
mod provenance;
mod render;
mod review_outline;
mod review_sheet;
mod run_outline;
mod run_report;
mod show;
mod summary_file;
mod table;
#[cfg(test)]
mod tests;
mod text;
mod transcripts;
mod writing;

pub use comparison::Comparison;
pub(crate) use exports::cell_text;
pub use figures::{agreement_tables, percent_below, percent_within};
pub use outline::Outline;
pub use run_report::RunReport;
pub use table::{Column, Table};
pub use text::printable;
