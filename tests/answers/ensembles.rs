//! An ensemble's answer is the mean of its parts' own, as the references give them.

use serde_json::json;
use tempfile::TempDir;

use crate::cases::{assert_close, cases, probabilities};
use crate::harness::{Server, copy_to, example, fixture};

fn check(server: &Server, [first, second]: [&str; 2], layout: &str) {
    let health = server.get("/health").ok();
    let names = [0, 1].map(|part| health["parts"][part]["model"].as_str().unwrap());
    assert_eq!((&health["model"], &health["layout"]), (&json!(names.join("+")), &json!(layout)));
    for (case, other) in cases(first).into_iter().zip(cases(second)) {
        let reply = server.post("/v1/systemone", case.body);
        let (Some(one), Some(other)) = (case.expected, other.expected) else {
            reply.error(422, "invalid_request");
            continue;
        };
        let reply = reply.ok();
        let pairs = one.probabilities.concat().into_iter().zip(other.probabilities.concat());
        let mean: Vec<_> = pairs.map(|(one, other)| (one + other) / 2.0).collect();
        assert_close(&probabilities(&reply).concat(), &mean, 3e-4, &case.origin);
        assert_eq!(reply["usage"]["input_tokens"], one.input_tokens + other.input_tokens);
        assert_eq!(reply["model"], health["model"]);
    }
}

#[test]
fn two_models_are_averaged_and_held_to_the_narrower_limits() {
    let server =
        Server::real("").arg("--model").arg(fixture("decider")).arg("--model").arg(fixture("intern")).start();
    check(&server, ["decider", "intern"], "decider+intern");
    let limits = &server.get("/health").ok()["limits"];
    assert_eq!(
        json!([limits["max_questions"], limits["max_options"], limits["max_tokens"]]),
        json!([16, 62, 8192])
    );
    // One part's fits would not describe the mean.
    assert_eq!(server.ask(&example()).ok()["answers"]["satisfaction"].get("level_fit"), None);
}

#[test]
fn a_folder_with_part_g_and_part_q_is_read_as_reax() {
    let folder = TempDir::new().unwrap();
    copy_to("knowline", &folder.path().join("part-g"));
    copy_to("d3", &folder.path().join("part-q"));
    // The part's place says as much as these files, whose temperature is REAX's default.
    for file in ["part-g/temperatures.json", "part-g/knowline_layout.py"] {
        std::fs::remove_file(folder.path().join(file)).unwrap();
    }
    check(&Server::real(folder.path()).start(), ["knowline", "d3-header"], "knowline+d3");
}
