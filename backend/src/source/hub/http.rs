//! One GET, through its proxies and redirects. This is the only place where the token is put in a request.

use std::error::Error;

use anyhow::{Context, Result, bail};
use ureq::{AgentBuilder, OrAnyStatus, Response};
use url::Url;

use super::environment::{Environment, Token};
use super::proxy::Proxy;

/// A download takes two or three: from a repository's old name, to its blob, to a storage service.
const MAX_REDIRECTS: usize = 10;

#[derive(Clone, Copy)]
pub enum Resource {
    /// An answer of the API, which must be whole within a time limit.
    Answer,
    /// A file, which may take any time while its bytes keep coming.
    File { first_byte: u64 },
}

/// The hub gave no usable answer, and another try may get one.
#[derive(Debug, thiserror::Error)]
#[error("the hub cannot be reached ({0}); check the network and HF_ENDPOINT, or give --model a folder")]
pub struct Unreachable(pub String);

/// Follows `url` to a response of any status but a redirect. Only the origin of `url` is sent `token`.
pub fn get(
    url: &str,
    resource: Resource,
    token: Option<&Token>,
    environment: &Environment,
) -> Result<Response> {
    let mut url = Url::parse(url).context("HF_ENDPOINT is not a URL, such as https://huggingface.co")?;
    let endpoint = url.origin();
    for _ in 0..=MAX_REDIRECTS {
        let response = send(&url, resource, token.filter(|_| url.origin() == endpoint), environment)?;
        let location = response.header("location").filter(|_| (300..400).contains(&response.status()));
        let Some(location) = location else { return Ok(response) };
        url = url.join(location).map_err(|_| Unreachable("it redirects to what is not a URL".into()))?;
    }
    bail!("the hub redirects more than {MAX_REDIRECTS} times in a row; check HF_ENDPOINT and any proxy")
}

fn send(url: &Url, resource: Resource, token: Option<&Token>, environment: &Environment) -> Result<Response> {
    let patience = match resource {
        Resource::Answer => environment.answer_timeout,
        Resource::File { .. } => environment.download_timeout,
    };
    let mut agent = AgentBuilder::new()
        .user_agent(concat!("gavel/", env!("CARGO_PKG_VERSION")))
        .redirects(0)
        .timeout_connect(patience)
        .timeout_read(patience)
        .timeout_write(patience);
    let proxy = Proxy::leading_to(url)?;
    if let Some(proxy) = &proxy {
        agent = agent.proxy(proxy.server.clone());
    }
    let mut request = agent.build().request_url("GET", url).set("accept-encoding", "identity");
    if let Some(authorization) = proxy.and_then(|proxy| proxy.authorization) {
        request = request.set("proxy-authorization", &authorization);
    }
    if let Some(token) = token {
        request = request.set("authorization", &format!("Bearer {}", token.secret));
    }
    request = match resource {
        Resource::Answer => request.timeout(patience),
        Resource::File { first_byte: 0 } => request,
        Resource::File { first_byte } => request.set("range", &format!("bytes={first_byte}-")),
    };
    // The failure's own text may quote a signed URL or a header, so only its kind or its cause is shown.
    let describe = |failure: ureq::Transport| match failure.source() {
        Some(cause) => Unreachable(cause.to_string()),
        None => Unreachable(failure.kind().to_string()),
    };
    Ok(request.call().or_any_status().map_err(describe)?)
}
