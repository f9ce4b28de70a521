//! The table of commands, and how each one's arguments become a request.

mod data;
mod server;

use bytes::Bytes;
use dolerite_node::cache::{Command, HashAction, KeyAction, Parts, SetAnswer};

use super::arguments::{Arguments, Keyword};
use super::error::{Result, unknown_command, wrong_arity};
use data::{AT_MILLISECOND, AT_SECOND, MILLISECONDS, SECONDS, on_hash, on_key};

pub enum Request {
    Cache(Command),
    Local(Local),
    Multi,
    Exec,
    Discard,
    Hello(Hello),
    Auth(Login),
    Reset,
    Quit,
}

/// A request that the connection answers without the cache's write path. It may be queued by `MULTI`.
pub enum Local {
    Status(&'static str),
    Echo(Bytes),
    Select(u8),
    Unwatch,
    SetName(Bytes),
    GetName,
    GetId,
    Time,
    Info(Vec<Bytes>),
    Settings(Vec<Bytes>),
    Describe(Vec<Option<&'static Spec>>),
    CountCommands,
    ListCommands,
    Documentation,
}

#[derive(Default)]
pub struct Hello {
    pub is_resp3: Option<bool>,
    pub login: Option<Login>,
    pub name: Option<Bytes>,
}

pub struct Login {
    pub user: Option<Bytes>,
    pub password: Bytes,
}

pub struct Spec {
    pub name: &'static str,
    /// The number of words, counting the name. A negative arity `-n` means at least `n`.
    pub arity: i8,
    pub role: Role,
    /// The first key, the last (from the end if negative), and the step between them.
    pub keys: [i8; 3],
    pub parse: fn(&mut Arguments<'_>) -> Result<Request>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Reads,
    Writes,
    /// The command concerns the connection or the server, and reads and writes no value.
    Server,
    /// The command needs no login.
    NoAuth,
}

const NO_KEY: [i8; 3] = [0, 0, 0];
const ONE_KEY: [i8; 3] = [1, 1, 1];
const TWO_KEYS: [i8; 3] = [1, 2, 1];
const ALL_KEYS: [i8; 3] = [1, -1, 1];
const PAIRS: [i8; 3] = [1, -1, 2];

macro_rules! commands {
    ($($name:literal $arity:literal $role:ident $keys:ident $parse:expr;)*) => {
        &[$(Spec { name: $name, arity: $arity, role: Role::$role, keys: $keys, parse: $parse },)*]
    };
}

/// The commands are sorted by name, for a binary search.
pub static COMMANDS: &[Spec] = commands! {
    "append" 3 Writes ONE_KEY |a| on_key(a, |a| a.bytes().map(KeyAction::Append));
    "auth" -2 NoAuth NO_KEY server::auth;
    "client" -2 Server NO_KEY server::client;
    "command" -1 Server NO_KEY server::command;
    "config" -2 Server NO_KEY server::config;
    "dbsize" 1 Reads NO_KEY |_| Ok(Command::Count.into());
    "decr" 2 Writes ONE_KEY |a| on_key(a, |_| Ok(KeyAction::Add(-1)));
    "decrby" 3 Writes ONE_KEY |a| on_key(a, data::decrement);
    "del" -2 Writes ALL_KEYS |a| Ok(Command::Delete(a.rest()).into());
    "discard" 1 Server NO_KEY |_| Ok(Request::Discard);
    "echo" 2 Server NO_KEY |a| Ok(Local::Echo(a.bytes()?).into());
    "exec" 1 Server NO_KEY |_| Ok(Request::Exec);
    "exists" -2 Reads ALL_KEYS |a| Ok(Command::Exists(a.rest()).into());
    "expire" -3 Writes ONE_KEY |a| on_key(a, |a| data::expire(a, SECONDS, "expire"));
    "expireat" -3 Writes ONE_KEY |a| on_key(a, |a| data::expire(a, AT_SECOND, "expireat"));
    "expiretime" 2 Reads ONE_KEY |a| on_key(a, |_| Ok(AT_SECOND.expiry()));
    "flushall" -1 Writes NO_KEY |a| data::flush(a, Command::FlushAll);
    "flushdb" -1 Writes NO_KEY |a| data::flush(a, Command::Flush);
    "get" 2 Reads ONE_KEY |a| on_key(a, |_| Ok(KeyAction::Get));
    "getdel" 2 Writes ONE_KEY |a| on_key(a, |_| Ok(KeyAction::GetAndDelete));
    "getex" -2 Writes ONE_KEY |a| on_key(a, data::get_and_expire);
    "getset" 3 Writes ONE_KEY |a| on_key(a, |a| data::plain_set(a, None, SetAnswer::OldValue));
    "hdel" -3 Writes ONE_KEY |a| on_hash(a, |a| Ok(HashAction::Delete(a.rest())));
    "hello" -1 NoAuth NO_KEY server::hello;
    "hexists" 3 Reads ONE_KEY |a| on_hash(a, |a| a.bytes().map(HashAction::Has));
    "hget" 3 Reads ONE_KEY |a| on_hash(a, |a| a.bytes().map(HashAction::Get));
    "hgetall" 2 Reads ONE_KEY |a| on_hash(a, |_| Ok(HashAction::List(Parts::Both)));
    "hincrby" 4 Writes ONE_KEY |a| on_hash(a, |a| Ok(HashAction::Add(a.bytes()?, a.integer()?)));
    "hkeys" 2 Reads ONE_KEY |a| on_hash(a, |_| Ok(HashAction::List(Parts::Fields)));
    "hlen" 2 Reads ONE_KEY |a| on_hash(a, |_| Ok(HashAction::Count));
    "hmget" -3 Reads ONE_KEY |a| on_hash(a, |a| Ok(HashAction::GetMany(a.rest())));
    "hmset" -4 Writes ONE_KEY |a| on_hash(a, |a| data::set_fields(a, "hmset", false));
    "hscan" -3 Reads ONE_KEY |a| on_hash(a, data::scan_fields);
    "hset" -4 Writes ONE_KEY |a| on_hash(a, |a| data::set_fields(a, "hset", true));
    "hsetnx" 4 Writes ONE_KEY |a| on_hash(a, |a| Ok(HashAction::SetIfAbsent(a.bytes()?, a.bytes()?)));
    "hstrlen" 3 Reads ONE_KEY |a| on_hash(a, |a| a.bytes().map(HashAction::Length));
    "hvals" 2 Reads ONE_KEY |a| on_hash(a, |_| Ok(HashAction::List(Parts::Values)));
    "incr" 2 Writes ONE_KEY |a| on_key(a, |_| Ok(KeyAction::Add(1)));
    "incrby" 3 Writes ONE_KEY |a| on_key(a, |a| a.integer().map(KeyAction::Add));
    "info" -1 Server NO_KEY |a| Ok(Local::Info(a.rest()).into());
    "keys" 2 Reads NO_KEY |a| Ok(Command::Keys(data::pattern(a)?).into());
    "mget" -2 Reads ALL_KEYS |a| Ok(Command::GetMany(a.rest()).into());
    "mset" -3 Writes PAIRS |a| data::set_many(a, "mset", false);
    "msetnx" -3 Writes PAIRS |a| data::set_many(a, "msetnx", true);
    "multi" 1 Server NO_KEY |_| Ok(Request::Multi);
    "persist" 2 Writes ONE_KEY |a| on_key(a, |_| Ok(KeyAction::Persist));
    "pexpire" -3 Writes ONE_KEY |a| on_key(a, |a| data::expire(a, MILLISECONDS, "pexpire"));
    "pexpireat" -3 Writes ONE_KEY |a| on_key(a, |a| data::expire(a, AT_MILLISECOND, "pexpireat"));
    "pexpiretime" 2 Reads ONE_KEY |a| on_key(a, |_| Ok(AT_MILLISECOND.expiry()));
    "ping" -1 Server NO_KEY server::ping;
    "psetex" 4 Writes ONE_KEY |a| on_key(a, |a| data::set_expiring(a, MILLISECONDS, "psetex"));
    "pttl" 2 Reads ONE_KEY |a| on_key(a, |_| Ok(MILLISECONDS.expiry()));
    "quit" -1 NoAuth NO_KEY |_| Ok(Request::Quit);
    "rename" 3 Writes TWO_KEYS |a| data::rename(a, true);
    "renamenx" 3 Writes TWO_KEYS |a| data::rename(a, false);
    "reset" 1 NoAuth NO_KEY |_| Ok(Request::Reset);
    "scan" -2 Reads NO_KEY data::scan_keys;
    "select" 2 Server NO_KEY server::select;
    "set" -3 Writes ONE_KEY |a| on_key(a, data::set);
    "setex" 4 Writes ONE_KEY |a| on_key(a, |a| data::set_expiring(a, SECONDS, "setex"));
    "setnx" 3 Writes ONE_KEY |a| on_key(a, |a| data::plain_set(a, Some(false), SetAnswer::OneOrZero));
    "strlen" 2 Reads ONE_KEY |a| on_key(a, |_| Ok(KeyAction::Length));
    "time" 1 Server NO_KEY |_| Ok(Local::Time.into());
    "touch" -2 Reads ALL_KEYS |a| Ok(Command::Exists(a.rest()).into());
    "ttl" 2 Reads ONE_KEY |a| on_key(a, |_| Ok(SECONDS.expiry()));
    "type" 2 Reads ONE_KEY |a| on_key(a, |_| Ok(KeyAction::Kind));
    "unlink" -2 Writes ALL_KEYS |a| Ok(Command::Delete(a.rest()).into());
    "unwatch" 1 Server NO_KEY |_| Ok(Local::Unwatch.into());
    "watch" -2 Server ALL_KEYS |a| Ok(Command::Watch(a.rest()).into());
};

fn named(name: &[u8]) -> Option<&'static Spec> {
    let name = Keyword::new(name);
    let found = COMMANDS.binary_search_by(|spec| spec.name.as_bytes().cmp(name.letters()));
    found.ok().map(|index| &COMMANDS[index])
}

/// Takes the command's name, and checks the number of its arguments. A failure here aborts an open `MULTI`.
pub fn recognize(arguments: &mut Arguments<'_>) -> Result<&'static Spec> {
    let (count, name) = (arguments.len(), arguments.word()?);
    let spec = named(name).ok_or_else(|| unknown_command(name, arguments))?;
    let least = usize::from(spec.arity.unsigned_abs());
    match count == least || count > least && spec.arity < 0 {
        true => Ok(spec),
        false => Err(wrong_arity(spec.name)),
    }
}

impl From<Command> for Request {
    fn from(command: Command) -> Self {
        Self::Cache(command)
    }
}

impl From<Local> for Request {
    fn from(local: Local) -> Self {
        Self::Local(local)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_found_by_its_name() {
        for spec in COMMANDS {
            let found = named(spec.name.to_uppercase().as_bytes());
            assert_eq!(found.map(|found| found.name), Some(spec.name));
        }
    }
}
