//! A SQLite connection that passes from session to session and from commit to commit, and keeps its caches
//! true as it goes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use dolerite_store::{CommitNumber, Receipt, RequestId};
use hashbrown::HashSet;

use crate::authorizer::{Authorizer, Precondition};
use crate::control::ProgressCheck;
use crate::database::WaitingWriters;
use crate::ffi::{Handle, Key};
use crate::inputs::RecordedInputs;
use crate::pragmas::{self, ConnectionPragma, Pragmas};
use crate::rebuild::Runner;
use crate::sql::statement::SchemaRead;
use crate::statement_cache::{Compiled, StatementCache};
use crate::view::{FileView, Pin};
use crate::{
    Advice, Error, ErrorKind, Limits, Result, Row, SchemaVersion, Statement, Values, Verb, header,
    orphans, rebuild, sql,
};

/// A pragma's value when it has to be set again whatever the session wants.
const UNKNOWN: i32 = -1;
/// A connection that has verified more reads of the schema than this starts over.
const MAX_VERIFIED_READS: usize = 56_000;

#[derive(Clone, Copy)]
pub(crate) enum TransactionCommand {
    Begin,
    Commit,
    Rollback,
}

pub(crate) struct Connection {
    pub handle: Handle,
    /// The connection goes back to the writers' pool, where its cached pages stay current.
    pub is_writers: bool,
    /// The connection has been borrowed since the last sweep.
    pub was_used: bool,
    /// The connection holds state of one session's, so that session keeps it.
    pub is_dedicated: bool,
    /// That state has included temporary objects or attached databases.
    pub has_had_temp_objects: bool,
    /// The part of that state which can be given to another connection.
    pub connection_pragmas: Vec<ConnectionPragma>,
    cache: StatementCache,
    /// The digests of the reads that are known to hold for the schema that SQLite has loaded.
    verified_reads: HashSet<u64>,
    commands: [Option<Key>; 3],
    pragmas: Pragmas,
    schema: SchemaVersion,
    /// The text encoding of the schema that SQLite has loaded, or 0.
    encoding: u32,
    /// The commit at which `schema` was last checked.
    checked_at: Option<CommitNumber>,
    /// SQLite's caches may hold what never became the tip (invariant 5).
    is_stale: bool,
    has_changed_schema: bool,
}

impl Connection {
    pub fn open(
        database: &Arc<dolerite_store::Database>,
        limits: Limits,
        waiting_writers: WaitingWriters,
    ) -> Result<Box<Self>> {
        let mut connection = Box::new(Self {
            handle: Handle::open(FileView::new(database, limits)?)?,
            is_dedicated: false,
            has_had_temp_objects: false,
            connection_pragmas: Vec::new(),
            is_writers: false,
            was_used: true,
            cache: StatementCache::new(),
            verified_reads: HashSet::new(),
            commands: [None, None, None],
            pragmas: Pragmas::default(),
            schema: SchemaVersion::default(),
            encoding: 0,
            checked_at: None,
            is_stale: true,
            has_changed_schema: false,
        });
        connection.progress().age.waiting_writers = waiting_writers;
        // Any size above zero makes SQLite ask for every page in place.
        connection.run_internal("PRAGMA mmap_size = 1")?;
        Ok(connection)
    }

    pub fn view(&self) -> &FileView {
        &self.handle.context().view
    }

    pub fn view_mut(&mut self) -> &mut FileView {
        &mut self.handle.context_mut().view
    }

    pub fn is_pinned(&self) -> bool {
        self.view().reader().is_pinned()
    }

    pub fn progress(&mut self) -> &mut ProgressCheck {
        &mut self.handle.context_mut().progress
    }

    pub fn inputs(&mut self) -> &mut RecordedInputs {
        &mut self.handle.context_mut().inputs
    }

    /// Fails if the transaction is too old. `silence` is how long it has been waiting for its client.
    pub fn check_age(&mut self, now: Instant, silence: Duration) -> Result<()> {
        let context = self.handle.context_mut();
        context.progress.age.check(&mut context.view, now, silence)
    }

