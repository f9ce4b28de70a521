//! Changing users, grants and tokens: who may make each change, and which changes would lock everyone out.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use dolerite_archive::Time;
use dolerite_engine::sql::statement::{AccountRequest, Privileges};
use dolerite_engine::{Error, ErrorKind, Result};
use dolerite_platform::clock;

use super::Accounts;
use super::directory::{Account, Change, Directory, Grant, GrantedAt, Rights, Token, User};
use super::login::TOKEN_SEPARATOR;
use super::password::{Verifier, sha256};
use crate::error::{denied, invalid};
use crate::identity::{Identity, Proof};
use crate::placement::Placements;
use crate::random::random;

/// This is PostgreSQL's limit, so that none of its tools cuts a name short.
const MAX_NAME_LENGTH: usize = 63;
const GRANTING: &str = "grant and revoke";

pub(crate) enum AccountOutcome {
    Done,
    /// The session that creates the first user goes on as that user, or it would be locked out.
    FirstUser(Identity),
    Token {
        id: Arc<str>,
        token: String,
    },
}

type Plan = (Vec<Change>, AccountOutcome);

pub(crate) struct AccountManager {
    pub accounts: Arc<Accounts>,
    pub placements: Arc<Placements>,
    pub max_tokens: usize,
}

impl AccountManager {
    /// Returns once the change is durable. In a cluster, this must run on the leader of shard 0.
    pub async fn apply(
        &self,
        actor: &Identity,
        mut request: AccountRequest,
    ) -> Result<AccountOutcome> {
        // Whatever has to wait is done first, since planning holds the directory's lock.
        let mut verifier = None;
        if let Some(password) = request
            .options_mut()
            .and_then(|options| options.password.take())
        {
            let derive = move || Verifier::new(&password);
            verifier = Some(Arc::new(self.accounts.hasher.run(derive).await?));
        }
        let mut granted_at = GrantedAt::default();
        if let AccountRequest::Grant {
            database,
            is_revoke: false,
            ..
        } = &request
        {
            self.accounts.require_superuser(actor, GRANTING)?;
            granted_at.commit = self.placements.latest_commit(database).await?;
            granted_at.time = Time::now();
        }
        let actor = actor.clone();
        let placements = self.placements.clone();
        let max_tokens = self.max_tokens;
        let plan = move |directory: &Directory| {
            let planner = Planner {
                directory,
                placements,
                max_tokens,
                actor,
                verifier,
                granted_at,
            };
            planner.plan(request)
        };
        self.accounts.change(plan).await
    }
}

/// Checks one request against the directory, and turns it into changes.
struct Planner<'a> {
    directory: &'a Directory,
    placements: Arc<Placements>,
    max_tokens: usize,
    actor: Identity,
    /// The verifier of the password that the request sets, if it sets one.
    verifier: Option<Arc<Verifier>>,
    /// Where the database stands that the request grants, if it grants one.
    granted_at: GrantedAt,
}

