//! Tells catalog queries apart by their tokens.

use dolerite_node::sql::{Kind, Token, tokens};

use super::Question::{self, Absent};
use super::listing::Listing;
use super::relation::Detail;

/// A shape is the start of a query, then parts of it in order, with `…` for what lies between.
/// The first that fits counts. Each has a part that SQLite would refuse, or is a whole query.
const SHAPES: &[(&str, Question)] = &[
    (
        r#"SELECT d.datname AS "Name", … FROM pg_catalog.pg_database d"#,
        Question::Listing(Listing::Databases),
    ),
    (
        r#"SELECT n.nspname AS "Name", … FROM pg_catalog.pg_namespace n"#,
        Question::Listing(Listing::Schemas),
    ),
    (
        r#"SELECT n.nspname AS "Schema", c.relname AS "Name", CASE c.relkind … FROM pg_catalog.pg_class c"#,
        Question::Listing(Listing::Relations),
    ),
    (
        "SELECT c.oid, n.nspname, c.relname FROM pg_catalog.pg_class c LEFT JOIN … ORDER BY 2, 3",
        Question::Listing(Listing::Relations),
    ),
    (
        "SELECT c.relchecks, c.relkind, c.relhasindex, … FROM pg_catalog.pg_class c",
        Question::Detail(Detail::Flags),
    ),
    (
        "SELECT a.attname, pg_catalog.format_type(a.atttypid, a.atttypmod), CASE … AS is_key",
        Question::Detail(Detail::IndexColumns),
    ),
    (
        "SELECT a.attname, pg_catalog.format_type(a.atttypid, a.atttypmod), (SELECT … \
         AS attcollation, a.attidentity, a.attgenerated",
        Question::Detail(Detail::Columns),
    ),
    (
        "SELECT c2.relname, i.indisprimary, i.indisunique, i.indisclustered, i.indisvalid, \
         pg_catalog.pg_get_indexdef(",
        Question::Detail(Detail::Indexes),
    ),
    (
        "SELECT i.indisunique, i.indisprimary, i.indisclustered, … FROM pg_catalog.pg_index i",
        Question::Detail(Detail::IndexSummary),
    ),
    (
        "SELECT r.conname, pg_catalog.pg_get_constraintdef(r.oid, true) FROM … r.contype = 'c'",
        Question::Detail(Detail::Checks),
    ),
    (
        "SELECT true AS sametable, conname, pg_catalog.pg_get_constraintdef(",
        Question::Detail(Detail::ForeignKeys),
    ),
    (
        "SELECT conname, conrelid::pg_catalog.regclass AS ontable, … WHERE confrelid IN",
        Question::Detail(Detail::Referrers),
    ),
    (
        "SELECT t.tgname, pg_catalog.pg_get_triggerdef(t.oid, true), t.tgenabled,",
        Question::Detail(Detail::Triggers),
    ),
    (
        "SELECT pg_catalog.pg_get_viewdef( … ::pg_catalog.oid, true)",
        Question::Detail(Detail::ViewText),
    ),
    ("SELECT pol.polname, … FROM pg_catalog.pg_policy", Absent),
    ("SELECT oid, stxrelid::pg_catalog.regclass,", Absent),
    ("SELECT pubname … FROM pg_catalog.pg_publication", Absent),
    ("SELECT r.rulename, … FROM pg_catalog.pg_rewrite", Absent),
    (
        "SELECT c.oid::pg_catalog.regclass … FROM pg_catalog.pg_class c, pg_catalog.pg_inherits",
        Absent,
    ),
    // Named NOT NULL constraints. The columns already say which are not null.
    (
        "SELECT c.conname, a.attname, c.connoinherit, … FROM pg_catalog.pg_constraint",
        Absent,
    ),
    // psycopg 3 and psycopg2 looking for a type. SQLAlchemy has them look for hstore.
    (
        "SELECT typname AS name, oid, typarray AS array_oid, oid::regtype::text AS regtype,",
        Absent,
    ),
    (
        "SELECT t.oid, typarray FROM pg_type t JOIN pg_namespace ns ON typnamespace = ns.oid \
         WHERE typname = 'hstore'",
        Absent,
    ),
    (
        "SELECT relkind FROM pg_catalog.pg_class WHERE oid = $1::pg_catalog.regclass",
        Question::KindOfRelation,
    ),
    (
        "SELECT o.n, p.partstrat, pg_catalog.count(i.inhparent) … c.relname = 'pgbench_accounts'",
        Question::PgbenchPartitions,
    ),
];

pub fn question(words: &[Token<'_>]) -> Option<Question> {
    let fits = |shape: &str| {
        let mut parts = shape.split('…');
        let rest = parts.next().and_then(|start| strip(words, start));
        rest.and_then(|rest| parts.try_fold(rest, after)).is_some()
    };
    let (_, question) = SHAPES.iter().find(|(shape, _)| fits(shape))?;
    Some(question.clone())
}

fn strip<'w, 'a>(words: &'w [Token<'a>], phrase: &str) -> Option<&'w [Token<'a>]> {
    tokens(phrase).try_fold(words, |words, wanted| {
        let (first, rest) = words.split_first()?;
        first.is(wanted.text).then_some(rest)
    })
}

/// The tokens that follow the first occurrence of `phrase`.
pub fn after<'w, 'a>(words: &'w [Token<'a>], phrase: &str) -> Option<&'w [Token<'a>]> {
    (0..words.len()).find_map(|start| strip(&words[start..], phrase))
}

/// Each result column's alias or last name.
pub fn column_names(words: &[Token<'_>]) -> Vec<String> {
    let mut names = Vec::new();
    let (mut name, mut depth) = (None, 0);
    for word in words.iter().skip(1) {
        depth += i32::from(word.is("(")) - i32::from(word.is(")"));
        if depth > 0 {
            continue;
        } else if word.is("FROM") {
            break;
        } else if word.is(",") {
            names.push(name.take());
        } else if matches!(word.kind, Kind::Word | Kind::QuotedName) {
            name = Some(word.unquoted().into_owned());
        }
    }
    names.push(name);
    let or_unnamed = |name: Option<String>| name.unwrap_or_else(|| "?column?".to_owned());
    names.into_iter().map(or_unnamed).collect()
}
