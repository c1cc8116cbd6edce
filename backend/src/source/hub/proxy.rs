//! Chooses a request's proxy from `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`.

use std::env;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper_util::client::proxy::matcher::Matcher;
use url::Url;

pub struct Proxy {
    pub server: ureq::Proxy,
    /// The value of `Proxy-Authorization`, where the request itself must carry it.
    pub authorization: Option<String>,
}

impl Proxy {
    /// Finds the proxy that leads to `url`, or `None` if it is reached directly.
    pub fn leading_to(url: &Url) -> Result<Option<Self>> {
        let found = Matcher::from_env().intercept(&url.as_str().parse()?);
        let Some(found) = found.filter(|_| !is_exempt(url)) else { return Ok(None) };
        let address = found.uri();
        let host = address.host().unwrap_or_default();
        ensure!(
            address.scheme_str() == Some("http") && !host.starts_with('['),
            "the proxy {address} cannot be used; give one as http://HOST:PORT, with a name or an IPv4 address"
        );
        let authorization = found.basic_auth().map(|header| header.to_str()).transpose()?;
        let encoded = authorization.and_then(|header| header.strip_prefix("Basic "));
        let login = match encoded {
            Some(encoded) => String::from_utf8(BASE64_STANDARD.decode(encoded)?)? + "@",
            None => String::new(),
        };
        let authority = address.authority().context("the proxy has no address")?;
        Ok(Some(Self {
            server: ureq::Proxy::new(format!("http://{login}{authority}"))?,
            // ureq logs in when it opens a tunnel. Inside one, the header would reach the hub.
            authorization: authorization.filter(|_| url.scheme() == "http").map(String::from),
        }))
    }
}

/// Matches the entries of `NO_PROXY` that Python's client honours and [`Matcher`] does not: `*` for an IP
/// address, and a host with its port.
fn is_exempt(url: &Url) -> bool {
    let host_and_port =
        format!("{}:{}", url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
    let lists = ["NO_PROXY", "no_proxy"].map(|name| env::var(name).unwrap_or_default());
    let mut entries = lists.iter().flat_map(|list| list.split(',')).map(str::trim);
    entries.any(|entry| entry == "*" || entry.eq_ignore_ascii_case(&host_and_port))
}
