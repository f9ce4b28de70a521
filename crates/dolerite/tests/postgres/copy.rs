//! COPY in and out.

use crate::common::{Server, seeded};
use crate::raw::Raw;

fn with_table() -> (Server, Raw) {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("CREATE TABLE t(id INTEGER PRIMARY KEY, name TEXT)");
    (server, client)
}

/// Loads `data`, sent in messages of `piece` bytes.
fn load(client: &mut Raw, sql: &str, data: &[u8], piece: usize) -> String {
    assert_eq!(client.query(sql), "CopyIn", "{sql}: {:?}", client.error);
    for bytes in data.chunks(piece) {
        client.message(b'd', bytes);
    }
    client.message(b'c', "").replies()
}

fn dump(client: &mut Raw, sql: &str) -> Vec<u8> {
    let replies = client.query(sql);
    assert!(
        replies.starts_with("CopyOut | CopyDone | COPY "),
        "{sql}: {replies} {:?}",
        client.error
    );
    std::mem::take(&mut client.copied)
}

#[test]
fn a_file_loads_however_it_was_saved_and_cut() {
    let (_server, mut client) = with_table();
    for (options, data) in [
        ("csv", "1,\"a,\"\"b\"\"\nc\"\n2,\n3,\"\"\n"),
        (
            "CSV HEADER",
            "\u{feff}id,name\r\n1,\"a,\"\"b\"\"\nc\"\r\n2,\r\n3,\"\"",
        ),
        (
            "(FORMAT csv, DELIMITER ';', HEADER match)",
            "ID;Name\r1;\"a,\"\"b\"\"\nc\"\r2;\r3;\"\"\r",
        ),
        (
            "WITH (format 'csv', null 'NA', freeze on)",
            "\n\"1\",\"a,\"\"b\"\"\nc\"\n\n 2 ,NA\n3,\n\n\\.\n",
        ),
        (
            "CSV DELIMITER AS E'\\t' QUOTE '''' ESCAPE '\\'",
            "1\t'a,\"b\"\nc'\n2\t\n3\t''\n",
        ),
        (
            "(FORMAT csv, FORCE_NOT_NULL (name), FORCE_NULL (name))",
            "1,\"a,\"\"b\"\"\nc\"\n2,\"\"\n3,\n",
        ),
        ("", "1\ta,\"b\"\\nc\n2\t\\N\n3\t\n\\.\n"),
        (
            "DELIMITER ','",
            "\u{feff}1,\\141\\,\"\\x62\"\\\nc\r\n2,\\N\r\n3,",
        ),
    ] {
        for piece in [1, 2, 5, 1000] {
            let replies = load(
                &mut client,
                &format!("COPY t FROM STDIN {options}"),
                data.as_bytes(),
                piece,
            );
            assert_eq!(
                replies, "COPY 3 | I",
                "{options} in pieces of {piece}: {:?}",
                client.error
            );
            assert_eq!(
                client.rows("DELETE FROM t RETURNING *"),
                "(1,a,\"b\"\nc)(2,NULL)(3,)",
                "{options}"
            );
        }
    }
}

#[test]
fn what_is_dumped_loads_back_the_same() {
    let mut random = seeded();
    let (_server, mut client) = with_table();
    let pieces = [
        "a", "é", ",", ";", "\t", "\n", "\r", "\"", "'", "\\", "\\.", "\\N", " ",
    ];
    for _ in 0..700 {
        let text: String = (0..random.usize(..5))
            .map(|_| random.choice(pieces).unwrap())
            .collect();
        client.run("INSERT INTO t(name) VALUES (nullif($1, 'a'))", &[&text]);
    }
    client.sync();
    client.set_up("CREATE TABLE u(id INTEGER PRIMARY KEY, name TEXT)");
    let listing = "SELECT id, hex(name), typeof(name) FROM";
    let original = client.rows(&format!("{listing} t"));
    for options in [
        "",
        "DELIMITER ';'",
        "csv",
        "CSV HEADER FORCE QUOTE *",
        "csv escape '\\'",
        "binary",
    ] {
        for columns in ["", "(name)"] {
            let data = dump(
                &mut client,
                &format!("COPY public.t {columns} TO STDOUT {options}"),
            );
            let sql = format!("COPY u {columns} FROM STDIN {options}");
            let replies = load(&mut client, &sql, &data, random.usize(1..200));
            assert_eq!(replies, "COPY 700 | I", "{sql}: {:?}", client.error);
            assert_eq!(client.rows(&format!("{listing} u")), original, "{sql}");
            client.set_up("DELETE FROM u");
        }
    }
}

