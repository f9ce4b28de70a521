//! A session's settings, spelled as in PostgreSQL.

use std::time::Duration;

use dolerite_engine::{ReadConsistency, Settings};

use super::words::Words;
use crate::sql::Kind;
use crate::{Error, ErrorKind, Result, Session};

/// PostgreSQL's own limit.
const LONGEST_TIMEOUT: Duration = Duration::from_millis(i32::MAX as u64);

#[derive(Clone, Copy)]
pub(crate) enum Setting {
    SynchronousCommit,
    StatementTimeout,
    LockTimeout,
    ReadConsistency,
    MinCommitNumber,
}

pub(crate) struct Assignment {
    pub(super) setting: Setting,
    /// `None` for the default.
    pub(super) value: Option<String>,
    /// It ends with the transaction.
    is_local: bool,
}

impl Setting {
    const ALL: [Self; 5] = [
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

    pub(super) fn parse(words: &mut Words<'_>) -> Result<Self> {
        let name = words.take(&[Kind::Word, Kind::QuotedName], "the name of a setting")?;
        let is_named = |setting: &Self| setting.name().eq_ignore_ascii_case(&name);
        Self::ALL.into_iter().find(is_named).ok_or_else(|| {
            let message = format!("unrecognized configuration parameter \"{name}\"");
            Error::new(ErrorKind::UndefinedObject, message)
        })
    }

    pub fn to_default(self) -> Assignment {
        Assignment {
            setting: self,
            value: None,
            is_local: false,
        }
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

    /// `None` if `value` makes no sense for this setting.
    pub(super) fn set(self, settings: &mut Settings, value: &str) -> Option<()> {
        match self {
            Self::SynchronousCommit => settings.synchronous_commit = parse_synchronous(value)?,
            Self::StatementTimeout => settings.statement_timeout = parse_timeout(value)?,
            Self::LockTimeout => settings.lock_timeout = parse_timeout(value)?,
            Self::ReadConsistency => settings.read_consistency = parse_consistency(value)?,
            Self::MinCommitNumber => settings.min_commit_number = value.trim().parse().ok()?,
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

impl Assignment {
    /// `[SESSION | LOCAL] name {= | TO} {value | DEFAULT}`
    pub(super) fn parse(words: &mut Words<'_>) -> Result<Self> {
        let is_local = !words.skip("SESSION") && words.skip("LOCAL");
        let setting = Setting::parse(words)?;
        if !words.skip("TO") {
            words.expect("=")?;
        }
        let mut value = None;
        if !words.skip("DEFAULT") {
            let sign = if words.skip("-") { "-" } else { "" };
            let kinds = [Kind::Word, Kind::Number, Kind::String, Kind::QuotedName];
            value = Some(format!("{sign}{}", words.take(&kinds, "a value")?));
        }
        Ok(Self {
            setting,
            value,
            is_local,
        })
    }

    pub fn apply(self, session: &mut Session) -> Result<()> {
        let (setting, before) = (self.setting, session.engine.settings);
        let default = || setting.show(&session.engine.default_settings());
        let value = self.value.unwrap_or_else(default);
        let set = |settings| {
            setting
                .set(settings, &value)
                .ok_or_else(|| setting.invalid(&value))
        };
        set(&mut session.engine.settings)?;
        match &mut session.lasting_settings {
            lasting if self.is_local => *lasting = lasting.or(Some(before)),
            Some(lasting) => set(lasting)?,
            None => {}
        }
        Ok(())
    }
}

fn parse_synchronous(value: &str) -> Option<bool> {
    match value.to_ascii_lowercase().as_str() {
        // PostgreSQL's levels in between get the full promise.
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

/// In the largest unit that is exact.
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
