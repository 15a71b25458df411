//! The progress of some files on their way, counted from several threads.

use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crate::status_line::{StatusLine, duration_text, size_text};

pub struct Meter {
    label: String,
    total: Count,
    started: Instant,
    state: Mutex<State>,
}

#[derive(Clone, Copy, Default)]
struct Count {
    files: usize,
    bytes: u64,
}

#[derive(Default)]
struct State {
    done: Count,
    /// The bytes that did not have to move.
    skipped: u64,
    line: StatusLine,
}

impl Meter {
    pub fn new(label: String, sizes: impl Iterator<Item = u64>) -> Self {
        let total = sizes.fold(Count::default(), |sum, size| Count {
            files: sum.files + 1,
            bytes: sum.bytes.saturating_add(size),
        });
        Self { label, total, started: Instant::now(), state: Mutex::default() }
    }

    pub fn moved(&self, bytes: u64) {
        self.update(|state| state.done.bytes += bytes);
    }

    pub fn skipped(&self, bytes: u64) {
        self.update(|state| {
            (state.done.bytes, state.skipped) = (state.done.bytes + bytes, state.skipped + bytes)
        });
    }

    pub fn finished_file(&self) {
        self.update(|state| state.done.files += 1);
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        change(&mut state);
        let (State { done, skipped, line }, total) = (&mut *state, self.total);
        line.show(done.files == total.files, || {
            let rate = (done.bytes - *skipped) as f64 / self.started.elapsed().as_secs_f64().max(1e-3);
            let time = match total.bytes.checked_sub(done.bytes) {
                Some(left) if done.files < total.files && rate > 0.0 => {
                    format!(", about {} left", duration_text(left as f64 / rate))
                }
                _ => String::new(),
            };
            // A file that had to start again was counted twice.
            let [bytes, of] =
                [done.bytes.min(total.bytes), total.bytes].map(|bytes| size_text(bytes as usize));
            let speed = if rate < 5e4 { String::new() } else { format!(", {:.1} MB/s", rate / 1e6) };
            format!("{}: {}/{} files, {bytes} of {of}{speed}{time}", self.label, done.files, total.files)
        });
    }
}
