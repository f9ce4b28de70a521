//! Puts together a `CREATE TRIGGER` that the client has cut at the semicolons of its body.
//!
//! psql, JDBC and migration tools cut scripts by PostgreSQL's grammar, in which a trigger has no body. From the piece
//! with `BEGIN` to the piece `END`, nothing runs by itself. After a failure the remaining pieces are refused, as
//! statements are in a failed transaction.
//!
//! A piece is answered with success only if a missing `END` would be noticed: by the block's `COMMIT`, by the Sync
//! that ends the batch, or by psql's user, who is shown a warning.

use dolerite_sql::{Token, postgres_tokens as tokens};

use super::error::{PgError, Result, code};
use super::reply;

/// The words that a statement of a trigger's body can start with. The first four are never names.
const BODY_VERBS: [&str; 7] = [
    "SELECT", "INSERT", "UPDATE", "DELETE", "REPLACE", "WITH", "VALUES",
];

#[derive(Default)]
enum State {
    #[default]
    Outside,
    Gathering(String),
    Failed,
}

pub struct Pieces {
    state: State,
    max_size: usize,
}

/// Where a piece comes from.
#[derive(Clone, Copy)]
pub struct Origin {
    pub is_psql: bool,
    pub is_in_block: bool,
    pub is_block_failed: bool,
    /// A Sync will end the request, and is answered with an error if the trigger is unfinished.
    pub is_in_batch: bool,
}

pub enum Outcome {
    /// The text is no piece, and runs as it is.
    Whole,
    Held,
    /// The text is a command of psql's own, which has nothing to do outside a block.
    Ignored,
    /// The text was the last piece of this script.
    Assembled(String),
}

impl Pieces {
    pub fn new(max_size: usize) -> Self {
        Self {
            state: State::Outside,
            max_size,
        }
    }

    #[inline]
    pub fn is_inside(&self) -> bool {
        !matches!(self.state, State::Outside)
    }

    /// Whether `text` has to be given to [`Pieces::take`].
    #[inline]
    pub fn concerns(&self, text: &str) -> bool {
        self.is_inside() || is_first_piece(text)
    }

    /// Like [`Pieces::concerns`], for a Parse. Drivers prepare their own COMMIT and ROLLBACK once, and use them again.
    #[inline]
    pub fn takes_prepared(&self, text: &str) -> bool {
        self.concerns(text)
            && first_word(text).is_some_and(|word| !word.is_any(&["COMMIT", "ROLLBACK"]))
    }

    /// The status for ReadyForQuery. With it, a pooler keeps the connection for the client that sent the pieces.
    pub fn status(&self) -> Option<u8> {
        match self.state {
            State::Outside => None,
            State::Gathering(_) => Some(b'T'),
            State::Failed => Some(b'E'),
        }
    }

    /// Call it after any error, since that may have cost a piece.
    pub fn fail(&mut self) {
        if self.is_inside() {
            self.state = State::Failed;
        }
    }

    /// Follows a text that was dropped unread, because of an error.
    pub fn skip(&mut self, text: &str) {
        if self.is_inside() && is_last_piece(text) {
            self.state = State::Outside;
        } else if self.concerns(text) {
            self.state = State::Failed;
        }
    }

    /// Call it at a Sync that would commit.
    pub fn check_finished(&self) -> Result<()> {
        match self.state {
            State::Gathering(_) => Err(unfinished("the batch ended before its END")),
            _ => Ok(()),
        }
    }

    /// Lets a rollback end the trigger. Returns `false` if it cannot, because psql would send the remaining pieces.
    pub fn abandon(&mut self, origin: Origin) -> bool {
        if !origin.is_psql {
            self.state = State::Outside;
        }
        !origin.is_psql
    }

