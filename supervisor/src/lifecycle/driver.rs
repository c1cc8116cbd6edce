//! The one task that owns the backend: it feeds the machine events and performs its actions.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use gavel_protocol::Error;
use gavel_protocol::link::{FromBackend, JobResult};
use tokio::sync::{mpsc, oneshot, watch};

use super::child::{Child, reap};
use super::handle::{Answered, Command, Handle, Snapshot};
use super::incident::Exit;
use super::jobs::Jobs;
use super::machine::Machine;
use super::{Action, Cause, Event, Incident};
use crate::Config;
use crate::console::Console;
use crate::metrics::Metrics;
use crate::status::HistoryEntry;

const MAX_HISTORY: usize = 50;

pub(crate) struct Driver {
    machine: Machine,
    program: PathBuf,
    child: Option<Child>,
    commands: mpsc::UnboundedReceiver<Command>,
    callers: HashMap<u64, oneshot::Sender<Result<Answered, Error>>>,
    operators: HashMap<u64, oneshot::Sender<Result<String, String>>>,
    last_ticket: u64,
    snapshot: watch::Sender<Snapshot>,
    metrics: Arc<Metrics>,
    console: Console,
}

impl Driver {
    pub fn new(config: &Config, metrics: Arc<Metrics>, console: Console) -> (Self, Handle) {
        let jobs = Jobs::new(config.max_queue, config.request_timeout);
        let machine = Machine::new(config.settings.clone(), config.stall_timeout, jobs, Instant::now());
        let (sender, commands) = mpsc::unbounded_channel();
        let snapshot = watch::Sender::new(take_snapshot(&machine, None, 0, Arc::default()));
        let handle = Handle { commands: sender, snapshot: snapshot.subscribe(), last_job_id: 0.into() };
        let driver = Self {
            machine,
            program: config.backend.clone(),
            child: None,
            commands,
            callers: HashMap::new(),
            operators: HashMap::new(),
            last_ticket: 0,
            snapshot,
            metrics,
            console,
        };
        (driver, handle)
    }

    /// Returns when the backend has been stopped, or with the reason why it cannot be kept alive.
    pub async fn run(mut self) -> Result<(), String> {
        let mut timer = std::pin::pin!(tokio::time::sleep_until(Instant::now().into()));
        loop {
            // Unbiased, so that a flood of refused requests cannot keep the link from being read.
            let event = tokio::select! {
                Some(command) = self.commands.recv() => self.accept(command),
                event = next_event(&mut self.child) => Some(event),
                () = &mut timer => Some(self.unread_event().await.unwrap_or(Event::Timer)),
            };
            let Some(event) = event else { continue };
            let fired = matches!(event, Event::Timer);
            if let Some(result) = self.step(event) {
                return result;
            }
            // An early timer is harmless, so it is not moved back for every job.
            if let Some(due) = self.machine.next_timer().filter(|&due| fired || due < timer.deadline().into())
            {
                timer.as_mut().reset(due.into());
            }
        }
    }

    /// A front that was itself held up must read the link before it judges the backend silent.
    async fn unread_event(&mut self) -> Option<Event> {
        // Yielding lets the runtime learn which sockets are readable.
        tokio::task::yield_now().await;
        tokio::select! {
            biased;
            event = next_event(&mut self.child) => Some(event),
            () = std::future::ready(()) => None,
        }
    }

    fn accept(&mut self, command: Command) -> Option<Event> {
        Some(match command {
            Command::Submit(job, reply) => {
                self.callers.insert(job.id, reply);
                Event::Submit(job)
            }
            Command::Abandon(id) => {
                self.callers.remove(&id);
                Event::Abandon(id)
            }
            Command::Restart(models, reply) => {
                self.last_ticket += 1;
                self.operators.insert(self.last_ticket, reply);
                Event::Restart { ticket: self.last_ticket, models }
            }
            Command::Stop => Event::Stop,
            Command::StopNow => Event::StopNow,
            Command::Reap => {
                reap(self.child.as_mut());
                return None;
            }
        })
    }

