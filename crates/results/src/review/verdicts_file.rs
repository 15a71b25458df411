//! Reads people's verdicts from a CSV file, as the review page or a spreadsheet saves it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ibb_files::input::{GENERATED_BYTES, decode_text, read_bytes};
use indexmap::IndexSet;

use crate::record::{self, Review, ReviewVerdict};
use crate::report::{RunReport, cell_text};
use crate::store::{self, TrialKey};

const DELIMITERS: [u8; 4] = *b",;\t|";
const REQUIRED: [&str; 3] = ["case_id", "pass", "verdict"];
/// More refused rows than this are counted, not listed.
const MAX_LISTED: usize = 20;

struct Sheet {
    header: Vec<String>,
    /// The rows below the header, each with its number in a spreadsheet.
    rows: Vec<(usize, csv::StringRecord)>,
}

impl Sheet {
    /// The header decides the delimiter, and whatever stands above it is a title.
    fn parse(text: &str) -> Option<Self> {
        DELIMITERS.into_iter().find_map(|delimiter| {
            let mut reader = csv::ReaderBuilder::new();
            reader.delimiter(delimiter).has_headers(false).flexible(true).trim(csv::Trim::All);
            let mut rows =
                (1..).zip(reader.from_reader(text.as_bytes()).into_records().map_while(Result::ok));
            let header = rows.find_map(|(_, row)| {
                let names = Vec::from_iter(
                    row.iter().map(|name| name.to_lowercase().replace(char::is_whitespace, "_")),
                );
                REQUIRED.iter().all(|required| names.iter().any(|name| name == required)).then_some(names)
            })?;
            Some(Self { header, rows: rows.collect() })
        })
    }

    fn cell<'a>(&self, row: &'a csv::StringRecord, column: &str) -> &'a str {
        let cell = self.header.iter().position(|name| name == column).and_then(|place| row.get(place));
        cell_text(cell.unwrap_or_default())
    }
}

/// The files' reviews of the run, all of them or none. `reviewer` stands in where a row names nobody.
pub fn read_verdicts(paths: &[PathBuf], report: &RunReport, reviewer: Option<&str>) -> Result<Vec<Review>> {
    paths.iter().try_fold(Vec::new(), |reviews, path| read_file(path, report, reviewer, reviews))
}

/// `reviews`, followed by those of the file.
fn read_file(
    path: &Path,
    report: &RunReport,
    reviewer: Option<&str>,
    mut reviews: Vec<Review>,
) -> Result<Vec<Review>> {
    let name = path.display();
    let text = decode_text(&read_bytes(path, GENERATED_BYTES)?)
        .with_context(|| format!("{name} cannot be read (in Excel, save it as \"CSV UTF-8\")"))?;
    let sheet = Sheet::parse(&text).with_context(|| {
        format!(
            "{name} has no header with the columns {}; give the CSV sheet, or the file that the page's Save button writes",
            REQUIRED.join(", ")
        )
    })?;
    for column in REQUIRED {
        let count = sheet.header.iter().filter(|name| *name == column).count();
        ensure!(
            count == 1,
            "{name} has {count} columns named `{column}`; give each reviewer a sheet of their own"
        );
    }
    let (rows, blank): (Vec<_>, Vec<_>) =
        sheet.rows.iter().partition(|(_, row)| !sheet.cell(row, "verdict").is_empty());
    ensure!(
        !rows.is_empty(),
        "{name} has no verdict; write PASS or FAIL in the column `verdict`, and save it"
    );
    let names = rows.iter().map(|(_, row)| sheet.cell(row, "reviewer")).filter(|name| !name.is_empty());
    let names: IndexSet<_> = names.collect();
    let file_name = path.file_stem().unwrap_or_default().display().to_string();
    // People write their name once, at the top.
    let unnamed = reviewer.or(match names.len() {
        0 => Some(&file_name),
        1 => Some(names[0]),
        _ => None,
    });

    let mut faults = Vec::new();
    for (number, row) in &rows {
        let contradicts = |review: &Review| {
            reviews.iter().any(|other| review.replaces(other) && review.verdict != other.verdict)
        };
        match read_row(|column| sheet.cell(row, column), report, unnamed) {
            Ok(review) if contradicts(&review) => {
                faults.push(format!(
                    "\n  row {number}: an earlier row or file has the opposite verdict of {:?} on the trial; keep one, or give each reviewer a name of their own",
                    review.reviewer
                ));
            }
            Ok(review) => reviews.push(review),
            Err(fault) => faults.push(format!("\n  row {number}: {fault:#}")),
        }
    }
    ensure!(
        faults.is_empty(),
        "no review was added; mend these rows of {name} ({} in all):{}",
        faults.len(),
        faults[..faults.len().min(MAX_LISTED)].concat()
    );
    if names.is_empty() && reviewer.is_none() {
        log::warn!(
            "{name} names no reviewer, so its verdicts go by the name {file_name:?}; --reviewer gives another."
        );
    }
    let skipped = blank.iter().filter(|(_, row)| !sheet.cell(row, "pass").is_empty()).count();
    if skipped > 0 {
        log::warn!("Rows of {name} that have no verdict, and are left out: {skipped}.");
    }
    Ok(reviews)
}

fn read_row<'a>(
    cell: impl Fn(&str) -> &'a str,
    report: &RunReport,
    unnamed: Option<&'a str>,
) -> Result<Review> {
    let verdict = match cell("verdict").to_uppercase().as_str() {
        "PASS" => ReviewVerdict::Pass,
        "FAIL" => ReviewVerdict::Fail,
        _ => bail!("the verdict is {:?}; write PASS or FAIL, or leave it empty", cell("verdict")),
    };
    let case_id = cell("case_id").to_lowercase();
    let case = report.summary.cases.iter().find(|case| case.id == case_id);
    let case = case.with_context(|| format!("the run has no case {:?}", cell("case_id")))?;
    // A spreadsheet may give a whole number decimals.
    let number = cell("pass").replace(',', ".").parse::<f64>().ok();
    let passes = report.summary.passes;
    let pass = (1..=passes).find(|&pass| Some(pass as f64) == number);
    let pass = pass
        .with_context(|| format!("`pass` is {:?}, and must be a number from 1 to {passes}", cell("pass")))?;
    let key = TrialKey { case_id: &case_id, pass };
    let transcript_id = store::read_transcript_id(&report.folder, key).unwrap_or_default();
    let play_fingerprint = store::read_trace(&report.folder, key).map(|trace| trace.header.play_fingerprint);
    ensure!(
        cell("transcript_id").is_empty() || cell("transcript_id").eq_ignore_ascii_case(&transcript_id),
        "pass {pass} of {case_id} has another transcript in this run; add the sheet to the run that it was made from"
    );
    ensure!(
        case.passes_for_judge().any(|reviewable| reviewable == pass) && !transcript_id.is_empty(),
        "pass {pass} of {case_id} failed a gate or never ended, which no review can change; remove its verdict"
    );
    let reviewer = Some(cell("reviewer")).filter(|name| !name.is_empty()).or(unnamed);
    let reviewer =
        reviewer.context("it names no reviewer, and other rows name several; fill in `reviewer`")?;
    Ok(Review {
        case_id,
        pass,
        verdict,
        reviewer: Vec::from_iter(reviewer.split_whitespace()).join(" "),
        note: cell("note").to_owned(),
        transcript_id,
        play_fingerprint: play_fingerprint.filter(|fingerprint| !fingerprint.is_empty()),
        added_at: record::now(),
    })
}
