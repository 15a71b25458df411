use std::fs;

use ibb_pyjson::{dumps, dumps2};
use tempfile::TempDir;

use super::fixture::{self, case_text};
use super::*;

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
    let select =
        |only: &[String], limit| suite.select(&Filter { only: only.to_vec(), limit, ..Filter::default() });
    assert_eq!(ids(&select(&[], Some(2)).unwrap()), ["x1", "y1"]);
    assert_eq!(ids(&select(&["x*".into()], Some(5)).unwrap()), ["x1", "x2"]);
    assert!(select(&["x".into()], None).is_err());
    let error = select(&["x*".into(), "z*".into()], None).unwrap_err().to_string();
    assert!(error.starts_with("no case id matches --only z*;"), "{error}");
    assert!(select(&[], Some(0)).is_err());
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
fn a_prompt_needs_the_customer_and_has_no_other_placeholder() {
    let check = |text: &str| Reference::new(Default::default(), text.as_bytes(), "mine.txt".into());
    let error = format!("{:#}", check("Be brief. {{CURRENT_DATE}}").unwrap_err());
    assert!(error.starts_with("mine.txt: the prompt lacks {{LOGIN_CONTEXT_JSON}}"), "{error}");
    for unknown in [
        "{{CUSTOMER}}",
        "{{ CURRENT_DATE }}",
        "{{current_date}}",
        "{CURRENT_TIME}",
        "{{TOOL_SCHEMAS}",
        "{{user.नाम}}",
    ] {
        let error = format!("{:#}", check(&format!("{unknown} {{{{LOGIN_CONTEXT_JSON}}}}")).unwrap_err());
        assert!(error.contains(&format!("nothing fills in {unknown};")), "{error}");
    }
    check(r#"{"a": {"b": {{LOGIN_CONTEXT_JSON}}}} {{"c": 1}} {amount} {{}} CURRENT_DATE"#).unwrap();
}

fn parse_checked(edits: &[(&str, &str)]) -> Result<(Case, Vec<String>)> {
    Case::parse_checked(Path::new("lock.json"), case_text(edits).as_bytes(), &fixture::reference())
}

/// The keys of the fixture, with some more, outside the parts that hold the user's own names.
#[test]
fn every_key_of_the_format_is_refused_when_misspelt() {
    let fuller = [
        (
            r#""prior_messages": []"#,
            r#""prior_messages": [{"role": "assistant", "tool_calls": [{"function": {"arguments": {}}}]}]"#,
        ),
        (
            r#""forbidden_ids""#,
            r#""optional": true, "optional_ok": {"alerts": {"allowed": [{}]}}, "forbidden_ids""#,
        ),
        (r#""records""#, r#""static_output": {}, "records""#),
        (r#""action_type""#, r#""requires_confirmation": true, "action_type""#),
    ];
    assert_eq!(parse_checked(&fuller).unwrap().1, [""; 0]);
    let text = case_text(&fuller);
    let keys = "case_id setup current_date prior_messages tool_calls function arguments tools_exposed inputs \
        outputs type enum default required properties action_type requires_confirmation user_turns content mock \
        kind records static_output output merge match_on reject_when payload_has_all_of arg_gate forbidden_ids \
        optional optional_ok allowed dependencies invariants_active judge_advisory axis_gate_rule";
    for key in keys.split_whitespace() {
        let places: Vec<_> = text.match_indices(&format!("\"{key}\":")).map(|(at, _)| at + 1).collect();
        assert!(!places.is_empty(), "{key}");
        for at in places {
            for wrong in [key[..key.len() - 1].to_owned(), format!("{key}s"), key.to_uppercase()] {
                let edited = format!("{}{wrong}{}", &text[..at], &text[at + key.len()..]);
                if !keys.split_whitespace().any(|known| known == wrong) || wrong.starts_with("output") {
                    let admitted =
                        Case::parse_checked(Path::new("a"), edited.as_bytes(), &fixture::reference());
                    let error = format!("{:#}", admitted.expect_err(&wrong));
                    assert!(
                        error.contains(&format!("{wrong}` is not read, and looks like `{key}`")),
                        "{error}"
                    );
                }
            }
        }
    }
    for (right, wrong) in [
        ("dependencies", "dependency"),
        ("arg_gate", "argGate"),
        ("\"write\"", "\"Write\""),
        ("Q_tone", "behaviour_advisory"),
    ] {
        assert!(parse_checked(&[(right, wrong)]).is_err(), "{wrong}");
    }
}

#[test]
fn what_only_resembles_a_name_gets_a_warning_and_other_keys_none() {
    for (old, new, named) in [
        ("forbidden_ids", "forbidden", "looks like `forbidden_ids`"),
        ("arg_gate", "argument_gates", "looks like `arg_gate`"),
        ("invariants_active", "active_invariants", "looks like `invariants_active`"),
        (r#""required": {"#, r#""required_args": {"#, "looks like `required`"),
        (r#""arg_gate": {"set_alerts""#, r#""arg_gate": {"set_alert""#, "looks like `set_alerts`"),
        (r#", "set_alerts"]]"#, r#", "set_alert"]]"#, "`gold.dependencies[0][1]`"),
        (r#"["sms", "hour"]"#, r#"["sms", "hours"]"#, "looks like `hour`"),
        ("\"boolean\"", "\"bolean\"", "looks like `boolean`"),
    ] {
        let warnings = parse_checked(&[(old, new)]).unwrap().1;
        assert!(matches!(&warnings[..], [only] if only.contains(named)), "{new}: {warnings:?}");
    }
    let misplaced = [("dependencies", "x"), (r#""gold": {"#, r#""dependencies": [["a", "b"]], "gold": {"#)];
    assert_eq!(
        parse_checked(&misplaced).unwrap().1,
        ["lock.json: `dependencies` is not read; move it to `gold.dependencies`"]
    );

    let unknown = r#""_require": 1, "required_if": "why", "persona": {}, "note": "", "tools": [], "tags": [], "date_resolution": {}"#;
    for place in ["\"case_id\"", "\"current_date\"", "\"forbidden_ids\"", "\"merge\"", "\"judge_gate\""] {
        assert_eq!(parse_checked(&[(place, &format!("{unknown}, {place}"))]).unwrap().1, [""; 0], "{place}");
    }
}

#[test]
fn a_dependency_of_three_names_is_its_first_two() {
    let (case, warnings) =
        parse_checked(&[(r#", "set_alerts"]]"#, r#", "set_alerts", "list_lockers"]]"#)]).unwrap();
    assert_eq!(case.gold.dependencies, [("list_lockers".to_owned(), "set_alerts".to_owned())]);
    assert!(warnings[0].contains("only the first two names"));
    assert!(parse_checked(&[(r#", "set_alerts"]]"#, "]]")]).is_err());
}

#[test]
fn a_misspelt_key_of_the_tool_spec_is_refused() {
    let folder = folder_with(&[
        ("tools.json", r#"{"tools": [{"function": {"name": "pay"}}]}"#.into()),
        ("harness_tool_spec.json", r#"{"tools": [{"name": "pay", "require_confirmation": true}]}"#.into()),
    ]);
    let error = format!("{:#}", Reference::load(folder.path(), None).unwrap_err());
    assert!(error.contains("the tool `pay`: `tools[0].require_confirmation` is not read"), "{error}");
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

#[test]
#[ignore = "needs ../shared"]
fn the_official_sample_and_the_vectors_have_no_near_miss() {
    let (banks, reference) =
        (["indicbankbench/case_bank", "vectors/edge/case_bank"], fixture::shared_reference());
    for path in discover(&banks.map(fixture::shared)).unwrap() {
        assert_eq!(
            Case::parse_checked(&path, &read_bytes(&path, WRITTEN_BYTES).unwrap(), &reference).unwrap().1,
            [""; 0]
        );
    }
}
