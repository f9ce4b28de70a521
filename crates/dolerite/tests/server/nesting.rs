//! However deeply a request nests, it gets a result or an error, and the server goes on.

use std::process::Command;

use postgres::Client;

use crate::byte_client::{ByteClient, Protocol};
use crate::common::{BINARY, Server, try_rows};
use crate::support::*;

/// Gives each thread the smallest stack that the server uses.
const SMALL_STACKS: &str = "ulimit -d 524288";
const TOO_COMPLEX: &str = "too complex";

fn joined(count: usize, separator: &str, part: impl Fn(usize) -> String) -> String {
    Vec::from_iter((1..=count).map(part)).join(separator)
}

fn nested(before: &str, core: &str, after: &str, depth: usize) -> String {
    format!("{}{core}{}", before.repeat(depth), after.repeat(depth))
}

/// Flattening makes one expression of them all.
fn chained_ctes(count: usize, expression: &str) -> String {
    let link = |n| format!("c{n} AS (SELECT {expression} AS x FROM c{})", n - 1);
    let links = joined(count, ", ", link);
    format!("WITH c0 AS (SELECT x FROM t), {links} SELECT x FROM c{count}")
}

fn sum() -> String {
    format!("x{}", "+1".repeat(900))
}

/// SQLite's limit on the terms of a compound does not apply to one that ends in `VALUES`.
fn long_compound(terms: usize) -> String {
    format!("{}VALUES (1)", "SELECT 1 UNION ALL ".repeat(terms))
}

/// Each is a schema, and a statement that goes deep on it.
fn cases() -> Vec<(String, String)> {
    let alone = |sql: String| (String::new(), sql);
    let select = |expression: String| alone(format!("SELECT {expression} FROM t"));
    let chain =
        |count, link: &dyn Fn(usize, usize) -> String| joined(count, ";", |n| link(n, n - 1));
    let json = |depth| nested("[", "1", "]", depth);
    let fts = |module: &str, query: String| {
        (
            format!("CREATE VIRTUAL TABLE f USING {module}(a); INSERT INTO f VALUES ('a')"),
            format!("SELECT count(*) FROM f WHERE f MATCH '{query}'"),
        )
    };
    let mut cases = vec![
        alone(chained_ctes(100, &sum())),
        alone(chained_ctes(60, &nested("abs(", "x", ")", 400))),
        alone(chained_ctes(60, &format!("x{}", " AND 1=1".repeat(900)))),
        alone(chained_ctes(5000, "x")),
        alone(chained_ctes(900, "sum(x) OVER ()")),
        alone(long_compound(40_000)),
        alone(format!(
            "{} ORDER BY 1",
            long_compound(400).replace("VALUES (1)", "SELECT 1")
        )),
        alone(format!(
            "VALUES (row_number() OVER ()){}",
            ", (random())".repeat(40_000)
        )),
        alone(nested("SELECT * FROM (", "SELECT 1", " LIMIT 1)", 5000)),
        select(format!("x{}", " COLLATE nocase".repeat(200_000))),
        select(format!("0{}", " AND 0".repeat(100_000))),
        select(format!("x{}", "::int".repeat(100_000))),
        select(nested("(", "x", ")", 2400)),
        select(nested("(", "x", ")", 100_000)),
        select(nested("(SELECT ", "x", ")", 600)),
        select(format!(
            "'{}' LIKE '{}'",
            "a".repeat(25_000),
            "%a".repeat(25_000)
        )),
        select(format!(
            "'{}' GLOB '{}'",
            "a".repeat(25_000),
            "*a".repeat(25_000)
        )),
        select(format!("json('{}')", json(100_000))),
        select(format!(
            "json_patch('{0}', '{0}')",
            nested("{\"a\":", "1", "}", 999)
        )),
        select(format!("json_set('{{}}', '${}', 1)", ".a".repeat(100_000))),
        (
            format!(
                "CREATE VIEW v0 AS SELECT x FROM t; {}",
                chain(100, &|n, m| format!(
                    "CREATE VIEW v{n} AS SELECT {} AS x FROM v{m}",
                    sum()
                ))
            ),
            "SELECT x FROM v100".to_owned(),
        ),
        (
            format!(
                "CREATE TABLE k0(id PRIMARY KEY); INSERT INTO k0 VALUES (1); {}",
                chain(1100, &|n, m| format!(
                    "CREATE TABLE k{n}(id PRIMARY KEY REFERENCES k{m} ON DELETE CASCADE)"
                ))
            ),
            "DELETE FROM k0".to_owned(),
        ),
        (
            format!(
                "CREATE TABLE g0(x); {}",
                chain(1100, &|n, m| format!(
                    "CREATE TABLE g{n}(x); CREATE TRIGGER r{n} AFTER INSERT ON g{n} BEGIN INSERT INTO g{m} VALUES (1); END"
                ))
            ),
            "INSERT INTO g1100 VALUES (1)".to_owned(),
        ),
        (
            format!(
                "CREATE TABLE w(c0, {}); INSERT INTO w VALUES (1)",
                joined(60, ", ", |n| format!(
                    "c{n} AS (c{}{})",
                    n - 1,
                    "+1".repeat(400)
                ))
            ),
            "SELECT c60 FROM w".to_owned(),
        ),
        // Each of these tables runs a statement on the one before, from inside its own step.
        (
            format!(
                "CREATE TABLE e0(a); INSERT INTO e0 VALUES (1); {}",
                chain(700, &|n, m| format!(
                    "CREATE VIRTUAL TABLE e{n} USING fts4(a, content=e{m})"
                ))
            ),
            "SELECT a FROM e700".to_owned(),
        ),
    ];
    // SQLite goes by the view that it has read, while types are inferred from the stored text.
    for text in [
        format!("SELECT {}", nested("(", "1", ")", 500_000)),
        format!("SELECT {} FROM", nested("(", "1", ")", 500_000)),
        format!("SELECT 1 ORDER BY {}1", "-+".repeat(500_000)),
    ] {
        let schema = format!(
            "PRAGMA writable_schema = ON; CREATE VIEW v AS SELECT 1 AS x;
             UPDATE sqlite_schema SET sql = 'CREATE VIEW v AS {text}' WHERE name = 'v'"
        );
        cases.push((schema, "SELECT x FROM v".to_owned()));
    }
    for module in ["fts4", "fts5"] {
        cases.push(fts(module, nested("(", "a", ")", 100_000)));
        cases.push(fts(module, format!("a{}", " NOT a".repeat(20_000))));
    }
    cases
}

