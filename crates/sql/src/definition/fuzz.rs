//! Any text is read or refused, and what is read lies inside the text.

use dolerite_fuzzkit::{Check, seeds};

use super::{Alteration, Change, Definition, Draft, Rule, Span, Table, renamed};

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
                spans.extend(index.predicate.into_iter().chain(index.options));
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

/// Whatever a statement does to a table's definition, the result is a definition of that table, with no column that it did not ask for.
pub const CHANGES: Check = Check {
    holds: |input| {
        let sql = String::from_utf8_lossy(input);
        let Ok(change) = Change::parse(&sql) else {
            return false;
        };
        change.is_native(&sql);
        if let Change::AlterTable { actions, .. } = &change {
            for original in &SEEDS[..2] {
                check_edits(original, &sql, actions);
            }
        }
        true
    },
    seeds: || {
        seeds([
            "ALTER TABLE IF EXISTS ONLY t ALTER a TYPE text COLLATE nocase USING a || 1, ALTER COLUMN b SET DEFAULT 1 + 2",
            "ALTER TABLE t ADD COLUMN IF NOT EXISTS d int UNIQUE DEFAULT (3), ALTER a DROP NOT NULL, ALTER b SET NOT NULL",
            "ALTER TABLE t ADD CONSTRAINT f FOREIGN KEY (a) REFERENCES p NOT VALID, DROP CONSTRAINT t_pkey CASCADE",
            "ALTER TABLE t ALTER COLUMN a TO a integer NOT NULL, DROP CONSTRAINT u, ALTER id RESTART WITH 5",
            "ALTER TABLE t ALTER id ADD GENERATED ALWAYS AS IDENTITY, ALTER c SET EXPRESSION AS (1), SET (fillfactor = 9)",
            "ALTER TABLE t RENAME CONSTRAINT n TO m;",
            "ALTER TABLE t SET COMMENT 'it''s */ here', ALTER a SET COMMENT ' /* COMMENT ', SET COMMENT '*'",
            "ALTER INDEX i RENAME TO j",
            "DROP TABLE IF EXISTS a, main.b CASCADE",
            "TRUNCATE TABLE ONLY a, b RESTART IDENTITY RESTRICT",
        ])
    },
};

fn check_edits(original: &str, sql: &str, actions: &[Alteration<'_>]) {
    let mut draft = Draft::new(original);
    let mut columns = draft.table().unwrap().columns.len();
    for action in actions {
        let position = |name: &str| draft.table().unwrap().constraint_named(name);
        let _ = match action {
            Alteration::AddColumn { column, .. } => {
                draft.add_column(sql, column).map(|()| columns += 1)
            }
            Alteration::AlterColumn(name, change) => draft.alter_column(sql, &name.text, change),
            Alteration::SetComment(column, text) => {
                let column = column.as_ref().map(|name| &*name.text);
                draft.set_comment(column, &text.text).inspect(|()| {
                    let table = draft.table().unwrap();
                    let stored = table.comment(column.and_then(|name| table.position(name)));
                    assert_eq!(stored.unwrap_or_default(), text.text);
                })
            }
            Alteration::AddConstraint(constraint) => draft.add_constraint(sql, constraint),
            Alteration::DropConstraint { name, .. } => {
                position(&name.text).map_or(Ok(()), |position| draft.drop_constraint(position))
            }
            Alteration::RenameConstraint(from, to) => {
                draft.rename_constraint(position(&from.text).unwrap_or(0), &to.text)
            }
            _ => Ok(()),
        };
        // SQLite refuses what does not parse, such as a column whose name is a keyword.
        let Ok(table) = draft.table() else { return };
        assert!(table.columns.len() <= columns, "{}", draft.sql());
        assert_eq!(
            Table::parse(&renamed(&table, "other", "other"))
                .unwrap()
                .name(),
            "other"
        );
    }
}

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
