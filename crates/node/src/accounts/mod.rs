//! Who a client is, and what it may do. Every protocol's questions about that are answered here.
//!
//! Accounts are rows in a system database ([`tables`]), and a copy in memory ([`directory`]) serves lookups.
//!
//! Invariants:
//!
//! 1. The copy takes a change only once it is durable, and takes it even if the client has gone.
//! 2. Either there are no users, and everyone may do everything, or at least one user is a superuser.
//! 3. Whatever changes anybody's rights moves [`Accounts::version`] before it is acknowledged.
//! 4. Grants and identities name users and databases by ids that are never reused.
//! 5. In a cluster the copy changes only by being read again from the tables. A change is planned on the
//!    leader, and is written only if the tables are still at the commit that it was planned from.

mod admin;
mod contact;
mod directory;
mod login;
mod manage;
mod password;
mod profile;
mod tables;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use dolerite_engine::Engine;
use parking_lot::{Mutex, RwLock, RwLockReadGuard};

pub(crate) use crate::error::denied;
use crate::identity::{Identity, Proof};
use crate::{Error, ErrorKind, Node, Result};
pub(crate) use directory::{Access, Directory, Grant};
pub use login::{Challenge, Credentials};
pub(crate) use manage::{Outcome, Request, UserOptions};
use password::Hasher;
pub use tables::SYSTEM_DATABASE;

/// A database is given by name.
#[derive(Clone, Copy, Debug)]
pub enum Action<'a> {
    Read(&'a str),
    Write(&'a str),
    Administer,
}

pub(crate) struct Accounts {
    directory: RwLock<Directory>,
    version: AtomicU64,
    /// Held from checking a change until the copy has it.
    changing: tokio::sync::Mutex<()>,
    hasher: Hasher,
    /// The commit of the system database that the copy was last read from, or an earlier one.
    loaded: Mutex<Option<tables::Epoch>>,
    /// The copy has every change in the log up to this entry.
    followed_to: AtomicU64,
    /// `--admin-password` has been given, but the cluster has yet to take it.
    awaits_admin: AtomicBool,
    contact: contact::Contact,
    /// Damage had emptied shard 0 at the start, so there may be users that this node has yet to be sent.
    are_lost: bool,
}

impl Accounts {
    pub fn load(engine: &Engine) -> Result<Self> {
        Ok(Self {
            loaded: Mutex::new(None),
            followed_to: AtomicU64::new(0),
            awaits_admin: AtomicBool::new(false),
            contact: contact::Contact::default(),
            are_lost: engine.shard().is_new() && engine.shard().log().lost().is_some(),
            directory: RwLock::new(read_directory(engine)?),
            version: AtomicU64::new(0),
            changing: tokio::sync::Mutex::default(),
            hasher: Hasher::start()?,
        })
    }

    pub fn directory(&self) -> RwLockReadGuard<'_, Directory> {
        self.directory.read()
    }

    /// Read it before the rights that it is to vouch for.
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    /// Makes every open session look at its rights again.
    pub fn announce_change(&self) {
        self.version.fetch_add(1, SeqCst);
    }
}

/// Does not wait, since a new session has no commits of its own to wait for.
fn read_directory(engine: &Engine) -> Result<Directory> {
    let mut directory = Directory::default();
    let saved = futures_lite::future::block_on(tables::read(engine))
        .map_err(|error| Error::new(error.kind(), format!("cannot read the users: {error}")))?;
    saved.into_iter().for_each(|change| directory.apply(change));
    Ok(directory)
}

impl Node {
    /// Brings the copy up to what this node has applied (invariant 5).
    #[inline]
    pub(crate) fn follow_accounts(&self) -> Result<()> {
        let index = self.engine.shard().commit_index();
        if self.accounts.followed_to.load(SeqCst) != index {
            self.reload_accounts()?;
            self.accounts.followed_to.store(index, SeqCst);
        }
        Ok(())
    }

    fn reload_accounts(&self) -> Result<()> {
        let accounts = &self.accounts;
        let mut loaded = accounts.loaded.lock();
        let epoch = tables::epoch(&self.engine);
        if *loaded != epoch {
            let directory = read_directory(&self.engine)?;
            // The start has not seen users that were still in the log.
            if directory.has_users()
                && let Err(error) = self.check_has_secret("it has users and no secret")
            {
                self.engine.shard().halt(error.message());
            }
            accounts.directory.write().replace(directory);
            accounts.announce_change();
            *loaded = epoch;
        }
        Ok(())
    }

    /// Whether there are any users. Once there are, there always will be.
    pub fn requires_login(&self) -> bool {
        self.accounts.awaits_admin.load(SeqCst)
            || self.accounts.directory().has_users()
            || self.accounts.are_lost && self.accounts.followed_to.load(SeqCst) == 0
    }

    /// A database that `identity` may not read gives the same error as one that does not exist.
    pub fn authorize(&self, identity: &Identity, action: Action<'_>) -> Result<()> {
        match action {
            Action::Read(name) => self.find_database(identity, name).map(drop),
            Action::Write(name) => match self.find_database(identity, name)? {
                (_, Access::Write) => Ok(()),
                (_, Access::Read) => Err(denied(&format!("write to database \"{name}\""))),
            },
            Action::Administer => {
                let directory = self.accounts.directory();
                directory.require_superuser(identity, "administer the server")
            }
        }
    }
}
