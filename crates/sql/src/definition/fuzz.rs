//! Any text is read or refused, and what is read lies inside the text.

use dolerite_fuzzkit::{Check, seeds};

use super::{Definition, Rule, Span, Table};

const SEEDS: [&str; 7] = [
    "CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, a varchar(9) CONSTRAINT n NOT NULL ON CONFLICT FAIL DEFAULT 'é' \
     COLLATE nocase UNIQUE, b REFERENCES p (x) ON DELETE SET NULL DEFERRABLE INITIALLY DEFERRED, c AS (a || b) STORED)",
    "create temp table if not exists main.[t t] (a int, \"b\" text default (1 + 2) check (b > a), primary key (a desc, b) \
     constraint u unique (b collate rtrim), foreign key (a, b) references p match full, check (a)) without rowid, strict",
    "CREATE VIRTUAL TABLE f USING fts5(a, content='t')",
    "CREATE TABLE c AS SELECT 1",
    "CREATE UNIQUE INDEX i ON t (a COLLATE nocase DESC, lower(b), (c)) WHERE a > 0",
    "CREATE VIEW v (a, b) AS SELECT 1, 2",
    "CREATE TRIGGER r AFTER UPDATE OF a, b ON t FOR EACH ROW WHEN new.a BEGIN SELECT CASE WHEN 1 THEN 2 END; DELETE FROM u; END",
];

pub const DEFINITIONS: Check = Check {
    holds: |input| {
        let sql = String::from_utf8_lossy(input);
        let Ok(definition) = Definition::parse(&sql) else {
            return false;
        };
        let mut spans = vec![definition.header().name.span()];
        match definition {
            Definition::Table(table) => spans.extend(check_table(&table)),
            Definition::Index(index) => {
                spans.extend(index.terms.into_iter().map(|term| term.expression));
                spans.extend(index.predicate.into_iter().chain([index.options]));
            }
            Definition::View(view) => spans.push(view.query),
            Definition::Trigger(trigger) => {
                spans.extend(trigger.statements.into_iter().chain(trigger.condition))
            }
        }
        for span in spans {
            assert!(sql.get(span.clone()).is_some(), "{span:?}");
        }
        true
    },
    seeds: || seeds(SEEDS),
};

fn check_table(table: &Table<'_>) -> Vec<Span> {
    let mut spans = vec![table.body.clone(), table.options.clone()];
    for (position, column) in table.columns.iter().enumerate() {
        spans.extend([column.span.clone(), column.declared_type.clone()]);
        let _ = (
            table.default(position),
            table.generated(position),
            table.is_not_null(position),
        );
    }
    let mut made_up = Vec::new();
    for (constraint, name) in table.constraints.iter().zip(table.constraint_names()) {
        spans.push(constraint.rule_start..constraint.span.end);
        if let Rule::Check(expression) = &constraint.rule {
            spans.push(expression.clone());
        }
        if let (None, Some(name)) = (&constraint.name, name) {
            assert!(name.len() <= 63 && !made_up.contains(&name), "{name}");
            made_up.push(name);
        }
    }
    assert!(
        table
            .constraints
            .is_sorted_by(|a, b| a.span.end <= b.span.start)
    );
    spans
}
