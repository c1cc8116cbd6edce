//! The thread that reads every frame. It ends the process when the link closes, whatever the others are doing.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use crossbeam_channel::{Receiver, bounded};
use gavel_protocol::link::{Settings, ToBackend};
use gavel_scheduler::Terms;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::LINK_STACK_BYTES;
use super::compute::{Order, Orders};
use crate::planner::{Pool, Ticket};

pub struct Inbox {
    first_frame: Receiver<Result<Settings>>,
    planners: Arc<OnceLock<Pool>>,
}

/// Sends each frame after the first to the thread that it is for.
struct Router {
    planners: Arc<OnceLock<Pool>>,
    orders: Orders,
    /// The flag of each job in flight, by its id.
    cancellations: HashMap<u64, Weak<AtomicBool>>,
}

/// Waits in `poll`. A thread that waits in `read` is also woken each time that the front takes a frame.
struct Polled<'a>(&'a UnixStream);

impl Inbox {
    pub fn read_in_background(socket: Arc<UnixStream>, orders: Orders) -> io::Result<Self> {
        let (first_sender, first_frame) = bounded(1);
        let planners = Arc::<OnceLock<Pool>>::default();
        let mut router = Router { planners: planners.clone(), orders, cancellations: HashMap::new() };
        thread::Builder::new().name("inbox".into()).stack_size(LINK_STACK_BYTES).spawn(move || {
            let mut lines = BufReader::new(Polled(&socket)).lines().map_while(Result::ok);
            if let Some(line) = lines.next() {
                let _ = first_sender.send(settings(&line));
            }
            while let Some(line) = lines.next() {
                if let Err(error) = router.route(&line, &mut lines) {
                    router.orders.send(Order::Fail(error));
                }
            }
            super::exit_at_once(0);
        })?;
        Ok(Self { first_frame, planners })
    }

    /// Waits for the front's first frame.
    pub fn settings(&self) -> Result<Settings> {
        self.first_frame.recv()?
    }

    /// Lets jobs in. Call it before saying that the backend is ready.
    pub fn open(self, planners: Pool) {
        self.planners.get_or_init(|| planners);
    }
}

impl Read for Polled<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)], PollTimeout::NONE)?;
        self.0.read(buffer)
    }
}

impl Router {
    fn route(&mut self, line: &str, later_lines: &mut impl Iterator<Item = String>) -> Result<()> {
        match serde_json::from_str(line)? {
            ToBackend::Job(header) => {
                let planners = self.planners.get().context("the front sent a job before `ready`")?;
                let ticket = Ticket::new(Terms::new(header, Instant::now()));
                // Parsing the request takes time and memory, which are the planners' to spend.
                let Some(mut work) = later_lines.next() else { return Ok(()) };
                self.cancellations.retain(|_, flag| flag.strong_count() > 0);
                self.cancellations.insert(header.id, Arc::downgrade(&ticket.cancelled));
                work.shrink_to_fit();
                planners.submit(ticket, work);
            }
            ToBackend::Cancel { id } => {
                if let Some(flag) = self.cancellations.get(&id).and_then(Weak::upgrade) {
                    flag.store(true, Ordering::Relaxed);
                }
            }
            ToBackend::HangUp { owner, waited } => self.orders.send(Order::HangUp { owner, waited }),
            ToBackend::Ping {} => self.orders.send(Order::Ping),
            ToBackend::Start(_) => bail!("the front sent `start` twice"),
        }
        Ok(())
    }
}

fn settings(line: &str) -> Result<Settings> {
    match serde_json::from_str(line)? {
        ToBackend::Start(settings) => Ok(*settings),
        _ => bail!("the front's first frame was not `start`"),
    }
}
