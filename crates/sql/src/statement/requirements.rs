//! What a translated statement needs beyond its text, wherever it runs: on this node, on the leader or in a replay.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::{Row, Value, Values, tokens};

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
    row_count: usize,
    digest: u64,
}

impl SchemaRead {
    /// The columns of a table, each with its name first.
    pub const COLUMNS: &str =
        "SELECT name, type, hidden, \"notnull\", dflt_value, pk FROM pragma_table_xinfo(?1, ?2)";
    /// The columns of a table that have an index, which only decide between equivalent translations.
    pub const INDEXED: &str = "SELECT c.name, c.seqno = 0 AND c.coll = 'BINARY' AND NOT i.partial \
        FROM pragma_index_list(?1, ?2) AS i, pragma_index_xinfo(i.name, ?2) AS c WHERE c.key ORDER BY 2 DESC";

    pub fn new(query: &str, parameters: Values, rows: &[Values]) -> Self {
        Self {
            digest: Self::digest_of(query, &parameters, rows),
            row_count: rows.len(),
            query: query.into(),
            parameters,
        }
    }

    /// Nodes of different releases compare digests, so the hash function is one with a fixed definition.
    pub fn digest_of(query: &str, parameters: &Values, rows: &[Values]) -> u64 {
        let mut bytes = Vec::from(query);
        for value in [parameters].into_iter().chain(rows).flat_map(Values::iter) {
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

    pub fn distinct(mut reads: Vec<Arc<Self>>) -> Vec<Arc<Self>> {
        reads.sort_unstable_by_key(|read| read.digest);
        reads.dedup_by_key(|read| read.digest);
        reads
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

    pub fn gave(&self, rows: &[Values]) -> bool {
        self.digest == Self::digest_of(&self.query, &self.parameters, rows)
    }

    /// Whether `rows` differ only by indexes, or by added columns that `sql` cannot refer to. A new translation might
    /// then be faster, but `sql` still means the same.
    pub fn is_compatible(&self, rows: &[Values], sql: &str) -> bool {
        match (&*self.query, rows.split_at_checked(self.row_count)) {
            (Self::INDEXED, _) => true,
            (Self::COLUMNS, Some((old, added))) if !old.is_empty() && self.gave(old) => {
                let names = Vec::from_iter(added.iter().map(|row| Row::from(row).text(0)));
                let is_added =
                    |name: &str| names.iter().any(|added| added.eq_ignore_ascii_case(name));
                !tokens(sql)
                    .any(|token| token.is_any(&["*", "NATURAL"]) || is_added(&token.unquoted()))
            }
            _ => false,
        }
    }
}

impl Requirements {
    /// Roughly the bytes that they add to a message.
    pub(super) fn size(&self) -> usize {
        let size = |read: &Arc<SchemaRead>| read.query.len() + read.parameters.size();
        self.schema.iter().map(size).sum()
    }
}
