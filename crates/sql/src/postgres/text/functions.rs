//! The functions on text that PostgreSQL has and SQLite lacks.

use std::collections::BTreeMap;

use md5::{Digest, Md5};

use super::argument::{Steps, check_size, integer, string, type_of};
use super::class::is_alphanumeric;
use super::hash::hash_text;
use super::like;
use super::pattern::{self, Flags};
use super::regex::Regex;
use crate::postgres::Zone;
use crate::postgres::array::{Builder, element_text, literal};
use crate::{Code, Datum, Error, Function, Result, Value};

pub const FUNCTIONS: &[Function] = &[
    Function::strict("pg_matches", 4, |values| {
        let (text, operator, pattern) =
            (string(values[0])?, string(values[1])?, string(values[2])?);
        let escape = like::escape_of(&string(values[3])?)?;
        matches(&text, &operator, &pattern, escape, &mut Steps::default()).map(Datum::from)
    }),
    Function::scalar("pg_format", None, format),
    Function::strict("pg_regexp_like", 3, regexp_like),
    Function::strict("pg_regexp_match", 3, regexp_match),
    Function::strict("pg_regexp_matches", 3, regexp_matches),
    Function::strict("pg_regexp_substring", 2, regexp_substring),
    Function::strict("pg_regexp_replace", 4, regexp_replace),
    Function::strict("pg_regexp_split_to_array", 3, regexp_split),
    Function::strict("pg_substring", 2, substring),
    Function::strict("pg_substring", 3, substring),
    Function::strict("pg_left", 2, |values| end(values, true)),
    Function::strict("pg_right", 2, |values| end(values, false)),
    Function::strict("pg_split_part", 3, split_part),
    Function::strict("pg_lpad", 3, |values| pad(values, true)),
    Function::strict("pg_rpad", 3, |values| pad(values, false)),
    Function::strict("pg_repeat", 2, repeat),
    Function::strict("pg_reverse", 1, |values| {
        Ok(String::from_iter(string(values[0])?.chars().rev()).into())
    }),
    Function::strict("pg_initcap", 1, initcap),
    Function::strict("pg_translate", 3, translate),
    Function::strict("pg_chr", 1, chr),
    Function::strict("pg_hashtext", 1, |values| {
        Ok(Datum::Integer(
            hash_text(string(values[0])?.as_bytes()).into(),
        ))
    }),
    Function::strict("pg_md5", 1, md5),
    Function::strict("pg_quote_ident", 1, |values| {
        Ok(quote_ident(&string(values[0])?).into())
    }),
    Function::strict("pg_quote_literal", 1, |values| {
        Ok(quote_literal(&string(values[0])?).into())
    }),
    Function::strict("pg_power", 2, power),
];

/// PostgreSQL's keywords that cannot be a name everywhere.
const KEYWORDS: &str = "all analyse analyze and any array as asc asymmetric authorization between bigint binary bit \
    boolean both case cast char character check coalesce collate collation column concurrently constraint create \
    cross current_catalog current_date current_role current_schema current_time current_timestamp current_user dec \
    decimal default deferrable desc distinct do else end except exists extract false fetch float for foreign freeze \
    from full grant greatest group grouping having ilike in initially inner inout int integer intersect interval into \
    is isnull join json json_array json_arrayagg json_exists json_object json_objectagg json_query json_scalar \
    json_serialize json_table json_value lateral leading least left like limit localtime localtimestamp merge_action \
    national natural nchar none normalize not notnull null nullif numeric offset on only or order out outer overlaps \
    overlay placing position precision primary real references returning right row select session_user setof similar \
    smallint some substring symmetric system_user table tablesample then time timestamp to trailing treat trim true \
    union unique user using values varchar variadic verbose when where window with xmlattributes xmlconcat xmlelement \
    xmlexists xmlforest xmlnamespaces xmlparse xmlpi xmlroot xmlserialize xmltable";

/// Writes `name` as PostgreSQL does, in quotes only if it needs them.
pub fn quote_ident(name: &str) -> String {
    let is_bare = name.starts_with(|c| matches!(c, 'a'..='z' | '_'))
        && (name.bytes()).all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'))
        && !KEYWORDS.split(' ').any(|keyword| keyword == name);
    match is_bare {
        true => name.to_owned(),
        false => crate::quote_name(name),
    }
}

