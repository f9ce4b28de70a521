//! Random interleavings, checked against stock SQLite running the same transactions one after another.

use fastrand::Rng;
use postgres::{Client, SimpleQueryMessage};
use rusqlite::Connection;
use rusqlite::backup::Backup;
use rusqlite::types::Value;

use crate::common::{Server, rows, seeded};
use crate::{CONFLICT, assert_intact, counters};

const TABLES: [&str; 4] = ["a", "b", "c", "d"];
const CLIENTS: usize = 4;

/// Rows, or the count of changes, or the error's message.
type Answer = Result<Vec<String>, String>;

struct Actor {
    client: Client,
    transaction: Option<Transaction>,
}

struct Transaction {
    is_concurrent: bool,
    told: Vec<(String, Answer)>,
    /// A plain transaction holds the write lock from its first write.
    has_written: bool,
    /// The serial run as it stood when the snapshot was taken.
    snapshot: Connection,
}

fn schema(random: &mut Rng) -> String {
    let page_size = [512, 1024, 4096][random.usize(..3)];
    let mut script = format!(
        "PRAGMA page_size = {page_size}; PRAGMA auto_vacuum = {};",
        random.u8(..2)
    );
    for table in TABLES {
        script += &format!(
            "CREATE TABLE {table} (id INTEGER PRIMARY KEY, n INT, pad TEXT);
             INSERT INTO {table} WITH RECURSIVE s(i) AS (SELECT 1 UNION ALL SELECT i + 2 FROM s LIMIT 150)
             SELECT i, 1000 + i, printf('%.40c', 'x') FROM s;"
        );
    }
    script
        + "CREATE UNIQUE INDEX by_n ON b (n);
           CREATE TRIGGER mirror AFTER DELETE ON c BEGIN UPDATE d SET n = n + 1 WHERE id = old.id; END;
           CREATE VIRTUAL TABLE words USING fts5(body);"
}

fn statement(random: &mut Rng) -> String {
    let table = TABLES[random.usize(..TABLES.len())];
    let (id, n) = (random.u32(..320), random.u32(1000..1400));
    let (width, word) = ([5, 40, 3000][random.usize(..3)], random.u8(..5));
    match random.u8(..24) {
        0..4 => format!("SELECT n, length(pad) FROM {table} WHERE id = {id}"),
        4 => format!(
            "SELECT count(*), iif(total(n) > 5000, 1, 0) FROM {table} WHERE id BETWEEN {id} AND {id} + 12"
        ),
        5 => format!("SELECT id FROM b WHERE n = {n}"),
        6 => format!("SELECT count(*) FROM words WHERE words MATCH 'w{word}'"),
        7..14 => format!("UPDATE {table} SET n = n + 1 WHERE id = {id} | 1"),
        14 => format!("UPDATE {table} SET n = {n} WHERE id = {id} RETURNING length(pad)"),
        15 => format!(
            "UPDATE a SET n = (SELECT n FROM {table} WHERE id >= {id}) WHERE id = {n} % 300"
        ),
        16 => format!("UPDATE {table} SET pad = printf('%.{width}c', 'y') WHERE id = {id}"),
        17 | 18 => format!("INSERT INTO {table} VALUES ({id}, {n}, printf('%.{width}c', 'z'))"),
        19 => format!("INSERT INTO {table} (n, pad) VALUES ({n} + 1000, 'last')"),
        20 | 21 => format!("DELETE FROM {table} WHERE id BETWEEN {id} AND {id} + {word}"),
        22 => format!("INSERT INTO words VALUES ('w{word}')"),
        _ if random.bool() => format!("CREATE INDEX IF NOT EXISTS extra ON {table} (pad)"),
        _ => "DROP INDEX IF EXISTS extra".to_owned(),
    }
}

fn ask_server(client: &mut Client, sql: &str) -> Answer {
    let messages = client.simple_query(sql).map_err(|error| {
        let error = error.as_db_error().unwrap();
        let is_conflict = error.code().code() == CONFLICT;
        (if is_conflict {
            CONFLICT
        } else {
            error.message()
        })
        .to_owned()
    })?;
    let line = |message: &SimpleQueryMessage| match message {
        SimpleQueryMessage::Row(row) => {
            let values = (0..row.len()).map(|index| row.get(index).unwrap_or("NULL"));
            Some(values.collect::<Vec<_>>().join("|"))
        }
        SimpleQueryMessage::CommandComplete(count) if counts_changes(sql) => {
            Some(count.to_string())
        }
        _ => None,
    };
    Ok(messages.iter().filter_map(line).collect())
}

fn counts_changes(sql: &str) -> bool {
    ["INSERT", "UPDATE", "DELETE"]
        .iter()
        .any(|verb| sql.starts_with(verb))
}

fn ask_stock(stock: &Connection, sql: &str) -> Answer {
    let mut prepared = stock.prepare(sql).unwrap();
    let width = prepared.column_count();
    let text = |value| match value {
        Value::Integer(integer) => integer.to_string(),
        Value::Text(text) => text,
        _ => "NULL".to_owned(),
    };
    let line = |row: &rusqlite::Row<'_>| {
        let values = (0..width).map(|index| text(row.get_unwrap(index)));
        Ok(values.collect::<Vec<_>>().join("|"))
    };
    let lines: Result<Vec<String>, _> = prepared.query_map([], line).unwrap().collect();
    let mut lines = lines.map_err(|error| error.to_string())?;
    lines.extend(counts_changes(sql).then(|| stock.changes().to_string()));
    Ok(lines)
}

