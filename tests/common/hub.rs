//! A loopback stand-in for the Hub, its file storage and the benchmark's repository, written from the
//! Hub's documented API.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::{Ran, Scratch, copy_folder, files_under, in_project};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const NEWER_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";
pub const TOKEN: &str = "hf_aTokenThatMustNotLeak";
const PAGE_ENTRIES: usize = 100;

pub struct Request {
    pub method: String,
    pub path: String,
    pub first_byte: usize,
    pub has_token: bool,
    pub status: u16,
}

#[derive(Default)]
pub struct State {
    pub requests: Vec<Request>,
    /// After this many requests, all are refused for a second.
    pub rate_limit: Option<usize>,
    /// The storage sends no byte of a file past this one.
    pub storage_breaks_at: Option<usize>,
    pub storage_corrupts: bool,
    pub storage_ignores_ranges: bool,
    /// The files whose names end so arrive with one bit changed.
    pub corrupts: Option<&'static str>,
    /// The first request whose path ends so is refused as one too many.
    pub refuses_once: Option<&'static str>,
    /// The main branch of `lab/tiny` is at [`NEWER_COMMIT`], with the files of `llama`.
    pub has_moved_on: bool,
    /// A further entry in the dataset's listing.
    pub listed: Option<&'static str>,
    in_window: usize,
    window_ends: Option<Instant>,
}

