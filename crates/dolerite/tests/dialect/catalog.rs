use crate::common::{Server, rows, try_rows};

#[test]
fn the_lookups_of_drivers_are_answered() {
    let server = Server::start();
    let mut client = server.connect();
    rows(&mut client, "CREATE TABLE t(a); CREATE VIEW v AS SELECT 1");
    let kind = "SELECT relkind FROM pg_catalog.pg_class WHERE oid=$1::pg_catalog.regclass";
    for (name, expected) in [("t", "r"), ("v", "v")] {
        assert_eq!(
            client.query_one(kind, &[&name]).unwrap().get::<_, &str>(0),
            expected
        );
    }
    client.query_one(kind, &[&"absent"]).unwrap_err();

    let hstore = "SELECT typname AS name, oid, typarray AS array_oid, oid::regtype::text AS regtype, \
                  typdelim AS delimiter FROM pg_type t WHERE t.oid = to_regtype($1) ORDER BY t.oid";
    assert!(client.query(hstore, &[&"hstore"]).unwrap().is_empty());
}

#[test]
fn any_other_catalog_query_says_what_to_use_instead() {
    let server = Server::start();
    let mut client = server.connect();
    for sql in [
        "SELECT relname FROM pg_catalog.pg_class",
        "SELECT relname FROM pg_catalog.pg_class WHERE relname !~ '^x'",
        "SELECT '{}'::int[] FROM pg_catalog.pg_class",
        "SELECT pg_catalog.pg_get_userbyid(1)",
        "SELECT tablename FROM pg_tables",
        "SELECT table_name FROM information_schema.tables",
        "SELECT 't'::regclass",
    ] {
        let error = try_rows(&mut client, sql).unwrap_err();
        let error = error.as_db_error().unwrap();
        let said = format!("{} {}", error.message(), error.hint().unwrap_or_default());
        assert!(
            said.contains("no pg_catalog") && said.contains("sqlite_schema"),
            "{sql}: {said}"
        );
    }
}

#[test]
fn the_names_of_the_catalog_are_free_for_use() {
    let server = Server::start();
    let mut client = server.connect();
    rows(&mut client, "ATTACH ':memory:' AS pg_catalog");
    rows(
        &mut client,
        "CREATE TABLE pg_catalog.pg_class(relname); INSERT INTO pg_catalog.pg_class(relname) VALUES ('mine')",
    );
    assert_eq!(
        rows(&mut client, "SELECT relname FROM pg_catalog.pg_class"),
        ["mine"]
    );
}
