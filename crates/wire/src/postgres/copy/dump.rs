//! COPY TO STDOUT: a query's rows, one to a message.

use dolerite_node::{Scope, Value};
use dolerite_sql::postgres::Zone;

use super::command::{Header, Layout, Options, is_line_end, selected};
use super::{BINARY_SIGNATURE, BYTE_ORDER_MARK, END_MARKER, ESCAPES, announce_copy};
use crate::postgres::backend::Backend;
use crate::postgres::codec::{self, Format};
use crate::postgres::error::{PgError, Result};
use crate::postgres::execute::{Next, start, stream};
use crate::postgres::planner::Purpose;
use crate::postgres::portal::{Portal, Record};
use crate::postgres::reply::{self, tag};
use crate::postgres::shape::Shape;

pub(super) async fn dump(
    backend: &mut Backend<'_>,
    query: &str,
    options: &Options,
    next: Next,
) -> Result<u64> {
    let plan = backend.plan(query, &[], Purpose::Prepare).await?;
    let Some(shape) = plan.shape.clone() else {
        return Err(PgError::unsupported("COPY needs a query that returns rows"));
    };
    let mut portal = Portal::new(plan.clone(), Some(shape.clone()), None);
    let result = send_rows(backend, &mut portal, &shape, options, next.scope(&plan)).await;
    portal.close(backend.channel.session());
    result
}

async fn send_rows(
    backend: &mut Backend<'_>,
    portal: &mut Portal,
    shape: &Shape,
    options: &Options,
    scope: Scope,
) -> Result<u64> {
    let names: Vec<String> = shape
        .columns
        .iter()
        .map(|column| column.name.clone())
        .collect();
    let force_quote = selected(options.force_quote.as_ref(), &names)?;
    start(backend, portal, scope, false).await?;
    let (channel, width) = (&mut backend.channel, shape.width());
    announce_copy(channel, tag::COPY_OUT_RESPONSE, options.layout, width);
    let zone = backend.transaction.settings().zone();
    let mut writer = Writer::new(shape, options, zone, force_quote);
    if options.header != Header::None {
        reply::row(channel.output(), tag::COPY_DATA, |out| {
            writer.header(&names, out)
        })?;
    }
    let copy_data =
        |row: Record<'_>, out: &mut _| reply::row(out, tag::COPY_DATA, |out| writer.row(&row, out));
    let count = stream(channel, &mut portal.rows, width, u64::MAX, copy_data).await?;
    if options.layout == Layout::Binary {
        reply::message(channel.output(), tag::COPY_DATA, |out| {
            writer.open_binary(out);
            out.extend(u16::MAX.to_be_bytes());
        });
    }
    reply::bare(channel.output(), tag::COPY_DONE);
    Ok(count)
}

pub struct Writer<'a> {
    shape: &'a Shape,
    options: &'a Options,
    zone: &'a Zone,
    force_quote: Vec<bool>,
    /// A reused buffer for one value's text, before it is quoted or escaped.
    text: Vec<u8>,
    has_sent_signature: bool,
}

impl<'a> Writer<'a> {
    pub fn new(
        shape: &'a Shape,
        options: &'a Options,
        zone: &'a Zone,
        force_quote: Vec<bool>,
    ) -> Self {
        Self {
            shape,
            options,
            zone,
            force_quote,
            text: Vec::new(),
            has_sent_signature: false,
        }
    }

    /// Drivers expect the signature in the same message as the first row.
    fn open_binary(&mut self, out: &mut Vec<u8>) {
        if !std::mem::replace(&mut self.has_sent_signature, true) {
            out.extend(BINARY_SIGNATURE);
            // The header has no flags and no extension.
            out.extend([0; 8]);
        }
    }

    fn header(&self, names: &[String], out: &mut Vec<u8>) -> Result<()> {
        let start = out.len();
        for (index, name) in names.iter().enumerate() {
            self.field(name.as_bytes(), false, out);
            self.end_field(index, out);
        }
        self.options.encoding.convert_tail(out, start)
    }

    pub fn row(&mut self, record: &Record<'_>, out: &mut Vec<u8>) -> Result<()> {
        if self.options.layout == Layout::Binary {
            self.open_binary(out);
            return self
                .shape
                .encode_row(record, &[Format::Binary], self.zone, out);
        }
        let start = out.len();
        for (index, &kind) in self.shape.expected.iter().enumerate() {
            match record.get(index) {
                Value::Null => out.extend(self.options.null()),
                value => {
                    self.text.clear();
                    // COPY announces no types, so a value that does not fit its column is sent as its own type.
                    codec::encode(value, kind, Format::Text, self.zone, &mut self.text)
                        .or_else(|| {
                            codec::encode(value, None, Format::Text, self.zone, &mut self.text)
                        })
                        .ok_or_else(|| self.shape.type_mismatch(index, value))?;
                    self.field(&self.text, self.force_quote[index], out);
                }
            }
            self.end_field(index, out);
        }
        self.options.encoding.convert_tail(out, start)
    }

    fn end_field(&self, index: usize, out: &mut Vec<u8>) {
        out.push(match index + 1 == self.shape.width() {
            true => b'\n',
            false => self.options.delimiter(),
        });
    }

    fn field(&self, text: &[u8], force_quote: bool, out: &mut Vec<u8>) {
        match self.options.layout {
            Layout::Csv => self.csv_field(text, force_quote, out),
            Layout::Text | Layout::Binary => self.text_field(text, out),
        }
    }

    fn text_field(&self, text: &[u8], out: &mut Vec<u8>) {
        let delimiter = self.options.delimiter();
        // A byte order mark is escaped, since at the start of a file it would not be loaded as part of the value.
        out.extend(text.starts_with(BYTE_ORDER_MARK).then_some(b'\\'));
        for &byte in text {
            let control = || ESCAPES.iter().find(|&&(control, _)| control == byte);
            match byte {
                0 => out.extend(b"\\000"),
                ..b' ' if let Some(&(_, letter)) = control() => out.extend([b'\\', letter]),
                _ if byte == b'\\' || byte == delimiter => out.extend([b'\\', byte]),
                _ => out.push(byte),
            }
        }
    }

    /// Quoting also distinguishes a text from NULL, which no CSV library supports.
    fn csv_field(&self, text: &[u8], force_quote: bool, out: &mut Vec<u8>) {
        let (quote, escape) = (self.options.quote(), self.options.escape());
        let delimiter = self.options.delimiter();
        let is_special = |&byte: &u8| byte == delimiter || byte == quote || is_line_end(byte);
        let is_ambiguous = text == self.options.null()
            || text.starts_with(BYTE_ORDER_MARK)
            || text == END_MARKER
            || matches!((text, delimiter), (b"\\", b'.') | (b".", b'\\'));
        if !force_quote && !is_ambiguous && !text.iter().any(is_special) {
            return out.extend_from_slice(text);
        }
        out.push(quote);
        for &byte in text {
            if byte == quote || byte == escape {
                out.push(escape);
            }
            out.push(byte);
        }
        out.push(quote);
    }
}
