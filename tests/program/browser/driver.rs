//! Chromium, through ChromeDriver's WebDriver protocol.

use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

pub const TAB: char = '\u{e004}';
pub const ENTER: char = '\u{e007}';
pub const ESCAPE: char = '\u{e00c}';
pub const DOWN: char = '\u{e015}';
pub const LEFT: char = '\u{e012}';
pub const RIGHT: char = '\u{e014}';

pub struct Browser {
    driver: Child,
    client: reqwest::blocking::Client,
    session: String,
}

impl Browser {
    pub fn start() -> Self {
        let mut driver = Command::new("chromedriver")
            .arg("--port=0")
            .stdout(Stdio::piped())
            .spawn()
            .expect("chromedriver is on the PATH");
        let mut lines = BufReader::new(driver.stdout.take().unwrap()).lines().map_while(Result::ok);
        let port = lines
            .find_map(|line| {
                Some(line.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned())
            })
            .unwrap();
        std::thread::spawn(move || lines.count());
        let client = reqwest::blocking::Client::builder()
            .no_proxy()
            .timeout(Duration::from_secs(120))
            .build()
            .unwrap();
        let mut browser = Self { driver, client, session: format!("http://127.0.0.1:{port}/session") };

        let flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update \
            --disable-sync --disable-dev-shm-usage --window-size=1360,1100";
        // Chromium's sandbox does not start as root.
        let is_root = Path::new("/proc/self").metadata().unwrap().uid() == 0;
        let flags: Vec<_> = flags.split_whitespace().chain(is_root.then_some("--no-sandbox")).collect();
        let wanted = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "ALL"}});
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session += &format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    fn post(&self, path: &str, body: Value) -> Value {
        let response =
            self.client.post(format!("{}{path}", self.session)).body(body.to_string()).send().unwrap();
        let (status, mut answer) =
            (response.status(), serde_json::from_reader::<_, Value>(response).unwrap());
        assert!(status.is_success(), "{path} {body}: {answer}");
        answer["value"].take()
    }

    pub fn open(&self, file: &Path) {
        self.post("/url", json!({"url": format!("file://{}", file.display())}));
    }

    pub fn download_to(&self, folder: &Path) {
        self.devtools("Browser.setDownloadBehavior", json!({"behavior": "allow", "downloadPath": folder}));
    }

    /// The value of an expression, once the page has handled what came before.
    pub fn eval(&self, expression: &str) -> Value {
        let script = format!("requestAnimationFrame(() => setTimeout(() => arguments[0]({expression})))");
        self.post("/execute/async", json!({"script": script, "args": []}))
    }

    #[track_caller]
    pub fn wait_until(&self, condition: &str) {
        assert!((0..300).any(|_| self.eval(condition) == true), "{condition} never holds");
    }

    pub fn back(&self) {
        self.post("/back", json!({}));
    }

    /// Sends a command of Chromium's DevTools protocol.
    pub fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    /// The page as a PDF on A4 portrait.
    pub fn print(&self) -> Vec<u8> {
        let pdf = self.post("/print", json!({"page": {"width": 21.0, "height": 29.7}, "shrinkToFit": false}));
        BASE64_STANDARD.decode(pdf.as_str().unwrap()).unwrap()
    }

    pub fn texts(&self, selector: &str) -> Vec<String> {
        serde_json::from_value(
            self.eval(&format!(
                "[...document.querySelectorAll({selector:?})].map((node) => node.textContent)"
            )),
        )
        .unwrap()
    }

    pub fn click(&self, selector: &str) {
        let element = self.post("/element", json!({"using": "css selector", "value": selector}));
        self.post(
            &format!(
                "/element/{}/click",
                element.as_object().unwrap().values().next().unwrap().as_str().unwrap()
            ),
            json!({}),
        );
    }

    pub fn press(&self, keys: impl IntoIterator<Item = char>) {
        let actions = keys
            .into_iter()
            .flat_map(|key| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key})));
        self.post(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": Vec::from_iter(actions)}]}),
        );
    }

    pub fn tab_to(&self, selector: &str) {
        let is_there = |_: &u8| {
            self.press([TAB]);
            self.eval(&format!("document.activeElement.matches({selector:?})")) == true
        };
        assert!((0..60).any(|step| is_there(&step)), "the Tab key does not reach {selector}");
    }

    /// Errors, and whatever the page's policy had to block.
    pub fn complaints(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"}))
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        self.client.delete(&self.session).send().ok();
        self.driver.kill().and_then(|()| self.driver.wait()).ok();
    }
}
