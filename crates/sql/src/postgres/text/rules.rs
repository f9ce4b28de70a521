//! Translates the operators and functions on text.

use super::glob;
use super::like::escape_of;
use super::operand::{constant_integer, constant_text, converted, plain, with_type};
use super::pattern::{self, Flags};
use crate::postgres::Type::{self, Bool, Bytea, Float8, Int4, Text};
use crate::postgres::array;
use crate::postgres::emit::{Emitter, Typed};
use crate::postgres::rules::{Binary, Call, Family, Outcome, Rows};
use crate::syntax::{CallForm, Operator};
use crate::{Error, Result};

pub struct Rules;

/// A function whose arguments are texts and integers: its name, their types, the SQL of those that may be left out,
/// its result, and the function that does its work.
type Signature = (
    &'static str,
    &'static [Type],
    &'static [&'static str],
    Type,
    &'static str,
);

const TEXTS: Type = Type::Array(&Text);

#[rustfmt::skip]
const SIGNATURES: &[Signature] = &[
    ("btrim", &[Text, Text], &["' '"], Text, "trim"),
    ("char_length", &[Text], &[], Int4, "length"),
    ("character_length", &[Text], &[], Int4, "length"),
    ("chr", &[Int4], &[], Text, "pg_chr"),
    ("hashtext", &[Text], &[], Int4, "pg_hashtext"),
    ("initcap", &[Text], &[], Text, "pg_initcap"),
    ("left", &[Text, Int4], &[], Text, "pg_left"),
    ("lpad", &[Text, Int4, Text], &["' '"], Text, "pg_lpad"),
    ("md5", &[Text], &[], Text, "pg_md5"),
    ("quote_ident", &[Text], &[], Text, "pg_quote_ident"),
    ("regexp_like", &[Text, Text, Text], &["''"], Bool, "pg_regexp_like"),
    ("regexp_match", &[Text, Text, Text], &["''"], TEXTS, "pg_regexp_match"),
    ("regexp_replace", &[Text, Text, Text, Text], &["''"], Text, "pg_regexp_replace"),
    ("regexp_split_to_array", &[Text, Text, Text], &["''"], TEXTS, "pg_regexp_split_to_array"),
    ("repeat", &[Text, Int4], &[], Text, "pg_repeat"),
    ("reverse", &[Text], &[], Text, "pg_reverse"),
    ("right", &[Text, Int4], &[], Text, "pg_right"),
    ("rpad", &[Text, Int4, Text], &["' '"], Text, "pg_rpad"),
    ("split_part", &[Text, Text, Int4], &[], Text, "pg_split_part"),
    ("string_to_array", &[Text, Text, Text], &["NULL"], TEXTS, "pg_string_to_array"),
    ("strpos", &[Text, Text], &[], Int4, "instr"),
    ("translate", &[Text, Text, Text], &[], Text, "pg_translate"),
];

impl Family for Rules {
    fn binary(&self, emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
        let is_name = |value: &Typed| value.kind() == Some(Type::Name);
        match binary.operator {
            Operator::Like if !is_name(&binary.left) && !is_name(&binary.right) => Ok(None),
            Operator::Glob | Operator::Regexp | Operator::Match => Ok(None),
            operator if operator.matches_pattern() => matches(emitter, binary),
            Operator::Concat => concatenate(emitter, binary),
            Operator::Power => power(emitter, binary),
            _ => Ok(None),
        }
    }

    fn call(&self, emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
        let (sql, kind) = match (call.name(), &call.arguments[..]) {
            ("string_agg", [value, separator]) if call.syntax.is_distinct => {
                let (Some(_), Some(separator)) =
                    (plain(emitter, value, Text), plain(emitter, separator, Text))
                else {
                    return Err(call.undefined());
                };
                let values = array::aggregate(emitter, call, value)?;
                // With only NULLs the result is NULL, where `array_to_string` would give an empty text.
                let values = format!("nullif({values}, '{{NULL}}')");
                let sql = format!("pg_array_to_string({values}, coalesce({separator}, ''), NULL)");
                (sql, Text)
            }
            _ if call.syntax.is_distinct || call.syntax.tail.is_some() => return Ok(None),
            ("substring", [whole, ..])
                if call.syntax.form == CallForm::Special && whole.kind() != Some(Bytea) =>
            {
                return substring(emitter, call).map(Some);
            }
            ("format", [template, values @ ..]) if is_postgres_format(template, values) => {
                let mut list = vec![emitter.zone_literal(), emitter.sql(template)];
                list.extend(values.iter().map(|value| with_type(emitter, value)));
                (format!("pg_format({})", list.join(", ")), Text)
            }
            (name @ ("quote_literal" | "quote_nullable"), [value]) => {
                let text = match value.kind() {
                    Some(kind) if kind.is_foreign() => converted(emitter, value, Text)?,
                    _ => plain(emitter, value, Text).unwrap_or_default(),
                };
                let null = if name == "quote_literal" {
                    "NULL"
                } else {
                    "'NULL'"
                };
                (format!("coalesce(pg_quote_literal({text}), {null})"), Text)
            }
            _ => return listed(emitter, call),
        };
        emitter.require_direct(call.span)?;
        Ok(Some(emitter.replace(call.span, sql, kind)))
    }

