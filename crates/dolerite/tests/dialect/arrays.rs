//! Arrays as parameters and results. The cases that are only SQL are in `server/slt/postgres_arrays.slt`.

use postgres::types::Type;

use crate::common::{Server, assert_searches, rows};

#[test]
fn arrays_go_both_ways_in_binary() {
    let server = Server::start();
    let mut client = server.connect();
    rows(
        &mut client,
        "CREATE TABLE t (id int8, name text, data bytea, tags text[])",
    );
    let ids = vec![1, i64::MIN];
    let names = vec![Some(r#"a, "b"\"#), None];
    let data = vec![vec![0_u8, 255], Vec::new()];
    let insert =
        "INSERT INTO t SELECT *, $2::text[] FROM unnest($1::int8[], $2::text[], $3::bytea[])";
    assert_eq!(client.execute(insert, &[&ids, &names, &data]).unwrap(), 2);

    let select = "SELECT array_agg(id), array_agg(name), array_agg(data), max(tags) FROM t WHERE id = ANY($1)";
    let statement = client.prepare(select).unwrap();
    assert_eq!(statement.params(), [Type::INT8_ARRAY]);
    let row = client.query_one(&statement, &[&ids]).unwrap();
    assert_eq!(row.get::<_, Vec<i64>>(0), ids);
    assert_eq!(row.get::<_, Vec<Option<&str>>>(1), names);
    assert_eq!(row.get::<_, Vec<Vec<u8>>>(2), data);
    assert_eq!(row.get::<_, Vec<Option<&str>>>(3), names);
}

#[test]
fn any_uses_an_index() {
    let server = Server::start();
    let mut client = server.connect();
    for kind in [
        "int",
        "text",
        "uuid",
        "numeric(10,2)",
        "date",
        "timestamptz",
        "bytea",
    ] {
        let create = format!("DROP TABLE IF EXISTS t; CREATE TABLE t (id {kind} UNIQUE, other)");
        rows(&mut client, &create);
        assert_searches(&mut client, "SELECT other FROM t WHERE id = ANY('{NULL}')");
    }
}

#[test]
fn a_list_in_not_in_is_an_error() {
    let server = Server::start();
    let mut client = server.connect();
    rows(
        &mut client,
        "CREATE TABLE t (id int, name text); INSERT INTO t VALUES (1, 'a')",
    );
    let typed = client.prepare_typed("DELETE FROM t WHERE id NOT IN ($1)", &[Type::INT2_ARRAY]);
    let by_name = "DELETE FROM t WHERE name NOT IN ($1)";
    for error in [
        typed.unwrap_err(),
        client.execute(by_name, &[&"{a,b}"]).unwrap_err(),
    ] {
        assert!(
            error
                .as_db_error()
                .unwrap()
                .hint()
                .unwrap()
                .contains("<> ALL")
        );
    }
    assert_eq!(client.execute(by_name, &[&"a"]).unwrap(), 0);
    assert_eq!(client.execute(by_name, &[&"b"]).unwrap(), 1);
}
