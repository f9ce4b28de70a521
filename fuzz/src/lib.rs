//! Makes a libFuzzer target of some checks. An input's first byte chooses one, and the rest is what it gets.

use std::path::Path;

use dolerite_fuzzkit::{Check, mutate};
use fastrand::Rng;

pub struct Target(Vec<(&'static Check, Vec<Vec<u8>>)>);

impl Target {
    pub fn new(lists: &[&'static [Check]]) -> Self {
        let checks = lists.iter().copied().flatten();
        Self(checks.map(|check| (check, (check.seeds)())).collect())
    }

    /// Adds the seeds to the corpus of the target `name`.
    pub fn sow(&self, name: &str) {
        let corpus = Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("corpus")
            .join(name);
        std::fs::create_dir_all(&corpus).unwrap();
        for (choice, (_, seeds)) in (0..).zip(&self.0) {
            for (number, seed) in seeds.iter().enumerate() {
                let path = corpus.join(format!("seed-{choice}-{number}"));
                std::fs::write(path, [&[choice], &seed[..]].concat()).unwrap();
            }
        }
    }

    fn chosen(&self, choice: u8) -> &(&'static Check, Vec<Vec<u8>>) {
        &self.0[usize::from(choice) % self.0.len()]
    }

    pub fn run(&self, input: &[u8]) {
        if let [choice, rest @ ..] = input {
            self.chosen(*choice).0.run(rest);
        }
    }

    /// One change in three is the property tests' own, which knows words, and so stands in for a dictionary.
    pub fn mutate(&self, buffer: &mut [u8], size: usize, max_size: usize, seed: u32) -> usize {
        if size == 0 || max_size == 0 || !seed.is_multiple_of(3) {
            return libfuzzer_sys::fuzzer_mutate(buffer, size, max_size);
        }
        let (mut rest, mut random) = (buffer[1..size].to_vec(), Rng::with_seed(seed.into()));
        mutate(&mut rest, &self.chosen(buffer[0]).1, &mut random);
        rest.truncate(max_size - 1);
        buffer[1..=rest.len()].copy_from_slice(&rest);
        1 + rest.len()
    }
}

#[macro_export]
macro_rules! target {
    ($($checks:path),+) => {
        static TARGET: std::sync::LazyLock<$crate::Target> =
            std::sync::LazyLock::new(|| $crate::Target::new(&[$($checks),+]));

        libfuzzer_sys::fuzz_target!(init: TARGET.sow(env!("CARGO_BIN_NAME")), |input: &[u8]| {
            TARGET.run(input)
        });
        libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size: usize, max_size: usize, seed: u32| {
            TARGET.mutate(buffer, size, max_size, seed)
        });
    };
}
