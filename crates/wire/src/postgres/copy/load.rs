//! COPY FROM STDIN: rows from the client, inserted many to a statement.

use dolerite_node::{Error, ErrorKind, Scope, Statement, TransactionState, Value, Values};
use dolerite_sql::postgres::{Given, Type, Zone};

use super::command::{Header, Layout, Options, Table, selected};
use super::encoding::utf16;
use super::reader::{Reader, Record, bad_format};
use super::{TableColumn, announce_copy, column_list, columns_of};
use crate::connection::Guarded;
use crate::errors::is_constraint_violation;
use crate::postgres::backend::Backend;
use crate::postgres::codec::{Decoder, Format};
use crate::postgres::error::{PgError, Result, code, excerpt};
use crate::postgres::input::{tag, unexpected_message};
use crate::postgres::plan::Action;
use crate::postgres::planner::Purpose;
use crate::postgres::reply;

/// One INSERT takes rows until it has this many values, or this many bytes.
const VALUES_PER_INSERT: usize = 1024;
const BYTES_PER_INSERT: usize = 1 << 20;

const SCOPE: Scope = Scope::Implicit { writes: true };

/// Asks whether inserting rows together has the same effect as inserting them one by one, and whether a
/// failure undoes them all. Triggers, conflict clauses and references to the same table each break that.
const IS_PLAIN_TABLE: &str = "
    SELECT 1 FROM pragma_table_list(?1) AS list, main.sqlite_schema AS own
    WHERE list.type = 'table' AND own.type = 'table' AND own.name = list.name
      AND (SELECT count(*) FROM pragma_table_list(?1)) = 1
      AND own.sql NOT LIKE '%conflict%'
      AND NOT EXISTS (SELECT 1 FROM main.sqlite_schema
                      WHERE type = 'trigger' AND tbl_name = ?1 COLLATE NOCASE)
      AND NOT EXISTS (SELECT 1 FROM pragma_foreign_key_list(?1, ?2)
                      WHERE \"table\" = ?1 COLLATE NOCASE)";

struct Target {
    name: String,
    /// The index of the column's field in each row.
    field: usize,
    decoder: Decoder,
    force_null: bool,
    force_not_null: bool,
    /// Programs that quote every field write a missing number as `""`, which is no number.
    blank_is_null: bool,
}

impl Target {
    fn is_named(&self, name: &[u8]) -> bool {
        name.trim_ascii().eq_ignore_ascii_case(self.name.as_bytes())
    }
}

struct Load<'a> {
    table: &'a Table,
    zone: &'a Zone,
    targets: Vec<Target>,
    format: Format,
    /// The kind of header line that is still expected.
    header: Header,
    /// The header has one character for several columns, and no row has followed it.
    has_stub_of_header: bool,
    inserts: Inserts,
    /// Rows that wait for their INSERT, and the line that each came from.
    values: Values,
    lines: Vec<u64>,
    inserted: u64,
}

/// The statements that insert one row, and as many as are inserted together.
struct Inserts {
    one: Statement,
    many: Statement,
    rows_of_many: usize,
}

impl Inserts {
    async fn plan(
        backend: &mut Backend<'_>,
        table: &Table,
        columns: &[TableColumn],
    ) -> Result<Self> {
        let session = backend.channel.session();
        let plain = session
            .query_schema(IS_PLAIN_TABLE, &table.as_parameters())
            .await?;
        let rows_of_many = match plain.is_empty() {
            true => 1,
            false => VALUES_PER_INSERT.div_ceil(columns.len()),
        };
        Ok(Self {
            one: plan_insert(backend, table, columns, 1).await?,
            many: plan_insert(backend, table, columns, rows_of_many).await?,
            rows_of_many,
        })
    }
}

/// The statement is translated as a client's INSERT is, so that both store the same.
async fn plan_insert(
    backend: &mut Backend<'_>,
    table: &Table,
    columns: &[TableColumn],
    rows: usize,
) -> Result<Statement> {
    let row = format!("({})", vec!["?"; columns.len()].join(","));
    let (list, values) = (column_list(columns), vec![row; rows].join(","));
    let text = format!("INSERT INTO {table} ({list}) OVERRIDING SYSTEM VALUE VALUES {values}");
    let given = Vec::from_iter(columns.iter().map(|column| Given::Type(column.kind))).repeat(rows);
    let plan = backend.plan(&text, &given, Purpose::Prepare).await?;
    let Action::Sql(sql) = &plan.action else {
        unreachable!("an INSERT is no command");
    };
    Ok(sql.statements[0].clone())
}

