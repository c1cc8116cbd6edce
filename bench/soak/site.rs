//! One server under the soak. For each fault, requests are sent, the fault strikes, and more requests follow.

use std::io;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use gavel_protocol::control::Restarted;
use gavel_supervisor::control::Client;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::Value;

use crate::Args;
use crate::cases::Cases;
use crate::harness::{Call, Connection, Reply, Server, process, same_answers, wait_until};
use crate::tally::{Breach, Tally};

/// Each request has one of these at random, so that keys evict each other in an overload.
const KEYS: [&str; 3] = ["first", "second", "third"];
const MAX_QUEUE: usize = 16;
/// The requests before a fault and during it must fit the queue together.
pub const MOST_CLIENTS: i64 = MAX_QUEUE as i64 / 2;
/// A fault strikes within this time of its requests, so that it finds them at every stage.
const LONGEST_PAUSE: Duration = Duration::from_millis(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    Kill,
    /// The successor is killed too, as it starts or replays.
    KillTwice,
    Freeze,
    Restart,
    Swap,
    Typo,
    KillInASwap,
    /// Three times as many requests as the queue holds, of which some hang up.
    Overload,
    KillInAnOverload,
}

/// Each fault, its name, and how many of a hundred it is. Those that wait for a timer are the rarest.
const FAULTS: [(Fault, &str, usize); 9] = [
    (Fault::Kill, "kill", 40),
    (Fault::KillTwice, "kill twice", 5),
    (Fault::Freeze, "freeze", 7),
    (Fault::Restart, "restart", 12),
    (Fault::Swap, "swap", 12),
    (Fault::Typo, "swap to a typo", 6),
    (Fault::KillInASwap, "kill during a swap", 6),
    (Fault::Overload, "overload", 6),
    (Fault::KillInAnOverload, "kill during an overload", 6),
];

pub struct Site<'a> {
    server: Server,
    cases: &'a Cases,
    clients: usize,
    chance: TestRng,
    /// The index of the model that the last swap left.
    model: usize,
    backend: u32,
    descriptors: usize,
    tally: Tally,
}

/// A request under way, by the index of its case.
struct Sent(usize, Connection);

impl<'a> Site<'a> {
    pub fn start(args: &Args, cases: &'a Cases, index: u64) -> Self {
        let flags = format!("--threads 1 --log-level warn --max-queue {MAX_QUEUE} --stall-timeout");
        let launch = Server::real(&args.model).file("keys", &KEYS.join("\n")).flags("--api-key-file keys");
        let mut server = launch.flags(&flags).arg(&args.stall_timeout).start();
        server.key = Some(KEYS[0].into());
        let seed = [args.seed, index, 0, 0].map(u64::to_le_bytes).concat();
        Self {
            backend: server.backend_pid(),
            descriptors: settled_descriptors(&server),
            server,
            cases,
            clients: args.clients.into(),
            chance: TestRng::from_seed(RngAlgorithm::ChaCha, &seed),
            model: 0,
            tally: Tally::default(),
        }
    }

    pub fn suffer_a_fault(&mut self) {
        let (fault, name) = self.draw();
        let mut sent = self.send_before(fault);
        thread::sleep(self.pause());
        let started = Instant::now();
        let earlier_model = self.model;
        sent.extend(self.strike(fault));

        let mut refused = Vec::new();
        for Sent(case, mut connection) in sent {
            let reply = connection.try_reply();
            if let Some(refusal) = self.judge(case, reply, [earlier_model, self.model]) {
                if matches!(fault, Fault::Restart | Fault::Swap | Fault::Typo) {
                    self.tally.breach(Breach::Disturbed, &format!("{name}: {refusal}"));
                }
                refused.push(case);
            }
        }
        self.wait_for_recovery(fault);
        self.tally.recovery(name, started.elapsed());

        // A body that met the fault is the one that a wrong quarantine would catch.
        refused.truncate(self.clients);
        refused.push(self.chance.random_range(0..self.cases.calls.len()));
        for case in refused {
            let call = self.with_any_key(case);
            let reply = self.server.try_call(&call);
            if let Some(refusal) = self.judge(case, reply, [self.model; 2]) {
                self.tally.breach(Breach::Lost, &format!("after {name}: {refusal}"));
            }
        }
    }

    pub fn finish(mut self) -> Tally {
        let front = self.server.pid();
        for _ in self.descriptors..settled_descriptors(&self.server) {
            self.tally.breach(Breach::LeakedDescriptor, "the front has more than at its start");
        }
        self.tally.front_peak_bytes = process::bytes(front, "VmHWM");
        let children = process::children(front);
        process::signal(front, Signal::SIGTERM);
        assert!(self.server.wait_for_exit().success());
        for child in children.into_iter().filter(|&child| child != self.backend || process::exists(child)) {
            self.tally.breach(Breach::LeakedProcess, &format!("pid {child} was left at the end"));
        }
        self.tally
    }

    fn draw(&mut self) -> (Fault, &'static str) {
        let hundred: Vec<_> =
            FAULTS.iter().flat_map(|&(fault, name, share)| vec![(fault, name); share]).collect();
        hundred[self.chance.random_range(0..hundred.len())]
    }

    fn pause(&mut self) -> Duration {
        LONGEST_PAUSE.mul_f64(self.chance.random())
    }

