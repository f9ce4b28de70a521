//! A session's variables: PostgreSQL's that drivers set and read, and the record of the engine's.
//!
//! As in PostgreSQL, a change is undone if its transaction or savepoint rolls back, and a local one in any case.
//! A value that the server could not honour is refused, never accepted and ignored.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use dolerite_node::{SQLITE_VERSION, SavedSettings, Session, Statement};
use dolerite_sql::postgres::catalog::{SessionFacts, Setting};
use dolerite_sql::postgres::time::{Style, Zone};
use dolerite_sql::statement::DEFAULT_READ_ONLY;
pub use dolerite_sql::statement::READ_ONLY;

use super::codec::parse_bool;
use super::error::{PgError, Result, code, excerpt};
use super::reply;

pub const UNTYPED_PARAMETERS: &str = "untyped_parameters";
pub const ROLE: &str = "role";
const USER: &str = "session_authorization";
const VERSION: &str = "server_version";

const DAY_FIRST: &str = "ISO, DMY";

const MAX_VALUE: usize = 1 << 10;

/// Starts with a version of PostgreSQL, by which clients choose what to send, and then names this server.
pub fn server_version() -> &'static str {
    static TEXT: LazyLock<String> = LazyLock::new(|| {
        format!(
            "16.0 (Dolerite {}; SQLite {SQLITE_VERSION})",
            env!("CARGO_PKG_VERSION")
        )
    });
    &TEXT
}

/// The variables that differ from their initial values, by name in lower case.
pub type Assignments = BTreeMap<String, String>;

enum Rule {
    Fixed,
    /// The variable keeps its initial value, which satisfies a request for any of these.
    Satisfies(&'static [&'static str]),
    OneOf(&'static [&'static str]),
    Boolean,
    Zone,
    DateStyle,
    /// The variable takes any value, and has no effect on this server.
    Any,
}

pub struct Variable {
    pub name: &'static str,
    initial: &'static str,
    rule: Rule,
}

const fn variable(name: &'static str, initial: &'static str, rule: Rule) -> Variable {
    Variable {
        name,
        initial,
        rule,
    }
}

const ISOLATION: Rule = Rule::Satisfies(&[
    "serializable",
    "repeatable read",
    "read committed",
    "read uncommitted",
]);

/// The client is told these when it connects, and whenever one changes.
static REPORTED: [Variable; 12] = [
    variable("application_name", "", Rule::Any),
    variable(
        "client_encoding",
        "UTF8",
        Rule::Satisfies(&["utf8", "utf-8", "unicode", "sql_ascii"]),
    ),
    variable("DateStyle", "ISO, MDY", Rule::DateStyle),
    variable(DEFAULT_READ_ONLY, "off", Rule::Boolean),
    variable("in_hot_standby", "off", Rule::Fixed),
    variable("integer_datetimes", "on", Rule::Fixed),
    variable(
        "IntervalStyle",
        "postgres",
        Rule::OneOf(&["postgres", "iso_8601"]),
    ),
    variable("server_encoding", "UTF8", Rule::Fixed),
    variable(VERSION, "", Rule::Fixed),
    variable(USER, "", Rule::Fixed),
    variable(
        "standard_conforming_strings",
        "on",
        Rule::Satisfies(&["on", "true", "1"]),
    ),
    variable("TimeZone", "UTC", Rule::Zone),
];

static UNREPORTED: [Variable; 22] = [
    variable("bytea_output", "hex", Rule::Satisfies(&["hex"])),
    variable("check_function_bodies", "on", Rule::Boolean),
    variable("client_min_messages", "notice", Rule::Any),
    variable("default_table_access_method", "heap", Rule::Any),
    variable("default_tablespace", "", Rule::Any),
    variable("default_transaction_isolation", "serializable", ISOLATION),
    variable("extra_float_digits", "1", Rule::Any),
    variable(
        "idle_in_transaction_session_timeout",
        "0",
        Rule::Satisfies(&["0"]),
    ),
    variable("jit", "off", Rule::Boolean),
    variable("max_identifier_length", "63", Rule::Fixed),
    variable("max_index_keys", "32", Rule::Fixed),
    variable(
        "password_encryption",
        "scram-sha-256",
        Rule::Satisfies(&["scram-sha-256"]),
    ),
    variable(ROLE, "none", Rule::Any),
    variable("row_security", "on", Rule::Boolean),
    variable(
        "search_path",
        "public",
        Rule::Satisfies(&["public", "$user", "pg_catalog", "main", ""]),
    ),
    variable("server_version_num", "160000", Rule::Fixed),
    variable("transaction_isolation", "serializable", ISOLATION),
    variable(READ_ONLY, "off", Rule::Boolean),
    variable("transaction_timeout", "0", Rule::Satisfies(&["0"])),
    variable(
        UNTYPED_PARAMETERS,
        "unknown",
        Rule::OneOf(&["unknown", "text"]),
    ),
    variable("work_mem", "4MB", Rule::Any),
    variable("xmloption", "content", Rule::Any),
];

