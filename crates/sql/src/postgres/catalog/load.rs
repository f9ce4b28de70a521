//! Builds a [`Schema`] from the definitions in `sqlite_schema`.

use std::sync::OnceLock;

use foldhash::HashMap;

use super::model::{
    Collation, Column, Constraint, ForeignKey, Index, Indexed, Kind, Namespace, Origin, Relation,
    Rule, Source, Term, Trigger, position_of,
};
use super::oid::{self, Lookup};
use super::{Host, Schema, tables};
use crate::definition::{self, Definition, default_name};
use crate::postgres::time::rules::OFFSET_INDEX_PREFIX;
use crate::{Result, Value};

pub(super) fn load(host: &dyn Host) -> Result<Schema> {
    let mut loader = Loader::default();
    for table in tables::all() {
        loader.add_system_table(table);
    }
    let temporary = host
        .has_temporary_database()
        .then_some(Namespace::Temporary);
    for namespace in [Namespace::Public].into_iter().chain(temporary) {
        // An index or a trigger needs its table, and a shadow table is known by its virtual table.
        for filter in [
            "type = 'table' AND rootpage = 0",
            "type = 'table' AND rootpage <> 0 OR type = 'view'",
            "type IN ('index', 'trigger') AND sql NOTNULL",
        ] {
            let home = namespace.sqlite_name();
            let sql = format!("SELECT name, sql FROM {home}.sqlite_schema WHERE {filter}");
            host.query(&sql, &mut |row| {
                loader.add(namespace, &text(row[0]), &text(row[1]));
            })?;
        }
    }
    let counts = "SELECT tbl, idx, CAST(stat AS INTEGER) FROM main.sqlite_stat1";
    host.query(counts, &mut |row| loader.add_row_count(row))?;
    Ok(loader.finish())
}

pub(super) fn text(value: Value<'_>) -> std::borrow::Cow<'_, str> {
    match value {
        Value::Text(bytes) => String::from_utf8_lossy(bytes),
        _ => "".into(),
    }
}

/// The endings of the names of the tables in which a module keeps a virtual table's rows.
fn shadow_suffixes(module: &str) -> &'static [&'static str] {
    match module {
        "fts5" => &["config", "content", "data", "docsize", "idx"],
        "fts3" | "fts4" => &["content", "docsize", "segdir", "segments", "stat"],
        "rtree" | "rtree_i32" => &["node", "parent", "rowid"],
        _ => &[],
    }
}

#[derive(Default)]
struct Loader {
    schema: Schema,
    /// The positions of what SQLite itself has a name for, by whether it is temporary and that name in lower case.
    positions: HashMap<(bool, String), usize>,
    has_virtual_tables: bool,
}

impl Loader {
    fn position(&self, namespace: Namespace, name: &str) -> Option<usize> {
        let key = (namespace == Namespace::Temporary, name.to_ascii_lowercase());
        self.positions.get(&key).copied()
    }

    fn push(&mut self, oid: u32, namespace: Namespace, name: String, kind: Kind) -> usize {
        self.schema.has_temporary_objects |= namespace == Namespace::Temporary;
        self.schema.relations.push(Relation {
            oid,
            name,
            namespace,
            kind,
            columns: OnceLock::new(),
            constraints: Vec::new(),
            indexes: Vec::new(),
            triggers: Vec::new(),
            has_foreign_keys: false,
            analyzed_rows: None,
            comments: Vec::new(),
        });
        self.schema.relations.len() - 1
    }

    fn add_system_table(&mut self, table: &'static tables::Table) {
        let name = table.name().to_owned();
        let position = self.push(table.oid(), table.namespace(), name, Kind::System(table));
        self.schema.relation_oids.insert(table.oid(), position);
    }

    /// `owner` is the table of a relation that has no name in SQLite.
    fn add_relation(&mut self, home: Namespace, owner: &str, name: &str, kind: Kind) -> usize {
        let position = self.schema.relations.len();
        let oid = (self.schema.relation_oids).assign(&[home.name(), owner, name], position);
        if owner.is_empty() {
            let key = (home == Namespace::Temporary, name.to_ascii_lowercase());
            self.positions.insert(key, position);
        }
        self.push(oid, home, name.to_owned(), kind)
    }

    fn add(&mut self, home: Namespace, name: &str, sql: &str) {
        let is_internal = (name.get(..7)).is_some_and(|it| it.eq_ignore_ascii_case("sqlite_"));
        if is_internal || name.starts_with(OFFSET_INDEX_PREFIX) && sql.starts_with("CREATE INDEX") {
            return;
        }
        self.schema.size += 2 * sql.len();
        match Definition::parse(sql) {
            Ok(Definition::Table(table)) => match &table.module {
                Some(module) => self.add_virtual_table(home, name, &module.text),
                None if self.take_shadow(home, name).is_some() => {}
                None => self.add_table(home, name, &table),
            },
            Ok(Definition::View(view)) => {
                let query = sql[view.query].to_owned();
                self.add_relation(home, "", name, Kind::View { query });
            }
            Ok(Definition::Index(index)) => self.add_index(home, name, &index),
            Ok(Definition::Trigger(trigger)) => self.add_trigger(home, name, &trigger),
            // SQLite has accepted the definition, and can still tell a table's columns.
            Err(_) if sql.starts_with("CREATE TABLE") || sql.starts_with("CREATE VIRTUAL") => {
                self.add_virtual_table(home, name, "");
            }
            Err(_) => {}
        }
    }

