//! Changing the accounts: who may, what would lock everyone out, and the order of the steps.

use std::sync::Arc;
use std::time::SystemTime;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use dolerite_archive::Time;

use super::directory::{Account, Change, Directory, Grant, Since, Token, User};
use super::login::TOKEN_SEPARATOR;
use super::password::{Verifier, sha256};
use super::{Identity, Proof, denied, tables};
use crate::databases::unknown_database;
use crate::random::random;
use crate::{Error, ErrorKind, Node, Result};

/// PostgreSQL's, so that none of its tools cuts a name short.
const MAX_NAME_LENGTH: usize = 63;
const GRANTING: &str = "grant and revoke";

/// What is not given stays as it is.
#[derive(Default)]
pub(crate) struct UserOptions {
    pub password: Option<String>,
    pub is_superuser: Option<bool>,
}

pub(crate) enum Request {
    CreateUser {
        name: String,
        options: UserOptions,
        if_missing: bool,
    },
    AlterUser {
        name: String,
        options: UserOptions,
    },
    DropUser {
        name: String,
        if_exists: bool,
    },
    Grant {
        rights: Grant,
        database: String,
        user: String,
        is_revoke: bool,
    },
    CreateToken {
        user: Option<String>,
    },
    DropToken {
        id: String,
        if_exists: bool,
    },
}

pub(crate) enum Outcome {
    Done,
    /// Whoever makes the first user goes on as that user.
    FirstUser(Identity),
    Token {
        id: Arc<str>,
        token: String,
    },
}

type Plan = (Vec<Change>, Outcome);

impl Node {
    pub(crate) async fn manage(
        self: &Arc<Self>,
        actor: &Identity,
        mut request: Request,
    ) -> Result<Outcome> {
        let mut verifier = None;
        if let Request::CreateUser { options, .. } | Request::AlterUser { options, .. } =
            &mut request
            && let Some(password) = options.password.take()
        {
            let derive = move || Verifier::new(&password);
            verifier = Some(Arc::new(self.accounts.hasher.run(derive).await?));
        }
        let since = match &request {
            Request::Grant {
                database,
                is_revoke: false,
                ..
            } => {
                (self.accounts.directory()).require_superuser(actor, GRANTING)?;
                self.present_of(database).await?
            }
            _ => Since::default(),
        };
        let actor = actor.clone();
        let plan = move |node: &Node, directory: &Directory| {
            let actor = &actor;
            let planner = Planner {
                node,
                directory,
                actor,
                since,
            };
            planner.plan(request, verifier)
        };
        self.change_accounts(plan).await
    }

    /// It is past every commit that a client has been told of.
    async fn present_of(self: &Arc<Self>, name: &str) -> Result<Since> {
        let database_id = self.client_database(name)?.database_id;
        let commit = match self.engine.shard().database(name) {
            Some(database) if !self.is_sharded() => {
                if let Some(tip) = database.tip_receipt() {
                    tip.durable().await.ok();
                }
                database.commit_number()
            }
            _ if self.is_sharded() => self.locate(name, database_id).await?.1.commit,
            _ => return Err(unknown_database(name)),
        };
        let time = Time::now();
        Ok(Since { commit, time })
    }

    /// Tidies up after a dropped database. Grants that a crash leaves behind match nothing (invariant 4).
    pub(crate) async fn forget_grants(self: &Arc<Self>, database: u64) -> Result<()> {
        if !self.requires_login() {
            return Ok(());
        }
        let plan = move |_: &Node, directory: &Directory| {
            let has_grant = |user: &&User| user.grants.contains_key(&database);
            let revoke = |user: &User| Change::SetGrant {
                user: user.account.name.clone(),
                database,
                grant: Grant::default(),
                since: Since::default(),
            };
            let holders = directory.users.values().filter(has_grant);
            Ok((holders.map(revoke).collect(), ()))
        };
        self.change_accounts(plan).await
    }

