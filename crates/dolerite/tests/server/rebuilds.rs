//! `ALTER TABLE` that rebuilds a table is one write like any other, and keeps all that it was not asked to change.

use std::collections::BTreeSet;

use fastrand::Rng;

use crate::common::{Server, rows, try_rows};
use crate::raw::Raw;
use crate::support::*;

const SCHEMA: &str = "SELECT group_concat(name || ifnull(sql, '')) FROM sqlite_schema";

#[test]
fn a_rebuild_that_is_cancelled_or_too_large_leaves_nothing() {
    let server = Server::with(&["--max-transaction-size=2MiB"]);
    let (mut client, mut other) = (Raw::connect(&server), server.connect());
    run(
        &mut other,
        "CREATE TABLE t(x UNIQUE); INSERT INTO t VALUES (1), (2), (3)",
    );
    let before = one(&mut other, SCHEMA);
    let endless = format!(
        "ALTER TABLE t ADD y, ALTER x TYPE text USING (SELECT max(i) FROM {})",
        series(1 << 40)
    );

    client.send(&endless);
    wait_until_busy(&server);
    client.cancel().fails("57014", "user request");
    client.query("SET statement_timeout = '50ms'").succeeds();
    client.query(&endless).fails("57014", "statement timeout");
    client.query("RESET statement_timeout").succeeds();
    let large = "ALTER TABLE t ALTER x TYPE blob USING randomblob(1000000)";
    client.query(large).fails("54000", "--max-transaction-size");

    assert_eq!(one(&mut other, SCHEMA), before);
    client.query("INSERT INTO t VALUES (4)").succeeds();
    assert_eq!(one(&mut other, "SELECT sum(x) FROM t"), "10");
}

#[test]
fn a_concurrent_transaction_rebuilds_the_rows_that_came_meanwhile() {
    let server = Server::start();
    let (client, rival) = (&mut server.connect(), &mut server.connect());
    run(client, "CREATE TABLE t(x text); INSERT INTO t VALUES ('1')");

    run(
        client,
        "BEGIN CONCURRENT; ALTER TABLE t ALTER x TYPE int, ADD PRIMARY KEY (x)",
    );
    run(rival, "INSERT INTO t VALUES ('2')");
    run(client, "COMMIT");
    assert_eq!(rows(rival, "SELECT typeof(x) FROM t"), ["integer"; 2]);

    run(client, "BEGIN CONCURRENT; ALTER TABLE t ADD CHECK (x < 5)");
    run(rival, "INSERT INTO t VALUES (9)");
    assert!(try_rows(client, "COMMIT").is_err());
    run(client, "INSERT INTO t VALUES (10)");
    assert_eq!(one(rival, "PRAGMA integrity_check"), "ok");
}

fn random_action(random: &mut Rng) -> String {
    let column = ["a", "b", "c", "d", "e"][random.usize(..5)];
    let (name, number) = (format!("k{}", random.u8(..4)), random.u8(..30));
    match random.u8(..16) {
        0 => format!("ADD COLUMN {column} DEFAULT {number}"),
        1 => format!("ADD COLUMN {column} UNIQUE DEFAULT (hex(randomblob(8)))"),
        2 => format!("DROP COLUMN {column}"),
        3 => format!("ALTER {column} SET DEFAULT {number}"),
        4 => format!("ALTER {column} DROP DEFAULT"),
        5 => format!("ALTER {column} SET NOT NULL"),
        6 => format!("ALTER {column} DROP NOT NULL"),
        7 => format!("ALTER {column} TYPE text"),
        8 => format!("ALTER {column} TYPE bigint"),
        9 => format!("ADD CONSTRAINT {name} UNIQUE ({column})"),
        10 => format!("ADD CONSTRAINT {name} CHECK (t.{column} <> {number})"),
        11 => format!("ADD CONSTRAINT {name} FOREIGN KEY ({column}) REFERENCES t (id)"),
        12 => format!("DROP CONSTRAINT t_{column}_key"),
        13 => format!("ALTER COLUMN {column} TO {column} text COLLATE nocase"),
        _ => format!("DROP CONSTRAINT {name}"),
    }
}

#[test]
fn random_alterations_keep_values_children_and_indexes() {
    const TABLES: [&str; 3] = [
        "(id INTEGER PRIMARY KEY AUTOINCREMENT, a UNIQUE, b, c)",
        "(id int, a, b /* , */ CHECK (b < 99), c, -- ,\n UNIQUE (a) PRIMARY KEY (id))",
        "(id int PRIMARY KEY, a, b, c, UNIQUE (a)) WITHOUT ROWID",
    ];
    let mut random = dolerite_seeds::seeded();
    for (round, table) in TABLES.iter().cycle().take(6).enumerate() {
        let mut server = Server::start();
        let client = &mut server.connect();
        run(client, &format!(
            "PRAGMA auto_vacuum = {}; CREATE TABLE t {table}; CREATE INDEX by_b ON t (b, id);
             INSERT INTO t SELECT i, 21 - i, i % 3, nullif(i % 5, 0) FROM {};
             CREATE TABLE child (id REFERENCES t ON DELETE CASCADE); INSERT INTO child SELECT id FROM t;
             CREATE TRIGGER added AFTER INSERT ON t BEGIN DELETE FROM child; END",
            round % 2,
            series(20)
        ));
        let values = |client: &mut postgres::Client| -> BTreeSet<String> {
            let of = |column: &String| {
                format!("'{column}=' || group_concat(ifnull({column}, '-') ORDER BY id)")
            };
            let names = rows(client, "SELECT name FROM pragma_table_info('t')");
            (names
                .iter()
                .map(|name| one(client, &format!("SELECT {} FROM t", of(name)))))
            .collect()
        };
        let mut done = 0;
        for _ in 0..80 {
            let actions =
                Vec::from_iter((0..random.usize(1..=2)).map(|_| random_action(&mut random)));
            let sql = format!("ALTER TABLE t {}", actions.join(", "));
            let (schema, mut before) = (one(client, SCHEMA), values(client));
            match try_rows(client, &sql) {
                Ok(_) => {
                    done += 1;
                    before.retain(|column| !sql.contains(&format!("DROP COLUMN {}", &column[..1])));
                }
                Err(_) => assert_eq!(one(client, SCHEMA), schema, "{sql}"),
            }
            assert!(before.is_subset(&values(client)), "{sql}");
            assert_eq!(one(client, "PRAGMA integrity_check"), "ok", "{sql}");
            assert_eq!(
                one(client, "SELECT count(*) FROM child JOIN t USING (id)"),
                "20",
                "{sql}"
            );
        }
        assert!(done >= 10, "only {done} succeeded");
        server.stop();
        let stock = open_database_file(&server);
        assert_eq!(
            sqlite_rows(&stock, "PRAGMA integrity_check").unwrap(),
            ["ok"]
        );
    }
}
