//! Gives a table a new definition, and does as little to its rows as that allows.
//!
//! The table is never dropped or renamed. New b-trees are built in a scratch table, and the two tables exchange
//! theirs in `sqlite_schema`. So the table's triggers, views and children are neither touched nor fired.

use dolerite_sql::definition::{self, ColumnChange, Draft, ObjectKind, Rule, Source, renamed};
use dolerite_sql::{Code, quote_name, quote_text, tokens};

use super::schema::{Object, Schema, set_definition};
use crate::orphans::{OrphanCounts, Table};
use crate::{Error, ErrorKind, Result, violation};

/// How much has to be built again.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Extent {
    /// Only the definition changes.
    Nothing,
    /// The indexes of the table's keys.
    Keys,
    /// The rows, which keep their values, and all indexes.
    Rows,
    /// The same, and old columns or rowids may get other values.
    Values,
}

struct Rebuild<'a> {
    table: &'a Object,
    draft: &'a Draft,
    old: definition::Table<'a>,
    new: definition::Table<'a>,
    scratch: String,
}

pub(super) fn rebuild(schema: &mut Schema<'_>, table: &Object, draft: &Draft) -> Result<()> {
    if draft.sql() == table.sql && !draft.has_sources() {
        return Ok(());
    }
    let rebuild = Rebuild::new(schema, table, draft)?;
    rebuild.run(schema).map_err(|error| {
        let error = error.reworded(|message| message.replace(&rebuild.scratch, &table.name));
        violation::explain_change(error, &table.table(), &rebuild.new, rebuild.only_new_key())
    })
}

/// Empties a table without firing its triggers.
pub(super) fn empty(schema: &mut Schema<'_>, table: &Object) -> Result<()> {
    let draft = Draft::new(&table.sql);
    let rebuild = Rebuild::new(schema, table, &draft)?;
    schema.execute(&rebuild.create_scratch())?;
    rebuild.exchange(schema, Extent::Rows)
}

impl<'a> Rebuild<'a> {
    fn new(schema: &mut Schema<'_>, table: &'a Object, draft: &'a Draft) -> Result<Self> {
        let mut scratch = "dolerite_rebuild".to_owned();
        while schema.has(table, &scratch)? {
            scratch.push('_');
        }
        Ok(Self {
            table,
            draft,
            old: definition::Table::parse(&table.sql)?,
            new: draft.table()?,
            scratch,
        })
    }

    fn create_scratch(&self) -> String {
        renamed(&self.new, &self.table.sibling(&self.scratch), &self.scratch)
    }

    fn run(&self, schema: &mut Schema<'_>) -> Result<()> {
        schema.compile(&self.create_scratch())?;
        let mut extent = self.extent();
        let changed_defaults = self.changed_defaults(schema)?;
        if extent < Extent::Rows && self.has_rows_that_lack(schema, &changed_defaults)? {
            extent = Extent::Rows;
        }
        let orphans = self.count_orphans(schema, extent)?;
        if extent < Extent::Rows {
            self.check_rows(schema)?;
        }
        if extent == Extent::Nothing {
            schema.redefine(self.table, self.draft.sql())?;
        } else {
            schema.execute(&self.create_scratch())?;
            if extent >= Extent::Rows {
                self.copy_rows(schema)?;
            }
            self.exchange(schema, extent)?;
            refresh_statistics(schema, self.table)?;
        }
        if extent == Extent::Values {
            rebuild_text_indexes(schema, self.table)?;
        }
        orphans
            .iter()
            .try_for_each(|(table, before)| table.check_no_new_orphans(schema.connection, before))
    }

