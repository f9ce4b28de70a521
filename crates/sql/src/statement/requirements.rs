//! What a translated statement needs beyond its text, wherever it runs: on this node, on the leader or in a replay.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::{Value, Values};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Requirements {
    /// What the translation read of the schema. The statement runs only where each read gives the same rows.
    pub schema: Vec<Arc<SchemaRead>>,
    /// The statement is a `SELECT … FOR UPDATE` or the like, and takes the write lock before it reads.
    pub lock: Option<RowLock>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RowLock {
    Wait,
    NoWait,
}

/// A query whose result depends on nothing but the schema, with a digest of the result that it once gave.
///
/// A version number of the schema would not do in its place. Numbers repeat after a rollback or a lost commit,
/// differ between nodes, and change with tables that the statement does not use.
#[derive(Debug, Serialize, Deserialize)]
pub struct SchemaRead {
    query: Box<str>,
    parameters: Values,
    digest: u64,
}

impl SchemaRead {
    /// `rows` is `None` if SQLite found a mistake, as it does in the columns of a view whose table is gone.
    pub fn new(query: &str, parameters: Values, rows: Option<&[Values]>) -> Self {
        Self {
            digest: digest(query, &parameters, rows),
            query: query.into(),
            parameters,
        }
    }

    pub fn query(&self) -> &str {
        &self.query
    }

    pub fn parameters(&self) -> &Values {
        &self.parameters
    }

    /// Covers the query and its parameters too, so it tells this read from every other.
    #[inline]
    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn gave(&self, rows: Option<&[Values]>) -> bool {
        self.digest == digest(&self.query, &self.parameters, rows)
    }
}

impl Requirements {
    /// Roughly the bytes that they add to a message.
    pub(super) fn size(&self) -> usize {
        let size = |read: &Arc<SchemaRead>| read.query.len() + read.parameters.size();
        self.schema.iter().map(size).sum()
    }
}

/// Nodes of different releases compare digests, so the hash function is one with a fixed definition.
fn digest(query: &str, parameters: &Values, rows: Option<&[Values]>) -> u64 {
    let mut bytes = Vec::from(query);
    bytes.push(rows.is_some().into());
    for value in [parameters]
        .into_iter()
        .chain(rows.into_iter().flatten())
        .flat_map(Values::iter)
    {
        let (tag, word, contents): (u8, u64, &[u8]) = match value {
            Value::Null => (0, 0, &[]),
            Value::Integer(integer) => (1, integer.cast_unsigned(), &[]),
            Value::Real(real) => (2, real.to_bits(), &[]),
            Value::Text(text) => (3, text.len() as u64, text),
            Value::Blob(blob) => (4, blob.len() as u64, blob),
        };
        bytes.push(tag);
        bytes.extend(word.to_le_bytes());
        bytes.extend(contents);
    }
    XxHash3_64::oneshot(&bytes)
}
