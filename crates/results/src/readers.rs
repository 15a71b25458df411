//! Whatever bytes a case, a script or a run folder holds, reading it and all that follows ends without a
//! panic. The fuzzer and the seeded tests share these entry points.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};

use ibb_benchmark::gates;
use ibb_benchmark::lint;
use ibb_benchmark::suite::{self, Case, Reference, Suite};
use ibb_benchmark::trial::{Script, in_openai_form, play_recorded, smoke};
use ibb_pyjson::{Value, object};

use crate::metrics::Agreement;
use crate::report::{Comparison, RunReport, Terminal, trials_csv};
use crate::store::{self, StoredRun};
use crate::verify::Verification;

static REFERENCE: LazyLock<Reference> = LazyLock::new(|| Reference::starter(None).unwrap());
static CASE: LazyLock<Arc<Case>> = LazyLock::new(|| {
    let cases = Suite::starter(&REFERENCE).unwrap().cases;
    cases.iter().find(|case| case.id.ends_with("change_two_channels")).unwrap().open()
});

/// The files of a folder with one trial, which NULs separate in the input.
const FILES: [&str; 5] = [
    "run.json",
    "cases/pass1/a/score.json",
    "cases/pass1/a/transcript.json",
    "cases/pass1/a/trace.json",
    "cases/pass1/errors.jsonl",
];

/// Reads a case. Like the other entry points, it returns whether the input was accepted.
pub fn case(bytes: &[u8]) -> bool {
    let lint = lint::lint([(PathBuf::from("a.json"), Ok(bytes.to_vec()))].into_iter(), &REFERENCE);
    let Ok(case) = Case::parse(Path::new("a.json"), bytes, &REFERENCE) else {
        assert!(lint.errors > 0, "the lint passes a case that a run refuses");
        return false;
    };
    let calls = suite::decode_python_json(bytes).unwrap()["gold"]["tool_calls"].members().to_vec();
    let reply = |call: &Value| object! { "tool_calls" => vec![object! { "name" => &call["tool"], "arguments" => &call["arguments"] }] };
    play(&Arc::new(case), &object! { "replies" => calls.iter().map(reply).collect::<Value>() });
    true
}

pub fn script(bytes: &[u8]) -> bool {
    suite::decode_python_json(bytes).is_ok_and(|script| play(&CASE, &script))
}

fn play(case: &Arc<Case>, script: &Value) -> bool {
    let Ok(played) = Script::from_value(script).and_then(|script| smoke(case, &script)) else { return false };
    let exported = Vec::from_iter(played["transcript"].members().iter().map(in_openai_form));
    let imported = play_recorded(case, &exported).expect("an export can be imported");
    assert_eq!(imported.len(), exported.len());
    true
}

pub fn run_folder(bytes: &[u8], scratch: &Path) -> bool {
    std::fs::create_dir_all(scratch.join("cases/pass1/a")).unwrap();
    for (name, content) in FILES.iter().zip(bytes.split(|&byte| byte == 0).chain(std::iter::repeat(&[][..])))
    {
        std::fs::write(scratch.join(name), content).unwrap();
    }
    let Ok(run) = StoredRun::peek(Path::new(""), scratch) else { return false };
    Verification::of_files(&run).unwrap();
    for played in store::trial_keys(&run.record).filter_map(|key| run.played(key)) {
        gates::check(&CASE, &played.transcript).evidence(&CASE);
    }
    let report = || RunReport::read(&run.path, run.record.clone());
    let both @ [one, other] = &[report(), report()];
    let shown =
        one.case_report("a", None).map(|case_report| case_report.on(Terminal::default())).unwrap_or_default();
    let compared =
        Comparison::new(both, false).map(|comparison| comparison.outline().markdown()).unwrap_or_default();
    for text in [
        shown,
        compared,
        one.outline().terminal(None),
        one.failed_cases().outline().terminal(Some(40)),
        trials_csv(both).unwrap(),
        one.junit(),
        one.jsonl(),
        one.inspect_log(),
        one.html(),
    ] {
        assert!(!text.contains('\u{1b}'), "an escape reaches the output");
    }
    assert!(Agreement::between(&one.summary, &other.summary).flipped.is_empty());
    true
}

