//! Accepts connections, and makes sure that none holds its place for ever.
//!
//! hyper has one timer for both idle time and slow headers. The first must outlast a proxy's and the second
//! should be short, so both are kept here. At the cap, a connection of the key that has most gives way.
//!
//! One thread serves every connection, so they take turns, a request at a time.

use std::collections::HashMap;
use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use gavel_protocol::link::Owner;
use hyper::Request;
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{self, AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::io::InspectReader;

use crate::app::App;
use crate::config::Config;
use crate::shares::totals;

/// A connection's buffer, and so the most that a request's headers may take.
const MAX_BUFFER: usize = 64 << 10;
/// A connection younger than this is not evicted: its request is probably on the way.
const MIN_WAIT: Duration = Duration::from_secs(1);
/// The wait before trying again to make room or to accept, which would otherwise spin.
const PAUSE: Duration = Duration::from_millis(50);
/// A client that has sent nothing for this long has finished its upload.
const LINGER_SILENCE: Duration = Duration::from_secs(2);
/// How long the last responses have to leave when the server exits.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) async fn accept(listener: TcpListener, app: Arc<App>, mut closing: watch::Receiver<bool>) {
    let router = super::router(app.clone());
    let mut tasks = JoinSet::new();
    let mut open: HashMap<task::Id, (Activity, AbortHandle)> = HashMap::new();
    loop {
        app.metrics.connections.set(open.len() as i64);
        // One over the cap is how a waiting client is noticed. The others stay in the kernel's backlog.
        let crowded = open.len() > app.config.max_connections;
        if crowded {
            make_room(open.values());
        }
        tokio::select! {
            biased;
            _ = closing.changed() => break,
            Some(ended) = tasks.join_next_with_id() => {
                open.remove(&ended.map_or_else(|error| error.id(), |(id, ())| id));
            }
            () = sleep(PAUSE), if crowded => {}
            accepted = listener.accept(), if !crowded => match accepted {
                Ok((stream, _)) => {
                    let activity = Activity::new();
                    let serving = serve(stream, router.clone(), app.clone(), activity.clone(), closing.clone());
                    let task = tasks.spawn(serving);
                    open.insert(task.id(), (activity, task));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(PAUSE).await;
                }
            },
        }
    }
    drop(listener);
    let _ = timeout(CLOSE_TIMEOUT, async { while tasks.join_next().await.is_some() {} }).await;
}

/// Closes a connection of the key that has most. Those with a long request under way do not count, since they
/// would not close soon.
fn make_room<'a>(open: impl Iterator<Item = &'a (Activity, AbortHandle)>) {
    let states = open.map(|(activity, task)| (*activity.0.lock(), activity, task));
    let is_held = |phase| matches!(phase, Phase::Serving(since) if since.elapsed() >= MIN_WAIT);
    let mut spare: Vec<_> = states.filter(|(state, ..)| !is_held(state.phase)).collect();
    let counts = totals(spare.iter().map(|(state, ..)| (state.owner, 1)));
    let Some((owner, _)) = counts.into_iter().max_by_key(|&(_, count)| count) else { return };
    spare.retain(|(state, ..)| state.owner == owner);

    // An upload gives way only when no connection without a request can.
    let evictable = spare.iter().filter_map(|(state, _, task)| {
        let since = state.phase.waiting_since().filter(|since| since.elapsed() >= MIN_WAIT)?;
        Some(((matches!(state.phase, Phase::Body(_)), since), task))
    });
    if let Some((_, task)) = evictable.min_by_key(|(rank, _)| *rank) {
        return task.abort();
    }
    // A client that retries without a pause is never idle for long, so its next responses say to close.
    for (_, activity, _) in spare {
        activity.0.lock().must_close = true;
    }
}