/// A name that is not found here is the engine's to accept or refuse.
pub fn find(name: &str) -> Option<&'static Variable> {
    REPORTED
        .iter()
        .chain(&UNREPORTED)
        .find(|known| known.name.eq_ignore_ascii_case(name))
}

/// The value that `name` takes when it is set to `value`.
pub fn normalize(name: &str, value: &str) -> Result<String> {
    let refuse = |allowed: &str| {
        let shown = excerpt(value.as_bytes());
        let message = format!("{name} cannot be {shown}: the server supports {allowed}");
        PgError::new(code::INVALID_SETTING, message)
    };
    if value.len() > MAX_VALUE {
        return Err(refuse(&format!("up to {MAX_VALUE} bytes")));
    }
    let Some(known) = find(name) else {
        return Ok(value.to_owned());
    };
    let lower = value.to_ascii_lowercase();
    Ok(match known.rule {
        Rule::Any => value,
        Rule::Zone => return Ok(Zone::from_setting(value)?.name().to_owned()),
        Rule::DateStyle => date_style(&lower).ok_or_else(|| refuse("ISO, with MDY or DMY"))?,
        Rule::Fixed => {
            let message = format!("parameter \"{name}\" cannot be changed");
            return Err(PgError::new(code::FIXED_SETTING, message));
        }
        Rule::Satisfies(requests) => {
            let mut parts = lower
                .split(',')
                .map(|part| part.trim_matches([' ', '\'', '"']));
            if !parts.all(|part| requests.contains(&part)) {
                return Err(refuse(&format!("only {}", known.initial)));
            }
            known.initial
        }
        Rule::OneOf(choices) if choices.contains(&lower.as_str()) => &lower,
        Rule::OneOf(choices) => return Err(refuse(&choices.join(" and "))),
        Rule::Boolean => match parse_bool(value).ok_or_else(|| refuse("on and off"))? {
            true => "on",
            false => "off",
        },
    }
    .to_owned())
}

/// Dates are always shown as in ISO 8601. The order decides how one like `03/04/2026` is read.
fn date_style(request: &str) -> Option<&'static str> {
    let mut style = "ISO, MDY";
    for part in request.split(',') {
        match part.trim_matches([' ', '\'', '"']) {
            "iso" | "mdy" | "us" => {}
            "dmy" | "euro" | "european" => style = DAY_FIRST,
            _ => return None,
        }
    }
    Some(style)
}

pub struct Settings {
    user: String,
    /// What the client asked for when it connected, to which RESET returns.
    defaults: Assignments,
    current: Assignments,
    saved: SavedSettings<Assignments>,
    /// The values last announced to the client, if a variable has been set since.
    announced: Option<Assignments>,
    read_only: bool,
    zone: Zone,
}

impl Settings {
    pub fn new(user: String) -> Self {
        Self {
            user,
            defaults: Assignments::new(),
            current: Assignments::new(),
            saved: SavedSettings::default(),
            announced: None,
            read_only: false,
            zone: Zone::default(),
        }
    }

    pub fn zone(&self) -> &Zone {
        &self.zone
    }

    pub fn current(&self) -> &Assignments {
        &self.current
    }

    pub fn defaults(&self) -> &Assignments {
        &self.defaults
    }

    pub fn make_defaults(&mut self) {
        self.defaults = self.current.clone();
    }

    pub fn is_read_only(&self) -> bool {
        self.read_only
    }