fn contents(mut ask: impl FnMut(&str) -> Answer) -> Vec<Answer> {
    let tables = TABLES.iter().map(|table| format!("SELECT * FROM {table}"));
    let others = [
        "SELECT rowid, body FROM words",
        "SELECT name FROM sqlite_schema ORDER BY 1",
    ];
    tables
        .chain(others.map(String::from))
        .map(|sql| ask(&sql))
        .collect()
}

fn copy(stock: &Connection) -> Connection {
    let mut copy = Connection::open_in_memory().unwrap();
    Backup::new(stock, &mut copy).unwrap().step(-1).unwrap();
    copy
}

impl Transaction {
    /// Whether running it on `stock` now gives what the client was told. If so, its effects stay.
    fn fits(&self, stock: &Connection) -> bool {
        stock.execute_batch("BEGIN").unwrap();
        let fits = self
            .told
            .iter()
            .all(|(sql, told)| ask_stock(stock, sql) == *told);
        stock
            .execute_batch(if fits { "COMMIT" } else { "ROLLBACK" })
            .unwrap();
        fits
    }

    /// Whether it fits `stock` and leaves it as it is.
    fn only_reads(&self, stock: &Connection) -> bool {
        let trial = copy(stock);
        self.fits(&trial)
            && contents(|sql| ask_stock(&trial, sql)) == contents(|sql| ask_stock(stock, sql))
    }

    /// A transaction that wrote is serialized at its commit. One that did not may be serialized at its snapshot.
    fn check_commit(&self, stock: &Connection, has_made_commit: bool) {
        let has_a_place = match has_made_commit {
            true => self.fits(stock),
            false => self.only_reads(&self.snapshot) || self.only_reads(stock),
        };
        assert!(has_a_place, "not serializable: {:#?}", self.told);
    }
}

/// Takes one step, unless that would have to wait for the write lock.
fn step(
    actor: &mut Actor,
    observer: &mut Client,
    stock: &Connection,
    random: &mut Rng,
    is_lock_free: bool,
) {
    let Actor {
        client,
        transaction,
    } = actor;
    let Some(open) = transaction else {
        let is_concurrent = random.u8(..4) > 0;
        rows(
            client,
            if is_concurrent {
                "BEGIN CONCURRENT"
            } else {
                "BEGIN"
            },
        );
        // A first statement of its own, so that it is never taken for a retry and given a lock reservation.
        rows(
            client,
            &format!("SELECT {} FROM a LIMIT 0", random.u64(..1 << 60)),
        );
        *transaction = Some(Transaction {
            is_concurrent,
            snapshot: copy(stock),
            told: Vec::new(),
            has_written: false,
        });
        return;
    };
    let may_take_lock = is_lock_free || !open.is_concurrent && open.has_written;
    let sql = match random.u8(..20) {
        0 => "ROLLBACK".to_owned(),
        1..6 if may_take_lock => "COMMIT".to_owned(),
        _ => statement(random),
    };
    let is_write = !sql.starts_with("SELECT") && sql != "ROLLBACK";
    if is_write && !open.is_concurrent && !may_take_lock {
        return;
    }
    let is_end = sql == "COMMIT" || sql == "ROLLBACK";
    if !is_end {
        rows(client, "SAVEPOINT step");
    }
    let last_commit = rows(observer, "SHOW commit_number");
    let answer = ask_server(client, &sql);
    if answer == Err(CONFLICT.to_owned()) {
        assert!(!open.fits(stock), "a false conflict: {:#?}", open.told);
        rows(client, "ROLLBACK");
        *transaction = None;
    } else if is_end {
        assert_eq!(answer, Ok(Vec::new()));
        if sql == "COMMIT" {
            open.check_commit(stock, rows(observer, "SHOW commit_number") != last_commit);
        }
        *transaction = None;
    } else {
        if answer.is_err() {
            rows(client, "ROLLBACK TO step");
        }
        open.has_written |= is_write;
        open.told.push((sql, answer));
    }
}

#[test]
fn every_interleaving_equals_a_serial_run_in_commit_order() {
    let mut random = seeded();
    let rounds = std::env::var("DOLERITE_ROUNDS").map_or(4, |rounds| rounds.parse().unwrap());
    let mut totals = [0; 3];
    for _ in 0..rounds {
        let server = Server::with(&["--threads", "2", "--checkpoint-log-size", "256KiB"]);
        let (stock, schema) = (Connection::open_in_memory().unwrap(), schema(&mut random));
        stock.execute_batch(&schema).unwrap();
        let observer = &mut server.connect();
        rows(observer, &schema);
        let new_actor = |_| Actor {
            client: server.connect(),
            transaction: None,
        };
        let mut actors: [Actor; CLIENTS] = std::array::from_fn(new_actor);
        for _ in 0..1500 {
            let mut open = actors.iter().filter_map(|actor| actor.transaction.as_ref());
            let is_lock_free = open.all(|one| one.is_concurrent || !one.has_written);
            let actor = &mut actors[random.usize(..CLIENTS)];
            step(actor, observer, &stock, &mut random, is_lock_free);
        }
        assert_eq!(
            contents(|sql| ask_server(observer, sql)),
            contents(|sql| ask_stock(&stock, sql))
        );
        assert_intact(observer);
        let counts = counters(observer);
        totals = std::array::from_fn(|index| totals[index] + counts[index]);
    }
    println!("page checks, replays, conflicts: {totals:?}");
    assert!(totals.iter().all(|&count| count > 0), "{totals:?}");
}
