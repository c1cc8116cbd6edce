//! Seeded random schedules, with the invariants checked at every step, and a few fixed ones.

use std::collections::BTreeSet;
use std::time::Duration;

use gavel_protocol::link::Phase;

use super::world::{STALL, World};
use crate::machine::Event;
use crate::process::{MIN_COMPILING_PATIENCE, MIN_START_PATIENCE, REAP_TIMEOUT};
use crate::queue::STRIKE_LIFETIME;

const SCHEDULES: u64 = 10_000;
const STEPS: usize = 150;

#[test]
fn ten_thousand_random_schedules_keep_every_invariant() {
    let mut seen = BTreeSet::new();
    for seed in 0..SCHEDULES {
        let mut world = World::new(seed);
        // A third of the schedules have no faults, and then nothing may cause a restart.
        let faults = [0, 4, 25][seed as usize % 3];
        for _ in 0..STEPS {
            world.random_step(faults);
        }
        world.wind_down();
        assert!(
            faults > 0 || world.seen.is_disjoint(&["Crash", "Stall", "Protocol"].map(String::from).into())
        );
        seen.append(&mut world.seen);
    }
    let expected = "Crash DeadlineExceeded EngineUnavailable FailedStart Oom Operator Overloaded Protocol Quarantined \
                    Stall TooLong answered gave-up replayed restart-failed restarted shed stopped";
    assert_eq!(Vec::from_iter(seen).join(" "), expected, "the schedules must reach every kind of ending");
}

#[test]
fn backoff_is_nothing_then_half_a_second_doubling_to_thirty_and_an_answer_resets_it() {
    let mut world = World::new(0);
    let mut waits = Vec::new();
    for death in 0..10 {
        world.start_backend();
        if death == 9 {
            world.submit(0);
            world.backend_step();
            world.backend_step();
        }
        let died = world.now;
        world.exit();
        while world.backend.is_none() {
            world.next_timer();
        }
        waits.push((world.now - died).as_millis());
    }
    assert_eq!(waits, [0, 500, 1000, 2000, 4000, 8000, 16000, 30000, 30000, 0]);
}

#[test]
fn a_timer_that_comes_very_late_starts_the_stall_clock_again() {
    let mut world = World::new(0);
    world.start_backend();
    world.submit(0);
    world.now += 3 * STALL;
    world.tell(Event::Timer);
    assert_eq!((world.callers.len(), world.machine.next_timer()), (1, Some(world.now + STALL)));
}

#[test]
fn a_quarantine_ends_after_ten_minutes() {
    let mut world = World::new(0);
    for _ in 0..2 {
        world.start_backend();
        world.submit(1);
        world.backend_step();
        world.exit();
    }
    let convicted = world.now;
    world.start_backend();
    while world.callers.is_empty() {
        world.next_timer();
        world.backend_step();
        world.submit(1);
    }
    assert!((STRIKE_LIFETIME..STRIKE_LIFETIME + STALL).contains(&(world.now - convicted)));
}

#[test]
fn a_backend_that_cannot_be_reaped_ends_the_server_and_is_never_doubled() {
    let mut world = World::new(0);
    world.start_backend();
    let frozen = world.now;
    while world.ending.is_none() {
        world.next_timer();
    }
    assert!(world.ending.as_ref().unwrap().as_ref().is_err_and(|message| message.contains("after SIGKILL")));
    assert_eq!(world.now - frozen, STALL / 2 + STALL + REAP_TIMEOUT);
}

#[test]
fn the_time_until_ready_counts_the_backoff_and_the_load_but_not_the_first_download() {
    let mut world = World::new(0);
    world.backend_step();
    world.spend_on(Phase::Downloading, 15);
    world.spend_on(Phase::Loading, 2);
    world.backend_step();
    world.exit();
    assert_eq!(world.machine.ready_at(), Some(world.now + Duration::from_secs(2)));

    world.backend_step();
    world.spend_on(Phase::Loading, 1);
    assert_eq!(world.machine.ready_at(), Some(world.now + Duration::from_secs(1)));
    world.exit();
    assert_eq!(world.machine.ready_at(), Some(world.now + Duration::from_millis(2500)));
}

#[test]
fn a_driver_that_compiles_in_silence_is_no_stall_until_it_has_had_five_minutes() {
    for (phase, patience) in
        [(Phase::Compiling, MIN_COMPILING_PATIENCE), (Phase::Loading, MIN_START_PATIENCE)]
    {
        let mut world = World::new(0);
        world.backend_step();
        let began = world.now;
        world.spend_on(phase, 1);
        assert_eq!(world.machine.next_timer(), Some(began + patience), "{phase:?}");
    }
}
