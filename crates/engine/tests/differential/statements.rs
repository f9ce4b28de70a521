//! Random SQL over a few names and small keys, so that statements collide, and often fail.

use fastrand::Rng;

pub struct Sql {
    pub text: String,
    /// The blob that a statement gets as `?1`.
    pub blob: Option<Vec<u8>>,
}

impl From<String> for Sql {
    fn from(text: String) -> Self {
        Self { text, blob: None }
    }
}

impl From<&str> for Sql {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

pub const FIRST_SCHEMA: [&str; 13] = [
    "CREATE TABLE audit(n INTEGER PRIMARY KEY AUTOINCREMENT, what)",
    "CREATE TABLE t0(id INTEGER PRIMARY KEY, k INT, v)",
    "CREATE TABLE t1(id INT PRIMARY KEY, k INT UNIQUE, v) WITHOUT ROWID",
    "CREATE TABLE child(id INTEGER PRIMARY KEY, parent REFERENCES t0 DEFERRABLE INITIALLY DEFERRED)",
    "CREATE VIRTUAL TABLE doc USING fts5(body, tokenize = porter)",
    "CREATE VIRTUAL TABLE box USING rtree(id, x0, x1, y0, y1)",
    "CREATE TABLE ruled(id, k)",
    "CREATE TABLE skewed(a, b)",
    "CREATE INDEX by_a ON skewed(a)",
    "CREATE INDEX by_b ON skewed(b)",
    "CREATE TABLE tally(k, n, before)",
    "CREATE VIEW tallied AS SELECT k, n FROM tally",
    "CREATE TRIGGER count_up INSTEAD OF INSERT ON tallied WHEN changes() <> new.n BEGIN
         UPDATE tally SET n = n + 1, before = changes() WHERE k = new.k;
         INSERT INTO tally SELECT new.k, 1, last_insert_rowid() WHERE changes() = 0;
     END",
];
pub const END_OF_EDIT: &str = "PRAGMA writable_schema = OFF";

const WORDS: [&str; 6] = ["run", "running", "stone", "stones", "quarry", "dark"];

pub fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn table(random: &mut Rng) -> &'static str {
    pick(random, &["t0", "t0", "t0", "t1", "t1", "t2", "t3"])
}

fn range(random: &mut Rng) -> String {
    let (first, count) = (random.u32(..400), pick(random, &[0, 3, 30, 400]));
    format!("BETWEEN {first} AND {}", first + count)
}

fn series(random: &mut Rng, count: u32) -> String {
    let first = random.u32(..400);
    let last = first + count;
    format!("WITH s(n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM s WHERE n < {last})")
}

fn with_blob(random: &mut Rng, text: String, size: usize) -> Sql {
    let mut blob = vec![0; size];
    random.fill(&mut blob);
    let blob = Some(blob);
    Sql { text, blob }
}

pub fn schema_change(random: &mut Rng) -> Sql {
    let (table, n) = (table(random), random.u32(..3));
    Sql::from(match random.u32(..17) {
        0..=4 => {
            let key = pick(random, &["", "UNIQUE", "NOT NULL", "CHECK (k % 50 > 0)"]);
            let tail = pick(random, &["", "", "WITHOUT ROWID"]);
            format!("CREATE TABLE {table}(id INTEGER PRIMARY KEY, k INT {key}, v) {tail}")
        }
        5 => format!("DROP TABLE {table}"),
        6 | 7 => {
            let unique = pick(random, &["", "", "UNIQUE"]);
            let on = pick(random, &["(k)", "(k, v)", "(length(v)) WHERE k > 100"]);
            format!("CREATE {unique} INDEX i{n} ON {table}{on}")
        }
        8 => format!("DROP INDEX i{n}"),
        9 | 10 => {
            let event = pick(random, &["INSERT", "UPDATE", "DELETE"]);
            let action = pick(
                random,
                &[
                    "INSERT INTO audit(what) VALUES (last_insert_rowid())",
                    "INSERT INTO audit(what) VALUES (changes())",
                    "DELETE FROM audit WHERE n % 3 = 0",
                    "SELECT RAISE(FAIL, 'enough') WHERE (SELECT count(*) FROM audit) % 7 = 3",
                ],
            );
            format!("CREATE TRIGGER g{n} AFTER {event} ON {table} BEGIN {action}; END")
        }
        11 => format!("DROP TRIGGER g{n}"),
        12 => format!("ALTER TABLE {table} ADD COLUMN c{n} DEFAULT {n}"),
        13 => format!("ALTER TABLE {table} DROP COLUMN c{n}"),
        14 => format!("ALTER TABLE t{} RENAME TO t{}", 2 + n % 2, 3 - n % 2),
        15 => format!("REINDEX {table}"),
        _ => format!("ANALYZE {table}"),
    })
}

