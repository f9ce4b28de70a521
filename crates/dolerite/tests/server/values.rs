//! Values and statements arrive as they were sent, or with an error.

use postgres::types::Type;

use crate::common::{Server, rows};
use crate::support::run;

#[test]
fn integers_are_exact() {
    let server = Server::start();
    let mut client = server.connect();
    let odd = 9_007_199_254_740_993_i64;
    let sql = "SELECT $1::int8, typeof($1), 9223372036854775807";
    let statement = client.prepare_typed(sql, &[Type::INT8]).unwrap();
    let row = client.query_one(&statement, &[&odd]).unwrap();
    assert_eq!(
        (row.get(0), row.get(1), row.get(2)),
        (odd, "integer", i64::MAX)
    );
}

#[test]
fn a_value_that_does_not_fit_its_type_is_never_altered() {
    let server = Server::start();
    let mut client = server.connect();
    run(
        &mut client,
        "CREATE TABLE m(a INTEGER, b REAL); INSERT INTO m VALUES (5000000000, 0.5)",
    );
    let statement = client.prepare("SELECT a, b FROM m").unwrap();
    let row = client.query_one(&statement, &[]).unwrap();
    assert_eq!((row.get(0), row.get(1)), (5_000_000_000_i64, 0.5_f64));

    run(&mut client, "INSERT INTO m VALUES ('n/a', 1)");
    let error = client.query(&statement, &[]).unwrap_err();
    assert!(
        error
            .as_db_error()
            .unwrap()
            .message()
            .contains("column \"a\""),
        "{error:?}"
    );
    assert_eq!(rows(&mut client, "SELECT a FROM m"), ["5000000000", "n/a"]);
}

#[test]
fn no_statement_is_dropped() {
    let server = Server::start();
    let mut client = server.connect();
    run(&mut client, "CREATE TABLE g(x)");
    let script = "INSERT INTO g VALUES(1); INSERT INTO g VALUES(2); -- end";
    let error = client.execute(script, &[]).unwrap_err();
    assert_eq!(error.code().unwrap().code(), "42601");
    run(&mut client, script);
    assert_eq!(rows(&mut client, "SELECT x FROM g"), ["1", "2"]);
}

#[test]
fn parameters_are_bound_by_number() {
    let server = Server::start();
    let mut client = server.connect();
    let row = client
        .query_one("SELECT $2::text, $1::text", &[&"x", &"y"])
        .unwrap();
    assert_eq!((row.get(0), row.get(1)), ("y", "x"));

    // SQLite alone would take the cast for a part of the name.
    let cast = client
        .prepare_typed("SELECT typeof($1::int)", &[Type::TEXT])
        .unwrap();
    assert_eq!(
        client.query_one(&cast, &[&"7"]).unwrap().get::<_, &str>(0),
        "integer"
    );
}
