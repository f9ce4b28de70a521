//! Connecting, cancelling, and the commands that concern a session.

use crate::common::Server;
use crate::raw::Raw;

const VERSION_3: u32 = 3 << 16;
const CANCEL_REQUEST: u32 = 80_877_102;
const SSL_REQUEST: u32 = 80_877_103;
const GSSENC_REQUEST: u32 = 80_877_104;

const ENDLESS: &str =
    "WITH RECURSIVE c(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM c) SELECT count(*) FROM c";

#[test]
fn encryption_is_declined_and_a_newer_protocol_negotiated_down() {
    let server = Server::start();
    let mut client = Raw::open(&server);
    for request in [GSSENC_REQUEST, SSL_REQUEST] {
        assert_eq!(client.packet(request, b"").send().read_byte(), Some(b'N'));
    }
    let settings = [
        ("user", "ann"),
        ("database", ""),
        ("_pq_.novelty", "on"),
        ("TimeZone", "Europe/Paris"),
        (
            "options",
            "-c application_name=two\\ words --statement-timeout=5000",
        ),
    ];
    let greeting = client.startup(VERSION_3 + 2, &settings).replies();
    assert!(
        greeting.starts_with("Negotiate 0x30000 1 _pq_.novelty | Authentication 0"),
        "{greeting}"
    );
    for status in [
        "application_name=two words",
        "client_encoding=UTF8",
        "server_version=16.0 (Dolerite",
        "standard_conforming_strings=on",
        "TimeZone=Europe/Paris",
    ] {
        assert!(greeting.contains(status), "{greeting}");
    }
    let timeout = client.rows("SHOW statement_timeout");
    assert_ne!(
        client.rows("SET statement_timeout = 0; SHOW statement_timeout"),
        timeout
    );
    assert_eq!(client.rows("DISCARD ALL; SHOW statement_timeout"), timeout);
}

#[test]
fn a_login_that_cannot_work_says_why() {
    let server = Server::start();
    for (version, setting, replies) in [
        (2 << 16, ("user", "ann"), "FATAL 0A000"),
        (VERSION_3, ("database", "missing"), "FATAL 3D000"),
        (
            VERSION_3,
            ("client_encoding", "LATIN1"),
            "Authentication 0 | FATAL 22023",
        ),
        (
            VERSION_3,
            ("nonsense", "1"),
            "Authentication 0 | FATAL 42704",
        ),
    ] {
        assert_eq!(
            Raw::open(&server).startup(version, &[setting]).replies(),
            format!("{replies} | closed")
        );
    }
}

#[test]
fn a_statement_is_stopped_by_a_cancel_request_or_its_timeout() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    let key = client.cancel_key.clone();
    std::thread::scope(|scope| {
        let query = scope.spawn(|| client.query(ENDLESS));
        // A request that comes before the statement has started does nothing.
        while !query.is_finished() {
            let mut request = Raw::open(&server);
            assert_eq!(
                request.packet(SSL_REQUEST, b"").send().read_byte(),
                Some(b'N')
            );
            assert_eq!(request.packet(CANCEL_REQUEST, &key).replies(), "closed");
            std::thread::sleep(std::time::Duration::from_millis(20));
        }
        assert_eq!(query.join().unwrap(), "ERROR 57014 | I");
    });
    assert_eq!(client.rows("SELECT 1"), "(1)");
    client.set_up("SET statement_timeout TO '50ms'");
    assert_eq!(client.query(ENDLESS), "ERROR 57014 | I");
}

#[test]
fn variables_follow_their_transaction() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    let set = client.run("SET application_name = 'first'", &[]).sync();
    assert_eq!(
        set,
        "Parsed | Bound | NoData | SET | application_name=first | I"
    );
    assert_eq!(
        client.query("BEGIN; SET application_name TO second"),
        "BEGIN | SET | application_name=second | T"
    );
    assert_eq!(
        client.query("ROLLBACK"),
        "ROLLBACK | application_name=first | I"
    );
    assert_eq!(client.query("RESET ALL"), "RESET | application_name= | I");

    let before = client.rows("SHOW lock_timeout");
    assert_ne!(
        client.rows("BEGIN; SET LOCAL lock_timeout = 1234; SHOW lock_timeout"),
        before
    );
    assert_eq!(client.rows("COMMIT; SHOW lock_timeout"), before);
}

