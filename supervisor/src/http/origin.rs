//! Keeps other sites' pages from using a server that has no key.
//!
//! A browser lets any page post a form to any address, loopback included. It cannot add a key to one.

use axum::http::HeaderMap;
use gavel_protocol::{Code, Error};

use crate::app::App;

/// Public DNS cannot give out a name with one of these endings.
const PRIVATE_DOMAINS: [&str; 3] = ["localhost", "local", "internal"];

/// Refuses a request that came straight to this server's port under a public name.
///
/// A site can point its own name at loopback, and the browser then takes this server for that site.
pub(super) fn refuse_public_names(app: &App, headers: &HeaderMap) -> Result<(), Error> {
    let host = text(headers, "host").unwrap_or_default().to_lowercase();
    let (name, port) = host.rsplit_once(':').unwrap_or((&host, "80"));
    let Some((_, ending)) = name.trim_end_matches('.').rsplit_once('.') else { return Ok(()) };
    let is_address = ending.starts_with(|c: char| c.is_ascii_digit());
    let is_public = !is_address && !PRIVATE_DOMAINS.contains(&ending);
    if is_public && port.parse() == Ok(app.address.port()) && app.keys.rely_on_loopback() {
        let message = "a server that has no key does not answer under a public name; use `localhost`, give the \
            server a key, or pass --no-auth if something else guards it";
        return Err(Error::new(Code::CrossOrigin, message));
    }
    Ok(())
}

/// Refuses a request that a browser sent for a page of another origin. Other programs send neither header.
pub(super) fn refuse_other_origins(headers: &HeaderMap) -> Result<(), Error> {
    let is_own = match (text(headers, "sec-fetch-site"), text(headers, "origin")) {
        // The browser's own word holds behind a proxy too. `none` is a request that the user made directly.
        (Some(site), _) => site == "same-origin" || site == "none",
        // Browsers leave that header out on plain HTTP, unless the host is loopback.
        (None, Some(origin)) => {
            let host = text(headers, "host").unwrap_or_default();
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

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
