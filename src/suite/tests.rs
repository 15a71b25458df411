use std::fs;

use tempfile::TempDir;

use super::fixture::{self, case_text};
use super::*;
use crate::pyjson::{dumps, dumps2};

fn folder_with(files: &[(&str, String)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    folder
}

fn load(folder: &TempDir) -> Result<Suite> {
    Suite::load(&[folder.path().to_owned()], &fixture::reference())
}

fn ids(cases: &[Arc<Entry>]) -> Vec<&str> {
    cases.iter().map(|case| case.id.as_str()).collect()
}

#[test]
fn cases_are_found_by_path_components_and_selected_across_domains() {
    let case = |id, domain| case_text(&[("test.lock", id), ("\"domain\": \"lockers\"", domain)]);
    let folder = folder_with(&[
        ("a.b/1.json", case("y1", "\"domain\": \"y\"")),
        ("a/2.json", case("x2", "\"domain\": \"x\"")),
        ("a/1.json", case("x1", "\"domain\": \"x\"")),
        ("a/_retired/3.json", "broken".into()),
        ("notes.txt", "not a case".into()),
    ]);
    let suite = load(&folder).unwrap();
    assert_eq!(ids(&suite.cases), ["x1", "x2", "y1"]);
    assert_eq!(ids(&suite.select(&[], Some(2)).unwrap()), ["x1", "y1"]);
    assert_eq!(ids(&suite.select(&["x*".into()], Some(5)).unwrap()), ["x1", "x2"]);
    assert!(suite.select(&["x".into()], None).is_err());
    assert!(suite.select(&[], Some(0)).is_err());
}

#[test]
fn one_error_names_every_broken_case() {
    let folder = folder_with(&[
        ("a.json", case_text(&[])),
        ("b.json", case_text(&[])),
        ("c.json", "{\n?".into()),
        ("d.json", case_text(&[("test.lock", "..")])),
        ("e.json", case_text(&[("\"09:30\"", "930")])),
        ("f.json", case_text(&[("\"tools_exposed\": [", "\"tools_exposed\": [\"absent\", ")])),
    ]);
    let error = load(&folder).unwrap_err().to_string();
    for expected in [
        "5 of 6",
        "b.json: the id `test.lock` is already used",
        "c.json: not valid JSON: expected `\"` at line 2, column 1",
        "d.json: `case_id` is \"..\"",
        "e.json: `setup.current_time` is 930; it must be a string",
        "f.json: `tools_exposed[0]` is \"absent\"",
    ] {
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn fingerprints_follow_content_not_formatting() {
    let fingerprint = |text| load(&folder_with(&[("a.json", text)])).unwrap().fingerprint();
    let resaved = format!("\u{feff}{}", dumps2(&fixture::json(&case_text(&[]))).replace('\n', "\r\n"));
    assert_eq!(fingerprint(case_text(&[])), fingerprint(resaved));
    assert_ne!(fingerprint(case_text(&[])), fingerprint(case_text(&[("\"hour\": 9", "\"hour\": 9.0")])));
}

#[test]
fn the_prompt_is_filled_in() {
    let request = fixture::case(&[]).first_request();
    assert_eq!(request["system"], "Serve the bank.\n2026-02-10 09:30 {\"locker_ids\": [\"L1\", \"L2\"]}");
    assert_eq!(request["messages"].members().len(), 1);
}

#[test]
fn a_broken_mock_loads_and_is_named_by_the_check() {
    assert!(fixture::case(&[]).check_mocks().is_ok());
    let case = fixture::case(&[("\"state_from\": \"list_lockers\"", "\"state_from\": \"gone\"")]);
    let error = case.check_mocks().unwrap_err().to_string();
    assert!(error.starts_with("lock.json: `mock.gone.records` is missing"), "{error}");
}

#[test]
fn the_tool_files_are_found_above_the_cases_and_must_agree() {
    let folder = folder_with(&[
        ("indicbankbench/tools.json", r#"{"tools": [{"function": {"name": "lonely"}}]}"#.into()),
        ("indicbankbench/harness_tool_spec.json", r#"{"tools": []}"#.into()),
        ("case_bank/x/a.json", case_text(&[])),
    ]);
    let found = Reference::find_beside(&folder.path().join("case_bank/x/a.json")).unwrap();
    assert_eq!(found, folder.path().join("indicbankbench"));
    assert_eq!(bank_folder(folder.path()), Some(folder.path().join("case_bank")));
    assert!(format!("{:#}", Reference::load(&found, None).unwrap_err()).contains("lists lonely"));
}

#[test]
fn the_starter_suite_loads_with_sound_mocks() {
    let suite = Suite::starter(&Reference::starter(None).unwrap()).unwrap();
    assert!(suite.cases.len() >= 20);
    for case in suite.cases.iter().map(|entry| entry.open()) {
        case.check_mocks().unwrap();
    }
}

#[test]
#[ignore = "needs ../shared"]
fn first_requests_match_the_vectors() {
    for (case, vector) in fixture::vectors("prompts.jsonl") {
        for key in ["system", "tools", "messages"] {
            assert_eq!(dumps(&case.first_request()[key]), dumps(&vector[key]), "{key} of {}", case.id);
        }
    }
}

#[test]
#[ignore = "needs ../shared"]
fn the_official_sample_has_sound_mocks() {
    let bank = fixture::shared("indicbankbench/case_bank");
    for case in Suite::load(&[bank], &fixture::shared_reference()).unwrap().cases {
        let case = case.open();
        case.check_mocks().unwrap();
    }
}
