//! What a statement may do, decided as SQLite compiles it.

use libsqlite3_sys as sqlite;

use crate::orphans::Table;
use crate::pragmas::{self, ConnectionPragma, Handling};
use crate::{Error, ErrorKind};

pub(crate) enum Verdict {
    Allow,
    /// It reads the size of the file or its free list, which the page check leaves out.
    AllowWithoutPageCheck,
    /// It changes the schema or its statistics, and SQLite would not tell other connections.
    AllowSchemaEdit,
    /// Compile it to nothing.
    Ignore,
    Refuse(Error),
}

/// What the session must see to before the statement runs.
pub(crate) enum Prelude {
    Drop(Table),
    IntegrityCheck,
}

/// What was noticed about the statement being compiled.
#[derive(Default)]
pub(crate) struct Findings {
    /// It leaves state in the connection that cannot be carried over to another.
    pub is_personal: bool,
    /// That state is a temporary object or an attached database.
    pub makes_object: bool,
    /// That state is this setting.
    pub connection_pragma: Option<ConnectionPragma>,
    /// It is a pragma itself, or an EXPLAIN. Other statements run some too, as FTS5 and `pragma_table_info()` do.
    pub is_pragma: bool,
    /// It is a `DROP` itself, and no `EXPLAIN` of one.
    pub is_drop: bool,
    /// It changes rows, and `writable_schema` is on.
    pub may_edit_schema: bool,
    pub edits_schema: bool,
    pub prelude: Option<Box<Prelude>>,
    /// It sets `foreign_keys` to this.
    pub foreign_keys: Option<bool>,
    /// It sets this one of the session's pragmas.
    pub session_pragma: Option<usize>,
    /// It was ignored, and this query gives its result instead.
    pub stand_in: Option<String>,
}

fn refuse(what: &str) -> Verdict {
    let message = format!("{what} is refused, because it would reach the server's host");
    Verdict::Refuse(Error::new(ErrorKind::Refused, message))
}

impl Findings {
    /// The arguments are those of SQLite's authorizer callback.
    pub fn judge(&mut self, action: i32, arguments: [Option<&str>; 3], in_vacuum: bool) -> Verdict {
        match (action, arguments) {
            // VACUUM itself attaches a nameless database.
            (sqlite::SQLITE_ATTACH, [Some("" | ":memory:"), ..]) => self.note_object(),
            (sqlite::SQLITE_ATTACH, _) if in_vacuum => return refuse("VACUUM INTO"),
            (sqlite::SQLITE_ATTACH, _) => return refuse("ATTACH of a file"),
            // Creating anything temporary inserts a row into the temporary schema.
            (sqlite::SQLITE_INSERT, [.., Some("temp")]) => self.note_object(),
            (sqlite::SQLITE_ANALYZE, _) => return Verdict::AllowSchemaEdit,
            (
                sqlite::SQLITE_INSERT | sqlite::SQLITE_UPDATE | sqlite::SQLITE_DELETE,
                [Some(table), _, Some("main")],
            ) if table.starts_with("sqlite_stat") && !self.is_drop
                || table == "sqlite_master" && self.may_edit_schema =>
            {
                return Verdict::AllowSchemaEdit;
            }
            (
                sqlite::SQLITE_DROP_TABLE | sqlite::SQLITE_DROP_TEMP_TABLE,
                [Some(name), _, Some(schema)],
            ) if self.is_drop => {
                let (schema, name) = (schema.to_owned(), name.to_owned());
                self.prelude = Some(Box::new(Prelude::Drop(Table { schema, name })));
            }
            (sqlite::SQLITE_READ, [Some(table), ..]) => self.note_pragma_table(table),
            (
                sqlite::SQLITE_FUNCTION,
                [_, Some(name @ ("load_extension" | "fts3_tokenizer")), _],
            ) => {
                return refuse(&format!("{name}()"));
            }
            // The session runs these itself. One that slipped past it would commit behind its back.
            (sqlite::SQLITE_TRANSACTION, _) if !in_vacuum && !self.is_pragma => {
                let message = "syntax error in BEGIN, COMMIT or ROLLBACK";
                return Verdict::Refuse(Error::new(ErrorKind::Syntax, message));
            }
            (sqlite::SQLITE_PRAGMA, [Some(name), value, schema]) => {
                return self.pragma(name, value, schema);
            }
            _ => {}
        }
        Verdict::Allow
    }

    fn note_object(&mut self) {
        (self.is_personal, self.makes_object) = (true, true);
    }

    /// Such a table runs its pragma only when it is read, which is too late for these.
    fn note_pragma_table(&mut self, table: &str) {
        match table.to_ascii_lowercase().strip_prefix("pragma_") {
            Some("data_version") => self.is_personal = true,
            Some(name) => self.note_integrity_check(name),
            None => {}
        }
    }

    fn note_integrity_check(&mut self, pragma: &str) {
        if matches!(pragma, "integrity_check" | "quick_check") {
            self.prelude
                .get_or_insert(Box::new(Prelude::IntegrityCheck));
        }
    }

    fn pragma(&mut self, name: &str, value: Option<&str>, schema: Option<&str>) -> Verdict {
        let name = name.to_ascii_lowercase();
        self.note_integrity_check(&name);
        let is_in = |wanted| schema.is_some_and(|schema| schema.eq_ignore_ascii_case(wanted));
        match pragmas::handling(&name, value) {
            Handling::Ordinary if value.is_some() && is_in("temp") => {
                if pragmas::HEADER_FIELDS.contains(&name.as_str()) {
                    self.note_object();
                }
            }
            Handling::Ordinary if value.is_some() && name == "schema_version" => {
                return Verdict::AllowSchemaEdit;
            }
            Handling::Ordinary => {}
            Handling::Personal | Handling::Fixed(_) if !self.is_pragma && value.is_none() => {}
            Handling::ReadsAllocation => return Verdict::AllowWithoutPageCheck,
            Handling::Session(index) => {
                self.session_pragma = Some(index);
                if index == pragmas::FOREIGN_KEYS {
                    self.foreign_keys = value.map(pragmas::is_on);
                }
            }
            Handling::Personal => {
                self.is_personal = true;
                let is_main = schema.is_none() || is_in("main");
                let value = value.filter(|_| is_main);
                self.connection_pragma = value.map(|value| (name, value.to_owned()));
            }
            Handling::Refused => return refuse(&format!("PRAGMA {name}")),
            Handling::Fixed(stand_in) => {
                self.stand_in = stand_in;
                return Verdict::Ignore;
            }
        }
        Verdict::Allow
    }
}
