//! What the binder knows of an expression.

use std::sync::Arc;

use crate::postgres::{Digits, Type};
use crate::syntax::Span;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Inferred {
    /// No value but NULL, which fits every type.
    #[default]
    Null,
    Known(Type),
    Unknown,
    /// Values that may not share a type.
    Mixed,
}

impl From<Option<Type>> for Inferred {
    fn from(known: Option<Type>) -> Self {
        known.map_or(Self::Unknown, Self::Known)
    }
}

impl From<Type> for Inferred {
    fn from(known: Type) -> Self {
        Self::Known(known)
    }
}

impl Inferred {
    pub fn known(self) -> Option<Type> {
        match self {
            Self::Known(known) => Some(known),
            _ => None,
        }
    }

    /// The type that holds the values of both.
    pub fn or(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Null, either) | (either, Self::Null) => either,
            (Self::Known(a), Self::Known(b)) => common_type(a, b).map_or(Self::Mixed, Self::Known),
            _ => Self::Mixed,
        }
    }
}

/// The type that holds the values of both, if there is one.
pub fn common_type(a: Type, b: Type) -> Option<Type> {
    use Type::*;
    let is_number = |kind: Type| kind.is_number() || kind == Bool;
    let is_oid = |kind: Type| kind.is_integer() || kind.is_reference();
    Some(match (a, b) {
        _ if a == b => a,
        (Decimal(a), Decimal(b)) => Decimal(Digits {
            precision: None,
            scale: a.scale.filter(|_| a.scale == b.scale),
        }),
        (Decimal(_), other) | (other, Decimal(_)) if other.is_float() => Float8,
        (Decimal(_), other) | (other, Decimal(_)) if is_number(other) => Type::DECIMAL,
        (Numeric, other) | (other, Numeric) if is_number(other) => Numeric,
        _ if is_number(a) && is_number(b) && (a.is_float() || b.is_float()) => Float8,
        (Int2, Int4) | (Int4, Int2) => Int4,
        _ if is_number(a) && is_number(b) => Int8,
        _ if a.is_text() && b.is_text() => Text,
        _ if is_oid(a) && is_oid(b) => Oid,
        (TimestampTz, other) | (other, TimestampTz) if other.is_moment() => TimestampTz,
        _ if a.is_moment() && b.is_moment() => Timestamp,
        _ if a.is_json() && b.is_json() => Json,
        (Array(a), Array(b)) => common_type(*a, *b)?.array(),
        _ => return None,
    })
}

/// The best place that a column has in an index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Indexed {
    No,
    /// It follows other columns, or its index lacks some rows or has another collation.
    Later,
    First,
}

/// A column of a stored table.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredColumn {
    pub database: Arc<str>,
    pub table: Arc<str>,
    pub name: String,
    pub is_not_null: bool,
    /// The decimals of a second that a declaration such as `timestamp(3)` allows.
    pub precision: Option<u8>,
    /// It is looked up only for tables with a column of a foreign type.
    pub indexed: Indexed,
    /// A partial index holds the timestamps that are spelled with an offset from UTC.
    pub has_offset_index: bool,
    /// Whether the `WHERE` of a partial index names the column. It is looked up as `indexed` is.
    pub is_in_index_condition: bool,
    /// Whether a foreign key starts from the column. It is looked up only for tables with a `uuid`.
    pub is_foreign_key: bool,
    /// For a JSON column, the string literals in its table's indexes, which name the parts that are indexed.
    pub index_strings: Vec<String>,
    /// The SQL of the default.
    pub default: Option<String>,
    /// The column is `GENERATED ALWAYS AS IDENTITY`, so a statement may not give it a value.
    pub is_always_identity: bool,
    /// The column is stored with the type `SERIAL`, which to SQLite is only a name, so it gets no ids.
    pub is_idle_serial: bool,
}

/// A column of a whole row or of a record, with the SQL that gives it.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub name: String,
    pub sql: String,
    pub value: Typed,
}

