//! The prefix cache: what it spares, what it holds, and that it changes no bit.

mod mixed;

use super::*;
use crate::row::Landmarks;

const MIB: u64 = 1 << 20;
const PASS: usize = 64;
const OPENING: usize = 20;
const QUESTION: usize = 10;
const ANNA: Owner = [1; 32];
const BEN: Owner = [2; 32];

fn roomy() -> EngineLimits {
    EngineLimits { prefix_cache_bytes: 64 * MIB, ..EngineLimits::unbounded(PASS) }
}

fn caching(name: &str, limits: EngineLimits) -> Engine {
    Engine::new(engine(name, PASS).parts, limits)
}

/// The first `length` tokens of state number `topic`, between the fixed opening and a closing bracket.
fn state(topic: u32, length: usize) -> Vec<u32> {
    let words = (0..length as u32).map(|at| (topic * 97 + at * (topic + 1) + at / 300) % 300);
    (300..).take(OPENING).chain(words).chain([499]).collect()
}

/// Makes a row for each question. Those with an even number begin alike.
fn ask(state: &[u32], questions: impl IntoIterator<Item = u32>) -> Vec<Row> {
    let prefix: Arc<[u32]> = state.into();
    let landmarks = Landmarks { opening_end: OPENING, state_end: state.len() };
    let row = |question: u32| {
        let suffix = [400 + question % 2; QUESTION / 2].into_iter().chain([question; QUESTION / 2]).collect();
        Row { landmarks, ..Row::read_at_end(prefix.clone(), suffix, vec![3, 250, 17]) }
    };
    questions.into_iter().map(row).collect()
}

/// Runs one job, and counts the tokens that it computes. Its results must equal those without a cache, bit
/// for bit.
#[track_caller]
fn cost(name: &str, warm: &mut Engine, owner: Owner, rows: &[Row]) -> usize {
    warm.submit_as(owner, 0, vec![tree(rows)]);
    let (logits, tokens) = drain(warm);
    assert_eq!(logits, [run_one(engine(name, 4096), rows)], "{name}");
    tokens
}

#[test]
fn a_new_question_about_a_long_state_computes_only_the_question() {
    for name in VARIED {
        let mut warm = caching(name, roomy());
        let state = state(1, 900);
        assert_eq!(cost(name, &mut warm, ANNA, &ask(&state, [0])), state.len() + QUESTION);
        assert_eq!(cost(name, &mut warm, ANNA, &ask(&state, [1])), QUESTION);
        let many = ask(&state, 0..30);
        assert_eq!(cost(name, &mut warm, ANNA, &many), tree(&many).token_count() - state.len());
    }
}

#[test]
fn a_conversation_computes_only_its_new_turn_and_holds_its_positions_once() {
    for name in VARIED {
        let mut warm = caching(name, roomy());
        cost(name, &mut warm, ANNA, &ask(&state(1, 1200), [0]));
        let first_bytes = warm.prefix_cache_bytes();
        for length in [1280, 1360, 1440] {
            let tokens = cost(name, &mut warm, ANNA, &ask(&state(1, length), [0]));
            assert!(tokens <= 80 + 16 + QUESTION, "{name}: {tokens}");
        }
        assert!(warm.prefix_cache_bytes() < 2 * first_bytes, "{name}");
    }
}

#[test]
fn the_fixed_opening_is_computed_once_however_short_the_states_are() {
    for name in VARIED {
        let mut warm = caching(name, roomy());
        cost(name, &mut warm, ANNA, &ask(&state(1, 5), [0]));
        assert_eq!(cost(name, &mut warm, ANNA, &ask(&state(2, 5), [0])), 6 + QUESTION, "{name}");
    }
}

#[test]
fn a_text_that_many_states_begin_with_is_found_by_the_third() {
    for name in VARIED {
        let mut warm = caching(name, roomy());
        let with_policy = |topic| [&state(9, 300)[..], &state(topic, 100)[OPENING..]].concat();
        let costs = [1, 2, 3].map(|topic| cost(name, &mut warm, ANNA, &ask(&with_policy(topic), [0])));
        assert!(costs[2] <= 101 + 16 + QUESTION, "{name}: {costs:?}");
    }
}

#[test]
fn a_block_is_reused_whole_or_not_at_all() {
    let mut warm = caching("d3", roomy());
    let rows = |length, question| in_blocks(ask(&state(1, length), [question]), OPENING + length);
    cost("d3", &mut warm, ANNA, &rows(200, 0));
    assert_eq!(cost("d3", &mut warm, ANNA, &rows(200, 1)), 1 + QUESTION);
    assert_eq!(cost("d3", &mut warm, ANNA, &rows(300, 1)), OPENING + 301 + QUESTION);
    assert_eq!(cost("d3", &mut warm, ANNA, &ask(&state(1, 200), [0])), OPENING + 201 + QUESTION);
}

#[test]
fn owners_and_parts_share_nothing_and_a_job_without_an_owner_leaves_nothing() {
    let rows = ask(&state(1, 600), [0]);
    let whole = tree(&rows).token_count();
    let mut warm = caching("decider", roomy());
    warm.submit(0, vec![tree(&rows)]);
    drain(&mut warm);
    assert_eq!(warm.prefix_cache_bytes(), 0);
    let costs = [ANNA, BEN, ANNA, BEN].map(|owner| cost("decider", &mut warm, owner, &rows));
    assert_eq!(costs, [whole, whole, QUESTION, QUESTION]);

    let names = ["decider", "intern"];
    let mut ensemble =
        Engine::new(names.into_iter().flat_map(|name| engine(name, PASS).parts).collect(), roomy());
    for cached in [0, 2 * (whole - QUESTION)] {
        ensemble.submit_as(ANNA, 0, vec![tree(&rows), tree(&rows)]);
        let last = std::iter::repeat_with(|| ensemble.step().unwrap()).find(|step| !step.finished.is_empty());
        let Step { finished, cached_tokens, .. } = last.unwrap();
        assert_eq!(finished[0].1, names.map(|name| run_one(engine(name, PASS), &rows)));
        assert_eq!(cached_tokens, [cached]);
    }
}