#[cfg(test)]
mod tests {
    use ibb_benchmark::suite::fixture::json;
    use ibb_pyjson::dumps;
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    const ODD_VALUES: &str = r#"[null, true, -1, 0, 1000, 1e999, NaN, 99999999999999999999999999999999999999999, "", "..", "\u001b[2J turn 99", "R", "S4",
        "NO_FINAL_ANSWER", "assistant", "शेष", [], [null], [[], []], {}, {"": {}}]"#;

    const REFERENCE_RECORD: &str = r#"{"passes": 2, "case_ids": ["a", "b"]}"#;
    const IBB_LOCAL_RECORD: &str = r#"{"passes": 2, "case_ids": ["a", "b"], "ibb_local": {"format_version": 1, "score": {},
        "judge_probes": {"right": 3, "total": 6}, "suite": {"name": "/a/b", "n_cases": 2},
        "arguments": {"play": ["--model", "/m", "--seed", "1"]}}}"#;

    /// Puts an odd value somewhere, or takes a key away.
    fn mutate(value: &mut Value, odd: &[Value], rng: &mut ChaCha8Rng) {
        match value {
            Value::Object(object) if !object.is_empty() && rng.random_bool(0.9) => {
                let index = rng.random_range(0..object.len());
                if rng.random_bool(0.05) {
                    drop(object.shift_remove_index(index))
                } else {
                    mutate(&mut object[index], odd, rng)
                }
            }
            Value::List(members) if !members.is_empty() && rng.random_bool(0.9) => {
                let index = rng.random_range(0..members.len());
                mutate(&mut members[index], odd, rng);
            }
            _ => *value = odd.choose(rng).unwrap().clone(),
        }
    }

    /// Each seed is the files of one input.
    fn assert_survives(seeds: &[Vec<Value>], rounds: usize, read: impl Fn(&[u8]) -> bool) {
        let (rng, odd) = (&mut ChaCha8Rng::seed_from_u64(0), json(ODD_VALUES));
        let round = |_: &usize| {
            let mut files = seeds.choose(rng).unwrap().clone();
            for _ in 0..rng.random_range(1..4) {
                let index = rng.random_range(0..files.len());
                mutate(&mut files[index], odd.members(), rng);
            }
            read(Vec::from_iter(files.iter().map(dumps)).join("\0").as_bytes())
        };
        let accepted = (0..rounds).filter(round).count();
        assert!(accepted > rounds / 10 && accepted < rounds, "{accepted} of {rounds} were accepted");
    }

    fn starter(folder: &str) -> Vec<Vec<Value>> {
        let files = suite::discover(&[Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
            .join("suites/starter")
            .join(folder)])
        .unwrap();
        files.iter().map(|file| vec![suite::read_python_json(file).unwrap()]).collect()
    }

    #[test]
    fn mutated_cases_and_scripts_are_read_or_refused() {
        assert_survives(&starter("case_bank"), 3000, case);
        assert_survives(&starter("scripts"), 3000, script);
    }

    #[test]
    fn mutated_run_folders_are_read_or_refused() {
        let files = |script: &Vec<Value>| {
            let played = smoke(&CASE, &Script::from_value(&script[0]).unwrap()).unwrap();
            let mut score = played["score"].clone();
            let transcript = played["transcript"].clone();
            if transcript.members().len() % 4 == 1 {
                let evidence = gates::check(&CASE, transcript.members()).evidence(&CASE);
                store::ScoreNotes::add(&mut score, evidence, None);
            }
            vec![
                json(if transcript.members().len().is_multiple_of(3) {
                    IBB_LOCAL_RECORD
                } else {
                    REFERENCE_RECORD
                }),
                score,
                transcript,
                object! {},
                json(r#"{"case_id": "b", "error": "x"}"#),
            ]
        };
        let scratch = tempfile::tempdir().unwrap();
        assert_survives(&Vec::from_iter(starter("scripts").iter().map(files)), 1000, |bytes| {
            run_folder(bytes, scratch.path())
        });
    }
}
