//! The meaning of each operator, call and cast, given the types of its operands.
//!
//! Each family of types is asked in turn. What none of them takes is SQLite's own, unless an operand has a foreign
//! type. Then it is an error, since SQLite would compute on the stored text and give another answer than PostgreSQL.

mod builtin;
mod compare;
mod convert;
mod operators;
mod series;

pub use builtin::{call, is_builtin};
pub use compare::{compare, condition};
pub use convert::{cast, coerce, named_type, store, unify};
pub use operators::{arithmetic, binary, unary};
pub use series::FUNCTIONS;

use super::Type;
use super::emit::{Emitter, Target, Typed};
use crate::syntax::{self, Operator, Prefix, Span};
use crate::{Code, Error, Result};

const FAMILIES: &[&dyn Family] = &[
    &super::catalog::Rules,
    &super::array::Rules,
    &super::json::Rules,
    &super::text::Rules,
    &series::Rules,
    &super::time::rules::Rules,
    &super::decimal::Rules,
    &super::scalar::Rules,
];

/// A family's answer: the result, or `None` if the expression is not one of its own.
pub type Outcome<T = Typed> = Result<Option<T>>;

/// The rules of some related types. The operands have been translated, and a rule replaces the whole expression.
pub trait Family {
    fn unary(&self, _: &mut Emitter<'_>, _: Span, _: Prefix, _operand: &Typed) -> Outcome {
        Ok(None)
    }

    /// Any operator but `AND`, `OR` and the comparisons.
    fn binary(&self, _: &mut Emitter<'_>, _: &Binary) -> Outcome {
        Ok(None)
    }

    /// A comparison with an operand of a foreign type. Its literals and parameters have been given that type.
    fn compare(&self, _: &mut Emitter<'_>, _: &Comparison) -> Outcome {
        Ok(None)
    }

    /// For one column of a comparison of rows, a condition that the comparison implies and an index can serve.
    fn implied(&self, _: &mut Emitter<'_>, _: &Comparison) -> Outcome<String> {
        Ok(None)
    }

    /// A condition that an index can serve, and that holds for the rows which come first by a [`Self::sort_key`].
    fn first_rows(&self, _: &mut Emitter<'_>, _: &FirstRows<'_>) -> Outcome<String> {
        Ok(None)
    }

    /// A value that is tested for truth.
    fn condition(&self, _: &mut Emitter<'_>, _: &Typed) -> Outcome {
        Ok(None)
    }

    fn call(&self, _: &mut Emitter<'_>, _: &Call<'_>) -> Outcome {
        Ok(None)
    }

    /// A keyword that stands for a value, such as `current_date`, given in lower case.
    fn keyword(&self, _: &mut Emitter<'_>, _: Span, _word: &str) -> Outcome {
        Ok(None)
    }

    /// Converts what is no untyped literal or parameter, where there is a better way than to call `pg_cast`.
    fn convert(&self, _: &mut Emitter<'_>, _: &Typed, _to: Type, _: Coercion) -> Outcome {
        Ok(None)
    }

    /// A form that only arrays have.
    fn array(&self, _: &mut Emitter<'_>, _: Span, _: &ArrayForm<'_>) -> Outcome {
        Ok(None)
    }

    /// A function that gives rows, in `FROM` or in a select list.
    fn rows(&self, _: &mut Emitter<'_>, _name: &str, _arguments: &[Typed]) -> Outcome<Rows> {
        Ok(None)
    }

    /// The same value, spelled so that equal values are equal to SQLite. `GROUP BY`, `DISTINCT` and `UNION` need it.
    fn canonical(&self, _: &mut Emitter<'_>, _: &Typed) -> Outcome<String> {
        Ok(None)
    }

    /// SQL that SQLite sorts as PostgreSQL sorts the value.
    fn sort_key(&self, emitter: &mut Emitter<'_>, value: &Typed) -> Outcome<String> {
        self.canonical(emitter, value)
    }

    /// A column of the statement's own result, which nothing will compare or sort.
    fn result(&self, _: &mut Emitter<'_>, _: &Typed) -> Outcome {
        Ok(None)
    }
}

/// The first answer that a family gives.
pub fn ask<T>(
    emitter: &mut Emitter<'_>,
    mut question: impl FnMut(&dyn Family, &mut Emitter<'_>) -> Outcome<T>,
) -> Outcome<T> {
    if emitter.target() == Target::Existing {
        return Ok(None);
    }
    FAMILIES
        .iter()
        .find_map(|family| question(*family, emitter).transpose())
        .transpose()
}

/// Why a value changes its type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Coercion {
    /// An operator or a function needs the type.
    Implicit,
    /// The value is stored in a column of the type.
    Assignment,
    Explicit,
}