async fn serve(
    mut stream: TcpStream,
    router: Router,
    app: Arc<App>,
    activity: Activity,
    mut closing: watch::Receiver<bool>,
) {
    let _ = stream.set_nodelay(true);
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: Request<Incoming>| {
        let phase = if request.body().is_end_stream() { Phase::Serving } else { Phase::Body };
        activity.set(phase(Instant::now()));
        request.extensions_mut().insert(activity.clone());
        let response = router.call(request);
        let activity = activity.clone();
        async move {
            // Without this, hyper would serve many pipelined requests before any other connection's.
            task::yield_now().await;
            let Ok(mut response) = response.await;
            let mut state = activity.0.lock();
            let leaves_body_unread = matches!(state.phase, Phase::Body(_));
            state.phase = Phase::Idle(Instant::now());
            if state.must_close || leaves_body_unread {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        }
    });
    {
        let io = TokioIo::new(InspectReader::new(&mut stream, |_| activity.bytes_arrived()));
        let mut connection =
            pin!(http1::Builder::new().max_buf_size(MAX_BUFFER).serve_connection(io, service));
        tokio::select! {
            biased;
            _ = &mut connection => {}
            () = activity.timed_out(&app.config) => return,
            _ = closing.changed() => {
                connection.as_mut().graceful_shutdown();
                let _ = connection.await;
                return;
            }
        }
    }
    activity.set(Phase::Idle(Instant::now()));
    tokio::select! {
        _ = timeout(app.config.body_timeout, linger(stream)) => {}
        _ = closing.changed() => {}
    }
}

/// Discards the rest of a refused upload. Closing on unread bytes would reset the connection, and a client
/// that writes its whole body before it reads would never see the refusal.
async fn linger(mut stream: TcpStream) {
    let _ = stream.shutdown().await;
    let mut discarded = vec![0; 16 << 10];
    while let Ok(Ok(1..)) = timeout(LINGER_SILENCE, stream.read(&mut discarded)).await {}
}

/// What a connection is doing. Each of its requests carries this as an extension.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<ConnectionState>>);

#[derive(Clone, Copy)]
struct ConnectionState {
    phase: Phase,
    /// The key of its latest request that had a valid one.
    owner: Option<Owner>,
    must_close: bool,
}

#[derive(Clone, Copy)]
enum Phase {
    /// Between requests, which includes a client that is slow to read its response.
    Idle(Instant),
    Headers(Instant),
    /// The body's timeout applies.
    Body(Instant),
    /// The request's deadline applies.
    Serving(Instant),
}

impl Activity {
    /// A new connection is idle, since browsers and proxies open some ahead of need.
    fn new() -> Self {
        let state = ConnectionState { phase: Phase::Idle(Instant::now()), owner: None, must_close: false };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn body_arrived(&self) {
        self.set(Phase::Serving(Instant::now()));
    }

    pub fn set_owner(&self, owner: Owner) {
        self.0.lock().owner = Some(owner);
    }

    /// The first bytes of a request start the clock for its headers.
    fn bytes_arrived(&self) {
        let phase = &mut self.0.lock().phase;
        if matches!(phase, Phase::Idle(_)) {
            *phase = Phase::Headers(Instant::now());
        }
    }

    fn set(&self, phase: Phase) {
        self.0.lock().phase = phase;
    }

    async fn timed_out(&self, config: &Config) {
        // No phase that begins during a nap this short can end within it, so requests never touch the timer.
        let nap = config.header_timeout.min(config.idle_timeout);
        loop {
            let left = match self.0.lock().phase {
                Phase::Idle(since) => config.idle_timeout.saturating_sub(since.elapsed()),
                Phase::Headers(since) => config.header_timeout.saturating_sub(since.elapsed()),
                Phase::Body(_) | Phase::Serving(_) => nap,
            };
            if left.is_zero() {
                return;
            }
            sleep(left.min(nap)).await;
        }
    }
}

impl Phase {
    fn waiting_since(self) -> Option<Instant> {
        match self {
            Self::Idle(since) | Self::Headers(since) | Self::Body(since) => Some(since),
            Self::Serving(_) => None,
        }
    }
}