pub(super) async fn load(
    backend: &mut Backend<'_>,
    table: &Table,
    options: &Options,
) -> Result<u64> {
    let columns = columns_of(&mut backend.channel, table).await?;
    let inserts = Inserts::plan(backend, table, &columns).await?;
    let (channel, zone) = (&mut backend.channel, backend.transaction.settings().zone());
    let mut load = Load::new(table, &columns, options, zone, inserts)?;
    announce_copy(
        channel,
        reply::tag::COPY_IN_RESPONSE,
        options.layout,
        columns.len(),
    );
    channel.request_flush();

    let mut reader = Reader::new(options, columns.len(), channel.input.max_message());
    loop {
        let frame = channel.receive().await?;
        let mut body = channel.input.body(frame);
        match frame.tag {
            tag::COPY_DATA => {
                (reader.feed(body.0)).map_err(|error| load.at_line(error, reader.line))?
            }
            tag::COPY_DONE => reader.end(),
            // Drivers send these after any Execute, before they know that it is a COPY.
            tag::FLUSH | tag::SYNC => {}
            tag::COPY_FAIL => {
                let message = format!("COPY from stdin failed: {}", excerpt(body.string()?));
                return Err(PgError::new(code::CANCELLED, message));
            }
            other => return Err(unexpected_message(other)),
        }
        load.insert_arrived(channel.session(), &mut reader).await?;
        if frame.tag == tag::COPY_DONE {
            load.insert_waiting(channel.session()).await?;
            load.check_header_was_whole()?;
            if reader.empty_rows > 0 {
                let count = reader.empty_rows;
                let text = format!(
                    "lines of nothing but delimiters were skipped: {count}; with NULL '' they load as NULLs"
                );
                reply::notice(channel.output(), &text);
            }
            return Ok(load.inserted);
        }
    }
}

impl<'a> Load<'a> {
    fn new(
        table: &'a Table,
        columns: &[TableColumn],
        options: &Options,
        zone: &'a Zone,
        inserts: Inserts,
    ) -> Result<Self> {
        let names: Vec<String> = columns.iter().map(|column| column.name.clone()).collect();
        let force_null = selected(options.force_null.as_ref(), &names)?;
        let force_not_null = selected(options.force_not_null.as_ref(), &names)?;
        let format = if options.layout == Layout::Binary {
            Format::Binary
        } else {
            Format::Text
        };
        let target = |(index, column): (usize, &TableColumn)| Target {
            name: column.name.clone(),
            field: index,
            decoder: Decoder::Named(column.kind),
            blank_is_null: options.null().is_empty()
                && !force_not_null[index]
                && !(column.kind.is_text() || column.kind == Type::Bytea),
            force_null: force_null[index],
            force_not_null: force_not_null[index],
        };
        Ok(Self {
            table,
            zone,
            targets: columns.iter().enumerate().map(target).collect(),
            format,
            header: options.header,
            has_stub_of_header: false,
            inserts,
            values: Values::new(),
            lines: Vec::new(),
            inserted: 0,
        })
    }

    async fn insert_arrived(
        &mut self,
        session: &mut Guarded,
        reader: &mut Reader<'_>,
    ) -> Result<()> {
        loop {
            match self.fill(reader) {
                Ok(true) => self.insert_waiting(session).await?,
                Ok(false) => return Ok(()),
                Err(error) => {
                    // An earlier row may fail too, and the first error in the file is the one to report.
                    self.insert_singly(session).await?;
                    return Err(error);
                }
            }
        }
    }

    async fn insert_waiting(&mut self, session: &mut Guarded) -> Result<()> {
        if self.lines.len() < self.inserts.rows_of_many {
            self.insert_singly(session).await?;
        } else {
            match session.run(&self.inserts.many, &self.values, SCOPE).await {
                Ok(completion) => self.inserted += completion.changes,
                Err(error) => return Err(self.find_failing_row(session, error).await),
            }
        }
        self.values.clear();
        self.lines.clear();
        Ok(())
    }

    /// SQLite has undone the statement, so its rows can be tried again one at a time.
    async fn find_failing_row(&mut self, session: &mut Guarded, error: Error) -> PgError {
        use ErrorKind::*;
        let is_about_a_row = is_constraint_violation(&error)
            || matches!(error.kind(), DatatypeMismatch | Overflow | Invalid | Sql(_));
        if self.lines.len() > 1
            && is_about_a_row
            && session.state() != TransactionState::Idle
            && let Err(exact) = self.insert_singly(session).await
        {
            return exact;
        }
        self.at_line(error.into(), self.lines[0])
    }

