//! What kind of statement a text is.

use super::transaction::{self, Begin};
use super::{Command, ConnectionCommand, Words, command, connection, databases};
use crate::{Kind, Result, Token, tokens};

/// Numbers in a database's header. Those of the temporary database are the session's, like its tables.
pub const HEADER_FIELDS: [&str; 3] = ["application_id", "user_version", "schema_version"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Select,
    Insert,
    Update,
    Delete,
    Truncate,
    Create,
    Drop,
    Alter,
    Analyze,
    Reindex,
    Begin,
    Commit,
    Rollback,
    RollbackTo,
    Savepoint,
    Release,
    Vacuum,
    Pragma,
    Explain,
    Attach,
    Detach,
    Set,
    Show,
    Reset,
    Copy,
    /// The text has only comments and semicolons.
    Empty,
    Other,
}

impl Verb {
    /// Whether the session runs the statement itself, without compiling it.
    pub fn controls_transaction(self) -> bool {
        matches!(self, Self::Begin | Self::Commit | Self::Rollback)
    }

    pub fn is_about_savepoint(self) -> bool {
        matches!(self, Self::Savepoint | Self::Release | Self::RollbackTo)
    }

    pub fn changes_rows(self) -> bool {
        matches!(self, Self::Insert | Self::Update | Self::Delete)
    }

    /// Whether compiled statements may describe themselves differently afterwards.
    pub fn changes_schema(self) -> bool {
        use Verb::*;
        matches!(self, Create | Drop | Alter | Attach | Detach | Vacuum)
    }
}

/// Each first word, with its verb and PostgreSQL's command tag. The most frequent come first.
const VERBS: [(&str, Verb, &str); 31] = [
    ("SELECT", Verb::Select, "SELECT"),
    ("INSERT", Verb::Insert, "INSERT"),
    ("UPDATE", Verb::Update, "UPDATE"),
    ("DELETE", Verb::Delete, "DELETE"),
    ("BEGIN", Verb::Begin, "BEGIN"),
    ("COMMIT", Verb::Commit, "COMMIT"),
    ("VALUES", Verb::Select, "SELECT"),
    ("TABLE", Verb::Select, "SELECT"),
    ("(", Verb::Select, "SELECT"),
    ("REPLACE", Verb::Insert, "INSERT"),
    ("START", Verb::Begin, "START TRANSACTION"),
    ("END", Verb::Commit, "COMMIT"),
    ("ROLLBACK", Verb::Rollback, "ROLLBACK"),
    ("ABORT", Verb::Rollback, "ROLLBACK"),
    ("SAVEPOINT", Verb::Savepoint, "SAVEPOINT"),
    ("RELEASE", Verb::Release, "RELEASE"),
    ("CREATE", Verb::Create, "CREATE"),
    ("DROP", Verb::Drop, "DROP"),
    ("ALTER", Verb::Alter, "ALTER"),
    ("TRUNCATE", Verb::Truncate, "TRUNCATE TABLE"),
    ("ANALYZE", Verb::Analyze, "ANALYZE"),
    ("REINDEX", Verb::Reindex, "REINDEX"),
    ("VACUUM", Verb::Vacuum, "VACUUM"),
    ("PRAGMA", Verb::Pragma, "PRAGMA"),
    ("EXPLAIN", Verb::Explain, "EXPLAIN"),
    ("ATTACH", Verb::Attach, "ATTACH"),
    ("DETACH", Verb::Detach, "DETACH"),
    ("SET", Verb::Set, "SET"),
    ("SHOW", Verb::Show, "SHOW"),
    ("RESET", Verb::Reset, "RESET"),
    ("COPY", Verb::Copy, "COPY"),
];

const DEFINITION_TAGS: [&str; 9] = [
    "CREATE TABLE",
    "CREATE INDEX",
    "CREATE VIEW",
    "CREATE TRIGGER",
    "DROP TABLE",
    "DROP INDEX",
    "DROP VIEW",
    "DROP TRIGGER",
    "ALTER TABLE",
];

#[derive(Debug)]
pub struct Classification {
    verb: Verb,
    tag: &'static str,
    may_write: bool,
    creates_temp_object: bool,
    is_indivisible: bool,
    detail: Detail,
}

#[derive(Debug)]
enum Detail {
    None,
    Begin(Begin),
    Savepoint(Box<str>),
    /// A `VACUUM` with no other word.
    BareVacuum,
    Server(Box<Result<Command>>),
    Connection(Box<Result<ConnectionCommand>>),
}

impl Classification {
    /// Reads only the first word of a query or of a change to rows, and allocates nothing for them.
    pub fn of(sql: &str) -> Self {
        Self::read(Words::over(tokens(sql)))
    }

    /// Like [`Classification::of`], for text that has PostgreSQL's strings and comments.
    pub fn of_postgres(sql: &str) -> Self {
        Self::read(Words::new(sql))
    }

