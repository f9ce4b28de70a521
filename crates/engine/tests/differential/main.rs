//! Runs the same random statements on the engine and on stock SQLite, and compares every result and error,
//! while the store groups commits, spills, checkpoints and restarts underneath.

#[path = "../common/mod.rs"]
mod common;
mod statements;

use std::collections::VecDeque;
use std::sync::Arc;

use common::{Cell, Client, Rows, Server, Stock, Table, show};
use dolerite_engine::{TransactionState, Value};
use dolerite_store::disk::OsDisk;
use dolerite_store::{Export, Options};
use fastrand::Rng;
use rusqlite::config::DbConfig;
use statements::{Sql, pick};
use tempfile::TempDir;

const EPISODES: usize = 150;
const SESSIONS: usize = 8;
/// Only the first few sessions make temporary objects, so the others go on sharing connections.
const WITH_TEMPORARIES: usize = 2;
/// A session for one VACUUM.
const PASSING: usize = SESSIONS;
const ANY_READ: &str = "SELECT 1 FROM sqlite_schema LIMIT 1";

#[test]
fn the_engine_agrees_with_stock_sqlite() {
    for seed in dolerite_seeds::seeds(8) {
        let mut run = Run::new(seed);
        (0..EPISODES).for_each(|_| run.episode());
        run.restart(true);
    }
}

/// One session, on both sides.
struct Pair {
    ours: Client,
    stock: Stock,
    /// The schema or its statistics have changed in a way that SQLite notices only on reconnecting.
    must_reload: bool,
}

struct Run {
    random: Rng,
    pairs: Vec<Pair>,
    /// Open read transactions, each with what it must go on seeing.
    snapshots: Vec<(Client, Contents)>,
    server: Option<Server>,
    history: History,
    folder: TempDir,
}

/// The latest steps, which are printed on a failure.
#[derive(Default)]
struct History(VecDeque<String>);

impl History {
    fn note(&mut self, step: String) {
        self.0.drain(..self.0.len().saturating_sub(40));
        self.0.push_back(step);
    }
}

impl Drop for History {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.iter().for_each(|step| println!("{step:.300}"));
        }
    }
}

#[derive(PartialEq)]
struct Contents(Vec<(String, Rows)>);

impl Contents {
    /// The schema and every table, including those behind the virtual ones.
    fn read(mut query: impl FnMut(&str) -> Rows) -> Self {
        assert_eq!(show(&query("PRAGMA main.integrity_check")), "ok");
        let objects = "main.sqlite_schema ORDER BY name";
        let schema = query(&format!(
            "SELECT name, type = 'table' AND rootpage, * FROM {objects}"
        ));
        let mut tables = Vec::new();
        for row in &schema {
            if let [Cell::Text(name), Cell::Integer(1), ..] = &row[..] {
                let rows = query(&format!("SELECT * FROM main.{name} ORDER BY 1, 2"));
                tables.push((name.clone(), rows));
            }
        }
        tables.push(("the schema".into(), schema));
        Self(tables)
    }

    fn of_client(client: &mut Client) -> Self {
        Self::read(|sql| client.send(sql).unwrap())
    }

    fn of_stock(stock: &Stock) -> Self {
        Self::read(|sql| stock.query(sql))
    }

    #[track_caller]
    fn assert_is(&self, expected: &Self) {
        for (ours, expected) in self.0.iter().rev().zip(expected.0.iter().rev()) {
            let difference = ours.1.iter().zip(&expected.1).find(|(a, b)| a != b);
            assert!(ours == expected, "{} differs: {difference:?}", ours.0);
        }
    }
}

fn stock_error(error: rusqlite::Error) -> (i32, String) {
    match error {
        rusqlite::Error::SqliteFailure(error, Some(msg))
        | rusqlite::Error::SqlInputError { error, msg, .. } => (error.extended_code.get(), msg),
        error => panic!("{error}"),
    }
}

impl Run {
    fn new(seed: u64) -> Self {
        let mut run = Self {
            random: Rng::with_seed(seed),
            pairs: Vec::new(),
            snapshots: Vec::new(),
            server: None,
            history: History::default(),
            folder: tempfile::tempdir().unwrap(),
        };
        run.start();
        for sql in statements::layout(&mut run.random) {
            run.both(0, sql);
        }
        for sql in statements::FIRST_SCHEMA {
            run.both(0, sql.into());
        }
        run
    }

    fn server(&self) -> &Server {
        self.server.as_ref().unwrap()
    }

