//! A bounded soak: requests to real servers through seeded random kills, freezes, restarts, swaps and overload.
//!
//! `cargo bench --bench soak`. It fails if a request is lost, answered wrongly or quarantined, if an operator's
//! action fails one, or if a process or a descriptor leaks. Most of a fault's time is waiting, so several servers
//! take their faults side by side.

#[path = "soak/cases.rs"]
mod cases;
#[path = "../tests/harness/mod.rs"]
mod harness;
#[path = "soak/site.rs"]
mod site;
#[path = "soak/tally.rs"]
mod tally;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Instant;

use clap::Parser;

use cases::Cases;
use site::Site;
use tally::{Breach, Tally};

const FAULTS_PER_PROGRESS_LINE: usize = 1000;

#[derive(Parser)]
struct Args {
    #[arg(long, default_value_t = 10_000)]
    faults: usize,
    /// How many servers share the faults
    #[arg(long, default_value_t = 8)]
    servers: u64,
    /// The most requests that are under way when a fault strikes, outside an overload
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u8).range(1..=site::MOST_CLIENTS))]
    clients: u8,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// A folder in tests/fixtures, or an absolute path
    #[arg(long, default_value = "decider")]
    model: PathBuf,
    /// What a swap changes to, and back from
    #[arg(long, default_value = "llama")]
    other_model: PathBuf,
    /// A freeze lasts this long before it is noticed
    #[arg(long, default_value = "1s")]
    stall_timeout: String,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let args = Args::parse();
    let started = Instant::now();
    let cases = Cases::answered_by([&args.model, &args.other_model]);
    let taken = AtomicUsize::new(0);
    let soak = |index| {
        let mut site = Site::start(&args, &cases, index);
        loop {
            let number = taken.fetch_add(1, Ordering::Relaxed);
            if number >= args.faults {
                return site.finish();
            }
            if number > 0 && number.is_multiple_of(FAULTS_PER_PROGRESS_LINE) {
                eprintln!("{number} faults after {} s", started.elapsed().as_secs());
            }
            site.suffer_a_fault();
        }
    };

    let mut total = Tally::default();
    thread::scope(|scope| {
        let sites: Vec<_> = (0..args.servers).map(|index| scope.spawn(move || soak(index))).collect();
        for site in sites {
            match site.join() {
                Ok(tally) => total.merge(tally),
                // The harness panics when it gives up waiting, and has printed the server's log.
                Err(_) => total.breach(Breach::Stuck, "see the panic above"),
            }
        }
    });
    println!("{} servers, seed {}, {} s\n", args.servers, args.seed, started.elapsed().as_secs());
    total.print();
    if total.is_clean() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
