//! The mix of YCSB's workload A, on the table that `harness/suites/scale.py` fills.
//!
//! Every value starts with its row's key and its field's number, so that a reply can be checked whoever
//! wrote last.

use std::iter::repeat_with;
use std::num::NonZeroU32;
use std::sync::OnceLock;

use anyhow::{Result, ensure};

use crate::postgres::{Call, Script};

const FIELDS: [&str; 10] = [
    "field0", "field1", "field2", "field3", "field4", "field5", "field6", "field7", "field8",
    "field9",
];
const FIELD_BYTES: usize = 100;
const READ: &str = "read";
/// YCSB's.
const ZIPFIAN_CONSTANT: f64 = 0.99;
/// A prime above any number of records, so that multiplying by it permutes them.
const SCATTER: u64 = 4_294_967_311;

pub struct MixA {
    /// For each rank, the weight of it and of all more popular ones.
    weights: &'static [f64],
    key: String,
}

impl MixA {
    /// All connections have the same number of `records`.
    pub fn new(records: NonZeroU32) -> Self {
        static WEIGHTS: OnceLock<Vec<f64>> = OnceLock::new();
        let add = |sum: &mut f64, rank: u32| {
            *sum += f64::from(rank).powf(-ZIPFIAN_CONSTANT);
            Some(*sum)
        };
        Self {
            weights: WEIGHTS.get_or_init(|| (1..=records.get()).scan(0.0, add).collect()),
            key: String::new(),
        }
    }

    /// The popular records are scattered, so that they do not share pages.
    fn choose_record(&self) -> u64 {
        let records = self.weights.len();
        let point = fastrand::f64() * self.weights[records - 1];
        let rank = self.weights.partition_point(|&sum| sum < point);
        rank as u64 * (SCATTER % records as u64) % records as u64
    }
}

impl Script for MixA {
    fn statements(&self) -> Vec<(&'static str, String)> {
        let update = |field| format!("UPDATE usertable SET {field} = $1 WHERE ycsb_key = $2");
        let fields = FIELDS.join(", ");
        let read = format!("SELECT {fields} FROM usertable WHERE ycsb_key = $1");
        let updates = FIELDS.into_iter().map(|field| (field, update(field)));
        updates.chain([(READ, read)]).collect()
    }

    fn next(&mut self) -> Call {
        self.key = format!("user{}", self.choose_record());
        if fastrand::bool() {
            return Call {
                statement: READ,
                parameters: vec![self.key.clone()],
                columns: FIELDS.len(),
            };
        }
        let field = fastrand::usize(..FIELDS.len());
        let mut value = format!("{}:{field}:", self.key);
        value.extend(repeat_with(fastrand::alphanumeric).take(FIELD_BYTES - value.len()));
        Call {
            statement: FIELDS[field],
            parameters: vec![value, self.key.clone()],
            columns: 0,
        }
    }

    fn check(&self, column: usize, value: &[u8]) -> Result<()> {
        let rest = value.strip_prefix(self.key.as_bytes()).unwrap_or_default();
        ensure!(
            value.len() == FIELD_BYTES && rest.starts_with(&[b':', b'0' + column as u8, b':']),
            "field{column} of {} is {:?}",
            self.key,
            String::from_utf8_lossy(value)
        );
        Ok(())
    }
}