    #[inline]
    pub fn pin(&mut self, pin: Pin) -> Result<()> {
        let is_writer = pin == Pin::Tip;
        debug_assert!(!self.handle.relies_on_pin(), "invariant 1");
        self.view_mut().pin(is_writer)?;
        let reader = self.view().reader();
        let (losses, commit) = (reader.database().losses(), reader.commit_number());
        self.is_stale |= losses != self.schema.losses;
        if self.is_stale || is_writer || self.checked_at != Some(commit) {
            if let Err(error) = self.refresh(losses) {
                let _ = self.view_mut().release(None);
                return Err(error);
            }
            // Other connections' commits can join the tip without changing its number.
            self.checked_at = (!is_writer).then_some(commit);
        }
        if pin == Pin::Private {
            // SQLite never shows the VFS a page that it has cached, and every read must be in the read set.
            self.handle.forget_pages();
            self.view_mut().begin_private_writes();
        }
        Ok(())
    }

    /// SQLite would notice a new schema by itself, but only when a statement runs, which is too late to
    /// describe it. And it would notice nothing when a lost tip makes its counters repeat.
    fn refresh(&mut self, losses: u64) -> Result<()> {
        let cookie = self.view().header_field(header::SCHEMA_COOKIE)?;
        if !self.is_stale && cookie == self.schema.cookie {
            return Ok(());
        }
        self.follow_encoding()?;
        self.handle.forget_pages();
        self.forget_schema()?;
        if !self.handle.in_transaction() {
            // Reading the header teaches SQLite the page size, which VACUUM may have changed.
            self.run_internal("PRAGMA schema_version")?;
            if self.pragmas.0[pragmas::DEFER_FOREIGN_KEYS] != 0 {
                self.pragmas.0[pragmas::DEFER_FOREIGN_KEYS] = UNKNOWN;
            }
        }
        self.schema.losses = losses;
        self.schema.cookie = cookie;
        self.is_stale = false;
        Ok(())
    }

    /// An import can replace the file by one with another text encoding, but SQLite keeps the first that it has seen.
    fn follow_encoding(&mut self) -> Result<()> {
        let encoding = self.view().header_field(header::TEXT_ENCODING)?;
        if encoding != 0 && self.encoding != 0 && encoding != self.encoding {
            let cause = "the database was replaced by one with another text encoding";
            if self.is_dedicated {
                let message = format!("{cause}; connect again");
                return Err(Error::new(ErrorKind::SessionLost, message));
            } else if self.handle.in_transaction() {
                return Err(Error::new(ErrorKind::Conflict, cause));
            }
            let view = self.view();
            let mut new = Self::open(
                view.reader().database(),
                *view.limits(),
                WaitingWriters::default(),
            )?;
            new.handle.set_counters(self.handle.counters());
            let (from, to) = (self.handle.context_mut(), new.handle.context_mut());
            std::mem::swap(&mut from.view, &mut to.view);
            std::mem::swap(&mut from.progress, &mut to.progress);
            std::mem::swap(&mut from.inputs, &mut to.inputs);
            new.is_writers = self.is_writers;
            std::mem::swap(self, &mut *new);
            let mut pragmas = self.pragmas;
            for (now, &before) in pragmas.0.iter_mut().zip(&new.pragmas.0) {
                *now = if before == UNKNOWN { *now } else { before };
            }
            self.apply_pragmas(&pragmas)?;
        }
        if encoding != 0 {
            self.encoding = encoding;
        }
        Ok(())
    }

    /// Also disconnects the virtual tables, and with them whatever they have cached.
    fn forget_schema(&mut self) -> Result<()> {
        self.clear_cache();
        self.pragmas.0[pragmas::WRITABLE_SCHEMA] = 0;
        self.run_internal("PRAGMA writable_schema = RESET")
            .map(drop)
    }

