//! The types of the arguments and results of SQLite's built-in functions.

use super::PgType::{self, Bool, Bytea, Float8, Int8, Numeric, Text};
use super::evidence::{Strength, Type, Typed};
use super::expression::arithmetic;
use super::tree::folded;
use super::walk::Walk;
use crate::postgres::dialect::{SERIES_MARK, marked_type};

enum Returns {
    Always(PgType),
    /// A number of the kind that its arguments are.
    Arithmetic,
    /// Text, or a blob if its first argument is one.
    Piece,
    Anything,
}

/// A function's result, and what its first arguments are. `None` takes a value of any type.
fn signature(name: &str) -> (Returns, &'static [Option<PgType>]) {
    use Returns::*;
    const TEXT: Option<PgType> = Some(Text);
    const WHOLE: Option<PgType> = Some(Int8);
    const NUMBER: Option<PgType> = Some(Numeric);
    const REAL: Option<PgType> = Some(Float8);
    match name {
        "count"
        | "length"
        | "octet_length"
        | "instr"
        | "random"
        | "changes"
        | "total_changes"
        | "last_insert_rowid"
        | "row_number"
        | "rank"
        | "dense_rank"
        | "json_valid"
        | "json_array_length"
        | "json_error_position" => (Always(Int8), &[]),
        "unicode" | "like" | "glob" => (Always(Int8), &[TEXT; 3]),
        "sign" => (Always(Int8), &[NUMBER]),
        "ntile" => (Always(Int8), &[WHOLE]),
        "avg" | "total" => (Always(Float8), &[NUMBER]),
        "round" => (Always(Float8), &[NUMBER, WHOLE]),
        "julianday" | "percent_rank" | "cume_dist" | "bm25" => (Always(Float8), &[]),
        "sqrt" | "exp" | "ln" | "log" | "log2" | "log10" | "pow" | "power" | "mod" | "pi"
        | "sin" | "cos" | "tan" | "asin" | "acos" | "atan" | "atan2" | "sinh" | "cosh" | "tanh"
        | "asinh" | "acosh" | "atanh" | "degrees" | "radians" => (Always(Float8), &[REAL; 2]),
        "sum" | "abs" | "ceil" | "ceiling" | "floor" | "trunc" => (Arithmetic, &[NUMBER]),
        "lower" | "upper" | "trim" | "ltrim" | "rtrim" | "replace" | "unistr" | "soundex" => {
            (Always(Text), &[TEXT; 3])
        }
        "concat" | "concat_ws" => (Always(Text), &[TEXT; 16]),
        "char" => (Always(Text), &[WHOLE; 16]),
        "substr" | "substring" => (Piece, &[None, WHOLE, WHOLE]),
        "group_concat" | "string_agg" => (Always(Text), &[None, TEXT]),
        "printf" | "format" | "strftime" => (Always(Text), &[TEXT]),
        "date" | "time" | "datetime" => (Always(Text), &[None, TEXT, TEXT, TEXT, TEXT]),
        "highlight" => (Always(Text), &[None, WHOLE, TEXT, TEXT]),
        "snippet" => (Always(Text), &[None, WHOLE, TEXT, TEXT, TEXT, WHOLE]),
        "hex" | "quote" | "typeof" | "timediff" | "sqlite_version" | "sqlite_source_id"
        | "json" | "json_array" | "json_object" | "json_quote" | "json_patch" | "json_pretty"
        | "json_group_array" | "json_group_object" => (Always(Text), &[]),
        "json_set" | "json_insert" | "json_replace" | "json_remove" | "json_type" => {
            (Always(Text), &[None, TEXT])
        }
        "json_extract" | "jsonb_extract" => (Anything, &[None, TEXT]),
        "randomblob" | "zeroblob" => (Always(Bytea), &[WHOLE]),
        "unhex" => (Always(Bytea), &[TEXT; 2]),
        _ if name.starts_with("jsonb") => (Always(Bytea), &[]),
        _ => (Anything, &[]),
    }
}

impl Walk<'_> {
    pub fn call(&mut self, spelling: &str, mut arguments: Vec<Typed>) -> Typed {
        if let (Some(target), [operand]) = (marked_type(spelling), &arguments[..]) {
            self.note_cast(operand, target);
            return target.into();
        }
        if let ([start, _, step], SERIES_MARK) = (&arguments[..], spelling) {
            self.note_arguments(&arguments, &[Some(Numeric); 3]);
            return arithmetic(&[start.clone(), step.clone()]).into();
        }
        let name = folded(spelling);
        match (name.as_str(), &arguments[..]) {
            ("coalesce" | "ifnull" | "min" | "max", _) => self.choice(arguments),
            ("iif" | "if", _) => self.branches(arguments),
            ("nullif", [value, other]) => {
                self.evidence.note_like(value, other, Strength::Hint);
                self.evidence.note_like(other, value, Strength::Use);
                arguments.swap_remove(0)
            }
            ("likely" | "unlikely" | "likelihood" | "first_value" | "last_value", [_, ..]) => {
                arguments.swap_remove(0)
            }
            ("lag" | "lead" | "nth_value", [value, rest @ ..]) => {
                self.note_arguments(rest, &[Some(Int8)]);
                self.choice([Some(value), rest.get(1)].into_iter().flatten().cloned())
            }
            // Whole unless a modifier asks for fractions of a second.
            ("unixepoch", [] | [_]) => Int8.into(),
            ("unixepoch", _) => Numeric.into(),
            _ => self.ordinary_call(&name, &arguments),
        }
    }

    fn ordinary_call(&mut self, name: &str, arguments: &[Typed]) -> Typed {
        let (returns, wanted) = signature(name);
        self.note_arguments(arguments, wanted);
        match returns {
            Returns::Always(result) => result.into(),
            Returns::Arithmetic => arithmetic(arguments).into(),
            Returns::Piece => {
                let whole = arguments.first().and_then(Typed::settled);
                Type::from(whole.map(|known| if known == Bytea { Bytea } else { Text })).into()
            }
            Returns::Anything => Type::Unknown.into(),
        }
    }

    fn note_arguments(&mut self, arguments: &[Typed], wanted: &[Option<PgType>]) {
        for (argument, wanted) in arguments.iter().zip(wanted) {
            if let Some(wanted) = *wanted {
                self.evidence.note(argument, wanted, Strength::Use);
            }
        }
    }

    /// `iif(test, result, test, result, …, otherwise)`.
    fn branches(&mut self, arguments: Vec<Typed>) -> Typed {
        let count = arguments.len();
        let mut results = Vec::new();
        for (index, argument) in arguments.into_iter().enumerate() {
            if index % 2 == 0 && index + 1 < count {
                self.evidence.note(&argument, Bool, Strength::Hint);
            } else {
                results.push(argument);
            }
        }
        self.choice(results)
    }
}
