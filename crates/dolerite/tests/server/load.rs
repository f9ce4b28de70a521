//! Clients that write until the server goes away, and the check of what it kept.
//!
//! Each writer's transactions are numbered, and the number decides what one writes. So the number of the
//! last one says exactly what the database must hold.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use postgres::Client;

use crate::common::{Server, try_rows};
use crate::support::{eventually, run, series};

/// Small enough that the load checkpoints and spills all the time.
pub const TIGHT_BUDGETS: [&str; 6] = [
    "--page-memory=1MiB",
    "--checkpoint-log-size=512KiB",
    "--threads=2",
    "--lock-timeout=0s",
    "--idle-writer-timeout=1h",
    "--login-timeout=1h",
];
/// A transaction deletes the rows of the one this far back, so that pages are freed and used again.
const KEPT: u64 = 12;
const MODULUS: u64 = 1_000_000_007;

#[derive(Clone, Copy, PartialEq)]
enum Style {
    Script,
    Interactive,
    /// Some of its transactions are larger than page memory.
    Large,
    /// The writer sets `synchronous_commit = off`.
    Asynchronous,
}

struct Writer {
    id: usize,
    style: Style,
    seed: u64,
    /// The last transaction that was sent.
    sent: AtomicU64,
    /// The last that was acknowledged as durable, or that a reader has seen.
    promised: AtomicU64,
}

impl Writer {
    /// How many rows a transaction inserts, and their size.
    fn shape(&self, number: u64) -> (u64, u64) {
        let mut random = fastrand::Rng::with_seed(self.seed.wrapping_add(number));
        match self.style == Style::Large && random.u8(..4) == 0 {
            true => (random.u64(200..500), random.u64(4000..9000)),
            false => (random.u64(1..6), random.u64(1..6000)),
        }
    }

    fn statements(&self, number: u64) -> [String; 3] {
        let (id, (count, size)) = (self.id, self.shape(number));
        [
            format!(
                "INSERT INTO entry SELECT {id}, {number}, i, \
                 printf('%.*c', {size}, char(65 + ({number} + i) % 26)) FROM {}",
                series(count)
            ),
            format!("DELETE FROM entry WHERE writer = {id} AND number = {number} - {KEPT}"),
            format!(
                "UPDATE progress SET number = {number}, chain = (chain * 31 + {number}) % {MODULUS} \
                 WHERE writer = {id}"
            ),
        ]
    }

    fn write(&self, client: &mut Client) -> Result<(), postgres::Error> {
        if self.style == Style::Asynchronous {
            client.batch_execute("SET synchronous_commit = off")?;
        }
        loop {
            let number = self.sent.fetch_add(1, SeqCst) + 1;
            let statements = self.statements(number);
            if self.style == Style::Interactive {
                client.batch_execute("BEGIN")?;
                for statement in &statements {
                    client.execute(statement, &[])?;
                }
                client.batch_execute("COMMIT")?;
            } else {
                client.batch_execute(&statements.join(";"))?;
            }
            if self.style != Style::Asynchronous {
                self.promised.fetch_max(number, SeqCst);
            }
        }
    }

    fn check(&self, query: &mut impl FnMut(&str) -> Vec<String>) {
        let id = self.id;
        let progress = query(&format!(
            "SELECT number, chain FROM progress WHERE writer = {id}"
        ));
        let (last, chain) = progress[0].split_once('|').unwrap();
        let last: u64 = last.parse().unwrap();
        let allowed = self.promised.load(SeqCst)..=self.sent.load(SeqCst);
        assert!(
            allowed.contains(&last),
            "writer {id} is at {last}, not in {allowed:?}"
        );
        let whole_chain = (1..=last).fold(0, |chain, number| (chain * 31 + number) % MODULUS);
        assert_eq!(chain, whole_chain.to_string(), "writer {id} has a gap");

        let expected = (last.saturating_sub(KEPT) + 1..=last).map(|number| {
            let (count, size) = self.shape(number);
            format!("{number}|{count}|{}|0", count * size)
        });
        let found = query(&format!(
            "SELECT number, count(*), sum(length(body)), \
             sum(length(replace(body, char(65 + (number + part) % 26), ''))) \
             FROM entry WHERE writer = {id} GROUP BY number ORDER BY number"
        ));
        assert_eq!(found, expected.collect::<Vec<_>>(), "writer {id}");
        self.sent.store(last, SeqCst);
        self.promised.store(last, SeqCst);
    }
}

