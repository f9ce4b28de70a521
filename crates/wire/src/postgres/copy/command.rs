//! The COPY statement, with its options in brackets or in the older bare form.

use std::fmt;

use dolerite_node::sql::{Kind, quote_name};
use dolerite_node::{Value, Values};
use dolerite_sql::statement::Words;

use super::encoding::Encoding;
use super::{position_of, unescape};
use crate::postgres::codec::parse_bool;
use crate::postgres::error::{PgError, Result, code, excerpt};

/// The most columns that any build of SQLite allows.
const MAX_COLUMNS: usize = 32_767;

pub enum CopyCommand {
    Load(Table, Options),
    DumpTable(Table, Options),
    DumpQuery(String, Options),
}

pub struct Table {
    pub schema: Option<String>,
    pub name: String,
    /// The listed columns, or none if the command is for all of them.
    pub columns: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Layout {
    #[default]
    Text,
    Csv,
    Binary,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Header {
    #[default]
    None,
    Present,
    /// The header is present, and is checked against the columns.
    Match,
}

pub enum Selection {
    All,
    Named(Vec<String>),
}

#[derive(Default)]
pub struct Options {
    pub layout: Layout,
    pub header: Header,
    pub encoding: Encoding,
    delimiter: Option<u8>,
    null: Option<Vec<u8>>,
    quote: Option<u8>,
    escape: Option<u8>,
    pub force_quote: Option<Selection>,
    pub force_null: Option<Selection>,
    pub force_not_null: Option<Selection>,
}

impl CopyCommand {
    /// Reads what follows the word COPY.
    pub fn parse(words: &mut Words<'_>) -> Result<Self> {
        if words.eat("(") {
            let query = bracketed(words)?.to_owned();
            words.expect("TO")?;
            return Ok(Self::DumpQuery(query, Options::parse(words)?));
        }
        let mut table = Table {
            schema: None,
            name: words.name()?,
            columns: Vec::new(),
        };
        if words.eat(".") {
            let schema = std::mem::replace(&mut table.name, words.name()?);
            table.schema = Some(schema).filter(|schema| schema != "public");
        }
        if words.eat("(") {
            table.columns = names(words)?;
            words.expect(")")?;
        }
        if words.eat("FROM") {
            return Ok(Self::Load(table, Options::parse(words)?));
        }
        words.expect("TO")?;
        Ok(Self::DumpTable(table, Options::parse(words)?))
    }
}

impl Table {
    /// The table's name and schema, as SQLite's pragma functions take them.
    pub fn as_parameters(&self) -> Values {
        let mut values = Values::new();
        values.push(Value::Text(self.name.as_bytes()));
        values.push(
            self.schema
                .as_ref()
                .map_or(Value::Null, |schema| Value::Text(schema.as_bytes())),
        );
        values
    }
}

impl fmt::Display for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(schema) = &self.schema {
            write!(formatter, "{}.", quote_name(schema))?;
        }
        formatter.write_str(&quote_name(&self.name))
    }
}

/// For each of `columns`, whether an option selects it.
pub fn selected(selection: Option<&Selection>, columns: &[String]) -> Result<Vec<bool>> {
    let mut flags = vec![matches!(selection, Some(Selection::All)); columns.len()];
    if let Some(Selection::Named(names)) = selection {
        for name in names {
            flags[position_of(name, columns)?] = true;
        }
    }
    Ok(flags)
}

impl Options {
    pub fn delimiter(&self) -> u8 {
        let is_csv = self.layout == Layout::Csv;
        self.delimiter.unwrap_or(if is_csv { b',' } else { b'\t' })
    }

    pub fn null(&self) -> &[u8] {
        let is_csv = self.layout == Layout::Csv;
        self.null
            .as_deref()
            .unwrap_or(if is_csv { b"" } else { b"\\N" })
    }

    /// Spreadsheets save an empty row as a line of delimiters. With a NULL option, such a line is meant as data.
    pub fn skips_empty_rows(&self) -> bool {
        self.layout == Layout::Csv && self.null.is_none()
    }

    pub fn quote(&self) -> u8 {
        self.quote.unwrap_or(b'"')
    }

    pub fn escape(&self) -> u8 {
        self.escape.unwrap_or(self.quote())
    }

    /// Reads what follows FROM or TO.
    fn parse(words: &mut Words<'_>) -> Result<Self> {
        if words.eat("PROGRAM") || words.take_kind(&[Kind::String]).is_some() {
            let message = "COPY cannot reach the server's files or programs";
            return Err(PgError::new(code::PERMISSION_DENIED, message)
                .hint("Use STDIN or STDOUT, as psql's \\copy does."));
        }
        if !words.eat("STDIN") {
            words.expect("STDOUT")?;
        }
        words.eat("WITH");
        let mut options = Self::default();
        if words.eat("(") {
            options.parse_one(words)?;
            while words.eat(",") {
                options.parse_one(words)?;
            }
            words.expect(")")?;
        } else {
            while !words.is_empty() {
                options.parse_one(words)?;
            }
        }
        options.check()?;
        Ok(options)
    }

