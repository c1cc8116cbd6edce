//! Decides which jobs get how many tokens of the next pass. It has no I/O, no clock and no tensors.
//!
//! A *short* job fits in one pass and has not begun. Any other is *long*. A pass first takes every short job
//! that it has room for, shortest first, so such a request waits for the pass under way and no longer. What is
//! left goes to the long job that is nearest to done, since sharing it equally would make them all late.
//!
//! So that nothing starves, the oldest long job trickles on beside short ones, and every few passes the oldest
//! job of each kind comes first.

use crate::memory::trickle;

/// One pass in this many puts the oldest jobs first.
const OLDEST_FIRST_PERIOD: usize = 5;

pub struct Scheduler {
    pass_tokens: usize,
    /// For all the long jobs that have begun, together.
    jobs_bytes: u64,
    /// By model.
    turns_taken: Vec<usize>,
    latest_model: usize,
}

/// All that the scheduler knows of a job.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub model: usize,
    pub tokens_left: usize,
    /// What it holds from its first pass to its last, if those differ.
    pub bytes: u64,
    pub has_begun: bool,
}

/// One pass.
#[derive(Debug, PartialEq, Eq)]
pub struct Turn {
    pub model: usize,
    /// The tokens for each job, in the order that they were given.
    pub shares: Vec<usize>,
}

impl Scheduler {
    pub fn new(pass_tokens: usize, jobs_bytes: u64, models: usize) -> Self {
        Self { pass_tokens, jobs_bytes, turns_taken: vec![0; models], latest_model: 0 }
    }

    /// `jobs` come oldest first. Models take turns, and there is a turn whenever there is a job.
    pub fn next(&mut self, jobs: &[Demand]) -> Option<Turn> {
        debug_assert!(jobs.iter().all(|job| job.tokens_left > 0));
        let models = self.turns_taken.len();
        for ahead in 1..=models {
            let model = (self.latest_model + ahead) % models;
            let shares = self.share_out(jobs, model);
            if shares.iter().any(|&tokens| tokens > 0) {
                self.latest_model = model;
                self.turns_taken[model] += 1;
                return Some(Turn { model, shares });
            }
        }
        None
    }

    fn share_out(&self, jobs: &[Demand], model: usize) -> Vec<usize> {
        let is_oldest_first = (self.turns_taken[model] + 1).is_multiple_of(OLDEST_FIRST_PERIOD);
        let mut finishing: Vec<_> = (0..jobs.len())
            .filter(|&index| jobs[index].model == model && jobs[index].tokens_left <= self.pass_tokens)
            .collect();
        let first = finishing.iter().copied().find(|&index| is_oldest_first && !jobs[index].has_begun);
        finishing
            .sort_by_key(|&index| (Some(index) != first, jobs[index].has_begun, jobs[index].tokens_left));

        let mut room = self.pass_tokens;
        let mut shares = vec![0; jobs.len()];
        let mut has_short = false;
        for index in finishing {
            if jobs[index].tokens_left <= room {
                shares[index] = jobs[index].tokens_left;
                room -= shares[index];
                has_short |= !jobs[index].has_begun;
            }
        }

        let mut long = self
            .long_jobs_that_may_run(jobs)
            .filter(|&index| jobs[index].model == model && shares[index] == 0);
        let lead = if is_oldest_first || has_short {
            long.next()
        } else {
            long.min_by_key(|&index| jobs[index].tokens_left)
        };
        if let Some(lead) = lead {
            let least = trickle(self.pass_tokens);
            let share = if has_short && !is_oldest_first { least } else { room.max(least) };
            shares[lead] = share.min(jobs[lead].tokens_left);
        }
        shares
    }

