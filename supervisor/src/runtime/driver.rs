//! The one task that owns the backend: it feeds the machine events and performs its actions.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use gavel_protocol::link::{Checked, FromBackend, JobResult, Progress, ToBackend};
use gavel_protocol::status::{Cause, HistoryEntry, Incident};
use tokio::sync::{mpsc, oneshot, watch};

use super::checker::Checker;
use super::child::{Child, SpawnOptions, reap};
use super::console::Console;
use super::handle::{Command, Handle};
use super::or_never;
use super::output::printable;
use super::snapshot::Snapshot;
use super::store::WeightStore;
use crate::config::Config;
use crate::machine::{Action, Event, Machine};
use crate::metrics::Metrics;
use crate::process::{Exit, Instruction, Process, ProcessEvent, Reason};
use crate::queue::{Answered, Effect, Failure, Queue};

/// Enough for a night's crash loop to show its pattern, in a `/status` of tens of kilobytes.
const MAX_HISTORY: usize = 50;
/// How many frames are read ahead of a timer. Without a bound, a backend could put off its stall by chatter.
const MAX_UNREAD_FRAMES: usize = 256;

/// `Break` ends the server, with the reason if it is a failure.
type Flow = ControlFlow<Result<(), String>>;

pub(crate) struct Driver {
    machine: Machine,
    program: PathBuf,
    stall_timeout: Duration,
    backend: Option<Child>,
    checker: Option<Checker>,
    store: Option<WeightStore>,
    commands: mpsc::UnboundedReceiver<Command>,
    callers: HashMap<u64, oneshot::Sender<Result<Answered, Failure>>>,
    operators: HashMap<u64, oneshot::Sender<Result<String, String>>>,
    snapshot: watch::Sender<Snapshot>,
    metrics: Arc<Metrics>,
    console: Console,
}

