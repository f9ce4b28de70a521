//! A session's settings. They are spelled as in PostgreSQL, and a rollback undoes them as it does there.

use std::time::Duration;

use dolerite_engine::sql::statement::Assignment;
use dolerite_engine::{
    Error, ErrorKind, ReadConsistency, Result, Session, Settings, Statement, Verb,
};

/// PostgreSQL puts the same limit on its timeouts.
const LONGEST_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Copy)]
pub(crate) enum Setting {
    SynchronousCommit,
    StatementTimeout,
    LockTimeout,
    ReadConsistency,
    MinCommitNumber,
}

impl Setting {
    pub const ALL: [Self; 5] = [
        Self::SynchronousCommit,
        Self::StatementTimeout,
        Self::LockTimeout,
        Self::ReadConsistency,
        Self::MinCommitNumber,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::SynchronousCommit => "synchronous_commit",
            Self::StatementTimeout => "statement_timeout",
            Self::LockTimeout => "lock_timeout",
            Self::ReadConsistency => "read_consistency",
            Self::MinCommitNumber => "min_commit_number",
        }
    }

    pub(super) fn named(name: &str) -> Result<Self> {
        let is_named = |setting: &Self| setting.name() == name;
        Self::ALL.into_iter().find(is_named).ok_or_else(|| {
            let message = format!("unrecognized configuration parameter \"{name:.128}\"");
            Error::new(ErrorKind::UndefinedObject, message)
        })
    }

    pub fn show(self, settings: &Settings) -> String {
        match self {
            Self::SynchronousCommit if settings.synchronous_commit => "on".to_owned(),
            Self::SynchronousCommit => "off".to_owned(),
            Self::StatementTimeout => show_timeout(settings.statement_timeout),
            Self::LockTimeout => show_timeout(settings.lock_timeout),
            Self::ReadConsistency => match settings.read_consistency {
                ReadConsistency::Linearizable => "linearizable".to_owned(),
                ReadConsistency::Local => "local".to_owned(),
            },
            Self::MinCommitNumber => settings.min_commit_number.to_string(),
        }
    }

    /// Returns `None` if `value` makes no sense for this setting.
    pub(super) fn set(self, settings: &mut Settings, value: &str) -> Option<()> {
        match self {
            Self::SynchronousCommit => settings.synchronous_commit = parse_synchronous(value)?,
            Self::StatementTimeout => settings.statement_timeout = parse_timeout(value)?,
            Self::LockTimeout => settings.lock_timeout = parse_timeout(value)?,
            Self::ReadConsistency => settings.read_consistency = parse_consistency(value)?,
            Self::MinCommitNumber => {
                settings.min_commit_number = value.trim().parse::<u64>().ok()?.into()
            }
        }
        Some(())
    }

    fn invalid(self, value: &str) -> Error {
        let allowed = match self {
            Self::SynchronousCommit => "on or off",
            Self::ReadConsistency => "linearizable or local",
            Self::MinCommitNumber => "a number from SHOW commit_number, or 0",
            _ => "milliseconds, or a time such as '5s', up to 24 days; 0 means no limit",
        };
        let name = self.name();
        let message =
            format!("invalid value for parameter \"{name}\": \"{value}\"; give {allowed}");
        Error::new(ErrorKind::InvalidSetting, message)
    }
}

pub(super) fn assign(
    assignment: &Assignment,
    session: &mut Session,
    saved: &mut SavedSettings,
) -> Result<()> {
    let setting = Setting::named(&assignment.name)?;
    let default = || setting.show(&session.default_settings());
    let value = assignment.value.clone().unwrap_or_else(default);
    let set = |settings| {
        let is_valid = setting.set(settings, &value);
        is_valid.ok_or_else(|| setting.invalid(&value))
    };
    let on_commit = saved.before_change(&session.settings);
    set(&mut session.settings)?;
    if !assignment.is_local {
        set(on_commit)?;
    }
    Ok(())
}

/// Remembers which settings a session goes back to when its transaction, or a savepoint, ends. It holds
/// nothing until the transaction changes a setting. A `SET` outside a transaction counts as one of its own.
///
/// A protocol that has variables of its own keeps them in one of these too, with its own `T`.
pub struct SavedSettings<T = Settings>(Option<Box<Undo<T>>>);

