//! Seeded mixes of hits, evictions, cancellations and neighbours, in little memory and in much.

use super::*;

/// A request among a few growing states, and what happens before the next.
#[derive(Clone, Debug)]
struct Arrival {
    owner: Owner,
    rows: Vec<Row>,
    passes: usize,
    is_cancelled: bool,
}

fn arrival() -> impl Strategy<Value = Arrival> {
    let owner = prop_oneof![5 => Just(ANNA), 1 => Just(BEN)];
    let length = prop::sample::select(&[0, 30, 100, 100, 180, 180, 260, 600]);
    let questions = prop::collection::vec(0..40u32, 1..10);
    let request = (0..2u32, length, questions, prop::bool::weighted(0.2));
    let passes = prop_oneof![0..4usize, Just(100)];
    (owner, request, passes, prop::bool::weighted(0.15)).prop_map(|(owner, request, passes, is_cancelled)| {
        let (topic, length, questions, has_blocks) = request;
        let rows = ask(&state(topic, length), questions);
        let rows = if has_blocks { in_blocks(rows, OPENING + length) } else { rows };
        Arrival { owner, rows, passes, is_cancelled }
    })
}

/// Runs a pass, if there is any job, and checks that jobs and the cache keep to their memory.
fn checked_step(engine: &mut Engine, limits: EngineLimits) -> Vec<(usize, Vec<Logits>)> {
    let Some(pass) = engine.next_pass() else { return Vec::new() };
    let cache_bytes = engine.prefix_cache_bytes();
    let finished = engine.run(&pass).unwrap().finished;
    let mut held = 0;
    for task in engine.jobs.iter().map(|job| &job.task).filter(|task| task.has_begun) {
        let allowed = task.memory.bytes + task.reuse.as_ref().map_or(0, |reuse| reuse.saving_bytes());
        assert!(task.past.bytes() <= allowed);
        held += allowed;
    }
    assert!(cache_bytes == 0 || cache_bytes + held <= limits.jobs_bytes);
    assert!(engine.prefix_cache_bytes() <= limits.prefix_cache_bytes);
    finished
}

/// Gives the jobs that finish, which are all that are not cancelled first.
fn play(mut engine: Engine, limits: EngineLimits, arrivals: &[Arrival]) -> Vec<(usize, Vec<Logits>)> {
    let mut finished = Vec::new();
    let mut cancelled = 0;
    for (number, arrival) in arrivals.iter().enumerate() {
        engine.submit_as(arrival.owner, number, vec![tree(&arrival.rows)]);
        for _ in 0..arrival.passes {
            finished.extend(checked_step(&mut engine, limits));
        }
        cancelled += engine.cancel(|&ticket| ticket == number && arrival.is_cancelled).unwrap().len();
    }
    while !engine.is_idle() {
        finished.extend(checked_step(&mut engine, limits));
    }
    assert_eq!(finished.len() + cancelled, arrivals.len());
    finished
}

proptest! {
    #![proptest_config(Config { cases: 24, rng_seed: RngSeed::Fixed(12), failure_persistence: None, ..Config::default() })]

    #[test]
    fn hits_evictions_cancellations_and_neighbours_change_no_bit(
        name in prop::sample::select(&VARIED),
        arrivals in prop::collection::vec(arrival(), 4..10),
        pass_tokens in 16..300usize,
        prefix_cache_bytes in prop_oneof![10_000..MIB, Just(64 * MIB)],
        spare_bytes in prop_oneof![0..MIB, Just(64 * MIB)],
    ) {
        let footprint = engine(name, PASS).parts[0].footprint;
        let needs = arrivals.iter().map(|arrival| footprint.job(tree(&arrival.rows).extent()).bytes);
        let limits = EngineLimits { pass_tokens, jobs_bytes: needs.max().unwrap() + spare_bytes, prefix_cache_bytes };
        for precision in Precision::ALL {
            let warm = Engine::new(engine_at(precision, name, PASS).parts, limits);
            for (number, logits) in play(warm, limits, &arrivals) {
                let cold = run_one(engine_at(precision, name, 4096), &arrivals[number].rows);
                prop_assert_eq!(logits, [cold], "{:?}", precision);
            }
        }
    }
}
