//! Seeded schedules in simulated time.
