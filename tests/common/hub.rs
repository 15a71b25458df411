//! A loopback stand-in for the Hub, its file storage, Xet and the benchmark's repository, written from the
//! Hub's documented API. Python's client downloads from it too.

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
use xet_core_structures::merklehash::{compute_data_hash, file_hash};

use super::{Ran, Scratch, copy_folder, files_under, in_project};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
pub const NEWER_COMMIT: &str = "fedcba9876543210fedcba9876543210fedcba98";
pub const TOKEN: &str = "hf_aTokenThatMustNotLeak";
const PAGE_ENTRIES: usize = 100;
const XET_CHUNK_BYTES: usize = 1 << 16;

pub struct Request {
    pub method: String,
    pub path: String,
    pub first_byte: usize,
    pub has_token: bool,
    pub is_proxied: bool,
    pub status: u16,
}

#[derive(Default)]
pub struct State {
    pub requests: Vec<Request>,
    /// After this many requests, all are refused for a second.
    pub rate_limit: Option<usize>,
    /// Every request whose method and path hold this text gets this answer.
    pub answers: Option<(&'static str, Response)>,
    /// The same for the first such request alone.
    pub answers_once: Option<(&'static str, Response)>,
    /// Weights are offered through Xet.
    pub has_xet: bool,
    /// The storage's address, if not the usual one.
    pub storage: Option<String>,
    /// The storage sends no byte of a file past this one.
    pub storage_breaks_at: Option<usize>,
    /// The files whose names end so arrive with one bit changed.
    pub corrupts: Option<&'static str>,
    /// The main branch of `lab/tiny` is at [`NEWER_COMMIT`], with the files of this folder.
    pub moved_on_to: Option<&'static str>,
    /// A further entry in the dataset's listing.
    pub listed: Option<&'static str>,
    /// The weights in this folder are listed as larger than any disk.
    pub huge_weights: Option<&'static str>,
    /// A listing links to its next page by path alone.
    pub has_relative_pages: bool,
    in_window: usize,
    window_ends: Option<Instant>,
}

struct Site {
    root: PathBuf,
    address: String,
    storage: String,
    state: Arc<Mutex<State>>,
}

#[derive(Clone, Default)]
pub struct Response {
    status: u16,
    headers: Vec<(&'static str, String)>,
    body: Vec<u8>,
    /// The bytes of the body that are sent, if not all.
    sent: Option<usize>,
}

impl Response {
    pub fn of(status: u16, body: impl Into<Vec<u8>>) -> Self {
        Self { status, body: body.into(), ..Self::default() }
    }

    pub fn with(mut self, header: &'static str, value: impl ToString) -> Self {
        self.headers.push((header, value.to_string()));
        self
    }

    pub fn too_many(seconds: u32) -> Self {
        Self::of(429, "Slow down").with("Retry-After", seconds)
    }

    fn refusal(status: u16, code: &str, message: &str) -> Self {
        Self::of(status, "").with("X-Error-Code", code).with("X-Error-Message", message)
    }

    fn json(value: Value) -> Self {
        Self::of(200, value.to_string())
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(&Sha256::digest(bytes))
}

/// Whether the Hub would keep the file in its storage.
fn is_large(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "safetensors" || extension == "gguf")
}

fn git_id(bytes: &[u8]) -> String {
    hex(&Sha1::new_with_prefix(format!("blob {}\0", bytes.len())).chain_update(bytes).finalize())
}

fn hex(digest: &[u8]) -> String {
    digest.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn xet_hash(bytes: &[u8]) -> String {
    let chunks = bytes.chunks(XET_CHUNK_BYTES).map(|chunk| (compute_data_hash(chunk), chunk.len() as u64));
    file_hash(&Vec::from_iter(chunks)).hex()
}

/// Xet's container: each chunk, uncompressed, after a header with its length.
fn xorb(bytes: &[u8]) -> Vec<u8> {
    let framed = |chunk: &[u8]| {
        let length = &(chunk.len() as u32).to_le_bytes()[..3];
        [&[0], length, &[0], length, chunk].concat()
    };
    bytes.chunks(XET_CHUNK_BYTES).flat_map(framed).collect()
}

impl Site {
    fn answer(&self, request: &Request, state: &mut State) -> Response {
        let line = format!("{} {}", request.method, request.path);
        let once = state.answers_once.take_if(|(text, _)| line.contains(*text));
        if let Some((_, response)) = once.or(state.answers.clone().filter(|(text, _)| line.contains(text))) {
            return response;
        }
        let (path, query) = request.path.split_once('?').unwrap_or((&request.path, ""));
        let parts: Vec<&str> = path.split('/').skip(1).collect();
        let mut response = match parts[..] {
            ["storage", ref name @ ..] => Response {
                sent: state.storage_breaks_at,
                ..Response::of(200, fs::read(self.root.join(name.join("/"))).unwrap())
            },
            ["storage-xet", "v2", "reconstructions", hash] => self.reconstruction(hash, request),
            ["storage-xet", "xorb", folder] => Response::of(206, xorb(&self.weights(folder))),
            ["storage-xet", ..] => Response::of(404, ""),
            ["reference", ref name @ ..] => self.resolve("site", name, state),
            _ if state.is_limited() => Response::too_many(1),
            ["api", "models" | "datasets", owner, name, topic, revision]
            | ["datasets", owner, name, topic @ "resolve", revision, ..]
            | [owner, name, topic @ "resolve", revision, ..] => {
                let id = format!("{owner}/{name}");
                let (folder, commit) = match state.find(&id, revision) {
                    Ok(found) => found,
                    Err(refusal) => return refusal,
                };
                match topic {
                    "revision" => {
                        let files = self.entries(folder, state);
                        let files = files.iter().filter(|entry| entry["type"] == "file");
                        let siblings = Vec::from_iter(files.map(|file| json!({"rfilename": file["path"]})));
                        Response::json(json!({"id": id, "sha": commit, "siblings": siblings}))
                    }
                    "tree" => self.listing(folder, path, query, state),
                    "xet-read-token" => self.xet_token(state),
                    _ if name == "gated" && !request.has_token => {
                        Response::refusal(401, "GatedRepo", "Access to this model is restricted.")
                    }
                    _ => {
                        let file = &parts[if parts[0] == "datasets" { 5 } else { 4 }..];
                        let refresh = format!("{}/api/models/{id}/xet-read-token/{commit}", self.address);
                        self.resolve(folder, file, state)
                            .with("X-Repo-Commit", commit)
                            .with("X-Xet-Refresh-Route", refresh)
                    }
                }
            }
            _ => Response::of(404, ""),
        };
        if let Some(last) = response.body.last_mut() {
            *last ^= u8::from(state.corrupts.is_some_and(|end| path.ends_with(end)));
        }
        response
    }

    fn storage<'a>(&'a self, state: &'a State) -> &'a str {
        state.storage.as_ref().unwrap_or(&self.storage)
    }

    fn resolve(&self, folder: &str, name: &[&str], state: &State) -> Response {
        let name = format!("{folder}/{}", name.join("/").replace("%20", " "));
        match fs::read(self.root.join(&name)) {
            Err(_) => Response::refusal(404, "EntryNotFound", "Entry not found"),
            Ok(bytes) if is_large(Path::new(&name)) => {
                let redirect = Response::of(302, "")
                    .with("Location", format!("{}/storage/{name}?signature=secret", self.storage(state)))
                    .with("X-Linked-Etag", format!("\"{}\"", sha256(&bytes)))
                    .with("X-Linked-Size", bytes.len());
                if state.has_xet { redirect.with("X-Xet-Hash", xet_hash(&bytes)) } else { redirect }
            }
            Ok(bytes) => Response::of(200, &bytes[..]).with("ETag", format!("\"{}\"", git_id(&bytes))),
        }
    }

    fn xet_token(&self, state: &State) -> Response {
        let (url, expiry) = (format!("{}/storage-xet", self.storage(state)), u32::MAX);
        Response::json(json!({"accessToken": "xet", "exp": expiry, "casUrl": url}))
            .with("X-Xet-Access-Token", "xet")
            .with("X-Xet-Token-Expiration", expiry)
            .with("X-Xet-Cas-Url", url)
    }

    fn weights(&self, folder: &str) -> Vec<u8> {
        fs::read(self.root.join(folder).join("model.safetensors")).unwrap()
    }

    /// Each file is one xorb.
    fn reconstruction(&self, hash: &str, request: &Request) -> Response {
        let folder = ["granite", "llama"].into_iter().find(|folder| xet_hash(&self.weights(folder)) == hash);
        let folder = folder.unwrap();
        let bytes = self.weights(folder);
        if request.first_byte >= bytes.len() {
            return Response::of(416, "");
        }
        let chunks = json!({"start": 0, "end": bytes.len().div_ceil(XET_CHUNK_BYTES)});
        Response::json(json!({
            "offset_into_first_range": request.first_byte,
            "terms": [{"hash": hash, "unpacked_length": bytes.len(), "range": chunks}],
            "xorbs": {hash: [{
                "url": format!("{}/storage-xet/xorb/{folder}?signature=secret", self.storage),
                "ranges": [{"chunks": chunks, "bytes": {"start": 0, "end": xorb(&bytes).len() - 1}}],
            }]},
        }))
    }

    fn entries(&self, folder: &str, state: &State) -> Vec<Value> {
        let root = self.root.join(folder);
        let entry = |file: PathBuf| {
            let (bytes, path) = (fs::read(&file).unwrap(), file.strip_prefix(&root).unwrap());
            let mut entry = json!({"type": "file", "size": bytes.len(), "oid": git_id(&bytes), "path": path});
            if is_large(path) {
                // The id of a large file is that of its pointer.
                entry["oid"] = git_id(sha256(&bytes).as_bytes()).into();
                entry["lfs"] = json!({"oid": sha256(&bytes), "size": bytes.len(), "pointerSize": 134});
                if state.huge_weights == Some(folder) {
                    entry["size"] = (1_u64 << 60).into();
                }
                if state.has_xet {
                    entry["xetHash"] = xet_hash(&bytes).into();
                }
            }
            entry
        };
        let is_dataset = folder == "site";
        let mut files = files_under(&root.join(if is_dataset { "case_bank" } else { "" }));
        files.sort();
        let mut entries = Vec::from_iter(files.into_iter().map(entry));
        if is_dataset {
            entries.push(json!({"type": "directory", "oid": COMMIT, "path": "case_bank"}));
            entries.extend(
                state.listed.map(|path| json!({"type": "file", "oid": COMMIT, "size": 2, "path": path})),
            );
        }
        entries
    }

    fn listing(&self, folder: &str, path: &str, query: &str, state: &State) -> Response {
        let entries = self.entries(folder, state);
        let page: usize = query.split_once("cursor=").map_or(0, |(_, page)| page.parse().unwrap());
        let response = Response::json(json!(entries.chunks(PAGE_ENTRIES).nth(page)));
        if entries.len() <= (page + 1) * PAGE_ENTRIES {
            return response;
        }
        let origin = if state.has_relative_pages { "" } else { &self.address };
        response.with("Link", format!("<{origin}{path}?recursive=true&cursor={}>; rel=\"next\"", page + 1))
    }

    fn serve(&self, mut stream: TcpStream) -> std::io::Result<()> {
        let head: Vec<String> = BufReader::new(&stream)
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty())
            .collect();
        let words: Vec<&str> = head.first().map_or("GET /", String::as_str).split(' ').collect();
        let range =
            head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split('-').next()?.parse().ok());
        let proxied = [&self.address, &self.storage].into_iter().find_map(|site| words[1].strip_prefix(site));
        let request = Request {
            method: words[0].into(),
            path: proxied.unwrap_or(words[1]).into(),
            first_byte: range.unwrap_or(0),
            has_token: head.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}"))),
            is_proxied: proxied.is_some(),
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
    /// The folder and the commit of a repository's revision.
    fn find(&self, id: &str, revision: &str) -> Result<(&'static str, &'static str), Response> {
        match (id, revision, self.moved_on_to) {
            ("lab/tiny", "main" | NEWER_COMMIT, Some(folder)) => Ok((folder, NEWER_COMMIT)),
            ("lab/tiny" | "lab/twin" | "lab/gated" | "microsoft/phi-4", "main" | COMMIT, _) => {
                Ok(("granite", COMMIT))
            }
            ("lab/judge", "main" | COMMIT, _) => Ok(("llama", COMMIT)),
            ("lab/tiny-GGUF", "main" | COMMIT, _) => Ok(("gguf", COMMIT)),
            ("NPCI/IndicBankBench", "main" | COMMIT, _) => Ok(("site", COMMIT)),
            ("lab/tiny", ..) => Err(Response::refusal(404, "RevisionNotFound", "Invalid rev id")),
            _ => Err(Response::refusal(401, "RepoNotFound", "Invalid username or password.")),
        }
    }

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

/// It serves the scratch folder's `granite` as `lab/tiny` and `lab/twin`, `llama` as `lab/judge`, `gguf` as
/// `lab/tiny-GGUF`, and `site` as the official suite.
pub struct Hub {
    pub scratch: Scratch,
    pub address: String,
    pub storage: String,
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
            let site = Site {
                root: scratch.path(""),
                address: address.clone(),
                storage: storage.clone(),
                state: state.clone(),
            };
            std::thread::spawn(move || {
                listener.incoming().flatten().for_each(|stream| drop(site.serve(stream)))
            });
        }
        Self { scratch, address, storage, state }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// How many requests so far have this text in their method and path.
    pub fn count(&self, text: &str) -> usize {
        let state = self.state();
        state
            .requests
            .iter()
            .filter(|request| format!("{} {}", request.method, request.path).contains(text))
            .count()
    }

    pub fn connect(&self, mut command: Command) -> Command {
        command.env_remove("HF_HUB_OFFLINE").env("HF_ENDPOINT", &self.address).env("NO_PROXY", "127.0.0.1");
        command.env("IBB_LOCAL_REFERENCE_URL", format!("{}/reference", self.storage));
        command.env_remove("HF_HUB_DISABLE_XET").env("HF_XET_CLIENT_RETRY_BASE_DELAY", "1ms");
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

    /// Whether the cache has the file of `lab/tiny` as it is served.
    pub fn has_cached(&self, name: &str) -> bool {
        fs::read(self.cached(name)).ok() == Some(fs::read(self.scratch.path("granite").join(name)).unwrap())
    }
}
