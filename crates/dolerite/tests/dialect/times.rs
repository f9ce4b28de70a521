//! Dates and times that other programs have spelled, the session's zone, and the transaction's clock. The cases that
//! are only SQL are in `server/slt/postgres_times.slt`.

use std::time::{Duration, SystemTime};

use fastrand::Rng;
use postgres::Client;

use crate::common::{Server, failure, rows};

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;

const OFFSET_INDEX: &str =
    "CREATE INDEX i ON t(at); CREATE INDEX o ON t(at) WHERE at GLOB '*:*[+-]*[1-9]*'";

/// Makes the table `t`, and the view `raw` whose trigger stores texts in it as another protocol would.
fn create(client: &mut Client, column: &str, index: &str) {
    rows(
        client,
        &format!(
            "DROP VIEW IF EXISTS raw; DROP TABLE IF EXISTS t;
             CREATE TABLE t(id INTEGER PRIMARY KEY, owner INT, at {column}, micros INT); {index};
             CREATE VIEW raw(owner, at, micros) AS SELECT 0, NULL, 0;
             CREATE TRIGGER raw INSTEAD OF INSERT ON raw
             BEGIN INSERT INTO t(owner, at, micros) VALUES (new.owner, new.at, new.micros); END"
        ),
    );
}

/// A time within a few days, in microseconds from the start of a month. Many are equal, or nearly so.
fn some_time(random: &mut Rng, kind: &str) -> i64 {
    let day = random.i64(2..6) * DAY;
    let seconds = [0, 0, 30, 60, 43_200, 86_399, random.i64(0..86_400)];
    match kind {
        "date" => day,
        _ => {
            day + random.choice(seconds).unwrap() * SECOND
                + random.choice([0, 0, 1, 500_000]).unwrap()
        }
    }
}

fn full_text(micros: i64) -> String {
    let seconds = micros % DAY / SECOND;
    let (hours, minutes) = (seconds / 3600, seconds / 60 % 60);
    format!(
        "2026-03-{:02} {hours:02}:{minutes:02}:{:02}.{:06}",
        1 + micros / DAY,
        seconds % 60,
        micros % SECOND
    )
}

fn some_spelling(random: &mut Rng, micros: i64, kind: &str, has_offsets: bool) -> String {
    let (offset, suffix) = match random.u8(..8) {
        0 => (0, "Z"),
        1 => (0, "+00:00"),
        2 if has_offsets => (14 * 60, "+14:00"),
        3 if has_offsets => (-12 * 60, " -12"),
        4 if has_offsets => (330, "+0530"),
        _ => (0, ""),
    };
    let time = if kind == "date" && random.bool() {
        random.i64(0..DAY)
    } else {
        0
    };
    let mut text = full_text(micros + time + offset * 60 * SECOND);
    for zeros in ["000", ".000", ":00", " 00:00"] {
        match text.strip_suffix(zeros) {
            Some(shorter) if random.u8(..4) > 0 && (zeros != " 00:00" || suffix.is_empty()) => {
                text = shorter.to_owned()
            }
            _ => break,
        }
    }
    text.replace(' ', if random.bool() { "T" } else { " " }) + suffix
}

/// `@` stands for the column, and `$a` and `$b` for values.
const QUERIES: &[&str] = &[
    "SELECT id FROM t WHERE @ = $a ORDER BY id",
    "SELECT id FROM t WHERE @ < $a OR $b <= @ ORDER BY id",
    "SELECT id FROM t WHERE @ > $a AND @ <= $b ORDER BY id",
    "SELECT id FROM t WHERE NOT (@ >= $a) AND @ <> $b ORDER BY id",
    "SELECT id FROM t WHERE owner = 1 AND @ BETWEEN $a AND $b ORDER BY id",
    "SELECT id FROM t WHERE @ IN ($a, $b) ORDER BY id",
    "SELECT id FROM t WHERE (@ IN ($a, NULL)) IS NULL ORDER BY id",
    "SELECT id FROM t WHERE @ = ANY (ARRAY[$a, $b]) ORDER BY id",
    "SELECT id FROM t WHERE @ NOT IN (SELECT @ FROM t WHERE @ > $a) ORDER BY id",
    "SELECT id FROM t WHERE @ = (SELECT max(@) FROM t WHERE @ < $a) ORDER BY id",
    "SELECT id FROM t ORDER BY @ DESC, id LIMIT 7",
    "SELECT id FROM t ORDER BY @, id LIMIT 7 OFFSET 9",
    "SELECT id FROM t WHERE owner = 2 ORDER BY @ DESC NULLS FIRST, id LIMIT 9",
    "SELECT id FROM t WHERE @ > $a ORDER BY @ DESC, id LIMIT 5",
    "SELECT id FROM t WHERE (@, id) < ($a, 60) ORDER BY @ DESC, id DESC LIMIT 5",
    "SELECT id FROM t WHERE (@, id) > ($a, 60) ORDER BY @, id LIMIT 5",
    "SELECT b.id FROM t a LEFT JOIN t b ON b.id = a.id + 100 ORDER BY b.@, b.id LIMIT 110",
    "SELECT count(*), sum(a.id * b.id) FROM t a JOIN t b ON a.@ = b.@",
    "SELECT count(*), sum(a.id * b.id), count(DISTINCT @) FROM t a LEFT JOIN t b USING (@)",
    "SELECT count(*), sum(a.id * b.id) FROM t a JOIN t b USING (owner, @) WHERE @ > $a",
    "SELECT count(*), sum(id) FROM (SELECT max(@) AS v FROM t GROUP BY id % 7) LEFT JOIN t ON v = @",
    "SELECT count(*), sum(id) FROM t LEFT JOIN (SELECT max(@) AS v FROM t GROUP BY id % 7) s ON v = @ WHERE v > $a",
    "SELECT count(*), sum(a.id * b.rowid) FROM t a, t b WHERE a.@ = b.@ AND b.id > 9 AND a.owner = 1",
    "SELECT count(*), sum(a.id * b.rowid) FROM t a LEFT JOIN t b ON b.@ = a.@ AND b.id > 60",
    "SELECT count(*), sum(a.id * b.id) FROM t a FULL JOIN t b ON b.@ = a.@ AND b.id > a.id",
    "SELECT count(*), min(id) FROM t GROUP BY @ ORDER BY @",
    "SELECT count(DISTINCT @), (SELECT count(*) FROM (SELECT DISTINCT @ FROM t)) FROM t",
    "SELECT min(@) = $a, max(@) > $b FROM t WHERE @ >= $a",
    "SELECT id, rank() OVER (ORDER BY @) FROM t ORDER BY @ DESC, id LIMIT 9",
    "DELETE FROM t WHERE @ = $a; SELECT count(*), sum(id) FROM t",
    "CREATE VIEW v AS SELECT count(*) FROM t WHERE @ BETWEEN $a AND $b GROUP BY @ ORDER BY @; SELECT * FROM v",
];