fn quote_literal(text: &str) -> String {
    let quoted = crate::quote_text(text);
    match quoted.contains('\\') {
        true => format!("E{}", quoted.replace('\\', r"\\")),
        false => quoted,
    }
}

fn invalid(message: &str) -> Error {
    Error::new(Code::InvalidArgument, message)
}

/// Whether `text` matches `pattern`, by the operator that is spelled `operator`.
pub fn matches(
    text: &str,
    operator: &str,
    pattern: &str,
    escape: Option<char>,
    steps: &mut Steps,
) -> Result<bool> {
    let regex = match operator {
        "LIKE" | "~~" | "ILIKE" => {
            return like::matches(text, pattern, escape, operator == "ILIKE", steps);
        }
        "SIMILAR TO" => Regex::cached(&pattern::from_similar(pattern, escape)?, Flags::default()),
        "~" => Regex::cached(pattern, Flags::default()),
        "~*" => Regex::cached(pattern, Flags::default().with("i")?),
        _ => Err(Error::unsupported(
            "this operator cannot be used with ANY or ALL",
        )),
    };
    regex?.is_match(text, steps)
}

/// `pg_format(zone, template, value, type, value, type, …)`.
fn format(values: &[Value<'_>]) -> Result<Datum> {
    let [zone, template, pairs @ ..] = values else {
        return Err(invalid("too few arguments for format()"));
    };
    let (zone, template) = (Zone::from_argument(*zone)?, string(*template)?);
    let (mut out, mut rest, mut position) = (String::new(), &*template, 0);
    while let Some((before, directive)) = rest.split_once('%') {
        out.push_str(before);
        if let Some(after) = directive.strip_prefix('%') {
            (out, rest) = (out + "%", after);
            continue;
        }
        let digits = directive.bytes().take_while(u8::is_ascii_digit).count();
        let numbered = directive[..digits]
            .parse()
            .ok()
            .zip(directive[digits..].strip_prefix('$'));
        (position, rest) = numbered.unwrap_or((position + 1, directive));
        let pair = pairs.as_chunks().0.get(usize::wrapping_sub(position, 1));
        let &[value, code] = pair.ok_or_else(|| invalid("too few arguments for format()"))?;
        let text = (value != Value::Null).then(|| element_text(value, type_of(code), &zone));
        out += &match (rest.chars().next(), text.transpose()?) {
            (Some('s'), text) => text.unwrap_or_default(),
            (Some('L'), text) => text.map_or("NULL".to_owned(), |text| quote_literal(&text)),
            (Some('I'), Some(name)) => quote_ident(&name),
            (Some('I'), None) => {
                return Err(Error::new(Code::NullNotAllowed, "a name cannot be NULL"));
            }
            _ => {
                return Err(Error::unsupported(
                    "format() takes only %s, %I and %L here, with no width",
                ));
            }
        };
        rest = &rest[1..];
        check_size(out.len())?;
    }
    Ok((out + rest).into())
}

/// The flags of a function that has no use for `g`.
fn local_flags(letters: Value<'_>) -> Result<Flags> {
    let flags = Flags::default().with(&string(letters)?)?;
    match flags.is_global {
        true => Err(invalid(
            "the function does not support the \"global\" option",
        )),
        false => Ok(flags),
    }
}

fn regexp_like(values: &[Value<'_>]) -> Result<Datum> {
    let regex = Regex::cached(&string(values[1])?, local_flags(values[2])?)?;
    regex
        .is_match(&string(values[0])?, &mut Steps::default())
        .map(Datum::from)
}

/// Gives `each` the groups of a match, or the whole of it if the pattern has none.
fn for_each_match(
    values: &[Value<'_>],
    flags: Flags,
    mut each: impl FnMut(&[Option<&str>]),
) -> Result<()> {
    let (text, mut size) = (string(values[0])?, 0);
    Regex::cached(&string(values[1])?, flags)?.for_each(&text, true, |whole, groups| {
        let whole = [Some(whole)];
        let ranges = if groups.is_empty() { &whole } else { groups };
        let texts = Vec::from_iter(ranges.iter().map(|range| Some(&text[range.clone()?])));
        size += texts
            .iter()
            .map(|text| text.map_or(0, str::len) + "NULL,".len())
            .sum::<usize>();
        check_size(size).map(|()| each(&texts))
    })
}

fn regexp_match(values: &[Value<'_>]) -> Result<Datum> {
    let mut found = Datum::Null;
    for_each_match(values, local_flags(values[2])?, |groups| {
        found = literal(groups.iter().copied()).into()
    })?;
    Ok(found)
}

/// An array of the texts of the matches' arrays.
fn regexp_matches(values: &[Value<'_>]) -> Result<Datum> {
    let (flags, mut all) = (
        Flags::default().with(&string(values[2])?)?,
        Builder::default(),
    );
    for_each_match(values, flags, |groups| {
        all.push(Some(&literal(groups.iter().copied())))
    })?;
    Ok(all.finish().into())
}

fn regexp_substring(values: &[Value<'_>]) -> Result<Datum> {
    let mut found = None;
    for_each_match(values, Flags::default(), |groups| {
        found = groups[0].map(str::to_owned)
    })?;
    Ok(found.map_or(Datum::Null, Datum::from))
}

fn regexp_replace(values: &[Value<'_>]) -> Result<Datum> {
    let (text, template) = (string(values[0])?, string(values[2])?);
    let flags = Flags::default().with(&string(values[3])?)?;
    let reads_groups = (template.as_bytes().windows(2)).any(|w| matches!(w, [b'\\', b'1'..=b'9']));
    let (mut out, mut copied, mut read) = (String::new(), 0, 0);
    Regex::cached(&string(values[1])?, flags)?.for_each(&text, reads_groups, |whole, groups| {
        out.push_str(&text[copied..whole.start]);
        copied = whole.end;
        // A template of empty groups writes nothing, and still takes time.
        read += template.len();
        let mut chars = template.chars();
        while let Some(char) = chars.next() {
            match (char == '\\').then(|| chars.next()).flatten() {
                Some('&') => out.push_str(&text[whole.clone()]),
                Some(digit @ '1'..='9') => {
                    let group = groups.get(digit as usize - '1' as usize).cloned().flatten();
                    out.push_str(&text[group.unwrap_or_default()]);
                }
                Some('\\') | None => out.push(char),
                Some(other) => out.extend([char, other]),
            }
            check_size(out.len().max(read))?;
        }
        Ok(())
    })?;
    Ok((out + &text[copied..]).into())
}

fn regexp_split(values: &[Value<'_>]) -> Result<Datum> {
    let (text, flags) = (string(values[0])?, local_flags(values[2])?.with("g")?);
    let (mut parts, mut from) = (Builder::default(), 0);
    Regex::cached(&string(values[1])?, flags)?.for_each(&text, false, |whole, _| {
        // An empty match splits nothing at either end of the text, or just after another match.
        if whole.start < text.len() && whole.end > from {
            parts.push(Some(&text[from..whole.start]));
            from = whole.end;
        }
        Ok(())
    })?;
    parts.push(Some(&text[from..]));
    Ok(parts.finish().into())
}

/// The offset of the character that has `count` others before it, or the end.
fn offset(text: &str, count: i64) -> usize {
    let found = text.char_indices().nth(count.try_into().unwrap_or(0));
    found.map_or(text.len(), |(offset, _)| offset)
}

fn substring(values: &[Value<'_>]) -> Result<Datum> {
    let start = integer(values[1])?.saturating_sub(1);
    let end = match values.get(2).copied().map(integer).transpose()? {
        Some(..0) => return Err(invalid("negative substring length not allowed")),
        Some(length) => start.saturating_add(length),
        None => i64::MAX,
    };
    let text = string(values[0])?;
    Ok(text[offset(&text, start)..offset(&text, end)]
        .to_owned()
        .into())
}

/// `left` and `right`. A negative count is of the characters to leave out at the other end.
fn end(values: &[Value<'_>], is_left: bool) -> Result<Datum> {
    let (text, count) = (string(values[0])?, integer(values[1])?);
    let length = text.chars().count() as i64;
    let kept = if count < 0 { length + count } else { count }.clamp(0, length);
    Ok(match is_left {
        true => text[..offset(&text, kept)].to_owned().into(),
        false => text[offset(&text, length - kept)..].to_owned().into(),
    })
}

fn split_part(values: &[Value<'_>]) -> Result<Datum> {
    let (text, separator) = (string(values[0])?, string(values[1])?);
    let part = match integer(values[2])? {
        0 => return Err(invalid("field position must not be zero")),
        position if separator.is_empty() => matches!(position, 1 | -1).then_some(&*text),
        position => {
            // Fields are always cut from the left, which matters if separators overlap.
            let mut fields = text.split(&*separator);
            let index = match position {
                1.. => position - 1,
                _ => fields.clone().count() as i64 + position,
            };
            index.try_into().ok().and_then(|index| fields.nth(index))
        }
    };
    Ok(part.unwrap_or("").to_owned().into())
}

fn pad(values: &[Value<'_>], is_left: bool) -> Result<Datum> {
    let (text, length, fill) = (string(values[0])?, integer(values[1])?, string(values[2])?);
    let text = &text[..offset(&text, length)];
    let missing = usize::try_from(length).unwrap_or(0) - text.chars().count();
    check_size(missing.saturating_mul(fill.chars().map(char::len_utf8).max().unwrap_or(0)))?;
    let fill = String::from_iter(fill.chars().cycle().take(missing));
    Ok(if is_left {
        fill + text
    } else {
        text.to_owned() + &fill
    }
    .into())
}

fn repeat(values: &[Value<'_>]) -> Result<Datum> {
    let (text, count) = (string(values[0])?, integer(values[1])?);
    let count = usize::try_from(count).unwrap_or(0);
    check_size(text.len().saturating_mul(count))?;
    Ok(text.repeat(count).into())
}

fn initcap(values: &[Value<'_>]) -> Result<Datum> {
    let mut is_in_word = false;
    let map = |char| match std::mem::replace(&mut is_in_word, is_alphanumeric(char)) {
        true => like::lower(char),
        false => like::upper(char),
    };
    Ok(String::from_iter(string(values[0])?.chars().map(map)).into())
}

fn translate(values: &[Value<'_>]) -> Result<Datum> {
    let (text, from, to) = (string(values[0])?, string(values[1])?, string(values[2])?);
    let (mut map, mut to) = (BTreeMap::new(), to.chars());
    for char in from.chars() {
        map.entry(char).or_insert(to.next());
    }
    let mapped = (text.chars()).filter_map(|char| map.get(&char).copied().unwrap_or(Some(char)));
    Ok(String::from_iter(mapped).into())
}

fn chr(values: &[Value<'_>]) -> Result<Datum> {
    let code = u32::try_from(integer(values[0])?).ok();
    match code.and_then(char::from_u32) {
        Some('\0') | None => Err(invalid("the number is not that of a character")),
        Some(char) => Ok(char.to_string().into()),
    }
}

fn md5(values: &[Value<'_>]) -> Result<Datum> {
    let digest = match values[0] {
        Value::Text(bytes) | Value::Blob(bytes) => Md5::digest(bytes),
        number => Md5::digest(string(number)?.as_bytes()),
    };
    Ok(hex::encode(digest).into())
}

/// SQLite's `power` gives NULL or infinity where `^` fails.
fn power(values: &[Value<'_>]) -> Result<Datum> {
    let real = |value| match value {
        Value::Real(real) => Ok(real),
        other => integer(other).map(|integer| integer as f64),
    };
    let (base, exponent) = (real(values[0])?, real(values[1])?);
    let result = base.powf(exponent);
    let is_lost = result.is_infinite() || result == 0.0 && base != 0.0;
    if result.is_nan() || base == 0.0 && exponent < 0.0 {
        Err(invalid("the power is undefined for these numbers"))
    } else if is_lost && base.is_finite() && exponent.is_finite() {
        Err(Error::new(Code::OutOfRange, "the power is out of range"))
    } else {
        Ok(Datum::Real(result))
    }
}
