//! Assertions and probes that several topics share.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread::sleep;
use std::time::{Duration, Instant};

use postgres::Client;
use rusqlite::types::Value;

use crate::common::{Server, rows, try_rows};

/// Only a test that has failed waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// A query that gives no row and never ends.
pub const ENDLESS: &str =
    "WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n";

pub const RETRY: &str = "safe to retry";

/// A table of the integers `i` from 1 to `count`.
pub fn series(count: u64) -> String {
    format!(
        "(WITH RECURSIVE n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n LIMIT {count}) \
         SELECT i FROM n)"
    )
}

#[track_caller]
pub fn run(client: &mut Client, sql: &str) {
    rows(client, sql);
}

/// The only row of a result.
#[track_caller]
pub fn one(client: &mut Client, sql: &str) -> String {
    let mut rows = rows(client, sql);
    assert_eq!(rows.len(), 1, "{sql}: {rows:?}");
    rows.remove(0)
}

/// Checks that `sql` fails with `sqlstate`, and with `words` in its message. Returns the hint.
#[track_caller]
pub fn fails(client: &mut Client, sql: &str, sqlstate: &str, words: &str) -> String {
    let error = try_rows(client, sql).expect_err(sql);
    let error = error.as_db_error().unwrap_or_else(|| panic!("{error:?}"));
    let is_expected = error.code().code() == sqlstate && error.message().contains(words);
    assert!(
        is_expected,
        "{sql}: wanted {sqlstate} {words:?}, got {error:?}"
    );
    error.hint().unwrap_or_default().to_owned()
}

#[track_caller]
pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < TIMEOUT, "gave up waiting until {what}");
        sleep(Duration::from_millis(5));
    }
}

/// Rows from SQLite in process, in the form of [`rows`].
pub fn sqlite_rows(sqlite: &rusqlite::Connection, sql: &str) -> rusqlite::Result<Vec<String>> {
    let text = |value| match value {
        Value::Null => "NULL".to_owned(),
        Value::Integer(integer) => integer.to_string(),
        Value::Real(real) => real.to_string(),
        Value::Text(text) => text,
        Value::Blob(_) => panic!("{sql}: select a blob with hex()"),
    };
    let mut statement = sqlite.prepare(sql)?;
    let width = statement.column_count();
    let joined = statement.query_map([], |row| {
        let values = (0..width).map(|index| text(row.get_unwrap(index)));
        Ok(values.collect::<Vec<_>>().join("|"))
    })?;
    joined.collect()
}

/// A copy of `databases/app.db` and nothing else, opened by SQLite in process.
pub fn open_database_file(server: &Server) -> rusqlite::Connection {
    let copy = server.scratch().join("copy.db");
    std::fs::copy(server.data().join("databases/app.db"), &copy).unwrap();
    rusqlite::Connection::open(copy).unwrap()
}

/// The whole response.
pub fn http_get(server: &Server, path: &str) -> String {
    let mut stream = TcpStream::connect(server.http).unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
    stream.write_all(request.as_bytes()).unwrap();
    let mut response = String::new();
    stream.read_to_string(&mut response).unwrap();
    response
}

fn process_file(server: &Server, name: &str) -> String {
    std::fs::read_to_string(format!("/proc/{}/{name}", server.pid().as_raw_pid())).unwrap()
}

/// A field of `/proc/PID/status` that is given in kB, in MiB.
pub fn memory_mib(server: &Server, field: &str) -> u64 {
    let status = process_file(server, "status");
    let line = status.lines().find(|line| line.starts_with(field)).unwrap();
    line.split_whitespace()
        .nth(1)
        .unwrap()
        .parse::<u64>()
        .unwrap()
        >> 10
}

fn cpu_ticks(server: &Server) -> u64 {
    let stat = process_file(server, "stat");
    let user_and_system = stat.split(' ').skip(13).take(2);
    user_and_system
        .map(|ticks| ticks.parse::<u64>().unwrap())
        .sum()
}

/// Returns once the server has been computing for a while, which an idle one never is.
pub fn wait_until_busy(server: &Server) {
    let start = cpu_ticks(server);
    eventually("the server is busy", || cpu_ticks(server) >= start + 5);
}

pub fn wait_until_idle(server: &Server) {
    eventually("the server is idle", || {
        let start = cpu_ticks(server);
        sleep(Duration::from_millis(300));
        cpu_ticks(server) == start
    });
}