    fn start(&mut self) {
        let options = Options {
            page_memory: pick(&mut self.random, &[0, 200 << 10, 64 << 20]),
            checkpoint_log_size: 1 << 20,
            segment_size: pick(&mut self.random, &[32 << 10, 1 << 20]),
            seed: Some(self.random.u64(..)),
        };
        let server = Server::open(Arc::new(OsDisk), self.folder.path(), options);
        self.server = Some(server.unwrap().with_app());
        self.pairs = (0..SESSIONS).map(|_| self.connect()).collect();
    }

    fn stock(&self) -> Stock {
        Stock::open(&self.folder.path().join("stock.db"))
    }

    fn connect(&mut self) -> Pair {
        let loop_index = self.random.usize(..2);
        Pair {
            ours: self.server().connect("app", loop_index),
            stock: self.stock(),
            must_reload: false,
        }
    }

    fn flush(&mut self) {
        self.history.note("flush".into());
        for pair in &mut self.pairs {
            pair.ours.wait_durable().unwrap();
        }
    }

    fn both(&mut self, session: usize, sql: Sql) {
        if sql.text == "DROP TABLE t0" {
            // The engine differs on purpose in how it drops a table that rows refer to.
            self.compare(session, &"DELETE FROM child".into());
        }
        self.compare(session, &sql);
        if let Some(value) = sql.text.strip_prefix("PRAGMA foreign_keys = ") {
            // The engine also differs in that this pragma takes effect inside a transaction too.
            let (stock, option) = (
                &self.pairs[session].stock,
                DbConfig::SQLITE_DBCONFIG_ENABLE_FKEY,
            );
            stock.0.set_db_config(option, value == "1").unwrap();
        }
        if sql.text.starts_with("ANALYZE") || sql.text == statements::END_OF_EDIT {
            self.pairs
                .iter_mut()
                .for_each(|pair| pair.must_reload = true);
        }
        let counters = "SELECT changes(), total_changes(), last_insert_rowid()";
        // A read waits for the session's commits, so one after each would leave nothing to group.
        if self.random.u32(..4) == 0 {
            self.compare(session, &counters.into());
        }
    }

    fn compare(&mut self, session: usize, sql: &Sql) {
        let Pair {
            ours,
            stock,
            must_reload,
        } = &mut self.pairs[session];
        if stock.0.is_autocommit() && std::mem::take(must_reload) {
            stock.query("PRAGMA writable_schema = RESET");
        }
        // Otherwise stock SQLite would compile against a stale schema, and keep its lock after a failed write to an R-tree.
        let catch_up = || stock.0.is_autocommit().then(|| stock.query(ANY_READ));
        catch_up();
        if sql.text.contains("_check") {
            // Otherwise stock SQLite's FTS5 would check the index against what it has cached, and raise a false alarm.
            stock.query("SELECT * FROM doc LIMIT 1");
        }
        let expected = stock.query_with(&sql.text, sql.blob.as_deref());
        catch_up();
        let expected = expected.map_err(stock_error);
        let outcome = expected.as_ref().map(|table| table.rows.len());
        (self.history).note(format!("{session}: {} -> {outcome:?}", sql.text));
        let parameters = sql.blob.iter().map(|blob| Value::Blob(blob)).collect();
        let found = ours.send_with(&sql.text, &parameters);
        let found = found.map_err(|error| (error.sqlite_code(), error.message().to_owned()));
        // `PRAGMA incremental_vacuum` has rows without columns, which no protocol can carry.
        let tidy = |table: Table| (!table.columns.is_empty()).then_some(table);
        assert_eq!(found.map(tidy), expected.map(tidy), "{}", sql.text);
        let is_idle = ours.session.state() == TransactionState::Idle;
        assert_eq!(is_idle, stock.0.is_autocommit(), "{}", sql.text);
    }

    fn episode(&mut self) {
        let session = self.random.usize(..SESSIONS);
        match self.random.u32(..52) {
            0..=9 => self.group_of_writes(),
            10..=19 => self.transaction(session),
            20..=24 => {
                self.flush();
                let sql = self.any_statement(session);
                self.both(session, sql);
            }
            25 | 26 => self.vacuum(),
            27 => {
                self.flush();
                let pages = pick(&mut self.random, &[0, 1, 20]);
                let sql = format!("PRAGMA incremental_vacuum({pages})");
                self.both(session, sql.into());
            }
            28..=31 => {
                self.history.note("checkpoint".into());
                self.server().shard.checkpoint().unwrap();
            }
            32..=35 => self.open_or_check_snapshot(),
            36 => self.export(),
            37 => {
                let is_clean = self.random.bool();
                self.restart(is_clean);
            }
            38 => self.server().engine.sweep(),
            39..=46 => self.interleave(),
            47..=50 => {
                self.flush();
                for sql in statements::unannounced_change(&mut self.random) {
                    self.both(session, sql);
                }
                self.interleave();
            }
            _ => {
                self.flush();
                self.pairs[session] = self.connect();
            }
        }
    }

