//! Runs one statement and encodes its result.

use std::future::pending;

use dolerite_node::{Cursor, Error, ErrorKind, Scope, Statement, TransactionState, Values, Verb};
use dolerite_platform::clock;

use super::batons::Reservation;
use super::json::HranaJson;
use super::request::Stmt;
use super::results::{Outcome, Place};
use super::stored::StoredSql;
use super::{Connection, FIRST_CAPACITY, Stop, arguments};
use crate::connection::{FLUSH_SIZE, Interrupted};
use crate::http::Failure;
use crate::json::Json;

/// Why not all rows were encoded.
enum RowsError {
    /// The statement has failed, or the client has gone.
    Stopped(Stop),
    /// The statement is sound, and keeps its effects.
    Unsendable(Failure),
}

/// Runs the statements of one HTTP request on its stream.
pub(super) struct Runner<'a> {
    pub connection: &'a mut Connection,
    pub stored: &'a mut StoredSql,
    /// A cursor's baton, which is sent before the rows.
    reservation: Option<&'a mut Reservation>,
    parameters: Values,
}

impl<'a> Runner<'a> {
    pub fn new(
        connection: &'a mut Connection,
        stored: &'a mut StoredSql,
        reservation: Option<&'a mut Reservation>,
    ) -> Self {
        Self {
            connection,
            stored,
            reservation,
            parameters: Values::new(),
        }
    }

    pub fn is_autocommit(&mut self) -> bool {
        self.connection.session().state() == TransactionState::Idle
    }

    /// Sends a part of the response, unless the client wants its stream back without reading on. Then the
    /// rest of the response has to collect in the output.
    pub async fn flush_if_full(&mut self) -> Result<(), Interrupted> {
        if !self.connection.is_output_full() {
            return Ok(());
        }
        let claimed = async {
            match &mut self.reservation {
                Some(reservation) => reservation.claimed().await,
                None => pending().await,
            }
        };
        self.connection.flush_unless(claimed).await?;
        self.connection
            .output()
            .reserve(FLUSH_SIZE + FIRST_CAPACITY);
        Ok(())
    }

    pub async fn run_statement(
        &mut self,
        stmt: &Stmt<'_>,
        place: Place,
    ) -> Result<(), Interrupted> {
        self.connection.begin_reply();
        match self.encode_result(stmt, place).await {
            Ok(()) => self.end_result(place, Ok(())),
            Err(Stop::Failed(failure)) => self.end_result(place, Err(failure)),
            Err(Stop::Closed) => return Err(Interrupted::Closed),
        }
        Ok(())
    }

    /// Ends the result in progress. An error replaces all of it, or follows its rows if some have been sent.
    pub fn end_result(&mut self, mut place: Place, result: Result<(), Failure>) {
        let is_partly_sent = self.connection.is_reply_partly_sent();
        if is_partly_sent && place == Place::Pipeline {
            place = Place::PipelineRows;
        }
        if result.is_err() && !is_partly_sent {
            self.connection.discard_reply();
        }
        let is_held = self.connection.is_reply_held();
        let (protocol, output) = self.connection.protocol_and_output();
        match result {
            Ok(()) if is_held => protocol.record(place, Outcome::Held),
            Ok(()) => protocol.record(place, Outcome::Succeeded),
            Err(failure) => protocol.fail(place, failure, output),
        }
        self.connection.end_reply(place);
    }

    /// Runs a statement of a script to its end, and ignores its rows.
    pub async fn run_for_effect(&mut self, statement: &Statement) -> Result<(), Error> {
        self.parameters.clear();
        let cursor = self.execute(statement).await?;
        let was_in_transaction = !self.is_autocommit();
        let session = self.connection.session();
        let mut stepped = Ok(true);
        while let Ok(true) = stepped {
            stepped = session.next_row(&cursor).await.map(|row| row.is_some());
        }
        session.finish(cursor);
        let failed = |error: &Error| self.abort_if_rolled_back(error, was_in_transaction);
        stepped.map(drop).inspect_err(failed)
    }

    /// The statement that `stmt` asks for. Its arguments become the runner's parameters.
    async fn prepare(&mut self, stmt: &Stmt<'_>) -> Result<Statement, Failure> {
        let statement = self.stored.resolve(&stmt.sql, stmt.sql_id)?;
        if statement.verb() == Verb::Empty {
            let message = "the SQL holds no statement";
            return Err(Failure::new("SQL_NO_STATEMENT", message));
        }
        let positional = stmt.args.as_deref().unwrap_or_default();
        let values = &mut self.parameters;
        values.clear();
        match stmt.named_args.as_deref().unwrap_or_default() {
            [] => arguments::by_position(positional, values)?,
            named => {
                let description = self.connection.session().describe(&statement).await?;
                arguments::by_name(&description.parameters, positional, named, values)?;
            }
        }
        Ok(statement)
    }

    async fn execute(&mut self, statement: &Statement) -> Result<Cursor, Error> {
        let must_stay_open =
            !self.is_autocommit() && !matches!(statement.verb(), Verb::Commit | Verb::Rollback);
        let session = self.connection.session();
        let started = session
            .execute(statement, &self.parameters, Scope::Autocommit)
            .await;
        started.inspect_err(|error| self.abort_if_rolled_back(error, must_stay_open))
    }