    /// Ends the pin, committing to the store what SQLite has committed.
    #[inline]
    pub fn release(&mut self, request: Option<RequestId>) -> Result<Option<Receipt>> {
        if self.handle.relies_on_pin() {
            self.end_stray_read();
        }
        let cookie_at_pin = self.schema.cookie;
        if self.view().is_private() && self.view().has_committed() {
            // SQLite's change counter has taken a value that the tip gives to other pages.
            self.handle.forget_pages();
            self.is_stale |= self.has_changed_schema;
        } else if self.has_changed_schema && self.view().has_committed() {
            // SQLite knows about its own changes, so they need no reload.
            let cookie = self.view().header_field(header::SCHEMA_COOKIE);
            self.schema.cookie = cookie.unwrap_or(self.schema.cookie);
            self.encoding = self
                .view()
                .header_field(header::TEXT_ENCODING)
                .unwrap_or(self.encoding);
            self.checked_at = None;
        }
        if self.handle.context().has_edited_schema {
            self.announce_schema_edit(cookie_at_pin);
        }
        self.is_stale |= self.view().is_commit_forbidden();
        let receipt = self.view_mut().release(request);
        self.is_stale |= receipt.is_err();
        receipt
    }

    /// SQLite leaves the schema's cookie alone after `ANALYZE` or a write under `writable_schema`, and
    /// expects programs to reconnect. Clients cannot reopen a pooled connection, so the commit raises the
    /// cookie, and every connection on every node loads the schema again.
    #[cold]
    fn announce_schema_edit(&mut self, cookie_at_pin: u32) {
        self.handle.context_mut().has_edited_schema = false;
        self.is_stale = true;
        let view = self.view_mut();
        if !(view.reader().is_writer() && view.has_committed() && view.has_pages())
            || view.is_replacing_file()
        {
            return;
        }
        let mut page = vec![0; header::SIZE];
        let raised = view.read(&mut page, 0).and_then(|()| {
            if header::number(&page, header::SCHEMA_COOKIE) > cookie_at_pin {
                return Ok(());
            }
            page.resize(header::page_size(&page) as usize, 0);
            view.read(&mut page, 0)?;
            let cookie = cookie_at_pin.wrapping_add(1);
            page[header::SCHEMA_COOKIE].copy_from_slice(&cookie.to_be_bytes());
            view.write(&page, 0)
        });
        if raised.is_err() {
            view.forbid_commit();
        }
    }

    /// An R-tree keeps a blob open until after a failed statement's rollback, which leaves SQLite in a read
    /// transaction until the next statement ends.
    #[cold]
    fn end_stray_read(&mut self) {
        let ended = (self.run_command(TransactionCommand::Begin))
            .and_then(|()| self.run_command(TransactionCommand::Rollback));
        assert!(ended.is_ok() && !self.handle.relies_on_pin(), "invariant 1");
    }

    /// Follows what a statement that has just run may have done to the schema.
    pub fn track_schema(&mut self, verb: Verb) {
        let has_new_schema = match self.has_changed_schema {
            true => verb == Verb::RollbackTo,
            false => self.handle.context().has_edited_schema,
        };
        if verb.changes_schema() || has_new_schema {
            self.mark_schema_changed();
        }
    }

    /// Gives the schema a new version, because it may have changed, or a change to it may have been undone.
    pub fn mark_schema_changed(&mut self) {
        static VERSIONS: AtomicU64 = AtomicU64::new(1);
        self.schema.private = VERSIONS.fetch_add(1, Relaxed);
        self.has_changed_schema = true;
        self.handle.context_mut().catalog.reset(self.schema);
        self.clear_cache();
    }

    pub fn has_changed_schema(&self) -> bool {
        self.has_changed_schema
    }

    /// The schema's cookie, unless the connection has a schema of its own.
    pub fn shared_schema(&self) -> Option<u32> {
        (self.schema.private == 0).then_some(self.schema.cookie)
    }

    #[inline]
    pub fn end_transaction(&mut self) {
        *self.inputs() = RecordedInputs::default();
        if self.has_changed_schema {
            self.mark_schema_changed();
            self.has_changed_schema = false;
            if !self.is_dedicated {
                self.schema.private = 0;
            }
        }
    }

    /// Fails if `statement` was translated for a schema that differs from the pinned one in anything that it read.
    /// A replay cannot translate again, so it puts up with changes that leave the statement's meaning alone.
    #[inline]
    pub fn check_schema(&mut self, statement: &Statement, is_replay: bool) -> Result<()> {
        for read in statement.schema_reads() {
            if !self.verified_reads.contains(&read.digest()) {
                self.verify(read, statement, is_replay)?;
            }
        }
        Ok(())
    }

