//! Runs one statement and writes its result.

use std::time::Instant;

use dolerite_node::{Completion, Cursor, Error, ErrorKind, Verb};

use super::Exchange;
use super::json::Json;
use super::output::Place;
use super::request::Stmt;
use crate::http::{Failure, Gone};

enum Stop {
    Failed(Failure),
    Gone,
}

impl<E: Into<Failure>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

/// Why not all rows were written.
enum Shortfall {
    /// The statement has failed, or the client has gone.
    Stopped(Stop),
    /// The statement is sound, and keeps its effects.
    Unsendable(Failure),
}

impl Exchange {
    pub(super) async fn run_statement(
        &mut self,
        stmt: &Stmt<'_>,
        place: Place,
    ) -> Result<(), Gone> {
        let mark = self.output.mark();
        let result = match self.write_result(stmt, place).await {
            Ok(()) => Ok(()),
            Err(Stop::Failed(failure)) => Err(failure),
            Err(Stop::Gone) => return Err(Gone),
        };
        let receipt = self.stream.session.take_receipt();
        self.output.conclude(mark, place, result, receipt);
        Ok(())
    }

    async fn write_result(&mut self, stmt: &Stmt<'_>, place: Place) -> Result<(), Stop> {
        let started_at = Instant::now();
        let statement = self.stream.prepare(stmt, &mut self.values).await?;
        let cursor = self.stream.execute(&statement, &self.values).await?;
        let columns = (cursor.as_ref()).map(|cursor| &**self.stream.session.columns(cursor));
        open_result(&mut self.output.json, place).columns(columns.unwrap_or_default());
        self.output.json.raw(match place {
            Place::CursorStep(_) => "}\n",
            _ => r#","rows":["#,
        });
        let mut summary = Summary {
            completion: Completion::default(),
            is_insert: statement.verb() == Verb::Insert,
            rows: 0,
            started_at,
        };
        if let Some(cursor) = cursor {
            let wants_rows = stmt.want_rows.unwrap_or(true);
            let rows = self.write_rows(&cursor, place, wants_rows).await;
            summary.completion = self.stream.session.finish(cursor);
            summary.rows = rows.map_err(|shortfall| match shortfall {
                Shortfall::Stopped(stop) => stop,
                Shortfall::Unsendable(failure) if statement.may_write() => {
                    Stop::Failed(failure.after_effects("the statement itself took effect"))
                }
                Shortfall::Unsendable(failure) => Stop::Failed(failure),
            })?;
        }
        summary.close_result(&mut self.output.json, place);
        Ok(())
    }

    /// Leaves the output between two rows, whatever happens.
    async fn write_rows(
        &mut self,
        cursor: &Cursor,
        place: Place,
        wants_rows: bool,
    ) -> Result<usize, Shortfall> {
        let was_in_transaction = !self.stream.is_autocommit();
        let mut count = 0;
        loop {
            if self.output.is_full() {
                self.make_room(place).await?;
            }
            let row = match self.stream.session.next_row(cursor) {
                Ok(Some(row)) => row,
                Ok(None) => return Ok(count),
                Err(error) => {
                    self.stream.note_failure(&error, was_in_transaction);
                    return Err(Shortfall::Stopped(error.into()));
                }
            };
            let json = &mut self.output.json;
            let start = json.len();
            let written = match place {
                _ if !wants_rows => Ok(()),
                Place::CursorStep(_) => {
                    (json.raw(r#"{"type":"row","row":"#).row(row)).map(|json| json.0.extend(b"}\n"))
                }
                _ => json.separate(count).row(row).map(drop),
            };
            if let Err(column) = written {
                json.0.truncate(start);
                let name = &self.stream.session.columns(cursor)[column].name;
                let message = format!(
                    "column \"{name}\" holds text that is not valid UTF-8; select it with CAST(… AS BLOB)"
                );
                let error = Error::new(ErrorKind::DatatypeMismatch, message);
                return Err(Shortfall::Unsendable(error.into()));
            }
            count += 1;
        }
    }

    async fn make_room(&mut self, place: Place) -> Result<(), Shortfall> {
        let session = &mut self.stream.session;
        // A step's result and its error exclude each other, so none of it can go before its last row.
        let remedy = if let Place::BatchStep(_) = place {
            "run the statement outside a batch, or through a cursor"
        } else {
            if let Some(receipt) = session.take_receipt() {
                let durable = receipt.durable().await;
                let durable = durable.inspect_err(|loss| session.note_lost_commit(loss));
                durable.map_err(|error| Shortfall::Stopped(error.into()))?;
            }
            let flushed = self.output.flush(session).await;
            flushed.map_err(|Gone| Shortfall::Stopped(Stop::Gone))?;
            "read a cursor to its end before the stream's next request"
        };
        let limit = self.output.max_message;
        if self.output.json.len() <= limit {
            return Ok(());
        }
        let message = format!("the result is larger than {limit} bytes (--max-message): {remedy}");
        Err(Shortfall::Unsendable(Failure::new(
            "RESPONSE_TOO_LARGE",
            message,
        )))
    }
}

fn open_result(json: &mut Json, place: Place) -> &mut Json {
    match place {
        Place::Pipeline => json.raw(r#"{"response":{"type":"execute","result":{"#),
        Place::BatchStep(_) => json.raw("{"),
        Place::CursorStep(step) => json
            .raw(r#"{"type":"step_begin","step":"#)
            .put(step)
            .raw(","),
    }
}

struct Summary {
    completion: Completion,
    is_insert: bool,
    rows: usize,
    started_at: Instant,
}

impl Summary {
    fn close_result(&self, json: &mut Json, place: Place) {
        let Completion {
            changes,
            last_insert_rowid,
        } = self.completion;
        let row_id = (self.is_insert || last_insert_rowid != 0).then_some(last_insert_rowid);
        if let Place::CursorStep(_) = place {
            // libSQL's Rust client has a spelling of its own.
            json.raw(r#"{"type":"step_end","last_inserted_rowid":"#);
            json.row_id(row_id);
        } else {
            let milliseconds = self.started_at.elapsed().as_micros() as f64 / 1000.0;
            json.raw(r#"],"rows_read":"#).put(self.rows);
            json.raw(r#","rows_written":"#).put(changes);
            json.raw(r#","query_duration_ms":"#).put(milliseconds);
        }
        json.raw(r#","affected_row_count":"#).put(changes);
        json.raw(r#","last_insert_rowid":"#).row_id(row_id);
        json.raw(match place {
            Place::Pipeline => r#"}},"type":"ok"}"#,
            Place::BatchStep(_) => "}",
            Place::CursorStep(_) => "}\n",
        });
    }
}
