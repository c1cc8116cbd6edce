//! One request to a server, tried again while the server is busy or restarting.

use std::io::Read;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use gavel_protocol::fitted::{FeaturesResponse, UNFITTED_HEADER};
use gavel_protocol::{Content, Style, excerpt, key_lines};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::answer::Question;
use crate::input;
use crate::terminal::printable;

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

#[derive(Clone, Serialize, Deserialize)]
pub struct Reply {
    /// The response's fields.
    pub body: IndexMap<String, Content>,
    /// How long the successful attempt took.
    pub latency: Duration,
}

pub enum Failure {
    /// This request cannot be answered; others may be.
    Request(String),
    /// No request can be answered.
    Server(String),
}

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArgs {
    /// The server's base URL
    #[arg(long, env = "GAVEL_URL", default_value = "http://127.0.0.1:8080")]
    url: String,
    /// A key file like the server's, whose first key is sent. Without it, GAVEL_API_KEY is used if set
    #[arg(long, env = "GAVEL_API_KEY_FILE", value_name = "FILE")]
    api_key_file: Option<PathBuf>,
    /// Send this as each request's `model`; `name@revision` makes any other model refuse
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    /// Read each choice in up to this many option orders
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=16))]
    orderings: Option<u8>,
    /// How long to keep trying a request while the server is busy or restarting
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    retry_for: Duration,
    /// How long one attempt may take
    #[arg(long, value_name = "DURATION", default_value = "330s", value_parser = humantime::parse_duration)]
    timeout: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Call {
    Answers,
    UnfittedAnswers,
    Features,
}