    #[cold]
    fn verify(&mut self, read: &SchemaRead, statement: &Statement, is_replay: bool) -> Result<()> {
        let rows = match self.query(read.query(), read.parameters()) {
            Err(error) if !error.is_mistake_in_statement() => return Err(error),
            rows => rows.ok(),
        };
        if !rows.as_ref().is_some_and(|rows| read.gave(rows)) {
            if is_replay && rows.is_some_and(|rows| read.is_compatible(&rows, statement.sql())) {
                return Ok(());
            }
            let message = "the schema has changed since this statement was planned";
            return Err(Error::new(ErrorKind::SchemaChanged, message));
        }
        self.remember_read(read.digest());
        Ok(())
    }

    /// Runs a query whose result depends on nothing but the schema, which then needs no check on this connection.
    pub fn read_schema(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        // The slowest reads scan all of `sqlite_schema`, and mostly find nothing.
        let digest_of = |rows: &[Values]| SchemaRead::digest_of(sql, parameters, rows);
        if self.verified_reads.contains(&digest_of(&[])) {
            return Ok(Vec::new());
        }
        let rows = self.query(sql, parameters)?;
        self.remember_read(digest_of(&rows));
        Ok(rows)
    }

    fn remember_read(&mut self, digest: u64) {
        if self.verified_reads.len() == MAX_VERIFIED_READS {
            self.verified_reads.clear();
        }
        self.verified_reads.insert(digest);
    }

    fn clear_cache(&mut self) {
        self.verified_reads.clear();
        for compiled in self.cache.drain() {
            self.handle.finalize(compiled.key);
        }
    }

    #[inline]
    pub fn apply_pragmas(&mut self, wanted: &Pragmas) -> Result<()> {
        if self.pragmas == *wanted {
            return Ok(());
        }
        // Some pragmas change the names of columns.
        self.clear_cache();
        for (index, &value) in wanted.0.iter().enumerate() {
            if self.pragmas.0[index] == value {
                continue;
            }
            if index == pragmas::FOREIGN_KEYS {
                self.set_foreign_keys(value != 0);
            } else {
                self.run_internal(&pragmas::setting_sql(index, value))?;
                self.read_pragma(index)?;
            }
        }
        Ok(())
    }

    pub fn set_foreign_keys(&mut self, is_on: bool) {
        self.handle.set_foreign_keys(is_on);
        self.pragmas.0[pragmas::FOREIGN_KEYS] = is_on.into();
    }

    /// Changes `defer_foreign_keys` for the statements that are compiled next, and not the session's setting. The
    /// pragma acts as it is compiled. Running it as well would break the results that are open.
    pub fn defer_foreign_keys(&mut self, is_on: bool) -> Result<()> {
        let sql = pragmas::setting_sql(pragmas::DEFER_FOREIGN_KEYS, is_on.into());
        trusted(&mut self.handle, |handle| {
            let (key, _) = handle.prepare(&sql, false)?;
            handle.finalize(key);
            Ok(())
        })
    }

    /// Reads a pragma back from SQLite, which has its own rules for what a value means and when to ignore one.
    pub fn read_pragma(&mut self, index: usize) -> Result<i32> {
        self.pragmas.0[index] = UNKNOWN;
        self.pragmas.0[index] = self.run_internal(&pragmas::reading_sql(index))? as i32;
        Ok(self.pragmas.0[index])
    }

    pub fn pragmas(&self) -> Pragmas {
        self.pragmas
    }

    pub fn pragma(&self, index: usize) -> i32 {
        self.pragmas.0[index]
    }

    /// The statement from the cache, or freshly compiled. Give it back with [`Connection::recycle`].
    #[inline]
    pub fn compile(&mut self, statement: &Statement) -> Result<Compiled> {
        self.handle.take_failure();
        self.handle.context_mut().catalog.reset(self.schema);
        self.view_mut().is_vacuuming = statement.verb() == Verb::Vacuum;
        match self.cache.take(statement) {
            Some(compiled) => Ok(compiled),
            None => self.compile_uncached(statement),
        }
    }

