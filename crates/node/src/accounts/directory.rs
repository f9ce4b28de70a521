//! The users, their grants and their tokens, in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use dolerite_archive::Time;
use hashbrown::HashMap;

use super::password::{Key, Verifier};
use super::{Identity, Proof, denied};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// The two are kept apart so that revoking one undoes just the grant that gave it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Grant {
    pub read: bool,
    pub write: bool,
}

/// Where a database stood when a user was let in. Both count, since a restore makes commit numbers repeat and
/// clocks differ.
#[derive(Clone, Copy, Default)]
pub(crate) struct Since {
    pub commit: u64,
    pub time: Time,
}

#[derive(Clone)]
pub(crate) struct Account {
    pub id: i64,
    pub name: Arc<str>,
    pub is_superuser: bool,
    pub(super) verifier: Arc<Verifier>,
}

pub(crate) struct User {
    pub account: Account,
    /// By database id.
    pub grants: HashMap<u64, Grant>,
    /// For each of those.
    pub(super) since: HashMap<u64, Since>,
    pub tokens: BTreeSet<Arc<str>>,
}

pub(crate) struct Token {
    pub id: Arc<str>,
    pub user: Arc<str>,
    /// In RFC 3339's form.
    pub created: String,
    pub(super) hash: Key,
}

/// One step, which the tables and the copy both take. Loading is a series of them too.
pub(super) enum Change {
    SetDecoyKey(Key),
    SetAdminFlag(Arc<Verifier>),
    PutUser(Account),
    DropUser(Arc<str>),
    SetGrant {
        user: Arc<str>,
        database: u64,
        grant: Grant,
        since: Since,
    },
    PutToken(Token),
    DropToken(Arc<str>),
}

#[derive(Default)]
pub(crate) struct Directory {
    pub users: BTreeMap<Arc<str>, User>,
    pub tokens: HashMap<Arc<str>, Token>,
    /// Makes the salts that are shown for users who do not exist.
    pub(super) decoy_key: Key,
    /// Of the value that `--admin-password` last had.
    pub(super) admin_flag: Option<Arc<Verifier>>,
    /// Set while this copy may be too old to go by: how long the node has been out of touch, at least.
    pub(super) offline_for: Option<Duration>,
}

impl Access {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

impl Since {
    /// As for a grant that was stored in format 1.
    pub fn is_the_beginning(self) -> bool {
        self.time == Time::default()
    }
}

impl Grant {
    pub fn access(self) -> Option<Access> {
        match self.write {
            true => Some(Access::Write),
            false => self.read.then_some(Access::Read),
        }
    }
}

impl Directory {
    pub fn has_users(&self) -> bool {
        !self.users.is_empty()
    }

    pub fn has_user(&self, name: &str) -> bool {
        self.users.contains_key(name)
    }

    /// The user whose rights bound those of `identity`, or `None` if nothing does. Fails if the login no
    /// longer holds.
    pub fn restricted_user(&self, identity: &Identity) -> Result<Option<&User>> {
        let user = self.users.get(identity.user());
        let reason = match identity.proof() {
            Proof::None if !self.has_users() => return Ok(None),
            Proof::None => "the server now has users: connect again, and log in",
            Proof::Password { user_id } if user.is_none_or(|now| now.account.id != *user_id) => {
                "this session's user has been dropped"
            }
            Proof::Token { id } if user.is_none_or(|now| !now.tokens.contains(id)) => {
                "this session's token has been dropped"
            }
            _ => return Ok(user.filter(|user| !user.account.is_superuser)),
        };
        Err(Error::new(ErrorKind::Unauthenticated, reason))
    }

    pub fn access(&self, identity: &Identity, database: u64) -> Result<Option<Access>> {
        self.check_is_current()?;
        Ok(match self.restricted_user(identity)? {
            Some(user) => user.grants.get(&database).and_then(|grant| grant.access()),
            None => Some(Access::Write),
        })
    }

    /// Where the past that `identity` may read begins. `None` if nothing limits that.
    pub fn start_of_past(&self, identity: &Identity, database: u64) -> Result<Option<Since>> {
        let since = |user: &User| user.since.get(&database).copied();
        let user = self.restricted_user(identity)?;
        (user.map(|user| since(user).ok_or_else(|| denied("read this database")))).transpose()
    }

    /// Fails if a user or a right may have been taken away too long ago, without this node hearing of it.
    pub fn check_is_current(&self) -> Result<()> {
        let Some(time) = self.offline_for.filter(|_| self.has_users()) else {
            return Ok(());
        };
        let message = format!(
            "this node has not heard from a majority of the cluster within {} (--max-offline-time), so it \
             cannot tell who may use its databases; connect to another node",
            humantime::format_duration(time)
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    pub fn require_superuser(&self, identity: &Identity, action: &str) -> Result<()> {
        match self.restricted_user(identity)? {
            Some(_) => Err(denied(&format!("{action}: only a superuser may"))),
            None => Ok(()),
        }
    }

    /// Everyone for a superuser, and otherwise only the user who asks.
    pub fn users_visible_to(&self, identity: &Identity) -> Result<Vec<&User>> {
        self.check_is_current()?;
        Ok(match self.restricted_user(identity)? {
            Some(user) => vec![user],
            None => self.users.values().collect(),
        })
    }

    /// Keeps the verifiers that have not changed: logins in progress, and passwords that have been seen to
    /// match, hang on them.
    pub(super) fn replace(&mut self, mut new: Self) {
        for (name, user) in &mut new.users {
            if let Some(old) = self.users.get(name).map(|old| &old.account.verifier)
                && old.to_string() == user.account.verifier.to_string()
            {
                user.account.verifier = old.clone();
            }
        }
        new.offline_for = self.offline_for;
        *self = new;
    }

    pub(super) fn apply(&mut self, change: Change) {
        match change {
            Change::SetDecoyKey(key) => self.decoy_key = key,
            Change::SetAdminFlag(verifier) => self.admin_flag = Some(verifier),
            Change::PutUser(account) => match self.users.get_mut(&account.name) {
                Some(user) => user.account = account,
                None => {
                    let user = User {
                        account,
                        grants: HashMap::new(),
                        since: HashMap::new(),
                        tokens: BTreeSet::new(),
                    };
                    self.users.insert(user.account.name.clone(), user);
                }
            },
            Change::DropUser(name) => {
                let user = self.users.remove(&name);
                for id in user.iter().flat_map(|user| &user.tokens) {
                    self.tokens.remove(id);
                }
            }
            Change::SetGrant {
                user,
                database,
                grant,
                since,
            } => {
                let user = self.user_mut(&user);
                if grant.access().is_some() {
                    user.grants.insert(database, grant);
                    user.since.insert(database, since);
                } else {
                    user.grants.remove(&database);
                    user.since.remove(&database);
                }
            }
            Change::PutToken(token) => {
                self.user_mut(&token.user).tokens.insert(token.id.clone());
                self.tokens.insert(token.id.clone(), token);
            }
            Change::DropToken(id) => {
                if let Some(token) = self.tokens.remove(&id) {
                    self.user_mut(&token.user).tokens.remove(&id);
                }
            }
        }
    }

    fn user_mut(&mut self, name: &str) -> &mut User {
        let user = self.users.get_mut(name);
        user.expect("foreign keys tie grants and tokens to users")
    }
}
