//! Users and grants as roles and privileges.
//!
//! A grant covers a whole database, and whoever may write to one may also change its schema. So every object belongs
//! to the role `pg_database_owner`, whose members are the users who may write.

use super::model::Namespace;
use super::{Catalog, Grant, User, oid};
use crate::postgres::array;
use crate::{Code, Error, Result, excerpt};

pub(super) const OWNER: &str = "pg_database_owner";
pub(super) const OWNER_OID: u32 = 6171;

/// Each privilege on a table, with its letter in an access control list. A reader has only the first.
pub(super) const ON_TABLES: [(&str, char); 7] = [
    ("SELECT", 'r'),
    ("INSERT", 'a'),
    ("UPDATE", 'w'),
    ("DELETE", 'd'),
    ("TRUNCATE", 'D'),
    ("REFERENCES", 'x'),
    ("TRIGGER", 't'),
];

/// A row of `pg_roles`.
pub(super) struct Role {
    pub oid: u32,
    pub name: String,
    pub is_superuser: bool,
    pub grant: Option<Grant>,
}

impl Role {
    pub fn owner() -> Self {
        Self {
            oid: OWNER_OID,
            name: OWNER.to_owned(),
            is_superuser: false,
            grant: Some(Grant::Write),
        }
    }

    pub fn is_user(&self) -> bool {
        self.oid != OWNER_OID
    }

    pub fn is_member_of(&self, other: &Self) -> bool {
        let is_owner = !other.is_user() && self.grant == Some(Grant::Write);
        self.is_superuser || self.oid == other.oid || is_owner
    }

    /// What the role may do in the session's database.
    pub fn access(&self) -> Option<Grant> {
        self.grant.max(self.is_superuser.then_some(Grant::Write))
    }

    /// What the role may do with the objects of a schema.
    pub fn access_in(&self, namespace: Namespace) -> Option<Grant> {
        match namespace {
            Namespace::Public => self.access(),
            Namespace::Temporary => self.access().map(|_| Grant::Write),
            _ => self.access().map(|_| Grant::Read),
        }
    }
}

impl From<User> for Role {
    fn from(user: User) -> Self {
        Self {
            oid: oid::of_exact(&user.name),
            name: user.name,
            is_superuser: user.is_superuser,
            grant: user.grant,
        }
    }
}

pub(super) fn on_tables(grant: Option<Grant>) -> &'static [(&'static str, char)] {
    match grant {
        None => &[],
        Some(Grant::Read) => &ON_TABLES[..1],
        Some(Grant::Write) => &ON_TABLES,
    }
}

/// An access control list, which is NULL while nobody has a grant. `letters` are a reader's and a writer's.
pub(super) fn list<'a>(
    grants: impl Iterator<Item = (&'a str, Grant)>,
    letters: [&str; 2],
) -> Option<String> {
    let item = |(name, grant): (&str, Grant)| {
        let is_plain = (name.bytes()).all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        let name = match is_plain {
            true => name.to_owned(),
            false => crate::quote_name(name),
        };
        format!("{name}={}/{OWNER}", letters[grant as usize])
    };
    let items = Vec::from_iter(grants.map(item));
    (!items.is_empty()).then(|| array::literal(items.iter().map(|item| Some(item.as_str()))))
}

/// The list of an object in `namespace`.
pub(super) fn list_in(
    catalog: Catalog<'_>,
    namespace: Namespace,
    letters: [&str; 2],
) -> Result<Option<String>> {
    let users =
        (catalog.roles()?.iter()).filter(|it| it.is_user() && namespace == Namespace::Public);
    let grants = users.filter_map(|user| Some((&*user.name, user.grant?)));
    Ok(list(grants, letters))
}

/// Whether `role` has any of the privileges in the list `wanted`. `needed` tells which grant a privilege takes.
pub(super) fn has_any(
    role: &Role,
    access: Option<Grant>,
    wanted: &str,
    needed: impl Fn(&str) -> Option<Grant>,
) -> Result<bool> {
    let mut has_any = false;
    for privilege in wanted.split(',') {
        let upper = privilege.trim().to_ascii_uppercase();
        let plain = (upper.strip_suffix(" WITH GRANT OPTION"))
            .or_else(|| upper.strip_suffix(" WITH ADMIN OPTION"));
        let Some(needed) = needed(plain.unwrap_or(&upper)) else {
            let shown = excerpt(privilege.trim().as_bytes());
            let message = format!("unrecognized privilege type: {shown}");
            return Err(Error::new(Code::InvalidArgument, message));
        };
        // Only a superuser may grant.
        has_any |= access >= Some(needed) && (plain.is_none() || role.is_superuser);
    }
    Ok(has_any)
}
