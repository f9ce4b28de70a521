//! Fuzz properties of the values of settings, and of the redaction of statements for the log.

use std::time::Duration;

use dolerite_engine::sql::statement::{Assignment, Command};
use dolerite_engine::sql::{Kind, tokens};
use dolerite_engine::{ReadConsistency, Settings, Statement};
use dolerite_fuzzkit::{Check, seeds};

use super::settings::Setting;
use crate::monitor::redact::redact;

const SECRET: &str = "'\u{1f511}\u{1f510}\u{1f512}'";

pub const COMMANDS: Check = Check {
    holds: commands,
    seeds: || {
        seeds([
            "SET LOCAL statement_timeout TO '1min 2.5s'",
            "set session \"lock_timeout\" = 1500;",
            "SET read_consistency = local",
            "SET min_commit_number = DEFAULT",
            "RESET synchronous_commit",
            "SHOW commit_number",
            "SHOW SESSIONS",
            "SHOW DATABASES",
            "CREATE DATABASE IF NOT EXISTS b FROM [a] AS OF TIME '2026-03-01 14:30:00 +01'",
            "CREATE DATABASE b WITH TEMPLATE = a ENCODING 'UTF8' CONNECTION LIMIT -1",
            "DROP DATABASE IF EXISTS b",
            "CREATE USER ann PASSWORD 'it''s'",
            "ALTER USER \"é\" WITH PASSWORD $1",
            "CREATE TOKEN FOR ann",
            "GRANT WRITE ON DATABASE d TO ann",
            "REVOKE READ ON DATABASE d FROM ann",
            "KILL SESSION 7",
            "BEGIN READ ONLY AS OF COMMIT 7",
        ])
    },
};

fn commands(input: &[u8]) -> bool {
    let Ok(sql) = str::from_utf8(input) else {
        return false;
    };
    for literal in tokens(sql)
        .filter(|token| token.kind == Kind::String)
        .take(4)
    {
        let with_secret = [&sql[..literal.start], SECRET, &sql[literal.end()..]].concat();
        let shown = redact(&with_secret);
        assert!(!shown.contains(SECRET) || sql.contains(SECRET), "{shown}");
    }
    match Statement::new(sql).command() {
        Ok(Some(Command::Set(assignment))) => is_shown_as_set(assignment),
        command => matches!(command, Ok(Some(_))),
    }
}

/// What `SHOW` gives can be set again, and is then shown the same.
fn is_shown_as_set(Assignment { name, value, .. }: &Assignment) -> bool {
    let Ok(setting) = Setting::named(name) else {
        return false;
    };
    let mut settings = Settings {
        synchronous_commit: true,
        statement_timeout: Duration::ZERO,
        lock_timeout: Duration::ZERO,
        read_consistency: ReadConsistency::Linearizable,
        min_commit_number: Default::default(),
    };
    let is_valid = (value.as_ref()).is_none_or(|value| setting.set(&mut settings, value).is_some());
    let shown = setting.show(&settings);
    setting.set(&mut settings, &shown).unwrap();
    assert_eq!(setting.show(&settings), shown);
    is_valid
}