/// A failed attempt.
struct Setback {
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
            .redirects(0)
            .build();
        let base = base_url(&args.url);
        let url = agent.get(&base).request_url();
        ensure!(
            url.is_ok_and(|url| ["http", "https"].contains(&url.scheme())),
            "--url: `{}` is not an address like http://127.0.0.1:8080",
            excerpt(&args.url)
        );
        let mut settings = IndexMap::new();
        if let Some(name) = args.model.as_deref() {
            settings.insert("model".into(), name.into());
        }
        if let Some(count) = args.orderings {
            settings.insert("orderings".into(), usize::from(count).into());
        }
        Ok(Self {
            base,
            key: key(args)?,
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

    /// Sends a request until it is answered or `--retry-for` is up. Before each pause it calls `waiting`
    /// with the cause.
    pub fn decide(&self, body: &str, waiting: impl FnMut(&str)) -> Result<Reply, Failure> {
        self.reply(Call::Answers, body, &[], waiting)
    }

    /// The same, but a reply counts only if it answers each of `questions`.
    pub fn answer(
        &self,
        body: &str,
        questions: &[Question],
        waiting: impl FnMut(&str),
    ) -> Result<Reply, Failure> {
        self.reply(Call::Answers, body, questions, waiting)
    }

    /// The model's own answers, whatever heads it is served with.
    pub fn answer_unfitted(&self, body: &str, waiting: impl FnMut(&str)) -> Result<Reply, Failure> {
        self.reply(Call::UnfittedAnswers, body, &[], waiting)
    }

    pub fn features(&self, body: &str, waiting: impl FnMut(&str)) -> Result<FeaturesResponse, Failure> {
        let (bytes, _) = self.post(Call::Features, body, waiting)?;
        serde_json::from_slice(&bytes).map_err(|_| self.wrong_server("features"))
    }

    fn reply(
        &self,
        call: Call,
        body: &str,
        questions: &[Question],
        waiting: impl FnMut(&str),
    ) -> Result<Reply, Failure> {
        let (bytes, latency) = self.post(call, body, waiting)?;
        let reply = match Content::parse(&bytes) {
            Ok(Content::Object(body)) if matches!(body.get("answers"), Some(Content::Object(_))) => {
                Reply { body, latency }
            }
            _ => return Err(self.wrong_server("answers")),
        };
        for question in questions {
            question.answer_in(&reply).map_err(Failure::Request)?;
        }
        Ok(reply)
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
    ) -> Result<(Vec<u8>, Duration), Failure> {
        let started = Instant::now();
        let mut backoff = FIRST_PAUSE;
        loop {
            let Setback { failure, retry_after } = match self.attempt(call, body) {
                Ok(response) => return Ok(response),
                Err(setback) => setback,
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

    /// What `GET /health` holds, if the server has that route.
    pub fn health(&self) -> Option<Value> {
        let request = self.agent.get(&format!("{}/health", self.base)).timeout(HEALTH_TIMEOUT);
        let mut health: Value = request.call().ok()?.into_json().ok()?;
        let Some(Content::String(asked)) = self.settings.get("model") else { return Some(health) };
        let models = health.get_mut("models").and_then(Value::as_array_mut);
        let chosen = models.and_then(|models| {
            models.iter().find(|model| model["name"] == **asked || model["model"] == **asked)
        });
        Some(chosen.cloned().unwrap_or(health))
    }

    fn attempt(&self, call: Call, body: &str) -> Result<(Vec<u8>, Duration), Setback> {
        let route = if call == Call::Features { "features" } else { "systemone" };
        let mut request = self.agent.post(&format!("{}/v1/{route}", self.base));
        if call == Call::UnfittedAnswers {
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
        let mut bytes = Vec::new();
        let read = response.into_reader().take(MAX_RESPONSE_BYTES).read_to_end(&mut bytes);
        read.map_err(|error| self.unreachable(&error.to_string()))?;
        let latency = started.elapsed();
        if status != 200 {
            return Err(self.refusal(status, &bytes, Duration::from_secs(retry_after.unwrap_or(0))));
        }
        Ok((bytes, latency))
    }

    fn unreachable(&self, cause: &str) -> Setback {
        let reached = self.reached.load(Ordering::Relaxed);
        let advice = if reached { "" } else { "; start `gavel serve`, or give --url" };
        let failure = Failure::Server(format!("no answer from {}: {cause}{advice}", self.base));
        Setback { failure, retry_after: reached.then_some(Duration::ZERO) }
    }

    fn refusal(&self, status: u16, body: &[u8], retry_after: Duration) -> Setback {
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
            300..=399 | 404 | 405 => Failure::Server(format!("{message}; check --url")),
            _ => Failure::Request(message),
        };
        let is_temporary = matches!(status, 429 | 502..=504);
        Setback { failure, retry_after: is_temporary.then_some(retry_after) }
    }
}

impl Reply {
    pub fn model(&self) -> &str {
        match self.body.get("model") {
            Some(Content::String(model)) => model,
            _ => "unnamed",
        }
    }
}

impl Failure {
    pub fn message(&self) -> &str {
        let (Self::Request(message) | Self::Server(message)) = self;
        message
    }
}

/// Takes a base URL, with or without its scheme, or the route's own URL.
fn base_url(given: &str) -> String {
    let url = given.trim().trim_end_matches('/');
    let url = url.strip_suffix("/v1/systemone").or(url.strip_suffix("/v1")).unwrap_or(url);
    if url.contains("://") { url.into() } else { format!("http://{url}") }
}

fn key(args: &ServerArgs) -> Result<Option<String>> {
    let key = match &args.api_key_file {
        Some(path) => {
            let text = input::read_text(path)?;
            let first = key_lines(&text).next();
            first.with_context(|| format!("{} holds no key", path.display()))?.key.to_owned()
        }
        None => std::env::var("GAVEL_API_KEY").unwrap_or_default().trim().to_owned(),
    };
    // This is checked here because the HTTP client's own error for a bad header would print the key.
    ensure!(key.bytes().all(|byte| (b' '..=b'~').contains(&byte)), "the API key must be printable ASCII");
    Ok(Some(key).filter(|key| !key.is_empty()))
}
