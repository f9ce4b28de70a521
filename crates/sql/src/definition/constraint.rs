//! What a table or one of its columns declares after its name and type.

use super::Span;
use super::cursor::{Cursor, Name, QualifiedName};
use crate::{Kind, Result};

/// A constraint in SQLite's wide sense, which includes a column's default and collation.
#[derive(Clone, Debug)]
pub struct Constraint<'a> {
    /// The name after `CONSTRAINT`. [`Table::constraint_names`](super::Table::constraint_names) names the others too.
    pub name: Option<Name<'a>>,
    /// The position of the column that it is written on, if it is not a table constraint.
    pub column: Option<usize>,
    pub rule: Rule<'a>,
    /// All of it, with its name.
    pub span: Span,
    /// Where the rule starts, after the name.
    pub rule_start: usize,
}

#[derive(Clone, Debug)]
pub enum Rule<'a> {
    PrimaryKey(Key<'a>),
    Unique(Key<'a>),
    /// The expression, without the brackets.
    Check(Span),
    ForeignKey(Box<ForeignKey<'a>>),
    NotNull,
    Null,
    /// The value, with its brackets if it has any.
    Default(Span),
    Collate(QualifiedName<'a>),
    Generated {
        /// Without the brackets.
        expression: Span,
        stored: bool,
    },
    /// PostgreSQL's `GENERATED … AS IDENTITY`, which is never stored.
    Identity {
        always: bool,
        options: Option<Span>,
    },
    /// A name with no rule after it, or `DEFERRABLE` apart from a foreign key.
    Other,
}

#[derive(Clone, Debug)]
pub struct Key<'a> {
    /// A key that is written on a column has one term, which is that column's name.
    pub terms: Vec<Term<'a>>,
    pub autoincrement: bool,
    /// All of `ON CONFLICT …`.
    pub on_conflict: Option<Span>,
    /// PostgreSQL's clauses, such as `NULLS DISTINCT` and `INCLUDE (…)`.
    pub options: Vec<Span>,
}

/// One column or expression of a key or an index.
#[derive(Clone, Debug)]
pub struct Term<'a> {
    /// Without the collation and the order.
    pub expression: Span,
    /// The name, if the expression is nothing else.
    pub column: Option<Name<'a>>,
    pub collation: Option<Name<'a>>,
    pub descending: bool,
    /// PostgreSQL's `NULLS FIRST` or `NULLS LAST`.
    pub nulls: Option<Span>,
}

#[derive(Clone, Debug)]
pub struct ForeignKey<'a> {
    pub columns: Vec<Name<'a>>,
    pub parent: QualifiedName<'a>,
    /// Empty if the key refers to the parent's primary key.
    pub parent_columns: Vec<Name<'a>>,
    pub on_delete: Action,
    pub on_update: Action,
    /// The word after `MATCH`, which SQLite ignores.
    pub matching: Option<Name<'a>>,
    pub deferrable: bool,
    pub initially_deferred: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    NoAction,
    Restrict,
    Cascade,
    SetNull,
    SetDefault,
}

impl<'a> Constraint<'a> {
    /// The columns of a key or a foreign key.
    pub fn key_columns(&self) -> Vec<&Name<'a>> {
        match &self.rule {
            Rule::PrimaryKey(key) | Rule::Unique(key) => {
                (key.terms.iter().filter_map(|term| term.column.as_ref())).collect()
            }
            Rule::ForeignKey(key) => key.columns.iter().collect(),
            _ => Vec::new(),
        }
    }

    pub(super) fn starts_on_table(cursor: &Cursor<'_>) -> bool {
        cursor.sees(&["CONSTRAINT", "PRIMARY", "UNIQUE", "CHECK", "FOREIGN"])
    }

    pub(super) fn starts_on_column(cursor: &Cursor<'_>) -> bool {
        const WORDS: [&str; 11] = [
            "NOT",
            "NULL",
            "PRIMARY",
            "DEFAULT",
            "UNIQUE",
            "REFERENCES",
            "CHECK",
            "CONSTRAINT",
            "COLLATE",
            "AS",
            "DEFERRABLE",
        ];
        cursor.sees(&WORDS)
            || cursor.sees_all(&["GENERATED", "ALWAYS", "AS"])
            || cursor.sees_all(&["GENERATED", "BY", "DEFAULT", "AS"])
    }

    /// Reads a constraint of the table, or of the column with this position and name.
    pub(super) fn read(
        cursor: &mut Cursor<'a>,
        column: Option<(usize, &Name<'a>)>,
    ) -> Result<Self> {
        let start = cursor.offset();
        let name = (cursor.take_word("CONSTRAINT").then(|| cursor.name())).transpose()?;
        let rule_start = cursor.offset();
        let rule = match column {
            _ if name.is_some()
                && (cursor.is_at_end() || cursor.sees(&[",", ")", "CONSTRAINT"])) =>
            {
                Rule::Other
            }
            Some((_, name)) => column_rule(cursor, name)?,
            None => table_rule(cursor)?,
        };
        Ok(Self {
            name,
            column: column.map(|(position, _)| position),
            rule,
            span: cursor.since(start),
            rule_start: rule_start.min(cursor.position()),
        })
    }
}