    pub(super) async fn change_accounts<T: Send + 'static>(
        self: &Arc<Self>,
        plan: impl FnOnce(&Node, &Directory) -> Result<(Vec<Change>, T)> + Send + 'static,
    ) -> Result<T> {
        let node = self.clone();
        // Invariant 1.
        self.run_to_the_end(async move {
            let accounts = &node.accounts;
            let _changing = accounts.changing.lock().await;
            if node.router.is_some() {
                return node.change_accounts_in_cluster(plan).await;
            }
            let (changes, outcome) = plan(&node, &accounts.directory())?;
            if !changes.is_empty() {
                tables::create(&node.engine).await?;
                tables::write(&node.engine, &changes, None).await?;
                let mut directory = accounts.directory.write();
                (changes.into_iter()).for_each(|change| directory.apply(change));
                accounts.announce_change();
            }
            Ok(outcome)
        })
        .await
    }

    /// Invariant 5.
    async fn change_accounts_in_cluster<T>(
        self: &Arc<Self>,
        plan: impl FnOnce(&Node, &Directory) -> Result<(Vec<Change>, T)>,
    ) -> Result<T> {
        tables::create(&self.engine).await?;
        let planned_at = tables::epoch(&self.engine);
        self.reload_accounts()?;
        let (changes, outcome) = plan(self, &self.accounts.directory())?;
        if !changes.is_empty() {
            self.check_has_secret("a user would protect nothing without a secret")?;
            tables::write(&self.engine, &changes, planned_at).await?;
            let followed = self.reload_accounts();
            followed.map_err(|error| Error::new(ErrorKind::OutcomeUnknown, error.message()))?;
            self.spread_news().await;
        }
        Ok(outcome)
    }
}

struct Planner<'a> {
    node: &'a Node,
    directory: &'a Directory,
    actor: &'a Identity,
    /// Of the database that is being granted.
    since: Since,
}

