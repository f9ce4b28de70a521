//! The cache's commands and replies. A follower sends a batch whole to the leader, so both are serializable.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The numbered databases, each with its own keys.
pub const DATABASES: u8 = 16;
/// SQLite reads the whole of each name that it passes in an index, so a long name slows down lookups of other keys.
pub const LONGEST_NAME: usize = 64 << 10;

/// Commands that run on one snapshot, or in one transaction.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    /// Each command comes with the number of its database.
    pub commands: Vec<(u8, Command)>,
    pub watches: Vec<Watch>,
    /// All of the commands run, or none does if a watch is broken. Otherwise the batch may stop early,
    /// after at least one.
    pub is_atomic: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Outcome {
    /// There is one reply for each command that ran.
    pub replies: Vec<Reply>,
    /// A watched key has changed. A batch that is not atomic looks only at the keys that it names.
    pub is_watch_broken: bool,
}

/// A key as it was when a client began to watch it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    pub database: u8,
    pub key: Bytes,
    pub(super) origin: u64,
    pub(super) number: u64,
    pub(super) fingerprint: u128,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Command {
    OnKey(Bytes, KeyAction),
    OnHash(Bytes, HashAction),
    GetMany(Vec<Bytes>),
    SetMany {
        pairs: Vec<(Bytes, Bytes)>,
        only_if_all_absent: bool,
    },
    Exists(Vec<Bytes>),
    Delete(Vec<Bytes>),
    Watch(Vec<Bytes>),
    Rename {
        from: Bytes,
        to: Bytes,
        replaces: bool,
    },
    /// All names that match a pattern of Redis's.
    Keys(Bytes),
    Scan(Scan, Option<Kind>),
    Count,
    /// The numbers of keys, of keys that expire, and of bytes. The second takes time, and is 0 unless asked for.
    Usage {
        counts_expiring: bool,
    },
    Flush,
    FlushAll,
    /// The name and value of one string that matches a pattern of SQLite's `GLOB`.
    FindGlob(Bytes),
    DeleteGlob(Bytes),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum KeyAction {
    Get,
    Set(Set),
    GetAndDelete,
    GetAndExpire(Lifetime),
    Length,
    Append(Bytes),
    Add(i64),
    Kind,
    Expire(Lifetime, ExpireIf),
    Persist,
    /// Reads the expiry time in units of `unit` milliseconds, counted from now or from 1970.
    Expiry {
        unit: i64,
        is_from_now: bool,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Set {
    pub value: Bytes,
    pub lifetime: Lifetime,
    /// `Some(true)` sets the key only if it exists (`XX`), and `Some(false)` only if it does not (`NX`).
    pub if_exists: Option<bool>,
    pub answer: SetAnswer,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetAnswer {
    #[default]
    OkOrNil,
    OneOrZero,
    OldValue,
}

/// How long a key lives. Times are in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lifetime {
    #[default]
    Endless,
    Unchanged,
    For(i64),
    Until(i64),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ExpireIf {
    pub is_endless: bool,
    pub expires: bool,
    pub is_extended: bool,
    pub is_shortened: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum HashAction {
    Get(Bytes),
    GetMany(Vec<Bytes>),
    Has(Bytes),
    Length(Bytes),
    Count,
    List(Parts),
    Scan(Scan, Parts),
    Set {
        pairs: Vec<(Bytes, Bytes)>,
        counts_new: bool,
    },
    SetIfAbsent(Bytes, Bytes),
    Add(Bytes, i64),
    Delete(Vec<Bytes>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parts {
    Fields,
    Values,
    Both,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scan {
    pub cursor: u64,
    pub count: i64,
    pub pattern: Option<Bytes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    None,
    String,
    Hash,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Ok,
    Nil,
    Integer(i64),
    Bytes(Bytes),
    Kind(Kind),
    List(Vec<Reply>),
    /// Names alternate with their values.
    Map(Vec<Reply>),
    Watches(Vec<Watch>),
    Refused(Refusal),
}

/// Why one command changed nothing. The other commands of its batch still run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Refusal {
    WrongKind,
    NotAnInteger,
    FieldNotAnInteger,
    Overflow,
    NoSuchKey,
    NameTooLong,
    HashNameTooLong,
    LargerThanCache,
    /// A value or a reply would pass the limit on a message.
    LargerThanMessage,
}

impl Batch {
    pub fn of(database: u8, command: Command) -> Self {
        Self {
            commands: vec![(database, command)],
            ..Self::default()
        }
    }

    pub fn writes(&self) -> bool {
        self.commands.iter().any(|(_, command)| command.writes())
    }

    /// Whether the batch must run on the leader. Watches need it too, since only the leader remembers recent writes.
    pub fn needs_leader(&self) -> bool {
        self.writes() || self.is_atomic && !self.watches.is_empty() || self.begins_watch()
    }

    pub fn begins_watch(&self) -> bool {
        (self.commands.iter()).any(|(_, command)| matches!(command, Command::Watch(_)))
    }
}

impl Command {
    pub fn writes(&self) -> bool {
        match self {
            Self::OnKey(_, action) => {
                use KeyAction::*;
                !matches!(action, Get | Length | Kind | Expiry { .. })
            }
            Self::OnHash(_, HashAction::Delete(_)) => true,
            Self::Delete(_) | Self::Rename { .. } | Self::DeleteGlob(_) => true,
            Self::Flush | Self::FlushAll => true,
            _ => self.may_add_key(),
        }
    }

    pub(super) fn may_add_key(&self) -> bool {
        use HashAction::{Add, Set, SetIfAbsent};
        matches!(
            self,
            Self::OnKey(
                _,
                KeyAction::Set(_) | KeyAction::Append(_) | KeyAction::Add(_)
            ) | Self::OnHash(_, Set { .. } | SetIfAbsent(..) | Add(..))
                | Self::SetMany { .. }
        )
    }

    /// The keys that the command's reply depends on, or `None` if it may depend on any.
    pub(super) fn revealed_keys(&self) -> Option<&[Bytes]> {
        match self {
            Self::OnKey(own, _) | Self::OnHash(own, _) => Some(std::slice::from_ref(own)),
            Self::GetMany(keys) | Self::Exists(keys) => Some(keys),
            Self::Watch(_) => Some(&[]),
            _ => None,
        }
    }
}

impl From<bool> for Reply {
    fn from(is_so: bool) -> Self {
        Self::Integer(is_so.into())
    }
}

impl From<Option<Bytes>> for Reply {
    fn from(value: Option<Bytes>) -> Self {
        value.map_or(Self::Nil, Self::Bytes)
    }
}

/// Reads an integer as Redis does: only in the form in which it would be written.
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    let integer = str::from_utf8(text).ok()?.parse().ok()?;
    (itoa::Buffer::new().format(integer).as_bytes() == text).then_some(integer)
}
