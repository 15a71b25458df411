//! A phase's progress on stderr: one line kept fresh on a terminal, a line now and then in a log.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use super::worker::Ended;
use crate::engine::Usage;

const TERMINAL_PERIOD: Duration = Duration::from_millis(250);
const LOG_PERIOD: Duration = Duration::from_secs(20);
const ERASE_LINE: &str = "\r\x1b[K";

pub struct Progress {
    label: &'static str,
    total: usize,
    on_terminal: bool,
    shown_at: Instant,
    shown_done: bool,
    usage: Usage,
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
        }
    }

    pub fn update(&mut self, usage: Usage, ended: Ended) {
        self.usage = self.usage + usage;
        let done = ended.count == self.total;
        let due = self.shown_at.elapsed() >= if self.on_terminal { TERMINAL_PERIOD } else { LOG_PERIOD };
        if (done || due) && !self.shown_done {
            (self.shown_at, self.shown_done) = (Instant::now(), done);
            let erase = if self.on_terminal { ERASE_LINE } else { "" };
            let end = if self.on_terminal && !done { "" } else { "\n" };
            write!(stderr(), "{erase}{}{end}", self.line(ended)).ok();
        }
    }

    /// Makes way for another message.
    pub fn erase(&self) {
        if self.on_terminal {
            write!(stderr(), "{ERASE_LINE}").ok();
        }
    }

    /// Trials end in bursts, long after most of their work was done, so the estimate counts
    /// tokens: those done so far, against what the ended trials suggest for all.
    fn seconds_left(&self, ended: Ended) -> Option<f64> {
        let share = |done: u64, of_ended: usize| {
            (done as f64 * ended.count as f64 / (of_ended * self.total) as f64).min(0.99)
        };
        let done = (share(self.usage.prompt_tokens, ended.prompt_tokens)
            + share(self.usage.generated_tokens, ended.generated_tokens))
            / 2.0;
        (ended.generated_tokens > 0).then(|| self.usage.seconds * (1.0 - done) / done)
    }

    fn line(&self, ended: Ended) -> String {
        let time = match self.seconds_left(ended) {
            _ if ended.count == self.total => format!("took {}", duration_text(self.usage.seconds)),
            Some(seconds) => format!("about {} left", duration_text(seconds)),
            None => "time left unknown".to_owned(),
        };
        format!(
            "{} {}/{} trials, {:.0} tokens/s, {:.0}% from cache, {time}",
            self.label,
            ended.count,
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
    fn the_estimate_counts_the_work_of_trials_that_have_not_ended() {
        let mut progress = Progress::new("Playing", 100);
        let ended = Ended { count: 2, prompt_tokens: 400, generated_tokens: 20 };
        progress.update(
            Usage {
                seconds: 120.0,
                prompt_tokens: 4000,
                computed_prompt_tokens: 1000,
                generated_tokens: 200,
                ..Usage::default()
            },
            ended,
        );
        assert_eq!(
            progress.line(ended),
            "Playing 2/100 trials, 10 tokens/s, 75% from cache, about 8m00s left"
        );
    }
}
