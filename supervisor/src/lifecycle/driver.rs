//! The one task that owns the backend: it feeds the machine events and performs its actions.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use gavel_protocol::link::{FromBackend, JobResult, Memory};
use gavel_protocol::{Error, Outcome};
use tokio::sync::{mpsc, oneshot, watch};

use super::child::{Child, reap};
use super::handle::{Command, Handle, Snapshot};
use super::incident::Exit;
use super::jobs::Jobs;
use super::machine::Machine;
use super::relay::printable;
use super::{Action, Answered, Cause, ChildEvent, Event, Incident};
use crate::Config;
use crate::console::Console;
use crate::metrics::Metrics;
use crate::status::HistoryEntry;

const MAX_HISTORY: usize = 50;
/// How many frames are read ahead of a timer. Without a bound, a backend could put off its stall by chatter.
const MAX_UNREAD_FRAMES: usize = 256;

/// `Break` ends the server, with the reason if it is a failure.
type Flow = ControlFlow<Result<(), String>>;

pub(crate) struct Driver {
    machine: Machine,
    program: PathBuf,
    backend: Option<Child>,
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
            backend: None,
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
            let mut fired = false;
            // The choice is unbiased, so that a flood of refused requests cannot keep the link from being read.
            let flow = tokio::select! {
                Some(command) = self.commands.recv() => self.on_command(command),
                event = next_event(&mut self.backend) => self.on_backend_event(event),
                () = &mut timer => {
                    fired = true;
                    self.on_timer().await
                }
            };
            if let ControlFlow::Break(result) = flow {
                return result;
            }
            // An early timer is harmless, so it is not moved back for every job.
            if let Some(due) = self.machine.next_timer()
                && (fired || due < timer.deadline().into())
            {
                timer.as_mut().reset(due.into());
            }
        }
    }

    /// A front that was itself held up must read the link before it judges the backend silent.
    async fn on_timer(&mut self) -> Flow {
        for _ in 0..MAX_UNREAD_FRAMES {
            // Yielding lets the runtime learn which sockets are readable.
            tokio::task::yield_now().await;
            tokio::select! {
                biased;
                event = next_event(&mut self.backend) => self.on_backend_event(event)?,
                () = std::future::ready(()) => break,
            }
        }
        self.step(Event::Timer)
    }

    fn on_command(&mut self, command: Command) -> Flow {
        let event = match command {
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
                reap(self.backend.as_mut_slice());
                return ControlFlow::Continue(());
            }
        };
        self.step(event)
    }

    fn on_backend_event(&mut self, event: ChildEvent) -> Flow {
        match &event {
            ChildEvent::Frame(frame) => self.observe(frame),
            ChildEvent::Exited(_) => {
                self.backend = None;
                self.console.clear();
            }
            ChildEvent::Garbled(_) | ChildEvent::LinkClosed => {}
        }
        self.step(Event::Backend(event))
    }

    /// Passes on whatever a frame holds for the log, the console and the metrics.
    fn observe(&mut self, frame: &FromBackend) {
        match frame {
            FromBackend::Log { level, message } => {
                if let Some(backend) = &mut self.backend {
                    backend.relay.log(*level, message, Instant::now());
                }
            }
            FromBackend::Progress(progress) => {
                self.console.show(progress);
                if let Some(pass) = &progress.pass {
                    self.metrics.count_pass(pass);
                }
            }
            FromBackend::Done { result: JobResult::Answered { effort, .. }, .. } => {
                self.metrics.count_tokens(effort.computed_tokens, effort.saved_tokens);
            }
            FromBackend::Done { result: JobResult::Failed { detail }, .. } => {
                tracing::error!(detail = printable(detail), "the backend failed a request");
            }
            _ => {}
        }
    }

    fn step(&mut self, event: Event) -> Flow {
        // An action that ends the server is the last of its step, so none is left undone.
        for action in self.machine.handle(event, Instant::now()) {
            self.perform(action)?;
        }
        self.publish();
        ControlFlow::Continue(())
    }

    fn publish(&self) {
        self.snapshot.send_modify(|old| {
            *old = take_snapshot(&self.machine, self.backend.as_ref(), old.restarts, old.history.clone());
        });
    }

    fn perform(&mut self, action: Action) -> Flow {
        match action {
            Action::Spawn => return self.spawn(),
            Action::Backend(order) => {
                if let Some(backend) = &mut self.backend {
                    backend.obey(order);
                }
            }
            Action::Run { job, waited } => {
                self.metrics.queue_wait.observe(waited.as_secs_f64());
                if let Some(backend) = &mut self.backend {
                    backend.send(&job.line);
                }
            }
            Action::Answer(id, result) => self.answer(id, result),
            Action::AnswerRestart(ticket, result) => {
                if let Some(operator) = self.operators.remove(&ticket) {
                    // The operator may have hung up.
                    let _ = operator.send(result);
                }
            }
            Action::AnnounceReady => {
                if let (Some(backend), Some(service)) = (&self.backend, self.machine.service()) {
                    backend.output.release();
                    self.console.announce(&service.ready, backend.pid(), service.start_time);
                }
            }
            Action::Record(incident) => self.record(incident),
            Action::Exit(result) => {
                self.publish();
                return ControlFlow::Break(result);
            }
        }
        ControlFlow::Continue(())
    }

    fn spawn(&mut self) -> Flow {
        debug_assert!(self.backend.is_none(), "the last backend has been reaped");
        // The message that ends a failed first start quotes what it printed, so that is not also logged.
        let hold_output = self.machine.service().is_none();
        match Child::spawn(&self.program, hold_output) {
            Ok(child) => {
                self.backend = Some(child);
                ControlFlow::Continue(())
            }
            Err(error) => {
                let spawn_error = Some(format!("cannot run {}: {error}", self.program.display()));
                self.on_backend_event(ChildEvent::Exited(Exit { spawn_error, ..Exit::default() }))
            }
        }
    }

    fn answer(&mut self, id: u64, result: Result<Outcome, Error>) {
        let Some(caller) = self.callers.remove(&id) else { return };
        let answer = result.and_then(|outcome| match self.machine.service() {
            Some(service) => Ok(Answered {
                outcome,
                by: service.ready.clone(),
                timing: super::Timing::default(),
                computed_tokens: 0,
                cached_tokens: 0,
            }),
            None => Err(Error::internal("no model is loaded")),
        });
        // The caller may have hung up.
        let _ = caller.send(answer);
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

async fn next_event(child: &mut Option<Child>) -> ChildEvent {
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
    let service = machine.service();
    Snapshot {
        state: machine.state(),
        phase: machine.phase(),
        pid: child.map(Child::pid),
        spawned: child.map(|child| child.spawned),
        ready: service.map(|service| service.ready.clone()),
        last_start: service.map_or(Duration::ZERO, |service| service.start_time),
        memory: service.map_or(Memory::default(), |service| service.memory),
        waiting: machine.jobs().waiting(),
        running: machine.jobs().running(),
        backlog_tokens: 0,
        backlog: None,
        tokens_per_second: None,
        ready_at: None,
        restarts,
        history,
    }
}
