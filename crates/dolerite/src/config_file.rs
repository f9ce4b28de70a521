//! `serve --config FILE`: a TOML file whose keys are the names of flags.
//!
//! Each entry becomes a flag, unless the command line or the environment has that one. So the file needs
//! no definition of its own, and its values are checked just as flags are.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command, Error, Parser, ValueHint};
use toml::{Spanned, Value};

/// How similar, from 0 to 1, an unknown key and a flag must be for the flag to be suggested.
const MIN_SIMILARITY: f64 = 0.8;

struct Entry {
    /// The flag's name, without the dashes before it.
    name: String,
    line: usize,
    flags: Vec<OsString>,
}

/// Parses the process's arguments, with those of the file that they name.
pub fn parse<P: Parser>() -> Result<P, Error> {
    let mut arguments = Vec::from_iter(std::env::args_os());
    let mut root = P::command().ignore_errors(true);
    // A flag may require another that is in the file, so errors are left for the second parse.
    let first = root
        .try_get_matches_from_mut(&arguments)
        .unwrap_or_default();
    let Some(("serve", given)) = first.subcommand() else {
        return P::try_parse_from(arguments);
    };
    let Some(path) = given.get_one::<PathBuf>("config") else {
        return P::try_parse_from(arguments);
    };
    let is_overridden = |flag: &Arg| {
        let source = given.value_source(flag.get_id().as_str());
        source.is_some_and(|source| source != ValueSource::DefaultValue)
    };
    let serve = root.find_subcommand("serve").expect("it was just matched");
    let entries = read(path, serve, is_overridden)?;
    arguments.extend(entries.iter().flat_map(|entry| entry.flags.clone()));
    P::try_parse_from(arguments).map_err(|error| locate(error, path, &entries))
}

fn read(
    path: &Path,
    serve: &Command,
    is_overridden: impl Fn(&Arg) -> bool,
) -> Result<Vec<Entry>, Error> {
    let text = std::fs::read_to_string(path).map_err(|error| {
        let message = format!("cannot read {} (--config): {error}\n", path.display());
        Error::raw(ErrorKind::Io, message)
    })?;
    let line_at = |offset: usize| text.bytes().take(offset).filter(|&b| b == b'\n').count() + 1;
    // The parser's own message would quote the line, which may hold a password.
    let table: BTreeMap<Spanned<String>, Value> = toml::from_str(&text).map_err(|error| {
        let problem = format!(
            "{}; a line is like `page-memory = \"2GiB\"`",
            error.message()
        );
        mistake(
            path,
            line_at(error.span().unwrap_or_default().start),
            problem,
        )
    })?;
    let mut table = Vec::from_iter(table);
    table.sort_by_key(|(key, _)| key.span().start);

    let mut entries: Vec<Entry> = Vec::new();
    for (key, value) in table {
        let (line, key) = (line_at(key.span().start), key.into_inner());
        let fail = |problem: String| mistake(path, line, problem);
        if value.is_table() {
            return Err(fail(format!(
                "{key:?} is a section; put its keys at the top level"
            )));
        }
        let name = key.replace('_', "-");
        let flag = settable(serve).find(|flag| flag.get_long() == Some(&name));
        let flag = flag.ok_or_else(|| fail(unknown_key(&key, serve)))?;
        if let Some(earlier) = entries.iter().find(|entry| entry.name == name) {
            return Err(fail(format!("{key} is also set on line {}", earlier.line)));
        }
        let folder = path.parent().unwrap_or(path);
        let mut flags = as_flags(flag, value, folder).map_err(|it| fail(format!("{key} {it}")))?;
        flags.retain(|_| !is_overridden(flag));
        entries.push(Entry { name, line, flags });
    }
    Ok(entries)
}

fn settable(serve: &Command) -> impl Iterator<Item = &Arg> {
    (serve.get_arguments()).filter(|flag| !matches!(flag.get_long(), Some("config" | "help")))
}

fn unknown_key(key: &str, serve: &Command) -> String {
    let plain = key.to_lowercase().replace('_', "-");
    let plain = plain
        .trim_start_matches('-')
        .trim_start_matches("dolerite-");
    let names = settable(serve).filter_map(Arg::get_long);
    let similarity = |name| (strsim::jaro_winkler(plain, name), name);
    match names.map(similarity).max_by(|a, b| a.0.total_cmp(&b.0)) {
        Some((MIN_SIMILARITY.., name)) => format!("unknown key {key:?}; did you mean \"{name}\"?"),
        _ => format!("unknown key {key:?}; the keys are the flags of `dolerite serve --help`"),
    }
}

/// A relative path starts at `folder`, so that the file means the same wherever the server is started.
fn as_flags(flag: &Arg, value: Value, folder: &Path) -> Result<Vec<OsString>, &'static str> {
    let mut word = OsString::from(format!("--{}", flag.get_long().unwrap_or_default()));
    let text = match (flag.get_action(), value) {
        (ArgAction::SetTrue, Value::Boolean(is_on)) => {
            return Ok(Vec::from_iter(is_on.then_some(word)));
        }
        (ArgAction::SetTrue, _) => return Err("takes true or false, without quotes"),
        (ArgAction::Append, Value::Array(values)) => {
            let each = values
                .into_iter()
                .map(|value| as_flags(flag, value, folder));
            return Ok(each.collect::<Result<Vec<_>, _>>()?.concat());
        }
        (_, Value::String(text)) => text,
        // A secret such as 1_000 would lose its spelling.
        (_, Value::Integer(number)) if !flag.is_hide_env_values_set() => number.to_string(),
        (_, Value::Array(_)) => return Err("takes one value, and not a list"),
        _ => return Err("takes text in quotes; see `dolerite serve --help`"),
    };
    word.push("=");
    match flag.get_value_hint() {
        ValueHint::AnyPath if !text.is_empty() => word.push(folder.join(text)),
        _ => word.push(text),
    }
    Ok(vec![word])
}

/// Adds the file and the line to an error, if the bad value came from the file.
fn locate(error: Error, path: &Path, entries: &[Entry]) -> Error {
    let culprit = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    let name =
        (culprit.iter().flat_map(|flag| flag.split(' '))).find_map(|word| word.strip_prefix("--"));
    let is_at_fault = |entry: &&Entry| Some(&*entry.name) == name && !entry.flags.is_empty();
    let Some(entry) = entries.iter().find(is_at_fault) else {
        return error;
    };
    let text = error.to_string();
    let (problem, _usage) = text.split_once("\n\n").unwrap_or((&text, ""));
    mistake(path, entry.line, problem.trim_start_matches("error: "))
}

fn mistake(path: &Path, line: usize, problem: impl Display) -> Error {
    let message = format!("{}, line {line}: {problem}\n", path.display());
    Error::raw(ErrorKind::InvalidValue, message)
}
