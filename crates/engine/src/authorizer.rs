//! SQLite's authorizer: decides what a statement may do as it is compiled, and records what it will need.

use libsqlite3_sys as sqlite;

use crate::orphans::Table;
use crate::pragmas::{self, ConnectionPragma, Handling};
use crate::sql::statement::HEADER_FIELDS;
use crate::{Error, ErrorKind, Statement, Verb};

pub(crate) enum Verdict {
    Allow,
    /// The statement reads the size of the file or its free list, which the page check leaves out.
    AllowWithoutPageCheck,
    /// The statement changes the schema or its statistics, and SQLite would not tell other connections.
    AllowSchemaEdit,
    /// The statement is compiled to nothing.
    Ignore,
    Refuse(Error),
}

/// What the session must establish between a statement's compilation and its first step.
pub(crate) enum Precondition {
    /// Dropping this table must not change the rows that refer to it.
    KeepChildRows {
        table: Table,
        /// The statement compiles only with foreign keys off.
        needs_keys_off: bool,
    },
    /// An integrity check must not compare FTS5's indexes with stale caches.
    FreshTextIndexes,
    /// The statement is compiled to nothing, and [`crate::rebuild`] does its work.
    Rebuild(Statement),
}

/// The state of the authorizer while one statement is compiled.
#[derive(Default)]
pub(crate) struct Authorizer {
    /// The statement is itself a `PRAGMA` or an `EXPLAIN`. Others run pragmas too, as FTS5 and `pragma_table_info()` do.
    is_pragma: bool,
    /// The statement is itself a `DROP`, and no `EXPLAIN` of one.
    is_drop: bool,
    /// The statement changes rows while `writable_schema` is on.
    may_edit_schema: bool,

    /// The statement leaves state in the connection that cannot be carried over to another.
    pub is_dedicated: bool,
    pub creates_temp_object: bool,
    /// The statement sets this pragma, which SQLite can neither show nor reset.
    pub connection_pragma: Option<ConnectionPragma>,
    /// The statement sets the session's pragma with this index.
    pub session_pragma: Option<usize>,
    /// The statement sets `foreign_keys` to this.
    pub foreign_keys: Option<bool>,
    pub edits_schema: bool,
    pub precondition: Option<Box<Precondition>>,
    /// The statement is ignored, and this query gives its result.
    pub substitute: Option<String>,
    /// If this is `Some`, it collects the tables that the statement may write.
    pub written: Option<Vec<Table>>,
}

fn refuse(what: &str) -> Verdict {
    let message = format!("{what} is refused, because it would reach the server's host");
    Verdict::Refuse(Error::new(ErrorKind::Refused, message))
}

impl Authorizer {
    pub fn new(verb: Verb, is_schema_writable: bool) -> Self {
        Self {
            is_pragma: matches!(verb, Verb::Pragma | Verb::Explain),
            is_drop: verb == Verb::Drop,
            may_edit_schema: verb.changes_rows() && is_schema_writable,
            ..Self::default()
        }
    }

    /// Pragmas and edits of the schema act as they are compiled, even under `EXPLAIN`, so they must be compiled each time.
    pub fn allows_caching(&self) -> bool {
        !self.is_pragma && !self.edits_schema
    }

    /// The arguments are those of SQLite's authorizer callback.
    pub fn authorize(
        &mut self,
        action: i32,
        arguments: [Option<&str>; 3],
        in_vacuum: bool,
    ) -> Verdict {
        if let Some(written) = &mut self.written
            && let sqlite::SQLITE_INSERT | sqlite::SQLITE_UPDATE | sqlite::SQLITE_DELETE = action
            && let [Some(name), _, Some(schema)] = arguments
            && !(written.iter()).any(|table| table.name == name && table.schema == schema)
        {
            let (schema, name) = (schema.to_owned(), name.to_owned());
            written.push(Table { schema, name });
        }
        match (action, arguments) {
            // VACUUM itself attaches a nameless database.
            (sqlite::SQLITE_ATTACH, [Some("" | ":memory:"), ..]) => self.mark_temp_object(),
            (sqlite::SQLITE_ATTACH, _) if in_vacuum => return refuse("VACUUM INTO"),
            (sqlite::SQLITE_ATTACH, _) => return refuse("ATTACH of a file"),
            // Creating anything temporary inserts a row into the temporary schema.
            (sqlite::SQLITE_INSERT, [.., Some("temp")]) => self.mark_temp_object(),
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
                let table = Table { schema, name };
                self.precondition = Some(Box::new(Precondition::KeepChildRows {
                    table,
                    needs_keys_off: false,
                }));
            }
            (sqlite::SQLITE_READ, [Some(table), ..]) => self.check_pragma_table(table),
            (
                sqlite::SQLITE_FUNCTION,
                [_, Some(name @ ("load_extension" | "fts3_tokenizer")), _],
            ) => {
                return refuse(&format!("{name}()"));
            }
            // The session runs BEGIN, COMMIT and ROLLBACK itself. One that slipped past it would commit unnoticed.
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

    fn mark_temp_object(&mut self) {
        self.is_dedicated = true;
        self.creates_temp_object = true;
    }

    /// A `pragma_*` table runs its pragma only when it is read, which is too late for the pragmas handled here.
    fn check_pragma_table(&mut self, table: &str) {
        match table.to_ascii_lowercase().strip_prefix("pragma_") {
            Some("data_version") => self.is_dedicated = true,
            Some(name) => self.check_for_integrity_check(name),
            None => {}
        }
    }

    fn check_for_integrity_check(&mut self, pragma: &str) {
        if matches!(pragma, "integrity_check" | "quick_check") {
            self.precondition
                .get_or_insert(Box::new(Precondition::FreshTextIndexes));
        }
    }

    fn pragma(&mut self, name: &str, value: Option<&str>, schema: Option<&str>) -> Verdict {
        let name = name.to_ascii_lowercase();
        self.check_for_integrity_check(&name);
        let is_in = |wanted| schema.is_some_and(|schema| schema.eq_ignore_ascii_case(wanted));
        match pragmas::handling(&name, value) {
            Handling::Ordinary if value.is_some() && is_in("temp") => {
                if HEADER_FIELDS.contains(&name.as_str()) {
                    self.mark_temp_object();
                }
            }
            Handling::Ordinary if value.is_some() && name == "schema_version" => {
                return Verdict::AllowSchemaEdit;
            }
            Handling::Ordinary => {}
            Handling::Dedicated | Handling::Fixed(_) if !self.is_pragma && value.is_none() => {}
            Handling::ReadsAllocation => return Verdict::AllowWithoutPageCheck,
            Handling::Session(index) => {
                self.session_pragma = Some(index);
                if index == pragmas::FOREIGN_KEYS {
                    self.foreign_keys = value.map(pragmas::is_on);
                }
            }
            Handling::Dedicated => {
                self.is_dedicated = true;
                let is_main = schema.is_none() || is_in("main");
                let value = value.filter(|_| is_main);
                self.connection_pragma = value.map(|value| (name, value.to_owned()));
            }
            Handling::Refused => return refuse(&format!("PRAGMA {name}")),
            Handling::Fixed(substitute) => {
                self.substitute = substitute;
                return Verdict::Ignore;
            }
        }
        Verdict::Allow
    }
}
