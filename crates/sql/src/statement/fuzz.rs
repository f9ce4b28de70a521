//! The fuzz property of the classification, and of the parsers of the commands that SQLite never sees.

use dolerite_fuzzkit::{Check, seeds};

use super::{Classification, Verb};
use crate::{Kind, tokens};

pub const STATEMENTS: Check = Check {
    holds: statements,
    seeds: || {
        seeds([
            "WITH x(a) AS (SELECT 1) DELETE FROM t",
            "BEGIN IMMEDIATE TRANSACTION t",
            "START TRANSACTION ISOLATION LEVEL READ COMMITTED, READ ONLY",
            "BEGIN READ ONLY AS OF TIME '2026-03-01 14:30:00'",
            "ROLLBACK TRANSACTION TO SAVEPOINT \"s\"",
            "CREATE UNIQUE INDEX i ON t (a)",
            "PRAGMA temp.user_version = 1",
            "SET LOCAL search_path TO public, 'a', -1",
            "SET SESSION CHARACTERISTICS AS TRANSACTION READ WRITE",
            "SHOW TIME ZONE",
            "CREATE DATABASE b WITH TEMPLATE = a ENCODING 'UTF8' CONNECTION LIMIT -1",
            "DROP DATABASE IF EXISTS b WITH (FORCE)",
            "ALTER USER \"é\" WITH PASSWORD $1 NOSUPERUSER",
            "GRANT READ, WRITE ON DATABASE d TO ann",
            "DECLARE c BINARY CURSOR WITHOUT HOLD FOR SELECT 1",
            "FETCH FORWARD 10 FROM c",
            "DEALLOCATE PREPARE s",
            "COPY t (a) FROM STDIN",
        ])
    },
};

/// Between tokens, a comment is as good as a space or as nothing.
fn statements(input: &[u8]) -> bool {
    let Ok(sql) = str::from_utf8(input) else {
        return false;
    };
    let summary = |sql: &str| {
        let found = Classification::of(sql);
        let command = found.command().ok().map(|it| format!("{it:?}"));
        let flags = [
            found.may_write(),
            found.runs_alone(),
            found.creates_temp_object(),
        ];
        (
            found.verb(),
            found.tag(),
            found.begin(),
            found.savepoint().to_owned(),
            flags,
            command,
        )
    };
    if tokens(sql).all(|token| {
        token.kind != Kind::Other && (token.is("(") || !token.text.contains(['(', ':']))
    }) {
        let spaced = String::from_iter(tokens(sql).flat_map(|token| [token.text, " /*;*/ "]));
        assert_eq!(summary(&spaced), summary(sql), "{spaced}");
    }
    let found = Classification::of_postgres(sql);
    found.verb() != Verb::Other || !found.tag().is_empty()
}
