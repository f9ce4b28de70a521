//! The arguments of the commands on keys. Mistakes are found in the order in which Redis finds them.

use bytes::Bytes;
use dolerite_node::cache::{
    Command, ExpireIf, HashAction, KeyAction, Kind, Lifetime, Parts, Scan, Set, SetAnswer, now,
    parse_integer,
};

use super::Request;
use crate::redis::arguments::{Arguments, Keyword};
use crate::redis::error::{NOT_AN_INTEGER, Result, SYNTAX, error, quote, wrong_arity};

/// At worst, matching takes time in proportion to the pattern's length times the key's.
const LONGEST_PATTERN: usize = 1024;
const DEFAULT_SCAN_COUNT: i64 = 10;

/// How a command gives a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct TimeFormat {
    /// The length of the unit, in milliseconds.
    unit: i64,
    is_from_now: bool,
}

pub const SECONDS: TimeFormat = TimeFormat::new(1000, true);
pub const MILLISECONDS: TimeFormat = TimeFormat::new(1, true);
pub const AT_SECOND: TimeFormat = TimeFormat::new(1000, false);
pub const AT_MILLISECOND: TimeFormat = TimeFormat::new(1, false);

impl TimeFormat {
    const fn new(unit: i64, is_from_now: bool) -> Self {
        Self { unit, is_from_now }
    }

    fn of_option(option: &[u8]) -> Option<Self> {
        match option {
            b"ex" => Some(SECONDS),
            b"px" => Some(MILLISECONDS),
            b"exat" => Some(AT_SECOND),
            b"pxat" => Some(AT_MILLISECOND),
            _ => None,
        }
    }

    pub fn expiry(self) -> KeyAction {
        let Self { unit, is_from_now } = self;
        KeyAction::Expiry { unit, is_from_now }
    }

    fn lifetime(self, text: &[u8], least: i64, command: &str) -> Result<Lifetime> {
        let count = parse_integer(text).ok_or(NOT_AN_INTEGER)?;
        let time = count.checked_mul(self.unit).filter(|_| count >= least);
        let lifetime = time.and_then(|time| match self.is_from_now {
            true => time.checked_add(now()).map(|_| Lifetime::For(time)),
            false => Some(Lifetime::Until(time)),
        });
        lifetime.ok_or_else(|| error(format_args!("invalid expire time in '{command}' command")))
    }
}

