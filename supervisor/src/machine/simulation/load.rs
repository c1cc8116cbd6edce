//! Overload, long queues and restarts under traffic. Run with `--nocapture` to see the shares.

use gavel_protocol::Code;
use gavel_protocol::link::ShedReason;
use nix::sys::signal::Signal;
use proptest::prelude::Rng;
use proptest::test_runner::TestRng;

use super::site::{Ask, Call, Ending, START_SECONDS, Site, TOKENS_A_SECOND};
use crate::process::Exit;
use crate::queue::Failure;

const SMALL: usize = 80;
const LONG: usize = 1200;
/// So long that one long request more or less moves a share by only 2%.
const TALLY_SECONDS: f64 = 60.0;
/// Each size is as likely as any other of its list.
const MIXES: [&[usize]; 4] =
    [&[SMALL, SMALL, SMALL, 150, 150, 300, 500, LONG], &[SMALL, SMALL, 2000], &[SMALL], &[LONG]];

fn ask(tokens: usize) -> Ask {
    Ask { tokens, ..Ask::default() }
}

fn pick(mix: &[usize], rng: &mut TestRng) -> Ask {
    ask(mix[rng.random_range(0..mix.len())])
}

/// The requests a second that fill the backend.
fn capacity(mix: &[usize]) -> f64 {
    TOKENS_A_SECOND * mix.len() as f64 / mix.iter().sum::<usize>() as f64
}

/// A server that has measured its rate.
fn warm(timeout_seconds: u64) -> Site {
    let mut site = Site::new(7, timeout_seconds);
    for _ in 0..3 {
        site.send(ask(LONG));
        site.drain();
    }
    site.calls.iter().for_each(|call| assert!(call.is_answered()));
    site
}

fn failure(call: &Call) -> Option<&Failure> {
    if let Ending::Failed(failure) = &call.ending { Some(failure) } else { None }
}

/// The share of what the backend can compute in `seconds` that went to the answered among `calls`.
fn share_of_capacity<'a>(calls: impl Iterator<Item = &'a Call>, seconds: f64) -> f64 {
    let tokens: usize = calls.filter(|call| call.is_answered()).map(|call| call.ask.tokens).sum();
    tokens as f64 / (seconds * TOKENS_A_SECOND)
}

/// What became of the calls that ended after the first timeout of an overload.
#[derive(Debug)]
struct Tally {
    share_of_capacity: f64,
    /// Of those that were not answered.
    share_refused_at_once: f64,
    /// The share of capacity that went to the largest requests.
    share_of_largest: f64,
}

fn overload(
    site: &mut Site,
    mix: &[usize],
    times: f64,
    limit: f64,
    patience: impl Fn(&mut TestRng) -> Option<f64>,
) -> Tally {
    let opens = site.seconds() + limit;
    let rate = times * capacity(mix);
    site.arrive(limit + TALLY_SECONDS, rate, |rng| Ask { patience: patience(rng), ..pick(mix, rng) });
    let ended = site.calls.iter().filter(|call| (opens..=site.seconds()).contains(&call.ended));
    let unanswered = ended.clone().filter(|call| !call.is_answered());
    let at_once = unanswered.clone().filter(|call| failure(call).is_some() && call.seconds() < 0.5);
    let largest = ended.clone().filter(|call| Some(&call.ask.tokens) == mix.iter().max());
    let tally = Tally {
        share_of_capacity: share_of_capacity(ended, TALLY_SECONDS),
        share_refused_at_once: at_once.count() as f64 / unanswered.count() as f64,
        share_of_largest: share_of_capacity(largest, TALLY_SECONDS),
    };
    println!("{mix:?}, {times} times, {limit} s: {tally:.2?}");
    tally
}

/// Each mix, at three and at ten times capacity.
fn overloads() -> impl Iterator<Item = (&'static [usize], f64)> {
    MIXES.into_iter().flat_map(|mix| [(mix, 3.0), (mix, 10.0)])
}

#[test]
fn with_the_servers_deadline_most_of_capacity_is_answered_and_most_refusals_come_at_once() {
    for (mix, times) in overloads() {
        for timeout in [3, 4, 6, 10] {
            let tally = overload(&mut Site::new(1, timeout), mix, times, timeout as f64, |_| None);
            assert!(tally.share_of_capacity > 0.9 && tally.share_refused_at_once > 0.7, "{tally:?}");
            assert!(tally.share_of_largest > 0.2, "{tally:?}");
        }
    }
}

#[test]
fn when_only_the_callers_have_a_timeout_most_of_capacity_is_still_answered() {
    let mut tallies = Vec::new();
    for (mix, times) in overloads() {
        for patience in [3.0, 5.0] {
            tallies.push(overload(&mut Site::new(2, 300), mix, times, patience, |_| Some(patience)));
        }
        let mixed = |rng: &mut TestRng| Some(rng.random_range(3.0..12.0));
        tallies.push(overload(&mut Site::new(3, 300), mix, times, 8.0, mixed));
    }
    for tally in tallies {
        assert!(tally.share_of_capacity > 0.8 && tally.share_of_largest > 0.2, "{tally:?}");
    }
}

