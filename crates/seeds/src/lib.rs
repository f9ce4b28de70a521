//! The seeds of all random tests. They are fixed, so that a commit passes or fails for everyone alike, and
//! printed, so that a failure shows its own.
//!
//! `DOLERITE_SEED=1234` repeats a run. `DOLERITE_SEED=fresh` draws new seeds, and so does any long run.

use std::env;

use fastrand::Rng;

/// Each of these makes some tests longer, in search of what the fixed seeds miss.
const LONG_RUNS: [&str; 4] = [
    "DOLERITE_SEEDS",
    "DOLERITE_STEPS",
    "DOLERITE_ROUNDS",
    "DOLERITE_JOBS",
];

/// The seeds of a test that makes `usual` runs, or `DOLERITE_SEEDS` of them. Each is printed when it is taken.
pub fn seeds(usual: u64) -> impl Iterator<Item = u64> {
    let number = |name| {
        let text = env::var(name).ok()?;
        let parsed = text.parse::<u64>();
        Some(parsed.unwrap_or_else(|_| panic!("{name} must be a number, and is {text:?}")))
    };
    let count = number("DOLERITE_SEEDS").unwrap_or(usual);
    let is_long = LONG_RUNS.iter().any(|name| env::var_os(name).is_some());
    let (first, count) = if env::var("DOLERITE_SEED").is_ok_and(|text| text == "fresh") {
        (fastrand::u64(..), count)
    } else if let Some(seed) = number("DOLERITE_SEED") {
        (seed, 1)
    } else if is_long {
        (fastrand::u64(..), count)
    } else {
        (1, count)
    };
    (0..count)
        .map(move |offset| first.wrapping_add(offset))
        .inspect(|seed| println!("DOLERITE_SEED={seed}"))
}

/// The seed of a test that makes one run.
pub fn seed() -> u64 {
    seeds(1).next().expect("DOLERITE_SEEDS must not be 0")
}

/// A generator that starts from [`seed`].
pub fn seeded() -> Rng {
    Rng::with_seed(seed())
}
