//! Booleans, UUIDs and `bytea` that other programs have spelled, and the decimals of parameters and COPY. The cases that
//! are only SQL are in `server/slt/postgres_decimals.slt` and `server/slt/postgres_scalars.slt`.

use std::io::Write;

use fastrand::Rng;
use postgres::Client;

use crate::common::{Server, failure, rows};

/// Makes the table `t`, whose `rank` orders its rows as `v` should, and a view whose trigger stores a value unchanged,
/// as another protocol would.
fn create(client: &mut Client, kind: &str, index: &str) {
    rows(
        client,
        &format!(
            "DROP VIEW IF EXISTS raw; DROP TABLE IF EXISTS t;
             CREATE TABLE t(id INTEGER PRIMARY KEY, v {kind}, rank INT); {index};
             CREATE VIEW raw(v, rank) AS SELECT NULL, 0;
             CREATE TRIGGER raw INSTEAD OF INSERT ON raw BEGIN INSERT INTO t(v, rank) VALUES (new.v, new.rank); END"
        ),
    );
}

/// The value of this rank as a client writes it, and as some program stores it.
fn spellings(kind: &str, rank: u8, random: &mut Rng) -> (String, String) {
    let hex = ["0a", "9f", "ab", "f0"][usize::from(rank)];
    let uuid = format!("{hex}eebc99-9c0b-4ef8-bb6d-6bb9bd380a11");
    let (written, stored) = match (kind, rank) {
        ("boolean", 0) => (
            "false".to_owned(),
            ["0", "'f'", "'False'", "'NO'"].map(String::from).to_vec(),
        ),
        ("boolean", _) => (
            "true".to_owned(),
            ["1", "'t'", "'true'", "'TRUE'", "'on'"]
                .map(String::from)
                .to_vec(),
        ),
        ("uuid", _) => {
            let bare = format!("'{}'", uuid.replace('-', ""));
            let usual = format!("'{uuid}'");
            (
                uuid,
                vec![
                    usual.to_uppercase(),
                    usual,
                    bare.to_uppercase(),
                    format!("x{bare}"),
                    bare,
                ],
            )
        }
        _ => (
            format!("z{hex}"),
            vec![format!("'z{hex}'"), format!("CAST('z{hex}' AS BLOB)")],
        ),
    };
    (format!("'{written}'"), random.choice(stored).unwrap())
}

const QUERIES: [&str; 15] = [
    "SELECT id FROM t WHERE @ = $a ORDER BY id",
    "SELECT id FROM t WHERE $a = @ ORDER BY id",
    "SELECT id FROM t WHERE @ <> $a ORDER BY id",
    "SELECT id FROM t WHERE @ > $a ORDER BY id",
    "SELECT id FROM t WHERE @ <= $a ORDER BY id",
    "SELECT id FROM t WHERE @ BETWEEN $a AND $b ORDER BY id",
    "SELECT id FROM t WHERE @ IN ($a, $b) ORDER BY id",
    "SELECT id FROM t WHERE @ NOT IN ($a, $b) ORDER BY id",
    "SELECT id FROM t WHERE @ IN (SELECT @ FROM t WHERE id < 4) ORDER BY id",
    "SELECT id FROM t WHERE @ = (SELECT @ FROM t WHERE id = 2) ORDER BY id",
    "SELECT id FROM t WHERE @ = ANY (SELECT @ FROM t WHERE id < 4) ORDER BY id",
    "SELECT id, @ IS NOT DISTINCT FROM $a, nullif(@, $a) IS NULL, greatest(@, $a) = $b FROM t ORDER BY id",
    "SELECT CASE @ WHEN $a THEN 1 ELSE 0 END, coalesce(@, $a) = $b FROM t ORDER BY id",
    "SELECT count(*) FROM t GROUP BY @ ORDER BY min(id)",
    "SELECT count(DISTINCT @), max(@) = $a, (SELECT count(*) FROM (SELECT DISTINCT @ FROM t)) FROM t",
];