#[test]
fn a_refusal_gives_the_estimate_and_a_retry_after_that_time_is_answered() {
    let mut site = warm(20);
    let refused = site.send_many(30, ask(LONG))[29];
    site.run_for(0.1);
    let Failure { error, shed, .. } = failure(&site.calls[refused]).unwrap().clone();
    let (reason, retry_after) = shed.unwrap();
    assert_eq!((error.code, reason), (Code::Overloaded, ShedReason::Deadline));
    assert!(error.message.contains("would take about"), "{error}");
    assert!(site.machine.queue().depths()[0].running > 10);

    site.run_for(retry_after.as_secs_f64().ceil());
    let retry = site.send(ask(LONG));
    site.drain();
    assert!(site.calls[retry].is_answered());
    for call in site.calls.iter().filter(|call| !call.is_answered()) {
        assert_eq!(call.passes, 0, "{:?}", failure(call));
    }
}

#[test]
fn a_request_that_is_too_slow_even_alone_is_refused_before_its_first_pass_ends() {
    let mut site = warm(5);
    let huge = site.send(ask(20_000));
    site.drain();
    assert_eq!(failure(&site.calls[huge]).unwrap().error.code, Code::DeadlineExceeded);
    assert_eq!(site.calls[huge].passes, 0);
}

#[test]
fn nothing_is_refused_before_a_speed_has_been_measured() {
    let mut site = Site::new(4, 2);
    site.send_many(100, ask(LONG));
    site.drain();
    assert!(site.calls.iter().all(|call| call.passes >= 2));
}

#[test]
fn patient_callers_are_all_answered_on_a_cold_server_a_warm_one_and_after_impatient_ones() {
    let mut after_hang_ups = warm(120);
    overload(&mut after_hang_ups, MIXES[0], 3.0, 2.0, |_| Some(2.0));
    after_hang_ups.drain();
    for mut site in [Site::new(5, 120), warm(120), after_hang_ups] {
        let first = site.calls.len();
        for _ in 0..256 {
            let ask = pick(MIXES[0], &mut site.rng);
            site.send(ask);
        }
        site.drain();
        assert!(site.calls[first..].iter().all(Call::is_answered));
    }
}

#[test]
fn impatient_callers_with_the_same_key_cost_patient_ones_no_answer() {
    let mut site = warm(300);
    site.send_many(40, ask(LONG));
    let impatient = |rng: &mut TestRng| Ask { patience: rng.random_ratio(9, 10).then_some(1.0), ..ask(LONG) };
    site.arrive(30.0, 5.0, impatient);
    site.drain();
    assert!(site.calls.iter().all(|call| call.is_answered() || call.ask.patience.is_some()));
}

#[test]
fn a_small_request_behind_many_long_ones_takes_two_passes() {
    for (count, timeout) in [(24, 300), (200, 300), (200, 60)] {
        let mut site = warm(timeout);
        site.send_many(count, ask(LONG));
        for _ in 0..20 {
            let pause = site.rng.random_range(0.6..1.2);
            site.run_for(pause);
            site.send(ask(SMALL));
        }
        site.drain();
        for call in &site.calls {
            if call.ask.tokens == SMALL {
                assert!(call.is_answered() && call.passes <= 2, "{} passes behind {count}", call.passes);
            } else {
                assert!(call.is_answered() || timeout == 60);
            }
        }
    }
}

#[test]
fn a_very_long_request_with_little_time_to_spare_does_not_hold_up_a_few_small_ones() {
    let mut site = warm(60);
    site.send(ask(50_000));
    for _ in 0..10 {
        site.run_for(4.0);
        site.send(ask(SMALL));
    }
    site.drain();
    assert!(site.calls.iter().all(Call::is_answered));
    assert!(site.calls.iter().all(|call| call.ask.tokens > SMALL || call.passes <= 2));
}

#[test]
fn small_requests_do_not_wait_for_the_slow_last_passes_of_a_very_long_one() {
    let mut site = warm(300);
    site.send(Ask { slowing: 0.001, ..ask(5000) });
    site.arrive(60.0, 0.3 * capacity(&[SMALL]), |_| ask(SMALL));
    site.drain();
    assert!(site.calls.iter().all(Call::is_answered));
    // One of its last passes can take 2 s.
    assert!(site.calls.iter().all(|call| call.ask.tokens > SMALL || call.seconds() < 2.5));
}

#[test]
fn long_requests_are_answered_among_endless_small_ones() {
    let mut site = warm(600);
    site.arrive(5.0, capacity(&[SMALL]), |_| ask(SMALL));
    let long = site.send_many(4, ask(LONG));
    site.arrive(60.0, capacity(&[SMALL]), |_| ask(SMALL));
    assert!(long.iter().all(|&id| site.calls[id].is_answered()));
}

