//! The statements that concern the connection rather than the database, and how they are spelled.
//!
//! Whatever is not recognised here goes to the engine as it is, so SQLite's own forms of `BEGIN`
//! and `ROLLBACK` keep their meaning.

use dolerite_node::sql::Kind;
use dolerite_node::{Statement, Verb};

use super::copy::CopyCommand;
use super::error::{PgError, Result};
use super::settings::{self, DEFAULT_READ_ONLY, READ_ONLY};
use super::words::Words;

pub enum Command {
    /// `statement` is SQLite's own form, if the client used one.
    Begin {
        statement: Option<Statement>,
        read_only: Option<bool>,
        tag: &'static str,
    },
    Commit,
    Rollback,
    /// No value means the default.
    Set {
        name: String,
        value: Option<String>,
        local: bool,
        tag: &'static str,
    },
    ResetAll,
    Show(&'static settings::Variable),
    /// No name means all.
    Deallocate(Option<String>),
    Close(Option<String>),
    DiscardAll,
    Declare {
        name: String,
        binary: bool,
        query: String,
    },
    /// `skip` makes it a MOVE.
    Fetch {
        name: String,
        count: u64,
        skip: bool,
    },
    Copy(CopyCommand),
    /// The command has no effect on this server, and is answered with this tag.
    Nothing(&'static str),
}

impl Command {
    pub fn parse(text: &str) -> Result<Option<Self>> {
        let mut words = Words::new(text);
        let Some(first) = words.take_kind(&[Kind::Word]) else {
            return Ok(None);
        };
        let words = &mut words;
        let command = match first.text.to_ascii_uppercase().as_str() {
            "BEGIN" => return Ok(Some(begin(text, words))),
            "COMMIT" | "END" => return Ok(ends_here(words).then_some(Self::Commit)),
            "ROLLBACK" | "ABORT" => return Ok(ends_here(words).then_some(Self::Rollback)),
            "SHOW" => return Ok(show(words)),
            "START" => {
                words.expect("TRANSACTION")?;
                Self::Begin {
                    statement: None,
                    read_only: modes(words),
                    tag: "START TRANSACTION",
                }
            }
            "SET" => set(words)?,
            "RESET" if words.eat("ALL") => Self::ResetAll,
            "RESET" => Self::Set {
                name: variable(words)?,
                value: None,
                local: false,
                tag: "RESET",
            },
            "DEALLOCATE" => {
                words.eat("PREPARE");
                Self::Deallocate(name_or_all(words)?)
            }
            "CLOSE" => Self::Close(name_or_all(words)?),
            "DISCARD" if words.eat("ALL") => Self::DiscardAll,
            "DISCARD" if words.eat("PLANS") => Self::Nothing("DISCARD PLANS"),
            "DISCARD" if words.eat("SEQUENCES") => Self::Nothing("DISCARD SEQUENCES"),
            "UNLISTEN" if words.eat("*") || words.name().is_ok() => Self::Nothing("UNLISTEN"),
            "LISTEN" | "NOTIFY" => {
                return Err(PgError::unsupported("LISTEN and NOTIFY are not supported"));
            }
            "DECLARE" => return declare(words).map(Some),
            "FETCH" => fetch(words, false)?,
            "MOVE" => fetch(words, true)?,
            "COPY" => Self::Copy(CopyCommand::parse(words)?),
            _ => return Ok(None),
        };
        words.end()?;
        Ok(Some(command))
    }
}

fn begin(text: &str, words: &mut Words<'_>) -> Command {
    words.eat_any(&["WORK", "TRANSACTION"]);
    let read_only = modes(words);
    let statement = (!words.is_empty()).then(|| Statement::new(text));
    Command::Begin {
        statement,
        read_only,
        tag: "BEGIN",
    }
}

/// Reads transaction modes, and returns whether they ask for READ ONLY or READ WRITE. Every transaction is
/// serializable, which satisfies a request for any level.
fn modes(words: &mut Words<'_>) -> Option<bool> {
    const IMPLIED: [&str; 7] = [
        "ISOLATION LEVEL SERIALIZABLE",
        "ISOLATION LEVEL REPEATABLE READ",
        "ISOLATION LEVEL READ COMMITTED",
        "ISOLATION LEVEL READ UNCOMMITTED",
        "DEFERRABLE",
        "NOT DEFERRABLE",
        ",",
    ];
    let mut read_only = None;
    while !words.is_empty() {
        if words.eat("READ ONLY") {
            read_only = Some(true);
        } else if words.eat("READ WRITE") {
            read_only = Some(false);
        } else if !words.eat_any(&IMPLIED) {
            break;
        }
    }
    read_only
}

/// Whether the rest of a COMMIT or ROLLBACK adds nothing to it.
fn ends_here(words: &mut Words<'_>) -> bool {
    if words.eat("TRANSACTION")
        && words
            .upcoming()
            .is_some_and(|next| !next.is("TO") && !next.is("AND"))
    {
        // SQLite allows a name here, and ignores it.
        words.next();
    }
    words.eat("WORK");
    words.eat("AND NO CHAIN");
    words.is_empty()
}

fn show(words: &mut Words<'_>) -> Option<Command> {
    let known = settings::find(&variable(words).ok()?)?;
    words.is_empty().then_some(Command::Show(known))
}

fn variable(words: &mut Words<'_>) -> Result<String> {
    let phrases = [
        ("TIME ZONE", "timezone"),
        ("TRANSACTION ISOLATION LEVEL", "transaction_isolation"),
        ("SESSION AUTHORIZATION", "session_authorization"),
        ("NAMES", "client_encoding"),
        ("SCHEMA", "search_path"),
    ];
    match phrases.iter().find(|(phrase, _)| words.eat(phrase)) {
        Some(&(_, name)) => Ok(name.to_owned()),
        None => Ok(words.name()?.to_ascii_lowercase()),
    }
}

fn set(words: &mut Words<'_>) -> Result<Command> {
    let tag = "SET";
    let of_session = words.eat("SESSION CHARACTERISTICS AS TRANSACTION");
    let local = words.eat("LOCAL");
    if !words.clone().eat("SESSION AUTHORIZATION") {
        words.eat("SESSION");
    }
    if of_session || words.eat("TRANSACTION") {
        let name = if of_session {
            DEFAULT_READ_ONLY
        } else {
            READ_ONLY
        }
        .to_owned();
        return Ok(
            modes(words).map_or(Command::Nothing(tag), |read_only| Command::Set {
                name,
                value: Some(read_only.to_string()),
                local,
                tag,
            }),
        );
    }
    let name = variable(words)?;
    words.eat_any(&["=", "TO"]);
    let value = if words.eat("DEFAULT") {
        None
    } else {
        Some(value_list(words)?)
    };
    Ok(Command::Set {
        name,
        value,
        local,
        tag,
    })
}

fn value_list(words: &mut Words<'_>) -> Result<String> {
    let mut list = String::new();
    loop {
        if words.eat("-") {
            list.push('-');
        }
        match words
            .take_kind(&[Kind::String])
            .or_else(|| words.take_kind(&[Kind::Number]))
        {
            Some(literal) => list.push_str(&literal.unquoted()),
            None => list.push_str(&words.name()?),
        }
        if !words.eat(",") {
            return Ok(list);
        }
        list.push_str(", ");
    }
}

fn name_or_all(words: &mut Words<'_>) -> Result<Option<String>> {
    if words.eat("ALL") {
        Ok(None)
    } else {
        words.name().map(Some)
    }
}

fn declare(words: &mut Words<'_>) -> Result<Command> {
    let name = words.name()?;
    let mut binary = false;
    while !words.eat("CURSOR") {
        if words.eat("BINARY") {
            binary = true;
        } else if words.eat("SCROLL") {
            return Err(only_forward());
        } else if !words.eat_any(&["NO SCROLL", "INSENSITIVE", "ASENSITIVE"]) {
            return Err(words.unexpected());
        }
    }
    if words.eat("WITH HOLD") {
        let message = "a cursor ends with its transaction: WITH HOLD is not supported";
        return Err(PgError::unsupported(message));
    }
    words.eat("WITHOUT HOLD");
    words.expect("FOR")?;
    if Statement::new(words.rest()).verb() != Verb::Select {
        return Err(words.unexpected());
    }
    Ok(Command::Declare {
        name,
        binary,
        query: words.rest().to_owned(),
    })
}

fn fetch(words: &mut Words<'_>, skip: bool) -> Result<Command> {
    if words.eat_any(&["PRIOR", "FIRST", "LAST", "ABSOLUTE", "RELATIVE", "BACKWARD"]) {
        return Err(only_forward());
    }
    words.eat_any(&["NEXT", "FORWARD"]);
    let count = match words.take_kind(&[Kind::Number]) {
        // A count of zero asks for the current row again.
        Some(number) => number.text.parse().ok().filter(|&count| count > 0 || skip),
        None if words.eat("ALL") => Some(u64::MAX),
        None => (!words.eat("-")).then_some(1),
    };
    let count = count.ok_or_else(only_forward)?;
    words.eat_any(&["FROM", "IN"]);
    Ok(Command::Fetch {
        name: words.name()?,
        count,
        skip,
    })
}

fn only_forward() -> PgError {
    PgError::unsupported("a cursor only moves forward, by a whole number of rows")
}
