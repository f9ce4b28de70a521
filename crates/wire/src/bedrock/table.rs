//! The result of a `Query`, in Bedrock's JSON or in the layouts of the `sqlite3` shell.

use std::borrow::Cow;

use dolerite_node::{Error, ErrorKind, Row, Value, Values};

use super::json;
use super::reply::Reply;
use super::request::Request;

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

    /// Names, padding and separators can make it far larger than its values, so each is counted.
    pub fn render(&self, table: &Table, limit: usize) -> Result<Vec<u8>, Error> {
        let mut page = Page {
            bytes: Vec::new(),
            limit,
        };
        match self.mode {
            Mode::BedrocksJson => json::object(&mut page.bytes, |object| {
                let cell = |out: &mut Vec<u8>, value| json::guess(out, &text(value, ""));
                json::array(object.key("headers"), table.header(), cell);
                json::array(object.key("rows"), table.rows(), |out, row| {
                    json::array(out, row, cell)
                });
            }),
            Mode::Nothing => {}
            _ if table.ends.is_empty() => {}
            Mode::Json => objects(table, &mut page)?,
            Mode::Line => self.lines(table, &mut page)?,
            Mode::Grid(grid) => self.grid(grid, table, &mut page)?,
            Mode::List | Mode::Csv | Mode::Quote | Mode::Html => {
                if self.has_header {
                    self.delimited(table.header(), "TH", &mut page)?;
                }
                for row in table.rows() {
                    self.delimited(row, "TD", &mut page)?;
                }
            }
        }
        page.put("").map(|()| page.bytes)
    }

    fn delimited<'a>(
        &self,
        row: impl Iterator<Item = Value<'a>>,
        tag: &str,
        page: &mut Page,
    ) -> Result<(), Error> {
        let (start, usual, end) = match self.mode {
            Mode::Csv => ("", ",", "\r\n"),
            Mode::Quote => ("", ",", "\n"),
            Mode::Html => ("<TR>", "", "</TR>\n"),
            _ => ("", "|", "\n"),
        };
        let separator = self.separator.as_deref().unwrap_or(usual);
        for (index, value) in row.enumerate() {
            page.put(if index == 0 { start } else { separator })?;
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
                    page.put(quoted(bytes, b'"'))?;
                }
                (Mode::Quote, Value::Null) => page.put("NULL")?,
                (Mode::Quote, Value::Text(bytes)) => page.put(quoted(bytes, b'\''))?,
                (Mode::Quote, Value::Blob(bytes)) => {
                    page.put(format!("X'{}'", hex::encode(bytes)))?
                }
                (Mode::Html, _) => page.put(format!("<{tag}>{}</{tag}>\n", html(&cell)))?,
                _ => page.put(cell)?,
            }
        }
        page.put(end)
    }

    fn lines(&self, table: &Table, page: &mut Page) -> Result<(), Error> {
        let widest = table.header().map(|name| width(&text(name, ""))).max();
        for (index, row) in table.rows().enumerate() {
            page.put(if index == 0 { "" } else { "\n" })?;
            for (name, value) in table.names.iter().zip(row) {
                page.put(" ".repeat(widest.unwrap_or_default() - width(name.as_bytes())))?;
                page.put([name.as_bytes(), b" = ", &text(value, &self.null), b"\n"].concat())?;
            }
        }
        Ok(())
    }

    fn grid(&self, grid: &Grid, table: &Table, page: &mut Page) -> Result<(), Error> {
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
                page.put(if index == 0 { left } else { between })?;
                page.put(fill.repeat(before))?;
                page.put(cell)?;
                page.put(fill.repeat(padding - before))?;
            }
            page.put([right, "\n"].concat())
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

struct Page {
    bytes: Vec<u8>,
    limit: usize,
}

impl Page {
    fn put(&mut self, part: impl AsRef<[u8]>) -> Result<(), Error> {
        self.bytes.extend_from_slice(part.as_ref());
        match self.bytes.len() > self.limit {
            true => Err(too_large(self.limit)),
            false => Ok(()),
        }
    }
}

/// An array of objects, with the types that SQLite gave.
fn objects(table: &Table, page: &mut Page) -> Result<(), Error> {
    for (index, row) in table.rows().enumerate() {
        page.put(if index == 0 { "[" } else { ",\n" })?;
        for (index, (name, value)) in table.names.iter().zip(row).enumerate() {
            page.put(if index == 0 { "{" } else { "," })?;
            json::string(&mut page.bytes, name.as_bytes(), false);
            page.put(":")?;
            match value {
                Value::Text(bytes) | Value::Blob(bytes) => {
                    json::string(&mut page.bytes, bytes, false)
                }
                Value::Real(f64::INFINITY) => page.put("9.0e+999")?,
                Value::Real(f64::NEG_INFINITY) => page.put("-9.0e+999")?,
                _ => page.put(text(value, "null"))?,
            }
        }
        page.put("}")?;
    }
    page.put("]\n")
}

fn text<'a>(value: Value<'a>, null: &'a str) -> Cow<'a, [u8]> {
    match value {
        Value::Null => null.as_bytes().into(),
        Value::Integer(integer) => integer.to_string().into_bytes().into(),
        Value::Real(real) => real_text(real).into_bytes().into(),
        Value::Text(bytes) | Value::Blob(bytes) => bytes.into(),
    }
}

/// In SQLite's notation, with as many digits as it takes to read the same number back.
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
