//! Requests to the hub: its token, its limit on requests, and what its refusals mean.

use std::cell::Cell;
use std::io::Read;
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use gavel_protocol::link::Level;
use reqwest::StatusCode;
use reqwest::blocking::Response;
use serde::de::DeserializeOwned;

use super::Repository;
use super::environment::Token;
use super::waiting::Waiting;

/// How often one request waits for the hub to lift a limit, and for how long at most each time.
const WAITS: usize = 5;
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const UNSTATED_WAIT: Duration = Duration::from_secs(1);

pub struct Client<'a> {
    repository: &'a Repository<'a>,
    when_busy: WhenBusy,
    http: reqwest::blocking::Client,
    /// Cleared once the hub has refused the token and answered without it.
    sends_token: Cell<bool>,
    waiting: Waiting,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhenBusy {
    Wait,
    GiveUp,
}

/// The hub gave no usable answer, and another try may get one.
#[derive(Debug, thiserror::Error)]
#[error("the hub cannot be reached ({0}); check the network and HF_ENDPOINT, or give --model a folder")]
pub struct Unreachable(String);

#[derive(Debug, thiserror::Error)]
#[error("the hub is busy ({status}) and asks for a wait of {} s; try later, or set HF_TOKEN", wait.as_secs())]
pub struct Busy {
    status: u16,
    wait: Duration,
}

impl<'a> Client<'a> {
    pub fn new(repository: &'a Repository, when_busy: WhenBusy) -> Result<Self> {
        let environment = &repository.environment;
        // This limit is on each wait for bytes, and not on a whole download.
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("gavel/", env!("CARGO_PKG_VERSION")))
            .timeout(environment.download_timeout)
            .build()
            .context("no client for the hub can be made")?;
        let waiting = Waiting::new(repository.reporter.progress.clone())?;
        Ok(Self { repository, when_busy, http, sends_token: Cell::new(true), waiting })
    }

    /// Gives one page of an answer, and the query that leads to the next.
    pub fn ask<T: DeserializeOwned>(&self, url: &str) -> Result<(T, Option<String>)> {
        let response = self.get(url, None)?;
        let links = header(&response, "link").unwrap_or_default();
        let next = links.split(',').find(|link| link.contains("rel=\"next\""));
        // The token goes with every request, so only the cursor is taken from the link.
        let query = next.and_then(|link| Some(link.split_once('?')?.1.split_once('>')?.0.to_owned()));
        let body = self.waiting.during(|| response.bytes()).map_err(unreachable)?;
        let not_the_hub = |_| Unreachable("what answered is not the hub's API".into());
        Ok((serde_json::from_slice(&body).map_err(not_the_hub)?, query))
    }

    /// The response has the status 206 if it does begin at `first_byte`.
    pub fn download(&self, url: &str, first_byte: u64) -> Result<Response> {
        self.get(url, Some(first_byte))
    }

    pub fn read(&self, body: &mut impl Read, buffer: &mut [u8]) -> Result<usize> {
        Ok(self.waiting.during(|| body.read(buffer)).map_err(unreachable)?)
    }

    fn get(&self, url: &str, first_byte: Option<u64>) -> Result<Response> {
        let mut waits_left = if self.when_busy == WhenBusy::Wait { WAITS } else { 0 };
        loop {
            let response = self.send_with_or_without_token(url, first_byte)?;
            if response.status().is_success() {
                return Ok(response);
            }
            let Some(wait) = wait_asked_for(&response) else { return Err(self.refusal(&response)) };
            let status = response.status().as_u16();
            if waits_left == 0 || wait > LONGEST_WAIT {
                return Err(Busy { status, wait }.into());
            }
            waits_left -= 1;
            self.warn(format!("the hub is busy ({status}); waiting {} s for it", wait.as_secs()));
            self.waiting.during(|| thread::sleep(wait));
        }
    }

    /// The hub refuses an expired token even for a public repository.
    fn send_with_or_without_token(&self, url: &str, first_byte: Option<u64>) -> Result<Response> {
        let response = self.send(url, first_byte, self.token())?;
        let refused = self.token().filter(|_| response.status() == StatusCode::UNAUTHORIZED);
        let Some(Token { origin, .. }) = refused else { return Ok(response) };
        let anonymous = self.send(url, first_byte, None)?;
        if !anonymous.status().is_success() && wait_asked_for(&anonymous).is_none() {
            return Ok(response);
        }
        self.sends_token.set(false);
        self.warn(format!(
            "the hub refused the token in {origin}, which may have expired; going on without it"
        ));
        Ok(anonymous)
    }

    /// `first_byte` is given for a download.
    fn send(&self, url: &str, first_byte: Option<u64>, token: Option<&Token>) -> Result<Response> {
        let mut request = self.http.get(url).header("accept-encoding", "identity");
        if let Some(token) = token {
            request = request.bearer_auth(&token.secret);
        }
        request = match first_byte {
            None => request.timeout(self.repository.environment.answer_timeout),
            Some(0) => request,
            Some(first) => request.header("range", format!("bytes={first}-")),
        };
        Ok(self.waiting.during(|| request.send()).map_err(|error| unreachable(error.without_url()))?)
    }

    fn refusal(&self, response: &Response) -> anyhow::Error {
        let Repository { id, revision, environment, .. } = self.repository;
        let access = format!("accept its terms at {}/{id} and set HF_TOKEN", environment.endpoint);
        match (response.status().as_u16(), header(response, "x-error-code"), self.token()) {
            (401, _, Some(Token { origin, .. })) => anyhow!(
                "the hub refused the token in {origin} (401); if it has expired, set HF_TOKEN to a new one, \
                 and otherwise check the name's spelling"
            ),
            (_, Some("GatedRepo"), _) => anyhow!("the repository is gated; {access}"),
            (_, Some("RevisionNotFound"), _) => anyhow!("the repository has no revision `{revision}`"),
            // Without a token the hub answers 401 for what does not exist.
            (status @ (401 | 404), ..) => anyhow!(
                "it was not found, as a folder or on the hub ({status}); check the name's spelling and the \
                 revision, and set HF_TOKEN if it is private"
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

/// `None` unless the hub is limiting requests, or says when it will be back.
fn wait_asked_for(response: &Response) -> Option<Duration> {
    let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
    let until = |date| httpdate::parse_http_date(date).ok()?.duration_since(SystemTime::now()).ok();
    let retry_after = header(response, "retry-after").and_then(|text| seconds(text).or_else(|| until(text)));
    // The hub's own header reads like `"api";r=0;t=55`.
    let reset = header(response, "ratelimit")
        .and_then(|text| text.split(';').find_map(|field| seconds(field.trim().strip_prefix("t=")?)));
    match response.status() {
        StatusCode::TOO_MANY_REQUESTS => retry_after.or(reset).or(Some(UNSTATED_WAIT)),
        StatusCode::SERVICE_UNAVAILABLE => retry_after,
        _ => None,
    }
}

fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn unreachable(error: impl Into<anyhow::Error>) -> Unreachable {
    Unreachable(error.into().root_cause().to_string())
}
