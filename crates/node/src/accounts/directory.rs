//! The users, their grants and their tokens in memory, and the rights that follow from them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use dolerite_archive::Time;
use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_store::{CommitNumber, DatabaseId};
use hashbrown::HashMap;

use super::password::{Key, Verifier};
use crate::error::denied;
use crate::identity::{Identity, Proof};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// What has been granted. Writing implies reading, but the two are stored apart, so that `REVOKE WRITE` leaves
/// reading only to a user who was granted that too.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Rights {
    pub read: bool,
    pub write: bool,
}

/// Where a database stood when it was granted to a user, who may read its history only from there on. Both fields
/// count, since a restore makes commit numbers repeat, and clocks differ.
#[derive(Clone, Copy, Default)]
pub(crate) struct GrantedAt {
    pub commit: CommitNumber,
    pub time: Time,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Grant {
    pub rights: Rights,
    pub granted_at: GrantedAt,
}

/// A row of the table of users.
#[derive(Clone)]
pub(super) struct Account {
    pub id: i64,
    pub name: Arc<str>,
    pub is_superuser: bool,
    pub verifier: Arc<Verifier>,
}

pub(crate) struct User {
    pub(super) account: Account,
    pub(super) grants: BTreeMap<DatabaseId, Grant>,
    pub(super) token_ids: BTreeSet<Arc<str>>,
}

pub(crate) struct Token {
    pub id: Arc<str>,
    pub user: Arc<str>,
    /// The time of creation, in the form of RFC 3339.
    pub created: String,
    pub(super) hash: Key,
}

/// One step, which both the tables and the directory can take. The tables are loaded as a series of these too.
pub(super) enum Change {
    SetDecoyKey(Key),
    SetAdminFlag(Arc<Verifier>),
    PutUser(Account),
    DropUser(Arc<str>),
    /// A grant without rights is deleted.
    SetGrant {
        user: Arc<str>,
        database: DatabaseId,
        grant: Grant,
    },
    PutToken(Token),
    DropToken(Arc<str>),
}

#[derive(Default)]
pub(crate) struct Directory {
    pub(super) users: BTreeMap<Arc<str>, User>,
    pub(super) tokens: HashMap<Arc<str>, Token>,
    /// The salts that are shown for users who do not exist are derived from this key.
    pub(super) decoy_key: Key,
    /// The verifier of the value that `--admin-password` last had.
    pub(super) admin_flag: Option<Arc<Verifier>>,
    /// This holds `--max-offline-time` while the node has been offline for longer than that.
    pub(super) exceeded_offline_limit: Option<Duration>,
}

impl Access {
    pub fn name(self) -> &'static str {
        match self {
            Self::Read => "read",
            Self::Write => "write",
        }
    }
}

impl Rights {
    pub fn access(self) -> Option<Access> {
        match self.write {
            true => Some(Access::Write),
            false => self.read.then_some(Access::Read),
        }
    }
}

impl GrantedAt {
    /// Grants that were stored in format 1 have no time, and cover the whole history.
    pub fn covers_all_history(self) -> bool {
        self.time == Time::default()
    }
}

impl User {
    pub fn name(&self) -> &str {
        &self.account.name
    }

    pub fn is_superuser(&self) -> bool {
        self.account.is_superuser
    }

    pub fn grants(&self) -> impl Iterator<Item = (DatabaseId, Access)> {
        self.grants
            .iter()
            .filter_map(|(&id, grant)| Some((id, grant.rights.access()?)))
    }
}

impl Directory {
    pub fn has_users(&self) -> bool {
        !self.users.is_empty()
    }

    /// Gives the user whose grants limit `identity`, or `None` if it may do everything. Fails if its login has lapsed.
    pub fn restricted_user(&self, identity: &Identity) -> Result<Option<&User>> {
        let user = self.users.get(identity.user());
        let reason = match identity.proof() {
            Proof::None if !self.has_users() => return Ok(None),
            Proof::None => "the server now has users: connect again, and log in",
            Proof::Password { user_id } if user.is_none_or(|user| user.account.id != *user_id) => {
                "this session's user has been dropped"
            }
            Proof::Token { id } if user.is_none_or(|user| !user.token_ids.contains(id)) => {
                "this session's token has been dropped"
            }
            _ => return Ok(user.filter(|user| !user.is_superuser())),
        };
        Err(Error::new(ErrorKind::Unauthenticated, reason))
    }

