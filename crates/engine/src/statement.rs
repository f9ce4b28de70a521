//! One statement's text, and what its first words say about it.
//!
//! The words only choose the quickest route. A statement that they misjudge still runs correctly
//! (invariant 2), and one that they do not know goes to SQLite as it is.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::fast::FixedState;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::pragmas::HEADER_FIELDS;
use crate::sql::{Kind, Token, Tokens, tokens};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    Select,
    Insert,
    Update,
    Delete,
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
    Other,
}

impl Verb {
    /// Whether the session runs the statement itself, without compiling it.
    pub(crate) fn controls_transaction(self) -> bool {
        matches!(self, Self::Begin | Self::Commit | Self::Rollback)
    }

    pub(crate) fn changes_rows(self) -> bool {
        matches!(self, Self::Insert | Self::Update | Self::Delete)
    }

    /// Whether compiled statements may describe themselves differently afterwards.
    pub(crate) fn changes_schema(self) -> bool {
        use Verb::*;
        matches!(self, Create | Drop | Alter | Attach | Detach | Vacuum)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Begin {
    pub is_immediate: bool,
    pub is_concurrent: bool,
    pub is_read_only: bool,
}

#[derive(Clone, Debug)]
pub struct Statement(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    sql: Box<str>,
    hash: u64,
    verb: Verb,
    begin: Begin,
    may_write: bool,
    creates_temp_object: bool,
    is_indivisible: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub declared_type: Option<String>,
}

/// A value that differs whenever a statement might compile differently.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SchemaVersion {
    pub(crate) losses: u64,
    pub(crate) cookie: u32,
    /// This is not 0 while the connection has a schema of its own: temporary objects, or uncommitted changes.
    pub(crate) private: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub columns: Arc<[Column]>,
    /// SQLite's names for the parameters, with their prefix.
    pub parameters: Vec<Option<String>>,
    pub read_only: bool,
    pub is_explain: bool,
    pub schema: SchemaVersion,
}

impl Default for Description {
    fn default() -> Self {
        Self {
            // `Arc::default` would share one reference count among all cores.
            columns: Arc::new([]),
            parameters: Vec::new(),
            read_only: false,
            is_explain: false,
            schema: SchemaVersion::default(),
        }
    }
}

impl Statement {
    pub fn new(sql: &str) -> Self {
        let mut words = tokens(sql);
        let mut begin = Begin::default();
        let verb = match words.find(|token| !token.is(";")) {
            Some(first) => verb_of(first, words.clone(), &mut begin),
            None => Verb::Other,
        };
        let may_write = match verb {
            Verb::Create => !skip(&mut words, "TEMP") && !skip(&mut words, "TEMPORARY"),
            Verb::Drop | Verb::Alter | Verb::Analyze | Verb::Reindex | Verb::Vacuum => true,
            verb => verb.changes_rows(),
        };
        let is_indivisible = match verb {
            Verb::Create => skip(&mut words, "UNIQUE") || skip(&mut words, "INDEX"),
            verb => verb == Verb::Pragma || may_write && !verb.changes_rows(),
        };
        let creates_temp_object = match verb {
            Verb::Pragma => sets_temporary_header(words),
            verb => verb == Verb::Attach || verb == Verb::Create && !may_write,
        };
        Self(Arc::new(Inner {
            sql: sql.into(),
            hash: FixedState::default().hash_one(sql),
            verb,
            begin,
            may_write,
            creates_temp_object,
            is_indivisible,
        }))
    }

    pub fn sql(&self) -> &str {
        &self.0.sql
    }

    pub fn verb(&self) -> Verb {
        self.0.verb
    }

    /// Whether the statement is of a kind that writes to the database.
    pub fn may_write(&self) -> bool {
        self.0.may_write
    }

    /// Whether SQLite refuses the statement inside a transaction.
    pub fn runs_alone(&self) -> bool {
        matches!(self.verb(), Verb::Vacuum | Verb::Detach)
    }

    /// Whether the statement takes as long as a table or the database is large, and cannot be done in parts.
    pub(crate) fn is_indivisible(&self) -> bool {
        self.0.is_indivisible
    }

    /// Whether the statement creates a temporary object or attaches a database.
    #[inline]
    pub(crate) fn creates_temp_object(&self) -> bool {
        self.0.creates_temp_object
    }

    /// Whether the statement is a `BEGIN` that asks for no particular kind of transaction.
    pub fn is_plain_begin(&self) -> bool {
        self.verb() == Verb::Begin && self.begin() == Begin::default()
    }

    pub(crate) fn begin(&self) -> Begin {
        self.0.begin
    }

    pub(crate) fn hash(&self) -> u64 {
        self.0.hash
    }
}

impl PartialEq for Statement {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.sql() == other.sql()
    }
}

impl Serialize for Statement {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_str(self.sql())
    }
}

impl<'a> Deserialize<'a> for Statement {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        <&str>::deserialize(from).map(Self::new)
    }
}

impl SchemaVersion {
    /// Turns a version from the remote node that `origin` stands for into one that equals none of this node's own.
    pub fn for_remote(self, origin: u64) -> Self {
        let private = FixedState::default().hash_one((self, origin)) | 1 << 63;
        Self { private, ..self }
    }
}

