//! Downloads, from a loopback stand-in for the Hub and for the benchmark's repository.

mod common;

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};

use common::{Ran, Scratch, copy_folder, files_under, in_project};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const SHORT_RUN: &str = "run --limit 1 --passes 1 --max-tokens 4 --judge-reasoning-tokens 0 --json";

/// The status, the `X-Error-Code` and the body for a path.
fn answer(root: &Path, path: &str) -> (u16, &'static str, Vec<u8>) {
    let file =
        |path: PathBuf| fs::read(path).map_or((404, "EntryNotFound", Vec::new()), |bytes| (200, "", bytes));
    let found = |value: Value| (200, "", value.to_string().into_bytes());
    let parts: Vec<&str> = path.split('?').next().unwrap().split('/').skip(1).collect();
    match parts[..] {
        ["lab", "tiny", "resolve", "main" | COMMIT, name] | ["microsoft", "phi-4", "resolve", _, name] => {
            file(root.join("granite").join(name))
        }
        ["lab", "tiny", ..] => (404, "RevisionNotFound", Vec::new()),
        ["lab", "gated", ..] => (401, "GatedRepo", Vec::new()),
        ["reference", ref rest @ ..] => file(root.join("site").join(rest.join("/"))),
        ["datasets", "NPCI", "IndicBankBench", "resolve", _, ref rest @ ..] => {
            file(root.join("site").join(rest.join("/")))
        }
        ["api", "datasets", "NPCI", "IndicBankBench", "tree", ..] => {
            let entry = |file: PathBuf| json!({"type": "file", "oid": COMMIT, "size": file.metadata().unwrap().len(), "path": file.strip_prefix(root.join("site")).unwrap()});
            found(files_under(&root.join("site/case_bank")).into_iter().map(entry).collect())
        }
        ["api", "datasets", "NPCI", "IndicBankBench", ..] => {
            found(json!({"id": "NPCI/IndicBankBench", "sha": COMMIT}))
        }
        _ => (404, "RepoNotFound", Vec::new()),
    }
}

fn serve(root: &Path, mut stream: TcpStream) -> std::io::Result<()> {
    let head: Vec<String> =
        BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let request: Vec<&str> = head.first().map_or("GET /", String::as_str).split(' ').collect();
    let (status, error, body) = answer(root, request[1]);
    let tag: String = Sha256::digest(&body).iter().map(|byte| format!("{byte:02x}")).collect();
    write!(
        stream,
        "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\nETag: \"{tag}\"\r\nX-Repo-Commit: {COMMIT}\r\nX-Error-Code: {error}\r\n\r\n",
        body.len()
    )?;
    stream.write_all(if request[0] == "HEAD" { &[] } else { &body })
}

struct Hub {
    scratch: Scratch,
    address: String,
}

impl Hub {
    fn start() -> Self {
        let scratch = Scratch::with_models(&["granite"]);
        copy_folder(&in_project("suites/starter"), &scratch.path("site"));
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, root) = (format!("http://{}", listener.local_addr().unwrap()), scratch.path(""));
        std::thread::spawn(move || {
            listener.incoming().flatten().for_each(|stream| drop(serve(&root, stream)))
        });
        Self { scratch, address }
    }

    fn run(&self, arguments: &str) -> Ran {
        let mut command = self.scratch.command(arguments);
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.address).env("NO_PROXY", "127.0.0.1");
        command.env("IBB_LOCAL_REFERENCE_URL", format!("{}/reference", self.address)).output().unwrap().into()
    }
}

#[test]
fn a_model_and_the_default_suite_are_downloaded_and_then_work_offline() {
    let hub = Hub::start();
    let command = format!("{SHORT_RUN} --model lab/tiny");
    let meta = &hub.run(&command).exits(0).says("Downloading model.safetensors").json()["meta"];
    assert_eq!(
        (&meta["run_id"], &meta["ibb_local"]["candidate_revision"]),
        (&"lab_tiny".into(), &COMMIT.into())
    );
    assert_eq!(
        (&meta["ibb_local"]["suite"]["name"], &meta["ibb_local"]["suite"]["scope"]),
        (&"official".into(), &"subset".into())
    );

    let offline = hub.scratch.run(&format!("{command}@{COMMIT} --run-id offline")).exits(0).json();
    assert_eq!(offline["meta"]["ibb_local"]["suite"], meta["ibb_local"]["suite"]);
    assert_eq!(hub.scratch.results("offline"), hub.scratch.results("lab_tiny"));
}

#[test]
fn a_preset_brings_its_settings_unless_a_flag_overrules_them() {
    let hub = Hub::start();
    let tool_format = |flags: &str| {
        let summary =
            hub.run(&format!("{SHORT_RUN} --cases starter --fresh --model {flags}")).exits(0).json();
        let is_named = summary["ibb_local"]["notices"].to_string().contains("described in the system prompt");
        (summary["meta"]["ibb_local"]["play"]["tool_format"].clone(), is_named)
    };
    assert_eq!(tool_format("phi-4"), (json!("prompt"), true));
    for flags in ["phi-4 --tool-format template", "phi-4 --chat-template granite/chat_template.jinja"] {
        assert_eq!(tool_format(flags), (Value::Null, false), "{flags}");
    }
}

#[test]
fn a_missing_or_gated_model_is_refused() {
    let hub = Hub::start();
    hub.run("run --cases starter --model lab/gated").exits(2).says("gated").says("HF_TOKEN");
    hub.run("run --cases starter --model lab/absent").exits(2).says("lab/absent").says("check the");
    hub.run("run --cases starter --model lab/tiny@v9").exits(2).says("revision");
}

#[test]
fn the_default_suite_is_the_environments_and_else_loudly_the_starter() {
    let scratch = Scratch::with_models(&["granite"]);
    let command = format!("{SHORT_RUN} --model granite");
    let summary = scratch.run(&command).exits(0).says("NOT an IndicBankBench score").json();
    assert_eq!(summary["ibb_local"]["scope"], "starter");

    copy_folder(&in_project("suites/starter"), &scratch.path("mine"));
    let ran = Ran::from(
        scratch.command(&format!("{command} --fresh")).env("INDICBANKBENCH_DATA", "mine").output().unwrap(),
    );
    assert_eq!(ran.exits(0).json()["meta"]["ibb_local"]["suite"]["name"], "mine/case_bank");
}

#[test]
fn the_cache_is_found_by_either_variable_without_a_home() {
    let hub = Hub::start();
    let inspect = "inspect prompt starter.capability.tenant_balance --model lab/tiny";
    let expected = hub.run(inspect).exits(0).stdout;
    for (variable, cache) in [("HF_HOME", "hf-home"), ("HF_HUB_CACHE", "hf-home/hub")] {
        let run = |cache: &str| {
            let mut command = hub.scratch.command(inspect);
            command.env_remove("HOME").env_remove("HF_HOME").env_remove("XDG_CACHE_HOME");
            Ran::from(command.env(variable, hub.scratch.path(cache)).output().unwrap())
        };
        assert_eq!(run(cache).exits(0).stdout, expected);
        run("elsewhere").exits(2).says(hub.scratch.path("elsewhere").to_str().unwrap());
    }
}
