//! Progress on stderr: one line kept fresh on a terminal, a line now and then in a log.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

const TERMINAL_PERIOD: Duration = Duration::from_millis(250);
const LOG_PERIOD: Duration = Duration::from_secs(20);
const ERASE_LINE: &str = "\r\x1b[K";

pub struct StatusLine {
    on_terminal: bool,
    shown_at: Instant,
    /// Whether the cursor stands at the end of it.
    is_open: bool,
    is_finished: bool,
}

impl Default for StatusLine {
    fn default() -> Self {
        Self {
            on_terminal: stderr().is_terminal(),
            shown_at: Instant::now(),
            is_open: false,
            is_finished: false,
        }
    }
}

impl StatusLine {
    /// The `last` text is always shown, and stays.
    pub fn show(&mut self, is_last: bool, text: impl FnOnce() -> String) {
        let is_due = self.shown_at.elapsed() >= if self.on_terminal { TERMINAL_PERIOD } else { LOG_PERIOD };
        if (is_last || is_due) && !self.is_finished {
            self.erase();
            (self.shown_at, self.is_finished, self.is_open) =
                (Instant::now(), is_last, self.on_terminal && !is_last);
            write!(stderr(), "{}{}", text(), if self.is_open { "" } else { "\n" }).ok();
        }
    }

    /// Makes way for another message.
    pub fn erase(&mut self) {
        if std::mem::take(&mut self.is_open) {
            write!(stderr(), "{ERASE_LINE}").ok();
        }
    }
}

impl Drop for StatusLine {
    /// An error message must not land on the unfinished line.
    fn drop(&mut self) {
        if self.is_open {
            writeln!(stderr()).ok();
        }
    }
}

pub fn duration_text(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ 0..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// Rounded up, in the form that `--memory` takes.
pub fn size_text(bytes: usize) -> String {
    if bytes < 10 << 30 {
        format!("{}MiB", bytes.div_ceil(1 << 20))
    } else {
        format!("{}GiB", bytes.div_ceil(1 << 30))
    }
}
