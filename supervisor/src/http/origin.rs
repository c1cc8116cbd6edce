//! Keeps other sites' pages from using a server that has no key.
//!
//! A browser lets any page post a form to any address, loopback included. It cannot add a key to one.

use axum::http::{HeaderMap, header};
use gavel_protocol::{Code, Error};

/// Refuses a request that a browser sent for a page of another origin. Other programs send neither header.
pub(super) fn refuse_other_origins(headers: &HeaderMap) -> Result<(), Error> {
    let text = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let is_own = match (text("sec-fetch-site"), text(header::ORIGIN.as_str())) {
        // The browser's own word holds behind a proxy too. `none` is a request that the user made directly.
        (Some(site), _) => site == "same-origin" || site == "none",
        // Browsers leave that header out on plain HTTP, unless the host is loopback.
        (None, Some(origin)) => {
            let host = text(header::HOST.as_str()).unwrap_or_default();
            origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host))
        }
        (None, None) => true,
    };
    if is_own {
        return Ok(());
    }
    let message =
        "a page of another origin may not use a server that has no key; give the server a key, and send it";
    Err(Error::new(Code::CrossOrigin, message))
}
