//! The result of a `Query`, in Bedrock's JSON or in the layouts of the `sqlite3` shell.

use std::borrow::Cow;

use dolerite_node::{Error, ErrorKind, Row, Value, Values};

use super::json;
use super::reply::Reply;
use super::request::Request;
use crate::json::Json;

#[derive(Default)]
pub struct Table {
    pub names: Vec<String>,
    cells: Values,
    /// Where in `cells` each row ends.
    ends: Vec<usize>,
}

fn too_large(limit: usize) -> Error {
    let message = format!("the result is larger than {limit} bytes (--max-message)");
    Error::new(ErrorKind::TooBig, message)
}

impl Table {
    pub fn push(&mut self, row: Row<'_>, limit: usize) -> Result<(), Error> {
        for value in row.iter() {
            let size = match value {
                Value::Text(bytes) | Value::Blob(bytes) => bytes.len(),
                _ => 0,
            };
            if self.cells.size() + size > limit {
                return Err(too_large(limit));
            }
            self.cells.push(value);
        }
        self.ends.push(self.cells.len());
        Ok(())
    }

    fn rows(&self) -> impl Iterator<Item = impl Iterator<Item = Value<'_>>> {
        let starts = std::iter::once(&0).chain(&self.ends);
        (starts.zip(&self.ends)).map(|(&start, &end)| (start..end).map(|at| self.cells.get(at)))
    }

    fn header(&self) -> impl Iterator<Item = Value<'_>> {
        self.names.iter().map(|name| Value::Text(name.as_bytes()))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    BedrocksJson,
    Nothing,
    List,
    Csv,
    Quote,
    Html,
    Json,
    Line,
    Grid(&'static Grid),
}

