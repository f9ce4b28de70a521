//! `verify` on an imported file whose schema needs what only its own application has.

use std::fs;
use std::process::Command;

use crate::common::{BINARY, Server, scratch};
use crate::{ROWS, assert_fails, command, outcome, query, sqlite_file};

/// A schema, a word of it that is then replaced by `own`, and what `verify` says of the table `x`.
const FOREIGN: [(&str, &str, &str); 10] = [
    (
        "CREATE TABLE x(a TEXT COLLATE NOCASE UNIQUE)",
        "NOCASE",
        "no such collation sequence: own",
    ),
    (
        "CREATE TABLE x(a TEXT COLLATE NOCASE PRIMARY KEY) WITHOUT ROWID",
        "NOCASE",
        "no such collation sequence: own",
    ),
    (
        "CREATE TABLE x(a); CREATE INDEX i ON x(hex(a))",
        "hex",
        "unknown function: own()",
    ),
    (
        "CREATE TABLE x(a); CREATE INDEX i ON x(a) WHERE hex(a) > ''",
        "hex",
        "unknown function: own()",
    ),
    (
        "CREATE TABLE x(a, b AS (hex(a)) NOT NULL)",
        "hex",
        "unknown function: own()",
    ),
    (
        "CREATE VIRTUAL TABLE x USING fts5(a, tokenize = porter)",
        "porter",
        "no such tokenizer: own",
    ),
    (
        "CREATE VIRTUAL TABLE x USING fts5(a, tokenize = 'porter ascii')",
        "ascii",
        "error in tokenizer constructor",
    ),
    (
        "CREATE VIRTUAL TABLE x USING fts4(a, tokenize=porter)",
        "porter",
        "unknown tokenizer: own",
    ),
    (
        "CREATE VIRTUAL TABLE x USING fts5(a)",
        "fts5",
        "no such module: own",
    ),
    (
        "CREATE VIRTUAL TABLE x USING fts4(a)",
        "fts4",
        "no such module: own",
    ),
];

fn foreign(schema: &str, word: &str) -> String {
    format!(
        "{ROWS} {schema}; INSERT INTO x(a) VALUES ('one'), ('two'); PRAGMA writable_schema = ON;
         UPDATE sqlite_schema SET sql = replace(sql, '{word}', 'own') WHERE tbl_name = 'x'"
    )
}

fn verify(server: &Server) -> Command {
    let mut command = Command::new(BINARY);
    command.args(["verify", &format!("--server=http://{}", server.http)]);
    command
}

#[test]
fn verify_passes_and_names_what_it_skipped_on_the_server_and_in_the_backup() {
    let folder = scratch();
    let backup = format!("--backup=file://{}", folder.path().display());
    let server = Server::with(&[&backup]);
    for (index, (schema, word, _)) in FOREIGN.iter().enumerate() {
        let name = format!("d{index}");
        let (path, _) = sqlite_file(&server, &name, &foreign(schema, word));
        outcome(&mut command(&server, "import", &name, &path)).unwrap();
    }
    for (flags, times) in [(&[][..], 1), (&[&backup], 2)] {
        let output = verify(&server).args(flags).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let output_text = String::from_utf8(output.stdout).unwrap();
        for (index, (.., reason)) in FOREIGN.iter().enumerate() {
            let line = format!("d{index}: table x: {reason}\n");
            assert_eq!(
                output_text.matches(&line).count(),
                times,
                "{line}in {output_text}"
            );
        }
        assert_eq!(
            output_text.matches(": table ").count(),
            times * FOREIGN.len(),
            "{output_text}"
        );
    }
}

#[test]
fn the_other_tables_are_still_checked() {
    let mut server = Server::start();
    for (index, (schema, word, _)) in FOREIGN.iter().enumerate() {
        let name = format!("d{index}");
        let (path, connection) = sqlite_file(&server, &name, &foreign(schema, word));
        outcome(&mut command(&server, "import", &name, &path)).unwrap();

        // The index then no longer agrees with its table.
        let spoil = "PRAGMA writable_schema = ON;
            UPDATE sqlite_schema SET sql = 'CREATE INDEX by_body ON t(id)' WHERE name = 'by_body'";
        connection.execute_batch(spoil).unwrap();
        assert_fails(&mut command(&server, "import", "bad", &path), "by_body");
        query(&server, &name, spoil);
    }
    server.restart();
    let output_text = outcome(&mut verify(&server)).unwrap_err();
    for index in 0..FOREIGN.len() {
        let is_named =
            |line: &str| line.contains(&format!("d{index}: ")) && line.contains("by_body");
        assert!(
            output_text.lines().any(is_named),
            "d{index} in {output_text}"
        );
    }
}

#[test]
fn the_pages_of_a_table_with_an_unknown_function_are_still_checked() {
    let server = Server::start();
    let (schema, word, _) = FOREIGN[2];
    let (path, connection) = sqlite_file(&server, "foreign", &foreign(schema, word));
    let place =
        "SELECT (rootpage - 1) * page_size FROM sqlite_schema, pragma_page_size WHERE name = 'i'";
    let start: u32 = connection.query_row(place, [], |row| row.get(0)).unwrap();
    let mut bytes = fs::read(&path).unwrap();
    // The low byte of the page's count of cells.
    bytes[start as usize + 4] -= 1;
    fs::write(&path, bytes).unwrap();
    assert_fails(&mut command(&server, "import", "bad", &path), "is corrupt");
}