/// How SQLite's own functions would reach a part of a JSON value.
#[derive(Clone, Debug, PartialEq)]
pub struct Extraction {
    /// The SQL of the whole value.
    pub document: String,
    /// A path such as `$."a"[0]`.
    pub path: String,
    /// The SQL with SQLite's `->` and `->>`.
    pub native: String,
    /// The SQL with this crate's functions, which give PostgreSQL's answer.
    pub exact: String,
    /// The column that has the value.
    pub column: Option<Arc<StoredColumn>>,
    pub is_searched: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Origin {
    #[default]
    Computed,
    /// A string literal with no cast. It has no type until its use gives it one.
    String(Arc<str>),
    /// A number as it was written, with its sign.
    Number(Arc<str>),
    /// A number that SQLite computes in floating point, and PostgreSQL exactly. It has the SQL of the exact value, if
    /// its own SQL does not give that.
    Exact(Option<Arc<str>>),
    /// A parameter, by its number.
    Parameter(usize),
    /// A parameter that stands for a string literal, and is converted as that would be.
    LiftedString(usize),
    /// A table's column, perhaps seen through views and subqueries.
    Column(Arc<StoredColumn>),
    /// A part of a JSON value, at a constant path.
    Extracted(Arc<Extraction>),
    /// A table's name in place of a value. It has no SQL of its own, so only a rule can use it. The flag is
    /// set if an outer join may have found no row.
    Row(Arc<[Member]>, bool),
    /// A set-returning function's row, held as a JSON object. Each member's SQL is its key.
    Record(Arc<[Member]>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Typed {
    pub span: Span,
    /// The type of its values, leaving aside those that come from `parameters`.
    pub own: Inferred,
    pub origin: Origin,
    /// The parameters of no known type that can be its value unchanged, as in `coalesce($1, $2)`. Whatever the
    /// expression is stored in or compared with tells their type.
    pub parameters: Vec<usize>,
    /// The value is one of SQLite's own, and is only described as `own`. A comparison is described as a boolean and
    /// a `BLOB` as a `bytea`, but operators on them keep SQLite's meaning.
    pub is_native: bool,
    /// The value comes from a table unchanged, so another program may have spelled it in any way.
    pub is_stored: bool,
    /// The value is a column in the `WHERE` or `ON` of its own table, where an index can find its rows.
    pub is_searched: bool,
    /// The value is a column of a view or a subquery, whose rows may have no index.
    pub is_from_query: bool,
    /// The value is the text that `->>` gives, in place of which SQLite may have given a number.
    pub is_json_text: bool,
    /// The value depends on a column, so it is no constant.
    pub has_columns: bool,
}

impl Typed {
    pub fn new(span: Span, own: impl Into<Inferred>) -> Self {
        Self {
            span,
            own: own.into(),
            ..Self::default()
        }
    }

    /// A value that SQLite computes by its own rules.
    pub fn native(span: Span, own: impl Into<Inferred>) -> Self {
        Self {
            is_native: true,
            ..Self::new(span, own)
        }
    }

    /// Its type, unless it is a literal or a parameter whose use has yet to give it one.
    pub fn kind(&self) -> Option<Type> {
        self.own.known().filter(|_| !self.is_untyped())
    }

    /// Its type, if that is one to which PostgreSQL's rules apply.
    pub fn foreign(&self) -> Option<Type> {
        self.own
            .known()
            .filter(|kind| kind.is_foreign() && !self.is_native)
    }

    /// Whether it is a string literal or a parameter that takes its type from its use.
    pub fn is_untyped(&self) -> bool {
        match self.origin {
            Origin::String(_) | Origin::LiftedString(_) => true,
            Origin::Parameter(_) => self.own == Inferred::Null,
            _ => false,
        }
    }

    pub fn is_null(&self) -> bool {
        self.own == Inferred::Null && self.parameters.is_empty()
    }

    pub fn string(&self) -> Option<&str> {
        match &self.origin {
            Origin::String(text) => Some(text),
            _ => None,
        }
    }

    pub fn number(&self) -> Option<&str> {
        match &self.origin {
            Origin::Number(digits) => Some(digits),
            _ => None,
        }
    }

    pub fn column(&self) -> Option<&StoredColumn> {
        match &self.origin {
            Origin::Column(column) => Some(column),
            _ => None,
        }
    }

    /// The same value as a query around it sees it, where a literal or a parameter is no longer in reach.
    pub fn as_column(&self) -> Self {
        let origin = match &self.origin {
            kept @ (Origin::Column(_) | Origin::Record(_)) => kept.clone(),
            Origin::Number(_) | Origin::Exact(None) if self.own == Type::Float8.into() => {
                Origin::Exact(None)
            }
            _ => Origin::Computed,
        };
        Self {
            span: Span::default(),
            origin,
            is_searched: false,
            is_from_query: true,
            has_columns: true,
            ..self.clone()
        }
    }

    /// An expression whose value is that of one of `choices`.
    pub fn any_of<'a>(span: Span, choices: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut union = Self::native(span, Inferred::Null);
        for choice in choices {
            union.own = union.own.or(choice.own);
            union.is_native &= choice.foreign().is_none();
            union.is_stored |= choice.is_stored;
            union.is_json_text |= choice.is_json_text;
            union.has_columns |= choice.has_columns;
            union.parameters.extend(&choice.parameters);
        }
        union.parameters.sort_unstable();
        union.parameters.dedup();
        union
    }
}
