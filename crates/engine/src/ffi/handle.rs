//! A safe wrapper of one `sqlite3` connection, which owns its statements and its callbacks' context.

use std::ffi::{CString, c_int};
use std::ptr::{self, NonNull};

use dolerite_sql::postgres::catalog::Table;
use libsqlite3_sys as sqlite;
use serde::{Deserialize, Serialize};
use slab::Slab;

use super::allocator::{self, Account};
use super::prepared::Prepared;
use super::{CURRENT, ChangedRows, Context, callbacks, catalog, functions, optional_text, vfs};
use crate::view::FileView;
use crate::{Error, Result};

/// What `changes()`, `total_changes()` and `last_insert_rowid()` give.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Counters {
    pub changes: i64,
    pub total_changes: i64,
    pub last_insert_rowid: i64,
}

unsafe extern "C" {
    /// See `sqlite.c`.
    fn dolerite_set_changes(db: *mut sqlite::sqlite3, changes: i64, total_changes: i64);
}

pub(crate) struct Handle {
    pub(super) db: *mut sqlite::sqlite3,
    context: NonNull<Context>,
    pub(super) statements: Slab<Prepared>,
    memory: Account,
    has_postgres_functions: bool,
    /// The OIDs of the catalog's tables that SQLite has been given.
    catalog_tables: Vec<u32>,
}

// SAFETY: SQLite lets a connection move between threads, and everything here needs `&mut self` or only
// reads.
unsafe impl Send for Handle {}

impl Handle {
    pub fn open(view: FileView) -> Result<Self> {
        let name = CString::new(format!("./{}.db", view.reader().database().name()));
        let name = name.expect("a database's name has no NUL");
        let memory = Account::new(view.limits());
        let context = Box::new(Context {
            view,
            progress: Default::default(),
            authorizer: Default::default(),
            inputs: Default::default(),
            catalog: Default::default(),
            is_trusted: false,
            is_interrupted: false,
            has_edited_schema: false,
            failure: None,
            db: ptr::null_mut(),
        });
        let mut handle = Self {
            db: ptr::null_mut(),
            context: NonNull::from(Box::leak(context)),
            statements: Slab::new(),
            memory,
            has_postgres_functions: false,
            catalog_tables: Vec::new(),
        };
        let flags = sqlite::SQLITE_OPEN_READWRITE
            | sqlite::SQLITE_OPEN_CREATE
            | sqlite::SQLITE_OPEN_NOMUTEX
            | sqlite::SQLITE_OPEN_EXRESCODE;
        let (mut db, context) = (ptr::null_mut(), handle.context.as_ptr());
        // SAFETY: the names are C strings, and the context is freed only after the connection is closed.
        let code = handle.enter(|| unsafe {
            match sqlite::sqlite3_open_v2(name.as_ptr(), &mut db, flags, vfs::NAME.as_ptr()) {
                sqlite::SQLITE_OK => callbacks::install(db, context),
                code => code,
            }
        });
        (handle.db, handle.context_mut().db) = (db, db);
        handle.check(code)?;
        Ok(handle)
    }

    /// Gives SQLite the functions that translated statements call. Most connections never need them.
    pub fn install_postgres_functions(&mut self) -> Result<()> {
        if !self.has_postgres_functions {
            let db = self.db;
            for function in dolerite_sql::postgres::functions() {
                // SAFETY: the connection is open.
                let code = self.enter(|| unsafe { functions::install(db, function) });
                self.check(code)?;
            }
            // SAFETY: the connection is open.
            let code = self.enter(|| unsafe { catalog::install_function(db) });
            self.check(code)?;
            self.has_postgres_functions = true;
        }
        Ok(())
    }

    /// Gives SQLite those tables of PostgreSQL's catalog that `sql` names.
    pub fn install_catalog_tables(&mut self, sql: &str) -> Result<()> {
        let db = self.db;
        for table in Table::named_in(sql) {
            if !self.catalog_tables.contains(&table.oid()) {
                // SAFETY: the connection is open.
                let code = self.enter(|| unsafe { catalog::install_table(db, table) });
                self.check(code)?;
                self.catalog_tables.push(table.oid());
            }
        }
        Ok(())
    }

    pub fn context(&self) -> &Context {
        // SAFETY: callbacks use the context only inside `enter`, which needs `&mut self`.
        unsafe { self.context.as_ref() }
    }

    pub fn context_mut(&mut self) -> &mut Context {
        // SAFETY: as above.
        unsafe { self.context.as_mut() }
    }

    /// Every call that may allocate, free or call back goes through here.
    #[inline]
    pub(super) fn enter<T>(&mut self, call: impl FnOnce() -> T) -> T {
        let is_trusted = self.context().is_trusted;
        CURRENT.set(self.context.as_ptr());
        self.memory.charge_for(is_trusted, call)
    }

    #[inline]
    pub(super) fn check(&mut self, code: c_int) -> Result<()> {
        match code {
            sqlite::SQLITE_OK => Ok(()),
            code => Err(self.error(code)),
        }
    }