    fn read(start: Words<'_>) -> Self {
        let mut words = start.clone();
        let (verb, tag) = match words.next() {
            Some(first) if first.is("WITH") => verb_after_with(&mut words),
            Some(first) => verb_named(first),
            None => (Verb::Empty, ""),
        };
        let mut found = Self {
            verb,
            tag,
            may_write: verb.changes_rows(),
            creates_temp_object: false,
            is_indivisible: false,
            detail: Detail::None,
        };
        if verb != Verb::Select && !verb.changes_rows() {
            found.read_on(start, words);
        }
        found
    }

    /// `start` is at the statement's first word, and `rest` just after it.
    fn read_on(&mut self, start: Words<'_>, mut rest: Words<'_>) {
        use Verb::*;
        match self.verb {
            Begin => self.read_begin(start),
            Commit | Rollback => {
                self.verb = transaction::read_end(self.verb, &mut rest);
                if self.verb == RollbackTo {
                    self.detail = savepoint(rest);
                }
            }
            Savepoint | Release => self.detail = savepoint(rest),
            Create | Drop | Alter | Set | Show | Reset | Other => {
                if let Some((tag, command)) = command::parse(start.clone()) {
                    (self.tag, self.detail) = (tag, Detail::Server(Box::new(command)));
                } else if let Some((tag, command)) = connection::parse(start) {
                    (self.tag, self.detail) = (tag, Detail::Connection(Box::new(command)));
                } else if self.verb != Other {
                    self.read_definition(rest);
                }
            }
            Analyze | Reindex | Vacuum | Truncate => {
                (self.may_write, self.is_indivisible) = (true, true);
                if self.verb == Vacuum && rest.is_at_end() {
                    self.detail = Detail::BareVacuum;
                }
            }
            Pragma => {
                self.is_indivisible = true;
                self.creates_temp_object = sets_temporary_header(rest);
            }
            Attach => self.creates_temp_object = true,
            Copy if !rest.sees(&["("]) => {
                let direction = rest.find(|token| token.is_any(&["FROM", "TO"]));
                self.may_write = direction.is_some_and(|word| word.is("FROM"));
            }
            _ => {}
        }
    }

    /// A malformed `BEGIN` is `Other`, and gets SQLite's own syntax error.
    fn read_begin(&mut self, mut words: Words<'_>) {
        let begin = Begin::parse(&mut words);
        if let Some(begin) = begin.filter(|_| words.is_at_end()) {
            self.detail = Detail::Begin(begin);
            return;
        }
        self.verb = Verb::Other;
        if begin.is_some_and(Begin::suits_past) && words.eat("AS OF") {
            let command = databases::parse_as_of(&mut words).and_then(|point| {
                words.eat("READ ONLY");
                words.end().map(|()| Command::BeginAsOf(point))
            });
            self.detail = Detail::Server(Box::new(command));
        }
    }

    /// Reads what follows the verb of a `CREATE`, `DROP` or `ALTER`.
    fn read_definition(&mut self, mut rest: Words<'_>) {
        let is_create = self.verb == Verb::Create;
        rest.eat("OR REPLACE");
        self.creates_temp_object = is_create && rest.eat_any(&["TEMP", "TEMPORARY"]);
        self.may_write = !self.creates_temp_object;
        rest.eat_any(&["UNIQUE", "VIRTUAL", "UNLOGGED"]);
        self.is_indivisible = !is_create || rest.sees(&["INDEX"]);
        let is_tag = |tag: &&str| {
            let object = tag.strip_prefix(self.tag);
            object.is_some_and(|object| rest.sees(&[object.trim_start()]))
        };
        self.tag = DEFINITION_TAGS.into_iter().find(is_tag).unwrap_or(self.tag);
    }

    #[inline]
    pub fn verb(&self) -> Verb {
        self.verb
    }

