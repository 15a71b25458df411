//! Requests that wait out rate limits and passing faults, and give up soon where there is no network.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use reqwest::blocking::{Client, Response};
use reqwest::header::{HeaderMap, LOCATION, RANGE};
use reqwest::{Method, StatusCode, Url, redirect};

const CONNECT_TIME: Duration = Duration::from_secs(5);
const BRIEF_TIME: Duration = Duration::from_secs(3);
const DEFAULT_READ_SECONDS: u64 = 60;
const MAX_REDIRECTS: usize = 10;
const MAX_RATE_LIMITS: u32 = 20;
const MAX_RETRIES: u32 = 5;
/// The Hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(600);

/// Never dropped, since that would wait for a name look-up that hangs.
static CLIENT: LazyLock<reqwest::Result<Client>> = LazyLock::new(|| {
    let seconds = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").ok().and_then(|text| text.parse::<u32>().ok());
    Client::builder()
        .user_agent(concat!("ibb-local/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .connect_timeout(CONNECT_TIME)
        .timeout(Duration::from_secs(seconds.map_or(DEFAULT_READ_SECONDS, u64::from)))
        .build()
});
static HAS_ANSWERED: AtomicBool = AtomicBool::new(false);
static WAS_SILENT: AtomicBool = AtomicBool::new(false);
/// One thread's rate limit holds back all of them.
static PAUSED_UNTIL: Mutex<Option<Instant>> = Mutex::new(None);

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Patience {
    /// One short try, where the cache can stand in for the answer.
    #[default]
    Brief,
    Full,
}

/// It never holds a URL, which may be signed.
#[derive(Debug)]
pub enum HttpError {
    Unreachable(String),
    Refused {
        status: StatusCode,
        /// The Hub's `X-Error-Code`.
        code: String,
    },
}

impl fmt::Display for HttpError {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unreachable(cause) => formatter.write_str(cause),
            Self::Refused { status, .. } => write!(formatter, "HTTP {status}"),
        }
    }
}

impl std::error::Error for HttpError {}

#[derive(Clone)]
pub struct Call<'a> {
    pub method: Method,
    pub url: Url,
    /// A token, and a URL of the only origin that may see it.
    pub token: Option<(&'a str, &'a Url)>,
    pub first_byte: u64,
    pub patience: Patience,
}

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