impl Planner<'_> {
    fn plan(&self, request: AccountRequest) -> Result<Plan> {
        let change = match request {
            AccountRequest::CreateUser {
                name,
                options,
                if_missing,
            } => {
                return self.create_user(&name, options.is_superuser == Some(true), if_missing);
            }
            AccountRequest::AlterUser { name, options } => {
                Some(self.alter_user(&name, options.is_superuser)?)
            }
            AccountRequest::DropUser { name, if_exists } => self.drop_user(&name, if_exists)?,
            AccountRequest::Grant {
                rights,
                database,
                user,
                is_revoke,
            } => Some(self.grant(rights, &database, &user, is_revoke)?),
            AccountRequest::CreateToken { user } => {
                return self.create_token(user.as_deref().unwrap_or(self.actor.user()));
            }
            AccountRequest::DropToken { id, if_exists } => self.drop_token(&id, if_exists)?,
        };
        Ok((Vec::from_iter(change), AccountOutcome::Done))
    }

    fn create_user(&self, name: &str, is_superuser: bool, if_missing: bool) -> Result<Plan> {
        self.require_superuser("create users")?;
        check_name(name)?;
        if self.user(name).is_ok() {
            if if_missing {
                return Ok((Vec::new(), AccountOutcome::Done));
            }
            let message = format!("user \"{name}\" already exists");
            return Err(Error::new(ErrorKind::DuplicateObject, message));
        }
        let no_password = || invalid("a user needs a password: add PASSWORD '…'");
        let account = Account {
            id: new_id()?,
            name: name.into(),
            is_superuser,
            verifier: self.verifier.clone().ok_or_else(no_password)?,
        };
        let outcome = if self.directory.has_users() {
            AccountOutcome::Done
        } else if is_superuser {
            let user_id = account.id;
            AccountOutcome::FirstUser(Identity::new(name.into(), Proof::Password { user_id }))
        } else {
            return Err(invalid(
                "the first user turns authentication on, so it must be able to manage the \
                 others: add SUPERUSER, or start the server with --admin-password",
            ));
        };
        Ok((put_user(self.directory, account)?, outcome))
    }

    fn alter_user(&self, name: &str, is_superuser: Option<bool>) -> Result<Change> {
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
            verifier: self.verifier.as_ref().unwrap_or(&old.verifier).clone(),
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

    fn grant(
        &self,
        rights: Privileges,
        database: &str,
        user: &str,
        is_revoke: bool,
    ) -> Result<Change> {
        self.require_superuser(GRANTING)?;
        let database = self.placements.existing(database)?.database_id;
        let user = self.user(user)?;
        if is_revoke && user.is_superuser() {
            return Err(invalid(
                "a superuser may use every database: first run ALTER USER … NOSUPERUSER",
            ));
        }
        let mut grant = user.grants.get(&database).copied().unwrap_or(Grant {
            rights: Rights::default(),
            granted_at: self.granted_at,
        });
        if is_revoke {
            // Whoever can write can read, so to stop the reading both must go.
            grant.rights.read &= !rights.read;
            grant.rights.write &= !rights.write && !rights.read;
        } else {
            grant.rights.read |= rights.read;
            grant.rights.write |= rights.write;
        }
        let user = user.account.name.clone();
        Ok(Change::SetGrant {
            user,
            database,
            grant,
        })
    }

    fn create_token(&self, user: &str) -> Result<Plan> {
        self.require_owner(user, "create a token")?;
        if !self.directory.has_users() {
            return Err(invalid(
                "a token belongs to a user, and there are none: start the server with --admin-password",
            ));
        }
        let user = self.user(user)?;
        let limit = self.max_tokens;
        if user.token_ids.len() >= limit {
            let message = format!("a user may have {limit} tokens (--max-tokens); drop one first");
            return Err(Error::new(ErrorKind::TooBig, message));
        }
        let id: Arc<str> = format!("tok_{:016x}", new_id()?).into();
        let secret = BASE64_URL_SAFE_NO_PAD.encode(random::<32>()?);
        let token = format!("{id}{TOKEN_SEPARATOR}{secret}");
        let change = Change::PutToken(Token {
            id: id.clone(),
            user: user.account.name.clone(),
            created: humantime::format_rfc3339_seconds(clock::wall_time()).to_string(),
            hash: sha256(token.as_bytes()),
        });
        Ok((vec![change], AccountOutcome::Token { id, token }))
    }

    fn drop_token(&self, id: &str, if_exists: bool) -> Result<Option<Change>> {
        // Someone who has found a leaked token may well paste all of it, and not just its id.
        let id = id.split_once(TOKEN_SEPARATOR).map_or(id, |(id, _)| id);
        let restricted = self.directory.restricted_user(&self.actor)?;
        let is_visible = restricted.is_none_or(|user| user.token_ids.contains(id));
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
        self.directory.require_superuser(&self.actor, action)
    }

    /// Requires a superuser, or the user `name` with a password. If a token could make new credentials, dropping it
    /// would not shut its holder out.
    fn require_owner(&self, name: &str, action: &str) -> Result<()> {
        let restricted = self.directory.restricted_user(&self.actor)?;
        match (restricted, self.actor.proof()) {
            (Some(_), _) if name != self.actor.user() => {
                self.require_superuser(&format!("{action} for another user"))
            }
            (Some(_), Proof::Token { .. }) => Err(denied(&format!(
                "{action} with a token: log in with the password"
            ))),
            _ => Ok(()),
        }
    }

    /// Keeps at least one superuser (invariant 2).
    fn check_not_last_superuser(&self, name: &str) -> Result<()> {
        let is_another = |user: &User| user.is_superuser() && user.name() != name;
        if self.directory.users.values().any(is_another) {
            return Ok(());
        }
        let message = format!("\"{name}\" is the last superuser: make another one first");
        Err(Error::new(ErrorKind::ObjectInUse, message))
    }
}

/// The first user brings the key for decoy salts with it.
pub(super) fn put_user(directory: &Directory, account: Account) -> Result<Vec<Change>> {
    let mut changes = vec![Change::PutUser(account)];
    if !directory.has_users() {
        changes.push(Change::SetDecoyKey(random()?));
    }
    Ok(changes)
}

/// A colon is refused because HTTP's Basic scheme ends the name at the first one.
fn check_name(name: &str) -> Result<()> {
    let is_forbidden = |character: char| character == ':' || character.is_control();
    if (1..=MAX_NAME_LENGTH).contains(&name.len()) && !name.contains(is_forbidden) {
        return Ok(());
    }
    Err(invalid(format!(
        "a user name has 1 to {MAX_NAME_LENGTH} bytes, and no colon or control character"
    )))
}

pub(super) fn new_id() -> Result<i64> {
    random().map(i64::from_le_bytes)
}