    async fn insert_singly(&mut self, session: &mut Guarded) -> Result<()> {
        let width = self.targets.len();
        let mut row = Values::new();
        for (index, &line) in self.lines.iter().enumerate() {
            row.clear();
            (0..width).for_each(|column| row.push(self.values.get(index * width + column)));
            let ran = session.run(&self.inserts.one, &row, SCOPE).await;
            let completion = ran.map_err(|error| self.at_line(error.into(), line))?;
            self.inserted += completion.changes;
        }
        Ok(())
    }

    /// Takes rows from `reader`, and returns whether there are now enough for an INSERT.
    fn fill(&mut self, reader: &mut Reader<'_>) -> Result<bool> {
        while self.lines.len() < self.inserts.rows_of_many && self.values.size() < BYTES_PER_INSERT
        {
            if !reader
                .next()
                .map_err(|error| self.at_line(error, reader.line))?
            {
                return Ok(false);
            }
            let (record, line) = (&reader.record, reader.line);
            self.has_stub_of_header = self.header != Header::None
                && self.targets.len() > 1
                && matches!(&record.fields[..], [only] if record.text(only).len() == 1);
            match std::mem::take(&mut self.header) {
                Header::None => self.push_row(record, line)?,
                Header::Present => self.follow_header(record),
                Header::Match => self
                    .match_header(record)
                    .map_err(|error| self.at_line(error, line))?,
            }
        }
        Ok(true)
    }

    /// Maps fields to columns by name, if the header names exactly the table's columns in some order.
    fn follow_header(&mut self, header: &Record) {
        let field_of = |target: &Target| {
            header
                .fields
                .iter()
                .position(|field| target.is_named(header.text(field)))
        };
        if self.table.columns.is_empty()
            && let Some(fields) = self
                .targets
                .iter()
                .map(field_of)
                .collect::<Option<Vec<_>>>()
            && header.fields.len() == fields.len()
        {
            for (target, field) in self.targets.iter_mut().zip(fields) {
                target.field = field;
            }
        }
    }

    fn check_header_was_whole(&self) -> Result<()> {
        match self.has_stub_of_header {
            true => Err(utf16("the data ends after its first character")),
            false => Ok(()),
        }
    }

    fn match_header(&self, header: &Record) -> Result<()> {
        self.check_width(header)?;
        for (target, field) in self.targets.iter().zip(&header.fields) {
            if !target.is_named(header.text(field)) {
                let (found, name) = (excerpt(header.text(field)), &target.name);
                return Err(bad_format(&format!(
                    "the header has {found} for column \"{name}\""
                )));
            }
        }
        Ok(())
    }

    fn check_width(&self, record: &Record) -> Result<()> {
        let count = record.fields.len();
        if count == self.targets.len() {
            return Ok(());
        }
        let problem = match self.targets.iter().find(|target| target.field == count) {
            Some(missing) => format!("missing data for column \"{}\"", missing.name),
            None => "extra data after last expected column".to_owned(),
        };
        Err(bad_format(&problem)
            .hint("Check DELIMITER, and that fields which contain it are quoted."))
    }

    fn push_row(&mut self, record: &Record, line: u64) -> Result<()> {
        self.check_width(record)
            .map_err(|error| self.at_line(error, line))?;
        for target in &self.targets {
            let field = &record.fields[target.field];
            let text = record.text(field);
            let may_be_null = if field.quoted {
                target.force_null
            } else {
                !target.force_not_null
            };
            if (field.is_null && may_be_null)
                || (target.blank_is_null && text.trim_ascii().is_empty())
            {
                self.values.push(Value::Null);
            } else if let Err(error) =
                target
                    .decoder
                    .push(text, self.format, self.zone, &mut self.values)
            {
                let (table, column) = (&self.table.name, &target.name);
                let error = match error.0.code {
                    code::INVALID_ENCODING => error.hint(
                        "Save the file as UTF-8, or name its encoding, as in ENCODING 'WIN1252'.",
                    ),
                    _ => error,
                };
                return Err(error.context(format!("COPY {table}, line {line}, column {column}")));
            }
        }
        self.lines.push(line);
        Ok(())
    }

    fn at_line(&self, error: PgError, line: u64) -> PgError {
        error.context(format!("COPY {}, line {line}", self.table.name))
    }
}
