//! `--profile`.

use crate::harness::{Server, example, wait_for};

fn of_op(server: &Server, metric: &str, op: &str) -> Option<f64> {
    let name = format!("{metric}{{op=\"{op}\"}} ");
    server.get("/metrics").text.lines().find_map(|line| line.strip_prefix(&name)?.parse().ok())
}

#[test]
fn it_counts_and_times_each_op_of_a_request_and_changes_no_answer() {
    let [profiled, usual] = ["--profile", ""].map(|flags| Server::real("decider").flags(flags).start());
    assert_eq!(profiled.ask(&example()).ok(), usual.ask(&example()).ok());
    // The checkpoint has four recurrent layers and two of attention.
    for (op, layers) in [("delta_rule", 4), ("attention", 2)] {
        let calls = || of_op(&profiled, "gavel_op_calls_total", op);
        let expected = || Some((layers * crate::passes(&profiled)) as f64);
        wait_for(op, || (calls() == expected()).then_some(()));
        assert!(of_op(&profiled, "gavel_op_seconds_total", op).unwrap() > 0.0);
        assert_eq!(of_op(&usual, "gavel_op_calls_total", op), None);
    }
}