    fn rows(&self, emitter: &mut Emitter<'_>, name: &str, arguments: &[Typed]) -> Outcome<Rows> {
        let (like, kind) = match name {
            "regexp_matches" => ("regexp_match", TEXTS),
            "regexp_split_to_table" => ("regexp_split_to_array", Text),
            "string_to_table" => ("string_to_array", Text),
            _ => return Ok(None),
        };
        Ok(translated(emitter, like, arguments).map(|(array, _)| {
            // `regexp_matches` takes the arguments of `regexp_match`.
            let array = match array.strip_prefix("pg_regexp_match") {
                Some(arguments) => format!("pg_regexp_matches{arguments}"),
                None => array,
            };
            array::rows(&array, kind)
        }))
    }
}

/// The SQL and the type of a call of a function whose arguments are texts and integers.
fn translated(
    emitter: &mut Emitter<'_>,
    name: &str,
    arguments: &[Typed],
) -> Option<(String, Type)> {
    match (name, arguments) {
        ("ascii", [text]) => {
            let text = plain(emitter, text, Text)?;
            return Some((format!("coalesce(unicode({text}), length({text}))"), Int4));
        }
        ("starts_with", [text, prefix]) => {
            let (text, prefix) = (plain(emitter, text, Text)?, plain(emitter, prefix, Text)?);
            return Some((format!("instr({text}, {prefix}) = 1"), Bool));
        }
        ("md5" | "strpos", [first, ..]) if arguments.iter().all(|it| it.kind() == Some(Bytea)) => {
            let is_hash = name == "md5";
            let sql = match is_hash {
                true => format!("pg_md5({})", emitter.sql(first)),
                false => format!("instr({})", emitter.list(arguments)),
            };
            return Some((sql, if is_hash { Text } else { Int4 }));
        }
        // SQLite's `substr` can do these, and so they can be in an index or a check.
        ("left" | "right", [text, count]) if let Some(count @ 1..) = constant_integer(count) => {
            let start = if name == "left" { 1 } else { -count };
            let text = plain(emitter, text, Text)?;
            return Some((format!("substr({text}, {start}, {count})"), Text));
        }
        _ => {}
    }
    let &(_, types, defaults, result, function) = SIGNATURES.iter().find(|it| it.0 == name)?;
    let missing = types.len().checked_sub(arguments.len())?;
    let defaults = &defaults[defaults.len().checked_sub(missing)?..];
    let given = arguments
        .iter()
        .zip(types)
        .map(|(value, kind)| plain(emitter, value, *kind));
    let mut list = given.collect::<Option<Vec<_>>>()?;
    list.extend(defaults.iter().map(|sql| sql.to_string()));
    Some((format!("{function}({})", list.join(", ")), result))
}

fn listed(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
    let name = call.name();
    let Some((sql, kind)) = translated(emitter, name, &call.arguments) else {
        let is_known = SIGNATURES.iter().any(|signature| signature.0 == name);
        return if is_known {
            Err(call.undefined())
        } else {
            Ok(None)
        };
    };
    if sql.starts_with("pg_") {
        emitter.require_direct(call.span)?;
    }
    let result = emitter.replace(call.span, format!("({sql})"), kind);
    Ok(Some(Typed {
        is_native: kind == Bool,
        ..result
    }))
}

