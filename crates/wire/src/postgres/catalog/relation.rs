//! The parts of psql's `\d name`. psql reads these answers by position, and booleans as `t` and `f`.

use dolerite_node::sql::{Kind, Token, quote_name};
use dolerite_node::{Error, ErrorKind};

use super::SCHEMA;
use super::{Rows, definition, query, row};
use crate::connection::Guarded;

/// A table, view or index.
pub struct Relation {
    /// Made from its row in `sqlite_schema`, so that psql can name it in its next query.
    pub oid: String,
    pub schema: String,
    pub name: String,
    pub kind: String,
    /// Itself, or the table that it indexes.
    pub table: String,
    sql: String,
}

#[derive(Clone, Copy, Debug)]
pub enum Detail {
    Flags,
    Columns,
    Indexes,
    Checks,
    ForeignKeys,
    Referrers,
    Triggers,
    ViewText,
    IndexColumns,
    IndexSummary,
}

const COLUMNS: &str = "
    SELECT name, type, dflt_value, iif(\"notnull\" OR pk AND NOT EXISTS (
        SELECT 1 FROM pragma_index_list(?1, ?2) WHERE origin = 'pk'), 't', 'f'), hidden
    FROM pragma_table_xinfo(?1, ?2) WHERE hidden <> 1 ORDER BY cid";

/// An INTEGER PRIMARY KEY has no index, being the table's own order.
const INDEXES: &str = "
    SELECT * FROM (
        SELECT list.name, origin, iif(\"unique\", 't', 'f'), coalesce(entry.sql, ''), (
            SELECT group_concat(name, ', ' ORDER BY seqno) FROM pragma_index_info(list.name, ?2))
        FROM pragma_index_list(?1, ?2) AS list
        LEFT JOIN {schema}.sqlite_schema AS entry ON entry.type = 'index' AND entry.name = list.name
        UNION ALL
        SELECT 'rowid', 'pk', 't', '', name FROM pragma_table_xinfo(?1, ?2)
        WHERE pk AND NOT EXISTS (SELECT 1 FROM pragma_index_list(?1, ?2) WHERE origin = 'pk'))
    ORDER BY origin <> 'pk', name";