    fn compile_uncached(&mut self, statement: &Statement) -> Result<Compiled> {
        if sql::postgres::may_call_function(statement.sql()) {
            trusted(&mut self.handle, Handle::install_postgres_functions)?;
        }
        trusted(&mut self.handle, |handle| {
            handle.install_catalog_tables(statement.sql())
        })?;
        let misread = match rebuild::runner(self, statement)? {
            Runner::Rebuild => return self.compile_rebuild(statement),
            Runner::SqliteOr(error) => Some(error),
            Runner::Sqlite => None,
        };
        let is_admitted = self.cache.admits(statement);
        let is_schema_writable = self.pragma(pragmas::WRITABLE_SCHEMA) != 0;
        self.handle.context_mut().authorizer =
            Authorizer::new(statement.verb(), is_schema_writable);
        let mut prepared = self.handle.prepare(statement.sql(), is_admitted);
        let mut authorizer = std::mem::take(&mut self.handle.context_mut().authorizer);
        // A DROP compiles the children's ON DELETE actions, which fail on any mismatched key, although they never run.
        if let Some(Precondition::KeepChildRows { needs_keys_off, .. }) =
            authorizer.precondition.as_deref_mut()
            && prepared.as_ref().is_err_and(orphans::is_mismatch)
        {
            *needs_keys_off = true;
            self.handle.set_foreign_keys(false);
            prepared = self.handle.prepare(statement.sql(), is_admitted);
            self.handle.set_foreign_keys(true);
        }
        self.is_dedicated |= authorizer.is_dedicated;
        self.has_had_temp_objects |= authorizer.creates_temp_object;
        let is_cacheable = is_admitted && authorizer.allows_caching();
        if let Some(pragma) = authorizer.connection_pragma {
            self.connection_pragmas
                .retain(|(name, _)| *name != pragma.0);
            self.connection_pragmas.push(pragma);
        }
        if let Some(index) = authorizer.session_pragma {
            self.clear_cache();
            // Read back after the statement is done with, since some take effect only as it runs.
            self.pragmas.0[index] = UNKNOWN;
        }
        // Of two syntax errors, the later one is by the reader that understood more.
        let (mut key, rest) = prepared.map_err(|error| match misread {
            Some(ours)
                if error.kind() == ErrorKind::Syntax
                    && ours.offset().is_none_or(|at| Some(at) > error.offset()) =>
            {
                ours
            }
            _ => error,
        })?;
        if sql::split(rest).next().is_some() {
            self.handle.finalize(key);
            let message = "there is more than one statement here, where only one is allowed";
            return Err(Error::new(ErrorKind::ManyStatements, message));
        }
        if let Some(is_on) = authorizer.foreign_keys {
            self.handle.set_foreign_keys(is_on);
        }
        if let Some(query) = &authorizer.substitute {
            self.handle.finalize(key);
            key = self.handle.prepare(query, false)?.0;
        }
        Ok(Compiled {
            description: Arc::new(self.handle.describe(&key, self.schema)),
            key,
            statement: statement.clone(),
            is_cacheable,
            session_pragma: authorizer.session_pragma,
            precondition: authorizer.precondition,
        })
    }

    #[cold]
    fn compile_rebuild(&mut self, statement: &Statement) -> Result<Compiled> {
        let (key, _) = self.handle.prepare("", false)?;
        let mut description = self.handle.describe(&key, self.schema);
        description.read_only = false;
        Ok(Compiled {
            description: Arc::new(description),
            key,
            statement: statement.clone(),
            is_cacheable: false,
            session_pragma: None,
            precondition: Some(Box::new(Precondition::Rebuild(statement.clone()))),
        })
    }

    #[inline]
    pub fn bind(&mut self, compiled: &Compiled, parameters: &Values) -> Result<()> {
        let (needed, given) = (compiled.description.parameters.len(), parameters.len());
        if needed != given {
            let message =
                format!("the statement has {needed} parameters, but {given} values were given");
            return Err(Error::new(ErrorKind::Parameters, message));
        }
        self.handle.bind(&compiled.key, parameters)
    }

    /// Runs a small query to its end.
    pub fn query(&mut self, sql: &str, parameters: &Values) -> Result<Vec<Values>> {
        let compiled = self.compile(&Statement::new(sql))?;
        if !compiled.description.read_only {
            self.recycle(compiled);
            return Err(Error::new(
                ErrorKind::Internal,
                format!("{sql} is not a query"),
            ));
        }
        let mut rows = Vec::new();
        let read = self.handle.bind(&compiled.key, parameters).and_then(|()| {
            self.handle
                .for_each_row(&compiled.key, |row| rows.push(row.iter().collect()))
        });
        self.recycle(compiled);
        read.map(|()| rows)
    }

