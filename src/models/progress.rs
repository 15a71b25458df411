//! A phase's progress, in words.

use ibb_engine::Usage;
use ibb_engine::devices::Forecast;
use ibb_engine::replicas::Ended;
use ibb_files::units::duration_text;

/// The forecast's speed weighs as much as this many seconds of the speed seen.
const FORECAST_SECONDS: f64 = 2.0;
/// The forecast's reply length weighs as much as this many trials that have ended. Short trials end first,
/// so the first few mislead.
const FORECAST_TRIALS: f64 = 8.0;

pub struct Progress {
    label: &'static str,
    pub total: usize,
    usage: Usage,
    forecast: Forecast,
}

impl Progress {
    /// The forecast may be for another number of trials than `total`.
    pub fn new(label: &'static str, total: usize, forecast: Forecast) -> Self {
        Self { label, total, usage: Usage::default(), forecast }
    }

    /// Returns whether the phase is over.
    pub fn update(&mut self, usage: Usage, ended: Ended) -> bool {
        self.usage = self.usage + usage;
        ended.count == self.total
    }

    /// Prices the tokens that are left as the forecast does, and corrects that by how its price for the
    /// tokens so far compares with their time.
    fn seconds_left(&self, ended: Ended) -> f64 {
        let Forecast { demand, seconds, prompt_seconds, decoding, lone_step_seconds, .. } = self.forecast;
        let common = demand.common_prefix as f64;
        let trials = demand.trials as f64;
        let prompt_price = prompt_seconds / (common + trials * demand.prompt_per_trial()).max(1.0);
        let generated_price = (seconds - prompt_seconds) / (trials * demand.generated as f64).max(1.0);
        let prompt = self.usage.computed_prompt_tokens as f64;
        let generated = self.usage.generated_tokens as f64;
        let priced = prompt * prompt_price + generated * generated_price;
        let slowness = (self.usage.seconds + FORECAST_SECONDS) / (priced + FORECAST_SECONDS);

        // The tokens so far bound the mean of a trial: they belong to the trials that have ended, and to
        // those in play, whose prompts are mostly done and whose replies are about halfway.
        let (total, count) = (self.total as f64, ended.count as f64);
        let in_play = decoding.max(1.0).min(total - count);
        let bounded = |expected: f64, done: f64, begun: f64| {
            let most = if ended.count > 0 { done / count } else { f64::INFINITY };
            expected.max(done / begun).min(most)
        };
        let each_prompt = bounded(demand.prompt_per_trial(), (prompt - common).max(0.0), count + in_play);
        let seen = (FORECAST_TRIALS * demand.generated as f64 + ended.generated_tokens as f64)
            / (FORECAST_TRIALS + count);
        let each_generates = bounded(seen, generated, count + in_play / 2.0);

        let prompt_left = (common + total * each_prompt - prompt).max(0.0);
        let generated_left = total * each_generates - generated;
        // The last trials cannot share their steps with others.
        let one_alone = generated_left / (total - count) * lone_step_seconds;
        slowness * (prompt_left * prompt_price + (generated_left * generated_price).max(one_alone))
    }

    pub fn line(&self, ended: Ended) -> String {
        let time = if ended.count == self.total {
            format!("took {}", duration_text(self.usage.seconds))
        } else {
            format!("about {} left", duration_text(self.seconds_left(ended)))
        };
        // A narrow terminal cuts the end of the line, so the time comes early.
        format!(
            "{} {}/{} trials, {time}, {:.0} tokens/s, {:.0}% from cache",
            self.label,
            ended.count,
            self.total,
            self.usage.tokens_per_second(),
            100.0 * self.usage.cache_share()
        )
    }
}

#[cfg(test)]
mod tests {
    use ibb_engine::devices::Demand;

    use super::*;

    /// The forecast has 1,000 trials take 100 s for their prompts and 200 s for their replies.
    fn after(total: usize, seconds: f64, prompt: u64, generated: u64) -> Progress {
        let demand = Demand {
            trials: 1000,
            group_size: 3,
            common_prefix: 0,
            shared: 2700,
            private_prompt: 100,
            generated: 200,
        };
        let forecast = Forecast {
            demand,
            seconds: 300.0,
            prompt_seconds: 100.0,
            room: 50,
            decoding: 20.0,
            lone_step_seconds: 0.01,
        };
        let mut progress = Progress::new("Playing", total, forecast);
        progress.usage = Usage {
            seconds,
            prompt_tokens: 4 * prompt,
            computed_prompt_tokens: prompt,
            generated_tokens: generated,
            ..Usage::default()
        };
        progress
    }

    fn ended(count: usize, each_generated: usize) -> Ended {
        Ended { count, generated_tokens: count * each_generated }
    }

    #[track_caller]
    fn assert_near(seconds: f64, expected: f64) {
        assert!((seconds / expected - 1.0).abs() < 0.05, "{seconds} s in place of {expected}");
    }

    #[test]
    fn the_time_left_is_known_before_any_trial_ends_and_follows_the_trials_that_are_to_do() {
        let line = after(1000, 1.0, 10_000, 0).line(Ended::default());
        assert_eq!(line, "Playing 0/1000 trials, about 4m59s left, 10000 tokens/s, 75% from cache");
        assert_near(after(500, 1.0, 10_000, 0).seconds_left(Ended::default()), 149.0);
    }

    #[test]
    fn the_time_left_follows_the_speed_and_the_lengths_seen() {
        // Half of the work is done: 490 trials have ended, and 20 are halfway.
        let left = |seconds, each_generated: usize| {
            after(1000, seconds, 500_000, 500 * each_generated as u64)
                .seconds_left(ended(490, each_generated))
        };
        assert_near(left(150.0, 200), 150.0);
        assert_near(left(450.0, 200), 450.0);
        assert_near(left(1050.0, 2000), 1050.0);
        assert_near(left(60.0, 20), 60.0);
    }

    #[test]
    fn replies_that_outlast_the_forecast_raise_the_time_left_before_they_end() {
        assert!(after(1000, 42.0, 20_000, 40_000).seconds_left(Ended::default()) > 10.0 * 300.0);
        assert!(after(1000, 320.0, 1_000_000, 220_000).seconds_left(ended(999, 200)) > 1.0);
    }
}