struct Site {
    root: PathBuf,
    storage: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct Response {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    /// The bytes of the body that are sent, if not all.
    sent: Option<usize>,
}

fn refusal(status: u16, code: &str) -> Response {
    Response { status, headers: vec![("X-Error-Code", code.to_owned())], ..Response::default() }
}

fn found(body: Vec<u8>) -> Response {
    Response { status: 200, body, ..Response::default() }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

fn git_id(bytes: &[u8]) -> String {
    hex(&Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

impl Site {
    fn answer(&self, request: &Request, state: &mut State) -> Response {
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let parts: Vec<&str> = path.split('/').skip(1).collect();
        let is_refused = state.refuses_once.take_if(|end| path.ends_with(*end)).is_some();
        if is_refused || !["storage", "reference"].contains(&parts[0]) && state.is_limited() {
            return Response {
                status: 429,
                headers: vec![("RateLimit", "\"resolvers\";r=0;t=1".into())],
                ..Response::default()
            };
        }
        let mut response = match parts[..] {
            ["lab", "tiny", "resolve", "main" | NEWER_COMMIT, ref name @ ..] if state.has_moved_on => {
                let mut response = self.resolve("llama", name);
                *response.headers.last_mut().unwrap() = ("X-Repo-Commit", NEWER_COMMIT.into());
                response
            }
            ["lab", "gated", ..] if !request.has_token => refusal(401, "GatedRepo"),
            ["lab", "judge", "resolve", "main" | COMMIT, ref name @ ..] => self.resolve("llama", name),
            ["lab", "tiny" | "gated", "resolve", "main" | COMMIT, ref name @ ..]
            | ["microsoft", "phi-4", "resolve", _, ref name @ ..] => self.resolve("granite", name),
            ["lab", "tiny", ..] => refusal(404, "RevisionNotFound"),
            ["storage", ref name @ ..] => self.stored(&name.join("/"), request, state),
            ["reference", ref name @ ..]
            | ["datasets", "NPCI", "IndicBankBench", "resolve", COMMIT, ref name @ ..] => {
                self.resolve("site", name)
            }
            ["api", "datasets", "NPCI", "IndicBankBench", "tree", COMMIT] => self.listing(path, query, state),
            ["api", "datasets", "NPCI", "IndicBankBench", "revision", "main"] => {
                found(json!({ "sha": COMMIT }).to_string().into())
            }
            _ => refusal(404, "RepoNotFound"),
        };
        if let Some(last) = response.body.last_mut() {
            *last ^= u8::from(state.corrupts.is_some_and(|end| path.ends_with(end)));
        }
        response
    }

    fn resolve(&self, folder: &str, name: &[&str]) -> Response {
        let name = format!("{folder}/{}", name.join("/").replace("%20", " "));
        let mut response = match fs::read(self.root.join(&name)) {
            Err(_) => refusal(404, "EntryNotFound"),
            Ok(bytes) if name.ends_with(".safetensors") => Response {
                status: 302,
                headers: vec![
                    ("Location", format!("{}/storage/{name}?signature=secret", self.storage)),
                    ("X-Linked-Etag", format!("\"{}\"", sha256(&bytes))),
                    ("X-Linked-Size", bytes.len().to_string()),
                ],
                ..Response::default()
            },
            Ok(bytes) => {
                Response { headers: vec![("ETag", format!("\"{}\"", git_id(&bytes)))], ..found(bytes) }
            }
        };
        response.headers.push(("X-Repo-Commit", COMMIT.into()));
        response
    }

    fn stored(&self, name: &str, request: &Request, state: &State) -> Response {
        let first = if state.storage_ignores_ranges { 0 } else { request.first_byte };
        let mut body = fs::read(self.root.join(name)).unwrap().split_off(first);
        *body.last_mut().unwrap() ^= u8::from(state.storage_corrupts);
        let sent = state.storage_breaks_at.map(|end| end.saturating_sub(first));
        Response { status: if first > 0 { 206 } else { 200 }, body, sent, ..Response::default() }
    }

    fn listing(&self, path: &str, query: &str, state: &State) -> Response {
        let site = self.root.join("site");
        let entry = |file: PathBuf| {
            let (bytes, path) = (fs::read(&file).unwrap(), file.strip_prefix(&site).unwrap());
            json!({"type": "file", "size": bytes.len(), "oid": git_id(&bytes), "path": path})
        };
        let mut files = files_under(&site.join("case_bank"));
        files.sort();
        let others = ["README.md"]
            .into_iter()
            .chain(state.listed)
            .map(|path| json!({"type": "file", "size": 2, "path": path}));
        let entries: Vec<Value> = others
            .chain([json!({"type": "directory", "path": "case_bank"})])
            .chain(files.into_iter().map(entry))
            .collect();
        let page: usize = query.split_once("cursor=").map_or(0, |(_, page)| page.parse().unwrap());
        let mut response = found(json!(entries.chunks(PAGE_ENTRIES).nth(page)).to_string().into());
        if entries.len() > (page + 1) * PAGE_ENTRIES {
            response
                .headers
                .push(("Link", format!("<{path}?recursive=true&cursor={}>; rel=\"next\"", page + 1)));
        }
        response
    }

    fn serve(&self, mut stream: TcpStream) -> std::io::Result<()> {
        let head: Vec<String> = BufReader::new(&stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let words: Vec<&str> = head.first().map_or("GET /", String::as_str).split(' ').collect();
        let range =
            head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse().ok());
        let has_token = head.iter().any(|line| *line == format!("authorization: Bearer {TOKEN}"));
        let request = Request {
            method: words[0].into(),
            path: words[1].into(),
            first_byte: range.unwrap_or(0),
            has_token,
            status: 0,
        };
        let mut state = self.state.lock().unwrap();
        let Response { status, headers, body, sent } = self.answer(&request, &mut state);
        state.requests.push(Request { status, ..request });
        drop(state);
        let headers: String = headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!(
            "HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n",
            body.len()
        );
        stream.write_all(
            &[head.as_bytes(), &body[..if words[0] == "HEAD" { 0 } else { sent.unwrap_or(body.len()) }]]
                .concat(),
        )
    }
}

impl State {
    fn is_limited(&mut self) -> bool {
        if self.window_ends.take_if(|end| *end <= Instant::now()).is_some() {
            self.in_window = 0;
        }
        self.in_window += 1;
        let is_limited = self.rate_limit.is_some_and(|limit| self.in_window > limit);
        if is_limited {
            self.window_ends.get_or_insert(Instant::now() + Duration::from_secs(1));
        }
        is_limited
    }
}

/// It serves the scratch folder's `granite` as `lab/tiny`, `llama` as `lab/judge`, and `site` as the official suite.
pub struct Hub {
    pub scratch: Scratch,
    address: String,
    storage: String,
    state: Arc<Mutex<State>>,
}

impl Hub {
    pub fn start() -> Self {
        let scratch = Scratch::with_models(&["granite", "llama"]);
        copy_folder(&in_project("suites/starter"), &scratch.path("site"));
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [address, storage] =
            listeners.each_ref().map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let state = Arc::<Mutex<State>>::default();
        for listener in listeners {
            let site = Site { root: scratch.path(""), storage: storage.clone(), state: state.clone() };
            std::thread::spawn(move || {
                listener.incoming().flatten().for_each(|stream| drop(site.serve(stream)))
            });
        }
        Self { scratch, address, storage, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn connect(&self, mut command: Command) -> Command {
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.address).env("NO_PROXY", "127.0.0.1");
        command.env("IBB_LOCAL_REFERENCE_URL", format!("{}/reference", self.storage));
        command
    }

    pub fn command(&self, arguments: &str) -> Command {
        self.connect(self.scratch.command(arguments))
    }

    pub fn run(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.command(arguments))
    }

    pub fn cached(&self, name: &str) -> PathBuf {
        self.scratch.path("hf-home/hub/models--lab--tiny/snapshots").join(Path::new(COMMIT).join(name))
    }
}
