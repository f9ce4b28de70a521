//! Cuts the bytes of a COPY into rows and fields, wherever the client's messages happen to end.
//!
//! Files come as people save them: with a byte order mark, with any of the three line ends, with
//! blank lines and empty rows, and without a last line end.

use std::ops::Range;

use csv_core::{ReadFieldResult, ReaderBuilder};
use memchr::memchr2_iter;

use super::command::{Layout, Options, is_line_end};
use super::encoding::{Encoding, utf16};
use super::{BINARY_SIGNATURE, BYTE_ORDER_MARK, END_MARKER, unescape};
use crate::postgres::error::{PgError, Result, code};
use crate::postgres::input::Body;

pub struct Field {
    range: Range<usize>,
    /// Whether the field's text is the one that stands for NULL.
    pub is_null: bool,
    pub quoted: bool,
}

#[derive(Default)]
pub struct Record {
    bytes: Vec<u8>,
    /// There is at most one more field than the table has columns.
    pub fields: Vec<Field>,
}

impl Record {
    pub fn text(&self, field: &Field) -> &[u8] {
        &self.bytes[field.range.clone()]
    }

    /// Ends a field, which has all the bytes since the previous field.
    fn end_field(&mut self, is_null: bool, quoted: bool, width: usize) {
        if self.fields.len() <= width {
            let range = self.field_start()..self.bytes.len();
            self.fields.push(Field {
                range,
                is_null,
                quoted,
            });
        }
    }

    fn field_start(&self) -> usize {
        self.fields.last().map_or(0, |field| field.range.end)
    }
}

#[derive(PartialEq)]
enum Phase {
    Opening,
    Rows,
    Ended,
}

pub struct Reader<'a> {
    options: &'a Options,
    width: usize,
    max_row: usize,
    phase: Phase,
    /// The bytes that a byte order mark would take, as they were sent.
    first_bytes: Vec<u8>,
    /// The row being read starts at `pending[start]`, and `scanned` bytes of it have been seen.
    pending: Vec<u8>,
    start: usize,
    scanned: usize,
    /// The offset, within the row being read, at which its current field starts.
    field_offset: usize,
    field_has_escapes: bool,
    at_end: bool,
    /// A carriage return alone ends a line only in a file that has no line feeds.
    after_return: bool,
    has_line_feeds: bool,
    csv: csv_core::Reader,
    pub record: Record,
    /// The line on which the current row starts. In binary format it is the row's number.
    pub line: u64,
    lines_read: u64,
    /// How many lines had nothing but delimiters.
    pub empty_rows: u64,
}

impl<'a> Reader<'a> {
    pub fn new(options: &'a Options, width: usize, max_row: usize) -> Self {
        let escape = Some(options.escape()).filter(|&escape| escape != options.quote());
        let mut csv = ReaderBuilder::new()
            .delimiter(options.delimiter())
            .quote(options.quote())
            .escape(escape)
            .build();
        // The CSV reader drops a byte order mark from the first bytes that it sees, which need not be the file's.
        csv.read_field(b"\n", &mut [0]);
        Self {
            options,
            width,
            max_row,
            phase: Phase::Opening,
            first_bytes: Vec::new(),
            pending: Vec::new(),
            start: 0,
            scanned: 0,
            field_offset: 0,
            field_has_escapes: false,
            at_end: false,
            after_return: false,
            has_line_feeds: false,
            csv,
            record: Record::default(),
            line: 1,
            lines_read: 0,
            empty_rows: 0,
        }
    }