    /// What PostgreSQL calls the statement when it has run, such as `CREATE TABLE`.
    pub fn tag(&self) -> &'static str {
        self.tag
    }

    /// Whether the statement is of a kind that writes to the database.
    #[inline]
    pub fn may_write(&self) -> bool {
        self.may_write
    }

    /// Whether the statement cannot be part of a transaction.
    #[inline]
    pub fn runs_alone(&self) -> bool {
        matches!(self.verb, Verb::Vacuum | Verb::Detach)
            || matches!(self.command(), Ok(Some(command)) if command.is_change())
    }

    /// Whether the statement takes as long as a table or the database is large, and cannot be done in parts.
    pub fn is_indivisible(&self) -> bool {
        self.is_indivisible
    }

    /// Whether the statement creates a temporary object or attaches a database.
    #[inline]
    pub fn creates_temp_object(&self) -> bool {
        self.creates_temp_object
    }

    pub fn is_bare_vacuum(&self) -> bool {
        matches!(self.detail, Detail::BareVacuum)
    }

    /// The kind of transaction that a `BEGIN` asks for.
    #[inline]
    pub fn begin(&self) -> Begin {
        match self.detail {
            Detail::Begin(begin) => begin,
            _ => Begin::default(),
        }
    }

    /// The name in a `SAVEPOINT`, `RELEASE` or `ROLLBACK TO`, which SQLite compares without regard to case.
    pub fn savepoint(&self) -> &str {
        match &self.detail {
            Detail::Savepoint(name) => name,
            _ => "",
        }
    }

    /// Gives `None` if the statement is not one of the server's own commands, and fails if it is a malformed one.
    #[inline]
    pub fn command(&self) -> Result<Option<&Command>> {
        match &self.detail {
            Detail::Server(command) => (**command).as_ref().map(Some).map_err(Clone::clone),
            _ => Ok(None),
        }
    }

    /// Like [`Classification::command`], for the commands that only PostgreSQL's port has.
    pub fn connection_command(&self) -> Result<Option<&ConnectionCommand>> {
        match &self.detail {
            Detail::Connection(command) => (**command).as_ref().map(Some).map_err(Clone::clone),
            _ => Ok(None),
        }
    }
}

fn verb_named(token: Token<'_>) -> (Verb, &'static str) {
    let found = VERBS.iter().find(|(word, ..)| token.is(word));
    found.map_or((Verb::Other, ""), |&(_, verb, tag)| (verb, tag))
}

fn verb_after_with(rest: &mut Words<'_>) -> (Verb, &'static str) {
    let mut depth = 0_usize;
    let mut follows_table = false;
    let main = rest.find(|token| {
        let is_main = follows_table && token.kind == Kind::Word && !token.is("AS");
        depth = (depth + usize::from(token.is("("))).saturating_sub(token.is(")").into());
        follows_table = depth == 0 && token.is(")");
        is_main
    });
    let change = main.map(verb_named).filter(|(verb, _)| verb.changes_rows());
    change.unwrap_or((Verb::Select, "SELECT"))
}

fn savepoint(mut rest: Words<'_>) -> Detail {
    let name = rest.by_ref().filter(|token| !token.is(";")).last();
    Detail::Savepoint(name.map(|name| name.unquoted().into()).unwrap_or_default())
}

/// Whether a pragma sets a field of the temporary database's header, as `temp.user_version = 1` does.
fn sets_temporary_header(mut rest: Words<'_>) -> bool {
    let is = |token: &Token<'_>, name: &str| token.unquoted().eq_ignore_ascii_case(name);
    matches!(&[(); 4].map(|()| rest.next()), [Some(schema), _, Some(field), Some(sign)]
        if is(schema, "temp")
            && HEADER_FIELDS.iter().any(|name| is(field, name))
            && sign.is_any(&["=", "("]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn verbs_are_found_behind_comments_and_common_tables() {
        for (sql, verb) in [
            ("/* x */ ; select 1", Verb::Select),
            ("WITH x(a) AS (SELECT (1)) DELETE FROM pet", Verb::Delete),
            ("with replace as (values (1)) select 1", Verb::Select),
            ("WITH a AS (), b AS (SELECT 2) REPLACE", Verb::Insert),
            ("(SELECT 1) UNION (SELECT 2)", Verb::Select),
            ("TABLE pet", Verb::Select),
            ("END TRANSACTION t;", Verb::Commit),
            ("COMMIT WORK AND NO CHAIN", Verb::Commit),
            ("ROLLBACK TRANSACTION TO s", Verb::RollbackTo),
            ("COMMIT; DROP TABLE t", Verb::Other),
            ("COMMIT AND CHAIN", Verb::Other),
            ("BEGIN NONSENSE", Verb::Other),
            ("START", Verb::Other),
            (" ; -- nothing", Verb::Empty),
        ] {
            assert_eq!(Classification::of(sql).verb(), verb, "{sql}");
        }
    }

    #[test]
    fn statements_have_tags_and_say_whether_they_write() {
        for (sql, tag, may_write) in [
            ("create unique index i on t (a)", "CREATE INDEX", true),
            ("CREATE TEMP TABLE t (a)", "CREATE TABLE", false),
            ("CREATE OR REPLACE VIEW v AS SELECT 1", "CREATE VIEW", true),
            ("drop database d", "DROP DATABASE", false),
            ("TRUNCATE t", "TRUNCATE TABLE", true),
            ("COPY t (a) FROM STDIN", "COPY", true),
            ("COPY (SELECT a FROM t) TO STDOUT", "COPY", false),
            ("DEALLOCATE PREPARE ALL", "DEALLOCATE ALL", false),
            ("BEGIN READ ONLY AS OF COMMIT 3", "BEGIN", false),
        ] {
            let found = Classification::of(sql);
            assert_eq!((found.tag(), found.may_write()), (tag, may_write), "{sql}");
        }
    }
}
