//! Many clients at once.

use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use postgres::Client;

use crate::common::{Server, rows, seeded, try_rows};
use crate::{CONFLICT, assert_intact, counters};

const CLIENTS: usize = 32;

fn accounts(count: usize) -> Server {
    let server = Server::with(&["--threads", "2", "--checkpoint-log-size", "1MiB"]);
    let values: Vec<String> = (0..count).map(|id| format!("({id}, 100)")).collect();
    let schema = "CREATE TABLE account (id INTEGER PRIMARY KEY, balance INT);
                  CREATE TABLE event (id INTEGER PRIMARY KEY, what TEXT)";
    let script = format!("{schema}; INSERT INTO account VALUES {}", values.join(","));
    rows(&mut server.connect(), &script);
    server
}

fn in_parallel(server: &Server, work: impl Fn(usize, &mut Client) + Sync) {
    thread::scope(|scope| {
        for number in 0..CLIENTS {
            let (mut client, work) = (server.connect(), &work);
            scope.spawn(move || work(number, &mut client));
        }
    });
}

/// Gives `Ok(false)` after a conflict.
fn attempt(
    client: &mut Client,
    body: impl FnOnce(&mut Client) -> Result<(), postgres::Error>,
) -> Result<bool, postgres::Error> {
    match body(client).and_then(|()| client.batch_execute("COMMIT")) {
        Err(error) if error.code().is_some_and(|code| code.code() == CONFLICT) => {
            client.batch_execute("ROLLBACK").map(|()| false)
        }
        outcome => outcome.map(|()| true),
    }
}

#[test]
fn sharing_a_page_is_no_conflict() {
    let server = accounts(CLIENTS);
    // All have written before any commits, so that all but the first find the page changed.
    let all_have_written = Barrier::new(CLIENTS);
    let failures = AtomicU64::new(0);
    in_parallel(&server, |number, client| {
        let insert = format!("INSERT INTO event (what) VALUES ('from {number}')");
        let update = format!("UPDATE account SET balance = balance + 1 WHERE id = {number}");
        for write in [insert, update].iter().cycle().take(40) {
            let written = try_rows(client, &format!("BEGIN CONCURRENT; {write}"));
            all_have_written.wait();
            let committed = written.and(try_rows(client, "COMMIT"));
            failures.fetch_add(committed.is_err().into(), SeqCst);
        }
    });
    let client = &mut server.connect();
    let [by_page_check, by_replay, conflicts] = counters(client);
    assert_eq!((failures.into_inner(), conflicts), (0, 0));
    assert!(by_page_check + by_replay == 1280 && by_replay > 1000);
    assert_eq!(
        rows(client, "SELECT count(*), max(id) FROM event"),
        ["640|640"]
    );
    assert_eq!(
        rows(client, "SELECT DISTINCT balance FROM account"),
        ["120"]
    );
}

#[test]
fn on_a_hot_row_a_slow_client_gets_through_as_well() {
    for begin in ["BEGIN CONCURRENT", "BEGIN"] {
        let server = accounts(1);
        let (slow_commits, commits) = (AtomicU64::new(0), AtomicU64::new(0));
        in_parallel(&server, |number, client| {
            // The others would overtake it every time. The bound only ends a test that is failing.
            for _ in 0..if number == 0 { 100 } else { 100_000 } {
                if slow_commits.load(SeqCst) >= 5 {
                    return;
                }
                let has_committed = attempt(client, |client| {
                    let read = format!("{begin}; SELECT balance + 1 FROM account");
                    let balance = try_rows(client, &read)?.remove(0);
                    thread::sleep(Duration::from_millis(if number == 0 { 20 } else { 0 }));
                    client.batch_execute(&format!("UPDATE account SET balance = {balance}"))
                });
                let has_committed = has_committed.unwrap();
                commits.fetch_add(has_committed.into(), SeqCst);
                slow_commits.fetch_add((has_committed && number == 0).into(), SeqCst);
            }
            slow_commits.store(u64::MAX / 2, SeqCst);
        });
        assert_eq!(slow_commits.into_inner(), 5, "{begin}");
        let gained = rows(&mut server.connect(), "SELECT balance - 100 FROM account");
        assert_eq!(gained, [commits.into_inner().to_string()]);
    }
}

#[test]
fn transfers_keep_their_total_through_kills() {
    let mut random = seeded();
    let mut server = accounts(2000);
    let acknowledged = AtomicU64::new(0);
    for round in 1..=5 {
        let seed = random.u64(..u64::MAX / 2);
        let clients: Vec<Client> = (0..8).map(|_| server.connect()).collect();
        let goal = acknowledged.load(SeqCst) + random.u64(100..600);
        thread::scope(|scope| {
            let acknowledged = &acknowledged;
            let transfers = |(number, mut client): (u64, Client)| {
                let mut random = fastrand::Rng::with_seed(seed + number);
                scope.spawn(move || {
                    while let Ok(done) = attempt(&mut client, |one| transfer(one, &mut random)) {
                        acknowledged.fetch_add(done.into(), SeqCst);
                    }
                })
            };
            let threads: Vec<_> = (0..).zip(clients).map(transfers).collect();
            while acknowledged.load(SeqCst) < goal && !threads.iter().any(|one| one.is_finished()) {
                thread::sleep(Duration::from_millis(1));
            }
            server.kill();
        });
        assert!(
            acknowledged.load(SeqCst) >= goal,
            "a client failed before the kill"
        );
        server.restart();
        let client = &mut server.connect();
        assert_eq!(rows(client, "SELECT sum(balance) FROM account"), ["200000"]);
        let recorded: u64 = rows(client, "SELECT count(*) FROM event")[0]
            .parse()
            .unwrap();
        let unacknowledged = recorded.checked_sub(acknowledged.load(SeqCst));
        assert!(unacknowledged.is_some_and(|count| count <= 8 * round));
        assert_intact(client);
    }
}

/// Writes back what it has read, so a missed conflict would change the total.
fn transfer(client: &mut Client, random: &mut fastrand::Rng) -> Result<(), postgres::Error> {
    client.batch_execute(["BEGIN CONCURRENT", "BEGIN"][usize::from(random.u8(..4) == 0)])?;
    let amount = random.i64(1..20);
    for change in [-amount, amount] {
        let id = random.usize(..20) * 100;
        let read = format!("SELECT balance + {change} FROM account WHERE id = {id}");
        let balance = try_rows(client, &read)?.remove(0);
        client.batch_execute(&format!(
            "UPDATE account SET balance = {balance} WHERE id = {id}"
        ))?;
    }
    client.batch_execute("INSERT INTO event (what) VALUES ('transfer')")
}
