//! COPY's formats. An input is a digit for the table's width, a line of options, and the data.

use dolerite_fuzzkit::{Check, however_cut, seeds};
use dolerite_node::{Value, Values};
use dolerite_sql::postgres::{Type, Zone};
use dolerite_sql::statement::Words;

use super::command::{CopyCommand, Layout, Options};
use super::dump::Writer;
use super::encoding::Encoding;
use super::reader::Reader;
use crate::postgres::portal::Record;
use crate::postgres::shape::Shape;

/// Small, so that inputs reach it.
const MAX_ROW: usize = 200;

type Row = Vec<Option<Vec<u8>>>;

pub const COPY: Check = Check {
    holds: copy,
    seeds: || {
        seeds([
            &b"2\n1\ta\\tb\\\\\\x41\\101\n\\N\t\n\n\\.\n"[..],
            b"1DELIMITER '|' NULL 'nil'\n\xef\xbb\xbfa\\|b\r\nnil\r\n\r\nlast",
            b"3CSV\n1,\"a \"\"b\"\",\r\nc\",\r\n\"\",\\.,x\r\n",
            b"2(FORMAT csv, QUOTE '''', ESCAPE E'\\\\', DELIMITER ';')\n'a\\'b';'C:\\new'\r1;2",
            b"2BINARY\nPGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\0\0\x02\0\0\0\x01a\xff\xff\xff\xff\xff\xff",
        ])
    },
};

/// Messages may end anywhere, and what is dumped loads as the same rows.
fn copy(input: &[u8]) -> bool {
    let Some((width, options, data)) = parse(input) else {
        return false;
    };
    // A wrong encoding fails the load when its bytes arrive, which may be before earlier rows are read.
    if options.encoding != Encoding::Utf8
        || Reader::new(&options, width, MAX_ROW).feed(data).is_err()
    {
        return false;
    }
    let (mut rows, error) = however_cut(data, |pieces| read(&options, width, MAX_ROW, pieces));
    let (null, marks) = (
        options.null(),
        [options.delimiter(), options.quote(), options.escape()],
    );
    // As in PostgreSQL, some choices of these cannot be read back, and text has no way to tell a value from
    // a NULL that is spelled the same.
    if marks.contains(&0) || null != b"\\N" && !null.iter().all(u8::is_ascii_alphanumeric) {
        return false;
    }
    let is_ambiguous =
        |text: &[u8]| options.layout == Layout::Text && text == null && null != b"\\N";
    let is_text = |text: &Vec<u8>| str::from_utf8(text).is_ok() && !is_ambiguous(text);
    rows.retain(|row| row.len() == width && row.iter().flatten().all(is_text));
    rows.retain(|row| {
        !(options.skips_empty_rows() && width > 1 && row.iter().all(Option::is_none))
    });
    let dumped = dump(&options, width, &rows);
    let loaded = read(&options, width, usize::MAX, &[&dumped]);
    assert_eq!(loaded, (rows, None), "{}", dumped.escape_ascii());
    error.is_none()
}

fn parse(input: &[u8]) -> Option<(usize, Options, &[u8])> {
    let (width, rest) = input.split_first()?;
    let (options, data) = rest.split_at(memchr::memchr(b'\n', rest)?);
    let command = format!("t FROM STDIN {}", str::from_utf8(options).ok()?);
    match CopyCommand::parse(&mut Words::new(&command)).ok()? {
        CopyCommand::Load(_, options) => Some((usize::from(width % 4).max(1), options, &data[1..])),
        _ => None,
    }
}

/// The rows, and the error with its line.
fn read(
    options: &Options,
    width: usize,
    max_row: usize,
    pieces: &[&[u8]],
) -> (Vec<Row>, Option<(String, u64)>) {
    let (mut reader, mut rows) = (Reader::new(options, width, max_row), Vec::new());
    for piece in pieces.iter().map(Some).chain([None]) {
        match piece {
            Some(bytes) => reader.feed(bytes).unwrap(),
            None => reader.end(),
        }
        loop {
            match reader.next() {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => return (rows, Some((error.0.message, reader.line))),
            }
            let record = &reader.record;
            let fields = record.fields.iter();
            let row = fields.map(|it| (it.quoted || !it.is_null).then(|| record.text(it).to_vec()));
            rows.push(row.collect());
        }
    }
    (rows, None)
}

fn dump(options: &Options, width: usize, rows: &[Row]) -> Vec<u8> {
    let shape = Shape::from_names(vec![(String::new(), Type::Text); width]);
    let zone = Zone::default();
    let (mut writer, mut out) = (
        Writer::new(&shape, options, &zone, vec![false; width]),
        Vec::new(),
    );
    for row in rows {
        let values = row
            .iter()
            .map(|it| it.as_deref().map_or(Value::Null, Value::Text));
        let values: Values = values.collect();
        writer.row(&Record::Ahead(&values, 0), &mut out).unwrap();
    }
    out
}

#[test]
fn a_row_is_measured_as_it_was_sent() {
    for (options, escape) in [("1\n", r"\x41"), ("1CSV\n", r#""""""#)] {
        let (width, options, _) = parse(options.as_bytes()).unwrap();
        let row = format!("{}\n", escape.repeat(MAX_ROW / 4));
        assert_eq!(read(&options, width, MAX_ROW, &[row.as_bytes()]).1, None);
        let (_, error) = read(&options, width, MAX_ROW - 1, &[row.as_bytes()]);
        assert!(error.unwrap().0.contains("--max-message"));
    }
}

#[test]
fn values_that_look_like_the_start_or_the_end_of_a_file_come_back() {
    for (options, text) in [
        ("2\n", "\u{feff}a"),
        ("2CSV\n", "\u{feff}a"),
        ("2CSV DELIMITER '.'\n", "\\"),
    ] {
        let (width, options, _) = parse(options.as_bytes()).unwrap();
        let rows = vec![vec![Some(text.into()), None]];
        let dumped = dump(&options, width, &rows);
        assert_eq!(read(&options, width, MAX_ROW, &[&dumped]), (rows, None));
    }
    let (width, options, data) = parse("1CSV\n\u{feff}\u{feff}a\n".as_bytes()).unwrap();
    let (rows, _) = read(&options, width, MAX_ROW, &[data]);
    assert_eq!(rows, [[Some("\u{feff}a".into())]]);
}