#[test]
fn requests_that_arrive_together_compute_their_state_once() {
    for name in VARIED {
        let mut warm = caching(name, roomy());
        let state = state(1, 600);
        for question in 0..4 {
            warm.submit_as(ANNA, question as usize, vec![tree(&ask(&state, [question]))]);
        }
        warm.next_pass();
        let expected = state.len() + 4 * QUESTION;
        assert_eq!(warm.schedulable().iter().map(|job| job.tokens_left).sum::<usize>(), expected, "{name}");
        assert_eq!(drain(&mut warm).1, expected, "{name}");
    }
}

#[test]
fn a_cached_job_behind_a_long_one_finishes_in_the_next_pass() {
    let mut warm = caching("decider", roomy());
    cost("decider", &mut warm, ANNA, &ask(&state(1, 600), [0]));
    warm.submit_as(ANNA, 1, vec![tree(&ask(&state(2, 400), [0]))]);
    warm.step().unwrap();
    warm.submit_as(ANNA, 2, vec![tree(&ask(&state(1, 600), [1]))]);
    assert_eq!(warm.schedulable().last().unwrap().tokens_left, QUESTION);
    assert_eq!(warm.step().unwrap().finished[0].0, 2);
}

#[test]
fn a_retry_goes_on_from_where_the_cancelled_request_got_to() {
    for name in VARIED {
        let mut warm = caching(name, roomy());
        let rows = ask(&state(1, 600), [0]);
        warm.submit_as(ANNA, 0, vec![tree(&rows)]);
        let done: usize = (0..3).map(|_| warm.step().unwrap().tokens).sum();
        warm.cancel(|_| true).unwrap();
        assert_eq!(cost(name, &mut warm, ANNA, &rows), tree(&rows).token_count() - done, "{name}");
    }
}

#[test]
fn the_state_that_was_used_longest_ago_is_forgotten_first() {
    for name in VARIED {
        let about = |topic| ask(&state(topic, 600), [0]);
        let mut measured = caching(name, roomy());
        cost(name, &mut measured, ANNA, &about(1));
        cost(name, &mut measured, ANNA, &about(2));
        let limits = EngineLimits { prefix_cache_bytes: measured.prefix_cache_bytes() * 21 / 20, ..roomy() };
        let mut warm = caching(name, limits);
        let hits = [1, 2, 1, 3, 1, 2].map(|topic| cost(name, &mut warm, ANNA, &about(topic)) < 100);
        assert_eq!(hits, [false, false, true, false, true, false], "{name}");
    }
}

#[test]
fn a_state_in_steady_use_can_still_grow_after_others_have_filled_the_cache() {
    let mut warm = caching("decider", EngineLimits { prefix_cache_bytes: 2 * MIB, ..roomy() });
    for topic in 2..8 {
        cost("decider", &mut warm, ANNA, &ask(&state(1, 600), [topic]));
        cost("decider", &mut warm, ANNA, &ask(&state(topic, 600), [0]));
    }
    assert!(cost("decider", &mut warm, ANNA, &ask(&state(2, 600), [0])) > 600);
    assert_eq!(cost("decider", &mut warm, ANNA, &ask(&state(1, 680), [0])), 80 + 16 + QUESTION);
}

#[test]
fn a_state_too_large_for_the_cache_is_kept_in_part() {
    for name in VARIED {
        let rows = ask(&state(1, 900), [0]);
        let footprint = engine(name, PASS).parts[0].footprint;
        let prefix_cache_bytes = footprint.positions_bytes(500) + footprint.point_bytes(500) + 4096;
        let mut warm = caching(name, EngineLimits { prefix_cache_bytes, ..roomy() });
        let whole = cost(name, &mut warm, ANNA, &rows);
        assert!((500..550).contains(&(whole - cost(name, &mut warm, ANNA, &rows))), "{name}");
    }
}

#[test]
fn the_cache_gives_its_memory_to_a_job_that_needs_it() {
    let large = ask(&state(2, 1500), [0]);
    let jobs_bytes = engine("decider", PASS).parts[0].footprint.job(tree(&large).extent()).bytes;
    let mut warm = caching("decider", EngineLimits { jobs_bytes, ..roomy() });
    cost("decider", &mut warm, ANNA, &ask(&state(1, 200), [0]));
    assert!(warm.prefix_cache_bytes() > 0);
    warm.submit_as(ANNA, 0, vec![tree(&large)]);
    assert_eq!(warm.step().unwrap().tokens, PASS);
    assert_eq!(warm.prefix_cache_bytes(), 0);
    assert_eq!(drain(&mut warm).0, [run_one(engine("decider", PASS), &large)]);
}

#[test]
fn the_cuda_kernels_resume_from_the_cache_with_the_same_bits() {
    for name in VARIED {
        let (on_shim, _) = shim(name, PASS);
        let mut warm = Engine::new(on_shim.parts, roomy());
        let jobs = [ask(&state(1, 90), [0]), ask(&state(1, 90), [1]), ask(&state(1, 160), [2, 3])];
        for (number, rows) in jobs.iter().enumerate() {
            warm.submit_as(ANNA, 0, vec![tree(rows)]);
            let (logits, tokens) = drain(&mut warm);
            assert_eq!(logits[0], run_one(shim(name, 4096).0, rows), "{name}");
            assert_eq!(tokens + 90 < tree(rows).token_count(), number > 0, "{name}");
        }
    }
}
