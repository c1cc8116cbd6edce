//! The variables of Hugging Face's own client, with the meanings that `huggingface_hub.constants` gives them.

use std::env;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use regex::{Captures, Regex};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(15);
/// With this set, Python's client sends only a token that its caller passes in code. So Gavel sends none.
const WITHHOLD_TOKEN: &str = "HF_HUB_DISABLE_IMPLICIT_TOKEN";

pub struct Environment {
    pub endpoint: String,
    pub cache: PathBuf,
    pub token: Option<Token>,
    withholds_token: bool,
    /// The variable that forbids the network, if one does.
    pub offline_variable: Option<&'static str>,
    /// How long the hub may take to answer a question about a repository.
    pub answer_timeout: Duration,
    /// How long a download may go without receiving a byte.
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
        // The first that is set decides, so `HF_HUB_OFFLINE=0` overrules the other.
        let offline = first_set(["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]);
        let withholds_token = variable(WITHHOLD_TOKEN).is_some_and(|value| is_true(&value));
        Ok(Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache: path("HF_HUB_CACHE").or(path("HUGGINGFACE_HUB_CACHE")).unwrap_or(home.join("hub")),
            token: token(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).filter(|_| !withholds_token),
            withholds_token,
            offline_variable: offline.filter(|(_, value)| is_true(value)).map(|(name, _)| name),
            answer_timeout: timeout("HF_HUB_ETAG_TIMEOUT")?,
            download_timeout: timeout("HF_HUB_DOWNLOAD_TIMEOUT")?,
        })
    }

    /// Gives the advice for a repository that needs a token.
    pub fn how_to_send_a_token(&self) -> String {
        if self.withholds_token {
            format!("set HF_TOKEN without {WITHHOLD_TOKEN}")
        } else {
            "set HF_TOKEN".into()
        }
    }
}

fn token(file: PathBuf) -> Option<Token> {
    if let Some((name, secret)) = first_set(["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]) {
        return Some(Token { secret, origin: name.into() });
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

/// Reads a path, and expands `~`, `$NAME` and `${NAME}` as Python's client does. A unit file leaves them as they are.
fn path(name: &str) -> Option<PathBuf> {
    let reference = Regex::new(r"\$(?:([A-Za-z0-9_]+)|\{([^}]*)\})").expect("a valid pattern");
    let value_of = |found: &Captures| {
        let (whole, [name]) = found.extract();
        env::var(name).unwrap_or(whole.into())
    };
    let given = PathBuf::from(&*reference.replace_all(&variable(name)?, value_of));
    Some(match given.strip_prefix("~") {
        Ok(inside_home) => home_folder().join(inside_home),
        Err(_) => given,
    })
}

fn home_folder() -> PathBuf {
    env::home_dir().unwrap_or_default()
}

/// Gives the name and the value of the first of a variable's two names that is set.
fn first_set(names: [&'static str; 2]) -> Option<(&'static str, String)> {
    names.into_iter().find_map(|name| Some((name, variable(name)?)))
}

fn is_true(value: &str) -> bool {
    ["1", "true", "yes", "on"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
