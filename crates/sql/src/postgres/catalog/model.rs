//! The objects of a SQLite schema, as PostgreSQL would know them.

use std::sync::OnceLock;

use super::Table;
use crate::definition::{Action, Event, Timing};
use crate::postgres::Type;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Namespace {
    Temporary,
    Public,
    Catalog,
    Information,
}

impl Namespace {
    /// In the order in which a name is looked for. A user's table hides the catalog's.
    pub const ALL: [Self; 4] = [
        Self::Temporary,
        Self::Public,
        Self::Catalog,
        Self::Information,
    ];

    /// Takes SQLite's names too.
    pub fn named(name: &str) -> Option<Self> {
        match name.to_ascii_lowercase().as_str() {
            "main" => Some(Self::Public),
            "temp" | "pg_temp" => Some(Self::Temporary),
            name => Self::ALL.into_iter().find(|known| known.name() == name),
        }
    }

    pub fn from_oid(oid: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.oid() == oid)
    }

    pub fn name(self) -> &'static str {
        ["pg_temp_1", "public", "pg_catalog", "information_schema"][self as usize]
    }

    pub fn oid(self) -> u32 {
        [13001, 2200, 11, 13000][self as usize]
    }

    pub fn is_system(self) -> bool {
        matches!(self, Self::Catalog | Self::Information)
    }

    pub fn sqlite_name(self) -> &'static str {
        match self {
            Self::Temporary => "temp",
            _ => "main",
        }
    }
}

/// A table, a view, an index or a sequence. Relations refer to each other by their positions in the schema.
pub(super) struct Relation {
    pub oid: u32,
    pub name: String,
    pub namespace: Namespace,
    pub kind: Kind,
    /// Only an ordinary table's definition gives its columns. Those of the others are found when they are first needed.
    pub columns: OnceLock<Vec<Column>>,
    pub constraints: Vec<Constraint>,
    pub indexes: Vec<usize>,
    pub triggers: Vec<Trigger>,
    /// The table is the child or the parent of a foreign key.
    pub has_foreign_keys: bool,
    /// The number of rows that `ANALYZE` last counted.
    pub analyzed_rows: Option<i64>,
    /// Each comment, with the number of its column, or 0 if it is the table's.
    pub comments: Vec<(usize, String)>,
}

pub(super) enum Kind {
    Table {
        without_rowid: bool,
    },
    /// A virtual table, with the shadow tables that hold its rows.
    Virtual {
        module: String,
        shadows: Vec<String>,
    },
    View {
        query: String,
    },
    Index(Index),
    /// Stands for what numbers a table's `INTEGER PRIMARY KEY`. No statement can use it, so `pg_class` leaves it out.
    Sequence,
    System(&'static Table),
}

#[derive(Clone)]
pub(super) struct Column {
    pub name: String,
    pub kind: Type,
    /// The length that a `varchar` is declared with.
    pub length: Option<i64>,
    pub is_not_null: bool,
    pub collation: Option<Collation>,
    pub source: Source,
}

/// Where a column's value comes from if a statement gives none.
#[derive(Clone)]
pub(super) enum Source {
    Nothing,
    Default(String),
    Generated { expression: String, is_stored: bool },
    Identity { sequence: usize, is_always: bool },
}

/// SQLite's collations, less the default one.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Collation {
    NoCase = 13010,
    RightTrim = 13011,
}

pub(super) struct Constraint {
    pub oid: u32,
    pub name: String,
    /// Positions in the table.
    pub columns: Vec<usize>,
    pub rule: Rule,
}

pub(super) enum Rule {
    PrimaryKey { index: usize },
    Unique { index: usize },
    Check(String),
    ForeignKey(Box<ForeignKey>),
}

pub(super) struct ForeignKey {
    pub parent_name: String,
    /// These are empty if the key names no columns and its parent has no primary key.
    pub parent_column_names: Vec<String>,
    /// SQLite lets a key refer to a table, a column or an index that does not exist.
    pub parent: Option<usize>,
    pub parent_columns: Vec<usize>,
    pub parent_index: Option<usize>,
    pub on_update: Action,
    pub on_delete: Action,
    pub is_deferrable: bool,
    pub is_deferred: bool,
}

pub(super) struct Index {
    pub table: usize,
    pub origin: Origin,
    pub terms: Vec<Term>,
    pub predicate: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Origin {
    PrimaryKey,
    UniqueConstraint,
    Statement { is_unique: bool },
}

pub(super) struct Term {
    pub value: Indexed,
    pub collation: Option<Collation>,
    pub is_descending: bool,
}

pub(super) enum Indexed {
    Column(usize),
    Expression(String),
}

pub(super) struct Trigger {
    pub oid: u32,
    pub name: String,
    pub timing: Timing,
    pub event: Event,
    /// The names after `UPDATE OF`.
    pub columns: Vec<String>,
    pub condition: Option<String>,
    pub body: String,
    pub definition: String,
}

impl Relation {
    /// The letter in `pg_class.relkind`.
    pub fn letter(&self) -> &'static str {
        match self.kind {
            Kind::Table { .. } | Kind::Virtual { .. } => "r",
            Kind::System(table) if !table.is_view() => "r",
            Kind::View { .. } | Kind::System(_) => "v",
            Kind::Index(_) => "i",
            Kind::Sequence => "S",
        }
    }

    pub fn is_table(&self) -> bool {
        self.letter() == "r"
    }

    pub fn is_view(&self) -> bool {
        self.letter() == "v"
    }