/// `substring(x FROM … FOR …)`. With commas it is SQLite's, which counts a negative start from the end.
fn substring(emitter: &mut Emitter<'_>, call: &Call<'_>) -> Result<Typed> {
    let (whole, rest) = (&call.arguments[0], &call.arguments[1..]);
    let is_pattern = |value: &Typed| value.is_untyped() || value.kind().is_some_and(Type::is_text);
    let (function, wanted) = match rest {
        [pattern] if is_pattern(pattern) => ("pg_regexp_substring", Text),
        _ if rest.iter().all(|bound| constant_integer(bound) > Some(0)) => ("substr", Int4),
        _ => ("pg_substring", Int4),
    };
    let is_plain = plain(emitter, whole, Text).is_some()
        && rest
            .iter()
            .all(|value| plain(emitter, value, wanted).is_some());
    if !is_plain {
        return Err(call.undefined());
    }
    if function != "substr" {
        emitter.require_direct(call.span)?;
    }
    let sql = format!("{function}({})", emitter.list(&call.arguments));
    Ok(emitter.replace(call.span, sql, Text))
}

/// SQLite's `format` is `printf`. It has no `%I`, `%L` or `%1$s`, and would print a foreign value's stored form.
fn is_postgres_format(template: &Typed, values: &[Typed]) -> bool {
    let template = template.string().unwrap_or_default().replace("%%", "");
    let directives = || template.split('%').skip(1);
    let is_numbered = |rest: &str| {
        rest.trim_start_matches(|c: char| c.is_ascii_digit())
            .starts_with('$')
    };
    directives().any(|rest| rest.starts_with(['I', 'L']) || is_numbered(rest))
        || !template.is_empty()
            && directives().all(|rest| rest.starts_with('s'))
            && values.iter().any(|value| value.foreign().is_some())
}

/// `LIKE`, `ILIKE`, `SIMILAR TO`, `~` and `~*`.
fn matches(emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
    let escape = match &binary.escape {
        Some(escape) => plain(emitter, escape, Text),
        None => Some(r"'\'".to_owned()),
    };
    let (text, pattern) = (
        plain(emitter, &binary.left, Text),
        plain(emitter, &binary.right, Text),
    );
    let (Some(text), Some(pattern), Some(escape)) = (text, pattern, escape) else {
        return Ok(None);
    };
    let operator = binary.operator.spelling();
    let test = match emitter.is_stored() {
        true => stored_match(emitter, binary)?,
        false => format!("pg_matches({text}, '{operator}', {pattern}, {escape})"),
    };
    let not = if binary.is_negated { "NOT " } else { "" };
    emitter.edit(binary.span, format!("({not}{test})"));
    Ok(Some(Typed::native(binary.span, Bool)))
}

fn stored_match(emitter: &Emitter<'_>, binary: &Binary) -> Result<String> {
    let refused = || {
        let error = Error::unsupported("this pattern cannot be stored in a definition");
        let hint = "A definition must work in any SQLite, so write the pattern with LIKE or GLOB.";
        error.with_hint(hint).at(binary.right.span.start)
    };
    let source = constant_text(emitter, &binary.right).ok_or_else(refused)?;
    let escape = match &binary.escape {
        Some(escape) => escape_of(escape.string().ok_or_else(refused)?)?,
        None => Some('\\'),
    };
    let tree = match binary.operator {
        Operator::Regex => pattern::parse(&source, Flags::default()),
        Operator::IRegex => pattern::parse(&source, Flags::default().with("i")?),
        Operator::Similar => {
            pattern::parse(&pattern::from_similar(&source, escape)?, Flags::default())
        }
        operator => pattern::from_like(&source, escape, operator == Operator::ILike),
    };
    glob::condition(&emitter.operand(&binary.left), &tree?).ok_or_else(refused)
}

/// Joins a text and a value of a foreign type, which becomes its text.
fn concatenate(emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
    let (left, right) = (&binary.left, &binary.right);
    let (foreign, other) = if left.foreign().is_some() {
        (left, right)
    } else {
        (right, left)
    };
    let is_text = other.kind().is_none_or(Type::is_text);
    if !is_text || foreign.foreign().is_none_or(|kind| kind == Bytea) {
        return Ok(None);
    }
    converted(emitter, foreign, Text)?;
    emitter.note(other, Text);
    let sql = format!("({} || {})", emitter.operand(left), emitter.operand(right));
    Ok(Some(emitter.replace(binary.span, sql, Text)))
}

fn power(emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
    let base = plain(emitter, &binary.left, Float8);
    let Some((base, exponent)) = base.zip(plain(emitter, &binary.right, Float8)) else {
        return Ok(None);
    };
    let function = if emitter.is_stored() {
        "power"
    } else {
        "pg_power"
    };
    let sql = format!("{function}({base}, {exponent})");
    Ok(Some(emitter.replace(binary.span, sql, Float8)))
}
