//! A phase's progress on stderr: one line kept fresh on a terminal, a line now and then in a log.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use crate::engine::Usage;

const TERMINAL_PERIOD: Duration = Duration::from_millis(250);
const LOG_PERIOD: Duration = Duration::from_secs(20);

pub struct Progress {
    label: &'static str,
    total: usize,
    on_terminal: bool,
    shown_at: Instant,
    shown_done: bool,
    usage: Usage,
    /// When the first trials ended, and how many. Until then the batch was filling, which says
    /// little about the pace.
    first_ended: Option<(f64, usize)>,
}

pub fn duration_text(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ 0..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
    }
}

impl Progress {
    pub fn new(label: &'static str, total: usize) -> Self {
        Self {
            label,
            total,
            on_terminal: stderr().is_terminal(),
            shown_at: Instant::now(),
            shown_done: false,
            usage: Usage::default(),
            first_ended: None,
        }
    }

    pub fn update(&mut self, usage: Usage, ended: usize) {
        self.usage = self.usage + usage;
        if ended > 0 {
            self.first_ended.get_or_insert((self.usage.seconds, ended));
        }
        let done = ended == self.total;
        let due = self.shown_at.elapsed() >= if self.on_terminal { TERMINAL_PERIOD } else { LOG_PERIOD };
        if (done || due) && !self.shown_done {
            (self.shown_at, self.shown_done) = (Instant::now(), done);
            let erase = if self.on_terminal { "\r\x1b[K" } else { "" };
            let end = if self.on_terminal && !done { "" } else { "\n" };
            write!(stderr(), "{erase}{}{end}", self.line(ended)).ok();
        }
    }

    fn line(&self, ended: usize) -> String {
        let time = match self.first_ended {
            _ if ended == self.total => format!("took {}", duration_text(self.usage.seconds)),
            Some((seconds, first)) if ended > first => {
                let pace = (self.usage.seconds - seconds) / (ended - first) as f64;
                format!("{} left", duration_text(pace * (self.total - ended) as f64))
            }
            _ => "time left unknown".to_owned(),
        };
        format!(
            "{} {ended}/{} trials, {:.0} tokens/s, {:.0}% from cache, {time}",
            self.label,
            self.total,
            self.usage.tokens_per_second(),
            100.0 * self.usage.cache_share()
        )
    }
}

impl Drop for Progress {
    /// An error message must not land on the unfinished line.
    fn drop(&mut self) {
        if self.on_terminal && !self.shown_done {
            writeln!(stderr()).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_estimate_leaves_out_the_time_spent_filling_the_batch() {
        let mut progress = Progress::new("Playing", 100);
        progress.update(
            Usage { seconds: 90.0, prompt_tokens: 4000, computed_prompt_tokens: 1000, generated_tokens: 200 },
            4,
        );
        progress.update(Usage { seconds: 30.0, ..Usage::default() }, 10);
        assert_eq!(progress.line(10), "Playing 10/100 trials, 10 tokens/s, 75% from cache, 7m30s left");
    }
}
