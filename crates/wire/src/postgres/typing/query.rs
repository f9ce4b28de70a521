//! Types SELECT: its tables, joins, views, common tables and result columns.

use std::sync::Arc;

use sqlite3_parser::Bump;
use sqlite3_parser::ast::{
    As, Cmd, Expr, FromClause, IndexedColumn, JoinConstraint, JoinOperator, JoinType, OneSelect,
    QualifiedName, ResultColumn, Select, SelectTable, SortedColumn, Stmt, With,
};

use super::PgType;
use super::evidence::{Strength, Typed};
use super::schema::{self, Definition};
use super::scope::{Field, Scope, Source};
use super::tree::{self, folded};
use super::walk::{CommonTable, QUERY_DEPTH, Walk, cost};

impl Walk<'_> {
    pub fn select_values(&mut self, select: &Select<'_>, outer: &Scope<'_>) -> Option<Vec<Typed>> {
        let fields = self.select(select, outer, None)?;
        Some(fields.into_iter().map(|field| field.value).collect())
    }

    /// `defines` is the common table whose body this is, which its later arms may read.
    fn select(
        &mut self,
        select: &Select<'_>,
        outer: &Scope<'_>,
        defines: Option<usize>,
    ) -> Option<Vec<Field>> {
        self.descend(QUERY_DEPTH, |walk| {
            let visible = walk.common_tables.len();
            walk.with(select.with.as_ref(), outer)?;
            let first = walk.arm(&select.body.select, select.order_by, outer)?;
            if let Some(table) = defines.map(|index| &mut walk.common_tables[index]) {
                table
                    .fields
                    .get_or_insert_with(|| renamed(first.clone(), &table.column_names));
            }
            let mut arms = vec![first];
            for compound in select.body.compounds.iter().flatten() {
                arms.push(walk.arm(&compound.select, None, outer)?);
            }
            for bound in select
                .limit
                .iter()
                .flat_map(|limit| [Some(&limit.expr), limit.offset.as_ref()])
                .flatten()
            {
                walk.operand(bound, PgType::Int8, outer)?;
            }
            walk.common_tables.truncate(visible);
            walk.stack(arms)
        })
    }

    /// The columns of a union, or of the rows of VALUES.
    fn stack(&mut self, mut rows: Vec<Vec<Field>>) -> Option<Vec<Field>> {
        if rows.len() == 1 {
            return rows.pop();
        }
        let mut rows: Vec<_> = rows.into_iter().map(Vec::into_iter).collect();
        let (first, others) = rows.split_first_mut()?;
        let stacked = first.map(|field| {
            let below = others.iter_mut().filter_map(|row| Some(row.next()?.value));
            let value = self.choice(std::iter::once(field.value).chain(below));
            Field::new(field.name, value)
        });
        Some(stacked.collect())
    }

    fn arm(
        &mut self,
        arm: &OneSelect<'_>,
        order: Option<&[SortedColumn<'_>]>,
        outer: &Scope<'_>,
    ) -> Option<Vec<Field>> {
        match arm {
            OneSelect::Values(rows) => {
                let mut typed_rows = Vec::with_capacity(rows.len());
                for row in rows {
                    let values = (1..).zip(self.expressions(row, outer)?);
                    let field = |(number, value)| Field::new(format!("column{number}"), value);
                    typed_rows.push(values.map(field).collect());
                }
                self.stack(typed_rows)
            }
            OneSelect::Select {
                columns,
                from,
                where_clause,
                group_by,
                having,
                window_clause,
                ..
            } => {
                let sources = self.sources(from.as_ref(), outer)?;
                let results = self.results(columns, &outer.inner(&sources))?;
                let scope = Scope {
                    results: &results,
                    ..outer.inner(&sources)
                };
                self.join_conditions(from.as_ref(), &scope)?;
                self.condition(*where_clause, &scope)?;
                self.expressions(group_by.unwrap_or_default(), &scope)?;
                self.condition(*having, &scope)?;
                for definition in window_clause.unwrap_or_default() {
                    self.window(&definition.window, &scope)?;
                }
                self.order(order, &scope)?;
                Some(results)
            }
        }
    }

    pub fn results(
        &mut self,
        columns: &[ResultColumn<'_>],
        scope: &Scope<'_>,
    ) -> Option<Vec<Field>> {
        let mut results = Vec::with_capacity(columns.len());
        for column in columns {
            let table = match column {
                ResultColumn::Expr(expression, alias) => {
                    let name = alias_of(alias).unwrap_or_else(|| column_name(expression));
                    results.push(Field::new(name, self.expression(expression, scope)?));
                    continue;
                }
                ResultColumn::Star => None,
                ResultColumn::TableStar(table) => Some(folded(table.0)),
            };
            self.spend(scope.width() / cost::NAMES_PER_STEP)?;
            for source in scope.sources {
                for field in source.visible_fields() {
                    self.spend(
                        cost::COPY_NAME + source.merged.len() + field.value.parameters.len(),
                    )?;
                    let is_included = match &table {
                        Some(table) => *table == source.name,
                        None => !source.merged.contains(&field.name),
                    };
                    if is_included {
                        results.push(Field::new(field.name.clone(), field.value.clone()));
                    }
                }
            }
        }
        Some(results)
    }

    /// Defines the common tables. All names come first, since each hides a stored table from all.
    pub fn with(&mut self, with: Option<&With<'_>>, outer: &Scope<'_>) -> Option<()> {
        let definitions = with.map_or(&[][..], |with| with.ctes);
        let first = self.common_tables.len();
        self.common_tables
            .extend(definitions.iter().map(|definition| CommonTable {
                name: folded(definition.tbl_name.0),
                column_names: column_names(definition.columns),
                fields: None,
                was_read: false,
            }));
        for (index, definition) in (first..).zip(definitions) {
            // A recursive arm can widen the types that it reads, so repeat until it does not.
            loop {
                let fields = self.select(definition.select, outer, Some(index))?;
                let table = &mut self.common_tables[index];
                let mut fields = renamed(fields, &table.column_names).to_vec();
                let assumed = table.fields.take()?;
                for (field, assumed) in fields.iter_mut().zip(assumed.iter()) {
                    field.value.own = field.value.own.or(assumed.value.own);
                }
                let is_final = !table.was_read || *fields == *assumed;
                table.fields = Some(fields.into());
                if is_final {
                    break;
                }
                self.spend(cost::REPEAT)?;
            }
        }
        Some(())
    }

    pub fn sources(
        &mut self,
        from: Option<&FromClause<'_>>,
        outer: &Scope<'_>,
    ) -> Option<Vec<Source>> {
        let Some(from) = from else {
            return Some(Vec::new());
        };
        let mut sources = self.table(from.select?, outer)?;
        for join in from.joins.iter().flatten() {
            let is_natural = matches!(join.operator, JoinOperator::TypedJoin(Some(kind)) if kind.contains(JoinType::NATURAL));
            let shared: Vec<_> = match &join.constraint {
                Some(JoinConstraint::Using(names)) => {
                    names.iter().map(|name| folded(name.0)).collect()
                }
                _ if is_natural => {
                    let fields = sources.iter().flat_map(Source::visible_fields);
                    fields.map(|field| field.name.clone()).collect()
                }
                _ => Vec::new(),
            };
            for mut source in self.table(&join.table, outer)? {
                self.spend(1 + cost::COPY_NAME * shared.len())?;
                source.merged.extend_from_slice(&shared);
                sources.push(source);
            }
        }
        Some(sources)
    }

    fn table(&mut self, table: &SelectTable<'_>, outer: &Scope<'_>) -> Option<Vec<Source>> {
        let source = match table {
            SelectTable::Table(name, alias, _) | SelectTable::TableCall(name, _, alias) => {
                let visible_name = alias_of(alias).unwrap_or_else(|| folded(name.name.0));
                Source::new(visible_name, self.relation(name)?)
            }
            SelectTable::Select(select, alias) => {
                let fields = self.select(select, outer, None)?;
                Source::new(alias_of(alias).unwrap_or_default(), fields.into())
            }
            SelectTable::Sub(from, alias) => {
                let mut sources =
                    self.descend(QUERY_DEPTH, |walk| walk.sources(Some(from), outer))?;
                if let Some(alias) = alias_of(alias) {
                    sources
                        .iter_mut()
                        .for_each(|source| source.name.clone_from(&alias));
                }
                return Some(sources);
            }
        };
        Some(vec![source])
    }

    /// Walks the parts of a FROM clause that can see its tables.
    pub fn join_conditions(
        &mut self,
        from: Option<&FromClause<'_>>,
        scope: &Scope<'_>,
    ) -> Option<()> {
        let Some(from) = from else {
            return Some(());
        };
        let joins = from.joins.iter().flatten();
        for table in from
            .select
            .into_iter()
            .chain(joins.clone().map(|join| &join.table))
        {
            match table {
                // SQLite's table functions take text: JSON, a search or a name.
                SelectTable::TableCall(_, Some(arguments), _) => {
                    for argument in self.expressions(arguments, scope)? {
                        self.evidence.note(&argument, PgType::Text, Strength::Hint);
                    }
                }
                SelectTable::Sub(inner, _) => {
                    self.descend(QUERY_DEPTH, |walk| walk.join_conditions(Some(inner), scope))?;
                }
                _ => {}
            }
        }
        for join in joins {
            if let Some(JoinConstraint::On(condition)) = &join.constraint {
                self.condition(Some(condition), scope)?;
            }
        }
        Some(())
    }

    /// The columns of a common table, a table or a view.
    pub fn relation(&mut self, name: &QualifiedName<'_>) -> Option<Arc<[Field]>> {
        self.spend(self.common_tables.len())?;
        let wanted = folded(name.name.0);
        let common = self
            .common_tables
            .iter_mut()
            .rfind(|table| table.name == wanted);
        match common {
            Some(table) if name.db_name.is_none() => {
                table.was_read = true;
                table.fields.clone()
            }
            _ => self.stored_relation(name),
        }
    }

    pub fn stored_relation(&mut self, name: &QualifiedName<'_>) -> Option<Arc<[Field]>> {
        let database = name.db_name.as_ref().map(|database| folded(database.0));
        let key = (
            database.or_else(|| self.view_home.clone()),
            folded(name.name.0),
        );
        if let Some(fields) = self.relations.get(&key) {
            return Some(fields);
        }
        self.spend(cost::LOOK_UP)?;
        let fields = match schema::look_up(self.schema, key.0.as_deref(), &key.1)? {
            Definition::Table(fields) => fields.into(),
            Definition::View { home, sql } => self.view(home, &sql)?,
        };
        if !self.schema.is_incomplete() {
            self.relations.insert(key, fields.clone());
        }
        Some(fields)
    }

    fn view(&mut self, home: String, sql: &str) -> Option<Arc<[Field]>> {
        self.spend(sql.len())?;
        let arena = Bump::new();
        let Cmd::Stmt(Stmt::CreateView {
            columns, select, ..
        }) = tree::parse(&arena, sql)?
        else {
            return None;
        };
        let common_tables = std::mem::take(&mut self.common_tables);
        let home = std::mem::replace(
            &mut self.view_home,
            Some(home).filter(|home| home != "temp"),
        );
        let fields = self.select(select, &Scope::default(), None)?;
        (self.common_tables, self.view_home) = (common_tables, home);
        Some(renamed(fields, &column_names(columns)))
    }
}

fn alias_of(alias: &Option<As<'_>>) -> Option<String> {
    alias
        .as_ref()
        .map(|(As::As(name) | As::Elided(name))| folded(name.0))
}

/// The name by which an outer query knows a result column that has no alias.
fn column_name(mut expression: &Expr<'_>) -> String {
    loop {
        expression = match expression {
            Expr::Collate(inner, _) => inner,
            Expr::Parenthesized(items) if items.len() == 1 => &items[0],
            Expr::Id(name) => return folded(name.0),
            Expr::Name(name) | Expr::Qualified(_, name) | Expr::DoublyQualified(_, _, name) => {
                return folded(name.0);
            }
            _ => return String::new(),
        }
    }
}

fn column_names(columns: Option<&[IndexedColumn<'_>]>) -> Vec<String> {
    let columns = columns.unwrap_or_default().iter();
    columns.map(|column| folded(column.col_name.0)).collect()
}

fn renamed(mut fields: Vec<Field>, names: &[String]) -> Arc<[Field]> {
    for (field, name) in fields.iter_mut().zip(names) {
        field.name.clone_from(name);
    }
    fields.into()
}
