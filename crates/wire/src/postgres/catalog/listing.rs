//! psql's lists: `\l`, `\dn`, `\dt`, `\di`, `\dv` and `\d`, and the search that begins `\d name`.

use dolerite_node::sql::{Kind, Token};
use dolerite_node::{Error, ErrorKind};
use regex_lite::{Regex, RegexBuilder};

use super::SCHEMA;
use super::relation::{self, Relation};
use super::shape::after;
use super::{Rows, query};
use crate::connection::Guarded;

#[derive(Clone, Copy, Debug)]
pub enum Listing {
    Databases,
    Schemas,
    Relations,
}

impl Listing {
    /// The columns go by their headings, which differ among versions of psql and with `+`.
    /// Those that mean nothing here, such as the owner, stay empty.
    pub async fn rows(
        self,
        session: &mut Guarded,
        words: &[Token<'_>],
        headings: &[String],
    ) -> Result<Rows, Error> {
        let names = match self {
            Listing::Relations => return relations(session, words, headings).await,
            Listing::Schemas => {
                let is_wanted = Pattern::on(words, "n.nspname")?.matches_schema(SCHEMA);
                Vec::from_iter(is_wanted.then(|| SCHEMA.to_owned()))
            }
            Listing::Databases => {
                let pattern = Pattern::on(words, "d.datname")?;
                let rows = query(session, "SHOW DATABASES", &[]).await?;
                let names = rows.into_iter().filter_map(|row| row.into_iter().next());
                names.filter(|name| pattern.matches(name)).collect()
            }
        };
        let cell = |name: &str, heading: &str| match heading {
            "Name" => name.to_owned(),
            "Encoding" => "UTF8".to_owned(),
            "Collate" | "Ctype" => "C".to_owned(),
            _ => String::new(),
        };
        let row = |name: &String| headings.iter().map(|heading| cell(name, heading)).collect();
        Ok(names.iter().map(row).collect())
    }
}

async fn relations(
    session: &mut Guarded,
    words: &[Token<'_>],
    headings: &[String],
) -> Result<Rows, Error> {
    let names = Pattern::on(words, "c.relname")?;
    let schemas = Pattern::on(words, "n.nspname")?;
    let kinds: Option<Vec<_>> = after(words, "WHERE c.relkind IN (").map(|list| {
        let list = list.iter().take_while(|word| !word.is(")"));
        list.map(Token::unquoted).collect()
    });
    let hides_system = after(words, "n.nspname <> 'pg_catalog'").is_some();
    let is_wanted = |relation: &Relation| {
        let is_system = relation.table.starts_with("sqlite_");
        names.matches(&relation.name)
            && schemas.matches_schema(&relation.schema)
            && kinds
                .as_ref()
                .is_none_or(|kinds| kinds.iter().any(|kind| kind == relation.kind_letter()))
            && !(hides_system && is_system)
    };
    let cell = |relation: &Relation, heading: &str| match heading {
        "oid" => relation.oid.clone(),
        "Schema" | "nspname" => relation.schema.clone(),
        "Name" | "relname" => relation.name.clone(),
        "Type" => relation.kind.clone(),
        "Table" if relation.kind == "index" => relation.table.clone(),
        "Persistence" if relation.schema == SCHEMA => "permanent".to_owned(),
        "Persistence" => "temporary".to_owned(),
        _ => String::new(),
    };
    let row = |relation: Relation| {
        headings
            .iter()
            .map(|heading| cell(&relation, heading))
            .collect()
    };
    Ok(relation::all(session)
        .await?
        .into_iter()
        .filter(is_wanted)
        .map(row)
        .collect())
}

/// The regular expression that psql makes of a pattern, if the user gave one.
struct Pattern(Option<Regex>);

impl Pattern {
    fn on(words: &[Token<'_>], column: &str) -> Result<Pattern, Error> {
        let expression = match after(words, &format!("{column} OPERATOR(pg_catalog.~)")) {
            Some([prefix, string, ..]) if prefix.is("E") => string.unquoted().replace("\\\\", "\\"),
            Some([string, ..]) if string.kind == Kind::String => string.unquoted().into_owned(),
            _ => return Ok(Pattern(None)),
        };
        // psql folds a pattern to lower case, whereas SQLite keeps a name's case and ignores it.
        match RegexBuilder::new(&expression)
            .case_insensitive(true)
            .build()
        {
            Ok(regex) => Ok(Pattern(Some(regex))),
            Err(error) => Err(Error::new(
                ErrorKind::Invalid,
                format!("invalid pattern: {error}"),
            )),
        }
    }

    fn matches(&self, name: &str) -> bool {
        self.0.as_ref().is_none_or(|regex| regex.is_match(name))
    }

    /// `\dt public.*` is a habit.
    fn matches_schema(&self, schema: &str) -> bool {
        self.matches(schema) || (schema == SCHEMA && self.matches("public"))
    }
}
