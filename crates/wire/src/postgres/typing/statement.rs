//! Types INSERT, UPDATE and DELETE: what is written to a column has that column's type.

use sqlite3_parser::ast::{
    Cmd, CreateTableBody, Expr, InsertBody, Name, QualifiedName, ResultColumn, Set, Stmt, Upsert,
    UpsertDo,
};

use super::evidence::{Strength, Typed};
use super::scope::{Role, Scope, Source};
use super::tree::folded;
use super::walk::Walk;

impl Walk<'_> {
    /// The types of the command's result columns.
    pub fn command(&mut self, command: &Cmd<'_>) -> Option<Vec<Typed>> {
        match command {
            Cmd::Stmt(statement) => self.statement(statement),
            Cmd::Explain(statement) | Cmd::ExplainQueryPlan(statement) => {
                self.statement(statement).map(|_| Vec::new())
            }
        }
    }

    fn statement(&mut self, statement: &Stmt<'_>) -> Option<Vec<Typed>> {
        let root = Scope::default();
        match statement {
            Stmt::Select(select) => self.select_values(select, &root),
            Stmt::CreateTable {
                body: CreateTableBody::AsSelect(select),
                ..
            } => self.select_values(select, &root).map(|_| Vec::new()),
            Stmt::Insert {
                with,
                tbl_name,
                columns,
                body,
                returning,
                ..
            } => {
                self.with(with.as_ref(), &root)?;
                let target = self.target(tbl_name)?;
                if let InsertBody::Select(select, upsert) = body {
                    let values = self.select_values(select, &root)?;
                    match columns {
                        Some(names) => self.store(&target, names, &values)?,
                        None => self.store_in_order(&target, &values),
                    }
                    self.upserts(&target, *upsert)?;
                }
                self.returning(tbl_name, *returning)
            }
            Stmt::Update {
                with,
                tbl_name,
                sets,
                from,
                where_clause,
                returning,
                ..
            } => {
                self.with(with.as_ref(), &root)?;
                let target = self.target(tbl_name)?;
                let mut sources = self.sources(from.as_ref(), &root)?;
                sources.push(target.clone());
                let scope = root.inner(&sources);
                self.join_conditions(from.as_ref(), &scope)?;
                self.assignments(&target, sets, where_clause.as_ref(), &scope)?;
                self.returning(tbl_name, *returning)
            }
            Stmt::Delete {
                with,
                tbl_name,
                where_clause,
                returning,
                ..
            } => {
                self.with(with.as_ref(), &root)?;
                let sources = [self.target(tbl_name)?];
                self.condition(where_clause.as_ref(), &root.inner(&sources))?;
                self.returning(tbl_name, *returning)
            }
            _ => None,
        }
    }

    fn target(&mut self, table: &QualifiedName<'_>) -> Option<Source> {
        let name = table.alias.as_ref().unwrap_or(&table.name);
        Some(Source::new(folded(name.0), self.stored_relation(table)?))
    }

    fn store(&mut self, target: &Source, columns: &[Name<'_>], values: &[Typed]) -> Option<()> {
        let scope = Scope {
            sources: std::slice::from_ref(target),
            ..Scope::default()
        };
        for (name, value) in columns.iter().zip(values) {
            let column = self.column(None, name.0, &scope)?;
            self.evidence.note_like(value, &column, Strength::Use);
        }
        Some(())
    }

    fn store_in_order(&mut self, target: &Source, values: &[Typed]) {
        let columns = target
            .fields
            .iter()
            .filter(|field| field.role == Role::Ordinary);
        for (column, value) in columns.zip(values) {
            self.evidence.note_like(value, &column.value, Strength::Use);
        }
    }

    fn assignments(
        &mut self,
        target: &Source,
        sets: &[Set<'_>],
        condition: Option<&Expr<'_>>,
        scope: &Scope<'_>,
    ) -> Option<()> {
        for set in sets {
            let values = self.row(&set.expr, scope)?;
            self.store(target, &set.col_names, &values)?;
        }
        self.condition(condition, scope)
    }

    fn upserts(&mut self, target: &Source, first: Option<&Upsert<'_>>) -> Option<()> {
        let excluded = [Source::new("excluded".to_owned(), target.fields.clone())];
        let outer = Scope {
            sources: &excluded,
            ..Scope::default()
        };
        let scope = outer.inner(std::slice::from_ref(target));
        for upsert in std::iter::successors(first, |upsert| upsert.next) {
            if let Some(index) = &upsert.index {
                self.condition(index.where_clause.as_ref(), &scope)?;
            }
            if let UpsertDo::Set { sets, where_clause } = &upsert.do_clause {
                self.assignments(target, sets, where_clause.as_ref(), &scope)?;
            }
        }
        Some(())
    }

    /// RETURNING knows the table by its name, never by its alias.
    fn returning(
        &mut self,
        table: &QualifiedName<'_>,
        columns: Option<&[ResultColumn<'_>]>,
    ) -> Option<Vec<Typed>> {
        let sources = [Source::new(
            folded(table.name.0),
            self.stored_relation(table)?,
        )];
        let scope = Scope {
            sources: &sources,
            ..Scope::default()
        };
        let fields = self.results(columns.unwrap_or_default(), &scope)?;
        Some(fields.into_iter().map(|field| field.value).collect())
    }
}
