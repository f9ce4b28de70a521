//! PostgreSQL's `LIKE` and `ILIKE`.

use super::argument::Steps;
use crate::{Code, Error, Result};

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Char(char),
    AnyChar,
    AnyText,
}

/// The character that `ESCAPE` names. An empty text names none.
pub fn escape_of(text: &str) -> Result<Option<char>> {
    let mut chars = text.chars();
    match (chars.next(), chars.next()) {
        (escape, None) => Ok(escape),
        _ => Err(Error::new(
            Code::InvalidArgument,
            "the escape string must be empty or one character",
        )),
    }
}

/// Takes the first part off `pattern`.
pub fn next_part(pattern: &mut std::str::Chars<'_>, escape: Option<char>) -> Result<Option<Part>> {
    Ok(Some(match pattern.next() {
        None => return Ok(None),
        first if first == escape => Part::Char(pattern.next().ok_or_else(|| {
            let message = "LIKE pattern must not end with escape character";
            Error::new(Code::InvalidArgument, message)
        })?),
        Some('%') => Part::AnyText,
        Some('_') => Part::AnyChar,
        Some(other) => Part::Char(other),
    }))
}

/// PostgreSQL maps one character to one, so `ß` is not `ss`.
pub fn lower(char: char) -> char {
    char.to_lowercase().next().unwrap_or(char)
}

pub fn upper(char: char) -> char {
    let mut mapped = char.to_uppercase();
    match mapped.len() {
        1 => mapped.next().unwrap_or(char),
        _ => char,
    }
}

pub fn matches(
    text: &str,
    pattern: &str,
    escape: Option<char>,
    fold: bool,
    steps: &mut Steps,
) -> Result<bool> {
    let (mut text, mut pattern) = (text.chars(), pattern.chars());
    // Only the latest `%` ever needs to take more of the text.
    let mut retry = None;
    loop {
        steps.take(1)?;
        let agrees = match next_part(&mut pattern, escape)? {
            Some(Part::AnyText) if pattern.as_str().is_empty() => return Ok(true),
            Some(Part::AnyText) => {
                retry = Some((text.clone(), pattern.clone()));
                true
            }
            Some(Part::AnyChar) => text.next().is_some(),
            Some(Part::Char(wanted)) => (text.next())
                .is_some_and(|found| found == wanted || fold && lower(found) == lower(wanted)),
            None if text.as_str().is_empty() => return Ok(true),
            None => false,
        };
        if !agrees {
            let Some((from, rest)) = &mut retry else {
                return Ok(false);
            };
            if from.next().is_none() {
                return Ok(false);
            }
            (text, pattern) = (from.clone(), rest.clone());
        }
    }
}
