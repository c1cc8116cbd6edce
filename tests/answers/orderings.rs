//! `orderings`, against the same server's answers to each order sent as a request of its own.

use serde_json::{Value, json};

use crate::cases::{Checkpoint, LAYOUTS, assert_close, normalised, numbers};
use crate::harness::example;

/// The example, with one option of `route` for each letter.
fn request(order: &str, orderings: usize) -> Value {
    let mut request = example();
    let options = order.chars().map(|name| (name.to_string(), json!(format!("Team {name}"))));
    request["questions"]["route"]["criteria"] = Value::from_iter(options);
    request["orderings"] = orderings.into();
    request
}

#[test]
fn log_probabilities_are_averaged_by_name_over_the_distinct_orders() {
    let cases: [(usize, &[&str]); 4] = [
        (1, &["abc"]),
        (16, &["ab", "ba"]),
        (3, &["abcde", "edcba", "cdeab"]),
        (16, &["abc", "cba", "bca", "acb", "cab", "bac"]),
    ];
    for variant in LAYOUTS.into_iter().chain(["laya", "kev"]) {
        let checkpoint = Checkpoint::variant(variant);
        let server = checkpoint.serve().start();
        for (orderings, orders) in cases {
            let answers = |order, orderings| server.ask(&request(order, orderings)).ok()["answers"].clone();
            let mixed = answers(orders[0], orderings);
            let each = Vec::from_iter(orders.iter().map(|order| answers(order, 1)));
            let geometric_mean = |name: char| {
                let of_each =
                    each.iter().map(|one| one["route"]["probabilities"][name.to_string()].as_f64().unwrap());
                of_each.product::<f64>().powf(1.0 / orders.len() as f64)
            };
            let what = format!("{variant} {orders:?}");
            let expected = normalised(orders[0].chars().map(geometric_mean));
            assert_close(&numbers(&mixed["route"]["probabilities"]), &expected, 1e-12, &what);
            let agreeing =
                each.iter().filter(|one| one["route"]["choice"] == mixed["route"]["choice"]).count();
            assert_eq!(mixed["route"]["x_agreement"], agreeing as f64 / orders.len() as f64, "{what}");
            for other in ["urgent", "satisfaction"] {
                assert_eq!(mixed[other], each[0][other], "{what}");
            }
        }
        assert_eq!(server.ask(&example()).ok()["answers"]["route"].get("x_agreement"), None);
    }
}

#[test]
fn with_two_orderings_reversing_the_options_changes_not_one_bit() {
    for variant in LAYOUTS.into_iter().chain(["d3-prefix"]) {
        let checkpoint = Checkpoint::variant(variant);
        let server = checkpoint.serve().start();
        for order in ["ab", "abcde", "abcdefghijklm"] {
            let route = |order: &str, orderings| {
                server.ask(&request(order, orderings)).ok()["answers"]["route"].clone()
            };
            let reversed = String::from_iter(order.chars().rev());
            // Objects are equal whatever the order of their keys.
            assert_eq!(route(order, 2), route(&reversed, 2), "{variant}");
            assert_ne!(route(order, 1), route(&reversed, 1), "{variant}");
        }
    }
}