    /// Resets a statement, and returns it to the cache if it may be used again.
    #[inline]
    pub fn recycle(&mut self, compiled: Compiled) {
        self.handle.reset(&compiled.key);
        let is_current = compiled.description.schema == self.schema;
        let surplus = match compiled.is_cacheable && is_current {
            true => self.cache.put(compiled),
            false => Some(compiled),
        };
        if let Some(surplus) = surplus {
            self.handle.finalize(surplus.key);
        }
    }

    pub fn run_command(&mut self, command: TransactionCommand) -> Result<()> {
        let sql = ["BEGIN", "COMMIT", "ROLLBACK"][command as usize];
        let kept = &mut self.commands[command as usize];
        trusted(&mut self.handle, |handle| {
            let key = match kept {
                Some(key) => key,
                None => kept.insert(handle.prepare(sql, true)?.0),
            };
            let stepped = handle.step(key);
            handle.reset(key);
            stepped.map(drop)
        })
    }

    /// Runs a query on behalf of a client's statement, whose cancel, timeout and limits apply to it.
    pub fn for_each_row(&mut self, sql: &str, visit: impl FnMut(Row<'_>)) -> Result<()> {
        self.handle.take_failure();
        let (key, _) = self.handle.prepare(sql, false)?;
        // Such a query takes as long as its table is large.
        self.progress().age.is_indivisible = true;
        let outcome = self.handle.for_each_row(&key, visit);
        self.progress().age.is_indivisible = false;
        self.handle.finalize(key);
        outcome
    }

    /// Compiles a statement on behalf of a client's, only to see whether it fails.
    pub fn check_compiles(&mut self, sql: &str) -> Result<()> {
        self.check_progress()?;
        self.handle.take_failure();
        let (key, _) = self.handle.prepare(sql, false)?;
        self.handle.finalize(key);
        Ok(())
    }

    /// Fails if the client's statement is cancelled or past its deadline.
    pub fn check_progress(&mut self) -> Result<()> {
        let context = self.handle.context_mut();
        context.progress.check(&mut context.view)
    }

    /// FTS5 checks its index against what it last cached, which may be from before other connections'
    /// commits, and then reports damage where there is none. A query makes it reload.
    pub fn refresh_text_indexes(&mut self) -> Result<()> {
        const TABLES: &str = "SELECT name FROM main.sqlite_schema \
                              WHERE type = 'table' AND rootpage = 0 AND instr(upper(sql), 'FTS5')";
        // The integrity check itself reports what is wrong with the schema or a table.
        let ignore_mistakes = |outcome: Result<()>| match outcome {
            Err(error) if error.advice() == Advice::Fix => Ok(()),
            outcome => outcome,
        };
        let mut names = Vec::new();
        ignore_mistakes(self.for_each_row(TABLES, |row| names.push(row.text(0))))?;
        for name in names {
            let sql = format!(
                "SELECT 1 FROM main.{} WHERE rowid = 0",
                sql::quote_name(&name)
            );
            ignore_mistakes(self.for_each_row(&sql, |_| ()))?;
        }
        Ok(())
    }

    /// Runs a statement of the engine's own, and returns its first value, or 0.
    pub fn run_internal(&mut self, sql: &str) -> Result<i64> {
        trusted(&mut self.handle, |handle| {
            let (key, _) = handle.prepare(sql, false)?;
            let value = handle.step(&key).map(|has_row| {
                if has_row {
                    handle.row(&key).integer(0)
                } else {
                    0
                }
            });
            handle.finalize(key);
            value
        })
    }
}

/// Exempts `action` from the authorizer, from cancels and timeouts, and from the limit on memory.
#[inline]
fn trusted<T>(handle: &mut Handle, action: impl FnOnce(&mut Handle) -> T) -> T {
    handle.take_failure();
    let context = handle.context_mut();
    let control = context.progress.control.take();
    context.is_trusted = true;
    let result = action(handle);
    let context = handle.context_mut();
    context.progress.control = control;
    context.is_trusted = false;
    result
}
