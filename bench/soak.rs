//! A bounded soak: steady traffic to the real backend through seeded random kills, freezes and restarts.
//!
//! `cargo bench --bench soak`. It fails unless every request had an outcome, every answer equals the one that an
//! undisturbed server gave, and no process or descriptor leaked.

#[path = "../tests/harness/mod.rs"]
mod harness;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use clap::Parser;
use harness::{Call, Server, about, percentile, process, same_answers, wait_until};
use nix::sys::signal::Signal;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use serde_json::Value;

const BODIES: usize = 199;
const NO_OUTCOME: &str = "no outcome";
const WRONG: &str = "wrong answer";

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 10_000)]
    requests: usize,
    #[arg(long, default_value_t = 100)]
    faults: usize,
    #[arg(long, default_value_t = 8)]
    clients: usize,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// A folder in tests/fixtures, or an absolute path
    #[arg(long, default_value = "decider")]
    model: PathBuf,
    /// A freeze lasts this long before it is noticed
    #[arg(long, default_value = "1s")]
    stall_timeout: String,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

/// Clients take numbers, but none past `allowed`, so that the faults are spread over the whole run.
#[derive(Default)]
struct Pace {
    taken: AtomicUsize,
    allowed: AtomicUsize,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let mut server = Server::real(&args.model).arg("--stall-timeout").arg(&args.stall_timeout).start();
    let case = |n: usize| {
        let request = about(format!("Parcel {n} {}", "is late. ".repeat(n % 7)));
        (Call::ask(&request), server.ask(&request).ok())
    };
    let cases: Vec<_> = (0..BODIES).map(case).collect();
    let descriptors = settled_descriptors(&server);

    let pace = Pace::default();
    let mut outcomes = BTreeMap::<String, usize>::new();
    let (mut recoveries, mut backends) = thread::scope(|scope| {
        let client = || send_requests(&server, &cases, &pace, args.requests);
        let clients: Vec<_> = (0..args.clients).map(|_| scope.spawn(client)).collect();
        let faults = apply_faults(&server, &pace, &args);
        for outcome in clients.into_iter().flat_map(|client| client.join().unwrap()) {
            *outcomes.entry(outcome).or_default() += 1;
        }
        faults
    });

    let leaked_descriptors = settled_descriptors(&server).saturating_sub(descriptors);
    let restarts = server.status()["restarts"].take();
    let extra_children = process::children(server.pid()).len().saturating_sub(1);
    backends.push(server.backend_pid());
    process::signal(server.pid(), Signal::SIGTERM);
    assert!(server.wait_for_exit().success());
    let leaked_processes = extra_children + backends.into_iter().filter(|&pid| process::exists(pid)).count();

    let must_be_zero = [
        ("Requests without an outcome", outcomes.remove(NO_OUTCOME).unwrap_or(0)),
        ("Wrong answers", outcomes.remove(WRONG).unwrap_or(0)),
        ("Leaked processes", leaked_processes),
        ("Leaked descriptors", leaked_descriptors),
    ];
    println!("{} requests, {} faults, {restarts} restarts, seed {}\n", args.requests, args.faults, args.seed);
    println!("| Result | Count |\n|---|---|");
    for (outcome, count) in &outcomes {
        println!("| {outcome} | {count} |");
    }
    for (what, count) in &must_be_zero {
        println!("| {what} | {count} |");
    }
    println!("\n| Fault | Count | Median time to ready, ms | Longest, ms |\n|---|---|---|---|");
    for (fault, times) in &mut recoveries {
        println!(
            "| {fault} | {} | {:.0} | {:.0} |",
            times.len(),
            percentile(times, 50),
            percentile(times, 100)
        );
    }
    if must_be_zero.iter().all(|(_, count)| *count == 0) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Gives each request's outcome. None is retried.
fn send_requests(server: &Server, cases: &[(Call, Value)], pace: &Pace, total: usize) -> Vec<String> {
    let numbers =
        std::iter::repeat_with(|| pace.taken.fetch_add(1, SeqCst)).take_while(|&number| number < total);
    let send = |number: usize| {
        wait_until("the next fault", || number < pace.allowed.load(SeqCst));
        let (call, expected) = &cases[number % cases.len()];
        match server.try_call(call) {
            Err(_) => NO_OUTCOME.into(),
            Ok(reply) if reply.status != 200 => {
                // The client waits as Retry-After would make it, so that the run is not spent on refusals.
                wait_until("readiness", || server.get("/healthz").status == 200);
                format!("{} {}", reply.status, reply.json()["error"]["code"].as_str().unwrap_or_default())
            }
            Ok(reply) if same_answers(&reply.json(), expected) => "200, the right answer".into(),
            Ok(_) => WRONG.into(),
        }
    };
    numbers.map(send).collect()
}

/// Gives the milliseconds from each fault to a new, ready backend, and the backends that were ended.
fn apply_faults(server: &Server, pace: &Pace, args: &Args) -> (BTreeMap<&'static str, Vec<f64>>, Vec<u32>) {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &args.seed.to_le_bytes().repeat(4));
    let mut recoveries = BTreeMap::<_, Vec<_>>::new();
    let mut backends = Vec::new();
    let stretch = args.requests / args.faults.max(1);
    for index in 0..args.faults {
        let backend = server.backend_pid();
        let moment = index * stretch + rng.random_range(stretch / 4..=stretch * 3 / 4);
        pace.allowed.store((index + 1) * stretch, SeqCst);
        while pace.taken.load(SeqCst) < moment {
            thread::sleep(Duration::from_millis(1));
        }
        let (fault, target, signal) = match rng.random_range(0..3) {
            0 => ("kill", backend, Signal::SIGKILL),
            1 => ("freeze", backend, Signal::SIGSTOP),
            _ => ("restart", server.pid(), Signal::SIGHUP),
        };
        let started = Instant::now();
        process::signal(target, signal);
        server.wait_for_status("a new backend", |status| {
            status["backend"]["state"] == "ready" && status["backend"]["pid"] != backend
        });
        recoveries.entry(fault).or_default().push(started.elapsed().as_secs_f64() * 1e3);
        backends.push(backend);
    }
    pace.allowed.store(args.requests, SeqCst);
    (recoveries, backends)
}

/// The front's open descriptors, less the one connection that asks.
fn settled_descriptors(server: &Server) -> usize {
    let mut connection = server.connect();
    let is_alone = || connection.call(&Call::get("/metrics")).text.contains("\ngavel_connections 1\n");
    wait_until("the other connections to close", is_alone);
    process::descriptors(server.pid()) - 1
}