    fn step(&mut self, event: Event) -> Option<Result<(), String>> {
        self.observe(&event);
        let mut ending = None;
        for action in self.machine.handle(event, Instant::now()) {
            ending = self.perform(action).or(ending);
        }
        self.snapshot.send_modify(|old| {
            *old = take_snapshot(&self.machine, self.child.as_ref(), old.restarts, old.history.clone());
        });
        ending
    }

    fn observe(&mut self, event: &Event) {
        match event {
            Event::Frame(FromBackend::Progress(progress)) => {
                self.console.show(progress);
                if let Some(pass) = &progress.pass {
                    self.metrics.count_pass(pass);
                }
            }
            Event::Frame(FromBackend::Done {
                result: JobResult::Answered { computed_tokens, saved_tokens, .. },
                ..
            }) => self.metrics.count_tokens(*computed_tokens, *saved_tokens),
            Event::Exited(_) => {
                self.child = None;
                self.console.clear();
            }
            _ => {}
        }
    }

    fn perform(&mut self, action: Action) -> Option<Result<(), String>> {
        match action {
            // A first start that fails must end in one message, so its output is held back until it is ready.
            Action::Spawn => match Child::spawn(&self.program, self.machine.ready.is_none()) {
                Ok(child) => self.child = Some(child),
                Err(error) => {
                    let spawn_error = Some(format!("cannot run {}: {error}", self.program.display()));
                    return self.step(Event::Exited(Exit { spawn_error, ..Exit::default() }));
                }
            },
            Action::Kill => self.child.as_mut()?.kill(),
            Action::Send(frame) => self.child.as_mut()?.send(&frame.to_line()),
            Action::Run { job, waited } => {
                self.metrics.queue_wait.observe(waited.as_secs_f64());
                self.child.as_mut()?.send(&job.line);
            }
            Action::Answer(id, result) => {
                let by = self.machine.ready.clone().ok_or_else(|| Error::internal("no model is loaded"));
                let _ = self
                    .callers
                    .remove(&id)?
                    .send(result.and_then(|outcome| Ok(Answered { outcome, by: by? })));
            }
            Action::AnswerRestart(ticket, result) => drop(self.operators.remove(&ticket)?.send(result)),
            Action::AnnounceReady => {
                let child = self.child.as_ref()?;
                child.output.release();
                self.console.announce(self.machine.ready.as_ref()?, child.pid(), self.machine.last_start);
            }
            Action::Record(incident) => self.record(incident),
            Action::Exit(result) => return Some(result),
        }
        None
    }

    fn record(&mut self, incident: Incident) {
        let cause = incident.cause.name();
        if incident.cause == Cause::Operator {
            tracing::info!(cause, "replacing the backend");
        } else {
            tracing::warn!(cause, detail = incident.message, "lost the backend");
        }
        self.metrics.count_restart(incident.cause);
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        self.snapshot.send_modify(|snapshot| {
            let older = snapshot.history.iter().take(MAX_HISTORY - 1).cloned();
            snapshot.history = std::iter::once(HistoryEntry { incident, time }).chain(older).collect();
            snapshot.restarts += 1;
        });
    }
}

async fn next_event(child: &mut Option<Child>) -> Event {
    match child {
        Some(child) => child.next_event().await,
        None => std::future::pending().await,
    }
}

fn take_snapshot(
    machine: &Machine,
    child: Option<&Child>,
    restarts: u64,
    history: Arc<[HistoryEntry]>,
) -> Snapshot {
    Snapshot {
        state: machine.state(),
        phase: machine.phase(),
        pid: child.map(Child::pid),
        spawned: child.map(|child| child.spawned),
        ready: machine.ready.clone(),
        last_start: machine.last_start,
        memory: machine.memory,
        waiting: machine.jobs.waiting(),
        running: machine.jobs.running(),
        restarts,
        history,
    }
}
