//! What the front costs: time and throughput with a backend that does nothing, and memory under large bodies.
//!
//! `cargo bench --bench front`. The round trip includes the client, the loopback, the link and the scripted
//! backend, so it is an upper bound on what the front adds. The front logs each request, as by default.

#[path = "../tests/harness/mod.rs"]
mod harness;

use std::collections::BTreeMap;
use std::time::Instant;

use clap::Parser;
use harness::{Call, Server, about, example, heavy_bodies, percentile, process, send_at_once};

#[derive(Parser)]
struct Args {
    /// Requests in each timing
    #[arg(long, default_value_t = 20_000)]
    requests: usize,
    /// Connections in the throughput timing
    #[arg(long, default_value_t = 16)]
    connections: usize,
    /// Bodies of 16 MiB sent at once
    #[arg(long, default_value_t = 50)]
    bodies: usize,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let args = Args::parse();
    println!(
        "| Request | Median, ms | 99th percentile, ms | Requests/s on {} connections |",
        args.connections
    );
    println!("|---|---|---|---|");
    for (name, call) in
        [("The example", Call::ask(&example())), ("9 questions, 4 KB, zstd", as_an_sdk_sends())]
    {
        let server = Server::scripted().start();
        let bytes = call.to_bytes();
        server.remove("model/journal");
        assert!(server.run("restart").status.success(), "the backend restarts without its journal");
        round_trips(&server, &bytes, args.requests / 10);
        let mut times = round_trips(&server, &bytes, args.requests);
        let median = percentile(&mut times, 50);
        let tail = percentile(&mut times, 99);
        println!("| {name} | {median:.3} | {tail:.3} | {:.0} |", throughput(&server, &bytes, &args));
    }

    println!(
        "\n| {} bodies of 16 MiB at once | Replies | The front's peak, MiB |\n|---|---|---|",
        args.bodies
    );
    for (name, call) in heavy_bodies() {
        let server = Server::scripted().start();
        let mut replies = BTreeMap::<u16, usize>::new();
        for reply in send_at_once(&server, &call, args.bodies) {
            *replies.entry(reply.status).or_default() += 1;
        }
        let replies: Vec<_> = replies.iter().map(|(status, count)| format!("{count} × {status}")).collect();
        println!("| {name} | {} | {} |", replies.join(", "), process::bytes(server.pid(), "VmHWM") >> 20);
    }
}

fn as_an_sdk_sends() -> Call {
    let mut request = about((0..110).map(|n| format!("Parcel {n} arrived a day late. ")).collect::<String>());
    let questions = request["questions"].as_object().unwrap();
    let copies = |copy| questions.iter().map(move |(id, question)| (format!("{id}{copy}"), question.clone()));
    request["questions"] = (0..3).flat_map(copies).collect();
    let compressed = zstd::bulk::compress(request.to_string().as_bytes(), 3).unwrap();
    Call::post("/v1/systemone", compressed).header("content-encoding", "zstd")
}

/// Milliseconds, one request at a time.
fn round_trips(server: &Server, request: &[u8], count: usize) -> Vec<f64> {
    let mut connection = server.connect();
    let round_trip = |_| {
        let started = Instant::now();
        connection.write(request).unwrap();
        assert_eq!(connection.reply().status, 200);
        started.elapsed().as_secs_f64() * 1e3
    };
    (0..count).map(round_trip).collect()
}

/// One thread keeps a request open on each connection, which leaves most of the CPU to the server.
fn throughput(server: &Server, request: &[u8], args: &Args) -> f64 {
    let mut connections: Vec<_> = (0..args.connections).map(|_| server.connect()).collect();
    let started = Instant::now();
    for turn in 0..args.requests + args.connections {
        let connection = &mut connections[turn % args.connections];
        if turn >= args.connections {
            assert_eq!(connection.reply().status, 200);
        }
        if turn < args.requests {
            connection.write(request).unwrap();
        }
    }
    args.requests as f64 / started.elapsed().as_secs_f64()
}
