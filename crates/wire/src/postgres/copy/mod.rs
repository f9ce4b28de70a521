//! COPY: rows in bulk, from the client or to it, as text, CSV or binary.
//!
//! Both directions stream, in memory bounded by the longest row. A load is part of its
//! transaction, so one bad row leaves none of the others.

mod command;
mod dump;
mod encoding;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod load;
mod reader;

use dolerite_node::sql::quote_name;
use dolerite_node::{Value, Values};
use dolerite_sql::postgres::Type;

pub use command::CopyCommand;
use command::{Layout, Table};
use dump::dump;
use load::load;

use super::backend::Backend;
use super::channel::Channel;
use super::error::{PgError, Result, code, excerpt};
use super::execute::Next;
use super::reply;

const BINARY_SIGNATURE: &[u8] = b"PGCOPY\n\xff\r\n\0";
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
/// A line that ends the data before CopyDone does, as older clients and dump files have it.
const END_MARKER: &[u8] = b"\\.";
/// The control characters that the text format writes as a backslash and a letter.
const ESCAPES: [(u8, u8); 6] = [
    (0x08, b'b'),
    (0x0c, b'f'),
    (b'\n', b'n'),
    (b'\r', b'r'),
    (b'\t', b't'),
    (0x0b, b'v'),
];

struct TableColumn {
    name: String,
    /// Drivers encode binary rows by the description of a SELECT, where no type means text.
    kind: Type,
}

/// Runs a COPY, and returns how many rows it copied.
pub async fn copy(backend: &mut Backend<'_>, command: &CopyCommand, next: Next) -> Result<u64> {
    let result = match command {
        CopyCommand::Load(table, options) => load(backend, table, options).await,
        CopyCommand::DumpQuery(query, options) => dump(backend, query, options, next).await,
        CopyCommand::DumpTable(table, options) => {
            let columns = column_list(&columns_of(&mut backend.channel, table).await?);
            let query = format!("SELECT {columns} FROM {table}");
            dump(backend, &query, options, next).await
        }
    };
    // An error's offset would point into SQL that was written here, and not by the client.
    result.map_err(|error| error.at(None))
}

/// The columns that the command lists, or else all that are neither hidden nor generated.
async fn columns_of(channel: &mut Channel<'_>, table: &Table) -> Result<Vec<TableColumn>> {
    let sql = "SELECT name, type, hidden FROM pragma_table_xinfo(?1, ?2)";
    let rows = channel
        .session()
        .query_schema(sql, &table.as_parameters())
        .await?;
    if rows.is_empty() {
        let message = format!("no such table: {}", table.name);
        return Err(PgError::new(code::UNDEFINED_TABLE, message));
    }
    let text = |row: &Values, index| match row.get(index) {
        Value::Text(text) => String::from_utf8_lossy(text).into_owned(),
        _ => String::new(),
    };
    let column = |row: &Values| TableColumn {
        name: text(row, 0),
        kind: Type::from_declared(&text(row, 1)).unwrap_or(Type::Text),
    };
    if table.columns.is_empty() {
        let ordinary = rows
            .iter()
            .filter(|row| matches!(row.get(2), Value::Integer(0)));
        return Ok(ordinary.map(column).collect());
    }
    let names: Vec<String> = rows.iter().map(|row| text(row, 0)).collect();
    let mut listed = vec![false; rows.len()];
    let find = |name: &String| {
        let index = position_of(name, &names)?;
        if std::mem::replace(&mut listed[index], true) {
            let message = format!("column \"{name}\" is listed more than once");
            return Err(PgError::new(code::DUPLICATE_COLUMN, message));
        }
        Ok(column(&rows[index]))
    };
    table.columns.iter().map(find).collect()
}

/// Sends a CopyInResponse or a CopyOutResponse.
fn announce_copy(channel: &mut Channel<'_>, tag: u8, layout: Layout, width: usize) {
    let binary = layout == Layout::Binary;
    reply::message(channel.output(), tag, |out| {
        out.push(binary.into());
        out.extend((width as u16).to_be_bytes());
        out.extend(u16::from(binary).to_be_bytes().repeat(width));
    });
}

fn column_list(columns: &[TableColumn]) -> String {
    let names: Vec<_> = columns
        .iter()
        .map(|column| quote_name(&column.name))
        .collect();
    names.join(", ")
}

fn position_of(name: &str, names: &[String]) -> Result<usize> {
    names
        .iter()
        .position(|known| known.eq_ignore_ascii_case(name))
        .ok_or_else(|| {
            let message = format!("no such column: {}", excerpt(name.as_bytes()));
            PgError::new(code::UNDEFINED_COLUMN, message)
        })
}

/// Appends `text` with its backslash escapes resolved, as in COPY's text format and in `E'...'`.
fn unescape(mut text: &[u8], out: &mut Vec<u8>) {
    while let Some(at) = memchr::memchr(b'\\', text).filter(|at| at + 1 < text.len()) {
        out.extend_from_slice(&text[..at]);
        text = &text[at + 1..];
        let (skip, radix, most) = if text[0] == b'x' {
            (1, 16, 2)
        } else {
            (0, 8, 3)
        };
        let digits = text[skip..]
            .iter()
            .take(most)
            .map_while(|&byte| char::from(byte).to_digit(radix));
        let (byte, length) = match digits.fold((0, 0), |(sum, count), digit| {
            (sum * radix + digit, count + 1)
        }) {
            (_, 0) => {
                let control = ESCAPES.iter().find(|&&(_, letter)| letter == text[0]);
                (control.map_or(text[0], |&(byte, _)| byte), 1)
            }
            (number, count) => (number as u8, skip + count),
        };
        out.push(byte);
        text = &text[length..];
    }
    out.extend_from_slice(text);
}