#[test]
fn values_are_converted_by_their_columns() {
    let (_server, mut client) = with_table();
    client.set_up("CREATE TABLE v(ok BOOLEAN, at TIMESTAMPTZ, raw BLOB, any, twice AS (2 * ok))");
    let data = b"true,2026-01-31T12:00:00+01:00,\\x00ff,007\n";
    assert_eq!(
        load(&mut client, "COPY v FROM STDIN csv", data, 100),
        "COPY 1 | I"
    );
    let stored = client.rows("SELECT quote(ok), quote(at), quote(raw), quote(any), twice FROM v");
    assert_eq!(stored, "(1,'2026-01-31 11:00:00',X'00FF','007',2)");
    // An imported file may hold values that do not fit, as this table does once its types are swapped in.
    client.set_up(
        "PRAGMA writable_schema = ON; CREATE TABLE w(ok, at, raw, any); INSERT INTO w SELECT ok, at, raw, any FROM v;
         INSERT INTO w VALUES (7, 'soon', NULL, 1.0); DROP TABLE v;
         UPDATE sqlite_schema SET sql = 'CREATE TABLE w(ok BOOLEAN, at TIMESTAMPTZ, raw BLOB, any)' WHERE name = 'w'",
    );
    let text = dump(
        &mut client,
        "COPY (SELECT ok, at, raw, any FROM w) TO STDOUT (HEADER)",
    );
    let expected =
        "ok\tat\traw\tany\nt\t2026-01-31 11:00:00+00\t\\\\x00ff\t007\n7\tsoon\t\\N\t1.0\n";
    assert_eq!(String::from_utf8(text).unwrap(), expected);
}

#[test]
fn a_spreadsheets_habits_load_as_they_are_meant() {
    let (_server, mut client) = with_table();
    client.set_up("CREATE TABLE u(a INTEGER, b INTEGER, c TEXT)");
    for (columns, data, rows) in [
        (
            "",
            "a,b,c\n\"1\",\"\",\"\"\n  \n2, ,x\n",
            "(1,NULL,)(2,NULL,x)",
        ),
        ("", "C, b,a\nx,2,1\n", "(1,2,x)"),
        ("", "b,a,other\n1,2,x\n", "(1,2,x)"),
        ("(a, b, c)", "b,a,c\n1,2,x\n", "(1,2,x)"),
    ] {
        let sql = format!("COPY u {columns} FROM STDIN CSV HEADER");
        load(&mut client, &sql, data.as_bytes(), 1000);
        assert_eq!(client.rows("DELETE FROM u RETURNING *"), rows, "{data}");
    }
}

#[test]
fn a_bad_row_fails_the_whole_load_and_is_named() {
    let (_server, mut client) = with_table();
    for (options, data, code, place) in [
        (
            "csv",
            &b"1,\"two\nlines\"\nx,b\n"[..],
            "22P02",
            "line 3, column id",
        ),
        ("csv", b"1,a\r\n2.5,b\r\n", "22P02", "line 2, column id"),
        ("csv", b"1,a\n2,\xe9\n", "22021", "line 2, column name"),
        ("csv", b"1,a\n2\n", "22P04", "line 2"),
        ("csv", b"1,a\n2,b,c\n", "22P04", "line 2"),
        ("csv", b"1,a\n2,\"open\n3,c\n", "22P04", "line 2"),
        ("csv", b"1,a\n1,b\nx,c\n", "23505", "line 2"),
        ("csv header", b"\xff\xfei\0d\0\n\0", "22021", "line 1"),
        (
            "(format csv, header match)",
            b"name,id\n",
            "22P04",
            "line 1",
        ),
        ("", b"1\ta\n2\tb\r3\tc\n", "22P04", "line 2"),
        ("", b"1\ta\n\\.\n2\tb\n", "22P04", "line 3"),
        ("binary", b"1\ta\n", "22P04", "line 1"),
        (
            "binary",
            b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0\0\x02\0\0\0\x08\0",
            "22P04",
            "line 1",
        ),
    ] {
        for piece in [1, 1000] {
            let replies = load(
                &mut client,
                &format!("COPY t FROM STDIN {options}"),
                data,
                piece,
            );
            assert_eq!(
                replies,
                format!("ERROR {code} | I"),
                "{}",
                data.escape_ascii()
            );
            assert_eq!(
                client.error[&'W'],
                format!("COPY t, {place}"),
                "{}",
                data.escape_ascii()
            );
            assert_eq!(client.rows("SELECT count(*) FROM t"), "(0)");
        }
    }
}

