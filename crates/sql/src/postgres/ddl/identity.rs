//! `SERIAL` and `GENERATED … AS IDENTITY`. Both become `INTEGER PRIMARY KEY AUTOINCREMENT`, SQLite's only counter.

use super::rewrite::{Rewrite, refusal};
use crate::definition::{Column, Constraint, Cursor, Rule, Span};
use crate::postgres::Type;
use crate::{Code, Error, Reader, Result, quote_name};

pub struct Identity {
    pub always: bool,
    /// The first id.
    pub start: i64,
}

impl Identity {
    /// Reads whether a column asks for ids, and removes the clause that does.
    pub fn take(
        rewrite: &mut Rewrite<'_, '_>,
        column: &Column<'_>,
        constraints: &[Constraint<'_>],
    ) -> Result<Option<Self>> {
        let declared = super::column::declared_type(rewrite.sql, &column.declared_type)?;
        let mut found = Type::is_serial(&declared).then_some(Self {
            always: false,
            start: 1,
        });
        let invalid = |problem: &str| {
            let message = format!("identity column \"{}\" {problem}", column.name.text);
            Err(Error::new(Code::InvalidDefinition, message).at(column.span.start))
        };
        for constraint in constraints {
            if let Rule::Identity { always, options } = &constraint.rule {
                if !Type::from_declared(&declared).is_some_and(Type::is_integer) {
                    return invalid("must have an integer type");
                }
                found = Some(Self::new(rewrite.sql, *always, options)?);
                rewrite.remove(&constraint.span);
            }
        }
        if found.is_some()
            && constraints
                .iter()
                .any(|own| matches!(own.rule, Rule::Default(_) | Rule::Generated { .. }))
        {
            return invalid("cannot also have a default or an expression");
        }
        Ok(found)
    }

    /// Takes the options of a sequence that counts up by one.
    pub fn new(sql: &str, always: bool, options: &Option<Span>) -> Result<Self> {
        let options = options.clone().unwrap_or_default();
        let (mut cursor, mut start) = (Cursor::new(Reader::new(&sql[options.clone()])), None);
        let (number, mut lowest) = (
            |cursor: &mut Cursor<'_>| cursor.next()?.text.parse::<i64>().ok(),
            1,
        );
        while !cursor.is_empty() {
            let at = options.start + cursor.offset();
            let is_possible = if cursor.takes(&["START", "WITH"]) || cursor.take_word("START") {
                start = number(&mut cursor);
                start > Some(0)
            } else if cursor.take_word("MINVALUE") {
                lowest = number(&mut cursor).unwrap_or(0);
                lowest > 0
            } else if cursor.takes(&["INCREMENT", "BY"]) || cursor.take_word("INCREMENT") {
                number(&mut cursor) == Some(1)
            } else if cursor.take_word("MAXVALUE") {
                // Tools spell out the limit of the column's type.
                number(&mut cursor).is_some_and(|most| {
                    [i16::MAX.into(), i32::MAX.into(), i64::MAX].contains(&most)
                })
            } else if cursor.take_word("CACHE") {
                number(&mut cursor).is_some()
            } else if cursor.takes(&["SEQUENCE", "NAME"]) {
                cursor.qualified_name().is_ok()
            } else {
                ["MINVALUE", "MAXVALUE", "CYCLE"]
                    .iter()
                    .any(|word| cursor.takes(&["NO", word]))
            };
            if !is_possible {
                return Err(refusal(
                    "this option of an identity column",
                    "Ids count up by one, from 1 or from START WITH.",
                )
                .at(at));
            }
        }
        Ok(Self {
            always,
            start: start.unwrap_or(lowest),
        })
    }

    /// The action of `ALTER TABLE` that sets the first id, if that is not 1.
    pub fn restart(&self, column: &str) -> Option<String> {
        (self.start != 1).then(|| {
            format!(
                "ALTER COLUMN {} RESTART WITH {}",
                quote_name(column),
                self.start
            )
        })
    }
}