#[test]
fn every_spelling_compares_as_the_value_that_it_shows() {
    let (server, mut random) = (Server::start(), dolerite_seeds::seeded());
    let mut client = server.connect();
    for kind in ["date", "timestamp", "timestamptz"] {
        for (round, index) in [
            "SELECT 1",
            "CREATE INDEX i ON t(at)",
            "CREATE INDEX i ON t(owner, at)",
            OFFSET_INDEX,
            OFFSET_INDEX,
        ]
        .into_iter()
        .enumerate()
        {
            // The index of offsets narrows a search only while it is empty.
            let has_offsets = kind == "timestamptz" && round < 4;
            create(&mut client, kind, index);
            let values = Vec::from_iter((0..120).map(|id| match some_time(&mut random, kind) {
                _ if id % 20 == 0 => format!("({}, NULL, NULL)", id % 3),
                micros => format!(
                    "({}, '{}', {micros})",
                    id % 3,
                    some_spelling(&mut random, micros, kind, has_offsets)
                ),
            }));
            rows(
                &mut client,
                &format!("INSERT INTO raw VALUES {}", values.join(", ")),
            );
            assert_ne!(
                rows(&mut client, "SELECT count(*) FROM t WHERE at LIKE '%T%'"),
                ["0"]
            );
            for query in QUERIES.iter().cycle().take(2 * QUERIES.len()) {
                let (a, b) = (some_time(&mut random, kind), some_time(&mut random, kind));
                let mut run = |column, value: &dyn Fn(i64) -> String| {
                    let sql = query
                        .replace('@', column)
                        .replace("$a", &value(a))
                        .replace("$b", &value(b));
                    rows(&mut client, &format!("BEGIN; {sql}; ROLLBACK"))
                };
                let expected = run("micros", &|micros| micros.to_string());
                let found = run("at", &|micros| format!("{kind} '{}'", full_text(micros)));
                assert_eq!(found, expected, "{kind}, {index}: {query} with {a} and {b}");
            }
        }
    }
}

#[test]
fn an_imported_value_is_found_by_what_it_is_read_as() {
    let server = Server::start();
    let mut client = server.connect();
    create(&mut client, "DATETIME", "CREATE INDEX i ON t(at)");
    rows(
        &mut client,
        "INSERT INTO raw VALUES (1, '1996-07-04 00:00:00.000', 0), (1, '1996-07-05T08:00:00.123456789Z', 0)",
    );
    for row in client.query("SELECT id, at FROM t", &[]).unwrap() {
        let found = client.query_one(
            "SELECT id FROM t WHERE at = $1",
            &[&row.get::<_, SystemTime>(1)],
        );
        assert_eq!(found.unwrap().get::<_, i64>(0), row.get::<_, i64>(0));
    }
    assert_eq!(
        rows(&mut client, "SELECT id FROM t WHERE at = '1996-07-04'"),
        ["1"]
    );
}

