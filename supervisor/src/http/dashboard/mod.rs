//! `GET /`: one page with its style and script inside. It holds no data, so it needs no key.
//!
//! Its policy lets it run only that script and reach only this server.

use std::sync::LazyLock;

use axum::http::header;
use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::openapi::{Describe, Replies, Schemas};
use crate::front::Front;

const STYLE: &str = include_str!("page.css");
const SCRIPT: &str =
    concat!(include_str!("common.js"), include_str!("watch.js"), include_str!("playground.js"));

static PAGE: LazyLock<String> =
    LazyLock::new(|| include_str!("page.html").replace("/* style */", STYLE).replace("/* script */", SCRIPT));

static POLICY: LazyLock<String> = LazyLock::new(|| {
    let style = policy_hash(STYLE);
    let script = policy_hash(SCRIPT);
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; img-src data:; \
         connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
});

pub(super) struct Page;

pub(super) fn page(_: &Front) -> Page {
    Page
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        let headers =
            [(header::CONTENT_SECURITY_POLICY, POLICY.as_str()), (header::CACHE_CONTROL, "no-cache")];
        (headers, Html(PAGE.as_str())).into_response()
    }
}

impl Describe for Page {
    fn describe(_: &mut Schemas) -> Replies {
        Replies::text("text/html")
    }
}

/// A browser hashes the text with its line ends made `\n`, whatever the checkout had.
fn policy_hash(text: &str) -> String {
    BASE64_STANDARD.encode(Sha256::digest(text.replace('\r', "")))
}