    pub fn get(&self, known: &Variable) -> &str {
        match known.name {
            USER => &self.user,
            VERSION => server_version(),
            READ_ONLY if self.read_only => "on",
            _ => value_in(&self.current, known),
        }
    }

    /// What `current_setting()` and its kin read, as the value of a parameter.
    pub fn session_facts(&self, session: &Session) -> String {
        let is_set = |name: &str| self.current.contains_key(&name.to_ascii_lowercase());
        let own = REPORTED.iter().chain(&UNREPORTED).map(|known| Setting {
            name: known.name.into(),
            value: self.get(known).into(),
            initial: Some(known.initial.into()),
            is_fixed: matches!(known.rule, Rule::Fixed),
            is_set: is_set(known.name),
        });
        let engines = session.settings().map(|(name, value)| Setting {
            name: name.into(),
            value: value.into(),
            initial: None,
            is_fixed: false,
            is_set: is_set(name),
        });
        let (pid, settings) = (session.cancel_key().id, own.chain(engines).collect());
        SessionFacts { pid, settings }.to_json()
    }

    /// There are no roles but users, and a session cannot change its user. Flyway sets the one that it has.
    pub fn check_role(&self, role: &str) -> Result<String> {
        if role == "none" || role == self.user {
            return Ok(role.to_owned());
        }
        let message = format!("permission denied to set role {}", excerpt(role.as_bytes()));
        Err(PgError::new(code::PERMISSION_DENIED, message).hint("Connect as that user instead."))
    }

    pub fn describes_untyped_as_text(&self) -> bool {
        self.current
            .get(UNTYPED_PARAMETERS)
            .is_some_and(|value| value == "text")
    }

    /// Records a change made by the transaction in progress.
    pub fn assign(&mut self, name: &str, value: Option<String>, local: bool) {
        let on_commit = self.saved.before_change(&self.current);
        let change = |assignments: &mut Assignments| match &value {
            Some(value) => assignments.insert(name.to_owned(), value.clone()),
            None => assignments.remove(name),
        };
        if !local && name != READ_ONLY {
            change(on_commit);
        }
        let mut next = self.current.clone();
        change(&mut next);
        self.replace(next);
    }

    /// The variables to go on with, if the transaction that has just ended changed any.
    pub fn end_transaction(&mut self, committed: bool) -> Option<Assignments> {
        if self.saved.is_empty() {
            return None;
        }
        let mut lasting = self.current.clone();
        if committed {
            self.saved.commit(&lasting);
        }
        self.saved.end_transaction(&mut lasting);
        Some(lasting)
    }

    /// Follows a statement that has succeeded, if it is about a savepoint. The session does the same for its settings.
    pub fn follow_savepoints(&mut self, statement: &Statement) {
        if !self.saved.is_empty() {
            let mut next = self.current.clone();
            self.saved.follow_savepoints(statement, &mut next);
            self.replace(next);
        }
    }

    pub fn replace(&mut self, assignments: Assignments) {
        let previous = std::mem::replace(&mut self.current, assignments);
        self.announced.get_or_insert(previous);
        let read_only = self
            .current
            .get(READ_ONLY)
            .or(self.current.get(DEFAULT_READ_ONLY));
        self.read_only = read_only.is_some_and(|value| value == "on");
        let value = |name| self.current.get(name).map(String::as_str);
        let zone = value("timezone").and_then(|name| Zone::from_setting(name).ok());
        self.zone = zone.unwrap_or_default().with_style(Style {
            day_first: value("datestyle") == Some(DAY_FIRST),
            iso_intervals: value("intervalstyle") == Some("iso_8601"),
        });
    }

    pub fn announce_all(&mut self, out: &mut Vec<u8>) {
        self.announced = None;
        for known in &REPORTED {
            reply::parameter_status(out, known.name, self.get(known));
        }
    }

    pub fn announce_changes(&mut self, out: &mut Vec<u8>) {
        let Some(announced) = self.announced.take() else {
            return;
        };
        for known in &REPORTED {
            if value_in(&announced, known) != value_in(&self.current, known) {
                reply::parameter_status(out, known.name, self.get(known));
            }
        }
    }
}

fn value_in<'a>(assignments: &'a Assignments, known: &Variable) -> &'a str {
    let assigned = assignments.get(&known.name.to_ascii_lowercase());
    assigned.map_or(known.initial, String::as_str)
}
