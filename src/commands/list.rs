//! `list`: the runs in a results folder, ranked among those that measured the same thing.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use ibb_results::metrics::{Estimate, Share, summarize};
use ibb_results::record::{RunRecord, Scope};
use ibb_results::store::{StoredRun, is_partial_copy, trial_keys};
use serde::Serialize;

#[derive(Serialize)]
pub struct Listing {
    pub groups: Vec<Group>,
    pub unreadable: Vec<Unreadable>,
}

/// Runs with one suite, one judge, and the same cases and passes.
#[derive(Serialize)]
pub struct Group {
    /// `None` for the reference harness, which does not record it.
    pub suite: Option<String>,
    pub scope: Scope,
    pub judge: Option<String>,
    /// Whether the figures are on the gates alone, for want of a judge that can be relied on.
    pub gates_only: bool,
    pub n_cases: usize,
    pub passes: usize,
    pub runs: Vec<ListedRun>,
}

#[derive(Serialize)]
pub struct ListedRun {
    /// Only a finished run has a rank. Runs with equal figures share one.
    pub rank: Option<usize>,
    pub run_id: String,
    pub state: State,
    pub model: String,
    pub label: Option<String>,
    pub adapter: Option<String>,
    pub prompt: Option<String>,
    /// The cases that passed every time, and their share. An unfinished or altered run has neither.
    pub strict_pass: Option<usize>,
    pub strict_rate: Option<Estimate>,
    pub trials: usize,
    pub played: usize,
    pub unscored: usize,
    pub started_at: String,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Finished,
    /// The run is under way, or was interrupted.
    Unfinished,
    /// An earlier state of a run, kept as `<run id>.old-N`.
    Superseded,
    Altered,
}

#[derive(Serialize)]
pub struct Unreadable {
    pub run_id: String,
    pub error: String,
}

/// A run before its group has decided which figure counts.
struct Found {
    record: RunRecord,
    case_ids: BTreeSet<String>,
    judged: Share,
    on_gates: Share,
    has_figure: bool,
    listed: ListedRun,
}

pub fn list(results: &Path) -> Result<Listing> {
    let entries = results.read_dir().with_context(|| {
        format!("cannot list {}; name the folder that holds the runs with --results", results.display())
    })?;
    let names = entries.flatten().map(|entry| PathBuf::from(entry.file_name()));
    let names = names.filter(|name| !is_partial_copy(name) && results.join(name).join("run.json").exists());
    let (mut groups, mut unreadable) = (Vec::<Vec<Found>>::new(), Vec::new());
    for name in BTreeSet::from_iter(names) {
        match StoredRun::peek(results, &name).map(|run| Found::new(run, &name)) {
            Ok(run) => {
                match groups.iter_mut().find(|group| group.iter().any(|other| run.ranks_with(other))) {
                    Some(group) => group.push(run),
                    None => groups.push(vec![run]),
                }
            }
            Err(error) => unreadable
                .push(Unreadable { run_id: name.display().to_string(), error: format!("{error:#}") }),
        }
    }
    let mut groups = Vec::from_iter(groups.into_iter().map(Group::ranked));
    groups.sort_by_key(|group| (Reverse(group.n_cases), group.gates_only, Reverse(group.runs.len())));
    Ok(Listing { groups, unreadable })
}

impl Found {
    fn new(run: StoredRun, name: &Path) -> Self {
        let summary = summarize(&run.path, &run.record);
        let has_ended = run.path.join("summary.json").is_file();
        let copy_number =
            name.extension().and_then(|ending| ending.to_str()?.strip_prefix("old-")?.parse::<u32>().ok());
        let state = match copy_number {
            _ if run.check_intact().is_err() => State::Altered,
            Some(_) => State::Superseded,
            None if has_ended => State::Finished,
            None => State::Unfinished,
        };
        let settings = run.record.ibb_local.as_ref().map(|own| own.settings.clone()).unwrap_or_default();
        let listed = ListedRun {
            rank: None,
            run_id: name.display().to_string(),
            state,
            model: run.record.candidate_model.clone(),
            label: run.record.candidate_label.clone(),
            adapter: settings.candidate.and_then(|candidate| candidate.adapter),
            prompt: settings.suite.prompt,
            strict_pass: None,
            strict_rate: None,
            trials: summary.single_shot.total,
            played: trial_keys(&run.record).filter(|&key| run.played(key).is_some()).count(),
            unscored: summary.unscored,
            started_at: run.record.started_at.clone(),
        };
        Self {
            case_ids: summary.cases.iter().map(|case| case.id.clone()).collect(),
            judged: summary.strict,
            on_gates: summary.on_gates().strict,
            has_figure: has_ended && state != State::Altered,
            record: run.record,
            listed,
        }
    }

    fn ranks_with(&self, other: &Self) -> bool {
        self.record.has_suite_of(&other.record)
            && self.record.has_judge_of(&other.record)
            && (&self.case_ids, self.record.passes) == (&other.case_ids, other.record.passes)
    }
}

impl Group {
    fn ranked(found: Vec<Found>) -> Self {
        let mut finished = found.iter().filter(|run| run.listed.state == State::Finished).peekable();
        let is_unsupported = |run: &Found| !run.record.judge_status().supports_figure();
        // A run that is still playing has not checked its judge, which says nothing against the others.
        let gates_only = match finished.peek() {
            Some(_) => finished.any(is_unsupported),
            None => found.iter().any(is_unsupported),
        };
        let (first, own) = (&found[0], found[0].record.ibb_local.as_ref());
        let mut group = Self {
            suite: own.map(|own| own.suite.name.clone()),
            scope: own.map_or(Scope::Unknown, |own| own.suite.scope),
            judge: first.record.judge_model.clone(),
            gates_only,
            n_cases: first.case_ids.len(),
            passes: first.record.passes,
            runs: Vec::new(),
        };
        // One run under another prompt is enough to keep the official name from the group.
        if found.iter().flat_map(|run| &run.record.ibb_local).any(|own| own.suite.scope == Scope::Modified) {
            group.scope = Scope::Modified;
        }
        for Found { judged, on_gates, has_figure, listed, .. } in found {
            let share = has_figure.then_some(if gates_only { on_gates } else { judged });
            let (strict_pass, strict_rate) = share.map(|share| (share.count, share.estimate())).unzip();
            group.runs.push(ListedRun { strict_pass, strict_rate, ..listed });
        }
        group.runs.sort_by_key(|run| (run.state, Reverse(run.strict_pass)));
        let figures = Vec::from_iter(group.runs.iter().map(|run| run.strict_pass));
        for run in group.runs.iter_mut().filter(|run| run.state == State::Finished) {
            run.rank = figures.iter().position(|figure| *figure == run.strict_pass).map(|better| better + 1);
        }
        group
    }
}
