//! Progress on stderr: a bar on a terminal, and a plain line now and then in a log.

use std::sync::LazyLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use ibb_files::units::duration_text;
use ibb_hub::ProgressDisplay;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

const TERMINAL_PERIOD: Duration = Duration::from_millis(250);
const LOG_PERIOD: Duration = Duration::from_secs(20);
/// A log gets its first line this soon. Work that ends before then needs none.
const FIRST_LOG_DELAY: Duration = Duration::from_secs(2);

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Takes any bar off the screen while `write` runs, so that a message does not land on it.
pub fn suspended(write: impl FnOnce()) {
    BARS.suspend(write);
}

/// Runs `work`, which reports no progress of its own, and meanwhile shows `activity` and its time so far.
pub fn while_showing<T>(activity: &str, work: impl FnOnce() -> T) -> T {
    let (working, ended) = mpsc::channel::<()>();
    let tick = move || {
        let (mut line, start) = (StatusLine::with_template("{spinner} {wide_msg}"), Instant::now());
        while ended.recv_timeout(TERMINAL_PERIOD) == Err(RecvTimeoutError::Timeout) {
            let text = || format!("{activity}, {} so far", duration_text(start.elapsed().as_secs_f64()));
            line.show(0, 1, false, &text);
        }
    };
    thread::scope(|scope| {
        // The work goes on unannounced if the system has no thread to spare.
        thread::Builder::new().spawn_scoped(scope, tick).ok();
        let _working = working;
        work()
    })
}

pub struct StatusLine {
    /// There is no bar in a log, or under `--quiet`.
    bar: Option<ProgressBar>,
    due_at: Instant,
    is_finished: bool,
}

impl Default for StatusLine {
    fn default() -> Self {
        Self::with_template("{bar:12} {wide_msg}")
    }
}

impl StatusLine {
    fn with_template(template: &str) -> Self {
        let new_bar = || {
            let style = ProgressStyle::with_template(template).expect("the template is valid");
            BARS.add(ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear))
        };
        let has_bar = !BARS.is_hidden() && log::log_enabled!(log::Level::Info);
        let delay = if has_bar { TERMINAL_PERIOD } else { FIRST_LOG_DELAY };
        Self { bar: has_bar.then(new_bar), due_at: Instant::now() + delay, is_finished: false }
    }
}

impl ProgressDisplay for StatusLine {
    /// The last text is always shown, and stays.
    fn show(&mut self, done: u64, total: u64, is_last: bool, text: &dyn Fn() -> String) {
        let period = if self.bar.is_some() { TERMINAL_PERIOD } else { LOG_PERIOD };
        if self.is_finished || !is_last && Instant::now() < self.due_at {
            return;
        }
        self.due_at = Instant::now() + period;
        self.is_finished = is_last;
        self.bar.take_if(|_| is_last);
        match &self.bar {
            Some(bar) => {
                bar.set_length(total);
                bar.set_position(done);
                bar.set_message(text());
            }
            None => log::info!("{}", text()),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    struct Lines(Mutex<Vec<String>>);

    impl log::Log for Lines {
        fn enabled(&self, _: &log::Metadata) -> bool {
            true
        }

        fn log(&self, record: &log::Record) {
            self.0.lock().unwrap().push(record.args().to_string());
        }

        fn flush(&self) {}
    }

    #[test]
    fn slow_work_is_named_in_a_log_and_quick_work_is_not() {
        static LINES: Lines = Lines(Mutex::new(Vec::new()));
        log::set_logger(&LINES).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        BARS.set_draw_target(indicatif::ProgressDrawTarget::hidden());
        let count =
            |start: &str| LINES.0.lock().unwrap().iter().filter(|line| line.starts_with(start)).count();

        assert_eq!(while_showing("Quick", || 7), 7);
        let start = Instant::now();
        while_showing("Slow", || {
            while count("Slow, ") == 0 && start.elapsed() < LOG_PERIOD / 2 {
                thread::sleep(TERMINAL_PERIOD);
            }
        });
        assert_eq!([count("Quick"), count("Slow, ")], [0, 1]);
    }
}
