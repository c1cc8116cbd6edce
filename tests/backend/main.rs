//! The real backend's own promises: its structure, its proof of life, its planners and its memory.

mod folders;
#[path = "../harness/mod.rs"]
mod harness;
mod memory;
mod planning;
mod profile;
mod stalls;

use harness::{Server, changed_fixture};

fn passes(server: &Server) -> u64 {
    let metrics = server.get("/metrics").text;
    metrics.lines().find_map(|line| line.strip_prefix("gavel_pass_tokens_count ")?.parse().ok()).unwrap()
}
