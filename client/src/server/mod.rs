//! One request to a server, tried again while the server is busy or restarting.

mod args;
mod batches;
mod heads;

use std::io::Read;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use gavel_protocol::fitted::{FeaturesResponse, UNFITTED_HEADER};
use gavel_protocol::{Content, Style};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use ureq::OrAnyStatus;

use crate::answer::Question;
use crate::source::{Response, Stamped};
use crate::terminal::printable;
pub use args::ServerArgs;
pub use batches::Batches;
pub use heads::{Heads, HeadsOfRun};

const FINGERPRINT_HEADER: &str = "x-gavel-fingerprint";
const MAX_RESPONSE_BYTES: u64 = 64 << 20;
/// How much of an error response is shown when it holds no message.
const SHOWN_ERROR_BYTES: usize = 300;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(10);
/// The pause between attempts doubles from the first of these to the second.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct Server {
    base: String,
    key: Option<String>,
    agent: ureq::Agent,
    retry_for: Duration,
    /// `model` and `orderings`, which every request gets.
    settings: IndexMap<String, Content>,
    /// Until the server has been reached once, a refused connection means a wrong address.
    reached: AtomicBool,
    /// Once one request has given up on the server, the others do not wait for it either.
    given_up: AtomicBool,
}

/// A response's fields.
pub type Body = IndexMap<String, Content>;

#[derive(Clone, Serialize, Deserialize)]
pub struct Reply {
    pub body: Body,
    /// How long the successful attempt took.
    pub latency: Duration,
}

pub enum Failure {
    /// This request cannot be answered; others may be.
    Request(String),
    /// No request can be answered.
    Server(String),
}

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Answers(Heads),
    Batch(Heads),
    Features,
}

struct FailedAttempt {
    failure: Failure,
    /// The least pause before another attempt, or `None` if another could not succeed.
    retry_after: Option<Duration>,
}