    /// The error of the call that has just returned `code`.
    #[cold]
    pub(super) fn error(&mut self, code: c_int) -> Error {
        if let Some(error) = self.take_failure() {
            return error;
        }
        // A virtual table may pass a refusal on as an error of another kind.
        if code == sqlite::SQLITE_NOMEM || allocator::was_refused() {
            return allocator::refusal(self.context().view.limits());
        }
        let db = self.db;
        // SAFETY: the message is copied before the next call.
        let (message, offset) = self.enter(|| unsafe {
            let message = optional_text(sqlite::sqlite3_errmsg(db)).unwrap_or_default();
            (message.into_owned(), sqlite::sqlite3_error_offset(db))
        });
        Error::from_sqlite(code, message, offset.try_into().ok())
    }

    /// What a callback failed with, even if SQLite went on regardless.
    #[inline]
    pub fn take_failure(&mut self) -> Option<Error> {
        self.context_mut().failure.take()
    }

    pub fn in_transaction(&self) -> bool {
        // SAFETY: the connection is open.
        unsafe { sqlite::sqlite3_get_autocommit(self.db) == 0 }
    }

    /// Whether SQLite would refuse to commit now, for a deferred foreign key.
    pub fn has_deferred_violations(&self) -> bool {
        let (mut any, mut highest) = (0, 0);
        // SAFETY: the connection is open, and SQLite gets two places for its answer.
        unsafe {
            sqlite::sqlite3_db_status(
                self.db,
                sqlite::SQLITE_DBSTATUS_DEFERRED_FKS,
                &mut any,
                &mut highest,
                0,
            )
        };
        any != 0
    }

    /// Whether SQLite has a read or write transaction on the database itself, and so relies on the pin.
    pub fn relies_on_pin(&self) -> bool {
        // SAFETY: the connection is open.
        unsafe { sqlite::sqlite3_txn_state(self.db, c"main".as_ptr()) != sqlite::SQLITE_TXN_NONE }
    }

    pub fn has_written(&self) -> bool {
        // SAFETY: the connection is open.
        unsafe { sqlite::sqlite3_txn_state(self.db, c"main".as_ptr()) == sqlite::SQLITE_TXN_WRITE }
    }

    pub fn has_written_temp(&self) -> bool {
        // SAFETY: the connection is open.
        unsafe { sqlite::sqlite3_txn_state(self.db, c"temp".as_ptr()) == sqlite::SQLITE_TXN_WRITE }
    }

    /// Empties SQLite's cache of pages. No transaction may be open.
    pub fn forget_pages(&mut self) {
        let (db, control) = (self.db, sqlite::SQLITE_FCNTL_RESET_CACHE);
        // SAFETY: the connection is open, and this control takes no argument.
        self.enter(|| unsafe {
            sqlite::sqlite3_file_control(db, c"main".as_ptr(), control, ptr::null_mut())
        });
    }

    /// Makes the connection count on from a session's counters.
    #[inline]
    pub fn set_counters(&mut self, counters: Counters) {
        // SAFETY: the connection is open.
        unsafe {
            sqlite::sqlite3_set_last_insert_rowid(self.db, counters.last_insert_rowid);
            dolerite_set_changes(self.db, counters.changes, counters.total_changes);
        }
    }

    #[inline]
    pub fn counters(&self) -> Counters {
        // SAFETY: the connection is open, and these only read it.
        unsafe {
            Counters {
                changes: sqlite::sqlite3_changes64(self.db),
                total_changes: sqlite::sqlite3_total_changes64(self.db),
                last_insert_rowid: sqlite::sqlite3_last_insert_rowid(self.db),
            }
        }
    }

    /// Gives the result of `action`, and the rows that its statements have changed.
    pub fn record_changes<T>(&mut self, action: impl FnOnce(&mut Self) -> T) -> (T, ChangedRows) {
        // SAFETY: the connection stays open while it is borrowed.
        unsafe { ChangedRows::during(self.db, || action(self)) }
    }

    /// Turns foreign keys on or off. Unlike the pragma, this works inside a transaction too.
    pub fn set_foreign_keys(&mut self, is_on: bool) {
        let option = sqlite::SQLITE_DBCONFIG_ENABLE_FKEY;
        let no_answer = ptr::null_mut::<c_int>();
        // SAFETY: the connection is open, and these are the arguments that the option takes.
        unsafe { sqlite::sqlite3_db_config(self.db, option, c_int::from(is_on), no_answer) };
    }
}

impl Context {
    /// Fails the next step of every running statement, rolling back any that writes.
    pub fn interrupt(&mut self, reason: Error) {
        self.fail(reason, sqlite::SQLITE_INTERRUPT);
        self.is_interrupted = true;
        // SAFETY: the connection is open.
        unsafe { sqlite::sqlite3_interrupt(self.db) };
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let (db, statements) = (self.db, std::mem::take(&mut self.statements));
        self.context_mut().is_trusted = true;
        self.context_mut().progress.control = None;
        // SAFETY: nothing uses the statements, the connection or the context after this.
        unsafe {
            self.enter(|| {
                for (_, prepared) in statements {
                    sqlite::sqlite3_finalize(prepared.statement);
                }
                let code = sqlite::sqlite3_close(db);
                assert_eq!(code, sqlite::SQLITE_OK, "a statement was left open");
            });
            drop(Box::from_raw(self.context.as_ptr()));
        }
    }
}
