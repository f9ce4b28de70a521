//! `BEGIN`, `COMMIT` and `ROLLBACK`, in SQLite's spellings and PostgreSQL's.

use super::{Verb, Words};
use crate::Kind;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Begin {
    pub is_immediate: bool,
    pub is_concurrent: bool,
    /// `None` if the statement says neither `READ ONLY` nor `READ WRITE`.
    pub read_only: Option<bool>,
}

impl Begin {
    /// Reads `{BEGIN [kind] [WORK | TRANSACTION] | START TRANSACTION} [name | modes]`.
    pub(super) fn parse(words: &mut Words<'_>) -> Option<Self> {
        let mut begin = Self::default();
        if !words.eat("START TRANSACTION") {
            words.eat("BEGIN").then_some(())?;
            begin.is_immediate = words.eat_any(&["IMMEDIATE", "EXCLUSIVE"]);
            begin.is_concurrent =
                !begin.is_immediate && !words.eat("DEFERRED") && words.eat("CONCURRENT");
            // libSQL's clients ask for a read-only transaction with what SQLite takes for the transaction's name.
            if words.eat("TRANSACTION READONLY") {
                begin.read_only = Some(true);
            }
            skip_transaction(words);
        }
        begin.read_only = read_modes(words).or(begin.read_only);
        begin.is_immediate &= !begin.is_read_only();
        Some(begin)
    }

    pub fn is_read_only(self) -> bool {
        self.read_only == Some(true)
    }

    /// Whether the statement asks for no particular kind of transaction.
    pub fn is_plain(self) -> bool {
        !self.is_immediate && !self.is_concurrent && !self.is_read_only()
    }

    /// Whether `AS OF` may follow.
    pub(super) fn suits_past(self) -> bool {
        !self.is_immediate && !self.is_concurrent && self.read_only != Some(false)
    }
}

/// Reads transaction modes, and returns whether they ask for `READ ONLY` or `READ WRITE`. Every transaction is
/// serializable, which satisfies a request for any level.
pub(super) fn read_modes(words: &mut Words<'_>) -> Option<bool> {
    const MODES: [(&str, Option<bool>); 9] = [
        ("READ ONLY", Some(true)),
        ("READ WRITE", Some(false)),
        ("ISOLATION LEVEL SERIALIZABLE", None),
        ("ISOLATION LEVEL REPEATABLE READ", None),
        ("ISOLATION LEVEL READ COMMITTED", None),
        ("ISOLATION LEVEL READ UNCOMMITTED", None),
        ("DEFERRABLE", None),
        ("NOT DEFERRABLE", None),
        (",", None),
    ];
    let modes = std::iter::from_fn(|| words.choose(&MODES));
    modes.flatten().last()
}

/// Reads what follows a `COMMIT` or a `ROLLBACK`. A malformed one is `Other`, and gets SQLite's own syntax error.
pub(super) fn read_end(verb: Verb, rest: &mut Words<'_>) -> Verb {
    skip_transaction(rest);
    if verb == Verb::Rollback && rest.eat("TO") {
        return Verb::RollbackTo;
    }
    rest.eat("AND NO CHAIN");
    if rest.is_at_end() { verb } else { Verb::Other }
}

/// Skips `[WORK | TRANSACTION [name]]`. SQLite allows the name, and ignores it.
fn skip_transaction(words: &mut Words<'_>) {
    if !words.eat("WORK") && words.eat("TRANSACTION") && !words.sees(&["TO"]) {
        let mut ahead = words.clone();
        let name = ahead.take_kind(&[Kind::Word, Kind::QuotedName, Kind::String]);
        if name.is_some() && (ahead.is_at_end() || ahead.sees(&["TO"])) {
            *words = ahead;
        }
    }
}

#[cfg(test)]
mod tests {
    use crate::{Statement, Verb};

    #[test]
    fn begin_has_modes() {
        for (sql, is_immediate, read_only) in [
            ("BEGIN", false, None),
            ("begin exclusive transaction x", true, None),
            ("BEGIN TRANSACTION read", false, None),
            ("BEGIN IMMEDIATE READ WRITE", true, Some(false)),
            ("BEGIN TRANSACTION READ ONLY", false, Some(true)),
            ("BEGIN TRANSACTION READONLY", false, Some(true)),
            ("BEGIN WORK ISOLATION LEVEL READ COMMITTED", false, None),
            ("START TRANSACTION READ ONLY, DEFERRABLE", false, Some(true)),
        ] {
            let statement = Statement::new(sql);
            let begin = statement.begin();
            assert_eq!(statement.verb(), Verb::Begin, "{sql}");
            assert_eq!(begin.is_immediate, is_immediate, "{sql}");
            assert_eq!(begin.read_only, read_only, "{sql}");
        }
    }
}