    /// Those that have their memory or can be given it, oldest first.
    fn long_jobs_that_may_run(&self, jobs: &[Demand]) -> impl Iterator<Item = usize> {
        let held: u64 = jobs.iter().filter(|job| job.has_begun).map(|job| job.bytes).sum();
        let is_long = |job: &Demand| job.has_begun || job.tokens_left > self.pass_tokens;
        let oldest_waiting = jobs.iter().position(is_long).filter(|&index| !jobs[index].has_begun);
        (0..jobs.len()).filter(move |&index| {
            let job = &jobs[index];
            // Others leave room for the oldest, or it could wait for memory for ever.
            let for_oldest =
                oldest_waiting.filter(|&oldest| oldest != index).map_or(0, |oldest| jobs[oldest].bytes);
            let reserved = held + for_oldest;
            // A job alone is always tried: the start checked that the largest one fits.
            is_long(job) && (job.has_begun || reserved == 0 || reserved + job.bytes <= self.jobs_bytes)
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const PASS: usize = 32;
    const MEMORY: u64 = 1000;

    /// Jobs in simulated time, counted in passes. A job holds a byte for each of its tokens.
    struct World {
        scheduler: Scheduler,
        jobs: Vec<(usize, Demand)>,
        submitted: usize,
    }

    impl World {
        fn new(models: usize) -> Self {
            Self { scheduler: Scheduler::new(PASS, MEMORY, models), jobs: Vec::new(), submitted: 0 }
        }

        fn submit(&mut self, model: usize, tokens: usize) -> usize {
            let demand = Demand { model, tokens_left: tokens, bytes: tokens as u64, has_begun: false };
            self.submitted += 1;
            self.jobs.push((self.submitted, demand));
            self.submitted
        }

        /// Runs one pass, checks what must hold of every pass, and gives the jobs that it finished.
        fn pass(&mut self) -> Vec<usize> {
            let demands: Vec<_> = self.jobs.iter().map(|(_, demand)| *demand).collect();
            let turn = self.scheduler.next(&demands).expect("there is a turn whenever there is a job");
            assert!(turn.shares.iter().sum::<usize>() <= PASS + trickle(PASS));
            for ((_, job), share) in self.jobs.iter_mut().zip(turn.shares).filter(|(_, share)| *share > 0) {
                assert_eq!(job.model, turn.model);
                job.tokens_left -= share;
                job.has_begun = true;
            }
            let finished =
                self.jobs.extract_if(.., |(_, job)| job.tokens_left == 0).map(|(id, _)| id).collect();
            let held: u64 = self.jobs.iter().filter(|(_, job)| job.has_begun).map(|(_, job)| job.bytes).sum();
            assert!(held <= MEMORY, "{held} bytes are held");
            finished
        }
    }

    #[test]
    fn a_short_job_behind_long_ones_finishes_in_the_next_pass_however_far_they_have_come() {
        for passes in 0..30 {
            let mut world = World::new(1);
            for _ in 0..5 {
                world.submit(0, 410);
            }
            for _ in 0..passes {
                world.pass();
            }
            let short = world.submit(0, 20);
            assert!(world.pass().contains(&short), "after {passes} passes");
        }
    }

    #[test]
    fn long_jobs_of_one_size_finish_one_after_another() {
        let mut world = World::new(1);
        let jobs = [(); 3].map(|()| world.submit(0, 10 * PASS));
        for job in jobs {
            assert_eq!([(); 10].map(|()| world.pass()).concat(), [job]);
        }
    }

    #[test]
    fn a_stream_of_tiny_jobs_starves_no_short_one() {
        let mut world = World::new(1);
        let short = world.submit(0, PASS);
        let mut finished = Vec::new();
        for _ in 0..OLDEST_FIRST_PERIOD {
            world.submit(0, 1);
            finished.extend(world.pass());
        }
        assert!(finished.contains(&short));
    }

    #[test]
    fn a_stream_of_shorter_jobs_starves_no_long_one() {
        for tokens in [PASS, 2 * PASS] {
            let mut world = World::new(1);
            let long = world.submit(0, 990);
            let mut finished = Vec::new();
            for _ in 0..2 * 990 / trickle(PASS) {
                world.submit(0, tokens);
                finished.extend(world.pass());
            }
            assert!(finished.contains(&long), "beside jobs of {tokens} tokens");
        }
    }

    #[test]
    fn a_busy_model_does_not_hold_up_a_quiet_one() {
        let mut world = World::new(2);
        for _ in 0..50 {
            world.submit(0, PASS);
        }
        let quiet = world.submit(1, 5);
        assert!([world.pass(), world.pass()].concat().contains(&quiet));
    }

    proptest! {
        #![proptest_config(Config { cases: 300, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() })]

        #[test]
        fn every_job_finishes_and_no_pass_overruns_its_tokens_or_the_memory(
            arrivals in prop::collection::vec((0..2usize, prop_oneof![1..40usize, 1..1000usize], 0..4usize), 1..40),
        ) {
            let mut world = World::new(2);
            let mut finished = 0;
            for &(model, tokens, passes) in &arrivals {
                world.submit(model, tokens);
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
}
