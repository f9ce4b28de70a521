//! Reads and inserts on the tables of `workloads/schema.sql`.

use anyhow::{Result, bail, ensure};

use crate::postgres::{Call, Script};
use crate::random_row;

const STATEMENT: &str = "s";

#[derive(Default)]
pub struct Point {
    awaited: u64,
}

impl Script for Point {
    fn statements(&self) -> Vec<(&'static str, String)> {
        vec![(STATEMENT, "SELECT v FROM t WHERE id = $1".to_owned())]
    }

    fn next(&mut self) -> Call {
        let id;
        (id, self.awaited) = random_row();
        Call {
            statement: STATEMENT,
            parameters: vec![id.to_string()],
            columns: 1,
        }
    }

    fn check(&self, _: usize, value: &[u8]) -> Result<()> {
        let value: u64 = str::from_utf8(value)?.parse()?;
        ensure!(value == self.awaited, "got {value}, not {}", self.awaited);
        Ok(())
    }
}

/// By the kind of its random key.
pub enum Insert {
    Number,
    Uuid,
}

impl Script for Insert {
    fn statements(&self) -> Vec<(&'static str, String)> {
        let sql = "INSERT INTO users VALUES ($1, '2026-01-01T00.00.00.000000Z', 'Hello')";
        vec![(STATEMENT, sql.to_owned())]
    }

    fn next(&mut self) -> Call {
        let key = match self {
            Self::Number => fastrand::u64(10u64.pow(18)..=9 * 10u64.pow(18)).to_string(),
            Self::Uuid => {
                let builder = uuid::Builder::from_random_bytes(fastrand::u128(..).to_ne_bytes());
                builder.into_uuid().to_string()
            }
        };
        Call {
            statement: STATEMENT,
            parameters: vec![key],
            columns: 0,
        }
    }

    fn check(&self, _: usize, _: &[u8]) -> Result<()> {
        bail!("an insert returned a row")
    }
}