impl Planner<'_> {
    fn plan(&self, request: Request, verifier: Option<Arc<Verifier>>) -> Result<Plan> {
        let change = match request {
            Request::CreateUser {
                name,
                options,
                if_missing,
            } => {
                self.require_superuser("create users")?;
                if if_missing && self.user(&name).is_ok() {
                    return Ok((Vec::new(), Outcome::Done));
                }
                return self.create_user(&name, options.is_superuser == Some(true), verifier);
            }
            Request::AlterUser { name, options } => {
                Some(self.alter_user(&name, options.is_superuser, verifier)?)
            }
            Request::DropUser { name, if_exists } => self.drop_user(&name, if_exists)?,
            Request::Grant {
                rights,
                database,
                user,
                is_revoke,
            } => Some(self.grant(rights, &database, &user, is_revoke)?),
            Request::CreateToken { user } => {
                return self.create_token(user.as_deref().unwrap_or(self.actor.user()));
            }
            Request::DropToken { id, if_exists } => self.drop_token(&id, if_exists)?,
        };
        Ok((Vec::from_iter(change), Outcome::Done))
    }

    fn create_user(
        &self,
        name: &str,
        is_superuser: bool,
        verifier: Option<Arc<Verifier>>,
    ) -> Result<Plan> {
        check_name(name)?;
        if self.user(name).is_ok() {
            let message = format!("user \"{name}\" already exists");
            return Err(Error::new(ErrorKind::DuplicateObject, message));
        }
        let no_password = || invalid("a user needs a password: add PASSWORD '…'");
        let account = Account {
            id: new_id()?,
            name: name.into(),
            is_superuser,
            verifier: verifier.ok_or_else(no_password)?,
        };
        let outcome = match self.directory.has_users() {
            true => Outcome::Done,
            false if is_superuser => Outcome::FirstUser(Identity::new(
                account.name.clone(),
                Proof::Password {
                    user_id: account.id,
                },
            )),
            false => {
                return Err(invalid(
                    "the first user turns authentication on, so it must be able to manage the \
                     others: add SUPERUSER, or start the server with --admin-password",
                ));
            }
        };
        Ok((put_user(self.directory, account)?, outcome))
    }

    fn alter_user(
        &self,
        name: &str,
        is_superuser: Option<bool>,
        verifier: Option<Arc<Verifier>>,
    ) -> Result<Change> {
        match is_superuser {
            Some(_) => self.require_superuser("change who is a superuser")?,
            None => self.require_owner(name, "change a password")?,
        }
        let old = &self.user(name)?.account;
        if is_superuser == Some(false) {
            self.check_not_last_superuser(name)?;
        }
        Ok(Change::PutUser(Account {
            is_superuser: is_superuser.unwrap_or(old.is_superuser),
            verifier: verifier.unwrap_or_else(|| old.verifier.clone()),
            ..old.clone()
        }))
    }

    fn drop_user(&self, name: &str, if_exists: bool) -> Result<Option<Change>> {
        self.require_superuser("drop users")?;
        if if_exists && self.user(name).is_err() {
            return Ok(None);
        }
        let name = self.user(name)?.account.name.clone();
        self.check_not_last_superuser(&name)?;
        Ok(Some(Change::DropUser(name)))
    }

    fn grant(&self, rights: Grant, database: &str, user: &str, is_revoke: bool) -> Result<Change> {
        self.require_superuser(GRANTING)?;
        let (database, user) = (
            self.node.client_database(database)?.database_id,
            self.user(user)?,
        );
        if is_revoke && user.account.is_superuser {
            return Err(invalid(
                "a superuser may use every database: first run ALTER USER … NOSUPERUSER",
            ));
        }
        let old = user.grants.get(&database).copied().unwrap_or_default();
        let grant = match is_revoke {
            // Whoever can write can read, so to stop the reading both must go.
            true => Grant {
                read: old.read && !rights.read,
                write: old.write && !rights.write && !rights.read,
            },
            false => Grant {
                read: old.read || rights.read,
                write: old.write || rights.write,
            },
        };
        Ok(Change::SetGrant {
            user: user.account.name.clone(),
            database,
            grant,
            since: user.since.get(&database).copied().unwrap_or(self.since),
        })
    }

    fn create_token(&self, user: &str) -> Result<Plan> {
        self.require_owner(user, "create a token")?;
        if !self.directory.has_users() {
            return Err(invalid(
                "a token belongs to a user, and there are none: start the server with --admin-password",
            ));
        }
        let (user, limit) = (self.user(user)?, self.node.limits().max_tokens);
        if user.tokens.len() >= limit {
            let message = format!("a user may have {limit} tokens (--max-tokens); drop one first");
            return Err(Error::new(ErrorKind::TooBig, message));
        }
        let id: Arc<str> = format!("tok_{:016x}", new_id()?).into();
        let secret = BASE64_URL_SAFE_NO_PAD.encode(random::<32>()?);
        let token = format!("{id}{TOKEN_SEPARATOR}{secret}");
        let change = Change::PutToken(Token {
            id: id.clone(),
            user: user.account.name.clone(),
            created: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            hash: sha256(token.as_bytes()),
        });
        Ok((vec![change], Outcome::Token { id, token }))
    }

    fn drop_token(&self, id: &str, if_exists: bool) -> Result<Option<Change>> {
        // Someone who has found a token may well paste all of it.
        let id = id.split_once(TOKEN_SEPARATOR).map_or(id, |(id, _)| id);
        let restricted = self.directory.restricted_user(self.actor)?;
        let is_visible = restricted.is_none_or(|user| user.tokens.contains(id));
        match self.directory.tokens.get(id).filter(|_| is_visible) {
            Some(token) => Ok(Some(Change::DropToken(token.id.clone()))),
            None if if_exists => Ok(None),
            None => {
                let message = "there is no token with that id; SHOW TOKENS lists them";
                Err(Error::new(ErrorKind::UndefinedObject, message))
            }
        }
    }

    fn user(&self, name: &str) -> Result<&User> {
        self.directory.users.get(name).ok_or_else(|| {
            let message = format!("user \"{name:.128}\" does not exist; SHOW USERS lists them");
            Error::new(ErrorKind::UndefinedObject, message)
        })
    }

    fn require_superuser(&self, action: &str) -> Result<()> {
        self.directory.require_superuser(self.actor, action)
    }

    /// A token cannot make new credentials, or dropping it would not shut its holder out.
    fn require_owner(&self, name: &str, action: &str) -> Result<()> {
        match (
            self.directory.restricted_user(self.actor)?,
            self.actor.proof(),
        ) {
            (Some(_), _) if name != self.actor.user() => {
                self.require_superuser(&format!("{action} for another user"))
            }
            (Some(_), Proof::Token { .. }) => Err(denied(&format!(
                "{action} with a token: log in with the password"
            ))),
            _ => Ok(()),
        }
    }

    /// Invariant 2.
    fn check_not_last_superuser(&self, name: &str) -> Result<()> {
        let is_another = |user: &User| user.account.is_superuser && *user.account.name != *name;
        if self.directory.users.values().any(is_another) {
            return Ok(());
        }
        let message = format!("\"{name}\" is the last superuser: make another one first");
        Err(Error::new(ErrorKind::ObjectInUse, message))
    }
}

pub(super) fn put_user(directory: &Directory, account: Account) -> Result<Vec<Change>> {
    let mut changes = vec![Change::PutUser(account)];
    if !directory.has_users() {
        changes.push(Change::SetDecoyKey(random()?));
    }
    Ok(changes)
}

/// HTTP's Basic scheme ends a name at the first colon.
fn check_name(name: &str) -> Result<()> {
    let is_forbidden = |character: char| character == ':' || character.is_control();
    if (1..=MAX_NAME_LENGTH).contains(&name.len()) && !name.contains(is_forbidden) {
        return Ok(());
    }
    Err(invalid(&format!(
        "a user name has 1 to {MAX_NAME_LENGTH} bytes, and no colon or control character"
    )))
}

pub(super) fn new_id() -> Result<i64> {
    random().map(i64::from_le_bytes)
}

fn invalid(message: &str) -> Error {
    Error::new(ErrorKind::Invalid, message)
}
