//! Malformed and oversized input gets an error or a closed connection, and harms nobody else.

use crate::common::{Server, seeded};
use crate::raw::Raw;

#[test]
fn a_length_past_the_limit_is_refused_before_its_bytes_are_sent() {
    let server = Server::with(&["--max-message", "100KB"]);
    assert_eq!(
        Raw::connect(&server).bytes(b"Q\x00\x10\x00\x00").replies(),
        "FATAL 54000 | closed"
    );
    assert_eq!(
        Raw::connect(&server).bytes(b"Q\xff\xff\xff\xff").replies(),
        "FATAL 54000 | closed"
    );
    assert_eq!(
        Raw::connect(&server).bytes(b"Q\x00\x00\x00\x03").replies(),
        "FATAL 08P01 | closed"
    );
    assert_eq!(
        Raw::connect(&server).message(b'?', "").replies(),
        "FATAL 08P01 | closed"
    );
    assert_eq!(
        Raw::open(&server).bytes(b"GET ").replies(),
        "FATAL 08P01 | closed"
    );

    let mut client = Raw::connect(&server);
    assert_eq!(
        client.rows(&format!("SELECT length('{}') AS n", "x".repeat(90_000))),
        "(90000)"
    );
    assert_eq!(
        client.query("CREATE TABLE t(a); COPY t FROM STDIN csv"),
        "CREATE TABLE | CopyIn"
    );
    client
        .message(b'd', [b'x'; 60_000])
        .message(b'd', [b'x'; 60_000]);
    assert_eq!(client.replies(), "ERROR 54000 | I");
}

#[test]
fn prepared_statements_and_portals_are_limited() {
    let server = Server::with(&["--max-prepared", "3", "--max-prepared-size", "100KB"]);
    let mut client = Raw::connect(&server);
    client
        .parse("a", "SELECT $1")
        .parse("b", "SELECT 1")
        .bind("p", "b", &[])
        .parse("c", "SELECT 1");
    assert_eq!(client.sync(), "Parsed | Parsed | Bound | ERROR 54000 | I");
    let large = "x".repeat(200_000);
    assert_eq!(client.bind("p", "a", &[&large]).sync(), "ERROR 54000 | I");
    assert_eq!(
        client.parse("c", &format!("SELECT '{large}'")).sync(),
        "ERROR 54000 | I"
    );
    assert_eq!(
        client
            .bind("", "a", &[&large])
            .parse("c", "SELECT 1")
            .sync(),
        "Bound | Parsed | I"
    );
}

#[test]
fn a_client_that_never_logs_in_or_is_one_too_many_is_dropped() {
    let server = Server::with(&["--login-timeout", "500ms"]);
    assert_eq!(Raw::open(&server).bytes(b"\0\0").replies(), "closed");

    let server = Server::with(&["--max-connections", "2"]);
    let _admitted = [Raw::connect(&server), Raw::connect(&server)];
    assert_eq!(
        Raw::open(&server).startup(3 << 16, &[]).replies(),
        "FATAL 53300 | closed"
    );
}

#[test]
fn a_result_without_end_is_made_no_faster_than_it_is_read() {
    let server = Server::with(&["--threads", "1"]);
    let mut reader = Raw::connect(&server);
    let endless = "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT x FROM c";
    assert_eq!(reader.start_query(endless).send().reply(), "[x:int8]");
    let mut neighbour = Raw::connect(&server);
    for row in 1..=300_000 {
        assert_eq!(reader.reply(), format!("({row})"));
        if row % 100_000 == 0 {
            assert_eq!(neighbour.rows("SELECT 1"), "(1)");
        }
    }
}

#[test]
fn damaged_messages_are_answered_and_the_connection_stays_in_step() {
    let mut random = seeded();
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("CREATE TABLE t(n NUMERIC, at TIMESTAMP)");
    let samples: [(u8, &[u8]); 9] = [
        (b'P', b"\0INSERT INTO t VALUES ($1, $2) RETURNING *\0\0\x01\0\0\x06\xa4"),
        (b'P', b"\0FETCH FORWARD 2 FROM p\0\0\0"),
        (b'P', b"\0SET LOCAL application_name TO 'x', -1\0\0\0"),
        (b'P', b"\0COPY t (n) TO STDOUT (FORMAT csv, NULL E'\\x41')\0\0\0"),
        (b'B', b"\0\0\0\x01\0\x01\0\x02\0\0\0\x0a\0\x01\0\0\0\0\0\x02\0\x07\0\0\0\x08\0\0\0\0\0\0\0\x01\0\0"),
        (b'B', b"\0\0\0\0\0\0\0\0"),
        (b'D', b"S\0"),
        (b'D', b"P\0"),
        (b'E', b"\0\0\0\0\x01"),
    ];
    for _ in 0..3000 {
        for _ in 0..random.usize(1..5) {
            let (tag, sample) = random.choice(samples).unwrap();
            let (mut body, at) = (sample.to_vec(), random.usize(..sample.len()));
            match random.u8(..8) {
                0 => body.truncate(at),
                1 | 2 => body[at] = random.u8(..),
                3 => body.insert(at, random.u8(..)),
                _ => {}
            }
            client.message(tag, body);
        }
        let replies = client.sync();
        assert!(replies.ends_with(" I"), "{replies}");
    }
    assert_eq!(client.rows("SELECT 1"), "(1)");
}