pub fn on_key(
    arguments: &mut Arguments<'_>,
    action: impl FnOnce(&mut Arguments<'_>) -> Result<KeyAction>,
) -> Result<Request> {
    Ok(Command::OnKey(arguments.bytes()?, action(arguments)?).into())
}

pub fn on_hash(
    arguments: &mut Arguments<'_>,
    action: impl FnOnce(&mut Arguments<'_>) -> Result<HashAction>,
) -> Result<Request> {
    Ok(Command::OnHash(arguments.bytes()?, action(arguments)?).into())
}

/// An option may be repeated, but not given along with one of its alternatives.
fn choose<T: PartialEq>(choice: &mut Option<T>, chosen: T) -> Result<()> {
    let is_consistent = choice.as_ref().is_none_or(|earlier| *earlier == chosen);
    *choice = Some(chosen);
    if is_consistent { Ok(()) } else { Err(SYNTAX) }
}

/// Collects the option that sets a key's lifetime: `EX` or the like with a time, or a flag such as `KEEPTTL`.
#[derive(Default)]
struct LifetimeOption<'a> {
    /// The inner value is the format of the time, or `None` if the flag was given.
    chosen: Option<Option<TimeFormat>>,
    time: &'a [u8],
}

impl<'a> LifetimeOption<'a> {
    fn take(&mut self, option: &[u8], flag: &[u8], rest: &mut Arguments<'a>) -> Result<()> {
        if option == flag {
            return choose(&mut self.chosen, None);
        }
        self.time = rest.word()?;
        let format = TimeFormat::of_option(option).ok_or(SYNTAX)?;
        choose(&mut self.chosen, Some(format))
    }

    fn finish(self, [absent, flag]: [Lifetime; 2], command: &str) -> Result<Lifetime> {
        match self.chosen {
            None => Ok(absent),
            Some(None) => Ok(flag),
            Some(Some(format)) => format.lifetime(self.time, 1, command),
        }
    }
}

pub fn set(arguments: &mut Arguments<'_>) -> Result<KeyAction> {
    let mut set = Set {
        value: arguments.bytes()?,
        ..Set::default()
    };
    let mut lifetime = LifetimeOption::default();
    while let Some(option) = arguments.keyword() {
        match option.letters() {
            b"nx" => choose(&mut set.if_exists, false)?,
            b"xx" => choose(&mut set.if_exists, true)?,
            b"get" => set.answer = SetAnswer::OldValue,
            other => lifetime.take(other, b"keepttl", arguments)?,
        }
    }
    set.lifetime = lifetime.finish([Lifetime::Endless, Lifetime::Unchanged], "set")?;
    Ok(KeyAction::Set(set))
}

pub fn plain_set(
    arguments: &mut Arguments<'_>,
    if_exists: Option<bool>,
    answer: SetAnswer,
) -> Result<KeyAction> {
    Ok(KeyAction::Set(Set {
        value: arguments.bytes()?,
        lifetime: Lifetime::Endless,
        if_exists,
        answer,
    }))
}

pub fn set_expiring(
    arguments: &mut Arguments<'_>,
    format: TimeFormat,
    command: &str,
) -> Result<KeyAction> {
    Ok(KeyAction::Set(Set {
        lifetime: format.lifetime(arguments.word()?, 1, command)?,
        value: arguments.bytes()?,
        ..Set::default()
    }))
}

pub fn get_and_expire(arguments: &mut Arguments<'_>) -> Result<KeyAction> {
    let mut lifetime = LifetimeOption::default();
    while let Some(option) = arguments.keyword() {
        lifetime.take(option.letters(), b"persist", arguments)?;
    }
    let lifetime = lifetime.finish([Lifetime::Unchanged, Lifetime::Endless], "getex")?;
    Ok(KeyAction::GetAndExpire(lifetime))
}

pub fn decrement(arguments: &mut Arguments<'_>) -> Result<KeyAction> {
    let amount = arguments.integer()?.checked_neg();
    (amount.map(KeyAction::Add)).ok_or_else(|| error("decrement would overflow"))
}

pub fn expire(
    arguments: &mut Arguments<'_>,
    format: TimeFormat,
    command: &str,
) -> Result<KeyAction> {
    let (time, mut only) = (arguments.word()?, ExpireIf::default());
    for option in arguments {
        match Keyword::new(option).letters() {
            b"nx" => only.is_endless = true,
            b"xx" => only.expires = true,
            b"gt" => only.is_extended = true,
            b"lt" => only.is_shortened = true,
            _ => return Err(error(format_args!("Unsupported option {}", quote(option)))),
        }
    }
    if only.is_endless && (only.expires || only.is_extended || only.is_shortened) {
        return Err(error(
            "NX and XX, GT or LT options at the same time are not compatible",
        ));
    }
    if only.is_extended && only.is_shortened {
        return Err(error(
            "GT and LT options at the same time are not compatible",
        ));
    }
    Ok(KeyAction::Expire(
        format.lifetime(time, i64::MIN, command)?,
        only,
    ))
}

fn pairs(arguments: &mut Arguments<'_>, command: &str) -> Result<Vec<(Bytes, Bytes)>> {
    if !arguments.len().is_multiple_of(2) {
        return Err(wrong_arity(command));
    }
    (0..arguments.len() / 2)
        .map(|_| Ok((arguments.bytes()?, arguments.bytes()?)))
        .collect()
}

pub fn set_many(
    arguments: &mut Arguments<'_>,
    command: &str,
    only_if_all_absent: bool,
) -> Result<Request> {
    let pairs = pairs(arguments, command)?;
    Ok(Request::Cache(Command::SetMany {
        pairs,
        only_if_all_absent,
    }))
}

pub fn set_fields(
    arguments: &mut Arguments<'_>,
    command: &str,
    counts_new: bool,
) -> Result<HashAction> {
    pairs(arguments, command).map(|pairs| HashAction::Set { pairs, counts_new })
}

pub fn rename(arguments: &mut Arguments<'_>, replaces: bool) -> Result<Request> {
    let (from, to) = (arguments.bytes()?, arguments.bytes()?);
    Ok(Command::Rename { from, to, replaces }.into())
}

pub fn flush(arguments: &mut Arguments<'_>, command: Command) -> Result<Request> {
    let mode = arguments.keyword();
    let is_known = mode.is_none_or(|mode| matches!(mode.letters(), b"sync" | b"async"));
    if !is_known || arguments.len() > 0 {
        return Err(SYNTAX);
    }
    Ok(command.into())
}

pub fn pattern(arguments: &mut Arguments<'_>) -> Result<Bytes> {
    let pattern = Some(arguments.bytes()?).filter(|pattern| pattern.len() <= LONGEST_PATTERN);
    pattern.ok_or_else(|| {
        error(format_args!(
            "a pattern may have at most {LONGEST_PATTERN} bytes"
        ))
    })
}

/// Parses what `SCAN` and `HSCAN` have in common, and passes any other option to `other`.
fn scan(
    arguments: &mut Arguments<'_>,
    mut other: impl FnMut(&[u8], &mut Arguments<'_>) -> Result<()>,
) -> Result<Scan> {
    let cursor = str::from_utf8(arguments.word()?)
        .ok()
        .and_then(|text| text.parse().ok());
    let mut scan = Scan {
        cursor: cursor.ok_or_else(|| error("invalid cursor"))?,
        count: DEFAULT_SCAN_COUNT,
        pattern: None,
    };
    while let Some(option) = arguments.keyword() {
        match option.letters() {
            b"count" => match arguments.integer()? {
                count @ 1.. => scan.count = count,
                _ => return Err(SYNTAX),
            },
            b"match" => scan.pattern = Some(pattern(arguments)?),
            option => other(option, arguments)?,
        }
    }
    Ok(scan)
}

pub fn scan_keys(arguments: &mut Arguments<'_>) -> Result<Request> {
    let mut kind = None;
    let scan = scan(arguments, |option, rest| {
        let name = match option {
            b"type" => rest.word()?,
            b"novalues" => return Err(error("NOVALUES option can only be used in HSCAN")),
            _ => return Err(SYNTAX),
        };
        kind = Some(match Keyword::new(name).letters() {
            b"string" => Kind::String,
            b"hash" => Kind::Hash,
            b"list" | b"set" | b"zset" | b"stream" => Kind::None,
            _ => return Err(error(format_args!("unknown type name '{}'", quote(name)))),
        });
        Ok(())
    })?;
    Ok(Command::Scan(scan, kind).into())
}

pub fn scan_fields(arguments: &mut Arguments<'_>) -> Result<HashAction> {
    let mut parts = Parts::Both;
    let scan = scan(arguments, |option, _| {
        parts = Parts::Fields;
        (option == b"novalues").then_some(()).ok_or(SYNTAX)
    })?;
    Ok(HashAction::Scan(scan, parts))
}
