//! Values go in and come out unchanged, or else there is an error that names the place.

use crate::common::{Server, seeded};
use crate::raw::Raw;

fn unhex(hex: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    (0..hex.len()).step_by(2).map(byte).collect()
}

/// A declared type, the value as SQLite holds it, and as PostgreSQL sends it in text and in binary.
const FORMS: [(&str, &str, &str, &str); 24] = [
    ("BOOLEAN", "1", "t", "01"),
    ("SMALLINT", "-32768", "-32768", "8000"),
    ("INT4", "2147483647", "2147483647", "7fffffff"),
    (
        "INTEGER",
        "9007199254740993",
        "9007199254740993",
        "0020000000000001",
    ),
    ("REAL", "0.1", "0.1", "3fb999999999999a"),
    ("REAL", "1e100", "1e+100", "54b249ad2594c37d"),
    ("REAL", "0.00001", "1e-05", "3ee4f8b588e368f1"),
    ("REAL", "-9e999", "-Infinity", "fff0000000000000"),
    (
        "NUMERIC",
        "-12345.678",
        "-12345.678",
        "0003000140000003000109291a7c",
    ),
    ("NUMERIC", "10000", "10000", "00010001000000000001"),
    ("TEXT", "'007 é'", "007 é", "30303720c3a9"),
    ("TEXT", "''", "", ""),
    ("BLOB", "x'00ff41'", "\\x00ff41", "00ff41"),
    ("BLOB", "x''", "\\x", ""),
    ("DATE", "'1999-12-31'", "1999-12-31", "ffffffff"),
    ("DATE", "'infinity'", "infinity", "7fffffff"),
    (
        "DATETIME",
        "'2000-01-01 00:00:01.5'",
        "2000-01-01 00:00:01.5",
        "000000000016e360",
    ),
    (
        "TIMESTAMP",
        "'0001-01-01 00:00:00'",
        "0001-01-01 00:00:00",
        "ff1fe2ffc59c6000",
    ),
    (
        "TIMESTAMPTZ",
        "'1999-12-31 23:59:59'",
        "1999-12-31 23:59:59+00",
        "fffffffffff0bdc0",
    ),
    ("TIME", "'04:05:06.5'", "04:05:06.5", "000000036c9361a0"),
    (
        "INTERVAL",
        "'1 mon -2 days +00:00:03'",
        "1 mon -2 days +00:00:03",
        "00000000002dc6c0fffffffe00000001",
    ),
    (
        "UUID",
        "'00112233-4455-6677-8899-aabbccddeeff'",
        "00112233-4455-6677-8899-aabbccddeeff",
        "00112233445566778899aabbccddeeff",
    ),
    ("JSON", "'[1]'", "[1]", "5b315d"),
    ("JSONB", "'{}'", "{}", "017b7d"),
];

#[test]
fn every_type_has_one_stored_form_and_two_on_the_wire() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    for (declared, stored, text, binary) in FORMS {
        client.set_up(&format!(
            "DROP TABLE IF EXISTS t; CREATE TABLE t(v {declared})"
        ));
        client.run("INSERT INTO t VALUES ($1)", &[text]);
        client
            .bind_as("", "", &[&unhex(binary)], [true, false])
            .execute("", 0)
            .sync();
        let same =
            format!("SELECT count(*) FROM t WHERE v IS {stored} AND typeof(v) = typeof({stored})");
        assert_eq!(
            client.rows(&same),
            "(2)",
            "{declared} {text}: {:?}",
            client.error
        );
        for (is_binary, value) in [(false, text), (true, binary)] {
            client
                .parse("", "SELECT v FROM t LIMIT 1")
                .bind_as("", "", &[], [false, is_binary]);
            assert_eq!(
                client.execute("", 0).sync(),
                format!("Parsed | Bound | ({value}) | SELECT 1 | I")
            );
        }
    }
}

#[test]
fn each_drivers_spelling_is_stored_alike() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    for (oid, spelling, stored) in [
        (16, "TRUE", "1"),
        (16, "f", "0"),
        (20, " +42 ", "42"),
        (1700, "42.000", "42"),
        (17, "a\\000\\\\", "X'61005C'"),
        (1082, "2026-01-31 -05", "'2026-01-31'"),
        (1082, "2026-01-31T00:00:00.000+01:00", "'2026-01-31'"),
        (
            1114,
            "2026-01-31T12:00:00.250+01:00",
            "'2026-01-31 12:00:00.25'",
        ),
        (1184, "2026-01-31 00:30:00+01", "'2026-01-30 23:30:00'"),
        (
            1184,
            "2026-01-31 23:59:59.9999996Z",
            "'2026-02-01 00:00:00'",
        ),
        (
            2950,
            "00112233445566778899AABBCCDDEEFF",
            "'00112233-4455-6677-8899-aabbccddeeff'",
        ),
        (1186, "1 day", "'1 day'"),
    ] {
        client
            .parse_typed("", "SELECT quote($1)", &[oid])
            .bind("", "", &[spelling]);
        assert_eq!(
            client.execute("", 0).sync(),
            format!("Parsed | Bound | ({stored}) | SELECT 1 | I")
        );
    }
}

#[test]
fn a_parameter_that_would_change_is_refused() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    for (oid, value, is_binary, code) in [
        (20, &b"1.5"[..], false, "22P02"),
        (21, b"32768", false, "22003"),
        (701, b"NaN", false, "22003"),
        (701, b"1e999", false, "22003"),
        (1700, b"0.12345678901234567890123", false, "22003"),
        (16, b"maybe", false, "22P02"),
        (25, b"\xff", false, "22021"),
        (1082, b"2026-01", false, "22007"),
        (1082, b"2026-02-30", false, "22008"),
        (20, b"\0\0\0\x01", true, "22P03"),
        (600, &[0; 16], true, "0A000"),
    ] {
        client
            .parse_typed("", "SELECT $1", &[oid])
            .bind_as("", "", &[value], [is_binary, false]);
        assert_eq!(
            client.sync(),
            format!("Parsed | ERROR {code} | I"),
            "{oid} {value:?}"
        );
        assert_eq!(client.error[&'W'], "parameter $1");
    }
}