#[test]
fn requests_that_share_a_long_state_count_it_once() {
    let about = |document| Ask { document: Some(document), ..ask(3000) };
    let mut site = warm(15);
    for document in 0..2 {
        site.send_many(200, about(document));
        site.drain();
    }
    assert!(site.calls.iter().all(Call::is_answered));

    let new_states = (2..12).map(|document| site.send(about(document))).last().unwrap();
    site.run_for(0.1);
    assert!(failure(&site.calls[new_states]).is_some());
}

/// Restarts a server under light traffic, `after` seconds into a request of 20 s. Also gives the time until the swap.
fn restart_beside_a_very_long_request(timeout: u64, after: f64) -> (Site, f64) {
    let mut site = warm(timeout);
    let traffic = |site: &mut Site, seconds| site.arrive(seconds, 0.2 * capacity(&[SMALL]), |_| ask(SMALL));
    site.send(ask(20_000));
    traffic(&mut site, after);
    site.restart();
    let asked = site.seconds();
    while site.spawns == 1 {
        traffic(&mut site, 0.5);
    }
    let until_swap = site.seconds() - asked;
    traffic(&mut site, 5.0);
    site.drain();
    assert!(site.calls.iter().all(Call::is_answered));
    let mut small = site.calls.iter().filter(|call| call.ask.tokens == SMALL);
    assert!(small.all(|call| call.seconds() < 2.0 * START_SECONDS));
    (site, until_swap)
}

#[test]
fn a_restart_replays_a_very_long_request_after_the_grace_and_nobody_else_waits_for_it() {
    let (site, until_swap) = restart_beside_a_very_long_request(300, 10.0);
    assert!(until_swap < 3.1);
    assert_eq!(site.passes_cut_short, 0);
}

#[test]
fn a_restart_waits_for_a_request_that_a_replay_would_make_late_and_serves_meanwhile() {
    let (_, until_swap) = restart_beside_a_very_long_request(45, 20.0);
    assert!(until_swap > 5.0);
}

#[test]
fn after_a_death_under_twelve_long_requests_a_small_one_goes_between_their_replays() {
    for signal in [Signal::SIGKILL, Signal::SIGSEGV] {
        let mut site = warm(300);
        site.send_many(12, ask(LONG));
        site.run_for(0.9);
        site.end_backend(Exit { signal: Some(signal), ..Exit::default() });
        site.run_for(START_SECONDS + 0.1);
        let small = site.send(ask(SMALL));
        site.drain();
        assert!(site.calls.iter().all(Call::is_answered));
        assert!(site.calls[small].passes <= 2);
    }
}

#[test]
fn a_quiet_key_or_model_is_answered_within_three_passes_however_busy_the_other_is() {
    // With the longer timeout the flood fills the queue, and with the shorter it is shed.
    for (mix, timeout) in MIXES.into_iter().flat_map(|mix| [(mix, 5), (mix, 600)]) {
        for quiet in [Ask { key: 1, ..ask(SMALL) }, Ask { model: 1, ..ask(SMALL) }] {
            let mut site = warm(timeout);
            let mut quiet_calls = Vec::new();
            for _ in 0..40 {
                site.arrive(1.0, 30.0 * capacity(mix), |rng| pick(mix, rng));
                quiet_calls.push(site.send(quiet));
            }
            site.run_for(3.0);
            assert!(site.calls.iter().any(|call| failure(call).is_some()), "{mix:?}, {timeout}");
            // Within one key, a long request that would otherwise be late keeps its place.
            let most_passes = if quiet.key == 0 && timeout == 5 { 12 } else { 3 };
            for call in quiet_calls.into_iter().map(|id| &site.calls[id]) {
                let passes = call.passes;
                assert!(call.is_answered() && passes <= most_passes, "{mix:?}, {timeout}: {passes} passes");
            }
        }
    }
}

#[test]
fn two_keys_that_flood_get_equal_shares_whatever_their_callers_and_sizes() {
    for (first, second) in [(0, 0), (1, 2), (2, 3), (3, 2)] {
        for timeout in [8, 300] {
            let mut site = Site::new(6, timeout);
            site.keep_busy(60.0, &[300, 30], |key, rng| {
                pick(MIXES[if key == 0 { first } else { second }], rng)
            });
            for key in [0, 1] {
                let share = share_of_capacity(site.calls.iter().filter(|call| call.ask.key == key), 60.0);
                assert!((0.45..0.55).contains(&share), "mixes {first} and {second}, {timeout} s: {share:.2}");
            }
        }
    }
}

#[test]
fn two_overloaded_models_share_the_backend() {
    let mut site = warm(5);
    let mix = MIXES[0];
    site.arrive(60.0, 10.0 * capacity(mix), |rng| Ask {
        model: usize::from(rng.random_ratio(1, 5)),
        ..pick(mix, rng)
    });
    site.drain();
    for model in [0, 1] {
        let share = share_of_capacity(site.calls.iter().filter(|call| call.ask.model == model), 60.0);
        assert!(share > 0.35, "model {model} got {share:.2} of the capacity");
    }
}