fn start(shell_setup: &str) -> (Server, Client) {
    let server = Server::after(shell_setup, &["--threads=1"]);
    let mut client = server.connect();
    run(&mut client, "CREATE TABLE t(x); INSERT INTO t VALUES (1)");
    (server, client)
}

#[test]
fn no_statement_exhausts_the_smallest_stack() {
    let (_server, mut client) = start(SMALL_STACKS);
    for (schema, sql) in cases() {
        run(&mut client, "BEGIN");
        // The extended protocol also infers types, with a parser of its own.
        let outcome = try_rows(&mut client, &schema).and_then(|_| client.query(&sql, &[]));
        let error = outcome.err().map(|error| {
            let error = error.as_db_error();
            error
                .unwrap_or_else(|| panic!("no answer to {sql:.100}"))
                .message()
                .to_owned()
        });
        println!("{sql:.70}: {:.100}", error.as_deref().unwrap_or("a result"));
        assert_eq!(one(&mut client, "ROLLBACK; SELECT x FROM t"), "1");
    }
}

#[test]
fn what_fits_gives_its_result_and_the_rest_is_refused_on_every_protocol() {
    let (server, mut client) = start("true");
    assert_eq!(one(&mut client, &chained_ctes(5, &sum())), "4501");
    match try_rows(&mut client, &chained_ctes(20, &sum())) {
        Ok(rows) => assert_eq!(rows, ["18001"]),
        // The server gets the small stack of a machine with little memory.
        Err(error) => assert!(format!("{error:?}").contains(TOO_COMPLEX)),
    }
    let deep = chained_ctes(200, &sum());
    assert_eq!(fails(&mut client, &deep, "54000", TOO_COMPLEX), "");
    for protocol in [Protocol::Http, Protocol::Bedrock] {
        let mut peer = ByteClient::admitted(&server, protocol);
        assert!(peer.send(&protocol.request(&deep)).receives(TOO_COMPLEX));
    }
    assert_eq!(one(&mut client, "SELECT x FROM t"), "1");
}

#[test]
fn an_imported_schema_cannot_exhaust_the_stack() {
    let (server, mut client) = start(SMALL_STACKS);
    for (number, query) in [chained_ctes(100, &sum()), long_compound(40_000)]
        .iter()
        .enumerate()
    {
        // Opening the FTS table compiles the view, which this process therefore must not do.
        let path = server.scratch().join(format!("{number}.db"));
        let file = rusqlite::Connection::open(&path).unwrap();
        let schema = "CREATE TABLE t(x); CREATE VIEW v AS SELECT 1 AS x;
                      CREATE VIRTUAL TABLE f USING fts4(content=v); PRAGMA writable_schema = ON";
        file.execute_batch(schema).unwrap();
        let replace = "UPDATE sqlite_schema SET sql = 'CREATE VIEW v AS ' || ? WHERE name = 'v'";
        file.execute(replace, [query]).unwrap();
        drop(file);

        let mut import = Command::new(BINARY);
        import.args(["import", "other"]).arg(&path);
        let output = import
            .arg(format!("--server=http://{}", server.http))
            .output()
            .unwrap();
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(TOO_COMPLEX),
            "{output:?}"
        );
        assert_eq!(one(&mut client, "SELECT x FROM t"), "1");
    }
}