impl Server {
    pub fn new(args: &ServerArgs, connections: usize) -> Result<Self> {
        let agent = ureq::AgentBuilder::new()
            .user_agent(concat!("gavel/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(CONNECT_TIMEOUT)
            .timeout(args.timeout)
            .max_idle_connections_per_host(connections)
            // The key and the users' text go to --url and nowhere else.
            .redirects(0)
            .try_proxy_from_env(false)
            .build();
        let key = args.key()?;
        let mut settings = IndexMap::new();
        if let Some(name) = args.model.as_deref() {
            settings.insert("model".into(), name.into());
        }
        if let Some(count) = args.orderings {
            settings.insert("orderings".into(), usize::from(count).into());
        }
        Ok(Self {
            base: args.base_url(key.is_some())?,
            key,
            agent,
            retry_for: args.retry_for,
            settings,
            reached: false.into(),
            given_up: false.into(),
        })
    }

    /// The body for a request's fields, with the settings from the command line.
    pub fn body(&self, mut fields: IndexMap<String, Content>) -> String {
        fields.extend(self.settings.clone());
        Content::Object(fields).to_json(Style::Compact)
    }

    pub fn address(&self) -> &str {
        &self.base
    }

    /// Sends a request until it is answered or `--retry-for` is up. Before each pause it calls `waiting` with
    /// the cause. A reply counts only if it answers each of `questions`.
    pub fn answer(
        &self,
        body: &str,
        heads: Heads,
        questions: &[Question],
        waiting: impl FnMut(&str),
    ) -> Result<Stamped<Reply>, Failure> {
        let Stamped { fingerprint, response: (bytes, latency) } =
            self.post(Call::Answers(heads), body, waiting)?;
        let reply = match Content::parse(&bytes) {
            Ok(Content::Object(body)) if matches!(body.get("answers"), Some(Content::Object(_))) => {
                Reply { body, latency }
            }
            _ => return Err(self.wrong_server("answers")),
        };
        reply.check(questions, heads).map_err(Failure::Request)?;
        Ok(Stamped { fingerprint, response: reply })
    }

    pub fn features(
        &self,
        body: &str,
        waiting: impl FnMut(&str),
    ) -> Result<Stamped<FeaturesResponse>, Failure> {
        let Stamped { fingerprint, response: (bytes, _) } = self.post(Call::Features, body, waiting)?;
        let response = serde_json::from_slice(&bytes).map_err(|_| self.wrong_server("features"))?;
        Ok(Stamped { fingerprint, response })
    }

    fn wrong_server(&self, missing: &str) -> Failure {
        self.given_up.store(true, Ordering::Relaxed);
        Failure::Server(format!("{} sent no `{missing}`; check --url", self.base))
    }

    /// Gives the body of a 200, and how long that attempt took.
    fn post(
        &self,
        call: Call,
        body: &str,
        mut waiting: impl FnMut(&str),
    ) -> Result<Stamped<(Vec<u8>, Duration)>, Failure> {
        let started = Instant::now();
        let mut backoff = FIRST_PAUSE;
        loop {
            let FailedAttempt { failure, retry_after } = match self.attempt(call, body) {
                Ok(response) => return Ok(response),
                Err(failed) => failed,
            };
            let left = self.retry_for.saturating_sub(started.elapsed());
            let may_wait = !left.is_zero() && !self.given_up.load(Ordering::Relaxed);
            let least_pause = match retry_after {
                Some(pause) if may_wait => pause,
                _ => {
                    if matches!(failure, Failure::Server(_)) {
                        self.given_up.store(true, Ordering::Relaxed);
                    }
                    return Err(failure);
                }
            };
            waiting(failure.message());
            std::thread::sleep(least_pause.max(backoff).min(left));
            backoff = (backoff * 2).min(LONGEST_PAUSE);
        }
    }

    /// Gives what `GET /health` holds, if the server has that route.
    pub fn health(&self) -> Option<Value> {
        let request = self.agent.get(&format!("{}/health", self.base)).timeout(HEALTH_TIMEOUT);
        request.call().or_any_status().ok()?.into_json().ok()
    }

    fn attempt(&self, call: Call, body: &str) -> Result<Stamped<(Vec<u8>, Duration)>, FailedAttempt> {
        let route = match call {
            Call::Answers(_) => "systemone",
            Call::Batch(_) => "systemone/batch",
            Call::Features => "features",
        };
        let mut request = self.agent.post(&format!("{}/v1/{route}", self.base));
        if matches!(call, Call::Answers(Heads::Bypassed) | Call::Batch(Heads::Bypassed)) {
            request = request.set(UNFITTED_HEADER, "true");
        }
        if let Some(key) = &self.key {
            request = request.set("authorization", &format!("Bearer {key}"));
        }
        let started = Instant::now();
        let response = match request.set("content-type", "application/json").send_string(body) {
            Ok(response) | Err(ureq::Error::Status(_, response)) => response,
            Err(ureq::Error::Transport(error)) => {
                let cause = std::error::Error::source(&error).map(ToString::to_string);
                return Err(self.unreachable(&cause.unwrap_or_else(|| error.kind().to_string())));
            }
        };
        self.reached.store(true, Ordering::Relaxed);
        let status = response.status();
        let retry_after = response.header("retry-after").and_then(|seconds| seconds.trim().parse().ok());
        let fingerprint = response.header(FINGERPRINT_HEADER).map(String::from);
        let mut bytes = Vec::new();
        let read = response.into_reader().take(MAX_RESPONSE_BYTES).read_to_end(&mut bytes);
        read.map_err(|error| self.unreachable(&error.to_string()))?;
        let latency = started.elapsed();
        if status != 200 {
            return Err(self.refusal(call, status, &bytes, Duration::from_secs(retry_after.unwrap_or(0))));
        }
        Ok(Stamped { fingerprint, response: (bytes, latency) })
    }

    fn unreachable(&self, cause: &str) -> FailedAttempt {
        let reached = self.reached.load(Ordering::Relaxed);
        let advice = if reached { "" } else { "; start `gavel serve`, or give --url" };
        let failure = Failure::Server(format!("no answer from {}: {cause}{advice}", self.base));
        FailedAttempt { failure, retry_after: reached.then_some(Duration::ZERO) }
    }

    fn refusal(&self, call: Call, status: u16, body: &[u8], retry_after: Duration) -> FailedAttempt {
        let error = &serde_json::from_slice::<Value>(body).unwrap_or_default()["error"];
        let cause = match error["message"].as_str() {
            Some(message) => printable(message),
            None => printable(&String::from_utf8_lossy(&body[..body.len().min(SHOWN_ERROR_BYTES)])),
        };
        let message = format!("the server answered {status}: {cause}");
        let failure = match status {
            503 if error["code"] == "deadline_exceeded" => Failure::Request(message),
            429 | 502..=504 => Failure::Server(message),
            401 | 403 => Failure::Server(format!("{message}; set GAVEL_API_KEY or --api-key-file")),
            404 if error["code"] == "model_not_found" => Failure::Server(message),
            422 if error["code"] == "not_fitted" => {
                // An embedding model has no answer of its own to some questions, and then does not offer the header.
                let offers_unfitted = message.contains(UNFITTED_HEADER);
                let advice =
                    if offers_unfitted { "; --unfitted asks the model without its heads" } else { "" };
                let message = message + advice;
                if call == Call::Answers(Heads::UsedAlike) {
                    Failure::Server(message)
                } else {
                    Failure::Request(message)
                }
            }
            300..=399 | 404 | 405 => Failure::Server(format!("{message}; check --url")),
            _ => Failure::Request(message),
        };
        let is_temporary = matches!(status, 429 | 502..=504);
        FailedAttempt { failure, retry_after: is_temporary.then_some(retry_after) }
    }
}

impl Reply {
    /// A reply counts only if it answers each of the questions, and as `heads` asked.
    fn check(&self, questions: &[Question], heads: Heads) -> Result<(), String> {
        for question in questions {
            // A proxy may have dropped the header.
            if question.answer_in(self)?.fitted.is_some() && heads == Heads::Bypassed {
                return Err("the server answered with a fitted head all the same".into());
            }
        }
        Ok(())
    }

    pub fn model(&self) -> &str {
        match self.body.get("model") {
            Some(Content::String(model)) => model,
            _ => "unnamed",
        }
    }
}

impl Response for Reply {
    fn body(&self) -> Option<&Body> {
        Some(&self.body)
    }
}

impl Failure {
    pub fn message(&self) -> &str {
        let (Self::Request(message) | Self::Server(message)) = self;
        message
    }
}
