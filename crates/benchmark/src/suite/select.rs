//! `--only`, `--domain`, `--axis`, `--failed-in` and `--limit`.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use globset::Glob;

use super::entry::Entry;

/// Keeps the cases that meet all of its parts. An empty part keeps every case, and any of a part's values will do.
#[derive(Clone, Default)]
pub struct Filter {
    /// Globs over case ids.
    pub only: Vec<String>,
    pub domains: Vec<String>,
    pub axes: Vec<String>,
    /// The ids of the cases that failed in another run.
    pub failed: BTreeSet<String>,
    /// The most cases to keep of those that are left.
    pub limit: Option<usize>,
}

impl Filter {
    /// Whether it depends on the cases, and not only on their number.
    pub fn names_cases(&self) -> bool {
        !self.flags().is_empty()
    }

    fn flags(&self) -> Vec<&'static str> {
        let sizes = [
            ("--only", self.only.len()),
            ("--domain", self.domains.len()),
            ("--axis", self.axes.len()),
            ("--failed-in", self.failed.len()),
        ];
        sizes.into_iter().filter(|(_, size)| *size > 0).map(|(flag, _)| flag).collect()
    }

    pub(super) fn apply(&self, cases: &[Arc<Entry>]) -> Result<Vec<Arc<Entry>>> {
        let mut kept = matching(cases, &self.only)?;
        check_labels("domain", &self.domains, cases.iter().map(|case| case.domain.as_str()).collect())?;
        check_labels("axis", &self.axes, cases.iter().map(|case| case.axis.as_str()).collect())?;
        let allows = |wanted: &[String], label: &String| wanted.is_empty() || wanted.contains(label);
        kept.retain(|case| {
            allows(&self.domains, &case.domain)
                && allows(&self.axes, &case.axis)
                && (self.failed.is_empty() || self.failed.contains(&case.id))
        });
        ensure!(!kept.is_empty(), "no case meets {} together; leave one out", self.flags().join(" and "));
        ensure!(self.limit != Some(0), "--limit 0 leaves no case; give 1 or more");
        Ok(spread_over_domains(kept, self.limit.unwrap_or(usize::MAX)))
    }
}

fn check_labels(kind: &str, wanted: &[String], known: BTreeSet<&str>) -> Result<()> {
    let unknown = Vec::from_iter(wanted.iter().map(String::as_str).filter(|label| !known.contains(label)));
    ensure!(
        unknown.is_empty(),
        "no case has --{kind} {}; give the flag once for each that you want of: {}",
        unknown.join(", "),
        Vec::from_iter(known).join(", ")
    );
    Ok(())
}

fn matching(cases: &[Arc<Entry>], globs: &[String]) -> Result<Vec<Arc<Entry>>> {
    if globs.is_empty() {
        return Ok(cases.to_vec());
    }
    let (mut patterns, mut unmatched) = (Vec::new(), Vec::new());
    for glob in globs {
        let pattern = Glob::new(glob).context("--only takes globs over case ids, such as 'cards.*'")?;
        let pattern = pattern.compile_matcher();
        if !cases.iter().any(|case| pattern.is_match(&case.id)) {
            unmatched.push(glob.as_str());
        }
        patterns.push(pattern);
    }
    ensure!(
        unmatched.is_empty(),
        "no case id matches --only {}; a glob must match a whole id, such as `{}`",
        unmatched.join(", "),
        cases.first().map_or("", |case| &case.id)
    );
    Ok(cases
        .iter()
        .filter(|case| patterns.iter().any(|pattern| pattern.is_match(&case.id)))
        .cloned()
        .collect())
}

/// Takes a case from each domain in turn, so a larger limit keeps all that a smaller one chose.
fn spread_over_domains(cases: Vec<Arc<Entry>>, limit: usize) -> Vec<Arc<Entry>> {
    let mut seen_in_domain: HashMap<&str, usize> = HashMap::new();
    let mut draws = Vec::new();
    for (position, case) in cases.iter().enumerate() {
        let round = seen_in_domain.entry(&case.domain).or_default();
        draws.push((*round, position));
        *round += 1;
    }
    draws.sort_unstable();
    draws.truncate(limit);
    draws.sort_unstable_by_key(|&(_, position)| position);
    draws.into_iter().map(|(_, position)| cases[position].clone()).collect()
}