#[test]
fn every_spelling_compares_as_the_value_that_it_shows() {
    let (server, mut random) = (Server::start(), dolerite_seeds::seeded());
    let mut client = server.connect();
    for (kind, ranks) in [("boolean", 2), ("uuid", 4), ("bytea", 4)] {
        for index in ["SELECT 1", "CREATE INDEX i ON t(v)"] {
            create(&mut client, kind, index);
            let row = |_| {
                let rank = random.u8(..ranks);
                format!("({}, {rank})", spellings(kind, rank, &mut random).1)
            };
            let values = Vec::from_iter((0..60).map(row)).join(", ");
            rows(
                &mut client,
                &format!("INSERT INTO raw VALUES {values}, (NULL, NULL)"),
            );
            assert_ne!(
                rows(&mut client, "SELECT count(DISTINCT typeof(v)) FROM t"),
                ["2"]
            );
            assert_eq!(
                rows(&mut client, "SELECT DISTINCT v FROM t").len(),
                usize::from(ranks) + 1
            );
            for query in QUERIES.iter().cycle().take(4 * QUERIES.len()) {
                let (a, b) = (random.u8(..ranks), random.u8(..ranks));
                let fill = |column, a: String, b: String| {
                    query
                        .replace('@', column)
                        .replace("$a", &a)
                        .replace("$b", &b)
                };
                let expected = rows(&mut client, &fill("rank", a.to_string(), b.to_string()));
                let sql = fill(
                    "v",
                    spellings(kind, a, &mut random).0,
                    spellings(kind, b, &mut random).0,
                );
                assert_eq!(rows(&mut client, &sql), expected, "{kind}, {index}: {sql}");
            }
        }
    }
}

#[test]
fn a_range_of_uuids_misses_no_spelling() {
    let (server, mut random) = (Server::start(), dolerite_seeds::seeded());
    let mut client = server.connect();
    // With few rows, the index's bounds must often do without a blob or a capital to go by.
    for _ in 0..60 {
        create(&mut client, "uuid", "CREATE INDEX i ON t(v)");
        for rank in [(); 3].map(|()| random.u8(..4)) {
            let stored = spellings("uuid", rank, &mut random).1;
            rows(
                &mut client,
                &format!("INSERT INTO raw VALUES ({stored}, {rank})"),
            );
        }
        for (rank, sign) in (0..4).flat_map(|rank| ["<", "<=", ">", ">="].map(|sign| (rank, sign)))
        {
            let bound = spellings("uuid", rank, &mut random).0;
            let mut ids = |test: String| {
                rows(
                    &mut client,
                    &format!("SELECT id FROM t WHERE {test} ORDER BY +id"),
                )
            };
            assert_eq!(
                ids(format!("v {sign} {bound}")),
                ids(format!("rank {sign} {rank}")),
                "{sign} {bound}"
            );
        }
    }
}

#[test]
fn a_join_finds_every_spelling() {
    let server = Server::start();
    let mut client = server.connect();
    create(&mut client, "uuid", "CREATE INDEX i ON t(v)");
    let hex = "'a0eebc999c0b4ef8bb6d6bb9bd380a11'";
    rows(
        &mut client,
        &format!("INSERT INTO raw VALUES ({hex}, 0), (x{hex}, 0); INSERT INTO t(v) VALUES ({hex})"),
    );
    assert_eq!(
        rows(
            &mut client,
            "SELECT count(*) FROM t AS a JOIN t AS b ON a.v = b.v"
        ),
        ["9"]
    );
    rows(
        &mut client,
        "CREATE TABLE other(v uuid); INSERT INTO other SELECT v FROM t",
    );
    for tables in [
        "t AS a JOIN other AS b",
        "other AS a LEFT JOIN t AS b",
        "other AS a LEFT JOIN other AS b",
    ] {
        let sql = format!("SELECT count(*) FROM {tables} ON a.v = b.v");
        assert_eq!(rows(&mut client, &sql), ["9"], "{tables}");
    }
    // Where a side has no index, SQLite must still be able to make one.
    let grouped = "(SELECT v, count(*) AS n FROM t GROUP BY v)";
    let plan = rows(
        &mut client,
        &format!("EXPLAIN QUERY PLAN SELECT n FROM t LEFT JOIN {grouped} AS g ON g.v = t.v"),
    );
    assert!(
        plan.iter().any(|step| step.contains("AUTOMATIC")),
        "{plan:#?}"
    );
}

#[test]
fn a_condition_finds_what_is_shown_as_true() {
    let server = Server::start();
    let mut client = server.connect();
    create(&mut client, "boolean", "SELECT 1");
    rows(
        &mut client,
        "INSERT INTO raw VALUES ('true', 0), ('f', 0), (1, 0), ('t', 0)",
    );
    assert_eq!(
        rows(&mut client, "SELECT id, v FROM t WHERE v"),
        ["1|t", "3|t", "4|t"]
    );
    assert_eq!(
        rows(&mut client, "SELECT id FROM t WHERE NOT v OR v IS NOT TRUE"),
        ["2"]
    );
    assert_eq!(
        rows(&mut client, "SELECT sum(v), bool_or(v), sum(v::int) FROM t"),
        ["3|t|3"]
    );
    assert_eq!(
        rows(&mut client, "SELECT id FROM t ORDER BY v, id"),
        ["2", "1", "3", "4"]
    );

    // The index lacks the rows that hold text, so they must not be shown as true.
    rows(&mut client, "CREATE INDEX i ON t(rank) WHERE v");
    assert_eq!(failure(&mut client, "SELECT * FROM t").0, "42804");
    rows(&mut client, "UPDATE t SET v = v WHERE typeof(v) = 'text'");
    assert_eq!(
        rows(&mut client, "SELECT id, v FROM t WHERE v AND rank = 0"),
        ["1|t", "3|t", "4|t"]
    );
}

