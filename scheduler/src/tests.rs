//! The order of work, in passes. The supervisor's simulation tests it in time, under deadlines and overload.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;

const PASS: usize = 256;
const MEMORY: u64 = 8000;

/// A backend without deadlines. A job holds a byte for each of its tokens.
struct World {
    scheduler: Scheduler,
    jobs: Vec<Job>,
    submitted: u64,
    now: Instant,
    /// By key.
    tokens_served: [usize; 3],
}

impl World {
    fn new() -> Self {
        let scheduler = Scheduler::new(PASS, MEMORY, 2);
        Self { scheduler, jobs: Vec::new(), submitted: 0, now: Instant::now(), tokens_served: [0; 3] }
    }

    fn submit(&mut self, key: u8, model: usize, tokens: usize) -> u64 {
        self.submitted += 1;
        let (id, timeout) = (self.submitted, Duration::MAX);
        self.jobs.push(Job {
            terms: Terms { id, owner: [key; 32], arrived: self.now, timeout, is_suspect: false },
            model,
            tokens_done: 0,
            tokens_left: tokens,
            tokens_ready: tokens,
            bytes: tokens as u64,
            holds_memory: false,
        });
        id
    }

    /// Runs one pass, checks what must hold of every pass, and gives the jobs that it finished.
    fn pass(&mut self) -> Vec<u64> {
        let pass = self.scheduler.next_pass(&self.jobs, self.now).expect("any job makes a pass");
        let tokens: usize = pass.tokens.iter().sum();
        assert!(tokens <= PASS);
        let took = Duration::from_millis(tokens as u64);
        self.now += took;
        self.scheduler.finish_pass(&self.jobs, &pass, took, self.now);
        for (job, own) in self.jobs.iter_mut().zip(pass.tokens).filter(|(_, own)| *own > 0) {
            assert!(job.model == pass.model && (own == tokens || !job.terms.is_suspect));
            job.tokens_done += own;
            job.tokens_left -= own;
            job.tokens_ready -= own;
            job.holds_memory = true;
            self.tokens_served[usize::from(job.terms.owner[0])] += own;
        }
        let finished = self.jobs.extract_if(.., |job| job.tokens_left == 0).map(|job| job.terms.id).collect();
        let held: u64 = self.jobs.iter().filter(|job| job.holds_memory).map(|job| job.bytes).sum();
        assert!(held <= MEMORY, "{held} bytes are held");
        finished
    }
}

#[test]
fn a_short_job_behind_long_ones_finishes_in_the_next_pass_whatever_its_key_or_model() {
    for (passes, key, model) in (0..30).flat_map(|passes| [(passes, 0, 0), (passes, 1, 0), (passes, 0, 1)]) {
        let mut world = World::new();
        for _ in 0..5 {
            world.submit(0, 0, 3000);
        }
        for _ in 0..passes {
            world.pass();
        }
        let short = world.submit(key, model, 100);
        assert!(world.pass().contains(&short), "key {key} and model {model}, after {passes} passes");
    }
}

#[test]
fn long_jobs_of_one_size_finish_one_after_another() {
    let mut world = World::new();
    for job in [(); 3].map(|()| world.submit(0, 0, 10 * PASS)) {
        assert_eq!([(); 10].map(|()| world.pass()).concat(), [job]);
    }
}

#[test]
fn a_stream_of_shorter_jobs_takes_only_its_share_from_a_longer_one() {
    for (shorter, longer) in [(1, PASS), (100, 30 * PASS), (2 * PASS, 30 * PASS)] {
        let mut world = World::new();
        let long = world.submit(0, 0, longer);
        while world.jobs.iter().any(|job| job.terms.id == long) {
            while world.jobs.len() < 300 {
                world.submit(0, 0, shorter);
            }
            world.pass();
        }
        assert!(world.tokens_served[0] <= 2 * longer + 4 * PASS, "beside jobs of {shorter} tokens");
    }
}

#[test]
fn a_key_whose_jobs_fit_into_anothers_passes_gets_no_more_than_its_share() {
    let mut world = World::new();
    for _ in 0..1000 {
        for (key, tokens, callers) in [(0, 10, 1), (1, 60, 20), (2, 3000, 2)] {
            while world.jobs.iter().filter(|job| job.terms.owner[0] == key).count() < callers {
                world.submit(key, 0, tokens);
            }
        }
        world.pass();
    }
    assert!(world.tokens_served[1].abs_diff(world.tokens_served[2]) < 4 * PASS, "{:?}", world.tokens_served);
}

proptest! {
    #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

    #[test]
    fn every_job_finishes_and_no_pass_overruns_its_tokens_or_the_memory_or_gives_a_suspect_company(
        arrivals in prop::collection::vec((0..3u8, 0..2usize, prop_oneof![1..300usize, 1..8000usize], 0..4usize), 1..40),
    ) {
        let mut world = World::new();
        let mut finished = 0;
        for &(key, model, tokens, passes) in &arrivals {
            world.submit(key, model, tokens);
            world.jobs.last_mut().unwrap().terms.is_suspect = tokens.is_multiple_of(7);
            for _ in 0..passes {
                if !world.jobs.is_empty() {
                    finished += world.pass().len();
                }
            }
        }
        while !world.jobs.is_empty() {
            finished += world.pass().len();
        }
        prop_assert_eq!(finished, arrivals.len());
    }
}
