//! The server's limits follow those of its process.

use std::thread;

use postgres::{Client, NoTls};

use crate::byte_client::{ByteClient, Protocol};
use crate::common::{Server, try_rows};
use crate::limits::is_served;
use crate::raw::Raw;
use crate::support::*;

fn start(ulimit: &str, flags: &[&str]) -> (Server, Client) {
    let server = Server::after(ulimit, flags);
    let mut client = server.connect();
    run(
        &mut client,
        "CREATE TABLE t(x); INSERT INTO t VALUES ('kept')",
    );
    (server, client)
}

#[test]
fn clients_leave_the_descriptors_that_writes_need() {
    let (mut server, mut first) = start("ulimit -n 64", &["--checkpoint-log-size=1MiB"]);
    let mut admitted = Vec::new();
    for _ in 0..100 {
        match Client::connect(&server.url("app"), NoTls) {
            Ok(client) => admitted.push(client),
            Err(error) => {
                let error = error.as_db_error().unwrap_or_else(|| panic!("{error:?}"));
                assert!(error.code().code() == "53300" && error.message().contains("ulimit -n"));
            }
        }
    }
    assert!((5..40).contains(&admitted.len()), "{}", admitted.len());
    // Silent connections make room for those that can be told why.
    let _silent = Vec::from_iter((0..12).map(|_| ByteClient::open(server.pg)));
    for protocol in Protocol::ALL {
        let request = [protocol.greeting(), &protocol.request("SELECT 1")].concat();
        let mut late = ByteClient::open(protocol.address(&server));
        assert!(late.send(&request).receives("ulimit -n"), "{protocol:?}");
    }

    // Each of these cursors would keep a temporary file.
    let sorted = format!("SELECT i, zeroblob(1000) FROM {} ORDER BY -i", series(5000));
    let sort = format!("BEGIN; DECLARE c CURSOR FOR {sorted}; FETCH 1 FROM c");
    let refusals = Vec::from_iter(
        admitted
            .iter_mut()
            .filter_map(|it| try_rows(it, &sort).err()),
    );
    assert!(!refusals.is_empty() && refusals.len() < admitted.len());
    assert!(
        refusals
            .iter()
            .all(|error| format!("{error:?}").contains("ulimit -n"))
    );

    run(&mut first, "CREATE DATABASE other");
    run(
        &mut first,
        &format!(
            "CREATE TABLE big AS SELECT randomblob(1000) AS x FROM {}",
            series(5000)
        ),
    );
    run(&mut first, "UPDATE big SET x = randomblob(1000)");
    admitted
        .iter_mut()
        .for_each(|client| run(client, "ROLLBACK"));
    let file = server.data().join("databases/app.db");
    eventually("a checkpoint has written the file", || {
        run(&mut first, "INSERT INTO big VALUES (randomblob(100000))");
        file.metadata().is_ok_and(|file| file.len() > 5_000_000)
    });
    admitted.iter_mut().for_each(is_served);
    assert!(server.stop().success());
}

#[test]
fn greedy_clients_get_errors_under_a_limit_on_memory() {
    let rows = |count, size| format!("SELECT randomblob({size}) AS x FROM {}", series(count));
    let greedy = [
        "SELECT randomblob(900000000)".to_owned(),
        "SELECT randomblob(15000000)".to_owned(),
        "SELECT randomblob(7000000)".to_owned(),
        format!(
            "SELECT length(group_concat(hex(x))) FROM ({})",
            rows(500, 1_000_000)
        ),
        format!("SELECT length('{}')", "a".repeat(3_500_000)),
        format!("BEGIN; INSERT INTO t {}; ROLLBACK", rows(60, 1_000_000)),
    ];
    for ulimit in ["ulimit -d 524288", "ulimit -v 524288", "ulimit -v 1200000"] {
        let (mut server, mut other) = start(ulimit, &[]);
        fails(&mut other, &greedy[0], "53200", "--max-statement-memory");
        let mut endless = Vec::from_iter((0..30).map(|_| Raw::connect(&server)));
        for client in &mut endless {
            client.send(&format!("SELECT 1 UNION ALL SELECT ({ENDLESS})"));
        }
        wait_until_busy(&server);
        drop(endless);
        thread::scope(|scope| {
            for sql in greedy.iter().cycle().take(4 * greedy.len()) {
                let mut client = server.connect();
                // A message that is refused as it arrives also ends its connection.
                scope.spawn(move || drop(try_rows(&mut client, sql)));
            }
        });
        is_served(&mut other);
        assert!(server.stop().success(), "{ulimit}");
    }
}

#[test]
fn a_statement_that_can_have_no_thread_fails_and_frees_its_loop() {
    let (server, mut other) = start("ulimit -d 524288", &["--threads=1"]);
    // Writers do not queue, so each takes a thread.
    let writers = Vec::from_iter((0..11).map(|number| {
        run(&mut other, &format!("CREATE DATABASE d{number}"));
        Client::connect(&server.url(&format!("d{number}")), NoTls).unwrap()
    }));
    let (sender, errors) = std::sync::mpsc::channel();
    for mut writer in writers {
        let (sender, sql) = (sender.clone(), format!("CREATE TABLE t AS {ENDLESS}"));
        thread::spawn(move || sender.send(try_rows(&mut writer, &sql).unwrap_err()));
    }
    let error = format!("{:?}", errors.recv_timeout(TIMEOUT).unwrap());
    assert!(error.contains("cannot start a thread"), "{error}");
    is_served(&mut other);
}
