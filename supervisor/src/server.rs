//! Puts the front together, and runs it until it is stopped or cannot keep a backend alive.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;

use crate::console::Console;
use crate::front::Front;
use crate::http::{self, Budget, Manual};
use crate::keys::Keys;
use crate::lifecycle::{Command, Driver};
use crate::metrics::Metrics;
use crate::{Config, ConfigSource, control};

const LISTEN_BACKLOG: u32 = 4096;
/// Descriptors that clients may never take, so that a backend can always be spawned.
const SPARE_DESCRIPTORS: usize = 64;

/// Returns after a SIGTERM's drain, or with the one message that says why the server cannot run.
pub fn serve(config: Config, source: Box<dyn ConfigSource>) -> Result<()> {
    // This comes first, since PID 1 is deaf to a signal that has no handler.
    let signals = Signals::new([SIGCHLD, SIGHUP, SIGINT, SIGTERM]).context("cannot handle signals")?;
    // With one thread a request wakes no other, and the cores stay with the backend.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(run(config, source, signals))
}

async fn run(mut config: Config, source: Box<dyn ConfigSource>, signals: Signals) -> Result<()> {
    let address = address_of(&config)?;
    let is_loopback = is_loopback(address);
    let keys = Keys::load(&config.access, is_loopback)?;
    let listener = listen(address)?;
    let address = listener.local_addr()?;
    let control = control::bind(config.control_socket.as_deref(), address.port())?;
    config.max_connections = fit_descriptor_limit(config.max_connections)?;

    let url = url_of(address);
    tracing::info!(%url, "listening");
    let metrics = Arc::new(Metrics::new());
    let (driver, backend) = Driver::new(&config, metrics.clone(), Console::new(url, keys.are_required()));
    let budget = Budget::new(&config);
    let manual = Manual::default();
    let front = Arc::new(Front {
        config,
        source,
        is_loopback,
        keys,
        backend,
        metrics,
        budget,
        manual,
        started: Instant::now(),
    });
    forward_signals(signals, front.clone())?;

    let (close, closing) = watch::channel(false);
    let http = tokio::spawn(http::accept(listener, front.clone(), closing.clone()));
    let control = control.map(|listener| tokio::spawn(control::accept(listener, front, closing)));
    let result = tokio::spawn(driver.run()).await?;
    close.send_replace(true);
    http.await?;
    if let Some(control) = control {
        control.await?;
    }
    result.map_err(|message| anyhow!(message))
}

/// Where the server is to listen.
pub(crate) fn address_of(config: &Config) -> Result<SocketAddr> {
    let Config { host, port, .. } = config;
    let unknown = || format!("--host {host} is not an address or a known name");
    let addresses = (host.trim_matches(['[', ']']), *port).to_socket_addrs().with_context(unknown)?;
    addresses.min_by_key(SocketAddr::is_ipv6).with_context(unknown)
}

pub(crate) fn is_loopback(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_loopback()
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    let bind = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(LISTEN_BACKLOG)
    };
    bind().map_err(|error| anyhow!("cannot listen on {address}: {error}; choose another --port or --host"))
}

fn url_of(mut address: SocketAddr) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    format!("http://{address}")
}

/// Raises the limit on open files as far as `connections` need, and gives how many fit.
fn fit_descriptor_limit(connections: usize) -> Result<usize> {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let limit = (connections.saturating_add(SPARE_DESCRIPTORS) as u64).clamp(soft.min(hard), hard);
    setrlimit(Resource::RLIMIT_NOFILE, limit, hard)?;
    let fitting = connections.min((limit as usize).saturating_sub(SPARE_DESCRIPTORS)).max(1);
    if fitting < connections {
        tracing::warn!(connections = fitting, "the limit on open files (ulimit -n) lowers --max-connections");
    }
    Ok(fitting)
}

fn forward_signals(mut signals: Signals, front: Arc<Front>) -> std::io::Result<()> {
    let runtime = tokio::runtime::Handle::current();
    let forward = move || {
        let mut stopping = false;
        for signal in signals.forever() {
            match signal {
                SIGCHLD => front.backend.send(Command::Reap),
                SIGHUP => {
                    let front = front.clone();
                    runtime.spawn(async move { front.restart(Vec::new()).await });
                }
                // A second SIGTERM does not stop at once, because wrappers send one by accident.
                SIGINT if stopping => front.backend.send(Command::StopNow),
                _ => {
                    stopping = true;
                    tracing::info!("stopping once admitted requests are answered; Ctrl-C stops at once");
                    front.backend.send(Command::Stop);
                }
            }
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(forward)?;
    Ok(())
}
