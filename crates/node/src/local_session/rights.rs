//! Remembers a user's access to one session's database, so that a statement checks it with one atomic load.

use dolerite_engine::{Error, Result, Session};

use crate::accounts::{Access, Accounts};
use crate::error::denied;
use crate::identity::Identity;

pub(super) struct Rights {
    access: Result<Access>,
    /// The version of the accounts from which `access` was read.
    version: u64,
    /// A right has been lost, so an open transaction must end. It may already hold the write lock.
    was_reduced: bool,
}

impl Rights {
    pub fn new(accounts: &Accounts, identity: &Identity, engine: &mut Session) -> Self {
        let mut rights = Self {
            access: Ok(Access::Read),
            version: 0,
            was_reduced: false,
        };
        rights.reload(accounts, identity, engine);
        rights
    }

    #[inline]
    pub fn is_outdated(&self, accounts: &Accounts) -> bool {
        self.version != accounts.version()
    }

    /// Reads the user's access again, and tells the engine whether it may write.
    #[cold]
    pub fn reload(&mut self, accounts: &Accounts, identity: &Identity, engine: &mut Session) {
        let could_write = self.may_write();
        self.version = accounts.version();
        let database = engine.database();
        let name = database.name();
        let access = accounts.access(identity, database.database_id());
        self.access = access.and_then(|access| {
            if database.is_always_empty() {
                return Ok(Access::Read);
            }
            // A copy that has moved to another shard is dropped too, but its database lives on.
            if database.is_dropped() && database.check_ownership().is_ok() {
                return Err(dolerite_store::Error::Dropped(name.to_owned()).into());
            }
            access.ok_or_else(|| denied(&format!("use database \"{name}\": it was revoked")))
        });
        self.was_reduced |= self.access.is_err() || could_write && !self.may_write();
        engine.allow_writes(self.may_write());
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        self.access.as_ref().map(drop).map_err(Error::clone)
    }

    #[inline]
    pub fn may_write(&self) -> bool {
        matches!(self.access, Ok(Access::Write))
    }

    /// Whether a right has been lost since the last call.
    #[inline]
    pub fn take_reduction(&mut self) -> bool {
        std::mem::take(&mut self.was_reduced)
    }
}
