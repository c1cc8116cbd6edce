//! Sends requests to the hub. It handles the token, rate limits and retries, and explains refusals.

use std::cell::Cell;
use std::io::{self, Read};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Result, anyhow};
use gavel_protocol::link::Level;
use serde::de::DeserializeOwned;
use ureq::Response;

use super::Repository;
use super::environment::Token;
use super::http::{self, Resource, Unreachable};
use super::waiting::Waiting;

/// How many times one request waits for a rate limit to end, and the longest that it waits each time.
const MAX_WAITS: usize = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const UNSTATED_WAIT: Duration = Duration::from_secs(1);
/// How many tries in a row may fail. This outlasts a brief gateway error, and still reports an outage within
/// seconds.
pub const ATTEMPTS: u32 = 4;
/// The pause before another try is this, times the number of failures so far.
pub const PAUSE_PER_FAILURE: Duration = Duration::from_millis(250);

pub struct Client<'a> {
    repository: &'a Repository<'a>,
    retry_policy: RetryPolicy,
    /// This becomes false once the hub has refused the token and answered without it.
    sends_token: Cell<bool>,
    waiting: Waiting,
}

/// What to do when the hub is busy or its API fails.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RetryPolicy {
    Retry,
    /// Fail at once, because a cached copy can be served instead.
    GiveUp,
}

#[derive(Debug, thiserror::Error)]
#[error("the hub is busy ({status}) and asks for a wait of {} s; try later, or set HF_TOKEN", wait.as_secs())]
pub struct Busy {
    status: u16,
    wait: Duration,
}

impl<'a> Client<'a> {
    pub fn new(repository: &'a Repository, retry_policy: RetryPolicy) -> Result<Self> {
        let waiting = Waiting::new(repository.reporter.progress.clone())?;
        Ok(Self { repository, retry_policy, sends_token: Cell::new(true), waiting })
    }

    /// Gives one page of an answer, and the query that leads to the next.
    pub fn ask<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        let attempts = if self.retry_policy == RetryPolicy::Retry { ATTEMPTS } else { 1 };
        for failures in 1..attempts {
            match self.ask_once(url) {
                Err(error) if error.is::<Unreachable>() => {
                    self.waiting.during(|| thread::sleep(PAUSE_PER_FAILURE * failures));
                }
                settled => return settled,
            }
        }
        self.ask_once(url)
    }

    /// Begins a download. The response has the status 206 if it does begin at `first_byte`.
    pub fn download(&self, url: &str, first_byte: u64) -> Result<Response> {
        self.get(url, Resource::File { first_byte })
    }

    pub fn read(&self, body: &mut impl Read, buffer: &mut [u8]) -> Result<usize> {
        Ok(self.waiting.during(|| body.read(buffer)).map_err(unreachable)?)
    }

    fn ask_once<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        let response = self.get(url, Resource::Answer)?;
        let links = response.header("link").unwrap_or_default();
        let next = links.split(',').find(|link| link.contains("rel=\"next\""));
        // The link could lead anywhere, so only the cursor is taken from it.
        let query = next.and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
        let body = self.waiting.during(|| response.into_string()).map_err(unreachable)?;
        let not_the_hub = |_| Unreachable("what answered is not the hub's API".into());
        Ok((serde_json::from_str(&body).map_err(not_the_hub)?, query))
    }

    fn get(&self, url: &str, resource: Resource) -> Result<Response> {
        let mut waits_left = if self.retry_policy == RetryPolicy::Retry { MAX_WAITS } else { 0 };
        loop {
            let response = self.send_with_or_without_token(url, resource)?;
            if is_success(&response) {
                return Ok(response);
            }
            let Some(wait) = wait_asked_for(&response) else { return Err(self.refusal(&response)) };
            let status = response.status();
            if waits_left == 0 || wait > LONGEST_WAIT {
                return Err(Busy { status, wait }.into());
            }
            waits_left -= 1;
            self.warn(format!("the hub is busy ({status}); waiting {} s for it", wait.as_secs()));
            self.waiting.during(|| thread::sleep(wait));
        }
    }

    /// Sends a request, and sends it again without the token if that is refused. The hub refuses an expired
    /// token even for a public repository.
    fn send_with_or_without_token(&self, url: &str, resource: Resource) -> Result<Response> {
        let send =
            |token| self.waiting.during(|| http::get(url, resource, token, &self.repository.environment));
        let response = send(self.token())?;
        let refused = self.token().filter(|_| response.status() == 401);
        let Some(Token { origin, .. }) = refused else { return Ok(response) };
        let anonymous = send(None)?;
        if !is_success(&anonymous) && wait_asked_for(&anonymous).is_none() {
            return Ok(response);
        }
        self.sends_token.set(false);
        self.warn(format!(
            "the hub refused the token in {origin}, which may have expired; going on without it"
        ));
        Ok(anonymous)
    }

    fn refusal(&self, response: &Response) -> anyhow::Error {
        let Repository { id, revision, environment, .. } = self.repository;
        let send_token = environment.how_to_send_a_token();
        let access = format!("accept its terms at {}/{id} and {send_token}", environment.endpoint);
        match (response.status(), response.header("x-error-code"), self.token()) {
            (401, _, Some(Token { origin, .. })) => anyhow!(
                "the hub refused the token in {origin} (401); if it has expired, set HF_TOKEN to a new one, \
                 and otherwise check the name's spelling"
            ),
            (_, Some("GatedRepo"), _) => anyhow!("the repository is gated; {access}"),
            (_, Some("RevisionNotFound"), _) => anyhow!("the repository has no revision `{revision}`"),
            // Without a token the hub answers 401 for what does not exist.
            (status @ (401 | 404), ..) => anyhow!(
                "it was not found, as a folder or on the hub ({status}); check the name's spelling and the \
                 revision, and {send_token} if it is private"
            ),
            (403, ..) => anyhow!(
                "the hub refused access (403); check the name's spelling, and if it is gated or private, {access}, \
                 or choose another --model"
            ),
            (status, ..) => Unreachable(format!("it answered {status}")).into(),
        }
    }

    fn token(&self) -> Option<&Token> {
        self.repository.environment.token.as_ref().filter(|_| self.sends_token.get())
    }

    fn warn(&self, message: String) {
        self.repository.reporter.log(Level::Warn, message);
    }
}

/// Gives the time to wait, if the hub is limiting requests or says when it will be back.
fn wait_asked_for(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date| httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).ok();
    let retry_after = response.header("retry-after").and_then(|text| seconds(text).or_else(|| until(text)));
    // The hub's own header reads like `"api";r=0;t=55`.
    let reset = response
        .header("ratelimit")
        .and_then(|text| text.split(';').find_map(|field| seconds(field.trim().strip_prefix("t=")?)));
    match response.status() {
        429 => retry_after.or(reset).or(Some(UNSTATED_WAIT)),
        503 => retry_after,
        _ => None,
    }
}

fn is_success(response: &Response) -> bool {
    (200..300).contains(&response.status())
}

fn unreachable(error: io::Error) -> Unreachable {
    Unreachable(error.to_string())
}