/// Each line is its left edge, the fill of a column, the separator of two columns, and its right edge.
#[derive(PartialEq)]
struct Grid {
    top: Option<[&'static str; 4]>,
    row: [&'static str; 4],
    rule: [&'static str; 4],
    bottom: Option<[&'static str; 4]>,
}

const COLUMNS: Grid = Grid {
    top: None,
    row: ["", " ", "  ", ""],
    rule: ["", "-", "  ", ""],
    bottom: None,
};
const MARKDOWN: Grid = Grid {
    row: ["| ", " ", " | ", " |"],
    rule: ["|-", "-", "-|-", "-|"],
    ..COLUMNS
};
const ASCII_RULE: [&str; 4] = ["+-", "-", "-+-", "-+"];
const ASCII_BOX: Grid = Grid {
    top: Some(ASCII_RULE),
    row: MARKDOWN.row,
    rule: ASCII_RULE,
    bottom: Some(ASCII_RULE),
};
const BOX: Grid = Grid {
    top: Some(["┌─", "─", "─┬─", "─┐"]),
    row: ["│ ", " ", " │ ", " │"],
    rule: ["├─", "─", "─┼─", "─┤"],
    bottom: Some(["└─", "─", "─┴─", "─┘"]),
};

pub struct Layout {
    mode: Mode,
    has_header: bool,
    separator: Option<String>,
    null: String,
}

impl Layout {
    pub fn of(request: &Request) -> Result<Self, Reply> {
        let mut layout = Self {
            mode: Mode::List,
            has_header: true,
            separator: None,
            null: String::new(),
        };
        let options = request.text("SQLiteArgs")?.or(request.text("ReadDBFlags")?);
        let mut options = options.unwrap_or_default().split(' ');
        while let Some(option) = options.next() {
            match option.trim_start_matches('-') {
                "list" => layout.mode = Mode::List,
                "csv" => layout.mode = Mode::Csv,
                "quote" => layout.mode = Mode::Quote,
                "html" => layout.mode = Mode::Html,
                "json" => layout.mode = Mode::Json,
                "line" => layout.mode = Mode::Line,
                "column" | "explain" | "eqp" => layout.mode = Mode::Grid(&COLUMNS),
                "markdown" => layout.mode = Mode::Grid(&MARKDOWN),
                "table" => layout.mode = Mode::Grid(&ASCII_BOX),
                "box" => layout.mode = Mode::Grid(&BOX),
                "header" => layout.has_header = true,
                "noheader" => layout.has_header = false,
                "separator" => layout.separator = options.next().map(str::to_owned),
                "nullvalue" => layout.null = options.next().unwrap_or_default().to_owned(),
                _ => {}
            }
        }
        if request.is("format", "json") {
            layout.mode = Mode::BedrocksJson;
        } else if request.has("SuppressResult") {
            layout.mode = Mode::Nothing;
        }
        Ok(layout)
    }

    pub fn is_bedrocks_json(&self) -> bool {
        self.mode == Mode::BedrocksJson
    }

    /// Makes padded columns the default.
    pub fn use_columns(&mut self) {
        if self.mode == Mode::List {
            self.mode = Mode::Grid(&COLUMNS);
        }
    }

    /// Names, padding and separators can make the text far larger than the values, so they count towards `limit`.
    pub fn render(&self, table: &Table, limit: usize) -> Result<Vec<u8>, Error> {
        let mut output = Output {
            bytes: Vec::new(),
            limit,
        };
        match self.mode {
            Mode::BedrocksJson => {
                let cell = |out: &mut Vec<u8>, value| json::guess(out, &text(value, ""));
                let out = output.bytes.raw("{");
                out.key("headers").array(table.header(), cell);
                out.key("rows").array(table.rows(), |out, row| {
                    out.array(row, cell);
                });
                out.raw("}");
            }
            Mode::Nothing => {}
            _ if table.ends.is_empty() => {}
            Mode::Json => objects(table, &mut output)?,
            Mode::Line => self.lines(table, &mut output)?,
            Mode::Grid(grid) => self.grid(grid, table, &mut output)?,
            Mode::List | Mode::Csv | Mode::Quote | Mode::Html => {
                if self.has_header {
                    self.delimited(table.header(), "TH", &mut output)?;
                }
                for row in table.rows() {
                    self.delimited(row, "TD", &mut output)?;
                }
            }
        }
        output.put("").map(|()| output.bytes)
    }

    fn delimited<'a>(
        &self,
        row: impl Iterator<Item = Value<'a>>,
        tag: &str,
        output: &mut Output,
    ) -> Result<(), Error> {
        let (start, default_separator, end) = match self.mode {
            Mode::Csv => ("", ",", "\r\n"),
            Mode::Quote => ("", ",", "\n"),
            Mode::Html => ("<TR>", "", "</TR>\n"),
            _ => ("", "|", "\n"),
        };
        let separator = self.separator.as_deref().unwrap_or(default_separator);
        for (index, value) in row.enumerate() {
            output.put(if index == 0 { start } else { separator })?;
            let cell = text(value, &self.null);
            let is_special = |byte: &u8| {
                !byte.is_ascii_graphic()
                    || b"\"'".contains(byte)
                    || separator.as_bytes().contains(byte)
            };
            match (self.mode, value) {
                (Mode::Csv, Value::Text(bytes) | Value::Blob(bytes))
                    if bytes.is_empty() || bytes.iter().any(is_special) =>
                {
                    output.put(quoted(bytes, b'"'))?;
                }
                (Mode::Quote, Value::Null) => output.put("NULL")?,
                (Mode::Quote, Value::Text(bytes)) => output.put(quoted(bytes, b'\''))?,
                (Mode::Quote, Value::Blob(bytes)) => {
                    output.put(format!("X'{}'", hex::encode(bytes)))?
                }
                (Mode::Html, _) => output.put(format!("<{tag}>{}</{tag}>\n", html(&cell)))?,
                _ => output.put(cell)?,
            }
        }
        output.put(end)
    }

    fn lines(&self, table: &Table, output: &mut Output) -> Result<(), Error> {
        let widest = table.header().map(|name| width(&text(name, ""))).max();
        for (index, row) in table.rows().enumerate() {
            output.put(if index == 0 { "" } else { "\n" })?;
            for (name, value) in table.names.iter().zip(row) {
                output.put(" ".repeat(widest.unwrap_or_default() - width(name.as_bytes())))?;
                output.put([name.as_bytes(), b" = ", &text(value, &self.null), b"\n"].concat())?;
            }
        }
        Ok(())
    }

    fn grid(&self, grid: &Grid, table: &Table, output: &mut Output) -> Result<(), Error> {
        let mut widths: Vec<usize> = table
            .names
            .iter()
            .map(|name| width(name.as_bytes()))
            .collect();
        for row in table.rows() {
            for (widest, value) in widths.iter_mut().zip(row) {
                *widest = width(&text(value, &self.null)).max(*widest);
            }
        }
        let mut line = |[left, fill, between, right]: [&str; 4],
                        cells: &mut dyn Iterator<Item = Value<'_>>,
                        is_centred: bool| {
            for (index, widest) in widths.iter().enumerate() {
                let cell = cells
                    .next()
                    .map(|value| text(value, &self.null))
                    .unwrap_or_default();
                let padding = widest - width(&cell);
                let before = if is_centred { padding / 2 } else { 0 };
                output.put(if index == 0 { left } else { between })?;
                output.put(fill.repeat(before))?;
                output.put(cell)?;
                output.put(fill.repeat(padding - before))?;
            }
            output.put([right, "\n"].concat())
        };
        let blank = &mut std::iter::empty();
        (grid.top.iter()).try_for_each(|&top| line(top, blank, false))?;
        if self.has_header {
            line(grid.row, &mut table.header(), true)?;
            line(grid.rule, blank, false)?;
        }
        for mut row in table.rows() {
            line(grid.row, &mut row, false)?;
        }
        (grid.bottom.iter()).try_for_each(|&bottom| line(bottom, blank, false))
    }
}

/// A buffer that fails once it holds more than `limit` bytes.
struct Output {
    bytes: Vec<u8>,
    limit: usize,
}

impl Output {
    fn put(&mut self, part: impl AsRef<[u8]>) -> Result<(), Error> {
        self.bytes.extend_from_slice(part.as_ref());
        match self.bytes.len() > self.limit {
            true => Err(too_large(self.limit)),
            false => Ok(()),
        }
    }
}

/// Renders an array of objects, with the types that SQLite gave.
fn objects(table: &Table, output: &mut Output) -> Result<(), Error> {
    for (index, row) in table.rows().enumerate() {
        output.put(if index == 0 { "[" } else { ",\n" })?;
        for (index, (name, value)) in table.names.iter().zip(row).enumerate() {
            output.put(if index == 0 { "{" } else { "," })?;
            json::string(&mut output.bytes, name.as_bytes(), false);
            output.put(":")?;
            match value {
                Value::Text(bytes) | Value::Blob(bytes) => {
                    json::string(&mut output.bytes, bytes, false)
                }
                Value::Real(f64::INFINITY) => output.put("9.0e+999")?,
                Value::Real(f64::NEG_INFINITY) => output.put("-9.0e+999")?,
                _ => output.put(text(value, "null"))?,
            }
        }
        output.put("}")?;
    }
    output.put("]\n")
}

fn text<'a>(value: Value<'a>, null: &'a str) -> Cow<'a, [u8]> {
    match value {
        Value::Null => null.as_bytes().into(),
        Value::Integer(integer) => integer.to_string().into_bytes().into(),
        Value::Real(real) => real_text(real).into_bytes().into(),
        Value::Text(bytes) | Value::Blob(bytes) => bytes.into(),
    }
}

/// Prints a real in SQLite's notation, with as many digits as it takes to read the same number back.
fn real_text(real: f64) -> String {
    let shortest = format!("{real:?}").replace("inf", "Inf");
    let Some((digits, exponent)) = shortest.split_once('e') else {
        return shortest;
    };
    let point = if digits.contains('.') { "" } else { ".0" };
    let exponent: i32 = exponent.parse().expect("it was printed as a number");
    format!("{digits}{point}e{exponent:+03}")
}

fn width(bytes: &[u8]) -> usize {
    String::from_utf8_lossy(bytes).chars().count()
}

fn quoted(bytes: &[u8], quote: u8) -> Vec<u8> {
    let parts: Vec<&[u8]> = bytes.split(|&byte| byte == quote).collect();
    [&[quote][..], &parts.join(&[quote, quote][..]), &[quote]].concat()
}

fn html(bytes: &[u8]) -> String {
    let entities = [
        ("&", "&amp;"),
        ("<", "&lt;"),
        (">", "&gt;"),
        ("\"", "&quot;"),
        ("'", "&#39;"),
    ];
    let text = String::from_utf8_lossy(bytes).into_owned();
    (entities.iter()).fold(text, |text, (plain, entity)| text.replace(plain, entity))
}
