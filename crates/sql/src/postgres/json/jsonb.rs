//! What `jsonb` adds to JSON: one spelling for each value, an order, and containment.

use super::document::{Json, Kind, write_string};
use super::number::Number;
use crate::postgres::text::argument::{Steps, check_size};
use crate::{Code, Error, Result};

/// What exponents and indentation may add to a document, beyond a multiple of its length.
const MAX_GROWTH: usize = 1 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Style {
    Normal,
    Pretty,
    /// Without the members whose value is null.
    WithoutNulls,
}

pub fn normalise(json: Json<'_>, style: Style) -> Result<String> {
    let mut writer = Writer {
        out: String::with_capacity(json.text().len()),
        limit: MAX_GROWTH + json.text().len() * if style == Style::Pretty { 8 } else { 2 },
        style,
    };
    writer.value(json, 0)?;
    Ok(writer.out)
}

struct Writer {
    out: String,
    limit: usize,
    style: Style,
}

impl Writer {
    fn value(&mut self, json: Json<'_>, depth: usize) -> Result<()> {
        let text = json.text();
        match json.kind() {
            Kind::String if text.contains('\\') => write_string(&json.string()?, &mut self.out),
            Kind::Number if text.contains(['e', 'E']) || text.starts_with("-0") => {
                Number::parse(text)?.write(&mut self.out);
            }
            Kind::Array => {
                self.out.push('[');
                for (index, element) in json.elements().enumerate() {
                    self.separate(index, depth + 1);
                    self.value(element, depth + 1)?;
                }
                self.separate(0, depth);
                self.out.push(']');
            }
            Kind::Object => {
                let mut members = json.sorted_members()?;
                if self.style == Style::WithoutNulls {
                    members.retain(|(_, value)| value.kind() != Kind::Null);
                }
                self.out.push('{');
                for (index, (key, value)) in members.iter().enumerate() {
                    self.separate(index, depth + 1);
                    write_string(key, &mut self.out);
                    self.out.push_str(": ");
                    self.value(*value, depth + 1)?;
                }
                self.separate(0, depth);
                self.out.push('}');
            }
            _ => self.out.push_str(text),
        }
        match self.out.len() <= self.limit {
            true => Ok(()),
            false => Err(Error::new(
                Code::TooBig,
                "the jsonb value is too long when it is written out",
            )),
        }
    }

    fn separate(&mut self, index: usize, depth: usize) {
        if self.style == Style::Pretty {
            self.out.push_str(if index > 0 { ",\n" } else { "\n" });
            self.out.extend(std::iter::repeat_n("    ", depth));
        } else if index > 0 {
            self.out.push_str(", ");
        }
    }
}

/// Appends bytes that sort as the values do, and are the same for equal values.
pub fn write_key(json: Json<'_>, out: &mut Vec<u8>) -> Result<()> {
    // PostgreSQL sorts an empty array before every scalar, but only at the top.
    let is_least = json.kind() == Kind::Array && json.elements().next().is_none();
    out.push((!is_least).into());
    write_nested_key(json, out)
}

fn write_nested_key(json: Json<'_>, out: &mut Vec<u8>) -> Result<()> {
    check_size(out.len())?;
    out.push(json.kind() as u8);
    match json.kind() {
        Kind::Null => {}
        Kind::String | Kind::Boolean => out.extend(json.string()?.bytes().chain([0])),
        Kind::Number => Number::parse(json.text())?.write_key(out),
        Kind::Array => {
            out.extend((json.elements().count() as u32).to_be_bytes());
            (json.elements()).try_for_each(|element| write_nested_key(element, out))?;
        }
        Kind::Object => {
            let members = json.sorted_members()?;
            out.extend((members.len() as u32).to_be_bytes());
            for (key, value) in members {
                out.extend(key.bytes().chain([0]));
                write_nested_key(value, out)?;
            }
        }
    }
    Ok(())
}

/// `outer @> inner`.
pub fn contains(outer: Json<'_>, inner: Json<'_>) -> Result<bool> {
    let steps = &mut Steps::default();
    // Only at the top does an array contain a bare scalar.
    match outer.kind() == Kind::Array && !inner.kind().is_container() {
        true => has_element(outer, inner, steps),
        false => covers(outer, inner, steps),
    }
}

fn has_element(array: Json<'_>, wanted: Json<'_>, steps: &mut Steps) -> Result<bool> {
    for element in array.elements() {
        if covers(element, wanted, steps)? {
            return Ok(true);
        }
    }
    Ok(false)
}

fn is_digits(number: Json<'_>) -> bool {
    number.text().bytes().all(|byte| byte.is_ascii_digit())
}

fn covers(outer: Json<'_>, inner: Json<'_>, steps: &mut Steps) -> Result<bool> {
    steps.take(4 + (outer.text().len() + inner.text().len()) / 2)?;
    match outer.kind() {
        kind if kind != inner.kind() => return Ok(false),
        _ if outer == inner => {}
        Kind::Array => {
            for wanted in inner.elements() {
                if !has_element(outer, wanted, steps)? {
                    return Ok(false);
                }
            }
        }
        Kind::Object => {
            let mut members = outer.sorted_members()?.into_iter();
            for (key, wanted) in inner.sorted_members()? {
                match members.find(|member| member.0 == key) {
                    Some((_, value)) if covers(value, wanted, steps)? => {}
                    _ => return Ok(false),
                }
            }
        }
        // A whole number has one spelling without a sign, a point or an exponent.
        Kind::Number if is_digits(outer) && is_digits(inner) => return Ok(false),
        Kind::Number => {
            steps.take(128)?;
            let (mut left, mut right) = (Vec::new(), Vec::new());
            write_nested_key(outer, &mut left)?;
            write_nested_key(inner, &mut right)?;
            return Ok(left == right);
        }
        _ => {
            steps.take(8)?;
            return Ok(outer.string()? == inner.string()?);
        }
    }
    Ok(true)
}
