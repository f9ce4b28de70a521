//! How a prepared statement's parameters are decoded, which its plan decides unless the client has named their types.

use std::sync::Arc;

use dolerite_node::{Value, Values};
use dolerite_sql::postgres::{Given, Type, Zone};

use super::codec::{Decoder, Format};
use super::error::{PgError, Result};
use super::input::Body;
use super::plan::Plan;
use super::settings::Settings;

#[derive(Clone)]
pub struct Signature(Arc<[Parameter]>);

#[derive(Clone, Copy, PartialEq)]
struct Parameter {
    /// The type that the client named, or 0.
    declared: u32,
    decoder: Decoder,
    /// Parse may declare parameters that the text never uses.
    is_used: bool,
}

/// What a translation is told of parameters with these OIDs.
pub fn given(declared: &[u32]) -> Vec<Given> {
    let given = |&oid| Type::from_oid(oid).map_or(Given::Nothing, Given::Type);
    declared.iter().map(given).collect()
}

impl Signature {
    pub fn new(declared: &[u32], plan: &Plan, settings: &Settings) -> Self {
        let fallback = settings.describes_untyped_as_text().then_some(Type::Text);
        let parameter = |index: usize| {
            let (declared, inferred) = (
                declared.get(index).map_or(0, |&oid| oid),
                plan.parameters.get(index),
            );
            let decoder = match Decoder::for_parameter(declared, inferred.copied().flatten()) {
                Decoder::Untyped => Decoder::for_parameter(0, fallback),
                typed => typed,
            };
            Parameter {
                declared,
                decoder,
                is_used: inferred.is_some(),
            }
        };
        Self(
            (0..declared.len().max(plan.parameters.len()))
                .map(parameter)
                .collect(),
        )
    }

    pub fn size(&self) -> usize {
        size_of_val(&*self.0)
    }

    pub fn declared(&self) -> Vec<u32> {
        self.0.iter().map(|parameter| parameter.declared).collect()
    }

    /// The types as the client is told them.
    pub fn oids(&self) -> impl ExactSizeIterator<Item = u32> {
        self.0.iter().map(|parameter| parameter.decoder.oid())
    }

    /// The types to declare so that a client which was told these need not learn those of `new`. Gives `None` if it
    /// would notice no difference. A parameter that was described as having no type arrives as text, and suits any.
    pub fn kept_over(&self, new: &Self) -> Option<Vec<u32>> {
        let keep = |(old, new): (&Parameter, u32)| match old.decoder.oid() {
            told if told == 0 || told == new => old.declared,
            told => told,
        };
        let kept = Vec::from_iter(self.0.iter().zip(new.oids()).map(keep));
        (kept != self.declared()).then_some(kept)
    }

    pub fn decodes_like(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    /// Reads the formats and values of a Bind message. `formats` is only a buffer.
    #[inline]
    pub fn decode(
        &self,
        body: &mut Body<'_>,
        zone: &Zone,
        formats: &mut Vec<Format>,
        values: &mut Values,
    ) -> Result<()> {
        read_formats(body, formats)?;
        let (given, needed) = (usize::from(body.u16()?), self.0.len());
        if given != needed {
            return Err(PgError::protocol(format!(
                "bind message supplies {given} parameters, but the statement requires {needed}"
            )));
        }
        check_format_count(formats, given, "parameters")?;
        values.clear();
        for (index, parameter) in self.0.iter().enumerate() {
            match body.value()? {
                _ if !parameter.is_used => {}
                None => values.push(Value::Null),
                Some(bytes) => (parameter.decoder)
                    .push(bytes, Format::of_item(formats, index), zone, values)
                    .map_err(|error| error.context(format!("parameter ${}", index + 1)))?,
            }
        }
        Ok(())
    }
}

pub fn read_formats(body: &mut Body<'_>, formats: &mut Vec<Format>) -> Result<()> {
    formats.clear();
    for _ in 0..body.u16()? {
        formats.push(Format::from_code(body.u16()?)?);
    }
    Ok(())
}

pub fn check_format_count(formats: &[Format], count: usize, items: &str) -> Result<()> {
    if formats.len() > 1 && formats.len() != count {
        let message = format!(
            "bind message has {} formats for {count} {items}",
            formats.len()
        );
        return Err(PgError::protocol(message));
    }
    Ok(())
}