#[test]
fn everyday_queries_search_the_index() {
    let server = Server::start();
    let mut client = server.connect();
    let key = "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'";
    for (kind, index, condition) in [
        ("boolean", "(rank) WHERE v", "v AND rank = 1".to_owned()),
        (
            "boolean",
            "(rank) WHERE NOT v",
            "NOT v AND rank = 1".to_owned(),
        ),
        (
            "boolean",
            "(rank) WHERE v = 'true'",
            "v = 'true' AND rank = 1".to_owned(),
        ),
        ("boolean", "(v)", "v = true".to_owned()),
        ("bytea", "(v)", r"v = '\x00ff'".to_owned()),
        ("uuid", "(v)", format!("v = {key}")),
        ("uuid", "(v)", format!("v IN ({key}, {key})")),
        ("uuid", "(v)", format!("v = ANY (ARRAY[{key}]::uuid[])")),
        ("uuid", "(v)", format!("v > {key} ORDER BY v LIMIT 5")),
        ("uuid", "(v)", format!("v < {key} ORDER BY v DESC LIMIT 5")),
        ("numeric(10,2)", "(v)", "v = '1.5'".to_owned()),
        ("numeric(10,2)", "(v)", "v = ANY ('{1.5, 2}')".to_owned()),
        (
            "numeric(10,2)",
            "(v)",
            "v BETWEEN 1 AND 10::numeric / 3".to_owned(),
        ),
    ] {
        create(&mut client, kind, &format!("CREATE INDEX i ON t {index}"));
        let plan = rows(
            &mut client,
            &format!("EXPLAIN QUERY PLAN SELECT * FROM t WHERE {condition}"),
        );
        assert!(
            plan.iter()
                .any(|step| step.contains("SEARCH t USING") && step.contains("INDEX i")),
            "{condition}: {plan:#?}"
        );
        assert!(
            !plan.iter().any(|step| step.contains("SCAN t")),
            "{condition}: {plan:#?}"
        );
    }
}

#[test]
fn a_decimal_is_rounded_when_it_is_stored_and_never_when_it_is_compared() {
    let server = Server::start();
    let mut client = server.connect();
    rows(&mut client, "CREATE TABLE t(p numeric(10,2))");
    let mut copy = client.copy_in("COPY t FROM STDIN").unwrap();
    copy.write_all(b"19.999\n19.99500000000000000000001\n")
        .unwrap();
    copy.finish().unwrap();
    client
        .execute("INSERT INTO t VALUES ($1::float8)", &[&19.999])
        .unwrap();
    assert_eq!(
        rows(&mut client, "SELECT p, typeof(p) FROM t"),
        ["20.00|integer"; 3]
    );
    assert_eq!(
        rows(&mut client, "SELECT count(*) FROM t WHERE p = '19.999'"),
        ["0"]
    );

    let statement = client.prepare("SELECT p, p * 2 FROM t").unwrap();
    let modifiers = Vec::from_iter(
        statement
            .columns()
            .iter()
            .map(|column| column.type_modifier()),
    );
    assert_eq!(modifiers, [(10 << 16 | 2) + 4, -1]);
}

#[test]
fn a_decimal_with_more_places_than_its_scale_is_shown_as_it_is_compared() {
    let server = Server::start();
    let mut client = server.connect();
    rows(
        &mut client,
        "CREATE TABLE t(p numeric(10,2), f REAL); INSERT INTO t VALUES (1, 19.999)",
    );
    let body = r#"{"requests": [{"type": "execute", "stmt": {"sql": "UPDATE t SET p = f"}}, {"type": "close"}]}"#;
    let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
    let request = agent.post(format!("http://{}/v2/pipeline", server.http));
    request.content_type("application/json").send(body).unwrap();
    assert_eq!(
        rows(&mut client, "SELECT p, p * 2 FROM t WHERE p = 19.999"),
        ["19.999|39.998"]
    );
}