impl Driver {
    pub fn new(config: &Config, metrics: Arc<Metrics>, console: Console) -> (Self, Handle) {
        let queue = Queue::new(config.max_queue, config.request_timeout);
        let machine = Machine::new(config.settings.clone(), config.stall_timeout, queue, Instant::now());
        let (sender, commands) = mpsc::unbounded_channel();
        let snapshot = watch::Sender::new(Snapshot::of(&machine, None, None, 0, Arc::default()));
        let handle = Handle { commands: sender, snapshot: snapshot.subscribe(), last_job_id: 0.into() };
        let driver = Self {
            machine,
            program: config.backend.clone(),
            stall_timeout: config.stall_timeout,
            backend: None,
            checker: None,
            store: None,
            commands,
            callers: HashMap::new(),
            operators: HashMap::new(),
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
            let checking = self.checker.as_mut().map(|checker| checker.step(&mut self.console));
            // The choice is unbiased, so that a flood of refused requests cannot keep the link from being read.
            let flow = tokio::select! {
                Some(command) = self.commands.recv() => self.on_command(command),
                event = or_never(self.backend.as_mut().map(Child::next_event)) => self.on_backend_event(event),
                result = or_never(checking) => self.on_check(result),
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
                event = or_never(self.backend.as_mut().map(Child::next_event)) => self.on_backend_event(event)?,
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
            Command::Restart(ticket, changes, reply) => {
                self.operators.insert(ticket, reply);
                Event::Restart { ticket, changes }
            }
            Command::Tell(event) => {
                if let Event::Withdraw { id, .. } | Event::CallOff(id) = &event {
                    self.callers.remove(id);
                    self.operators.remove(id);
                }
                event
            }
            Command::ClearBlame(reply) => {
                // The operator may have hung up.
                let _ = reply.send(self.machine.clear_blame(Instant::now()));
                return ControlFlow::Continue(());
            }
            Command::Reap => {
                let checker = self.checker.as_mut().map(|checker| &mut checker.child);
                reap(self.backend.iter_mut().chain(checker).collect());
                return ControlFlow::Continue(());
            }
        };
        self.step(event)
    }

    fn on_backend_event(&mut self, event: ProcessEvent) -> Flow {
        if let Some(backend) = &mut self.backend {
            backend.show(&event, &mut self.console);
        }
        match &event {
            ProcessEvent::Frame(frame) => self.observe(frame),
            ProcessEvent::Exited(_) => self.backend = None,
            _ => {}
        }
        self.step(Event::Backend(event))
    }

    /// A check that has no result yet may still have come to another phase.
    fn on_check(&mut self, result: Option<Result<Checked, String>>) -> Flow {
        let Some(result) = result else {
            self.publish();
            return ControlFlow::Continue(());
        };
        self.checker = None;
        self.step(Event::Checked(result.map(|checked| checked.pin)))
    }

    /// Passes on whatever a frame says about work to the metrics and the log.
    fn observe(&mut self, frame: &FromBackend) {
        match frame {
            FromBackend::Progress(Progress { pass: Some(pass), .. }) => self.metrics.count_pass(pass),
            FromBackend::Profile(ops) => self.metrics.count_ops(ops),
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
        let checking = self.checker.as_ref().and_then(|checker| checker.process.loading_phase());
        self.snapshot.send_modify(|old| {
            *old = Snapshot::of(
                &self.machine,
                self.backend.as_ref(),
                checking,
                old.restarts,
                old.history.clone(),
            );
        });
    }

    fn perform(&mut self, action: Action) -> Flow {
        match action {
            Action::Spawn { keeps_store, huge_pages } => return self.spawn_backend(keeps_store, huge_pages),
            Action::Check(settings) => {
                let process = Process::new(*settings, self.stall_timeout, Instant::now());
                match Checker::spawn(&self.program, process, false) {
                    Ok(checker) => self.checker = Some(checker),
                    Err(failure) => return self.on_check(Some(Err(failure))),
                }
            }
            Action::CancelCheck => {
                if let Some(checker) = &mut self.checker {
                    checker.process.end(Reason::Operator, Instant::now());
                }
            }
            Action::Backend(mut instruction) => {
                if let Instruction::Send(ToBackend::Start(settings)) = &mut instruction {
                    settings.weight_store = self.store.as_ref().map(WeightStore::path);
                }
                if let Some(backend) = &mut self.backend {
                    backend.obey(instruction);
                }
            }
            Action::Queue(effect) => self.apply(effect),
            Action::AnswerRestart(ticket, result) => {
                if let Some(operator) = self.operators.remove(&ticket) {
                    // The operator may have hung up.
                    let _ = operator.send(result);
                }
            }
            Action::AnnounceReady => {
                if let (Some(backend), Some(service)) = (&mut self.backend, self.machine.service()) {
                    backend.output.release();
                    self.metrics.heads.lock().serve(&service.ready);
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

    fn apply(&mut self, effect: Effect) {
        match (effect, &mut self.backend) {
            (Effect::Answer(id, result), _) => {
                if let Some(caller) = self.callers.remove(&id) {
                    // The caller may have hung up.
                    let _ = caller.send(result);
                }
            }
            (Effect::Run(header, work), Some(backend)) => {
                backend.send(ToBackend::Job(header).to_line());
                backend.send(work);
            }
            (Effect::Tell(frame), Some(backend)) => backend.send(frame.to_line()),
            (Effect::Run(..) | Effect::Tell(_), None) => {}
        }
    }

    fn spawn_backend(&mut self, keeps_store: bool, huge_pages: bool) -> Flow {
        debug_assert!(self.backend.is_none(), "the last backend has been reaped");
        if !keeps_store {
            // The last backend has gone, so this frees its weights before any others are loaded.
            self.store = None;
            match WeightStore::create() {
                Ok(store) => self.store = Some(store),
                Err(error) => {
                    tracing::warn!(%error, "no memory file for the weights; a respawn will read them again")
                }
            }
        }
        // The message that ends a failed first start quotes what it printed, so that is not also logged.
        let options = SpawnOptions { hold_output: self.machine.service().is_none(), huge_pages };
        let spawn = || Child::spawn(&self.program, options);
        match self.store.as_ref().map_or_else(spawn, |store| store.inherited_by(spawn)) {
            Ok(child) => self.backend = Some(child),
            Err(error) => {
                let spawn_error = Some(format!("cannot run {}: {error}", self.program.display()));
                return self.on_backend_event(ProcessEvent::Exited(Exit { spawn_error, ..Exit::default() }));
            }
        }
        ControlFlow::Continue(())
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