    fn any_write(&mut self) -> Sql {
        match self.random.u32(..120) {
            0 => statements::large_write(&mut self.random),
            1..=25 => statements::schema_change(&mut self.random),
            _ => statements::write(&mut self.random),
        }
    }

    fn any_statement(&mut self, session: usize) -> Sql {
        match self.random.u32(..12) {
            0..=2 => statements::read(&mut self.random),
            3 => statements::session_pragma(&mut self.random),
            7 => statements::telltale(&mut self.random),
            4..=6 if session < WITH_TEMPORARIES => statements::temporary(&mut self.random),
            _ => self.any_write(),
        }
    }

    /// Writers build on the tip, so they see each other's commits before any is durable.
    fn group_of_writes(&mut self) {
        for _ in 0..self.random.u32(1..8) {
            let (session, sql) = (
                self.random.usize(WITH_TEMPORARIES..SESSIONS),
                self.any_write(),
            );
            self.both(session, sql);
        }
        if self.random.bool() {
            self.server().shard.write_batch();
        }
    }

    /// Sessions take turns statement by statement, so each finds connections as another has left them.
    fn interleave(&mut self) {
        for _ in 0..20 {
            self.flush();
            let session = self.random.usize(..SESSIONS);
            let sql = match self.random.u32(..4) {
                0 => self.any_statement(session),
                _ => statements::telltale(&mut self.random),
            };
            self.both(session, sql);
        }
    }

    fn transaction(&mut self, session: usize) {
        let begin = pick(
            &mut self.random,
            &["BEGIN", "SAVEPOINT s0", "BEGIN IMMEDIATE"],
        );
        if begin != "BEGIN IMMEDIATE" {
            self.flush();
        }
        self.both(session, begin.into());
        let is_open = |run: &Self| !run.pairs[session].stock.0.is_autocommit();
        for _ in 0..self.random.u32(..12) {
            let sql = match self.random.u32(..20) {
                _ if !is_open(self) => return,
                0..=4 => statements::savepoint(&mut self.random),
                5 => "PRAGMA defer_foreign_keys = on".into(),
                6 => {
                    self.server().shard.flush();
                    self.server().shard.checkpoint().unwrap();
                    continue;
                }
                _ => self.any_statement(session),
            };
            self.both(session, sql);
        }
        let end = pick(&mut self.random, &["COMMIT", "COMMIT", "ROLLBACK"]);
        self.both(session, end.into());
        if is_open(self) {
            self.both(session, "ROLLBACK".into());
        }
    }

    fn vacuum(&mut self) {
        if self.random.bool() {
            let session = self.random.usize(WITH_TEMPORARIES..SESSIONS);
            return self.both(session, "VACUUM".into());
        }
        self.flush();
        let pair = self.connect();
        self.pairs.push(pair);
        for sql in statements::layout(&mut self.random) {
            self.both(PASSING, sql);
        }
        self.both(PASSING, "VACUUM".into());
        self.flush();
        self.pairs.pop();
    }

    fn open_or_check_snapshot(&mut self) {
        self.history.note("snapshot".into());
        if self.snapshots.len() < self.random.usize(1..4) {
            self.flush();
            let mut client = self.server().client();
            client.run(&format!("BEGIN; {ANY_READ}"));
            let expected = Contents::of_stock(&self.stock());
            self.snapshots.push((client, expected));
        } else {
            let position = self.random.usize(..self.snapshots.len());
            let (mut client, expected) = self.snapshots.remove(position);
            Contents::of_client(&mut client).assert_is(&expected);
        }
    }

    fn export(&mut self) {
        self.flush();
        self.history.note("export".into());
        let export = Export::new(self.pairs[0].ours.session.database()).unwrap();
        let copy = Stock::of_export(&export, &self.folder.path().join("export.db"));
        Contents::of_stock(&copy).assert_is(&Contents::of_stock(&self.stock()));
    }

    fn restart(&mut self, is_clean: bool) {
        self.flush();
        self.history.note(format!("restart, clean: {is_clean}"));
        for (mut client, expected) in self.snapshots.drain(..) {
            Contents::of_client(&mut client).assert_is(&expected);
        }
        self.pairs.clear();
        let expected = Contents::of_stock(&self.stock());
        let server = self.server.take().unwrap();
        if is_clean {
            server.shard.close().unwrap();
            let file = Stock::open(&self.folder.path().join("databases/app.db"));
            Contents::of_stock(&file).assert_is(&expected);
        }
        drop(server);
        self.start();
        Contents::of_client(&mut self.pairs[1].ours).assert_is(&expected);
    }
}