/// The clauses that PostgreSQL allows on a key or an index.
pub(super) fn key_options(cursor: &mut Cursor<'_>) -> Result<Vec<Span>> {
    const PHRASES: [&[&str]; 4] = [
        &["NULLS", "DISTINCT"],
        &["NULLS", "NOT", "DISTINCT"],
        &["TABLESPACE", "pg_default"],
        &["USING", "INDEX", "TABLESPACE", "pg_default"],
    ];
    let mut options = Vec::new();
    loop {
        let start = cursor.offset();
        if cursor.take_word("INCLUDE") || cursor.take_word("WITH") {
            cursor.bracketed()?;
        } else if !PHRASES.iter().any(|phrase| cursor.takes(phrase)) {
            return Ok(options);
        }
        options.push(cursor.since(start));
    }
}

fn column_rule<'a>(cursor: &mut Cursor<'a>, column: &Name<'a>) -> Result<Rule<'a>> {
    let key = |cursor: &mut Cursor<'a>| -> Result<Key<'a>> {
        let options = key_options(cursor)?;
        let term = Term {
            expression: column.span.clone(),
            column: Some(column.clone()),
            collation: None,
            descending: !cursor.take_word("ASC") && cursor.take_word("DESC"),
            nulls: None,
        };
        Ok(Key {
            terms: vec![term],
            options,
            on_conflict: on_conflict(cursor)?,
            autoincrement: cursor.take_word("AUTOINCREMENT"),
        })
    };
    Ok(if cursor.takes(&["NOT", "NULL"]) {
        on_conflict(cursor)?;
        Rule::NotNull
    } else if cursor.take_word("NULL") {
        on_conflict(cursor)?;
        Rule::Null
    } else if cursor.takes(&["PRIMARY", "KEY"]) {
        Rule::PrimaryKey(key(cursor)?)
    } else if cursor.take_word("UNIQUE") {
        Rule::Unique(key(cursor)?)
    } else if cursor.take_word("DEFAULT") {
        Rule::Default(default_value(cursor)?)
    } else if cursor.take_word("CHECK") {
        Rule::Check(cursor.bracketed()?)
    } else if cursor.take_word("COLLATE") {
        Rule::Collate(cursor.qualified_name()?)
    } else if cursor.sees(&["REFERENCES"]) {
        foreign_key(cursor, vec![column.clone()])?
    } else if cursor.sees(&["GENERATED", "AS"]) {
        generated(cursor)?
    } else {
        deferral(cursor).ok_or_else(|| cursor.unexpected())?;
        Rule::Other
    })
}

fn table_rule<'a>(cursor: &mut Cursor<'a>) -> Result<Rule<'a>> {
    let key = |cursor: &mut Cursor<'a>| -> Result<Key<'a>> {
        let mut options = key_options(cursor)?;
        cursor.expect("(")?;
        let terms = cursor.list(Term::read)?;
        let autoincrement = cursor.take_word("AUTOINCREMENT");
        cursor.expect(")")?;
        options.extend(key_options(cursor)?);
        let start = cursor.offset();
        options.extend(deferral(cursor).map(|_| cursor.since(start)));
        Ok(Key {
            options,
            terms,
            autoincrement,
            on_conflict: on_conflict(cursor)?,
        })
    };
    Ok(if cursor.takes(&["PRIMARY", "KEY"]) {
        Rule::PrimaryKey(key(cursor)?)
    } else if cursor.take_word("UNIQUE") {
        Rule::Unique(key(cursor)?)
    } else if cursor.takes(&["FOREIGN", "KEY"]) {
        let columns = cursor.names()?;
        foreign_key(cursor, columns)?
    } else {
        cursor.expect("CHECK")?;
        let expression = cursor.bracketed()?;
        on_conflict(cursor)?;
        Rule::Check(expression)
    })
}

/// SQLite takes one literal or a bracket, and PostgreSQL any expression.
pub(super) fn default_value(cursor: &mut Cursor<'_>) -> Result<Span> {
    let start = cursor.offset();
    let _signed = cursor.take_word("-") || cursor.take_word("+");
    cursor.pass_one()?;
    cursor.pass_until(Constraint::starts_on_column)?;
    Ok(cursor.since(start))
}