struct Undo<T> {
    on_rollback: T,
    /// The current settings without the effects of `SET LOCAL`.
    on_commit: T,
    /// The open savepoints that were made after the transaction's first change, oldest first.
    savepoints: Vec<Savepoint<T>>,
}

struct Savepoint<T> {
    name: String,
    settings: T,
    on_commit: T,
}

impl<T> Default for SavedSettings<T> {
    fn default() -> Self {
        Self(None)
    }
}

impl SavedSettings {
    pub(crate) fn reset_all(&mut self, session: &mut Session) {
        let defaults = session.default_settings();
        *self.before_change(&session.settings) = defaults;
        session.settings = defaults;
    }
}

impl<T: Clone + PartialEq> SavedSettings<T> {
    /// Call it before each change. It gives the settings that a commit will leave, to which the caller also applies
    /// any change that is not local.
    pub fn before_change(&mut self, current: &T) -> &mut T {
        let undo = self.0.get_or_insert_with(|| {
            Box::new(Undo {
                on_rollback: current.clone(),
                on_commit: current.clone(),
                savepoints: Vec::new(),
            })
        });
        &mut undo.on_commit
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// Follows a statement that has succeeded, if it makes, releases or rolls back to a savepoint.
    pub fn follow_savepoints(&mut self, statement: &Statement, current: &mut T) {
        let verb = statement.verb();
        let (Some(undo), Verb::Savepoint | Verb::Release | Verb::RollbackTo) = (&mut self.0, verb)
        else {
            return;
        };
        let name = statement.savepoint().to_ascii_lowercase();
        // A savepoint that is not in the list is older than the first change.
        let found = undo.savepoints.iter().rposition(|one| one.name == name);
        match (verb, found) {
            (Verb::Savepoint, _) => undo.savepoints.push(Savepoint {
                name,
                settings: current.clone(),
                on_commit: undo.on_commit.clone(),
            }),
            (Verb::Release, _) => undo.savepoints.truncate(found.unwrap_or(0)),
            (_, Some(index)) => {
                undo.savepoints.truncate(index + 1);
                *current = undo.savepoints[index].settings.clone();
                undo.on_commit = undo.savepoints[index].on_commit.clone();
            }
            (_, None) => self.end_transaction(current),
        }
    }

    /// Makes the transaction's changes last. The effects of `SET LOCAL` stay until
    /// [`Self::end_transaction`], since they also govern the wait for the commit to be durable.
    pub fn commit(&mut self, current: &T) {
        self.0.take_if(|undo| undo.on_commit == *current);
        if let Some(undo) = &mut self.0 {
            undo.on_rollback = undo.on_commit.clone();
        }
    }

    /// Undoes every change that has not been [committed](Self::commit).
    pub fn end_transaction(&mut self, current: &mut T) {
        if let Some(undo) = self.0.take() {
            *current = undo.on_rollback;
        }
    }
}

fn parse_synchronous(value: &str) -> Option<bool> {
    match value.to_ascii_lowercase().as_str() {
        // PostgreSQL's intermediate levels get full durability.
        "on" | "true" | "yes" | "1" | "local" | "remote_write" | "remote_apply" => Some(true),
        "off" | "false" | "no" | "0" => Some(false),
        _ => None,
    }
}

fn parse_consistency(value: &str) -> Option<ReadConsistency> {
    match value.to_ascii_lowercase().as_str() {
        "linearizable" => Some(ReadConsistency::Linearizable),
        "local" => Some(ReadConsistency::Local),
        _ => None,
    }
}

fn parse_timeout(value: &str) -> Option<Duration> {
    let milliseconds = value.trim().parse().map(Duration::from_millis).ok();
    let timeout = milliseconds.or_else(|| humantime::parse_duration(value).ok());
    timeout.filter(|timeout| *timeout <= LONGEST_TIMEOUT)
}

/// Formats a timeout in the largest unit that shows it exactly.
fn show_timeout(timeout: Duration) -> String {
    const UNITS: [(u128, &str); 4] = [(3_600_000, "h"), (60_000, "min"), (1000, "s"), (1, "ms")];
    let milliseconds = timeout.as_nanos().div_ceil(1_000_000);
    let is_exact =
        |(size, _): &(u128, &str)| milliseconds > 0 && milliseconds.is_multiple_of(*size);
    match UNITS.into_iter().find(is_exact) {
        Some((size, unit)) => format!("{}{unit}", milliseconds / size),
        None => "0".to_owned(),
    }
}