    pub fn take(&mut self, text: &str, origin: Origin, out: &mut Vec<u8>) -> Result<Outcome> {
        if !self.is_inside() {
            return self.begin(text, origin, out);
        }
        let Some(first) = first_word(text) else {
            return Ok(Outcome::Whole);
        };
        // Under ON_ERROR_ROLLBACK, psql puts a savepoint around each piece.
        if first.is_any(&["SAVEPOINT", "RELEASE", "ROLLBACK"])
            && text.ends_with("pg_psql_temporary_savepoint")
        {
            return Ok(if origin.is_in_block {
                Outcome::Whole
            } else {
                Outcome::Ignored
            });
        }
        if first.is_any(&["ROLLBACK", "ABORT"]) && self.abandon(origin) {
            return Ok(Outcome::Whole);
        }
        let is_last = is_last_piece(text);
        let next = if is_last {
            State::Outside
        } else {
            State::Failed
        };
        let State::Gathering(mut script) = std::mem::replace(&mut self.state, next) else {
            return Err(refusal(is_last));
        };
        if !first.is("END") && !first.is_any(&BODY_VERBS) {
            return Err(unfinished("this statement cannot be part of its body"));
        }
        if script.len() + text.len() > self.max_size {
            let message = format!(
                "the trigger is over the limit of {} bytes (--max-message)",
                self.max_size
            );
            return Err(PgError::new(code::LIMIT_EXCEEDED, message));
        }
        append(&mut script, text);
        if is_last {
            return Ok(Outcome::Assembled(script));
        }
        self.state = State::Gathering(script);
        Ok(Outcome::Held)
    }

    fn begin(&mut self, text: &str, origin: Origin, out: &mut Vec<u8>) -> Result<Outcome> {
        if !is_first_piece(text) {
            return Ok(Outcome::Whole);
        }
        self.state = State::Failed;
        if origin.is_block_failed {
            return Err(refusal(false));
        }
        let count = |word| tokens(text).filter(|token| token.is(word)).count();
        let last = tokens(text).filter(|token| !token.is(";")).last();
        if last.is_some_and(|last| last.is("END")) && count("END") > count("CASE") {
            return Err(unfinished("a semicolon must come before its END"));
        }
        if !origin.is_in_block && !origin.is_in_batch {
            // psql sends a piece without its semicolon only at the end of its input.
            if !origin.is_psql || count(";") == 0 {
                return Err(unfinished(
                    "it has no END; a script that is cut at semicolons must run in a transaction",
                ));
            }
            let warning = "the trigger is not created yet: what follows is its body, until END";
            reply::warning(out, code::WARNING, warning);
        }
        let mut script = String::new();
        append(&mut script, text);
        self.state = State::Gathering(script);
        Ok(Outcome::Held)
    }
}

/// Whether `text` opens a trigger's body and stops at the first semicolon. A misspelled `TRIGGER` counts too.
fn is_first_piece(text: &str) -> bool {
    let mut words = tokens(text).skip_while(|word| word.is_any(&[";", "EXPLAIN", "QUERY", "PLAN"]));
    if !words.next().is_some_and(|word| word.is("CREATE")) {
        return false;
    }
    let (mut is_trigger, mut has_begin, mut follows_begin) = (false, false, false);
    let mut has_statement = false;
    for (index, word) in words.by_ref().take_while(|word| !word.is(";")).enumerate() {
        // In PostgreSQL's own form of the statement, which has EXECUTE, `begin` can only be a column.
        is_trigger = (is_trigger || index < 4 && word.is("TRIGGER")) && !word.is("EXECUTE");
        has_statement |= follows_begin && word.is_any(&BODY_VERBS[..4]);
        follows_begin = word.is("BEGIN");
        has_begin |= follows_begin;
    }
    (has_statement || is_trigger && has_begin) && words.all(|word| word.is(";"))
}

fn first_word(text: &str) -> Option<Token<'_>> {
    tokens(text).find(|token| !token.is(";"))
}

/// Whether a statement of `text` starts with `END`.
fn is_last_piece(text: &str) -> bool {
    let mut is_first = true;
    tokens(text).any(|token| std::mem::replace(&mut is_first, token.is(";")) && token.is("END"))
}

/// Adds a piece with one semicolon after it, whether or not the client kept that.
fn append(script: &mut String, piece: &str) {
    let end = tokens(piece).filter(|token| !token.is(";")).last();
    script.push_str(piece[..end.map_or(0, |last| last.end())].trim_start());
    script.push_str(";\n");
}

const WAY_OUT: &str =
    "Nothing runs until the trigger's END. If no more of it is coming, send END by itself.";

pub fn unfinished(reason: &str) -> PgError {
    PgError::new(
        code::SYNTAX,
        format!("CREATE TRIGGER is unfinished: {reason}"),
    )
    .hint(WAY_OUT)
}

fn refusal(is_last: bool) -> PgError {
    let code = code::IN_FAILED_TRANSACTION;
    match is_last {
        true => PgError::new(
            code,
            "the trigger was not created, because of an earlier error",
        ),
        false => PgError::new(
            code,
            "this is taken for a part of a CREATE TRIGGER that has failed",
        )
        .hint(WAY_OUT),
    }
}