#[test]
fn a_constraint_names_its_line_among_many() {
    let (_server, mut client) = with_table();
    let line = |number| format!("{}\n", if number == 2500 { 7 } else { number });
    let data: String = (1..=5000).map(line).collect();
    for definition in [
        "CREATE TABLE u(id INTEGER UNIQUE)",
        "CREATE TABLE u(id INTEGER UNIQUE ON CONFLICT FAIL)",
        "CREATE TABLE u(id INTEGER UNIQUE ON CONFLICT ROLLBACK)",
        "CREATE TABLE u(id INTEGER); CREATE INDEX i ON u(id);
         CREATE TRIGGER r BEFORE INSERT ON u WHEN new.id IN (SELECT id FROM u) BEGIN SELECT RAISE(FAIL, 'again'); END",
    ] {
        client.set_up(&format!("DROP TABLE IF EXISTS u; {definition}"));
        let replies = load(&mut client, "COPY u FROM STDIN", data.as_bytes(), 8192);
        assert!(replies.starts_with("ERROR 23"), "{definition}: {replies}");
        assert_eq!(client.error[&'W'], "COPY u, line 2500", "{definition}");
        assert_eq!(client.rows("SELECT count(*) FROM u"), "(0)");
    }
}

#[test]
fn a_load_that_is_given_up_leaves_nothing() {
    let (server, mut client) = with_table();
    let rows: String = (0..2000).map(|id| format!("{id}\ta\n")).collect();
    assert_eq!(
        client.run("COPY t FROM STDIN", &[]).sync(),
        "Parsed | Bound | NoData | CopyIn"
    );
    assert_eq!(
        client
            .message(b'd', &rows)
            .message(b'f', "no more\0")
            .sync(),
        "ERROR 57014 | I"
    );

    let mut leaver = Raw::connect(&server);
    assert_eq!(leaver.query("COPY t FROM STDIN"), "CopyIn");
    leaver.message(b'd', &rows).send();
    drop(leaver);
    assert_eq!(
        client.query("INSERT INTO t VALUES (1, 'kept')"),
        "INSERT 0 1 | I"
    );
    assert_eq!(client.rows("SELECT * FROM t"), "(1,kept)");
}

#[test]
fn a_command_that_cannot_work_fails_before_any_data() {
    let (_server, mut client) = with_table();
    for (sql, code) in [
        ("COPY missing FROM STDIN", "42P01"),
        ("COPY t (id, missing) TO STDOUT", "42703"),
        ("COPY t (id, ID) FROM STDIN", "42701"),
        ("COPY t FROM 'rows.csv'", "42501"),
        ("COPY t TO PROGRAM 'true'", "42501"),
        ("COPY t FROM STDIN (DELIMITER '::')", "22023"),
        ("COPY t FROM STDIN (FORMAT csv, DELIMITER '\"')", "22023"),
        ("COPY t FROM STDIN (ENCODING 'UTF16')", "22023"),
        ("COPY t FROM STDIN (ON_ERROR ignore)", "0A000"),
        ("COPY (DELETE FROM t) TO STDOUT", "0A000"),
        ("COPY (SELECT 1 TO STDOUT", "42601"),
    ] {
        assert_eq!(client.query(sql), format!("ERROR {code} | I"), "{sql}");
    }
}

#[test]
fn a_single_byte_encoding_is_converted_both_ways() {
    let (_server, mut client) = with_table();
    for (encoding, data, text) in [
        ("WIN1252", &b"1\tcaf\xe9 \x80\n"[..], "café €"),
        ("latin1", b"1\tcaf\xe9 \x80\n", "café \u{80}"),
        ("ISO-8859-15", b"1\t\xa4\n", "€"),
        ("win1251", b"1\t\xc4\xe0\n", "Да"),
    ] {
        let sql = format!("COPY t FROM STDIN (ENCODING '{encoding}')");
        assert_eq!(load(&mut client, &sql, data, 1), "COPY 1 | I");
        assert_eq!(
            dump(&mut client, &sql.replace("FROM STDIN", "TO STDOUT")),
            data
        );
        assert_eq!(
            client.rows("DELETE FROM t RETURNING name"),
            format!("({text})")
        );
    }
    let replies = client.query("COPY (SELECT '€') TO STDOUT (ENCODING 'LATIN1')");
    assert_eq!(replies, "CopyOut | ERROR 22P05 | I");
    assert_eq!(
        client.query("COPY t FROM STDIN (ENCODING 'SJIS')"),
        "ERROR 22023 | I"
    );
}