    pub fn feed(&mut self, bytes: &[u8]) -> Result<()> {
        let wanted = BYTE_ORDER_MARK.len() - self.first_bytes.len();
        self.first_bytes.extend(bytes.iter().take(wanted));
        match self.first_bytes[..] {
            _ if self.options.layout == Layout::Binary => {}
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                return Err(utf16("the data starts with a two-byte order mark"));
            }
            _ if self.first_bytes == BYTE_ORDER_MARK && self.options.encoding != Encoding::Utf8 => {
                let message =
                    "the data starts with the byte order mark of UTF-8, but ENCODING names another";
                return Err(PgError::new(code::INVALID_ENCODING, message));
            }
            _ => {}
        }
        self.pending.drain(..std::mem::take(&mut self.start));
        (self.pending).extend_from_slice(&self.options.encoding.to_utf8(bytes)?);
        Ok(())
    }

    /// Says that no more bytes will come.
    pub fn end(&mut self) {
        self.at_end = true;
    }

    /// Reads a row into `record`, and returns whether a whole one had arrived.
    pub fn next(&mut self) -> Result<bool> {
        let found = match self.options.layout {
            Layout::Binary => self.next_binary()?,
            Layout::Text | Layout::Csv => self.next_line()?,
        };
        if !found {
            self.check_size(self.rest().len())?;
        }
        if !found && self.at_end && !self.rest().is_empty() {
            return Err(bad_format(match self.options.layout {
                Layout::Csv => "unterminated CSV quoted field",
                Layout::Text | Layout::Binary => "the data ends in the middle of a row",
            }));
        }
        Ok(found)
    }

    /// A row is measured as it was sent, so that the result is the same before and after all of it has come.
    fn check_size(&self, size: usize) -> Result<()> {
        if size > self.max_row {
            let limit = self.max_row;
            let message = format!("a row is over the limit of {limit} bytes (--max-message)");
            return Err(PgError::new(code::LIMIT_EXCEEDED, message));
        }
        Ok(())
    }

    fn rest(&self) -> &[u8] {
        &self.pending[self.start..]
    }

    fn begin_record(&mut self) {
        self.line = self.lines_read + 1;
        self.record.bytes.clear();
        self.record.fields.clear();
    }

    fn next_line(&mut self) -> Result<bool> {
        if self.phase == Phase::Opening {
            if self.rest().len() < BYTE_ORDER_MARK.len() && !self.at_end {
                return Ok(false);
            } else if self.rest().starts_with(BYTE_ORDER_MARK) {
                self.start += BYTE_ORDER_MARK.len();
            }
            self.phase = Phase::Rows;
        }
        if self.at_end && self.rest().last().is_some_and(|&last| !is_line_end(last)) {
            self.pending.push(b'\n');
        }
        while let Some(length) = self.scan_line() {
            self.check_size(length)?;
            let row = &self.pending[self.start..][..length];
            let line_end = self.pending[self.start + length];
            self.start += length + 1;
            self.scanned = 0;
            let after_return = std::mem::replace(&mut self.after_return, line_end == b'\r');
            let ends_last_line = after_return && length == 0 && line_end == b'\n';
            if after_return && !ends_last_line && self.has_line_feeds {
                self.line -= 1;
                return Err(bad_format(
                    "a carriage return inside a line must be quoted or escaped",
                ));
            }
            self.has_line_feeds |= line_end == b'\n';
            if ends_last_line {
                continue;
            }
            self.lines_read += 1 + inner_lines(row)?;
            let is_blank = self.record.fields.len() == 1 && row.trim_ascii().is_empty();
            let is_delimiter = |&byte: &u8| byte == self.options.delimiter();
            match (row, &self.phase) {
                (END_MARKER, _) => self.phase = Phase::Ended,
                // With one column, a blank line is how an empty value is written.
                (_, phase) if is_blank && (self.width > 1 || *phase == Phase::Ended) => {}
                _ if !is_blank
                    && self.options.skips_empty_rows()
                    && row.iter().all(is_delimiter) =>
                {
                    self.empty_rows += 1;
                }
                (_, Phase::Ended) => return Err(bad_format("data follows the end marker \\.")),
                _ => return Ok(true),
            }
        }
        Ok(false)
    }

    /// Continues scanning the current row. If the row is complete, returns its length without its line end.
    fn scan_line(&mut self) -> Option<usize> {
        if self.scanned == 0 {
            self.begin_record();
            self.field_offset = 0;
        }
        // The CSV reader skips blank lines without reporting them, so they are scanned as text.
        if self.options.layout == Layout::Csv && !is_line_end(*self.rest().first()?) {
            self.scan_csv()
        } else {
            self.scan_text()
        }
    }

    /// Fields are mostly a few bytes long, which is too short for `memchr` to pay.
    fn scan_text(&mut self) -> Option<usize> {
        let rest = &self.pending[self.start..];
        let (delimiter, null) = (self.options.delimiter(), self.options.null());
        let is_special = |&byte: &u8| byte == delimiter || byte == b'\\' || is_line_end(byte);
        // After a backslash, `scanned` can be past the bytes that have arrived.
        while let Some(found) = rest.get(self.scanned..)?.iter().position(is_special) {
            let at = self.scanned + found;
            self.scanned = at + 1;
            if rest[at] == b'\\' {
                self.scanned += 1;
                self.field_has_escapes = true;
                continue;
            }
            let raw = &rest[self.field_offset..at];
            self.field_offset = self.scanned;
            match std::mem::take(&mut self.field_has_escapes) {
                true => unescape(raw, &mut self.record.bytes),
                false => self.record.bytes.extend_from_slice(raw),
            }
            self.record.end_field(raw == null, false, self.width);
            if rest[at] != delimiter {
                return Some(at);
            }
        }
        self.scanned = rest.len();
        None
    }

    fn scan_csv(&mut self) -> Option<usize> {
        let rest = &self.pending[self.start..];
        let (quote, escape) = (self.options.quote(), self.options.escape());
        let mut piece = [0; 256];
        // The CSV reader would take empty input for the end of the file.
        while self.scanned < rest.len() {
            let (result, read, written) = self.csv.read_field(&rest[self.scanned..], &mut piece);
            self.scanned += read;
            self.record.bytes.extend_from_slice(&piece[..written]);
            let ReadFieldResult::Field { record_end } = result else {
                continue;
            };
            let raw = &rest[self.field_offset..self.scanned - 1];
            self.field_offset = self.scanned;
            let quoted = raw.first() == Some(&quote);
            if quoted && escape != quote && raw.contains(&escape) {
                self.record.bytes.truncate(self.record.field_start());
                unquote(raw, quote, escape, &mut self.record.bytes);
            }
            let is_null = self.record.bytes[self.record.field_start()..] == *self.options.null();
            self.record.end_field(is_null, quoted, self.width);
            if record_end {
                return Some(self.scanned - 1);
            }
        }
        None
    }

    fn next_binary(&mut self) -> Result<bool> {
        self.begin_record();
        if self.phase == Phase::Opening {
            let Some(length) = binary_header(self.rest())? else {
                return Ok(false);
            };
            self.check_size(length)?;
            self.start += length;
            self.phase = Phase::Rows;
        }
        let mut body = Body(&self.pending[self.start..]);
        match body.u16() {
            _ if self.phase == Phase::Ended && !self.rest().is_empty() => {
                return Err(bad_format("data follows the trailer"));
            }
            Err(_) => return Ok(false),
            Ok(u16::MAX) => {
                self.start += 2;
                self.phase = Phase::Ended;
                return self.next_binary();
            }
            Ok(count) if usize::from(count) != self.width => {
                return Err(bad_format(&format!(
                    "a row has {count} fields, not {}",
                    self.width
                )));
            }
            Ok(_) => {}
        }
        // Nothing is copied until the whole row is here.
        let mut probe = body;
        if !(0..self.width).all(|_| probe.value().is_ok()) {
            return Ok(false);
        }
        self.check_size(self.rest().len() - probe.0.len())?;
        for _ in 0..self.width {
            let value = body.value()?;
            self.record
                .bytes
                .extend_from_slice(value.unwrap_or_default());
            self.record.end_field(value.is_none(), false, self.width);
        }
        self.start = self.pending.len() - body.0.len();
        self.lines_read += 1;
        Ok(true)
    }
}

