//! JSON in files that stock SQLite reads and writes. The cases that are only SQL are in `server/slt/postgres_json.slt`.

use rusqlite::Connection;

use crate::common::{Server, assert_searches, rows};

/// Exports the database, runs `work` on the file, and imports it again.
fn in_stock_sqlite(server: &Server, work: impl FnOnce(&Connection)) {
    let file = server.scratch().join("copy.db");
    let path = file.to_str().unwrap();
    server.run(&["export", "app", path]);
    work(&Connection::open(path).unwrap());
    server.run(&["import", "--replace", "app", path]);
}

#[test]
fn stock_sqlite_reads_the_digits_of_a_bare_number() {
    let server = Server::start();
    // The bytes of `7.10` and of `3100` are also values in SQLite's binary JSON.
    let numbers = [
        "12345678901234567890123",
        "1.10",
        "7.10",
        "3100",
        "-0",
        "1e3",
        "0.1",
        "2.0",
    ];
    let values = Vec::from_iter(numbers.map(|number| format!("('{number}')"))).join(", ");
    let create =
        format!("CREATE TABLE t (j json CHECK (json_valid(j))); INSERT INTO t VALUES {values}");
    rows(&mut server.connect(), &create);
    in_stock_sqlite(&server, |sqlite| {
        let all = sqlite.query_row("SELECT json_group_array(json(j)) FROM t", [], |row| {
            row.get(0)
        });
        assert_eq!(all, Ok(format!("[{}]", numbers.join(","))));
    });
    assert_eq!(rows(&mut server.connect(), "SELECT j FROM t"), numbers);
}

#[test]
fn jsonb_is_one_value_however_it_was_stored() {
    let server = Server::start();
    rows(&mut server.connect(), "CREATE TABLE t (d jsonb)");
    in_stock_sqlite(&server, |sqlite| {
        let insert = r#"INSERT INTO t VALUES ('{"bb":1e1,"a":"\u00e9"}'), (jsonb('{"bb":10,"a":"é"}')), (1.5)"#;
        sqlite.execute_batch(insert).unwrap();
    });
    let mut client = server.connect();
    let normal = r#"{"a": "é", "bb": 10}"#;
    assert_eq!(
        rows(&mut client, "SELECT d FROM t"),
        [normal, normal, "1.5"]
    );
    assert_eq!(
        rows(&mut client, "SELECT DISTINCT d FROM t ORDER BY d"),
        ["1.5", normal]
    );
    let found = format!("SELECT count(*) FROM t WHERE d = '{normal}' AND d ->> 'bb' = '10'");
    assert_eq!(rows(&mut client, &found), ["2"]);
}

#[test]
fn an_index_on_a_part_is_used_whoever_made_it() {
    let server = Server::start();
    rows(
        &mut server.connect(),
        r#"CREATE TABLE ours (d jsonb); CREATE TABLE theirs (d jsonb);
           CREATE INDEX ON ours ((d ->> 'k'));
           CREATE INDEX ON ours (lower(d ->> 'name'));
           CREATE INDEX ON ours (((d #>> '{a,n}')::int));
           INSERT INTO ours VALUES ('{"k": 1}'), ('{"k": "1"}'), ('{"k": true}'), ('{"k": [1, 2]}')"#,
    );
    in_stock_sqlite(&server, |sqlite| {
        let script = r#"CREATE INDEX k ON theirs (d ->> 'k'); CREATE INDEX n ON theirs (d ->> '$.n');
                        INSERT INTO ours VALUES ('{"k": 1.50, "a": {"n": 7}}');
                        INSERT INTO theirs SELECT d FROM ours"#;
        sqlite.execute_batch(script).unwrap();
    });
    let mut client = server.connect();
    for table in ["ours", "theirs"] {
        for (text, count) in [
            ("1", 2),
            ("true", 1),
            ("[1, 2]", 1),
            ("[1,2]", 0),
            ("1.50", 1),
            ("1.5", 0),
        ] {
            let query = format!("SELECT d FROM {table} WHERE d ->> 'k' = '{text}'");
            assert_searches(&mut client, &query);
            assert_eq!(rows(&mut client, &query).len(), count, "{query}");
        }
    }
    for (search, count) in [
        ("ours WHERE lower(d ->> 'name') = 'a'", 0),
        ("ours WHERE (d #>> '{a,n}')::int > 5", 1),
        ("theirs WHERE d ->> '$.n' = 5", 0),
        ("theirs WHERE d ->> 'k' = 1.5", 1),
    ] {
        assert_searches(&mut client, &format!("SELECT d FROM {search}"));
        assert_eq!(
            rows(&mut client, &format!("SELECT d FROM {search}")).len(),
            count
        );
    }
}
