//! A SQLite connection that passes from session to session and from commit to commit, and keeps its caches
//! true as it goes.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use dolerite_store::{Receipt, RequestId};

use crate::database::WaitingWriters;
use crate::ffi::{Handle, Key};
use crate::policy::Findings;
use crate::pragmas::{self, ConnectionPragma, Pragmas};
use crate::statement_cache::{Compiled, StatementCache};
use crate::view::View;
use crate::{
    Error, ErrorKind, Limits, Result, Row, SchemaVersion, Statement, Value, Verb, header, sql,
};

/// A pragma's value when it has to be set again whatever the session wants.
const UNKNOWN: i32 = -1;

#[derive(Clone, Copy)]
pub(crate) enum Boundary {
    Begin,
    Commit,
    Rollback,
}

pub(crate) struct Connection {
    pub handle: Handle,
    /// It holds state of one session's, which keeps it.
    pub is_personal: bool,
    /// That state has included temporary objects or attached databases.
    pub has_had_objects: bool,
    /// The part of that state which another connection can be given.
    pub connection_pragmas: Vec<ConnectionPragma>,
    /// It goes back to the writer's seat, where its cached pages stay current.
    pub is_seated: bool,
    /// It has been borrowed since the last sweep.
    pub was_used: bool,
    cache: StatementCache,
    boundaries: [Option<Key>; 3],
    pragmas: Pragmas,
    schema: SchemaVersion,
    /// That of the schema which SQLite has loaded, or 0.
    encoding: u32,
    /// The commit at which `schema` was last checked.
    checked_at: Option<u64>,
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
            handle: Handle::open(View::new(database, limits)?)?,
            is_personal: false,
            has_had_objects: false,
            connection_pragmas: Vec::new(),
            is_seated: false,
            was_used: true,
            cache: StatementCache::new(),
            boundaries: [None, None, None],
            pragmas: Pragmas::default(),
            schema: SchemaVersion::default(),
            encoding: 0,
            checked_at: None,
            is_stale: true,
            has_changed_schema: false,
        });
        connection.handle.context_mut().watch.age.waiting_writers = waiting_writers;
        // Any size above zero makes SQLite ask for every page in place.
        connection.run_own("PRAGMA mmap_size = 1")?;
        Ok(connection)
    }

    pub fn view(&self) -> &View {
        &self.handle.context().view
    }

    pub fn view_mut(&mut self) -> &mut View {
        &mut self.handle.context_mut().view
    }

    pub fn is_pinned(&self) -> bool {
        self.view().reader().is_pinned()
    }

    /// Pins the tip for a writer, or else the durable commit.
    #[inline]
    pub fn pin(&mut self, is_writer: bool) -> Result<()> {
        debug_assert!(!self.handle.relies_on_pin(), "invariant 1");
        self.view_mut().pin(is_writer)?;
        let reader = self.view().reader();
        let (losses, commit) = (reader.database().losses(), reader.commit_number());
        self.is_stale |= losses != self.schema.losses;
        if self.is_stale || is_writer || self.checked_at != Some(commit) {
            let refreshed = self.refresh(losses);
            refreshed.inspect_err(|_| drop(self.view_mut().release(None)))?;
            // Other connections' commits can join the tip without changing its number.
            self.checked_at = (!is_writer).then_some(commit);
        }
        Ok(())
    }

    /// SQLite would notice a new schema by itself, but only when a statement runs, which is too late to
    /// describe it. And it would notice nothing when a lost tip makes its counters repeat.
    fn refresh(&mut self, losses: u64) -> Result<()> {
        let cookie = self.view().schema_cookie()?;
        if !self.is_stale && cookie == self.schema.cookie {
            return Ok(());
        }
        self.follow_encoding()?;
        self.handle.forget_pages();
        self.forget_schema()?;
        if !self.handle.in_transaction() {
            // Reading the header teaches SQLite the page size, which VACUUM may have changed.
            self.run_own("PRAGMA schema_version")?;
            if self.pragmas.0[pragmas::DEFER_FOREIGN_KEYS] != 0 {
                self.pragmas.0[pragmas::DEFER_FOREIGN_KEYS] = UNKNOWN;
            }
        }
        (self.schema.losses, self.schema.cookie) = (losses, cookie);
        self.is_stale = false;
        Ok(())
    }

    fn text_encoding(&self) -> Result<u32> {
        let mut field = [0; 4];
        (self.view()).read(&mut field, header::TEXT_ENCODING.start as u64)?;
        Ok(u32::from_be_bytes(field))
    }

    /// An import can replace the file by one with another text encoding, but SQLite keeps the first that it has seen.
    fn follow_encoding(&mut self) -> Result<()> {
        let encoding = self.text_encoding()?;
        if encoding != 0 && self.encoding != 0 && encoding != self.encoding {
            let cause = "the database was replaced by one with another text encoding";
            if self.is_personal {
                let message = format!("{cause}; connect again");
                return Err(Error::new(ErrorKind::SessionLost, message));
            } else if self.handle.in_transaction() {
                return Err(Error::new(ErrorKind::Conflict, cause));
            }
            let view = self.view();
            let (database, limits) = (view.reader().database(), *view.limits());
            let mut new = Self::open(database, limits, WaitingWriters::default())?;
            new.handle.set_counters(self.handle.counters());
            let (from, to) = (self.handle.context_mut(), new.handle.context_mut());
            std::mem::swap(&mut from.view, &mut to.view);
            std::mem::swap(&mut from.watch, &mut to.watch);
            std::mem::swap(&mut from.tapes, &mut to.tapes);
            new.is_seated = self.is_seated;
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
        self.run_own("PRAGMA writable_schema = RESET").map(drop)
    }

    /// Lets the pinned connection write to pages of its own.
    pub fn go_private(&mut self) {
        // SQLite never shows the VFS a page that it has cached, and every read has to be noted.
        self.handle.forget_pages();
        self.view_mut().go_private();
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
            let cookie = self.view().schema_cookie();
            self.schema.cookie = cookie.unwrap_or(self.schema.cookie);
            self.encoding = self.text_encoding().unwrap_or(self.encoding);
            self.checked_at = None;
        }
        if self.handle.context().has_edited_schema {
            self.announce_schema_edit(cookie_at_pin);
        }
        self.is_stale |= self.view().is_spoiled();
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
            view.spoil();
        }
    }

    /// An R-tree keeps a blob open until after a failed statement's rollback, which leaves SQLite in a read
    /// transaction until the next statement ends.
    #[cold]
    fn end_stray_read(&mut self) {
        let ended = (self.cross(Boundary::Begin)).and_then(|()| self.cross(Boundary::Rollback));
        assert!(ended.is_ok() && !self.handle.relies_on_pin(), "invariant 1");
    }

    /// The schema may have changed, or a change to it may have been undone.
    pub fn note_schema_change(&mut self) {
        static VERSIONS: AtomicU64 = AtomicU64::new(1);
        self.schema.private = VERSIONS.fetch_add(1, Relaxed);
        self.has_changed_schema = true;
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
    pub fn note_end_of_transaction(&mut self) {
        self.handle.context_mut().tapes = Default::default();
        if self.has_changed_schema {
            self.note_schema_change();
            self.has_changed_schema = false;
            self.schema.private *= u64::from(self.is_personal);
        }
    }

    fn clear_cache(&mut self) {
        for compiled in self.cache.drain() {
            self.handle.finalize(compiled.key);
        }
    }

    #[inline]
    pub fn apply_pragmas(&mut self, wanted: &Pragmas) -> Result<()> {
        if self.pragmas == *wanted {
            return Ok(());
        }
        // Some of them change the names of columns.
        self.clear_cache();
        for (index, &value) in wanted.0.iter().enumerate() {
            if self.pragmas.0[index] == value {
                continue;
            }
            if index == pragmas::FOREIGN_KEYS {
                self.set_foreign_keys(value != 0);
            } else {
                self.run_own(&pragmas::setting_sql(index, value))?;
                self.read_pragma(index)?;
            }
        }
        Ok(())
    }

    pub fn set_foreign_keys(&mut self, is_on: bool) {
        self.handle.set_foreign_keys(is_on);
        self.pragmas.0[pragmas::FOREIGN_KEYS] = is_on.into();
    }

    /// Asks SQLite, which has its own ideas of what a value means and when to ignore one.
    pub fn read_pragma(&mut self, index: usize) -> Result<i32> {
        self.pragmas.0[index] = UNKNOWN;
        self.pragmas.0[index] = self.run_own(&pragmas::reading_sql(index))? as i32;
        Ok(self.pragmas.0[index])
    }

    pub fn pragma(&self, index: usize) -> i32 {
        self.pragmas.0[index]
    }

    /// The statement from the cache, or freshly compiled. Give it back with [`Connection::put_away`].
    #[inline]
    pub fn compile(&mut self, statement: &Statement) -> Result<Compiled> {
        self.handle.take_failure();
        self.view_mut().is_vacuuming = statement.verb() == Verb::Vacuum;
        match self.cache.take(statement) {
            Some(compiled) => Ok(compiled),
            None => self.compile_afresh(statement),
        }
    }

    fn compile_afresh(&mut self, statement: &Statement) -> Result<Compiled> {
        let is_admitted = self.cache.admits(statement);
        // Pragmas act as they are compiled, even under EXPLAIN, so they are never cached.
        let is_pragma = matches!(statement.verb(), Verb::Pragma | Verb::Explain);
        self.handle.context_mut().findings = Findings {
            is_pragma,
            is_drop: statement.verb() == Verb::Drop,
            may_edit_schema: statement.verb().changes_rows()
                && self.pragmas.0[pragmas::WRITABLE_SCHEMA] != 0,
            ..Findings::default()
        };
        let prepared = self.handle.prepare(statement.sql(), is_admitted);
        let findings = std::mem::take(&mut self.handle.context_mut().findings);
        self.is_personal |= findings.is_personal;
        self.has_had_objects |= findings.makes_object;
        if let Some(pragma) = findings.connection_pragma {
            self.connection_pragmas
                .retain(|(name, _)| *name != pragma.0);
            self.connection_pragmas.push(pragma);
        }
        if let Some(index) = findings.session_pragma {
            self.clear_cache();
            // Read back after the statement is done with, since some take effect only as it runs.
            self.pragmas.0[index] = UNKNOWN;
        }
        let (mut key, rest) = prepared?;
        if sql::split(rest).next().is_some() {
            self.handle.finalize(key);
            let message = "there is more than one statement here, where only one is allowed";
            return Err(Error::new(ErrorKind::ManyStatements, message));
        }
        if let Some(is_on) = findings.foreign_keys {
            self.handle.set_foreign_keys(is_on);
        }
        if let Some(query) = &findings.stand_in {
            self.handle.finalize(key);
            key = self.handle.prepare(query, false)?.0;
        }
        Ok(Compiled {
            description: Arc::new(self.handle.describe(&key, self.schema)),
            key,
            statement: statement.clone(),
            is_worth_keeping: is_admitted && !is_pragma && !findings.edits_schema,
            session_pragma: findings.session_pragma,
            prelude: findings.prelude,
        })
    }

    #[inline]
    pub fn put_away(&mut self, compiled: Compiled) {
        self.handle.reset(&compiled.key);
        let surplus = match compiled.is_worth_keeping && compiled.description.schema == self.schema
        {
            true => self.cache.put(compiled),
            false => Some(compiled),
        };
        if let Some(surplus) = surplus {
            self.handle.finalize(surplus.key);
        }
    }

    pub fn cross(&mut self, boundary: Boundary) -> Result<()> {
        let sql = ["BEGIN", "COMMIT", "ROLLBACK"][boundary as usize];
        let kept = &mut self.boundaries[boundary as usize];
        as_the_engine(&mut self.handle, |handle| {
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
    pub fn for_each_row(&mut self, sql: &str, mut visit: impl FnMut(Row<'_>)) -> Result<()> {
        let handle = &mut self.handle;
        handle.take_failure();
        let (key, _) = handle.prepare(sql, false)?;
        // It takes as long as a table is large.
        handle.context_mut().watch.age.is_indivisible = true;
        let outcome = loop {
            match handle.step(&key) {
                Ok(true) => visit(handle.row(&key)),
                end => break end.map(drop),
            }
        };
        handle.context_mut().watch.age.is_indivisible = false;
        handle.finalize(key);
        outcome
    }

    /// Runs a statement of the engine's own, and returns its first value if that is an integer.
    fn run_own(&mut self, sql: &str) -> Result<i64> {
        as_the_engine(&mut self.handle, |handle| {
            let (key, _) = handle.prepare(sql, false)?;
            let value = handle
                .step(&key)
                .map(|_| match handle.row(&key).iter().next() {
                    Some(Value::Integer(value)) => value,
                    _ => 0,
                });
            handle.finalize(key);
            value
        })
    }
}

/// Exempts `action` from the policy, from cancels and timeouts, and from the limit on memory.
#[inline]
fn as_the_engine<T>(handle: &mut Handle, action: impl FnOnce(&mut Handle) -> T) -> T {
    handle.take_failure();
    let context = handle.context_mut();
    let control = context.watch.control.take();
    context.is_trusted = true;
    let result = action(handle);
    let context = handle.context_mut();
    (context.watch.control, context.is_trusted) = (control, false);
    result
}
