//! What the parsers' property tests and fuzz targets share.
//!
//! A crate keeps its [`Check`]s beside its parsers, in `fuzz` modules that exist only under `cfg(test)` and
//! `cfg(fuzzing)`. So they reach what is private, and no build of the server has them.

mod mutation;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::panic::catch_unwind;

use fastrand::Rng;

pub use mutation::mutate;

/// What a check may allocate whatever its input, and for each byte of that. A length or a count that is
/// believed before its bytes have come asks for far more.
const FREE_MEMORY: u64 = 4 << 20;
const MEMORY_PER_BYTE: u64 = 1 << 10;

/// The longest input, in a test and in `fuzz/run`.
pub const LONGEST: usize = 4096;

/// Properties that hold for any bytes.
pub struct Check {
    /// Panics if a property does not hold. Returns whether the parser accepted the input.
    pub holds: fn(&[u8]) -> bool,
    /// Valid inputs, from which the others are made.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

impl Check {
    /// Also checks that memory stays in proportion to the input.
    pub fn run(&self, input: &[u8]) -> bool {
        let mut is_valid = false;
        let peak = allocation_counter::measure(|| is_valid = (self.holds)(input)).bytes_max;
        let allowed = FREE_MEMORY + MEMORY_PER_BYTE * input.len() as u64;
        assert!(peak <= allowed, "{peak} bytes were allocated");
        is_valid
    }

    fn run_and_tell(&self, input: &[u8]) -> bool {
        catch_unwind(|| self.run(input))
            .unwrap_or_else(|_| panic!("the input was b\"{}\"", input.escape_ascii()))
    }

    /// Runs the seeds, and `count` mutations of them.
    pub fn test(&self, count: usize) {
        let (mut random, seeds) = (dolerite_seeds::seeded(), (self.seeds)());
        for input in &seeds {
            let shown = input.escape_ascii();
            assert!(self.run_and_tell(input), "b\"{shown}\" is refused");
        }
        for _ in 0..count {
            let mut input = seeds[random.usize(..seeds.len())].clone();
            for _ in 0..random.usize(1..=4) {
                mutate(&mut input, &seeds, &mut random);
            }
            self.run_and_tell(&input);
        }
    }
}

/// Choices that depend on nothing but the input, so that a failure can be repeated.
pub fn random_of(input: &[u8]) -> Rng {
    let mut hasher = DefaultHasher::new();
    input.hash(&mut hasher);
    Rng::with_seed(hasher.finish())
}

/// Asserts that `read` gives the same result however `input` is cut into pieces, and returns that.
pub fn however_cut<T: PartialEq + std::fmt::Debug>(
    input: &[u8],
    read: impl Fn(&[&[u8]]) -> T,
) -> T {
    let (mut random, mut rest, mut pieces) = (random_of(input), input, Vec::new());
    let longest = [1, 3, 20, 500][random.usize(..4)];
    while !rest.is_empty() {
        pieces.extend(rest.split_off(..random.usize(1..=longest.min(rest.len()))));
    }
    let whole = read(&[input]);
    assert_eq!(read(&pieces), whole, "in pieces of up to {longest} bytes");
    whole
}

pub fn seeds<T: AsRef<[u8]>>(list: impl IntoIterator<Item = T>) -> Vec<Vec<u8>> {
    (list.into_iter().map(|seed| seed.as_ref().to_vec())).collect()
}

/// Reads an input as a list, in which each item follows its length `u16`. The last may be cut short.
pub fn items(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (length, rest) = input.split_first_chunk()?;
        let item;
        (item, input) = rest.split_at(rest.len().min(u16::from_le_bytes(*length).into()));
        Some(item)
    })
}

/// The input that has these [`items`].
pub fn list<T: AsRef<[u8]>>(items: impl IntoIterator<Item = T>) -> Vec<u8> {
    let framed = |item: T| [&(item.as_ref().len() as u16).to_le_bytes(), item.as_ref()].concat();
    items.into_iter().flat_map(framed).collect()
}

/// Makes a test of each of a crate's checks, with its count of mutations, and the lists that `fuzz/` runs.
/// The target of a list's name must run it, which the tests check too, since CI does not build the targets.
#[macro_export]
macro_rules! checks {
    ($($target:ident { $($test:ident = $check:path, $count:literal;)+ })+) => {
        $(
            #[cfg(fuzzing)]
            pub const $target: &[$crate::Check] = &[$($check),+];
            $(#[test]
            fn $test() {
                $crate::assert_fuzzed(module_path!(), stringify!($target));
                $check.test($count);
            })+
        )+
    };
}

pub fn assert_fuzzed(module: &str, list: &str) {
    let path = format!("../../fuzz/fuzz_targets/{}.rs", list.to_lowercase());
    let source = std::fs::read_to_string(&path).unwrap();
    let name = format!("{module}::{list}");
    assert!(source.contains(&name), "{path} does not run {name}");
}
