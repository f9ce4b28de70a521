//! Who a session works for: what that client may do, and what its protocol tells it.

use dolerite_store::Database;

use super::transaction::Transaction;
use super::{Completion, Settings};
use crate::control::Queueing;
use crate::{Error, ErrorKind, Limits, Result};

pub(super) struct Client {
    /// The server's own sessions are exempt from the limits that are meant for clients.
    has_limits: bool,
    is_allowed_to_write: bool,
    reports_row_ids: bool,
    names_violations: bool,
}

impl Client {
    /// The server itself, which may write and has no limits.
    pub fn internal() -> Self {
        Self {
            has_limits: false,
            is_allowed_to_write: true,
            reports_row_ids: false,
            names_violations: false,
        }
    }

    pub fn apply_limits(&mut self) {
        self.has_limits = true;
    }

    pub fn default_settings(&self, limits: &Limits) -> Settings {
        Settings::new(limits, self.has_limits)
    }

    /// Whether a slow statement needs one of the [slots](crate::slots). The holder of the write lock never queues,
    /// since the database's other writers would wait with it.
    #[inline]
    pub fn queueing(&self, transaction: &Transaction) -> Queueing {
        if self.has_limits && !transaction.holds_lock() {
            Queueing::Block
        } else {
            Queueing::Exempt
        }
    }

    pub fn allow_writes(&mut self, may_write: bool) {
        self.is_allowed_to_write = may_write;
    }

    #[inline]
    pub fn may_write(&self, transaction: &Transaction) -> bool {
        self.is_allowed_to_write && transaction.block().is_none_or(|block| !block.is_read_only)
    }

    /// Like [`Client::may_write`], with the reason for a refusal.
    pub fn check_may_write(&self, transaction: &Transaction, database: &Database) -> Result<()> {
        if self.may_write(transaction) {
            return Ok(());
        }
        let name = database.name();
        Err(if self.is_allowed_to_write {
            let message = "cannot write in a read-only transaction";
            Error::new(ErrorKind::ReadOnly, message)
        } else if database.is_always_empty() {
            let message = format!(
                "database \"{name}\" does not exist, or has not been granted to this user, so this session has an \
                 empty one that cannot be written; connect to another, which SHOW DATABASES lists or CREATE DATABASE makes"
            );
            Error::new(ErrorKind::ReadOnly, message)
        } else {
            let message = format!("permission denied to write to database \"{name}\"");
            Error::new(ErrorKind::PermissionDenied, message)
        })
    }

    pub fn reports_row_ids(&self) -> bool {
        self.reports_row_ids
    }

    pub fn report_row_ids(&mut self, is_on: bool) {
        self.reports_row_ids = is_on;
    }

    /// The part of `completion` that the protocol sends to the client.
    pub fn as_reported(&self, mut completion: Completion) -> Completion {
        if !self.reports_row_ids {
            completion.last_insert_rowid = 0;
        }
        completion
    }

    /// Whether to find out which constraint a statement has violated.
    pub fn names_violations(&self) -> bool {
        self.names_violations
    }

    pub fn name_violations(&mut self, is_on: bool) {
        self.names_violations = is_on;
    }
}