    fn add_virtual_table(&mut self, home: Namespace, name: &str, module: &str) {
        let (module, shadows) = (module.to_ascii_lowercase(), Vec::new());
        self.add_relation(home, "", name, Kind::Virtual { module, shadows });
        self.has_virtual_tables = true;
    }

    /// Gives a shadow table to its virtual table, and returns `None` for any other.
    fn take_shadow(&mut self, home: Namespace, name: &str) -> Option<()> {
        let (owner, suffix) = name.rsplit_once('_').filter(|_| self.has_virtual_tables)?;
        let owner = self.position(home, owner)?;
        let Kind::Virtual { module, shadows } = &mut self.schema.relations[owner].kind else {
            return None;
        };
        (shadow_suffixes(module).contains(&suffix)).then(|| shadows.push(name.to_owned()))
    }

    fn add_table(&mut self, home: Namespace, name: &str, table: &definition::Table<'_>) {
        let without_rowid = table.without_rowid;
        let position = self.add_relation(home, "", name, Kind::Table { without_rowid });
        let mut columns = Vec::from_iter((0..table.columns.len()).map(|at| column(table, at)));
        if let Some(key) = table.rowid_column() {
            let sequence = default_name(name, &[&columns[key].name], "seq");
            let sequence = self.add_relation(home, name, &sequence, Kind::Sequence);
            columns[key].source = Source::Identity {
                sequence,
                is_always: table.is_always_identity(key),
            };
            columns[key].is_not_null = true;
        }
        let comment = |number: usize| Some((number, table.comment(number.checked_sub(1))?));
        self.schema.relations[position].comments =
            (0..=columns.len()).filter_map(comment).collect();
        let named = (table.constraint_names().into_iter()).zip(table.constraint_columns());
        for (constraint, (own_name, positions)) in table.constraints.iter().zip(named) {
            let Some(own_name) = own_name else { continue };
            let mut add_index = |key: &definition::Key<'_>, origin| {
                let index = Index {
                    table: position,
                    origin,
                    terms: terms(table.sql, &key.terms, &columns),
                    predicate: None,
                };
                let index = self.add_relation(home, name, &own_name, Kind::Index(index));
                self.schema.relations[position].indexes.push(index);
                index
            };
            let rule = match &constraint.rule {
                definition::Rule::PrimaryKey(key) => Rule::PrimaryKey {
                    index: add_index(key, Origin::PrimaryKey),
                },
                definition::Rule::Unique(key) => Rule::Unique {
                    index: add_index(key, Origin::UniqueConstraint),
                },
                definition::Rule::Check(check) => Rule::Check(table.text(check).to_owned()),
                definition::Rule::ForeignKey(key) => Rule::ForeignKey(foreign_key(key)),
                _ => continue,
            };
            if matches!(rule, Rule::PrimaryKey { .. }) && (without_rowid || table.strict) {
                (positions.iter()).for_each(|&key| columns[key].is_not_null = true);
            }
            let oids = &mut self.schema.constraint_oids;
            let constraint = Constraint {
                oid: oids.assign(&[home.name(), name, "constraint", &own_name], position),
                name: own_name,
                columns: positions,
                rule,
            };
            self.schema.size += 2 * size_of::<Constraint>();
            self.schema.relations[position].constraints.push(constraint);
        }
        self.schema.size += size_of_val(&columns[..]);
        self.schema.relations[position].columns = columns.into();
    }

    fn add_index(&mut self, home: Namespace, name: &str, index: &definition::Index<'_>) {
        let Some(table) = self.position(home, &index.table.name.text) else {
            return;
        };
        let columns = self.schema.relations[table].declared_columns();
        let index = Index {
            table,
            origin: Origin::Statement {
                is_unique: index.unique,
            },
            terms: terms(index.sql, &index.terms, columns),
            predicate: (index.predicate.clone()).map(|span| index.sql[span].to_owned()),
        };
        let index = self.add_relation(home, "", name, Kind::Index(index));
        self.schema.relations[table].indexes.push(index);
    }

    fn add_trigger(&mut self, home: Namespace, name: &str, trigger: &definition::Trigger<'_>) {
        // A temporary trigger can be on a table that is not temporary.
        let stated = trigger.table.schema.as_ref();
        let stated = stated.and_then(|schema| Namespace::named(&schema.text));
        let table = [stated.unwrap_or(home), Namespace::Public]
            .into_iter()
            .find_map(|home| self.position(home, &trigger.table.name.text));
        let Some(table) = table else { return };
        let text = |span: &definition::Span| &trigger.sql[span.clone()];
        let statements = (trigger.statements.iter()).map(|span| format!("{}; ", text(span)));
        let trigger = Trigger {
            oid: (self.schema.trigger_oids).assign(&[home.name(), "trigger", name], table),
            name: name.to_owned(),
            timing: trigger.timing,
            event: trigger.event,
            columns: names(&trigger.columns),
            condition: trigger.condition.as_ref().map(text).map(str::to_owned),
            body: format!("BEGIN {}END", String::from_iter(statements)),
            definition: trigger.sql.to_owned(),
        };
        self.schema.relations[table].triggers.push(trigger);
    }

    /// A partial index has fewer rows than its table, so the table has the greatest count.
    fn add_row_count(&mut self, row: &[Value<'_>]) {
        for name in &row[..2] {
            if let Some(position) = self.position(Namespace::Public, &text(*name)) {
                let count = &mut self.schema.relations[position].analyzed_rows;
                *count = row[2].as_integer().max(*count);
            }
        }
    }

    fn finish(mut self) -> Schema {
        for table in 0..self.schema.relations.len() {
            let mut constraints = std::mem::take(&mut self.schema.relations[table].constraints);
            for constraint in &mut constraints {
                if let Rule::ForeignKey(key) = &mut constraint.rule {
                    self.find_parent(self.schema.relations[table].namespace, key);
                    for end in key.parent.into_iter().chain([table]) {
                        self.schema.relations[end].has_foreign_keys = true;
                    }
                }
            }
            self.schema.relations[table].constraints = constraints;
        }
        let mut schema = self.schema;
        let hashes = (schema.relations.iter()).map(|it| oid::hash([it.name.as_bytes()]));
        schema.names = Lookup::new(hashes.zip(0..).collect());
        schema.relations.shrink_to_fit();
        schema.size += 2 * size_of_val(&schema.relations[..]);
        schema
    }

    fn find_parent(&self, home: Namespace, key: &mut ForeignKey) -> Option<()> {
        key.parent = self.position(home, &key.parent_name);
        let parent = &self.schema.relations[key.parent?];
        let columns = parent.declared_columns();
        let mut indexes = (parent.indexes.iter())
            .filter_map(|&position| Some((position, self.schema.relations[position].index()?)));
        key.parent_name.clone_from(&parent.name);
        let found = if key.parent_column_names.is_empty() {
            let primary = indexes.find(|(_, index)| index.origin == Origin::PrimaryKey)?;
            key.parent_columns = primary.1.terms.iter().filter_map(Term::column).collect();
            Some(primary)
        } else {
            let names = key.parent_column_names.iter();
            key.parent_columns =
                (names.map(|name| position_of(columns, name))).collect::<Option<_>>()?;
            let is_in_key = |term: &Term| {
                term.column()
                    .is_some_and(|it| key.parent_columns.contains(&it))
            };
            indexes.find(|(_, index)| {
                index.is_unique()
                    && index.predicate.is_none()
                    && index.terms.len() == key.parent_columns.len()
                    && index.terms.iter().all(is_in_key)
            })
        };
        key.parent_index = found.map(|(position, _)| position);
        let names = key.parent_columns.iter().map(|&at| &columns[at].name);
        key.parent_column_names = names.cloned().collect();
        Some(())
    }
}