    fn send_before(&mut self, fault: Fault) -> Vec<Sent> {
        if !matches!(fault, Fault::Overload | Fault::KillInAnOverload) {
            return self.send_some();
        }
        let mut sent = self.send(3 * MAX_QUEUE);
        for _ in 0..MAX_QUEUE / 2 {
            sent.remove(self.chance.random_range(0..sent.len()));
            self.tally.outcome("The caller hung up");
        }
        sent
    }

    fn send_some(&mut self) -> Vec<Sent> {
        let count = self.chance.random_range(1..=self.clients);
        self.send(count)
    }

    fn send(&mut self, count: usize) -> Vec<Sent> {
        let send = |_| {
            let case = self.chance.random_range(0..self.cases.calls.len());
            let call = self.with_any_key(case);
            Sent(case, self.server.begin(&call))
        };
        (0..count).map(send).collect()
    }

    fn with_any_key(&mut self, case: usize) -> Call {
        self.cases.calls[case].clone().key(KEYS[self.chance.random_range(0..KEYS.len())])
    }

    /// Gives the requests that were sent while the fault was under way.
    fn strike(&mut self, fault: Fault) -> Vec<Sent> {
        match fault {
            Fault::Kill | Fault::KillInAnOverload => process::signal(self.backend, Signal::SIGKILL),
            Fault::KillTwice => {
                process::signal(self.backend, Signal::SIGKILL);
                let is_new = |status: &Value| pid_in(status).is_some_and(|pid| pid != self.backend);
                let status = self.server.wait_for_status("a successor", is_new);
                self.backend = pid_in(&status).expect("the status was chosen for its pid");
                thread::sleep(4 * self.pause());
                process::signal(self.backend, Signal::SIGKILL);
            }
            Fault::Freeze => process::signal(self.backend, Signal::SIGSTOP),
            Fault::Overload => {}
            Fault::Restart | Fault::Swap | Fault::Typo | Fault::KillInASwap => return self.operate(fault),
        }
        self.send_some()
    }

    fn operate(&mut self, fault: Fault) -> Vec<Sent> {
        let other = 1 - self.model;
        let models = match fault {
            Fault::Restart => Vec::new(),
            Fault::Typo => vec![self.server.path("no-such-model").display().to_string()],
            _ => vec![self.cases.models[other].folder.display().to_string()],
        };
        let socket = self.server.path("control.sock");
        let (result, sent) = thread::scope(|scope| {
            let operator = scope.spawn(|| restart(&socket, models));
            thread::sleep(4 * self.pause());
            let sent = self.send_some();
            if fault == Fault::KillInASwap {
                // The swap may have ended this backend already.
                let _ = kill(Pid::from_raw(self.backend.cast_signed()), Signal::SIGKILL);
            }
            (operator.join().unwrap(), sent)
        });
        if result.is_ok() == (fault == Fault::Typo) {
            self.tally.breach(Breach::Misreported, &format!("{fault:?}: {result:?}"));
        }
        if result.is_ok() && fault != Fault::Restart {
            self.model = other;
        }
        sent
    }

    /// Counts a reply, which either of `models` may have given. Gives the text of a 503.
    fn judge(&mut self, case: usize, reply: io::Result<Reply>, models: [usize; 2]) -> Option<String> {
        let reply = match reply {
            Ok(reply) => reply,
            Err(error) => {
                self.tally.breach(Breach::Lost, &error.to_string());
                return None;
            }
        };
        let body = reply.json();
        let code = body["error"]["code"].as_str().unwrap_or_default();
        let is_right = |model: usize| same_answers(&body, &self.cases.models[model].answers[case]);
        if reply.status == 200 && models.into_iter().any(is_right) {
            self.tally.outcome("200, with the bits of an undisturbed server");
        } else if reply.status == 503 && reply.header("retry-after").is_some() {
            self.tally.outcome(format!("503 {code}"));
            return Some(reply.text);
        } else if code == "quarantined" {
            self.tally.breach(Breach::Quarantined, &reply.text);
        } else {
            self.tally.breach(Breach::Wrong, &reply.text);
        }
        None
    }

    fn wait_for_recovery(&mut self, fault: Fault) {
        let is_replaced = !matches!(fault, Fault::Typo | Fault::Overload);
        let status = self.server.wait_for_status("a recovery", |status| {
            status["backend"]["state"] == "ready" && !(is_replaced && pid_in(status) == Some(self.backend))
        });
        let backend = pid_in(&status).expect("a ready backend has a pid");
        if is_replaced && process::exists(self.backend) {
            self.tally.breach(Breach::LeakedProcess, &format!("pid {} outlived {fault:?}", self.backend));
        }
        if !is_replaced && backend != self.backend {
            self.tally.breach(Breach::Misreported, &format!("{fault:?} replaced the backend: {status}"));
        }
        self.backend = backend;
    }
}

fn restart(socket: &Path, models: Vec<String>) -> anyhow::Result<Restarted> {
    Client::connect(Some(socket), 0)?.restart(models)
}

fn pid_in(status: &Value) -> Option<u32> {
    status["backend"]["pid"].as_u64()?.try_into().ok()
}

/// The front's open descriptors, less the one connection that asks.
fn settled_descriptors(server: &Server) -> usize {
    let mut connection = server.connect();
    let is_alone =
        || connection.call(&Call::get("/metrics").key(KEYS[0])).text.contains("\ngavel_connections 1\n");
    wait_until("the other connections to close", is_alone);
    process::descriptors(server.pid()) - 1
}