pub fn write(random: &mut Rng) -> Sql {
    let (table, range) = (table(random), range(random));
    let (id, k) = (random.u32(..400), random.u32(..400));
    let conflicts = ["", "OR FAIL", "OR ROLLBACK", "OR IGNORE", "OR REPLACE"];
    let or = conflicts[random.usize(..7).min(4)];
    let returning = pick(random, &["", "", "RETURNING *", "RETURNING id, length(v)"]);
    let small = pick(random, &[0, 10, 100, 600, 3000]);
    match random.u32(..18) {
        0..=2 => {
            let size = pick(random, &[small, small, 5_000, 70_000]);
            let text = format!("INSERT {or} INTO {table}(id, k, v) VALUES ({id}, {k}, ?1)");
            with_blob(random, format!("{text} {returning}"), size)
        }
        3..=5 => {
            let count = pick(random, &[3, 20, 150]);
            let (series, rows) = (series(random, count), "substr(?1, n % 50) FROM s");
            let insert = format!("INSERT {or} INTO {table}(id, k, v) SELECT n, n + {k}, {rows}");
            with_blob(random, format!("{series} {insert} {returning}"), small)
        }
        6 => format!("UPDATE {or} {table} SET k = k + {k} WHERE id {range} {returning}").into(),
        7 => {
            let text = format!("UPDATE {table} SET v = substr(?1, id % 9) WHERE id {range}");
            with_blob(random, text, small)
        }
        8 | 9 => format!("DELETE FROM {table} WHERE id {range} {returning}").into(),
        10 => {
            let upsert = "ON CONFLICT (id) DO UPDATE SET v = k * 0.5";
            format!("INSERT INTO {table}(id, k) VALUES ({id}, {k}) {upsert} {returning}").into()
        }
        11 => format!("INSERT INTO child(parent) VALUES ({id})").into(),
        12 => format!("DELETE FROM child WHERE parent {range}").into(),
        13 | 14 => {
            let words: Vec<_> = (0..1 + small / 20).map(|_| pick(random, &WORDS)).collect();
            let body = words.join(" ");
            format!("INSERT {or} INTO doc(rowid, body) VALUES ({id}, '{body}')").into()
        }
        15 => format!("DELETE FROM doc WHERE rowid {range}").into(),
        16 => {
            let rows = format!("SELECT n, n, n + {k}, n % 17, n % 17 + 2 FROM s");
            format!("{} INSERT {or} INTO box {rows}", series(random, 40)).into()
        }
        _ => format!("DELETE FROM box WHERE id {range}").into(),
    }
}

/// This is more than a log entry holds, and more than SQLite caches.
pub fn large_write(random: &mut Rng) -> Sql {
    let (table, series) = (table(random), series(random, 50));
    let insert = format!("REPLACE INTO {table}(id, k, v) SELECT n, n, substr(?1, n % 50) FROM s");
    with_blob(random, format!("{series} {insert}"), 60_000)
}

pub fn read(random: &mut Rng) -> Sql {
    let (table, range) = (table(random), range(random));
    Sql::from(match random.u32(..9) {
        0..=2 => format!("SELECT * FROM {table} WHERE id {range} ORDER BY id"),
        3 => format!("SELECT count(*), sum(length(v)) FROM {table} WHERE k {range}"),
        4 => {
            let word = pick(random, &WORDS);
            format!("SELECT rowid, rank FROM doc WHERE doc MATCH '{word}' ORDER BY rowid")
        }
        5 => format!("SELECT * FROM box WHERE x0 {range} AND y1 < 9 ORDER BY id"),
        6 => "SELECT 'a' LIKE 'A', * FROM pragma_foreign_keys, pragma_recursive_triggers".into(),
        7 => {
            let facts = ["page_count", "page_size", "freelist_count", "auto_vacuum"];
            format!("PRAGMA {}", pick(random, &facts))
        }
        _ => format!("PRAGMA table_info({table})"),
    })
}