    /// If `error` has ended the client's transaction, makes its statements fail until the client ends it too.
    /// Each of them would otherwise be committed on its own (invariant 3).
    fn abort_if_rolled_back(&mut self, error: &Error, was_in_transaction: bool) {
        use ErrorKind::*;
        // A constraint rolls back only where the SQL asks for it, and then SQLite's rules apply.
        let was_asked_for = matches!(
            error.kind(),
            UniqueViolation | NotNullViolation | CheckViolation | ConstraintViolation
        );
        if was_in_transaction && self.is_autocommit() && !was_asked_for {
            let message = format!("the transaction is over, so send ROLLBACK: {error}");
            let reason = Error::new(error.kind(), message);
            self.connection.session().abort(reason);
        }
    }

    async fn encode_result(&mut self, stmt: &Stmt<'_>, place: Place) -> Result<(), Stop> {
        let started_at = clock::now();
        let statement = self.prepare(stmt).await?;
        let cursor = self.execute(&statement).await?;
        let (session, json) = self.connection.session_and_output();
        open_result(json, place).columns(session.columns(&cursor));
        json.raw(match place {
            Place::CursorStep(_) => "}\n",
            _ => r#","rows":["#,
        });
        let wants_rows = stmt.want_rows.unwrap_or(true);
        let rows = self.encode_rows(&cursor, place, wants_rows).await;
        let completion = self.connection.session().finish(cursor);
        let rows = rows.map_err(|error| match error {
            RowsError::Stopped(stop) => stop,
            RowsError::Unsendable(failure) if statement.may_write() => {
                Stop::Failed(failure.after_effects("the statement itself took effect"))
            }
            RowsError::Unsendable(failure) => Stop::Failed(failure),
        })?;
        let has_row_id = statement.verb() == Verb::Insert || completion.last_insert_rowid != 0;
        let row_id = has_row_id.then_some(completion.last_insert_rowid);
        let json = self.connection.output();
        if let Place::CursorStep(_) = place {
            // libSQL's Rust client has a spelling of its own.
            json.raw(r#"{"type":"step_end","last_inserted_rowid":"#);
            json.row_id(row_id);
        } else {
            let milliseconds = clock::since(started_at).as_micros() as f64 / 1000.0;
            json.raw("]").key("rows_read").put(rows);
            json.key("rows_written").put(completion.changes);
            json.key("query_duration_ms").put(milliseconds);
        }
        json.key("affected_row_count").put(completion.changes);
        json.key("last_insert_rowid").row_id(row_id);
        close_result(json, place);
        Ok(())
    }

    /// Returns the number of rows. Even after an error, the output ends with a whole row.
    async fn encode_rows(
        &mut self,
        cursor: &Cursor,
        place: Place,
        wants_rows: bool,
    ) -> Result<usize, RowsError> {
        let was_in_transaction = !self.is_autocommit();
        let mut count = 0;
        loop {
            if self.connection.is_output_full() {
                self.make_room(place).await?;
            }
            let (session, json) = self.connection.session_and_output();
            let row = match session.next_row(cursor).await {
                Ok(Some(row)) => row,
                Ok(None) => return Ok(count),
                Err(error) => {
                    self.abort_if_rolled_back(&error, was_in_transaction);
                    return Err(RowsError::Stopped(error.into()));
                }
            };
            let start = json.len();
            let written = match place {
                _ if !wants_rows => Ok(()),
                Place::CursorStep(_) => (json.raw(r#"{"type":"row","row":"#).row(row))
                    .map(|json| json.raw("}\n"))
                    .map(drop),
                _ => json.separate(count).row(row).map(drop),
            };
            if let Err(column) = written {
                json.truncate(start);
                let name = &session.columns(cursor)[column].name;
                let message = format!(
                    "column \"{name}\" holds text that is not valid UTF-8; select it with CAST(… AS BLOB)"
                );
                let error = Error::new(ErrorKind::DatatypeMismatch, message);
                return Err(RowsError::Unsendable(error.into()));
            }
            count += 1;
        }
    }

    async fn make_room(&mut self, place: Place) -> Result<(), RowsError> {
        // A step's result and its error exclude each other, so none of it can go before its last row.
        let remedy = if let Place::BatchStep(_) = place {
            "run the statement outside a batch, or through a cursor"
        } else {
            let flushed = self.flush_if_full().await;
            flushed.map_err(|interrupted| RowsError::Stopped(interrupted.into()))?;
            "read a cursor to its end before the stream's next request"
        };
        let limit = self.connection.limits().max_message;
        if self.connection.output_size() <= limit {
            return Ok(());
        }
        let message = format!("the result is larger than {limit} bytes (--max-message): {remedy}");
        let failure = Failure::new("RESPONSE_TOO_LARGE", message);
        Err(RowsError::Unsendable(failure))
    }
}

fn open_result(json: &mut Vec<u8>, place: Place) -> &mut Vec<u8> {
    match place {
        Place::Pipeline | Place::PipelineRows => {
            json.raw(r#"{"response":{"type":"execute","result":{"#)
        }
        Place::BatchStep(_) => json.raw("{"),
        Place::CursorStep(step) => json.raw(r#"{"type":"step_begin","step":"#).put(step),
    }
}

fn close_result(json: &mut Vec<u8>, place: Place) {
    json.raw(match place {
        Place::Pipeline | Place::PipelineRows => r#"}},"type":"ok"}"#,
        Place::BatchStep(_) => "}",
        Place::CursorStep(_) => "}\n",
    });
}
