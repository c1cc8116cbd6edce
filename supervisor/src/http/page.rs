//! A page with its style and its script inside. Its policy lets it run only that script and reach only this server.

use axum::body::Bytes;
use axum::http::{HeaderValue, header};
use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::openapi::{Describe, Reply};

/// The colours and the type that all pages share.
const BASE_STYLE: &str = include_str!("page.css");

#[derive(Clone)]
pub(super) struct Page {
    html: Bytes,
    policy: HeaderValue,
}

impl Page {
    /// `html` has the comments `/* style */` and `/* script */` where those go.
    pub fn new(html: &str, own_style: &str, script: &str) -> Self {
        let style = format!("{BASE_STYLE}{own_style}");
        let policy = format!(
            "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'; img-src data:; connect-src 'self'; \
             base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
            policy_hash(&style),
            policy_hash(script)
        );
        let html = html.replacen("/* style */", &style, 1).replacen("/* script */", script, 1);
        Self { html: html.into(), policy: policy.try_into().expect("a policy is visible ASCII") }
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        let no_cache = HeaderValue::from_static("no-cache");
        ([(header::CONTENT_SECURITY_POLICY, self.policy), (header::CACHE_CONTROL, no_cache)], Html(self.html))
            .into_response()
    }
}

impl Describe for Page {
    const REPLY: Reply = Reply::Text("text/html");
}

/// A browser hashes the text with its line ends made `\n`, whatever the checkout had.
fn policy_hash(text: &str) -> String {
    BASE64_STANDARD.encode(Sha256::digest(text.replace('\r', "")))
}
