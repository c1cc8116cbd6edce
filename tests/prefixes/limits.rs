//! Whose prefixes are kept, and in how much memory.

use crate::harness::{Call, Server, assert_contains, assert_same_answers, fixture, under_smallest_cap};
use crate::{computed_share, computed_tokens, measure, question_about, text};

#[test]
fn a_key_gets_no_hit_from_another_keys_request() {
    let launch = Server::real("decider").key("annas-key").file("keys", "bens-key\n");
    let server = launch.flags("--api-key-file keys").start();
    let request = question_about(&text(1, 60), 0);
    let keys = ["annas-key", "bens-key", "annas-key", "bens-key"];
    let is_cold = keys.map(|key| computed_share(&server, &Call::ask(&request).key(key)) == 1.0);
    assert_eq!(is_cold, [true, true, false, false]);
}

#[test]
fn a_cache_of_0_keeps_nothing() {
    let server = Server::real("decider").flags("--prefix-cache 0").start();
    let call = Call::ask(&question_about(&text(1, 60), 0));
    assert_eq!([computed_share(&server, &call), computed_share(&server, &call)], [1.0, 1.0]);
}

#[test]
fn an_evicted_state_is_computed_again_to_the_same_bits() {
    let server = Server::real("decider").flags("--prefix-cache 2MiB").start();
    let call = |topic| Call::ask(&question_about(&text(topic, 60), 0));
    let (first, cold) = measure(&server, &call(1));
    assert!(computed_share(&server, &call(1)) < 0.1);
    for topic in 2..8 {
        server.call(&call(topic)).ok();
    }
    let (again, evicted) = measure(&server, &call(1));
    assert!(evicted > 0.9 * cold, "{evicted} of {cold}");
    assert_same_answers(&first, &again);
}

#[test]
fn questions_that_are_sent_together_compute_their_state_once() {
    let server = Server::real("decider").start();
    let state = text(1, 200);
    let callers = [0, 1, 2, 3].map(|number| server.begin(&Call::ask(&question_about(&state, number))));
    let tokens = callers.map(|mut caller| caller.reply().ok()["usage"]["input_tokens"].as_f64().unwrap());
    assert!(computed_tokens(&server) < 1.1 * tokens[0]);
}

#[test]
fn under_a_tight_cap_a_full_cache_kills_nothing() {
    for (model, extra) in [("decider", 0), ("decider", 24 << 20), ("knowline", 12 << 20), ("llama", 12 << 20)]
    {
        let server = under_smallest_cap(&fixture(model), "--max-tokens 4096 --prefix-cache 1GiB", extra);
        assert_contains(&server.log(), "--prefix-cache is 1.0 GiB, but");
        for round in 0..4 {
            // Short states fill the cache, and long ones then need its memory.
            let count = if round % 2 == 0 { 40 } else { 200 };
            let request = |number: usize| question_about(&text(10 * round + number % 6, count), number);
            let callers = Vec::from_iter((0..8).map(|number| server.begin(&Call::ask(&request(number)))));
            for mut caller in callers {
                caller.reply().ok();
            }
        }
        server.wait_for_recovery(&[]);
    }
}