pub struct Load {
    writers: Vec<Writer>,
}

impl Load {
    pub fn new(server: &Server, random: &mut fastrand::Rng) -> Self {
        use Style::*;
        let styles = [Script, Script, Interactive, Large, Asynchronous];
        let schema = format!(
            "CREATE TABLE entry(writer INTEGER, number INTEGER, part INTEGER, body TEXT);
             CREATE UNIQUE INDEX entry_key ON entry(writer, number, part);
             CREATE TABLE progress(writer INTEGER PRIMARY KEY, number INTEGER, chain INTEGER);
             INSERT INTO progress SELECT i - 1, 0, 0 FROM {}",
            series(styles.len() as u64)
        );
        run(&mut server.connect(), &schema);
        let writer = |(id, style)| Writer {
            id,
            style,
            seed: random.u64(..),
            sent: 0.into(),
            promised: 0.into(),
        };
        let writers = styles.into_iter().enumerate().map(writer).collect();
        Self { writers }
    }

    /// Runs the clients until each writer has committed, then for `duration`, then until `end` stops them.
    pub fn run_until(
        &self,
        server: &mut Server,
        duration: Duration,
        end: impl FnOnce(&mut Server),
    ) {
        let promised = || self.writers.iter().map(|one| one.promised.load(SeqCst));
        let before: Vec<u64> = promised().collect();
        thread::scope(|scope| {
            let KillAtEnd(server) = &mut KillAtEnd(server);
            for writer in &self.writers {
                let mut client = server.connect();
                scope.spawn(move || expect_server_gone(writer.write(&mut client)));
            }
            let (mut reader, mut janitor) = (server.connect(), server.connect());
            scope.spawn(move || expect_server_gone(self.read(&mut reader)));
            scope.spawn(move || expect_server_gone(vacuum(&mut janitor, duration)));
            eventually("every writer has committed", || {
                promised().zip(&before).all(|(now, then)| now > *then)
            });
            thread::sleep(duration);
            end(server);
        });
    }

    /// Holds snapshots across checkpoints. What it has seen must never be lost.
    fn read(&self, client: &mut Client) -> Result<(), postgres::Error> {
        loop {
            let last = try_rows(client, "BEGIN; SELECT number FROM progress ORDER BY writer")?;
            for (writer, last) in self.writers.iter().zip(&last) {
                writer.promised.fetch_max(last.parse().unwrap(), SeqCst);
            }
            thread::sleep(Duration::from_millis(10));
            let by_entries = "SELECT (SELECT coalesce(max(number), 0) FROM entry e \
                              WHERE e.writer = p.writer) FROM progress p ORDER BY writer; COMMIT";
            assert_eq!(try_rows(client, by_entries)?, last);
        }
    }

    /// Checks a database that has outlived the clients, and lets the next run go on from it.
    pub fn check(&self, mut query: impl FnMut(&str) -> Vec<String>) {
        assert_eq!(query("PRAGMA integrity_check"), ["ok"]);
        for writer in &self.writers {
            writer.check(&mut query);
        }
    }
}

/// Without it a failed test would wait for its clients for ever.
struct KillAtEnd<'a>(&'a mut Server);

impl Drop for KillAtEnd<'_> {
    fn drop(&mut self) {
        self.0.kill();
    }
}

/// The pause makes some runs end inside a VACUUM, and others just after one.
fn vacuum(client: &mut Client, duration: Duration) -> Result<(), postgres::Error> {
    loop {
        thread::sleep(duration.max(Duration::from_millis(100)));
        client.batch_execute("VACUUM")?;
    }
}

fn expect_server_gone(outcome: Result<(), postgres::Error>) {
    let error = outcome.unwrap_err();
    let is_gone = error.code().is_none_or(|code| code.code() == "57P01");
    assert!(is_gone, "{error:?}");
}
