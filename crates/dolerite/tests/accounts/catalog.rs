//! What PostgreSQL's catalog tells each user of users, databases and rights.

use crate::clients::*;
use crate::common::{Server, rows};

const USERS: &str = "SELECT rolname, rolsuper FROM pg_roles WHERE rolcanlogin ORDER BY 1";
const DATABASES: &str = "SELECT datname, datacl FROM pg_database ORDER BY 1";

#[test]
fn a_user_sees_only_itself_and_its_databases() {
    let (server, mut admin) = guarded(&[]);
    rows(&mut admin, "CREATE DATABASE secret");
    rows(&mut admin, "CREATE TABLE t(a)");
    member(&server, "writer", "WRITE");
    let reader = &mut member(&server, "reader", "READ");

    assert_eq!(rows(&mut admin, USERS), ["admin|t", "reader|f", "writer|f"]);
    assert_eq!(
        rows(&mut admin, DATABASES),
        [
            "app|{reader=Tc/pg_database_owner,writer=CTc/pg_database_owner}",
            "secret|NULL"
        ]
    );
    assert_eq!(rows(reader, USERS), ["reader|f"]);
    assert_eq!(
        rows(reader, DATABASES),
        ["app|{reader=Tc/pg_database_owner}"]
    );
    for (sql, expected) in [
        (
            "SELECT relacl FROM pg_class WHERE relname = 't'",
            "{reader=r/pg_database_owner}",
        ),
        ("SELECT count(*) FROM pg_auth_members", "0"),
        (
            "SELECT count(*) FROM information_schema.table_privileges WHERE grantee = 'writer'",
            "0",
        ),
        ("SELECT to_regrole('writer')", "NULL"),
    ] {
        assert_eq!(rows(reader, sql), [expected], "{sql}");
    }
    let oid = rows(&mut admin, "SELECT 'writer'::regrole::oid").remove(0);
    assert_eq!(
        rows(reader, &format!("SELECT pg_get_userbyid({oid})")),
        [format!("unknown (OID={oid})")]
    );
    // What is hidden gives the same error as what does not exist.
    for call in [
        "pg_database_size('secret')",
        "has_database_privilege('secret', 'CONNECT')",
        "has_table_privilege('writer', 't', 'SELECT')",
    ] {
        assert_fails(reader, &format!("SELECT {call}"), "42704", "does not exist");
    }
}

#[test]
fn privileges_follow_grants_at_once() {
    let (server, mut admin) = guarded(&[]);
    rows(&mut admin, "CREATE TABLE t(a)");
    let clerk = &mut member(&server, "clerk", "READ");
    let privileges = "SELECT has_table_privilege('t', 'SELECT'), has_table_privilege('t', 'INSERT'), \
        has_column_privilege('t', 'a', 'UPDATE'), has_schema_privilege('public', 'CREATE'), \
        has_database_privilege('app', 'CREATE'), pg_has_role('pg_database_owner', 'USAGE'), \
        has_table_privilege('t', 'SELECT WITH GRANT OPTION'), has_table_privilege('pg_class', 'DELETE')";
    assert_eq!(rows(clerk, privileges), ["t|f|f|f|f|f|f|f"]);
    rows(&mut admin, "GRANT WRITE ON DATABASE app TO clerk");
    assert_eq!(rows(clerk, privileges), ["t|t|t|t|t|t|f|f"]);
    assert_eq!(rows(&mut admin, privileges), ["t|t|t|t|t|t|t|f"]);

    rows(&mut admin, "REVOKE ALL ON DATABASE app FROM clerk");
    let asked = "SELECT has_table_privilege('clerk', 't', 'SELECT')";
    assert_eq!(rows(&mut admin, asked), ["f"]);
    assert_fails(clerk, "SELECT relname FROM pg_class", DENIED, "revoked");
}

#[test]
fn the_client_that_creates_the_first_user_goes_on_as_that_user() {
    let server = Server::start();
    let client = &mut server.connect();
    let user = rows(client, "SELECT current_user").remove(0);
    assert_eq!(rows(client, USERS), [format!("{user}|t")]);
    rows(client, "CREATE USER first PASSWORD 'pw' SUPERUSER");
    assert_eq!(rows(client, USERS), ["first|t"]);
}
