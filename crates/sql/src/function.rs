//! SQL functions that are written in Rust. The engine gives them to SQLite.
//!
//! A stored definition cannot call one, because a file must work in any SQLite.

use crate::{Datum, Result, Value};

pub struct Function {
    pub name: &'static str,
    /// The number of arguments, or `None` for any number.
    pub arity: Option<u8>,
    pub body: Body,
}

/// A body depends on its arguments alone, so SQLite may evaluate it once and a replay gets the same result. A client
/// can call it with any values, so it must not panic, and it must refuse to make a result of unbounded size.
#[derive(Clone, Copy)]
pub enum Body {
    /// The result is NULL if any argument is, and the body is then not called.
    Strict(fn(&[Value<'_>]) -> Result<Datum>),
    Scalar(fn(&[Value<'_>]) -> Result<Datum>),
    Aggregate(fn() -> Box<dyn Aggregate>),
    /// An order of texts, for `COLLATE`. It must be a total order on any bytes.
    Collation(fn(&[u8], &[u8]) -> std::cmp::Ordering),
}

/// The state of an aggregate, which is a window function too. Its memory is not counted, so it must stay small.
pub trait Aggregate {
    fn add(&mut self, arguments: &[Value<'_>]) -> Result<()>;

    /// Takes out a row that has left the window's frame.
    fn remove(&mut self, arguments: &[Value<'_>]) -> Result<()>;

    fn result(&self) -> Result<Datum>;
}

impl Function {
    pub const fn strict(
        name: &'static str,
        arity: u8,
        body: fn(&[Value<'_>]) -> Result<Datum>,
    ) -> Self {
        Self {
            name,
            arity: Some(arity),
            body: Body::Strict(body),
        }
    }

    pub const fn collation(
        name: &'static str,
        order: fn(&[u8], &[u8]) -> std::cmp::Ordering,
    ) -> Self {
        Self {
            name,
            arity: None,
            body: Body::Collation(order),
        }
    }

    pub const fn scalar(
        name: &'static str,
        arity: Option<u8>,
        body: fn(&[Value<'_>]) -> Result<Datum>,
    ) -> Self {
        Self {
            name,
            arity,
            body: Body::Scalar(body),
        }
    }
}