/// The length of the signature, flags and extension, if they have all arrived.
fn binary_header(bytes: &[u8]) -> Result<Option<usize>> {
    if !BINARY_SIGNATURE.starts_with(&bytes[..bytes.len().min(BINARY_SIGNATURE.len())]) {
        return Err(bad_format(
            "the data does not start with binary COPY's signature",
        ));
    }
    let mut body = Body(bytes.get(BINARY_SIGNATURE.len()..).unwrap_or_default());
    match (body.u32(), body.value()) {
        // A reader has to understand the upper sixteen flags, and may ignore the others.
        (Ok(flags), _) if flags >> 16 != 0 => Err(bad_format("the header has unknown flags")),
        (Ok(_), Ok(_)) => Ok(Some(bytes.len() - body.0.len())),
        _ => Ok(None),
    }
}

/// How many line feeds are quoted or escaped inside a row.
fn inner_lines(row: &[u8]) -> Result<u64> {
    memchr2_iter(b'\n', 0, row).try_fold(0, |count, at| match row[at] {
        0 => Err(utf16("the data has a zero byte")),
        _ => Ok(count + 1),
    })
}

/// The CSV reader drops an escape character before anything. PostgreSQL drops it only before a
/// quote or another escape, so that `"C:\new"` keeps its backslash.
fn unquote(raw: &[u8], quote: u8, escape: u8, out: &mut Vec<u8>) {
    let mut rest = &raw[1..];
    loop {
        let (byte, length) = match *rest {
            [] => return,
            [first, next, ..] if first == escape && (next == quote || next == escape) => {
                (Some(next), 2)
            }
            [first, next, ..] if first == quote && next == quote => (Some(quote), 2),
            [first, ..] => (Some(first).filter(|&byte| byte != quote), 1),
        };
        out.extend(byte);
        rest = &rest[length..];
    }
}

pub fn bad_format(message: &str) -> PgError {
    PgError::new(code::BAD_COPY_FORMAT, message)
}