    pub fn access(&self, identity: &Identity, database: DatabaseId) -> Result<Option<Access>> {
        self.check_is_current()?;
        Ok(match self.restricted_user(identity)? {
            Some(user) => user
                .grants
                .get(&database)
                .and_then(|grant| grant.rights.access()),
            None => Some(Access::Write),
        })
    }

    /// Fails while the node is past `--max-offline-time`, and so may have missed a revocation long ago.
    pub fn check_is_current(&self) -> Result<()> {
        let Some(limit) = self.exceeded_offline_limit.filter(|_| self.has_users()) else {
            return Ok(());
        };
        let message = format!(
            "this node has not heard from a majority of the cluster within {} (--max-offline-time), so it \
             cannot tell who may use its databases; connect to another node",
            humantime::format_duration(limit)
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    pub(super) fn require_superuser(&self, identity: &Identity, action: &str) -> Result<()> {
        match self.restricted_user(identity)? {
            Some(_) => Err(denied(&format!("{action}: only a superuser may"))),
            None => Ok(()),
        }
    }

    /// A superuser sees every user, and the others see only themselves.
    pub fn users_visible_to(&self, identity: &Identity) -> Result<Vec<&User>> {
        self.check_is_current()?;
        Ok(match self.restricted_user(identity)? {
            Some(user) => vec![user],
            None => self.users.values().collect(),
        })
    }

    pub fn tokens_of<'a>(&'a self, user: &'a User) -> impl Iterator<Item = &'a Token> {
        user.token_ids.iter().map(|id| &self.tokens[id])
    }

    /// Gives the changes that delete every grant on `database`.
    pub(super) fn revocations_of(&self, database: DatabaseId) -> Vec<Change> {
        let holders = self
            .users
            .values()
            .filter(|user| user.grants.contains_key(&database));
        let revoke = |user: &User| Change::SetGrant {
            user: user.account.name.clone(),
            database,
            grant: Grant::default(),
        };
        holders.map(revoke).collect()
    }

    /// Keeps the verifiers that have not changed. A login in progress compares its verifier by address, and a
    /// verifier remembers the password that has matched it.
    pub(super) fn replace(&mut self, mut new: Self) {
        for (name, user) in &mut new.users {
            if let Some(old) = self.users.get(name).map(|old| &old.account.verifier)
                && old.to_string() == user.account.verifier.to_string()
            {
                user.account.verifier = old.clone();
            }
        }
        new.exceeded_offline_limit = self.exceeded_offline_limit;
        *self = new;
    }

    pub(super) fn extend(&mut self, changes: Vec<Change>) {
        for change in changes {
            self.apply(change);
        }
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::SetDecoyKey(key) => self.decoy_key = key,
            Change::SetAdminFlag(verifier) => self.admin_flag = Some(verifier),
            Change::PutUser(account) => match self.users.get_mut(&account.name) {
                Some(user) => user.account = account,
                None => {
                    let user = User {
                        account,
                        grants: BTreeMap::new(),
                        token_ids: BTreeSet::new(),
                    };
                    self.users.insert(user.account.name.clone(), user);
                }
            },
            Change::DropUser(name) => {
                let user = self.users.remove(&name);
                for id in user.iter().flat_map(|user| &user.token_ids) {
                    self.tokens.remove(id);
                }
            }
            Change::SetGrant {
                user,
                database,
                grant,
            } => {
                let grants = &mut self.user_mut(&user).grants;
                match grant.rights.access() {
                    Some(_) => grants.insert(database, grant),
                    None => grants.remove(&database),
                };
            }
            Change::PutToken(token) => {
                self.user_mut(&token.user)
                    .token_ids
                    .insert(token.id.clone());
                self.tokens.insert(token.id.clone(), token);
            }
            Change::DropToken(id) => {
                if let Some(token) = self.tokens.remove(&id) {
                    self.user_mut(&token.user).token_ids.remove(&id);
                }
            }
        }
    }

    fn user_mut(&mut self, name: &str) -> &mut User {
        let user = self.users.get_mut(name);
        user.expect("foreign keys tie grants and tokens to users")
    }
}
