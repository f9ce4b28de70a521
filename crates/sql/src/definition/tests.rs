use super::*;

#[test]
fn a_table_is_read_into_its_parts() {
    let sql = "CREATE TABLE t (id \"integer\", a numeric(9, 2) DEFAULT -1.5 NOT NULL COLLATE x, generated, \
               b REFERENCES p ON DELETE SET NULL NOT NULL DEFERRABLE INITIALLY DEFERRED, \
               c int GENERATED ALWAYS AS (a + 1) STORED, PRIMARY KEY (id DESC) CHECK (a)) STRICT";
    let table = Table::parse(sql).unwrap();
    let types: Vec<_> = (0..5).map(|column| table.declared_type(column)).collect();
    assert_eq!(types, ["\"integer\"", "numeric(9, 2)", "", "", "int"]);
    assert_eq!(
        (table.default(1), table.collation(1)),
        (Some("-1.5"), Some("x"))
    );
    assert_eq!(table.generated(4), Some(("a + 1", true)));
    assert_eq!(table.rowid_column(), Some(0));
    assert!(table.strict && table.is_not_null(3) && !table.is_not_null(2));
    let Rule::ForeignKey(key) = &table.constraints_on(3)[0].rule else {
        panic!("no foreign key");
    };
    assert!(key.initially_deferred && key.on_delete == Action::SetNull);
}

#[test]
fn constraints_have_postgresqls_names() {
    let sql = "CREATE TABLE t (a PRIMARY KEY CHECK (a > 0) CHECK (abs(a) < 9) DEFAULT 1, b NOT NULL REFERENCES p, \
               abs CONSTRAINT mine UNIQUE, UNIQUE (A, b), CHECK (a < b))";
    let names = Table::parse(sql).unwrap().constraint_names();
    let names: Vec<_> = names.into_iter().flatten().collect();
    assert_eq!(
        names.join(" "),
        "t_pkey t_a_check t_a_check1 t_b_not_null t_b_fkey mine t_a_b_key t_check"
    );
    let long = default_name(&"t".repeat(50), &[&"c".repeat(40)], "fkey");
    assert_eq!(long, format!("{}_{}_fkey", "t".repeat(29), "c".repeat(28)));
}

#[test]
fn a_term_ends_with_its_collation_and_order() {
    let sql =
        "CREATE INDEX i ON t (desc DESC, (a) COLLATE x, a COLLATE y || b, f(a)) WHERE a IN (1, 2)";
    let index = Index::parse(sql).unwrap();
    let terms: Vec<_> = (index.terms.iter())
        .map(|term| {
            (
                &sql[term.expression.clone()],
                term.column.is_some(),
                term.descending,
            )
        })
        .collect();
    let expected = [
        ("desc", true, true),
        ("(a)", true, false),
        ("a COLLATE y || b", false, false),
        ("f(a)", false, false),
    ];
    assert_eq!(terms, expected);
    assert_eq!(&sql[index.predicate.unwrap()], "a IN (1, 2)");
}

#[test]
fn a_column_named_begin_does_not_start_a_body() {
    let sql = "CREATE TRIGGER r UPDATE OF a ON t WHEN new.begin BEGIN SELECT 1; DELETE FROM u; END";
    let trigger = Trigger::parse(sql).unwrap();
    assert_eq!(&sql[trigger.condition.unwrap()], "new.begin");
    assert_eq!(&sql[trigger.statements[1].clone()], "DELETE FROM u");
}
