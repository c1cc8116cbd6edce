//! The variables of Hugging Face's own client, with the meanings that `huggingface_hub.constants` gives them.

use std::env;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);

pub struct Environment {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<Token>,
    pub is_offline: bool,
    /// How long the hub may take to answer a question about a repository.
    pub answer_timeout: Duration,
    /// How long a download may bring nothing.
    pub download_timeout: Duration,
}

pub struct Token {
    pub secret: String,
    /// The variable or the file that it came from.
    pub origin: String,
}

impl Environment {
    pub fn read() -> Result<Self> {
        let caches = path("XDG_CACHE_HOME").unwrap_or_else(|| home_folder().join(".cache"));
        let home = path("HF_HOME").unwrap_or(caches.join("huggingface"));
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let offline = variable("HF_HUB_OFFLINE").unwrap_or_default().to_lowercase();
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache: path("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            token: token(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))),
            is_offline: ["1", "true", "yes", "on"].contains(&offline.as_str()),
            answer_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }
}

fn token(file: PathBuf) -> Option<Token> {
    if let Some(secret) = variable("HF_TOKEN") {
        return Some(Token { secret, origin: "HF_TOKEN".into() });
    }
    let saved = fs::read_to_string(&file).ok()?;
    let secret = saved.trim_start_matches('\u{feff}').trim();
    (!secret.is_empty()).then(|| Token { secret: secret.into(), origin: file.display().to_string() })
}

fn timeout(name: &str) -> Result<Duration> {
    let Some(text) = variable(name) else { return Ok(DEFAULT_TIMEOUT) };
    let seconds: u32 = text.parse().with_context(|| format!("{name} is `{text}`; give whole seconds"))?;
    Ok(if seconds == 0 { DEFAULT_TIMEOUT } else { Duration::from_secs(seconds.into()) })
}

/// A unit file or a Dockerfile leaves `~` as it is, and Python's client expands it.
fn path(name: &str) -> Option<PathBuf> {
    let given = PathBuf::from(variable(name)?);
    Some(match given.strip_prefix("~") {
        Ok(inside_home) => home_folder().join(inside_home),
        Err(_) => given,
    })
}

fn home_folder() -> PathBuf {
    env::home_dir().unwrap_or_default()
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
