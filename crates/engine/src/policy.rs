//! What a statement may do, decided as SQLite compiles it.

use libsqlite3_sys as sqlite;

use crate::pragmas::{self, Handling};
use crate::{Error, ErrorKind};

pub(crate) enum Verdict {
    Allow,
    /// It reads the size of the file or its free list, which the page check leaves out.
    AllowWithoutPageCheck,
    /// Compile it to nothing.
    Ignore,
    Refuse(Error),
}

/// What was noticed about the statement being compiled.
#[derive(Default)]
pub(crate) struct Findings {
    /// It leaves state in the connection that cannot be carried over to another.
    pub is_personal: bool,
    /// It is a pragma itself, or an EXPLAIN. Other statements run some too, as FTS5 and `pragma_table_info()` do.
    pub is_pragma: bool,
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
            (sqlite::SQLITE_ATTACH, [Some("" | ":memory:"), ..]) => self.is_personal = true,
            (sqlite::SQLITE_ATTACH, _) if in_vacuum => return refuse("VACUUM INTO"),
            (sqlite::SQLITE_ATTACH, _) => return refuse("ATTACH of a file"),
            // Creating anything temporary inserts a row into the temporary schema.
            (sqlite::SQLITE_INSERT, [.., Some("temp")]) => self.is_personal = true,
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
            (sqlite::SQLITE_PRAGMA, [Some(name), value, _]) => return self.pragma(name, value),
            _ => {}
        }
        Verdict::Allow
    }

    fn pragma(&mut self, name: &str, value: Option<&str>) -> Verdict {
        let name = name.to_ascii_lowercase();
        match pragmas::handling(&name, value) {
            Handling::Ordinary => {}
            Handling::Personal | Handling::Fixed(_) if !self.is_pragma && value.is_none() => {}
            Handling::ReadsAllocation => return Verdict::AllowWithoutPageCheck,
            Handling::Session(index) => self.session_pragma = Some(index),
            Handling::Personal => self.is_personal = true,
            Handling::Refused => return refuse(&format!("PRAGMA {name}")),
            Handling::Fixed(stand_in) => {
                self.stand_in = stand_in;
                return Verdict::Ignore;
            }
        }
        Verdict::Allow
    }
}
