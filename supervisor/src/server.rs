//! Puts the front together, and runs it until it is stopped or cannot keep a backend alive.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use signal_hook::consts::{SIGCHLD, SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::watch;

use crate::app::App;
use crate::config::{Config, ConfigSource};
use crate::decision_log::DecisionLog;
use crate::keys::Keys;
use crate::machine::Event;
use crate::metrics::Metrics;
use crate::runtime::{Command, Console, Driver};
use crate::{control, http};

/// Linux's own default limit. A burst of connections waits there, and is not refused.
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
    let address = config.address()?;
    let keys = Keys::load(&config.access, address)?;
    let listener = listen(address)?;
    let address = listener.local_addr()?;
    let control = control::bind(config.control_socket.as_deref(), address.port())?;
    config.max_connections = fit_descriptor_limit(config.max_connections)?;

    let decision_log = config.decision_log.as_deref().map(DecisionLog::start).transpose()?;

    let url = url_of(address);
    tracing::info!(%url, "listening");
    let metrics = Arc::new(Metrics::new());
    let (driver, backend) = Driver::new(&config, metrics.clone(), Console::new(url, keys.are_required()));
    let started = Instant::now();
    let app = Arc::new(App { config, source, address, keys, backend, metrics, decision_log, started });
    forward_signals(signals, app.clone())?;

    let (close, closing) = watch::channel(false);
    let http = tokio::spawn(http::accept(listener, app.clone(), closing.clone()));
    let control = control.map(|listener| tokio::spawn(control::accept(listener, app.clone(), closing)));
    let result = tokio::spawn(driver.run()).await?;
    close.send_replace(true);
    http.await?;
    if let Some(control) = control {
        control.await?;
    }
    if let Some(log) = &app.decision_log {
        log.flush();
    }
    result.map_err(|message| anyhow!(message))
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

fn forward_signals(mut signals: Signals, app: Arc<App>) -> std::io::Result<()> {
    let runtime = tokio::runtime::Handle::current();
    let forward = move || {
        let mut stopping = false;
        for signal in signals.forever() {
            match signal {
                SIGCHLD => app.backend.send(Command::Reap),
                SIGHUP => {
                    let app = app.clone();
                    runtime.spawn(async move { app.restart(Vec::new()).await });
                }
                // A second SIGTERM does not stop at once, because wrappers send one by accident.
                SIGINT if stopping => app.backend.tell(Event::StopNow),
                _ => {
                    stopping = true;
                    tracing::info!("stopping once admitted requests are answered; Ctrl-C stops at once");
                    app.backend.tell(Event::Stop);
                }
            }
        }
    };
    std::thread::Builder::new().name("signals".into()).spawn(forward)?;
    Ok(())
}
