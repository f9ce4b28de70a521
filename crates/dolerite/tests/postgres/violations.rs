//! The fields that say which constraint has failed. The names are those that PostgreSQL gives.

use crate::common::Server;
use crate::raw::Raw;

fn with_schema(schema: &str) -> (Server, Raw) {
    let server = Server::start();
    let mut client = Raw::connect(&server);
    client.set_up(schema);
    (server, client)
}

/// The code, schema, table, column, constraint and detail of the error that `sql` must end in.
#[track_caller]
fn fields(client: &mut Raw, sql: &str) -> String {
    assert!(client.query(sql).contains("ERROR"), "{sql}");
    let fields = "CstcnD"
        .chars()
        .filter_map(|key| client.error.get(&key).cloned());
    Vec::from_iter(fields).join(" ")
}

#[test]
fn keys_checks_and_not_null_are_named() {
    let (_server, mut client) = with_schema(
        r#"CREATE TABLE t(id INTEGER PRIMARY KEY, a UNIQUE, "b.c" NOT NULL DEFAULT 0 CHECK ("b.c" >= 0), d, e,
                          CONSTRAINT pair UNIQUE (d, e), CHECK (d <> e), CONSTRAINT small CHECK (e < 9));
           CREATE TABLE twin(d, e, f, g, CHECK (d <> e));
           CREATE UNIQUE INDEX by_f ON twin(f); CREATE UNIQUE INDEX by_g ON twin(lower(g));
           CREATE TABLE feed(a); CREATE TRIGGER r AFTER INSERT ON feed BEGIN INSERT INTO t(a) VALUES (new.a); END;
           INSERT INTO t VALUES (1, 1, 1, 1, 2); INSERT INTO twin VALUES (1, 2, 1, 'a')"#,
    );
    for (sql, expected) in [
        ("INSERT INTO t(id) VALUES (1)", "23505 public t t_pkey"),
        (
            "INSERT INTO T(a) VALUES (1) RETURNING id",
            "23505 public t t_a_key",
        ),
        (
            "INSERT OR ROLLBACK INTO t(d, e) VALUES (1, 2)",
            "23505 public t pair",
        ),
        ("INSERT INTO feed VALUES (1)", "23505 public t t_a_key"),
        ("INSERT INTO twin(f) VALUES (1)", "23505 public twin by_f"),
        ("INSERT INTO twin(g) VALUES ('A')", "23505 public twin by_g"),
        (r#"UPDATE t SET "b.c" = NULL"#, "23502 public t b.c"),
        (r#"UPDATE t SET "b.c" = -1"#, "23514 public t t_b.c_check"),
        ("UPDATE t SET e = 9", "23514 public t small"),
        ("UPDATE t SET d = e", "23514 public t t_check"),
        ("UPDATE twin SET d = e", "23514 public twin twin_check"),
        (
            "CREATE TABLE n(a UNIQUE); INSERT INTO n VALUES (1), (1)",
            "23505 public n n_a_key",
        ),
        (
            "CREATE TEMP TABLE n(a NOT NULL); INSERT INTO n VALUES (NULL)",
            "23502 pg_temp n a",
        ),
    ] {
        assert_eq!(fields(&mut client, sql), expected, "{sql}");
    }
}

#[test]
fn a_constraint_that_cannot_be_told_from_another_is_not_named() {
    let (_server, mut client) = with_schema(
        "CREATE TABLE t(a, b); INSERT INTO t VALUES (1, 2);
         CREATE UNIQUE INDEX one ON t(a) WHERE b = 1; CREATE UNIQUE INDEX two ON t(a) WHERE b = 2",
    );
    assert_eq!(
        fields(&mut client, "INSERT INTO t VALUES (1, 2)"),
        "23505 public t"
    );
}

const SHOP: &str = "
    CREATE TABLE users(id INTEGER PRIMARY KEY);
    CREATE TABLE items(maker TEXT, code INT, PRIMARY KEY (maker, code));
    CREATE TABLE orders(id INTEGER PRIMARY KEY, buyer REFERENCES users ON DELETE CASCADE, seller REFERENCES users,
                        maker, code, CONSTRAINT item FOREIGN KEY (maker, code) REFERENCES items ON DELETE RESTRICT);
    CREATE TABLE notes(about REFERENCES orders(id), author REFERENCES users, PRIMARY KEY (about, author)) WITHOUT ROWID;
    CREATE TABLE later(a REFERENCES users DEFERRABLE INITIALLY DEFERRED, b REFERENCES users DEFERRABLE INITIALLY DEFERRED);
    INSERT INTO users VALUES (1), (2), (3); INSERT INTO items VALUES ('it''s', 5);
    INSERT INTO orders VALUES (10, 1, 2, 'it''s', 5); INSERT INTO notes VALUES (10, 3)";

#[test]
fn the_foreign_key_that_has_failed_is_found() {
    let (_server, mut client) = with_schema(SHOP);
    // An orphan that was there before is never blamed.
    client.set_up("PRAGMA foreign_keys = OFF");
    client.set_up("INSERT INTO orders(id, buyer) VALUES (11, 77)");
    client.set_up("PRAGMA foreign_keys = ON");
    let absent = |key: &str, parent: &str| format!("{key} is not present in table \"{parent}\".");
    let needed =
        |key: &str, child: &str| format!("{key} is still referenced from table \"{child}\".");
    for (sql, names, detail) in [
        (
            "INSERT INTO orders(buyer, seller) VALUES (9, 1)",
            "orders orders_buyer_fkey",
            absent("(buyer)=(9)", "users"),
        ),
        (
            "INSERT INTO orders(buyer, seller) VALUES (1, 1), (1, 9)",
            "orders orders_seller_fkey",
            absent("(seller)=(9)", "users"),
        ),
        (
            "UPDATE orders SET seller = 9 WHERE id = 11",
            "orders orders_seller_fkey",
            absent("(seller)=(9)", "users"),
        ),
        (
            "UPDATE orders SET code = 6",
            "orders item",
            absent("(maker, code)=(it's, 6)", "items"),
        ),
        (
            "INSERT INTO notes VALUES (10, 9)",
            "notes notes_author_fkey",
            absent("(author)=(9)", "users"),
        ),
        (
            "DELETE FROM users WHERE id = 2",
            "orders orders_seller_fkey",
            needed("(id)=(2)", "orders"),
        ),
        (
            "DELETE FROM users WHERE id = 1",
            "notes notes_about_fkey",
            needed("(id)=(10)", "notes"),
        ),
        (
            "UPDATE users SET id = 4 WHERE id = 3",
            "notes notes_author_fkey",
            needed("(id)=(3)", "notes"),
        ),
        (
            "DELETE FROM items",
            "orders item",
            needed("(maker, code)=(it's, 5)", "orders"),
        ),
        (
            "INSERT INTO later VALUES (1, 9)",
            "later later_b_fkey",
            absent("(b)=(9)", "users"),
        ),
    ] {
        let expected = format!("23503 public {names} Key {detail}");
        assert_eq!(fields(&mut client, sql), expected, "{sql}");
        assert_eq!(
            fields(&mut client, &format!("BEGIN; {sql}; COMMIT")),
            expected,
            "{sql}"
        );
        client.set_up("ROLLBACK");
    }
    let counts = "SELECT count(*) FROM users UNION ALL SELECT count(*) FROM orders UNION ALL SELECT count(*) FROM later";
    assert_eq!(client.rows(counts), "(3)(2)(0)");
}

#[test]
fn the_search_leaves_the_transaction_as_it_was() {
    let (_server, mut client) = with_schema(SHOP);
    client.set_up("BEGIN; INSERT INTO later VALUES (9, NULL); DECLARE c CURSOR FOR SELECT id FROM users; SAVEPOINT s");
    assert!(
        fields(&mut client, "INSERT INTO orders(seller) VALUES (8)").contains("orders_seller_fkey")
    );
    client.set_up("ROLLBACK TO s");
    assert_eq!(client.rows("FETCH ALL c"), "(1)(2)(3)");
    assert_eq!(
        client.rows("SELECT last_insert_rowid(), count(*) FROM orders"),
        "(1,1)"
    );
    // Keys are immediate again, and the deferred violation still counts.
    assert!(fields(&mut client, "DELETE FROM items").starts_with("23503"));
    client.set_up("ROLLBACK TO s");
    assert!(fields(&mut client, "COMMIT").contains("later_a_fkey"));
    assert_eq!(client.rows("SELECT count(*) FROM later"), "(0)");
}

#[test]
fn a_new_constraint_that_the_rows_do_not_meet_is_named() {
    let (_server, mut client) = with_schema(
        "CREATE TABLE p(id INTEGER PRIMARY KEY); CREATE TABLE t(a, b); INSERT INTO t VALUES (1, NULL), (1, 2)",
    );
    for (sql, expected) in [
        ("CREATE UNIQUE INDEX ON t(a)", "23505 public t t_a_idx"),
        ("ALTER TABLE t ADD PRIMARY KEY (a)", "23505 public t t_pkey"),
        (
            "ALTER TABLE t ADD CONSTRAINT one UNIQUE (a)",
            "23505 public t one",
        ),
        (
            "ALTER TABLE t ADD CHECK (a > 1)",
            "23514 public t t_a_check",
        ),
        ("ALTER TABLE t ALTER b SET NOT NULL", "23502 public t b"),
        (
            "ALTER TABLE t ADD FOREIGN KEY (b) REFERENCES p",
            "23503 public t t_b_fkey",
        ),
    ] {
        assert_eq!(fields(&mut client, sql), expected, "{sql}");
    }
}

#[test]
fn a_long_statement_is_not_run_again() {
    let (_server, mut client) = with_schema(SHOP);
    let insert =
        |rows| format!("INSERT INTO orders(seller) SELECT 9 FROM generate_series(1, {rows})");
    assert!(fields(&mut client, &insert(10_000)).contains("orders_seller_fkey"));
    assert_eq!(fields(&mut client, &insert(100_000)), "23503");
}

#[test]
fn the_search_never_rolls_the_transaction_back() {
    for (clause, trigger, statement) in [
        ("", "TRIGGER", "DELETE FROM p"),
        ("", "TEMP TRIGGER", "DELETE FROM p"),
        ("", "", "UPDATE OR ROLLBACK p SET id = id + 10, u = 0"),
        (
            "ON CONFLICT ROLLBACK",
            "",
            "UPDATE p SET id = id + 10, u = 0",
        ),
    ] {
        let (_server, mut client) = with_schema(&format!(
            "CREATE TABLE p(id INTEGER PRIMARY KEY, u UNIQUE {clause}); CREATE TABLE kept(a);
             CREATE TABLE c(p REFERENCES p ON DELETE RESTRICT ON UPDATE RESTRICT);
             INSERT INTO p VALUES (1, 1), (2, 2); INSERT INTO c VALUES (1)"
        ));
        if !trigger.is_empty() {
            client.set_up(&format!(
                "CREATE {trigger} r AFTER DELETE ON p BEGIN SELECT raise(ROLLBACK, 'no'); END"
            ));
        }
        client.set_up("BEGIN; INSERT INTO kept VALUES (1); SAVEPOINT s");
        assert_eq!(fields(&mut client, statement), "23503 public c c_p_fkey");
        client.set_up("ROLLBACK TO s; COMMIT");
        assert_eq!(client.rows("SELECT count(*) FROM kept"), "(1)");
    }
}

#[test]
fn a_replay_compares_the_values_that_an_error_has_shown() {
    let (server, mut client) = with_schema(
        "CREATE TABLE p(id INTEGER PRIMARY KEY); CREATE TABLE c(p REFERENCES p);
         CREATE TABLE source(a, b); INSERT INTO source VALUES (5, 0); CREATE TABLE t(a)",
    );
    for (column, outcome) in [("b", "COMMIT"), ("a", "40001")] {
        client.set_up("BEGIN CONCURRENT; INSERT INTO t VALUES (1); SAVEPOINT s");
        assert!(fields(&mut client, "INSERT INTO c SELECT a FROM source").contains("(p)=(5)"));
        client.set_up("ROLLBACK TO s");
        Raw::connect(&server).set_up(&format!("UPDATE source SET {column} = 6"));
        let replies = client.query("COMMIT");
        assert!(replies.contains(outcome), "{replies}");
    }
}