const FOREIGN_KEYS: &str = "
    SELECT child.name || '_' || group_concat(\"from\", '_' ORDER BY seq) || '_fkey', child.name,
        'FOREIGN KEY (' || group_concat(\"from\", ', ' ORDER BY seq) || ') REFERENCES ' || \"table\"
        || coalesce('(' || group_concat(\"to\", ', ' ORDER BY seq) || ')', '')
        || iif(on_update = 'NO ACTION', '', ' ON UPDATE ' || on_update)
        || iif(on_delete = 'NO ACTION', '', ' ON DELETE ' || on_delete)
    FROM {schema}.sqlite_schema AS child, pragma_foreign_key_list(child.name, ?2)
    WHERE child.type = 'table' AND {end} = ?1 COLLATE NOCASE
    GROUP BY child.name, id ORDER BY 1";

const TRIGGERS: &str = "
    SELECT name, sql, 'O', 'f' FROM {schema}.sqlite_schema
    WHERE type = 'trigger' AND tbl_name = ?1 COLLATE NOCASE ORDER BY name";

const INDEX_COLUMNS: &str = "
    SELECT coalesce(term.name, 'expr'), source.type, 'yes', term.name
    FROM pragma_index_info(?3, ?2) AS term LEFT JOIN pragma_table_xinfo(?1, ?2) AS source USING (cid)
    ORDER BY seqno";

const INDEX_KIND: &str = "
    SELECT iif(\"unique\", 't', 'f'), iif(origin = 'pk', 't', 'f')
    FROM pragma_index_list(?1, ?2) WHERE name = ?3";

/// In order of schema and name.
pub async fn all(session: &mut Guarded) -> Result<Vec<Relation>, Error> {
    let entries = |schema, parity| {
        format!(
            "SELECT 2 * rowid + {parity}, '{schema}', name, type, tbl_name, sql \
             FROM {schema}.sqlite_schema WHERE type <> 'trigger'"
        )
    };
    let sql = format!(
        "{} UNION ALL {} ORDER BY 2, 3",
        entries(SCHEMA, 0),
        entries("temp", 1)
    );
    let relation = |row: Vec<String>| {
        let [oid, schema, name, kind, table, sql] = row.try_into().ok()?;
        Some(Relation {
            oid,
            schema,
            name,
            kind,
            table,
            sql,
        })
    };
    Ok(query(session, &sql, &[])
        .await?
        .into_iter()
        .filter_map(relation)
        .collect())
}

pub async fn kind_of(session: &mut Guarded, name: &str) -> Result<Rows, Error> {
    let relations = all(session).await?;
    match relations
        .iter()
        .rfind(|relation| relation.name.eq_ignore_ascii_case(name))
    {
        Some(relation) => Ok(vec![row([relation.kind_letter()])]),
        None => Err(Error::new(
            ErrorKind::UndefinedTable,
            format!("no such table: {name}"),
        )),
    }
}

impl Detail {
    pub async fn rows(self, session: &mut Guarded, words: &[Token<'_>]) -> Result<Rows, Error> {
        let oid = words
            .iter()
            .filter(|word| word.kind == Kind::String)
            .map(Token::unquoted)
            .find(|text| text.parse::<u64>().is_ok())
            .ok_or_else(|| Error::new(ErrorKind::UndefinedTable, super::ABSENT))?;
        let relations = all(session).await?;
        let Some(relation) = relations.iter().find(|relation| relation.oid == oid) else {
            return Ok(Rows::new());
        };
        match self {
            Detail::Flags => Ok(vec![relation.flags()]),
            Detail::Columns => relation.columns(session).await,
            Detail::Indexes => relation.indexes(session).await,
            Detail::Checks => Ok(relation.checks()),
            Detail::ForeignKeys => {
                let keys = relation
                    .ask(session, &FOREIGN_KEYS.replace("{end}", "child.name"))
                    .await?;
                Ok(keys
                    .iter()
                    .map(|key| row(["t", &key[0], &key[2], &key[1]]))
                    .collect())
            }
            Detail::Referrers => {
                relation
                    .ask(session, &FOREIGN_KEYS.replace("{end}", "\"table\""))
                    .await
            }
            Detail::Triggers => relation.ask(session, TRIGGERS).await,
            Detail::ViewText => Ok(vec![row([relation.text_after("AS")])]),
            Detail::IndexColumns => relation.index_columns(session).await,
            Detail::IndexSummary => relation.index_summary(session).await,
        }
    }
}

impl Relation {
    pub fn kind_letter(&self) -> &'static str {
        match self.kind.as_str() {
            "view" => "v",
            "index" => "i",
            _ => "r",
        }
    }

    /// Runs one of the queries above: `?1` is the table, `?2` its schema and `?3` an index of it.
    async fn ask(&self, session: &mut Guarded, template: &str) -> Result<Rows, Error> {
        let sql = template.replace("{schema}", &quote_name(&self.schema));
        let arguments = [self.table.as_str(), &self.schema, &self.name];
        let count = (1..=3).rfind(|number| template.contains(&format!("?{number}")));
        query(session, &sql, &arguments[..count.unwrap_or(0)]).await
    }

    fn text_after(&self, keyword: &str) -> &str {
        definition::rest_after(&self.sql, keyword).unwrap_or_default()
    }

    /// The columns and constraints as they were written. Views and virtual tables have none.
    fn table_text(&self) -> &str {
        if self.sql.starts_with("CREATE TABLE") {
            &self.sql
        } else {
            ""
        }
    }

    /// Claiming indexes and triggers only makes psql ask for them.
    fn flags(&self) -> Vec<String> {
        let checks = self.checks().len().to_string();
        let (has_indexes, has_rules) = ("t", "f");
        let has_triggers = if self.kind == "index" { "f" } else { "t" };
        let mut flags = row([
            &checks,
            self.kind_letter(),
            has_indexes,
            has_rules,
            has_triggers,
        ]);
        // No row security, OIDs, partitions, options, tablespace or type; logged; default identity.
        flags.extend(row(["f", "f", "f", "f", "", "0", "", "p", "d"]));
        flags
    }

    async fn columns(&self, session: &mut Guarded) -> Result<Rows, Error> {
        let written = definition::items(self.table_text());
        let describe = |(index, column): (usize, &Vec<String>)| {
            let text = written.get(index).copied().unwrap_or_default();
            let clause = |keyword| definition::piece_after(text, keyword).unwrap_or_default();
            let (default, generated) = match column[4].as_str() {
                "2" => (clause("AS"), "v"),
                "3" => (clause("AS"), "s"),
                _ => (column[2].as_str(), ""),
            };
            let (identity, storage) = ("", "p");
            let collation = clause("COLLATE");
            row([
                &column[0], &column[1], default, &column[3], collation, identity, generated,
                storage,
            ])
        };
        Ok(self
            .ask(session, COLUMNS)
            .await?
            .iter()
            .enumerate()
            .map(describe)
            .collect())
    }

    async fn indexes(&self, session: &mut Guarded) -> Result<Rows, Error> {
        let describe = |index: &Vec<String>| {
            let (name, origin, is_unique, sql) =
                (&index[0], index[1].as_str(), &index[2], &index[3]);
            let terms = if sql.is_empty() {
                index[4].clone()
            } else {
                definition::items(sql).join(", ")
            };
            let condition =
                definition::rest_after(sql, "WHERE").map(|condition| format!(" WHERE {condition}"));
            // psql prints what follows USING.
            let text = format!(" USING btree ({terms}){}", condition.unwrap_or_default());
            let (is_primary, constraint) = match origin {
                "pk" => ("t", "p"),
                "u" => ("f", "u"),
                _ => ("f", ""),
            };
            row([
                name, is_primary, is_unique, "f", "t", &text, "", constraint, "f", "f", "f", "0",
                "f",
            ])
        };
        Ok(self
            .ask(session, INDEXES)
            .await?
            .iter()
            .map(describe)
            .collect())
    }

    fn checks(&self) -> Rows {
        let describe = |(name, condition): (Option<String>, &str)| {
            let name = name.unwrap_or_else(|| format!("{}_check", self.name));
            vec![name, format!("CHECK {condition}")]
        };
        definition::checks(self.table_text())
            .into_iter()
            .map(describe)
            .collect()
    }

    async fn index_columns(&self, session: &mut Guarded) -> Result<Rows, Error> {
        let mut columns = self.ask(session, INDEX_COLUMNS).await?;
        for (column, term) in columns.iter_mut().zip(definition::items(&self.sql)) {
            term.clone_into(&mut column[3]);
        }
        // Plain storage, which `\d+` shows.
        columns
            .iter_mut()
            .for_each(|column| column.push("p".to_owned()));
        Ok(columns)
    }

    async fn index_summary(&self, session: &mut Guarded) -> Result<Rows, Error> {
        let mut rows = self.ask(session, INDEX_KIND).await?;
        for summary in &mut rows {
            // Not clustered; valid; not deferrable, deferred, an identity or NULLS NOT DISTINCT.
            summary.extend(row(["f", "t", "f", "f", "f", "f"]));
            summary.extend(row(["btree", &self.table, self.text_after("WHERE")]));
        }
        Ok(rows)
    }
}
