//! The syntax tree.

use std::borrow::Cow;

use super::Parser;
use crate::Token;

/// A range of bytes in the statement.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    pub start: usize,
    pub end: usize,
}

impl Span {
    /// From the start of this to the end of `last`.
    pub fn to(self, last: Span) -> Span {
        Span {
            end: last.end,
            ..self
        }
    }
}

impl From<Token<'_>> for Span {
    fn from(token: Token<'_>) -> Self {
        Self {
            start: token.start,
            end: token.end(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Name<'a>(pub Token<'a>);

impl<'a> Name<'a> {
    pub fn span(self) -> Span {
        self.0.into()
    }

    pub fn text(self) -> Cow<'a, str> {
        self.0.unquoted()
    }

    /// The form in which SQLite compares names.
    pub fn folded(self) -> String {
        self.text().to_ascii_lowercase()
    }
}

/// The name of a table or a function, perhaps after its schema's.
#[derive(Clone, Copy, Debug)]
pub struct Path<'a> {
    pub span: Span,
    pub schema: Option<Name<'a>>,
    pub name: Name<'a>,
}

pub struct Expr<'a> {
    pub span: Span,
    pub kind: ExprKind<'a>,
}

pub enum ExprKind<'a> {
    Null,
    Number,
    String(Cow<'a, str>),
    Blob,
    Parameter(usize),
    Default,
    Column(Box<ColumnRef<'a>>),
    Parenthesized(Box<Expr<'a>>),
    Row(Vec<Expr<'a>>),
    Unary(Prefix, Box<Expr<'a>>),
    Binary(Box<Binary<'a>>),
    Quantified(Box<Quantified<'a>>),
    Between(Box<Between<'a>>),
    In(Box<In<'a>>),
    /// `ISNULL`, `NOTNULL` or `NOT NULL`.
    NullTest(Box<Expr<'a>>),
    Cast(Box<Cast<'a>>),
    Collate(Box<Expr<'a>>, Box<Path<'a>>),
    Case(Box<Case<'a>>),
    Exists(Box<Query<'a>>),
    Subquery(Box<Query<'a>>),
    Call(Box<Call<'a>>),
    Array(Vec<Expr<'a>>),
    ArrayQuery(Box<Query<'a>>),
    Subscript(Box<Expr<'a>>, Box<Expr<'a>>),
    /// `(record).name`.
    Field(Box<Expr<'a>>, Name<'a>),
    /// A trigger's `RAISE`, with its message.
    Raise(Option<Box<Expr<'a>>>),
}

impl Expr<'_> {
    pub fn without_brackets(&self) -> &Self {
        let mut expression = self;
        while let ExprKind::Parenthesized(inner) = &expression.kind {
            expression = inner;
        }
        expression
    }
}

pub struct ColumnRef<'a> {
    pub table: Option<Path<'a>>,
    /// `None` in `t.*`.
    pub name: Option<Name<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefix {
    Not,
    Minus,
    Plus,
    BitNot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Or,
    And,
    Equal,
    NotEqual,
    /// Also `IS NOT DISTINCT FROM`.
    Is,
    IsNot,
    Less,
    LessOrEqual,
    Greater,
    GreaterOrEqual,
    BitAnd,
    BitOr,
    ShiftLeft,
    ShiftRight,
    Add,
    Subtract,
    Multiply,
    Divide,
    Modulo,
    Concat,
    /// `->`
    Arrow,
    /// `->>`
    ArrowText,
    Like,
    Glob,
    Regexp,
    Match,
    // Only PostgreSQL has the rest.
    ILike,
    Similar,
    /// `~~`, which is PostgreSQL's `LIKE`.
    CaseLike,
    /// `~`
    Regex,
    /// `~*`
    IRegex,
    Power,
    /// `#`
    BitXor,
    /// `#>`
    Path,
    /// `#>>`
    PathText,
    /// `#-`
    DeletePath,
    /// `@>`
    Contains,
    /// `<@`
    ContainedBy,
    /// `&&`
    Overlaps,
    /// `?`
    HasKey,
    /// `?|`
    HasAnyKey,
    /// `?&`
    HasAllKeys,
}

/// Each operator with its usual spelling.
pub(super) const SPELLINGS: [(&str, Operator); 42] = {
    use Operator::*;
    [
        ("OR", Or),
        ("AND", And),
        ("=", Equal),
        ("<>", NotEqual),
        ("IS", Is),
        ("IS NOT", IsNot),
        ("<", Less),
        ("<=", LessOrEqual),
        (">", Greater),
        (">=", GreaterOrEqual),
        ("&", BitAnd),
        ("|", BitOr),
        ("<<", ShiftLeft),
        (">>", ShiftRight),
        ("+", Add),
        ("-", Subtract),
        ("*", Multiply),
        ("/", Divide),
        ("%", Modulo),
        ("||", Concat),
        ("->", Arrow),
        ("->>", ArrowText),
        ("LIKE", Like),
        ("GLOB", Glob),
        ("REGEXP", Regexp),
        ("MATCH", Match),
        ("ILIKE", ILike),
        ("SIMILAR TO", Similar),
        ("~~", CaseLike),
        ("~", Regex),
        ("~*", IRegex),
        ("^", Power),
        ("#", BitXor),
        ("#>", Path),
        ("#>>", PathText),
        ("#-", DeletePath),
        ("@>", Contains),
        ("<@", ContainedBy),
        ("&&", Overlaps),
        ("?", HasKey),
        ("?|", HasAnyKey),
        ("?&", HasAllKeys),
    ]
};

impl Operator {
    pub fn spelling(self) -> &'static str {
        SPELLINGS[self as usize].0
    }

    pub fn is_in_sqlite(self) -> bool {
        self as usize <= Self::Match as usize
    }

    pub fn is_comparison(self) -> bool {
        (Self::Equal as usize..=Self::GreaterOrEqual as usize).contains(&(self as usize))
    }

    pub fn is_arithmetic(self) -> bool {
        (Self::Add as usize..=Self::Modulo as usize).contains(&(self as usize))
    }

    pub fn matches_pattern(self) -> bool {
        (Self::Like as usize..=Self::IRegex as usize).contains(&(self as usize))
    }

    /// The comparison that means the same once its operands have changed places.
    pub fn mirrored(self) -> Self {
        match self {
            Self::Less => Self::Greater,
            Self::LessOrEqual => Self::GreaterOrEqual,
            Self::Greater => Self::Less,
            Self::GreaterOrEqual => Self::LessOrEqual,
            other => other,
        }
    }
}

pub struct Binary<'a> {
    pub left: Expr<'a>,
    pub operator: Operator,
    /// `NOT LIKE`, `!~` and the like.
    pub is_negated: bool,
    pub right: Expr<'a>,
    pub escape: Option<Expr<'a>>,
}

/// `left operator ANY (set)`, or the same with `ALL`.
pub struct Quantified<'a> {
    pub left: Expr<'a>,
    pub operator: Operator,
    pub is_negated: bool,
    pub is_all: bool,
    /// An array or a subquery.
    pub set: Expr<'a>,
}

pub struct Between<'a> {
    pub subject: Expr<'a>,
    pub is_negated: bool,
    pub low: Expr<'a>,
    pub high: Expr<'a>,
}

pub struct In<'a> {
    pub subject: Expr<'a>,
    pub is_negated: bool,
    pub set: Set<'a>,
}

pub enum Set<'a> {
    List(Vec<Expr<'a>>),
    Query(Box<Query<'a>>),
    Table(Path<'a>, Vec<Expr<'a>>),
}

pub struct Cast<'a> {
    pub operand: Expr<'a>,
    pub target: TypeName,
    /// The spelling is `CAST(… AS …)`, which SQLite has too.
    pub is_call: bool,
}

pub struct TypeName {
    pub span: Span,
    /// The words in lower case, with one space between them.
    pub name: String,
    pub sizes: Vec<i64>,
    pub is_array: bool,
}

pub struct Case<'a> {
    pub subject: Option<Expr<'a>>,
    pub branches: Vec<(Expr<'a>, Expr<'a>)>,
    pub otherwise: Option<Expr<'a>>,
}

pub struct Call<'a> {
    /// The name in lower case, without a schema. A spelling with keywords has the name of the function that it
    /// stands for, and that function's arguments: `x AT TIME ZONE z` is `timezone(z, x)`.
    pub name: String,
    pub form: CallForm,
    pub arguments: Vec<Expr<'a>>,
    /// The names in `name => value`, which belong to the last arguments.
    pub argument_names: Vec<Name<'a>>,
    pub is_distinct: bool,
    pub order: Vec<OrderTerm<'a>>,
    pub filter: Option<Expr<'a>>,
    pub window: Option<Window<'a>>,
    /// The `FILTER` and `OVER` clauses.
    pub tail: Option<Span>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallForm {
    Plain,
    /// The argument is `*`.
    Star,
    /// The call has keywords or named arguments, or no brackets.
    Special,
}

#[derive(Default)]
pub struct Window<'a> {
    pub partition: Vec<Expr<'a>>,
    pub order: Vec<OrderTerm<'a>>,
    pub is_range: bool,
    /// The distances in `PRECEDING` and `FOLLOWING`.
    pub distances: Vec<Expr<'a>>,
}

pub struct OrderTerm<'a> {
    /// The span includes the direction.
    pub span: Span,
    pub key: Expr<'a>,
    pub is_descending: bool,
}

pub struct Query<'a> {
    pub span: Span,
    pub with: Vec<CommonTable<'a>>,
    /// There are several in a `UNION`, an `INTERSECT` or an `EXCEPT`.
    pub arms: Vec<Arm<'a>>,
    /// Some arms are joined by another operator than `UNION ALL`.
    pub removes_duplicates: bool,
    /// An `INTERSECT` follows another operator. PostgreSQL applies it first, and SQLite goes from left to right.
    pub has_late_intersect: bool,
    pub order: Vec<OrderTerm<'a>>,
    pub limit: Option<Box<Limit<'a>>>,
}

pub struct CommonTable<'a> {
    pub name: Name<'a>,
    pub columns: Vec<Name<'a>>,
    pub query: Query<'a>,
}

pub struct Arm<'a> {
    pub span: Span,
    pub kind: ArmKind<'a>,
}

pub enum ArmKind<'a> {
    Select(Box<Select<'a>>),
    Values(Rows<'a>),
    /// A query in brackets.
    Nested(Box<Query<'a>>),
}

/// A dump can have millions of rows in one statement, so only the first are kept, and the rest are read again.
pub struct Rows<'a> {
    pub first: Vec<Expr<'a>>,
    /// A parser at the comma before the next row.
    pub rest: Option<Box<Parser<'a>>>,
}

pub struct Select<'a> {
    pub is_distinct: bool,
    pub distinct_on: Vec<Expr<'a>>,
    pub results: Vec<ResultColumn<'a>>,
    pub from: Option<Tables<'a>>,
    pub condition: Option<Expr<'a>>,
    pub groups: Vec<Expr<'a>>,
    pub having: Option<Expr<'a>>,
    pub windows: Vec<Window<'a>>,
}

pub struct ResultColumn<'a> {
    pub span: Span,
    /// A `*` is a column with no name.
    pub value: Expr<'a>,
    pub alias: Option<Name<'a>>,
}

pub struct Limit<'a> {
    pub span: Span,
    pub count: Option<Expr<'a>>,
    pub offset: Option<Expr<'a>>,
    pub is_in_sqlite: bool,
}

/// A `FROM` clause.
pub struct Tables<'a> {
    pub span: Span,
    pub joins: Vec<Join<'a>>,
}

pub struct Join<'a> {
    pub table: Table<'a>,
    /// Where the word `NATURAL` is.
    pub natural: Option<Span>,
    /// Whether it is an outer join that keeps the rows of that side which have no partner.
    pub keeps_left: bool,
    pub keeps_right: bool,
    pub using: Vec<Name<'a>>,
    /// Where its last token ends.
    pub end: usize,
    pub condition: Option<Expr<'a>>,
}

pub struct Table<'a> {
    /// The span includes the alias.
    pub span: Span,
    pub kind: TableKind<'a>,
    pub alias: Option<Name<'a>>,
    pub column_names: Vec<Name<'a>>,
}