const VERBS: [(&str, Verb); 25] = [
    ("SELECT", Verb::Select),
    ("INSERT", Verb::Insert),
    ("UPDATE", Verb::Update),
    ("DELETE", Verb::Delete),
    ("VALUES", Verb::Select),
    ("REPLACE", Verb::Insert),
    ("BEGIN", Verb::Begin),
    ("COMMIT", Verb::Commit),
    ("END", Verb::Commit),
    ("ROLLBACK", Verb::Rollback),
    ("SAVEPOINT", Verb::Savepoint),
    ("RELEASE", Verb::Release),
    ("CREATE", Verb::Create),
    ("DROP", Verb::Drop),
    ("ALTER", Verb::Alter),
    ("ANALYZE", Verb::Analyze),
    ("REINDEX", Verb::Reindex),
    ("VACUUM", Verb::Vacuum),
    ("PRAGMA", Verb::Pragma),
    ("EXPLAIN", Verb::Explain),
    ("ATTACH", Verb::Attach),
    ("DETACH", Verb::Detach),
    ("SET", Verb::Set),
    ("SHOW", Verb::Show),
    ("RESET", Verb::Reset),
];

fn verb_named(token: Token<'_>) -> Verb {
    let found = VERBS.iter().find(|(word, _)| token.is(word));
    found.map_or(Verb::Other, |(_, verb)| *verb)
}

/// The session runs BEGIN, COMMIT and ROLLBACK itself, so they are read to the end. A malformed one is
/// `Other`, and gets SQLite's own syntax error.
fn verb_of(first: Token<'_>, mut rest: Tokens<'_>, begin: &mut Begin) -> Verb {
    if first.is("WITH") {
        return verb_after_with(rest);
    }
    let verb = verb_named(first);
    match verb {
        Verb::Begin => *begin = read_begin(&mut rest),
        Verb::Commit | Verb::Rollback => skip_transaction(&mut rest),
        _ => return verb,
    }
    if verb == Verb::Rollback && skip(&mut rest, "TO") {
        Verb::RollbackTo
    } else if rest.all(|token| token.is(";")) {
        verb
    } else {
        Verb::Other
    }
}

fn verb_after_with(rest: Tokens<'_>) -> Verb {
    let mut depth = 0_usize;
    let mut follows_table = false;
    for token in rest {
        if follows_table && token.kind == Kind::Word && !token.is("AS") {
            let verb = verb_named(token);
            return if verb.changes_rows() {
                verb
            } else {
                Verb::Select
            };
        }
        depth = (depth + usize::from(token.is("("))).saturating_sub(token.is(")").into());
        follows_table = depth == 0 && token.is(")");
    }
    Verb::Select
}

fn read_begin(rest: &mut Tokens<'_>) -> Begin {
    let is_immediate = skip(rest, "IMMEDIATE") || skip(rest, "EXCLUSIVE");
    let is_concurrent = !is_immediate && !skip(rest, "DEFERRED") && skip(rest, "CONCURRENT");
    // libSQL's clients ask for a read-only transaction with what SQLite takes for the transaction's name.
    let mut ahead = rest.clone();
    let mut is_read_only = skip(&mut ahead, "TRANSACTION") && skip(&mut ahead, "READONLY");
    let mut ahead = rest.clone();
    skip(&mut ahead, "TRANSACTION");
    if skip(&mut ahead, "READ") && ahead.clone().any(|word| !word.is(";")) {
        is_read_only = skip(&mut ahead, "ONLY");
        let _ = is_read_only || skip(&mut ahead, "WRITE");
        *rest = ahead;
    } else {
        skip_transaction(rest);
    }
    Begin {
        is_immediate: is_immediate && !is_read_only,
        is_concurrent,
        is_read_only,
    }
}

/// Skips `[TRANSACTION [name]]`.
fn skip_transaction(rest: &mut Tokens<'_>) {
    let is_name = |token: &Token<'_>| {
        matches!(token.kind, Kind::Word | Kind::QuotedName | Kind::String) && !token.is("TO")
    };
    if skip(rest, "TRANSACTION") && rest.clone().next().as_ref().is_some_and(is_name) {
        rest.next();
    }
}

fn skip(rest: &mut Tokens<'_>, word: &str) -> bool {
    let is_next = rest.clone().next().is_some_and(|token| token.is(word));
    if is_next {
        rest.next();
    }
    is_next
}

/// Whether a pragma sets a field of the temporary database's header, as `temp.user_version = 1` does.
fn sets_temporary_header(rest: Tokens<'_>) -> bool {
    let is = |token: &Token<'_>, name: &str| token.unquoted().eq_ignore_ascii_case(name);
    matches!(&Vec::from_iter(rest.take(4))[..], [schema, _, field, sign]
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
            (
                "WITH a AS (SELECT 1), b AS (SELECT 2) REPLACE",
                Verb::Insert,
            ),
            ("END TRANSACTION t;", Verb::Commit),
            ("ROLLBACK TRANSACTION TO s", Verb::RollbackTo),
            ("COMMIT; DROP TABLE t", Verb::Other),
            ("BEGIN NONSENSE", Verb::Other),
        ] {
            assert_eq!(Statement::new(sql).verb(), verb, "{sql}");
        }
    }

    #[test]
    fn begin_has_modes() {
        for (sql, is_immediate, is_read_only) in [
            ("BEGIN", false, false),
            ("begin exclusive transaction x", true, false),
            ("BEGIN TRANSACTION read", false, false),
            ("BEGIN IMMEDIATE READ WRITE", true, false),
            ("BEGIN TRANSACTION READ ONLY", false, true),
            ("BEGIN TRANSACTION READONLY", false, true),
        ] {
            let statement = Statement::new(sql);
            let begin = statement.begin();
            assert_eq!(statement.verb(), Verb::Begin, "{sql}");
            assert_eq!(begin.is_immediate, is_immediate, "{sql}");
            assert_eq!(begin.is_read_only, is_read_only, "{sql}");
        }
    }
}