/// Statements whose results give away what a connection has kept from another session.
pub fn telltale(random: &mut Rng) -> Sql {
    let (k, n) = (random.u32(..6), random.u32(..3));
    Sql::from(match random.u32(..14) {
        0..=2 => format!("INSERT INTO tallied VALUES ({k}, {n}), ({n}, {k})"),
        3 => format!("UPDATE tally SET n = changes() WHERE k BETWEEN {k} AND {n}"),
        4 => format!("DELETE FROM tally WHERE k = {k}"),
        5 => "SELECT rowid, * FROM tally ORDER BY rowid".into(),
        6 | 7 => format!("INSERT INTO ruled VALUES ({k}, {n})"),
        8 => "EXPLAIN QUERY PLAN SELECT * FROM skewed WHERE a = 1 AND b = 1".into(),
        9 => format!(
            "PRAGMA temp.{}",
            pick(random, &["user_version", "application_id"])
        ),
        10 | 11 => format!("INSERT INTO doc(body) VALUES ('{}')", pick(random, &WORDS)),
        12 => format!(
            "SELECT * FROM pragma_{}_check('doc')",
            pick(random, &["integrity", "quick"])
        ),
        _ => "PRAGMA integrity_check(doc)".into(),
    })
}

/// Changes to the schema that SQLite does not announce to other connections.
pub fn unannounced_change(random: &mut Rng) -> Vec<Sql> {
    if random.bool() {
        let (series, values) = (series(random, 100), pick(random, &["n, 1", "1, n"]));
        let fill = format!("{series} INSERT INTO skewed SELECT {values} FROM s");
        return vec![
            "DELETE FROM skewed".into(),
            fill.into(),
            "ANALYZE skewed".into(),
        ];
    }
    let table = format!("CREATE TABLE ruled(id, k CHECK (k <> {}))", random.u32(..3));
    vec![
        "DELETE FROM ruled".into(),
        "PRAGMA writable_schema = ON".into(),
        format!("UPDATE sqlite_schema SET sql = '{table}' WHERE name = 'ruled'").into(),
        END_OF_EDIT.into(),
    ]
}

pub fn savepoint(random: &mut Rng) -> Sql {
    let verbs = ["SAVEPOINT", "SAVEPOINT", "RELEASE", "ROLLBACK TO"];
    format!("{} s{}", pick(random, &verbs), random.u32(..2)).into()
}

pub fn session_pragma(random: &mut Rng) -> Sql {
    let names = [
        "foreign_keys",
        "recursive_triggers",
        "case_sensitive_like",
        "reverse_unordered_selects",
        "legacy_alter_table",
    ];
    format!("PRAGMA {} = {}", pick(random, &names), random.u32(..2)).into()
}

pub fn temporary(random: &mut Rng) -> Sql {
    let (table, range) = (table(random), range(random));
    Sql::from(match random.u32(..10) {
        7 => format!("PRAGMA temp.user_version = {}", random.u32(..9)),
        8 => format!("PRAGMA temp.application_id = {}", random.u32(..9)),
        9 => "CREATE TEMP TRIGGER noted AFTER DELETE ON main.tally BEGIN
                  INSERT INTO audit(what) VALUES (changes());
              END"
        .into(),
        0 | 1 => "CREATE TEMP TABLE notes(id INTEGER PRIMARY KEY, k, v)".into(),
        2 | 3 => format!("REPLACE INTO notes SELECT id, k, v FROM {table} WHERE id {range}"),
        4 => format!("INSERT OR IGNORE INTO {table}(id, k, v) SELECT * FROM notes"),
        5 => format!("DELETE FROM notes WHERE id {range}"),
        _ => "SELECT * FROM notes ORDER BY id".into(),
    })
}

/// Settings that take effect in an empty database, or at the next VACUUM.
pub fn layout(random: &mut Rng) -> [Sql; 2] {
    [
        format!("PRAGMA page_size = {}", 512 << random.u32(..8)).into(),
        format!("PRAGMA auto_vacuum = {}", random.u32(..3)).into(),
    ]
}