#[test]
fn an_offset_in_a_timestamp_column_is_not_dropped() {
    let server = Server::start();
    let mut client = server.connect();
    create(&mut client, "DATETIME", "SELECT 1");
    rows(
        &mut client,
        "INSERT INTO raw VALUES (1, '2026-01-31 12:00:00+02:00', 0)",
    );
    assert_eq!(
        failure(&mut client, "SELECT id FROM t WHERE at < now()").0,
        "42804"
    );
    let instant = ["2026-01-31 10:00:00+00"];
    assert_eq!(rows(&mut client, "SELECT at::timestamptz FROM t"), instant);
    rows(
        &mut client,
        "DROP VIEW raw; ALTER TABLE t ALTER at TYPE timestamptz",
    );
    assert_eq!(rows(&mut client, "SELECT at FROM t"), instant);
}

#[test]
fn everyday_queries_search_the_index() {
    let server = Server::start();
    let mut client = server.connect();
    for column in ["date", "timestamp NOT NULL", "timestamptz"] {
        create(&mut client, column, "CREATE INDEX i ON t(at)");
        for query in [
            "SELECT * FROM t WHERE at = '2026-01-31'",
            "SELECT * FROM t WHERE at > now() - interval '1 day'",
            "SELECT * FROM t WHERE at > datetime('now', '-1 day')",
            "SELECT * FROM t WHERE at IN ('2026-01-31', '2026-03-01')",
            "SELECT * FROM t WHERE at = ANY ('{2026-01-31}')",
            "SELECT * FROM t ORDER BY at DESC LIMIT 10",
            "SELECT * FROM t WHERE (at, id) > ('2026-01-31', 7) ORDER BY at, id LIMIT 10",
            "SELECT * FROM t WHERE at > '2026-01-31' ORDER BY at LIMIT 10",
            "SELECT max(at) FROM t",
            "DELETE FROM t WHERE at < current_date - 30",
        ] {
            let plan = rows(&mut client, &format!("EXPLAIN QUERY PLAN {query}"));
            let outer = |step: &&String| step.contains("SEARCH t USING") && step.contains("(at");
            assert!(
                plan.iter().any(|step| outer(&step)),
                "{column}: {query}: {plan:#?}"
            );
            assert!(
                !plan.iter().any(|step| step.ends_with("|SCAN t")),
                "{column}: {query}: {plan:#?}"
            );
        }
    }
}

#[test]
fn a_number_in_a_timestamp_column_is_not_passed_over() {
    let server = Server::start();
    let mut client = server.connect();
    for index in [
        "SELECT 1",
        "CREATE INDEX i ON t(at)",
        "CREATE INDEX i ON t(owner, at)",
    ] {
        create(&mut client, "DATETIME", index);
        rows(
            &mut client,
            "INSERT INTO raw VALUES (1, 1700000000, 0), (1, '2020-01-01', 0)",
        );
        for query in [
            "SELECT id FROM t WHERE owner = 1 AND at > '2021-01-01'",
            "SELECT id FROM t WHERE owner = 1 ORDER BY at DESC LIMIT 1",
            "SELECT max(at) FROM t",
            "SELECT at::date FROM t",
        ] {
            assert_eq!(failure(&mut client, query).0, "42804", "{index}: {query}");
        }
        assert_eq!(
            rows(&mut client, "SELECT at::bigint FROM t WHERE id = 1"),
            ["1700000000"]
        );
        rows(
            &mut client,
            "UPDATE t SET at = datetime(at, 'unixepoch') WHERE typeof(at) = 'integer'",
        );
        assert_eq!(
            rows(&mut client, "SELECT max(at) FROM t"),
            ["2023-11-14 22:13:20"]
        );
    }
}

#[test]
fn a_prepared_statement_follows_the_time_zone() {
    let server = Server::start();
    let mut client = server.connect();
    let day = client
        .prepare("SELECT $1::timestamptz::date::text")
        .unwrap();
    let late = SystemTime::UNIX_EPOCH + Duration::from_secs(23 * 3600);
    for (change, expected) in [
        ("BEGIN", "1970-01-01"),
        ("SET TIME ZONE 'Asia/Tokyo'", "1970-01-02"),
        ("ROLLBACK", "1970-01-01"),
        ("SET timezone = 2", "1970-01-02"),
    ] {
        rows(&mut client, change);
        assert_eq!(
            client.query_one(&day, &[&late]).unwrap().get::<_, &str>(0),
            expected,
            "{change}"
        );
    }
}

#[test]
fn now_is_one_time_for_a_transaction_even_if_that_is_replayed() {
    let server = Server::start();
    let (mut client, mut other) = (server.connect(), server.connect());
    rows(
        &mut client,
        "CREATE TABLE t(at timestamptz DEFAULT now()); CREATE TABLE u(x)",
    );
    let start = rows(&mut client, "BEGIN; SELECT now(), count(*) FROM t");
    std::thread::sleep(Duration::from_millis(5));
    rows(&mut other, "INSERT INTO u VALUES (1)");
    rows(&mut client, "INSERT INTO t DEFAULT VALUES");
    assert_eq!(
        rows(&mut client, "SELECT at, at <> now() FROM t"),
        [start[0].replace("|0", "|f")]
    );
    assert_eq!(rows(&mut client, "SELECT clock_timestamp() > now()"), ["t"]);
    assert_eq!(rows(&mut client, "COMMIT; SELECT now() > at FROM t"), ["t"]);
}