pub enum TableKind<'a> {
    Named(Path<'a>),
    Function {
        path: Path<'a>,
        arguments: Vec<Expr<'a>>,
        has_ordinality: bool,
    },
    Query {
        query: Box<Query<'a>>,
        is_lateral: bool,
    },
    Nested(Tables<'a>),
}

pub enum Statement<'a> {
    Query(Query<'a>),
    Change(Box<Change<'a>>),
}

/// An `INSERT`, an `UPDATE` or a `DELETE`.
pub struct Change<'a> {
    pub with: Vec<CommonTable<'a>>,
    pub table: Path<'a>,
    pub alias: Option<Name<'a>>,
    pub action: Action<'a>,
    pub returning: Vec<ResultColumn<'a>>,
}

pub enum Action<'a> {
    Insert {
        columns: Vec<Name<'a>>,
        /// `OVERRIDING SYSTEM VALUE`.
        overrides_identity: bool,
        /// `None` for `DEFAULT VALUES`.
        rows: Option<Query<'a>>,
        upserts: Vec<Upsert<'a>>,
    },
    Update {
        assignments: Vec<Assignment<'a>>,
        from: Option<Tables<'a>>,
        condition: Option<Expr<'a>>,
    },
    Delete {
        /// The span starts at the keyword.
        using: Option<(Span, Tables<'a>)>,
        condition: Option<Expr<'a>>,
    },
}

pub struct Assignment<'a> {
    pub columns: Vec<Name<'a>>,
    pub value: Expr<'a>,
}

#[derive(Default)]
pub struct Upsert<'a> {
    /// The terms and the condition of the index that may conflict.
    pub index: Vec<Expr<'a>>,
    /// `ON CONSTRAINT name`.
    pub constraint: Option<(Span, Name<'a>)>,
    pub assignments: Vec<Assignment<'a>>,
    pub condition: Option<Expr<'a>>,
}

/// `FOR UPDATE` or one of its weaker forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowLocks {
    Wait,
    NoWait,
    SkipLocked,
}