#[test]
fn untyped_text_takes_the_type_that_the_sql_suggests() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("CREATE TABLE t(n INTEGER); INSERT INTO t VALUES (1), (2)");
    for (sql, value, row) in [
        ("SELECT count(*) > $1 FROM t", "0", "(t)"),
        ("SELECT count(*) FROM t WHERE n + 0 = $1", "2", "(1)"),
        ("SELECT count(*) FROM t WHERE n > $1", "1.5", "(1)"),
        ("SELECT typeof($1)", "007", "(text)"),
    ] {
        let replies = client.run(sql, &[value]).sync();
        assert!(replies.contains(row), "{sql}: {replies}");
    }
    client
        .parse("", "SELECT typeof($1) AS a")
        .describe_statement("");
    let binary = client
        .bind_as("", "", &[b"\xff"], [true, false])
        .execute("", 0)
        .sync();
    assert_eq!(
        binary,
        "Parsed | <0> | [a:text] | Bound | (blob) | SELECT 1 | I"
    );
    client.set_up("SET untyped_parameters = text");
    let described = client
        .parse("", "SELECT typeof($1) AS a")
        .describe_statement("")
        .sync();
    assert_eq!(described, "Parsed | <text> | [a:text] | I");
}

#[test]
fn a_result_is_described_by_what_it_holds() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    for (declared, values, replies) in [
        ("", "(1), (NULL)", "[v:int8] | (1) | (NULL)"),
        ("", "(1), (0.5)", "[v:float8] | (1) | (0.5)"),
        (
            "",
            "(9007199254740993), (1.0)",
            "[v:text] | (9007199254740993) | (1.0)",
        ),
        ("", "(x'00'), (x'')", "[v:bytea] | (\\x00) | (\\x)"),
        ("", "(NULL), (NULL)", "[v:text] | (NULL) | (NULL)"),
        (
            "INTEGER",
            "(5000000000), ('n/a')",
            "[v:text] | (5000000000) | (n/a)",
        ),
        ("INTEGER", "(1), (1.5)", "[v:float8] | (1) | (1.5)"),
        ("BOOLEAN", "(1), (2)", "[v:bool] | (t) | (t)"),
        ("BOOLEAN", "(0), (NULL)", "[v:bool] | (f) | (NULL)"),
        (
            "DATETIME",
            "('2026-01-31T12:00Z'), (NULL)",
            "[v:timestamp] | (2026-01-31 12:00:00) | (NULL)",
        ),
        (
            "DATE",
            "('2026-01-31 12:00'), (NULL)",
            "[v:date] | (2026-01-31) | (NULL)",
        ),
    ] {
        client.set_up(&format!(
            "DROP TABLE IF EXISTS t; CREATE TABLE t(v {declared}); INSERT INTO t VALUES {values}"
        ));
        assert_eq!(
            client.query("SELECT v FROM t"),
            format!("{replies} | SELECT 2 | I"),
            "{declared} {values}"
        );
    }
}

#[test]
fn a_value_that_does_not_fit_a_type_already_told_is_an_error() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    for (declared, value, code) in [
        ("INTEGER", "'n/a'", "42804"),
        ("INTEGER", "1.5", "42804"),
        ("SMALLINT", "40000", "42804"),
        ("TEXT", "x'41'", "42804"),
        ("TEXT", "CAST(x'ff' AS TEXT)", "22021"),
    ] {
        client.set_up(&format!(
            "DROP TABLE IF EXISTS t; CREATE TABLE t(price {declared})"
        ));
        client
            .parse(
                "",
                &format!("INSERT INTO t VALUES ({value}) RETURNING price"),
            )
            .describe_statement("");
        let replies = client.bind("", "", &[]).execute("", 0).sync();
        assert!(
            replies.ends_with(&format!("Bound | ERROR {code} | I")),
            "{value}: {replies}"
        );
        assert!(client.error[&'M'].contains("\"price\""));
        assert_eq!(
            client.rows("SELECT count(*) FROM t"),
            "(0)",
            "an error means that nothing was written"
        );
    }
}

#[test]
fn a_client_that_stops_asking_keeps_the_last_description() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("CREATE TABLE t(v); INSERT INTO t VALUES (0.5)");
    let asked = client
        .parse("s", "SELECT v FROM t")
        .bind("", "s", &[])
        .describe("")
        .execute("", 0)
        .sync();
    assert_eq!(asked, "Parsed | Bound | [v:float8] | (0.5) | SELECT 1 | I");
    client.set_up("UPDATE t SET v = 2");
    let silent = client
        .bind_as("", "s", &[], [false, true])
        .execute("", 0)
        .sync();
    assert_eq!(silent, "Bound | (4000000000000000) | SELECT 1 | I");
}

#[test]
fn any_real_reads_back_as_itself() {
    let mut random = seeded();
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.parse_typed("s", "SELECT $1", &[701]).sync();
    for real in (0..500)
        .map(|_| f64::from_bits(random.u64(..)))
        .filter(|real| !real.is_nan())
    {
        client
            .bind_as("", "s", &[&real.to_be_bytes()], [true, false])
            .describe("");
        let replies = client.execute("", 0).sync();
        let text = replies.split(['(', ')']).nth(1).unwrap();
        assert_eq!(
            text.parse::<f64>().unwrap().to_bits(),
            real.to_bits(),
            "{text}"
        );
    }
}
