//! The SQL texts that a client has stored on its stream, each under an id of its choice.

use dolerite_node::{Error, ErrorKind, Limits, Statement};
use hashbrown::HashMap;

use super::request::{Text, malformed};
use crate::http::Failure;

#[derive(Default)]
pub(super) struct StoredSql {
    by_id: HashMap<i32, Statement>,
    size: usize,
}

impl StoredSql {
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn insert(&mut self, id: i32, sql: &str, limits: &Limits) -> Result<(), Failure> {
        if self.by_id.contains_key(&id) {
            return Err(malformed(format!(
                "SQL is already stored under the id {id}"
            )));
        }
        let (count, size) = (limits.max_prepared, limits.max_prepared_size);
        if self.by_id.len() >= count || self.size + sql.len() > size {
            let message = format!(
                "a stream may store {count} texts (--max-prepared) of {size} bytes in all \
                 (--max-prepared-size)"
            );
            return Err(Error::new(ErrorKind::TooBig, message).into());
        }
        self.size += sql.len();
        self.by_id.insert(id, Statement::new(sql));
        Ok(())
    }

    pub fn remove(&mut self, id: i32) {
        self.size -= self.by_id.remove(&id).map_or(0, |one| one.sql().len());
    }

    /// The statement that a request gives either as text or by its id.
    pub fn resolve(&self, sql: &Option<Text<'_>>, id: Option<i32>) -> Result<Statement, Failure> {
        match (sql, id) {
            (Some(Text(sql)), None) => Ok(Statement::new(sql)),
            (None, Some(id)) => (self.by_id.get(&id).cloned())
                .ok_or_else(|| malformed(format!("no SQL is stored under the id {id}"))),
            _ => Err(malformed("give exactly one of `sql` and `sql_id`")),
        }
    }
}
