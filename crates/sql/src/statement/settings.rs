//! `SET` and `RESET`, as PostgreSQL spells them.

use super::transaction::read_modes;
use super::{Command, Words};
use crate::{Kind, Result};

pub const READ_ONLY: &str = "transaction_read_only";
pub const DEFAULT_READ_ONLY: &str = "default_transaction_read_only";

/// The variables that have a phrase for a name. No `=` or `TO` need follow it.
const PHRASES: [(&str, &str); 6] = [
    ("TIME ZONE", "timezone"),
    ("TRANSACTION ISOLATION LEVEL", "transaction_isolation"),
    ("SESSION AUTHORIZATION", "session_authorization"),
    ("NAMES", "client_encoding"),
    ("SCHEMA", "search_path"),
    ("ROLE", "role"),
];

#[derive(Clone, Debug)]
pub struct Assignment {
    /// The name is in lower case, and may be of no variable.
    pub name: String,
    /// `None` stands for the default.
    pub value: Option<String>,
    /// `SET LOCAL` lasts only until the transaction ends.
    pub is_local: bool,
}

fn assign(name: &str, value: Option<String>, is_local: bool) -> Command {
    Command::Set(Assignment {
        name: name.to_owned(),
        value,
        is_local,
    })
}

/// Parses `[SESSION | LOCAL] name {= | TO} {value, … | DEFAULT}`, or the modes of transactions.
pub(super) fn parse_set(words: &mut Words<'_>) -> Result<Command> {
    let is_default = words.eat("SESSION CHARACTERISTICS AS TRANSACTION");
    let is_local = words.eat("LOCAL");
    if !words.clone().eat("SESSION AUTHORIZATION") {
        words.eat("SESSION");
    }
    if is_default || words.eat("TRANSACTION") {
        let (name, value) = match (read_modes(words), is_default) {
            (Some(read_only), true) => (DEFAULT_READ_ONLY, read_only.to_string()),
            (Some(read_only), false) => (READ_ONLY, read_only.to_string()),
            (None, _) => ("transaction_isolation", "serializable".to_owned()),
        };
        return Ok(assign(name, Some(value), is_local));
    }
    let is_phrase = words.clone().choose(&PHRASES).is_some();
    let name = variable(words)?;
    if !words.eat_any(&["=", "TO"]) && !is_phrase {
        return Err(words.expected("= or TO"));
    }
    if name == "timezone" {
        return Ok(assign(&name, time_zone(words)?, is_local));
    }
    let value = (!words.eat("DEFAULT")).then(|| value_list(words));
    Ok(assign(&name, value.transpose()?, is_local))
}

pub(super) fn parse_reset(words: &mut Words<'_>) -> Result<Command> {
    match words.eat("ALL") {
        true => Ok(Command::ResetAll),
        false => Ok(assign(&variable(words)?, None, false)),
    }
}

pub(super) fn variable(words: &mut Words<'_>) -> Result<String> {
    if let Some(name) = words.choose(&PHRASES) {
        return Ok(name.to_owned());
    }
    let mut name = String::new();
    loop {
        name += &words.take(&[Kind::Word, Kind::QuotedName], "the name of a setting")?;
        if !words.eat(".") {
            return Ok(name.to_ascii_lowercase());
        }
        name.push('.');
    }
}

/// Besides a name or a number, a zone can be `LOCAL` or `INTERVAL '+01:00' [HOUR TO MINUTE]`.
fn time_zone(words: &mut Words<'_>) -> Result<Option<String>> {
    if words.eat_any(&["DEFAULT", "LOCAL"]) {
        return Ok(None);
    } else if !words.eat("INTERVAL") {
        words.eat("+");
        return value_list(words).map(Some);
    }
    let offset = words.take(&[Kind::String], "an offset from UTC")?;
    let unit = match !words.eat("HOUR TO MINUTE") && words.eat("HOUR") && !offset.contains(':') {
        true => " hours",
        false => "",
    };
    Ok(Some(format!("interval '{offset}{unit}'")))
}

fn value_list(words: &mut Words<'_>) -> Result<String> {
    let mut list = String::new();
    loop {
        if words.eat("-") {
            list.push('-');
        }
        list += &match words.take_kind(&[Kind::Word]) {
            Some(word) => word.text.to_ascii_lowercase().into(),
            None => words.take(&[Kind::String, Kind::Number, Kind::QuotedName], "a value")?,
        };
        if !words.eat(",") {
            return Ok(list);
        }
        list.push_str(", ");
    }
}