impl Call<'_> {
    pub fn get(url: Url) -> Self {
        Self { method: Method::GET, url, token: None, first_byte: 0, patience: Patience::Full }
    }

    pub fn send(&self) -> Result<Response, HttpError> {
        self.send_until(|_| false)
    }

    /// Follows redirects, but stops at one whose headers are `enough`.
    pub fn send_until(&self, enough: fn(&HeaderMap) -> bool) -> Result<Response, HttpError> {
        let mut url = self.url.clone();
        for _ in 0..MAX_REDIRECTS {
            let response = self.persist(&url)?;
            let (status, headers) = (response.status(), response.headers());
            if status.is_success() || status.is_redirection() && enough(headers) {
                return Ok(response);
            }
            let location = header(headers, LOCATION.as_str()).filter(|_| status.is_redirection());
            url =
                location.and_then(|location| url.join(location).ok()).ok_or_else(|| HttpError::Refused {
                    status,
                    code: header(headers, "x-error-code").unwrap_or_default().to_owned(),
                })?;
        }
        Err(HttpError::Unreachable("it redirects without end".to_owned()))
    }

    fn persist(&self, url: &Url) -> Result<Response, HttpError> {
        if self.patience == Patience::Brief {
            if WAS_SILENT.load(Relaxed) {
                return Err(HttpError::Unreachable("no answer".to_owned()));
            }
            return self.try_once(url).inspect_err(|_| WAS_SILENT.store(true, Relaxed));
        }
        let (mut rate_limits, mut retries) = (0, 0);
        loop {
            let paused_until = *PAUSED_UNTIL.lock().unwrap_or_else(PoisonError::into_inner);
            std::thread::sleep(
                paused_until.map_or(Duration::ZERO, |end| end.saturating_duration_since(Instant::now())),
            );
            let outcome = self.try_once(url);
            let allowed_retries = match &outcome {
                Ok(response)
                    if response.status() == StatusCode::TOO_MANY_REQUESTS
                        && rate_limits < MAX_RATE_LIMITS =>
                {
                    pause(asked_wait(response.headers()).unwrap_or_else(|| back_off(rate_limits + 1)));
                    rate_limits += 1;
                    continue;
                }
                Ok(response) if !response.status().is_server_error() => 0,
                _ if HAS_ANSWERED.load(Relaxed) => MAX_RETRIES,
                // Without a network, or behind a proxy that has none, waiting would not help.
                Ok(_) => 2,
                Err(_) => 0,
            };
            if retries >= allowed_retries {
                return outcome.inspect_err(|_| WAS_SILENT.store(true, Relaxed));
            }
            std::thread::sleep(back_off(retries));
            retries += 1;
        }
    }

    fn try_once(&self, url: &Url) -> Result<Response, HttpError> {
        let client = CLIENT.as_ref().map_err(|error| HttpError::Unreachable(root_cause(error)))?;
        let mut request = client.request(self.method.clone(), url.clone());
        if let Some((token, _)) = self.token.filter(|(_, owner)| owner.origin() == url.origin()) {
            request = request.bearer_auth(token);
        }
        if self.first_byte > 0 {
            request = request.header(RANGE, format!("bytes={}-", self.first_byte));
        }
        if self.patience == Patience::Brief {
            request = request.timeout(BRIEF_TIME);
        }
        let response =
            request.send().map_err(|error| HttpError::Unreachable(root_cause(&error.without_url())))?;
        HAS_ANSWERED.fetch_or(!response.status().is_server_error(), Relaxed);
        Ok(response)
    }
}

pub fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

pub fn back_off(attempt: u32) -> Duration {
    Duration::from_millis(500 << attempt.min(7))
}

fn pause(wait: Duration) {
    let (now, mut paused_until) =
        (Instant::now(), PAUSED_UNTIL.lock().unwrap_or_else(PoisonError::into_inner));
    if paused_until.is_none_or(|end| end <= now) {
        tell!("\rThe server asks for fewer requests; waiting {:.0} s.", wait.as_secs_f64());
    }
    *paused_until = (*paused_until).max(Some(now + wait));
}

/// From `Retry-After`, in seconds or as a date, or from the Hub's `RateLimit: "api";r=0;t=55`.
fn asked_wait(headers: &HeaderMap) -> Option<Duration> {
    let until = |date| {
        Some(chrono::DateTime::parse_from_rfc2822(date).ok()?.timestamp() - chrono::Utc::now().timestamp())
    };
    let retry_after =
        header(headers, "retry-after").and_then(|text| text.parse().ok().or_else(|| until(text)));
    let window = || {
        header(headers, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t=")?.parse().ok())
    };
    let seconds: i64 = retry_after.or_else(window)?;
    Some(Duration::from_secs(seconds.max(0) as u64).clamp(back_off(0), LONGEST_WAIT))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_way_of_asking_for_a_wait_is_read_and_bounded() {
        let in_a_minute =
            (chrono::Utc::now() + Duration::from_secs(60)).format("%a, %d %b %Y %T GMT").to_string();
        for (name, value, seconds) in [
            ("retry-after", "7", Some(7..=7)),
            ("retry-after", &in_a_minute, Some(30..=60)),
            ("retry-after", "99999999999", Some(600..=600)),
            ("ratelimit", "\"resolvers\";r=0;t=55", Some(55..=55)),
            ("retry-after", "soon", None),
        ] {
            let wait = asked_wait(&HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]));
            assert_eq!(wait.is_some(), seconds.is_some(), "{value}");
            assert!(
                wait.zip(seconds).is_none_or(|(wait, seconds)| seconds.contains(&wait.as_secs())),
                "{value}"
            );
        }
    }
}