#[test]
fn a_file_in_the_wrong_encoding_is_refused_by_name() {
    let (_server, mut client) = with_table();
    let whole = Vec::from_iter(
        "\u{feff}id,name\n1,a\n"
            .encode_utf16()
            .flat_map(u16::to_le_bytes),
    );
    for (options, data, named) in [
        ("", &whole[..], "UTF-16"),
        ("", &whole[2..], "UTF-16"),
        // psql sends these for such files, since it cuts each line at a zero byte.
        ("", b"\xff\xfei", "UTF-16"),
        ("", b"\xfe\xff", "UTF-16"),
        ("", b"i", "UTF-16"),
        ("ENCODING 'WIN1252'", b"\xff\xfei", "UTF-16"),
        (
            "ENCODING 'WIN1252'",
            "\u{feff}id,name\n1,é\n".as_bytes(),
            "UTF-8",
        ),
        ("", b"id,name\n1,caf\xe9\n", "UTF8"),
    ] {
        let sql = format!("COPY t FROM STDIN CSV HEADER {options}");
        assert_eq!(
            load(&mut client, &sql, data, 1),
            "ERROR 22021 | I",
            "{data:?}"
        );
        assert!(client.error[&'M'].contains(named), "{:?}", client.error);
    }
}

#[test]
fn the_empty_rows_of_a_spreadsheet_are_skipped_unless_null_is_given() {
    let (_server, mut client) = with_table();
    let replies = load(
        &mut client,
        "COPY t FROM STDIN CSV HEADER",
        b",\r\nid,name\r\n1,a\r\n,\r\n,,,",
        3,
    );
    assert_eq!(replies, "NOTICE 00000 | COPY 1 | I");
    assert_eq!(
        load(&mut client, "COPY t FROM STDIN CSV NULL ''", b",\n", 3),
        "COPY 1 | I"
    );
    assert_eq!(client.rows("SELECT * FROM t"), "(1,a)(2,NULL)");
}

#[test]
fn a_load_stores_what_an_insert_of_the_same_literals_does() {
    let (_server, mut client) = with_table();
    client.set_up(
        "CREATE TABLE v(id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, key uuid DEFAULT gen_random_uuid(),
                        p numeric(4,2), j jsonb, at timestamp(0), day date, tags text[], span interval, name varchar(3))",
    );
    let stored = |client: &mut Raw, column: &str| {
        client.rows(&format!(
            "DELETE FROM v RETURNING quote({column}), key IS NULL, id IS NULL"
        ))
    };
    for (column, literal) in [
        ("p", "19.999"),
        ("p", "100"),
        ("j", r#"{"b":1.10, "a":2}"#),
        ("j", "12345678901234567890123"),
        ("j", "{oops"),
        ("at", "2024-03-04T10:00:00.6"),
        ("day", "2024/03/04"),
        ("tags", "{a, b}"),
        ("span", "90 minutes"),
        ("name", ""),
        ("name", "four"),
    ] {
        let inserted = client.query(&format!("INSERT INTO v({column}) VALUES ('{literal}')"));
        let expected = (
            inserted.replace("INSERT 0", "COPY"),
            stored(&mut client, column),
        );
        let sql = format!("COPY public.v({column}) FROM STDIN CSV QUOTE ''''");
        let loaded = load(&mut client, &sql, format!("'{literal}'").as_bytes(), 100);
        assert_eq!((loaded, stored(&mut client, column)), expected, "{literal}");
    }
    // As in PostgreSQL, COPY may give an identity its value.
    assert_eq!(
        load(&mut client, "COPY v(id, p) FROM STDIN", b"70\t19.999", 100),
        "COPY 1 | I"
    );
    assert_eq!(
        client.rows("SELECT id, p, key IS NULL FROM v"),
        "(70,20.00,f)"
    );
}
