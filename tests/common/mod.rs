//! Drives the real binary in a scratch folder, with no network.
#![allow(dead_code, reason = "each test file uses its own part")]

pub mod hub;
pub mod scripted;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;
use tempfile::TempDir;

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

pub fn copy_folder(from: &Path, to: &Path) {
    for file in files_under(from) {
        let copy = to.join(file.strip_prefix(from).unwrap());
        fs::create_dir_all(copy.parent().unwrap()).unwrap();
        fs::copy(file, copy).unwrap();
    }
}

/// Flags that make a run of a tiny model short, and let it judge though it is unfit.
pub const BRIEF: &str = "--limit 2 --passes 2 --max-tokens 8 --judge-reasoning-tokens 0 --accept-judge";

pub struct Scratch(TempDir);

pub struct Ran {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl Ran {
    pub fn of(command: &mut Command) -> Self {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(self.stderr.contains(text), "{text:?} is not in: {}", self.stderr);
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout.contains(text), "{text:?} is not in: {}", self.stdout);
        self
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).expect(&self.stderr)
    }
}

impl Scratch {
    /// With each of the named tiny models, ready to chat, in a folder of that name.
    pub fn with_models(names: &[&str]) -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        for name in names {
            copy_folder(&in_project("tests/fixtures/tiny").join(name), &scratch.path(name));
            copy_folder(&in_project("tests/fixtures/chat"), &scratch.path(name));
        }
        scratch
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    /// The arguments are split at spaces.
    pub fn command(&self, arguments: &str) -> Command {
        self.command_of(env!("CARGO_BIN_EXE_ibb-local"), arguments)
    }

    pub fn command_of(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.args(arguments.split_whitespace()).current_dir(&self.0);
        command.env("HF_HUB_OFFLINE", "1").env("HF_HOME", self.path("hf-home"));
        for variable in ["COLUMNS", "NO_COLOR", "CLICOLOR_FORCE"] {
            command.env_remove(variable);
        }
        for variable in
            ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "INDICBANKBENCH_DATA"]
        {
            command.env_remove(variable);
        }
        command
    }

    pub fn run(&self, arguments: &str) -> Ran {
        self.command(arguments).output().unwrap().into()
    }

    pub fn json(&self, path: &str) -> Value {
        serde_json::from_slice(&fs::read(self.path(path)).unwrap()).unwrap()
    }

    pub fn text(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).expect(path)
    }

    pub fn write(&self, path: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), content).unwrap();
    }

    /// Every file beneath a folder, with its content.
    pub fn snapshot(&self, folder: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        files_under(&self.path(folder))
            .into_iter()
            .map(|file| (file.clone(), fs::read(file).unwrap()))
            .collect()
    }

    /// The starter suite's tools and prompt, with its cases repeated to the official suite's shape.
    pub fn write_suite_of_799(&self, folder: &str) {
        copy_folder(&in_project("suites/starter"), &self.path(folder));
        let mut originals = files_under(&self.path(folder).join("case_bank"));
        originals.sort();
        let cases: Vec<Value> =
            originals.iter().map(|file| serde_json::from_slice(&fs::read(file).unwrap()).unwrap()).collect();
        fs::remove_dir_all(self.path(folder).join("case_bank")).unwrap();
        for (index, mut case) in cases.into_iter().cycle().take(799).enumerate() {
            case["case_id"] = format!("{}.{index}", case["case_id"].as_str().unwrap()).into();
            case["axis"] = format!("{}_axis", index % 23 % 20).into();
            self.write(&format!("{folder}/case_bank/{index:03}.json"), case.to_string());
        }
    }

    pub fn edit(&self, path: &str, from: &str, to: &str) {
        let text = fs::read_to_string(self.path(path)).unwrap();
        assert!(text.contains(from), "{from:?} is not in {path}");
        fs::write(self.path(path), text.replace(from, to)).unwrap();
    }

    /// Makes a run one that has not ended, whose files no list of checksums vouches for.
    pub fn unseal(&self, run_id: &str) {
        for name in ["summary.json", "SHA256SUMS"] {
            fs::remove_file(self.path("results").join(run_id).join(name)).unwrap();
        }
    }

    /// A run's files that have one of `names`, by their path in it.
    pub fn stored(&self, run_id: &str, names: &[&str]) -> BTreeMap<PathBuf, String> {
        let run = self.path("results").join(run_id);
        let files =
            files_under(&run).into_iter().filter(|file| names.iter().any(|name| file.ends_with(name)));
        files
            .map(|file| (file.strip_prefix(&run).unwrap().to_owned(), fs::read_to_string(file).unwrap()))
            .collect()
    }

    pub fn results(&self, run_id: &str) -> BTreeMap<PathBuf, String> {
        self.stored(run_id, &["transcript.json", "score.json"])
    }
}
