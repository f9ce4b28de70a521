//! Which pragmas belong to the session, which to the connection, and which to the server.

use serde::{Deserialize, Serialize};

/// Settings that follow a session from one borrowed connection to the next, with their defaults.
const SESSION: [(&str, i32); 18] = [
    ("defer_foreign_keys", 0),
    ("writable_schema", 0),
    ("analysis_limit", 0),
    ("automatic_index", 1),
    ("case_sensitive_like", 0),
    ("cell_size_check", 0),
    ("count_changes", 0),
    ("empty_result_callbacks", 0),
    ("foreign_keys", 1),
    ("full_column_names", 0),
    ("ignore_check_constraints", 0),
    ("legacy_alter_table", 0),
    ("query_only", 0),
    ("read_uncommitted", 0),
    ("recursive_triggers", 0),
    ("reverse_unordered_selects", 0),
    ("short_column_names", 1),
    ("trusted_schema", 1),
];
/// The index of a pragma that SQLite turns off at the end of each transaction.
pub(crate) const DEFER_FOREIGN_KEYS: usize = 0;
/// The index of a pragma that SQLite turns off when the schema is reloaded.
pub(crate) const WRITABLE_SCHEMA: usize = 1;
/// The index of a pragma whose changes SQLite ignores inside a transaction.
pub(crate) const FOREIGN_KEYS: usize = 8;
pub(crate) const IGNORE_CHECK_CONSTRAINTS: usize = 10;

/// Settings that SQLite does not show or reset, so a session that makes one keeps its connection.
const DEDICATED: [&str; 5] = [
    "auto_vacuum",
    "encoding",
    "max_page_count",
    "page_size",
    "secure_delete",
];

/// Settings of storage, memory and threads, which are the server's to make: the name, the columns that
/// reading it gives, and whether setting it gives them too.
const FIXED: [(&str, &str, bool); 17] = [
    ("cache_size", "-2000 AS cache_size", false),
    ("cache_spill", "1 AS cache_spill", false),
    ("checkpoint_fullfsync", "0 AS checkpoint_fullfsync", false),
    ("default_cache_size", "-2000 AS cache_size", false),
    ("fullfsync", "0 AS fullfsync", false),
    ("hard_heap_limit", "0 AS hard_heap_limit", true),
    ("journal_mode", "'wal' AS journal_mode", true),
    ("journal_size_limit", "-1 AS journal_size_limit", true),
    ("locking_mode", "'normal' AS locking_mode", true),
    ("mmap_size", "0 AS mmap_size", true),
    ("soft_heap_limit", "0 AS soft_heap_limit", true),
    ("synchronous", "2 AS synchronous", false),
    ("temp_store", "0 AS temp_store", false),
    ("threads", "0 AS threads", true),
    ("wal_autocheckpoint", "0 AS wal_autocheckpoint", true),
    (
        "wal_checkpoint",
        "0 AS busy, 0 AS log, 0 AS checkpointed",
        true,
    ),
    ("busy_timeout", "0 AS timeout", true),
];

pub(crate) enum Handling {
    Ordinary,
    /// The pragma reads the file's size or its free list.
    ReadsAllocation,
    /// The pragma sets the session's setting with this index.
    Session(usize),
    /// The session must keep its connection from now on.
    Dedicated,
    Refused,
    /// The pragma changes nothing, and gives the result of this query if any.
    Fixed(Option<String>),
}

/// `name` is in lower case.
pub(crate) fn handling(name: &str, value: Option<&str>) -> Handling {
    if let Some((_, columns, answers)) = FIXED.iter().find(|fixed| fixed.0 == name) {
        let has_result = *answers || value.is_none();
        return Handling::Fixed(has_result.then(|| format!("SELECT {columns}")));
    }
    match name {
        "data_store_directory" | "temp_store_directory" => Handling::Refused,
        "freelist_count" | "incremental_vacuum" | "integrity_check" | "page_count"
        | "quick_check" => Handling::ReadsAllocation,
        // Two readings mean something only if they come from one connection.
        "data_version" => Handling::Dedicated,
        _ if value.is_none() => Handling::Ordinary,
        _ if DEDICATED.contains(&name) => Handling::Dedicated,
        _ => (SESSION.iter().position(|(known, _)| *known == name))
            .map_or(Handling::Ordinary, Handling::Session),
    }
}

/// The values of the session's pragmas.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pragmas(pub [i32; SESSION.len()]);

impl Default for Pragmas {
    fn default() -> Self {
        Self(SESSION.map(|(_, default)| default))
    }
}

/// A pragma of the connection's that has been set: its name, and its value.
pub(crate) type ConnectionPragma = (String, String);

/// Reads a pragma's value as SQLite does: a word for yes, or a number whose lowest byte is not zero.
pub(crate) fn is_on(value: &str) -> bool {
    let (digits, radix) = match value.get(..2) {
        Some("0x" | "0X") => (&value[2..], 16),
        _ => (value, 10),
    };
    let digits = digits.split(|symbol: char| !symbol.is_digit(radix)).next();
    let number = i32::from_str_radix(digits.unwrap_or_default(), radix);
    let is_word = |word: &&str| value.eq_ignore_ascii_case(word);
    number.is_ok_and(|number| number as u8 != 0) || ["on", "yes", "true"].iter().any(is_word)
}

pub(crate) fn setting_sql(index: usize, value: i32) -> String {
    format!("PRAGMA {} = {value}", SESSION[index].0)
}

pub(crate) fn reading_sql(index: usize) -> String {
    match SESSION[index].0 {
        // This pragma can only be set, so its effect is observed.
        "case_sensitive_like" => "SELECT 'a' NOT LIKE 'A'".to_owned(),
        name => format!("PRAGMA {name}"),
    }
}