    pub fn has_rows(&self) -> bool {
        self.is_table() || self.is_view()
    }

    pub fn index(&self) -> Option<&Index> {
        match &self.kind {
            Kind::Index(index) => Some(index),
            _ => None,
        }
    }

    /// The columns of an ordinary table, which alone can have defaults, constraints and indexes.
    pub fn declared_columns(&self) -> &[Column] {
        match self.kind {
            Kind::Table { .. } => self.columns.get().map_or(&[], Vec::as_slice),
            _ => &[],
        }
    }

    /// Whether a statement of this kind can write to the relation. A view needs a trigger for that.
    pub fn accepts(&self, event: Event) -> bool {
        match self.kind {
            Kind::Table { .. } | Kind::Virtual { .. } => true,
            _ => self.triggers.iter().any(|trigger| trigger.event == event),
        }
    }
}

pub(super) fn position_of(columns: &[Column], name: &str) -> Option<usize> {
    (columns.iter()).position(|column| column.name.eq_ignore_ascii_case(name))
}

impl Column {
    /// The port describes a column of no known type as text.
    pub fn new(name: &str, kind: Option<Type>) -> Self {
        Self {
            name: name.to_owned(),
            kind: kind.unwrap_or(Type::Text),
            length: None,
            is_not_null: false,
            collation: None,
            source: Source::Nothing,
        }
    }

    /// Results describe a `varchar` as text, but tools that compare a schema with their models need the declaration.
    pub fn declared(name: &str, declared: &str) -> Self {
        let (words, size) = declared.split_once('(').unwrap_or((declared, ""));
        if Type::from_name(&words.trim().to_ascii_lowercase(), &[]) != Some(Type::Varchar)
            || size.contains('[')
        {
            return Self::new(name, Type::from_declared(declared));
        }
        let length = size.trim_end_matches(')').trim().parse::<u32>().ok();
        Self {
            length: length.map(i64::from),
            ..Self::new(name, Some(Type::Varchar))
        }
    }

    /// The value of `atttypmod`.
    pub fn modifier(&self) -> i64 {
        let of_decimal =
            super::types::digits(self.kind).map(|(precision, scale)| precision << 16 | scale);
        self.length.or(of_decimal).map_or(-1, |size| size + 4)
    }

    pub fn is_identity(&self) -> bool {
        matches!(self.source, Source::Identity { .. })
    }

    /// The letter in `pg_attribute.attidentity`, and the words that it stands for.
    pub fn identity(&self) -> Option<(&'static str, &'static str)> {
        match self.source {
            Source::Identity {
                is_always: true, ..
            } => Some(("a", "ALWAYS")),
            Source::Identity { .. } => Some(("d", "BY DEFAULT")),
            _ => None,
        }
    }

    /// What `pg_attrdef` has for the column.
    pub fn expression(&self) -> Option<&str> {
        match &self.source {
            Source::Default(expression) | Source::Generated { expression, .. } => Some(expression),
            _ => None,
        }
    }
}

impl Collation {
    pub const ALL: [Self; 2] = [Self::NoCase, Self::RightTrim];

    pub fn named(name: &str) -> Option<Self> {
        (Self::ALL.into_iter()).find(|known| known.name().eq_ignore_ascii_case(name))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::NoCase => "nocase",
            Self::RightTrim => "rtrim",
        }
    }
}

impl Constraint {
    pub fn foreign_key(&self) -> Option<&ForeignKey> {
        match &self.rule {
            Rule::ForeignKey(key) => Some(key),
            _ => None,
        }
    }

    pub fn check(&self) -> Option<&str> {
        match &self.rule {
            Rule::Check(expression) => Some(expression),
            _ => None,
        }
    }

    /// The index of a key, or the one that a foreign key refers to.
    pub fn index(&self) -> Option<usize> {
        match &self.rule {
            Rule::PrimaryKey { index } | Rule::Unique { index } => Some(*index),
            Rule::ForeignKey(key) => key.parent_index,
            Rule::Check(_) => None,
        }
    }

    /// The letter in `pg_constraint.contype`, and the kind's name in SQL.
    pub fn kind(&self) -> (&'static str, &'static str) {
        match self.rule {
            Rule::PrimaryKey { .. } => ("p", "PRIMARY KEY"),
            Rule::Unique { .. } => ("u", "UNIQUE"),
            Rule::Check(_) => ("c", "CHECK"),
            Rule::ForeignKey(_) => ("f", "FOREIGN KEY"),
        }
    }
}

/// The letter that `pg_constraint` has for an action, and its name in SQL.
pub(super) fn spell_action(action: Action) -> (&'static str, &'static str) {
    match action {
        Action::NoAction => ("a", "NO ACTION"),
        Action::Restrict => ("r", "RESTRICT"),
        Action::Cascade => ("c", "CASCADE"),
        Action::SetNull => ("n", "SET NULL"),
        Action::SetDefault => ("d", "SET DEFAULT"),
    }
}

impl Index {
    pub fn is_unique(&self) -> bool {
        self.origin != Origin::Statement { is_unique: false }
    }
}

impl Term {
    pub fn column(&self) -> Option<usize> {
        match self.value {
            Indexed::Column(position) => Some(position),
            Indexed::Expression(_) => None,
        }
    }

    pub fn expression(&self) -> Option<&str> {
        match &self.value {
            Indexed::Column(_) => None,
            Indexed::Expression(expression) => Some(expression),
        }
    }
}