    fn extent(&self) -> Extent {
        let (old, new) = (&self.old, &self.new);
        let converts = |(column, own): (usize, &definition::Column<'_>)| {
            self.draft.source(&own.name.text).is_some()
                || encoding(old, column) != encoding(new, column)
        };
        let counts = |table: &definition::Table<'_>| {
            table
                .primary_key()
                .is_some_and(|(_, key)| key.autoincrement)
        };
        let has_same_keys = keys(old) == keys(new);
        if old.columns.iter().enumerate().any(converts) || old.rowid_column() != new.rowid_column()
        {
            Extent::Values
        } else if old.columns.len() != new.columns.len()
            || counts(old) != counts(new)
            || old.without_rowid && !has_same_keys
        {
            Extent::Rows
        } else if has_same_keys {
            Extent::Nothing
        } else {
            Extent::Keys
        }
    }

    /// The columns whose defaults change. SQLite would not look for a mistake in one until a row needed it.
    fn changed_defaults(&self, schema: &mut Schema<'_>) -> Result<Vec<&str>> {
        let mut names = Vec::new();
        for (column, own) in self.old.columns.iter().enumerate() {
            let default = self.new.default(column);
            if default != self.old.default(column) && self.old.rowid_column() != Some(column) {
                if let Some(expression) = default.filter(|default| default.starts_with('(')) {
                    schema.compile(&format!("SELECT {expression}"))?;
                }
                names.push(&*own.name.text);
            }
        }
        Ok(names)
    }

    /// Rows that are older than an `ADD COLUMN` do not store that column, and show whatever its default is at the
    /// time. They are found by giving it a default that no row has.
    fn has_rows_that_lack(&self, schema: &mut Schema<'_>, columns: &[&str]) -> Result<bool> {
        const MARK: &str = "x'6e6f2076616c756520697320c0ffee'";
        let name = self.table.qualified_name();
        if columns.is_empty() || !schema.any(&name)? {
            return Ok(false);
        }
        // `NOT INDEXED` has no effect on such a table, and an index does store the old default.
        if self.old.without_rowid {
            return Ok(true);
        }
        let mut marked = Draft::new(&self.table.sql);
        for column in columns {
            marked.alter_column(MARK, column, &ColumnChange::SetDefault(0..MARK.len()))?;
        }
        schema.redefine(self.table, marked.sql())?;
        let columns = Vec::from_iter(columns.iter().map(|column| quote_name(column))).join(", ");
        let found = schema.any(&format!("{name} NOT INDEXED WHERE {MARK} IN ({columns})"))?;
        schema.redefine(self.table, &self.table.sql)?;
        Ok(found)
    }

    /// The orphans that there are already, in each table whose foreign keys the change can break.
    fn count_orphans(
        &self,
        schema: &mut Schema<'_>,
        extent: Extent,
    ) -> Result<Vec<(Table, OrphanCounts)>> {
        if !schema.checks_keys {
            return Ok(Vec::new());
        }
        let mut tables = Vec::new();
        let mut has_new_key = false;
        for constraint in self.added_constraints() {
            if let Rule::ForeignKey(key) = &constraint.rule {
                has_new_key = true;
                if !schema.has(self.table, &key.parent.name.text)? {
                    return Err(super::schema::no_such(ObjectKind::Table, &key.parent));
                }
            }
        }
        if extent == Extent::Values {
            tables.extend(
                schema
                    .references(self.table)?
                    .into_iter()
                    .map(|key| key.child),
            );
            tables.retain(|child| !child.is(self.table));
            tables.dedup_by(|a, b| a.is(b));
        }
        if has_new_key || extent == Extent::Values {
            tables.push(self.table.clone().into());
        }
        let count = |table: Table| {
            table
                .count_orphans_by_key(schema.connection)
                .map(|counts| (table, counts))
        };
        tables
            .iter()
            .map(|object| object.table())
            .map(count)
            .collect()
    }

    fn added_constraints(&self) -> impl Iterator<Item = &definition::Constraint<'a>> {
        let rule = |table: &definition::Table<'a>, constraint: &definition::Constraint<'a>| {
            (
                constraint.column,
                table.text(&(constraint.rule_start..constraint.span.end)),
            )
        };
        let old: std::collections::BTreeSet<_> = self
            .old
            .constraints
            .iter()
            .map(|own| rule(&self.old, own))
            .collect();
        (self.new.constraints.iter()).filter(move |own| !old.contains(&rule(&self.new, own)))
    }

    /// The position of the added foreign key, if the change can break no other.
    fn only_new_key(&self) -> Option<usize> {
        let mut keys =
            (self.added_constraints()).filter(|own| matches!(own.rule, Rule::ForeignKey(_)));
        let key =
            (keys.next()).filter(|_| keys.next().is_none() && self.extent() < Extent::Values)?;
        (self.new.constraints.iter()).position(|own| own.span == key.span)
    }

    /// Tests the rows against the new `NOT NULL` and `CHECK` constraints, as a copy would. It has to run under the
    /// old definition, since SQLite's planner trusts what a definition says.
    fn check_rows(&self, schema: &mut Schema<'_>) -> Result<()> {
        let table = self.table.qualified_name();
        for constraint in self.added_constraints() {
            match (&constraint.rule, constraint.column) {
                (Rule::NotNull, Some(column)) => {
                    self.check_not_null(
                        schema,
                        column,
                        &quote_name(&self.new.columns[column].name.text),
                    )?;
                }
                (Rule::Check(check), _)
                    if schema.any(&format!("{table} WHERE NOT ({})", self.new.text(check)))? =>
                {
                    let name = constraint
                        .name
                        .as_ref()
                        .map_or(self.new.text(check), |name| &name.text);
                    return Err(Error::new(
                        ErrorKind::CheckViolation,
                        format!("CHECK constraint failed: {name}"),
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn check_not_null(&self, schema: &mut Schema<'_>, column: usize, source: &str) -> Result<()> {
        if !schema.any(&format!(
            "{} WHERE {source} IS NULL",
            self.table.qualified_name()
        ))? {
            return Ok(());
        }
        let message = format!(
            "NOT NULL constraint failed: {}.{}",
            self.table.name, self.new.columns[column].name.text
        );
        Err(Error::new(ErrorKind::NotNullViolation, message))
    }

    fn copy_rows(&self, schema: &mut Schema<'_>) -> Result<()> {
        let table = self.table.qualified_name();
        // If columns have taken all three names, nobody can see the rowids.
        let rowid = (["rowid", "_rowid_", "oid"].into_iter())
            .find(|name| self.new.position(name).is_none() && !self.new.without_rowid);
        let (mut targets, mut sources, mut order) = (Vec::new(), Vec::new(), String::new());
        if let Some(rowid) = rowid.filter(|_| self.new.rowid_column().is_none()) {
            targets.push(rowid.to_owned());
            sources.push(rowid.to_owned());
        }
        for (column, own) in self.new.columns.iter().enumerate() {
            if self.new.generated(column).is_some() {
                continue;
            }
            let name = quote_name(&own.name.text);
            let source = match self.draft.source(&own.name.text) {
                Some(Source::Rowid) => rowid.unwrap_or("NULL").to_owned(),
                Some(Source::Numbered) => {
                    order = format!(" ORDER BY {name} IS NULL");
                    name.clone()
                }
                given => {
                    let source = match given {
                        Some(Source::Expression(expression)) => format!("({expression})"),
                        _ => name.clone(),
                    };
                    // SQLite would give a NULL the next id. It refuses an aggregate here, which would merge the rows.
                    match self.new.rowid_column() == Some(column) {
                        true => self.check_not_null(schema, column, &source)?,
                        false if given.is_some() => schema
                            .compile(&format!("SELECT 1 FROM {table} WHERE {source} IS NULL"))?,
                        false => {}
                    }
                    source
                }
            };
            targets.push(name);
            sources.push(source);
        }
        // `OR ABORT` overrides a constraint's own `ON CONFLICT`, which could drop rows.
        schema.execute(&format!(
            "INSERT OR ABORT INTO {} ({}) SELECT {} FROM {table}{order}",
            self.table.sibling(&self.scratch),
            targets.join(", "),
            sources.join(", ")
        ))
    }

    /// Gives the table its new definition and the scratch table's b-trees, drops the old ones, and fills the indexes.
    fn exchange(&self, schema: &mut Schema<'_>, extent: Extent) -> Result<()> {
        let table = &schema.reread(&self.table.table())?;
        let scratch = &schema.reread(&Table {
            schema: table.schema.clone(),
            name: self.scratch.clone(),
        })?;
        let roots = match extent {
            Extent::Keys => [table.root_page, scratch.root_page],
            _ => [scratch.root_page, table.root_page],
        };
        let mut statements = vec![
            set_definition(table, &table.name, self.draft.sql(), roots[0]),
            set_definition(
                table,
                &scratch.name,
                &renamed(&self.old, &scratch.name, &scratch.name),
                roots[1],
            ),
        ];
        let (catalog, names) = (
            table.sibling("sqlite_schema"),
            [&table.name, &scratch.name].map(|name| quote_text(name)),
        );
        let of_keys = "type = 'index' AND sql IS NULL AND tbl_name COLLATE NOCASE IN";
        statements.push(format!(
            "DELETE FROM {catalog} WHERE {of_keys} ({})",
            names.join(", ")
        ));
        // The rows are added anew, because that of an index has to come after its table's.
        for (from, to) in [(scratch, table), (table, scratch)] {
            for index in schema
                .objects_on(from, ObjectKind::Index)?
                .iter()
                .filter(|index| index.sql.is_empty())
            {
                let number = index.name.rsplit('_').next().unwrap_or_default();
                let name = quote_text(&format!("sqlite_autoindex_{}_{number}", to.name));
                statements.push(format!(
                    "INSERT INTO {catalog} VALUES ('index', {name}, {}, {}, NULL)",
                    quote_text(&to.name),
                    index.root_page
                ));
            }
        }
        self.carry_counter(schema)?;
        schema.edit(table, &statements)?;
        schema.execute(&format!("DROP TABLE {}", scratch.qualified_name()))?;
        for index in schema.objects_on(table, ObjectKind::Index)? {
            // The copy has filled the indexes of the keys. Without a copy, only those are new.
            if index.sql.is_empty() == (extent == Extent::Keys) {
                schema.execute(&format!("REINDEX {}", index.qualified_name()))?;
            }
        }
        Ok(())
    }

    /// `AUTOINCREMENT` goes on from the highest id that either table has had.
    fn carry_counter(&self, schema: &mut Schema<'_>) -> Result<()> {
        if !schema.has(self.table, "sqlite_sequence")? {
            return Ok(());
        }
        let (name, scratch) = (quote_text(&self.table.name), quote_text(&self.scratch));
        let rows = format!(
            "{} WHERE name IN ({name}, {scratch})",
            self.table.sibling("sqlite_sequence")
        );
        let highest = schema
            .rows(&format!("SELECT seq FROM {rows}"), |row| row.integer(0))?
            .into_iter()
            .max();
        schema.execute(&format!("DELETE FROM {rows}"))?;
        match highest.filter(|_| {
            self.new
                .primary_key()
                .is_some_and(|(_, key)| key.autoincrement)
        }) {
            Some(highest) => set_counter(schema, self.table, highest),
            None => Ok(()),
        }
    }
}

/// Makes `highest` the highest id that a table with `AUTOINCREMENT` has had.
fn set_counter(schema: &mut Schema<'_>, table: &Object, highest: i64) -> Result<()> {
    let (sequences, name) = (table.sibling("sqlite_sequence"), quote_text(&table.name));
    schema.execute(&format!("DELETE FROM {sequences} WHERE name = {name}"))?;
    schema.execute(&format!(
        "INSERT INTO {sequences} VALUES ({name}, {highest})"
    ))
}

/// Makes `next` the next id of a column.
pub(super) fn restart(
    schema: &mut Schema<'_>,
    table: &Object,
    column: &str,
    next: i64,
) -> Result<()> {
    let definition = definition::Table::parse(&table.sql)?;
    let is_rowid =
        definition.rowid_column() == Some(definition::column_named(&definition, column)?);
    let reason = if !(is_rowid
        && definition
            .primary_key()
            .is_some_and(|(_, key)| key.autoincrement))
    {
        "it is no SERIAL, identity or AUTOINCREMENT key"
    } else if schema.any(&format!(
        "{} WHERE {} >= {next}",
        table.qualified_name(),
        quote_name(column)
    ))? {
        "a row has that id or a higher one"
    } else {
        return set_counter(schema, table, next - 1);
    };
    let message = format!("cannot restart column \"{column}\" at {next}, because {reason}");
    Err(Error::new(ErrorKind::Sql(Code::InvalidDefinition), message))
}

/// All that decides how a column's values are stored and ordered.
fn encoding<'a>(table: &definition::Table<'a>, column: usize) -> impl PartialEq + use<'a> {
    const AFFINITIES: [(&str, &str); 8] = [
        ("INT", "integer"),
        ("CHAR", "text"),
        ("CLOB", "text"),
        ("TEXT", "text"),
        ("BLOB", ""),
        ("REAL", "real"),
        ("FLOA", "real"),
        ("DOUB", "real"),
    ];
    let declared = table.declared_type(column).to_ascii_uppercase();
    let affinity = match AFFINITIES.iter().find(|(part, _)| declared.contains(part)) {
        _ if table.strict || declared.is_empty() => declared,
        Some((_, affinity)) => (*affinity).to_owned(),
        None => "numeric".to_owned(),
    };
    (
        affinity,
        table.collation(column).map(str::to_ascii_lowercase),
        table.generated(column),
    )
}

/// What decides the indexes of a table's keys, which SQLite numbers in the order of the text.
fn keys<'a>(table: &definition::Table<'a>) -> Vec<(Option<usize>, &'a str)> {
    let keys = table
        .constraints
        .iter()
        .filter(|own| matches!(own.rule, Rule::PrimaryKey(_) | Rule::Unique(_)));
    keys.map(|key| (key.column, table.text(&(key.rule_start..key.span.end))))
        .collect()
}

/// Statistics hold samples of the old values, and name the indexes of keys by their old numbers.
fn refresh_statistics(schema: &mut Schema<'_>, table: &Object) -> Result<()> {
    let rows = format!(
        "{} WHERE tbl = {}",
        table.sibling("sqlite_stat1"),
        quote_text(&table.name)
    );
    match schema.has(table, "sqlite_stat1")? && schema.any(&rows)? {
        true => schema.execute(&format!("ANALYZE {}", table.qualified_name())),
        false => Ok(()),
    }
}

/// Builds the full-text indexes again that take their content from `table`. No trigger has told them of the change.
pub(super) fn rebuild_text_indexes(schema: &mut Schema<'_>, table: &Object) -> Result<()> {
    for index in schema.objects(&table.schema, "type = 'table' AND rootpage = 0")? {
        let definition = definition::Table::parse(&index.sql)?;
        let arguments = Vec::from_iter(tokens(definition.text(&definition.body)));
        let names_table = |option: &[dolerite_sql::Token<'_>]| {
            option[0].is("content")
                && option[1].is("=")
                && option[2].unquoted().eq_ignore_ascii_case(&table.name)
        };
        if definition
            .module
            .is_some_and(|module| module.is("fts4") || module.is("fts5"))
            && arguments.windows(3).any(names_table)
        {
            schema.execute(&format!(
                "INSERT INTO {} ({}) VALUES ('rebuild')",
                index.qualified_name(),
                quote_name(&index.name)
            ))?;
        }
    }
    Ok(())
}
