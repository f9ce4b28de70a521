//! The rules for expressions on dates, times and intervals.

mod calls;
mod compare;
mod operand;
mod operators;
mod plain;
mod search;

pub use calls::{relative, round, round_for_column};
pub use search::{OFFSET_INDEX_PREFIX, WITH_OFFSET, can_repeat, in_query, join_keys};

use self::operand::{as_type, code, is_sqlites_clock, temporal};
use super::is_temporal;
use crate::postgres::Type;
use crate::postgres::emit::{Emitter, Typed};
use crate::postgres::rules::{
    Binary, Call, Coercion, Comparison, Family, FirstRows, Outcome, RowSource, Rows, RowsColumn,
};
use crate::syntax::{Prefix, Span};

pub struct Rules;

impl Family for Rules {
    fn unary(
        &self,
        emitter: &mut Emitter<'_>,
        span: Span,
        prefix: Prefix,
        operand: &Typed,
    ) -> Outcome {
        if prefix != Prefix::Minus || operand.foreign() != Some(Type::Interval) {
            return Ok(None);
        }
        let arguments = [emitter.sql(operand)];
        operand::apply(
            emitter,
            span,
            "pg_interval_negate",
            &arguments,
            Type::Interval,
        )
        .map(Some)
    }

    fn binary(&self, emitter: &mut Emitter<'_>, binary: &Binary) -> Outcome {
        operators::binary(emitter, binary)
    }

    fn compare(&self, emitter: &mut Emitter<'_>, comparison: &Comparison) -> Outcome {
        compare::compare(emitter, comparison)
    }

    fn implied(&self, emitter: &mut Emitter<'_>, comparison: &Comparison) -> Outcome<String> {
        Ok(compare::implied(emitter, comparison))
    }

    fn first_rows(&self, emitter: &mut Emitter<'_>, rows: &FirstRows<'_>) -> Outcome<String> {
        Ok(search::first_rows(emitter, rows))
    }

    fn call(&self, emitter: &mut Emitter<'_>, call: &Call<'_>) -> Outcome {
        calls::call(emitter, call)
    }

    fn keyword(&self, emitter: &mut Emitter<'_>, span: Span, word: &str) -> Outcome {
        calls::clock_type(word)
            .map(|kind| calls::now(emitter, span, kind))
            .transpose()
    }

    fn convert(&self, emitter: &mut Emitter<'_>, value: &Typed, to: Type, _: Coercion) -> Outcome {
        let relabelled = || Typed {
            own: to.into(),
            is_native: false,
            ..value.clone()
        };
        Ok(match (temporal(value), to) {
            (None, Type::Timestamp | Type::TimestampTz)
                if is_sqlites_clock(emitter, value) && !emitter.is_stored() =>
            {
                let sql = format!("pg_time_normal({}, {})", emitter.sql(value), to.code());
                Some(emitter.replace(value.span, sql, to))
            }
            (Some(from), _) if emitter.is_stored() && from != to && is_temporal(to) => {
                plain::convert(emitter, value, from, to)?
            }
            (Some(Type::Timestamp), Type::TimestampTz) if emitter.zone().is_utc() => {
                Some(relabelled())
            }
            (Some(Type::TimestampTz), Type::Timestamp)
                if emitter.zone().is_utc() && !value.is_stored =>
            {
                Some(relabelled())
            }
            _ => None,
        })
    }

    fn rows(&self, emitter: &mut Emitter<'_>, name: &str, arguments: &[Typed]) -> Outcome<Rows> {
        let ("generate_series", [start, stop, step]) = (name, arguments) else {
            return Ok(None);
        };
        if !arguments
            .iter()
            .any(|argument| temporal(argument).is_some())
        {
            return Ok(None);
        }
        let kind = operand::timestamp_type([start, stop]);
        let (start, stop) = (
            as_type(emitter, start, kind)?,
            as_type(emitter, stop, kind)?,
        );
        let step = as_type(emitter, step, Type::Interval)?;
        emitter.require_direct(start.span.to(step.span))?;
        let (list, zone) = (emitter.list([&start, &stop, &step]), emitter.zone_literal());
        Ok(Some(Rows {
            source: RowSource::Elements(format!("pg_time_series({list}, {}, {zone})", code(kind))),
            columns: vec![RowsColumn {
                name: None,
                kind: Some(kind),
                sql: Box::new(|value, _| value.to_owned()),
            }],
        }))
    }

    fn canonical(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome<String> {
        compare::canonical(emitter, value)
    }

    fn sort_key(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome<String> {
        match temporal(value) {
            Some(kind) if !emitter.is_stored() && (value.is_stored || kind == Type::Interval) => {
                Ok(Some(compare::key(emitter, value, kind)))
            }
            _ => compare::canonical(emitter, value),
        }
    }
}