pub struct Binary {
    pub span: Span,
    pub operator: Operator,
    pub is_negated: bool,
    pub left: Typed,
    pub right: Typed,
    pub escape: Option<Typed>,
}

pub struct Comparison {
    /// The whole comparison. It is `None` in a `CASE` or a row, where a rule may replace only the operands.
    pub span: Option<Span>,
    pub subject: Typed,
    pub test: Test,
    pub is_negated: bool,
    /// The right operand, the two bounds, the list, or the result column of the subquery.
    pub operands: Vec<Typed>,
}

impl Comparison {
    /// Whether it needs the order of the values, and not only their equality.
    pub fn is_ordering(&self) -> bool {
        match self.test {
            Test::Operator(operator) => operator != operator.mirrored(),
            test => test == Test::Between,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Test {
    Operator(Operator),
    Between,
    InList,
    /// The operand can be read but not replaced. Its spelling is canonical already.
    InQuery(Span),
}

/// A query that wants only its first rows by a column.
pub struct FirstRows<'a> {
    pub key: Typed,
    pub is_descending: bool,
    /// What follows the key in `ORDER BY`.
    pub direction: &'a str,
    /// The SQL of the `FROM` and `WHERE` clauses.
    pub source: String,
    /// The SQL of the number of rows.
    pub count: &'a str,
    pub may_be_null: bool,
}

pub struct Call<'a> {
    pub span: Span,
    pub arguments: Vec<Typed>,
    pub syntax: &'a syntax::Call<'a>,
}

impl Call<'_> {
    pub fn name(&self) -> &str {
        &self.syntax.name
    }

    /// A call of `function` with these `arguments`, and with this call's `DISTINCT`, `ORDER BY`, `FILTER` and `OVER`.
    pub fn aggregate(&self, emitter: &Emitter<'_>, function: &str, arguments: &str) -> String {
        let call = self.syntax;
        let distinct = if call.is_distinct { "DISTINCT " } else { "" };
        let order = match (call.order.first(), call.order.last()) {
            (Some(first), Some(last)) => {
                format!(" ORDER BY {}", emitter.text(first.span.to(last.span)))
            }
            _ => String::new(),
        };
        let tail = call
            .tail
            .map_or(String::new(), |tail| format!(" {}", emitter.text(tail)));
        format!("{function}({distinct}{arguments}{order}){tail}")
    }

    /// The error for arguments that the function does not take.
    pub fn undefined(&self) -> Error {
        let types = Vec::from_iter(self.arguments.iter().map(describe)).join(", ");
        let message = format!("function {}({types}) does not exist", self.name());
        Error::new(Code::UndefinedFunction, message).at(self.span.start)
    }
}

pub enum ArrayForm<'a> {
    /// `ARRAY[…]`, whose elements have been given one type.
    List(&'a [Typed], Option<Type>),
    /// `ARRAY(query)`, with the query's span and its one column.
    Query(Span, &'a Typed),
    /// An array and an index.
    Subscript(&'a Typed, &'a Typed),
    /// `left operator ANY (set)`. If `set` is a subquery, it is typed as the query's one column.
    Quantified {
        syntax: &'a syntax::Quantified<'a>,
        left: &'a Typed,
        set: &'a Typed,
    },
}

/// The rows of a set-returning function.
pub struct Rows {
    pub source: RowSource,
    pub columns: Vec<RowsColumn>,
}

pub enum RowSource {
    /// There is a row for each element of this JSON array, whose SQL may use the tables to the function's left.
    Elements(String),
    /// A query with the columns `key`, counted from 0, and `value`. It cannot use the tables to its left.
    Query(String),
}

pub struct RowsColumn {
    /// A function's only column may have no name, and then takes the alias or the function's name.
    pub name: Option<&'static str>,
    pub kind: Option<Type>,
    /// Gives the column's SQL from the SQL of the row's element and of its index, as `json_each` gives those.
    pub sql: Box<ColumnSql>,
}

pub type ColumnSql = dyn Fn(&str, &str) -> String;

/// A value's type, for a message.
pub fn describe(value: &Typed) -> String {
    value
        .kind()
        .map_or("unknown".to_owned(), |kind| kind.to_string())
}

pub fn undefined_operator(span: Span, left: &Typed, operator: &str, right: &Typed) -> Error {
    let message = format!(
        "operator does not exist: {} {operator} {}",
        describe(left),
        describe(right)
    );
    Error::new(Code::UndefinedFunction, message)
        .with_hint("Add a cast to one side.")
        .at(span.start)
}
