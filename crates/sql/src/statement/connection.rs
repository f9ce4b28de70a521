//! PostgreSQL's commands about a connection's cursors and prepared statements. Other protocols have neither, and
//! leave these for SQLite to refuse.

use super::{Classification, Verb, Words};
use crate::{Error, Kind, Result};

#[derive(Clone, Debug)]
pub enum ConnectionCommand {
    /// No name means all.
    Deallocate(Option<String>),
    Close(Option<String>),
    DiscardAll,
    Declare {
        name: String,
        binary: bool,
        query: String,
    },
    /// `skip` makes it a `MOVE`.
    Fetch {
        name: String,
        count: u64,
        skip: bool,
    },
    /// The command has no effect on this server.
    Nothing,
}

type Parse = fn(&mut Words<'_>) -> Result<ConnectionCommand>;

/// The words that begin each command, its tag, and what reads the rest.
const COMMANDS: [(&str, &str, Parse); 15] = {
    use ConnectionCommand::*;
    let deallocate_all: Parse = |_| Ok(Deallocate(None));
    let deallocate: Parse = |words| Ok(Deallocate(Some(words.name()?)));
    let close: Parse = |words| Ok(Close(Some(words.name()?)));
    let refuse: Parse = |_| Err(Error::unsupported("LISTEN and NOTIFY are not supported"));
    [
        ("DEALLOCATE ALL", "DEALLOCATE ALL", deallocate_all),
        ("DEALLOCATE PREPARE ALL", "DEALLOCATE ALL", deallocate_all),
        ("DEALLOCATE PREPARE", "DEALLOCATE", deallocate),
        ("DEALLOCATE", "DEALLOCATE", deallocate),
        ("CLOSE ALL", "CLOSE CURSOR ALL", |_| Ok(Close(None))),
        ("CLOSE", "CLOSE CURSOR", close),
        ("DISCARD ALL", "DISCARD ALL", |_| Ok(DiscardAll)),
        ("DISCARD PLANS", "DISCARD PLANS", |_| Ok(Nothing)),
        ("DISCARD SEQUENCES", "DISCARD SEQUENCES", |_| Ok(Nothing)),
        ("UNLISTEN", "UNLISTEN", unlisten),
        ("LISTEN", "LISTEN", refuse),
        ("NOTIFY", "NOTIFY", refuse),
        ("DECLARE", "DECLARE CURSOR", declare),
        ("FETCH", "FETCH", |words| fetch(words, false)),
        ("MOVE", "MOVE", |words| fetch(words, true)),
    ]
};

/// Gives the command with its tag, or `None` if `words` begin no command.
pub(super) fn parse(mut words: Words<'_>) -> Option<(&'static str, Result<ConnectionCommand>)> {
    let (_, tag, parse) = COMMANDS.into_iter().find(|(start, ..)| words.eat(start))?;
    let command = parse(&mut words);
    Some((tag, command.and_then(|it| words.end().map(|()| it))))
}

fn unlisten(words: &mut Words<'_>) -> Result<ConnectionCommand> {
    if !words.eat("*") {
        words.name()?;
    }
    Ok(ConnectionCommand::Nothing)
}

fn declare(words: &mut Words<'_>) -> Result<ConnectionCommand> {
    let name = words.name()?;
    let mut binary = false;
    while !words.eat("CURSOR") {
        if words.eat("BINARY") {
            binary = true;
        } else if words.eat("SCROLL") {
            return Err(only_forward());
        } else if !words.eat_any(&["NO SCROLL", "INSENSITIVE", "ASENSITIVE"]) {
            return Err(words.expected("CURSOR"));
        }
    }
    if words.eat("WITH HOLD") {
        let message = "a cursor ends with its transaction: WITH HOLD is not supported";
        return Err(Error::unsupported(message));
    }
    words.eat("WITHOUT HOLD");
    words.expect("FOR")?;
    let query = words.rest().to_owned();
    // Another `DECLARE` is ruled out first, since a chain of them would recurse without bound.
    if words.sees(&["DECLARE", ";"]) || Classification::of_postgres(&query).verb() != Verb::Select {
        return Err(words.expected("a query"));
    }
    words.by_ref().for_each(drop);
    Ok(ConnectionCommand::Declare {
        name,
        binary,
        query,
    })
}

fn fetch(words: &mut Words<'_>, skip: bool) -> Result<ConnectionCommand> {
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
    let name = words.name()?;
    Ok(ConnectionCommand::Fetch { name, count, skip })
}

fn only_forward() -> Error {
    Error::unsupported("a cursor only moves forward, by a whole number of rows")
}