    fn parse_one(&mut self, words: &mut Words<'_>) -> Result<()> {
        if words.eat_any(&["FORCE_QUOTE", "FORCE QUOTE"]) {
            self.force_quote = Some(selection(words)?);
        } else if words.eat_any(&["FORCE_NULL", "FORCE NULL"]) {
            self.force_null = Some(selection(words)?);
        } else if words.eat_any(&["FORCE_NOT_NULL", "FORCE NOT NULL"]) {
            self.force_not_null = Some(selection(words)?);
        } else {
            let name = words.name()?;
            words.eat("AS");
            match name.as_str() {
                "format" => self.layout = layout(&word_or_string(words)?)?,
                "csv" | "binary" => self.layout = layout(&name)?,
                "header" if words.eat_any(&["MATCH", "'match'"]) => self.header = Header::Match,
                "header" if flag(words) => self.header = Header::Present,
                "header" => self.header = Header::None,
                "delimiter" => self.delimiter = Some(character(&name, words)?),
                "quote" => self.quote = Some(character(&name, words)?),
                "escape" => self.escape = Some(character(&name, words)?),
                "null" => self.null = Some(string(words)?),
                "encoding" => self.encoding = Encoding::named(&word_or_string(words)?)?,
                // This option spares PostgreSQL work that SQLite never has.
                "freeze" => drop(flag(words)),
                _ => {
                    let shown = excerpt(name.as_bytes());
                    return Err(PgError::unsupported(format!(
                        "COPY does not support {shown}"
                    )));
                }
            }
        }
        Ok(())
    }

    /// Refuses the options under which some data could be read in two ways.
    fn check(&self) -> Result<()> {
        let (csv, delimiter) = (self.layout == Layout::Csv, self.delimiter());
        let forces = [&self.force_quote, &self.force_null, &self.force_not_null];
        let quotes =
            self.quote.or(self.escape).is_some() || forces.into_iter().any(Option::is_some);
        let lines = self.delimiter.is_some() || self.null.is_some() || self.header != Header::None;
        let special =
            |&byte: &u8| byte == delimiter || is_line_end(byte) || (csv && byte == self.quote());
        let problem = if quotes && !csv {
            "QUOTE, ESCAPE and the FORCE options need FORMAT csv"
        } else if lines && self.layout == Layout::Binary {
            "FORMAT binary has no DELIMITER, NULL or HEADER"
        } else if self.layout == Layout::Binary && self.encoding != Encoding::Utf8 {
            "FORMAT binary has its text in UTF-8"
        } else if csv && delimiter == self.quote() {
            "DELIMITER and QUOTE must differ"
        } else if !csv && matches!(delimiter, b'\\' | b'.' | b'a'..=b'z' | b'0'..=b'9') {
            "in FORMAT text, DELIMITER cannot be a character that follows a backslash"
        } else if self.null().iter().any(special) {
            "NULL cannot contain the delimiter, the quote or a line end"
        } else {
            return Ok(());
        };
        Err(invalid(problem.to_owned()))
    }
}

pub fn is_line_end(byte: u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

fn invalid(problem: String) -> PgError {
    PgError::new(code::INVALID_SETTING, format!("COPY: {problem}"))
}

/// Consumes and returns the text up to the bracket that closes the one just consumed.
fn bracketed<'a>(words: &mut Words<'a>) -> Result<&'a str> {
    let (rest, start) = (words.rest(), words.offset());
    let mut depth = 1;
    for token in words.by_ref() {
        depth += i32::from(token.is("(")) - i32::from(token.is(")"));
        if depth == 0 {
            return Ok(&rest[..token.start - start]);
        }
    }
    Err(words.expected(")").into())
}

fn names(words: &mut Words<'_>) -> Result<Vec<String>> {
    let mut names = vec![words.name()?];
    while names.len() < MAX_COLUMNS && words.eat(",") {
        names.push(words.name()?);
    }
    Ok(names)
}

fn selection(words: &mut Words<'_>) -> Result<Selection> {
    if words.eat("*") {
        return Ok(Selection::All);
    }
    let bracketed = words.eat("(");
    let names = names(words)?;
    if bracketed {
        words.expect(")")?;
    }
    Ok(Selection::Named(names))
}

fn layout(name: &str) -> Result<Layout> {
    match name.to_ascii_lowercase().as_str() {
        "text" => Ok(Layout::Text),
        "csv" => Ok(Layout::Csv),
        "binary" => Ok(Layout::Binary),
        _ => Err(invalid(format!(
            "FORMAT is text, csv or binary, not {}",
            excerpt(name.as_bytes())
        ))),
    }
}

/// Reads a boolean, which is true if it is left out.
fn flag(words: &mut Words<'_>) -> bool {
    let given = words
        .upcoming()
        .and_then(|token| parse_bool(&token.unquoted()));
    if given.is_some() {
        words.next();
    }
    given.unwrap_or(true)
}

fn word_or_string(words: &mut Words<'_>) -> Result<String> {
    match words.take_kind(&[Kind::String]) {
        Some(string) => Ok(string.unquoted().into_owned()),
        None => Ok(words.name()?),
    }
}

fn string(words: &mut Words<'_>) -> Result<Vec<u8>> {
    let has_escapes = words.eat("E");
    let token = words
        .take_kind(&[Kind::String])
        .ok_or_else(|| words.expected("a string"))?;
    let text = token.unquoted().into_owned().into_bytes();
    if !has_escapes {
        return Ok(text);
    }
    let mut resolved = Vec::new();
    unescape(&text, &mut resolved);
    Ok(resolved)
}

fn character(option: &str, words: &mut Words<'_>) -> Result<u8> {
    match string(words)?[..] {
        [byte] if byte.is_ascii() && !is_line_end(byte) => Ok(byte),
        _ => Err(invalid(format!(
            "{option} must be one ASCII character, and no line end"
        ))
        .hint("A tab is written E'\\t'.")),
    }
}
