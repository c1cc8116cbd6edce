//! The flags that say where the server is and how to reach it.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gavel_protocol::{excerpt, key_lines};

use crate::input;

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
    pub(super) model: Option<String>,
    /// Read each choice in up to this many option orders
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=16))]
    pub(super) orderings: Option<u8>,
    /// How long to keep trying a request while the server is busy or restarting
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = humantime::parse_duration)]
    pub(super) retry_for: Duration,
    /// How long one attempt may take
    #[arg(long, value_name = "DURATION", default_value = "330s", value_parser = humantime::parse_duration)]
    pub(super) timeout: Duration,
}

impl ServerArgs {
    pub fn key_file(&self) -> Option<&Path> {
        self.api_key_file.as_deref()
    }

    pub(super) fn key(&self) -> Result<Option<String>> {
        let key = match &self.api_key_file {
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

    pub(super) fn base_url(&self, has_key: bool) -> Result<String> {
        base_url(&self.url, has_key)
    }
}

/// Gives the base of a URL, which may lack its scheme or be the route's own.
fn base_url(given: &str, has_key: bool) -> Result<String> {
    let url = given.trim().trim_end_matches('/');
    let url = url.strip_suffix("/v1/systemone").or(url.strip_suffix("/v1")).unwrap_or(url);
    let has_scheme = url.contains("://");
    let base = if has_scheme { url.into() } else { format!("http://{url}") };
    let parsed = ureq::get(&base).request_url().ok().filter(|url| ["http", "https"].contains(&url.scheme()));
    let shown = excerpt(given);
    let parsed =
        parsed.with_context(|| format!("--url: `{shown}` is not an address like http://127.0.0.1:8080"))?;
    let host = parsed.host().trim_matches(['[', ']']);
    let is_local = host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback());
    ensure!(
        has_scheme || is_local || !has_key,
        "--url: begin `{shown}` with https://, or with http:// to send the key unencrypted"
    );
    Ok(base)
}

#[cfg(test)]
mod tests {
    use super::base_url;

    #[test]
    fn a_key_leaves_the_machine_unencrypted_only_if_the_url_says_so() {
        assert!(base_url("gavel.example:8080", true).unwrap_err().to_string().contains("https://"));
        assert_eq!(base_url("gavel.example:8080", false).unwrap(), "http://gavel.example:8080");
        assert_eq!(base_url("http://gavel.example/v1", true).unwrap(), "http://gavel.example");
        for local in ["localhost:8080", "127.0.0.1:8080", "[::1]:8080"] {
            assert_eq!(base_url(local, true).unwrap(), format!("http://{local}"));
        }
    }
}