fn column(table: &definition::Table<'_>, position: usize) -> Column {
    let source = match (table.generated(position), table.default(position)) {
        (Some((expression, is_stored)), _) => Source::Generated {
            expression: expression.to_owned(),
            is_stored,
        },
        (_, Some(value)) if !value.eq_ignore_ascii_case("NULL") => Source::Default(value.into()),
        _ => Source::Nothing,
    };
    Column {
        is_not_null: table.declares_not_null(position),
        collation: table.collation(position).and_then(Collation::named),
        source,
        ..Column::declared(
            &table.columns[position].name.text,
            table.declared_type(position),
        )
    }
}

fn terms(sql: &str, terms: &[definition::Term<'_>], columns: &[Column]) -> Vec<Term> {
    let term = |term: &definition::Term<'_>| {
        let column = (term.column.as_ref()).and_then(|name| position_of(columns, &name.text));
        let expression = || Indexed::Expression(sql[term.expression.clone()].to_owned());
        Term {
            value: column.map_or_else(expression, Indexed::Column),
            collation: (term.collation.as_ref()).and_then(|name| Collation::named(&name.text)),
            is_descending: term.descending,
        }
    };
    terms.iter().map(term).collect()
}

fn foreign_key(key: &definition::ForeignKey<'_>) -> Box<ForeignKey> {
    Box::new(ForeignKey {
        parent_name: key.parent.name.text.to_string(),
        parent_column_names: names(&key.parent_columns),
        parent: None,
        parent_columns: Vec::new(),
        parent_index: None,
        on_update: key.on_update,
        on_delete: key.on_delete,
        is_deferrable: key.deferrable,
        is_deferred: key.deferrable && key.initially_deferred,
    })
}

fn names(names: &[definition::Name<'_>]) -> Vec<String> {
    names.iter().map(|name| name.text.to_string()).collect()
}