pub(super) fn on_conflict(cursor: &mut Cursor<'_>) -> Result<Option<Span>> {
    let Some(words) = cursor.phrase(&["ON", "CONFLICT"]) else {
        return Ok(None);
    };
    Ok(Some(words.start..cursor.name()?.span.end))
}

pub(super) fn generated<'a>(cursor: &mut Cursor<'a>) -> Result<Rule<'a>> {
    let always =
        cursor.takes(&["GENERATED", "ALWAYS"]) || !cursor.takes(&["GENERATED", "BY", "DEFAULT"]);
    cursor.expect("AS")?;
    if cursor.take_word("IDENTITY") {
        let options = (cursor.sees(&["("]).then(|| cursor.bracketed())).transpose()?;
        return Ok(Rule::Identity { always, options });
    }
    let expression = cursor.bracketed()?;
    let stored = !cursor.take_word("VIRTUAL") && cursor.take_word("STORED");
    Ok(Rule::Generated { expression, stored })
}

fn foreign_key<'a>(cursor: &mut Cursor<'a>, columns: Vec<Name<'a>>) -> Result<Rule<'a>> {
    cursor.expect("REFERENCES")?;
    let mut key = ForeignKey {
        columns,
        parent: cursor.qualified_name()?,
        parent_columns: cursor.names()?,
        on_delete: Action::NoAction,
        on_update: Action::NoAction,
        matching: None,
        deferrable: false,
        initially_deferred: false,
    };
    loop {
        if cursor.takes(&["ON", "DELETE"]) {
            key.on_delete = action(cursor)?;
        } else if cursor.takes(&["ON", "UPDATE"]) {
            key.on_update = action(cursor)?;
        } else if cursor.takes(&["ON", "INSERT"]) {
            action(cursor)?;
        } else if cursor.take_word("MATCH") {
            key.matching = Some(cursor.name()?);
        } else {
            (key.deferrable, key.initially_deferred) = deferral(cursor).unwrap_or_default();
            return Ok(Rule::ForeignKey(Box::new(key)));
        }
    }
}

fn action(cursor: &mut Cursor<'_>) -> Result<Action> {
    const ACTIONS: [(&[&str], Action); 5] = [
        (&["CASCADE"], Action::Cascade),
        (&["RESTRICT"], Action::Restrict),
        (&["NO", "ACTION"], Action::NoAction),
        (&["SET", "NULL"], Action::SetNull),
        (&["SET", "DEFAULT"], Action::SetDefault),
    ];
    let found = ACTIONS.iter().find(|(words, _)| cursor.takes(words));
    found
        .map(|entry| entry.1)
        .ok_or_else(|| cursor.unexpected())
}

/// Whether the clause says `DEFERRABLE`, and whether the check is deferred from the start.
pub(super) fn deferral(cursor: &mut Cursor<'_>) -> Option<(bool, bool)> {
    let deferrable = cursor.take_word("DEFERRABLE");
    if !deferrable {
        cursor.phrase(&["NOT", "DEFERRABLE"])?;
    }
    let deferred =
        !cursor.takes(&["INITIALLY", "IMMEDIATE"]) && cursor.takes(&["INITIALLY", "DEFERRED"]);
    Some((deferrable, deferrable && deferred))
}

impl<'a> Term<'a> {
    pub(super) fn read(cursor: &mut Cursor<'a>) -> Result<Self> {
        let (start, mut first) = (cursor.offset(), cursor.clone());
        cursor.pass_one()?;
        // `ASC`, `DESC` and `COLLATE x` belong to the term only at its end: before that they are part of the expression.
        let mut term = loop {
            let (expression, mut ahead) = (cursor.since(start), cursor.clone());
            let collation = (ahead.take_word("COLLATE").then(|| ahead.name())).transpose()?;
            let descending = !ahead.take_word("ASC") && ahead.take_word("DESC");
            let nulls =
                (ahead.phrase(&["NULLS", "FIRST"])).or_else(|| ahead.phrase(&["NULLS", "LAST"]));
            if ahead.sees(&[",", ")", "AUTOINCREMENT"]) {
                *cursor = ahead;
                break Self {
                    expression,
                    column: None,
                    collation,
                    descending,
                    nulls,
                };
            }
            cursor.pass_one()?;
        };
        while first.take_word("(") {}
        if first
            .upcoming()
            .is_some_and(|token| token.kind != Kind::Symbol)
        {
            let name = first.name().ok();
            while first.position() < term.expression.end && first.take_word(")") {}
            term.column = name.filter(|_| first.position() == term.expression.end);
        }
        Ok(term)
    }
}