#[test]
fn a_value_that_cannot_be_honoured_is_refused() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("SET TIME ZONE 'UTC'; SET DateStyle = ISO, MDY; SET NAMES 'utf8'; SET extra_float_digits = -1");
    let shown = client.query("SHOW transaction isolation level");
    assert_eq!(
        shown,
        "[transaction_isolation:text] | (serializable) | SHOW | I"
    );
    for (sql, code) in [
        ("SET TIME ZONE 'Asia/Atlantis'", "22023"),
        ("SET standard_conforming_strings = off", "22023"),
        ("SET search_path = tenant", "22023"),
        ("SET server_version = '9'", "55P02"),
        ("SET nonsense = 1", "42704"),
        ("SHOW nonsense", "42704"),
        ("SET application_name =", "42601"),
        ("LISTEN channel", "0A000"),
    ] {
        assert_eq!(client.query(sql), format!("ERROR {code} | I"), "{sql}");
    }
}

#[test]
fn read_only_is_enforced_however_it_is_asked_for() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("CREATE TABLE t(a)");
    for begin in [
        "BEGIN READ ONLY",
        "begin work isolation level repeatable read, read only, not deferrable",
        "START TRANSACTION READ ONLY",
        "BEGIN; SET TRANSACTION READ ONLY",
    ] {
        for write in [
            "WITH x AS (SELECT 1) DELETE FROM t",
            "COPY t FROM STDIN",
            "DROP TABLE t",
            "PRAGMA user_version = 1",
        ] {
            client.set_up(&format!("{begin}; SELECT * FROM t; PRAGMA table_info(t)"));
            assert_eq!(client.query(write), "ERROR 25006 | E", "{begin}; {write}");
            client.set_up("ROLLBACK");
        }
    }
    client.set_up("INSERT INTO t VALUES (1); SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY");
    assert_eq!(client.query("INSERT INTO t VALUES (2)"), "ERROR 25006 | I");
    client.set_up("BEGIN READ WRITE; INSERT INTO t VALUES (3); COMMIT");
    assert_eq!(client.query("INSERT INTO t VALUES (4)"), "ERROR 25006 | I");
    assert_eq!(client.rows("SELECT a FROM t"), "(1)(3)");
}

#[test]
fn a_pool_can_return_a_session_to_its_first_state() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    let release =
        client.query("SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;");
    assert!(
        release.ends_with("SELECT 1 | CLOSE CURSOR ALL | UNLISTEN | RESET | I"),
        "{release}"
    );

    client.set_up("CREATE TEMP TABLE scratch(a); PRAGMA foreign_keys = OFF");
    client.parse("s", "SELECT 1").sync();
    assert_eq!(
        client.query("BEGIN; DISCARD ALL"),
        "BEGIN | ERROR 25001 | E"
    );
    assert_eq!(
        client.query("ROLLBACK; DISCARD ALL"),
        "ROLLBACK | DISCARD ALL | I"
    );
    assert_eq!(client.query("SELECT * FROM scratch"), "ERROR 42P01 | I");
    assert_eq!(client.rows("PRAGMA foreign_keys"), "(1)");
    assert_eq!(client.bind("", "s", &[]).sync(), "ERROR 26000 | I");
}

#[test]
fn a_read_only_block_becomes_writable_only_before_its_first_query() {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up("CREATE TABLE t(id INTEGER)");
    for switch in ["BEGIN READ WRITE", "SET TRANSACTION READ WRITE"] {
        client.set_up("BEGIN READ ONLY");
        assert!(client.query(switch).ends_with("| T"));
        assert_eq!(client.query("INSERT INTO t VALUES (1)"), "INSERT 0 1 | T");
        client.set_up("ROLLBACK");

        for first in ["SELECT 1", "SAVEPOINT s"] {
            client.set_up(&format!("BEGIN READ ONLY; {first}"));
            assert!(client.query(switch).ends_with("ERROR 25001 | E"));
            client.set_up("ROLLBACK");
        }
    }
    assert_eq!(client.rows("SELECT count(*) FROM t"), "(0)");
}
