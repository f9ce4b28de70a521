//! The tables of databases and roles, which have only what the session's user may know of.

use super::super::rights::{self, OWNER_OID};
use super::super::{Grant, oid};
use super::system::{DEFAULT_TABLESPACE, UTF8};
use super::{NULL, ONE, TEXTS, Table, one_if};
use crate::postgres::Type::*;

pub(super) fn tables() -> Vec<Table> {
    let roles = || {
        table! {
            "pg_catalog.pg_roles", 12000, 10 rows, |catalog| for it in catalog.roles()?, for () in ONE;
            rolname: Name [Hashed] = it.name,
            rolsuper: Bool = it.is_superuser,
            rolinherit: Bool = true,
            rolcreaterole: Bool = it.is_superuser,
            rolcreatedb: Bool = it.is_superuser,
            rolcanlogin: Bool = it.is_user(),
            rolreplication: Bool = false, rolconnlimit: Int4 = -1, rolpassword: Text = "********",
            rolvaliduntil: TimestampTz = NULL, rolbypassrls: Bool = false, rolconfig: TEXTS = NULL,
            oid: Oid [Hashed] = it.oid,
        }
    };
    vec![
        roles(),
        roles().renamed("pg_catalog.pg_authid", 1260),
        table! {
            "pg_catalog.pg_user", 12014, 10 rows, |catalog| for it in catalog.roles()?, for () in one_if(it.is_user());
            usename: Name [Hashed] = it.name,
            usesysid: Oid [Hashed] = it.oid,
            usecreatedb: Bool = it.is_superuser,
            usesuper: Bool = it.is_superuser,
            userepl: Bool = false, usebypassrls: Bool = false, passwd: Text = "********",
            valuntil: TimestampTz = NULL, useconfig: TEXTS = NULL,
        },
        table! {
            "pg_catalog.pg_auth_members", 1261, 10 rows, |catalog|
            for it in catalog.roles()?, for () in one_if(it.is_user() && it.grant == Some(Grant::Write));
            oid: Oid = it.oid,
            roleid: Oid = OWNER_OID,
            member: Oid [Hashed] = it.oid,
            grantor: Oid = OWNER_OID,
            admin_option: Bool = false, inherit_option: Bool = true, set_option: Bool = false,
        },
        table! {
            "pg_catalog.pg_database", 1262, 10 rows, |catalog| for it in catalog.databases()?, for () in ONE;
            oid: Oid [Hashed] = oid::of_exact(&it.name),
            datname: Name [Hashed] = it.name,
            datdba: Oid = OWNER_OID,
            encoding: Int4 = UTF8,
            datlocprovider: Char = "c", datistemplate: Bool = false, datallowconn: Bool = true,
            datconnlimit: Int4 = -1, datfrozenxid: Oid = 0, datminmxid: Oid = 0,
            dattablespace: Oid = DEFAULT_TABLESPACE,
            datcollate: Text = "C", datctype: Text = "C",
            daticulocale: Text = NULL, daticurules: Text = NULL, datcollversion: Text = NULL,
            datacl: TEXTS = rights::list(it.grants.iter().map(|(user, grant)| (&**user, *grant)), ["Tc", "CTc"]),
        },
    ]
}
