//! Gives SQLite the tables and the function of PostgreSQL's catalog.
//!
//! They read the schema by queries of their own on the same connection, within the client's statement. SQLite calls
//! back during those, so no reference to the [`Context`] is held across one.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::rc::Rc;
use std::sync::Arc;
use std::{mem, ptr, slice};

use dolerite_sql::postgres::catalog::{
    CALL, Cache, Catalog, Database, Groups, Host, Memory, Schema, Table, Users,
};
use dolerite_sql::{self as sql, Value, Values};
use libsqlite3_sys::{self as sqlite, sqlite3_context, sqlite3_value};
use libsqlite3_sys::{sqlite3_vtab, sqlite3_vtab_cursor};
use parking_lot::Mutex;

use super::functions::{answer, answer_with, read, with_arguments};
use super::{CURRENT, Context, allocator, optional_text};
use crate::{Directory, Error, ErrorKind, MemoryReservation};

/// A module with no `xCreate` is a table by its own name, and cannot be used in a schema.
static MODULE: sqlite::sqlite3_module = sqlite::sqlite3_module {
    xConnect: Some(connect),
    xBestIndex: Some(plan),
    xDisconnect: Some(disconnect),
    xOpen: Some(open),
    xClose: Some(close),
    xFilter: Some(filter),
    xNext: Some(next),
    xEof: Some(is_at_end),
    xColumn: Some(column),
    xRowid: Some(rowid),
    // SAFETY: the other fields are a number and optional functions.
    ..unsafe { mem::zeroed() }
};

/// # Safety
/// `db` is open.
pub(super) unsafe fn install_table(db: *mut sqlite::sqlite3, table: &'static Table) -> c_int {
    let name = CString::new(table.sqlite_name()).expect("a table's name has no NUL");
    let table = ptr::from_ref(table).cast_mut().cast();
    // SAFETY: SQLite copies the name, and the module and the table are static and only read.
    unsafe { sqlite::sqlite3_create_module_v2(db, name.as_ptr(), &MODULE, table, None) }
}

/// # Safety
/// `db` is open.
pub(super) unsafe fn install_function(db: *mut sqlite::sqlite3) -> c_int {
    let name = CString::new(CALL).expect("a function's name has no NUL");
    // SQLite could call a deterministic function while it plans, from deep in its own recursion.
    let flags = sqlite::SQLITE_UTF8 | sqlite::SQLITE_DIRECTONLY;
    let (name, no_data) = (name.as_ptr(), ptr::null_mut());
    // SAFETY: SQLite copies the name.
    unsafe {
        sqlite::sqlite3_create_function_v2(
            db,
            name,
            -1,
            flags,
            no_data,
            Some(call),
            None,
            None,
            None,
        )
    }
}

unsafe extern "C" fn call(call: *mut sqlite3_context, count: c_int, list: *mut *mut sqlite3_value) {
    // SAFETY: SQLite passes the call in progress and its arguments, inside `Handle::enter`.
    unsafe {
        let caller = Caller::current();
        let cache = caller.with(|context| context.catalog.cache());
        let catalog = Catalog::new(&caller, &cache);
        answer(call, with_arguments(count, list, |it| catalog.call(it)));
    }
}

/// The connection that is calling back.
struct Caller {
    context: *mut Context,
}

impl Caller {
    /// # Safety
    /// The result is used only during a callback, inside `Handle::enter`.
    unsafe fn current() -> Self {
        Self {
            context: CURRENT.get(),
        }
    }

    /// `action` must not call into SQLite.
    fn with<T>(&self, action: impl FnOnce(&mut Context) -> T) -> T {
        // SAFETY: nothing else refers to the context during a callback.
        action(unsafe { &mut *self.context })
    }

    /// Keeps `error` for the client, and gives one that stands for it on the way there.
    fn fail(&self, error: Error) -> sql::Error {
        let stand_in = sql::Error::new(sql::Code::Internal, error.message());
        self.with(|context| context.fail(error, 0));
        stand_in
    }

    fn ask<T>(&self, question: fn(&dyn Directory) -> crate::Result<T>) -> sql::Result<T> {
        let directory = self.with(|context| context.progress.control.as_ref()?.directory());
        let no_client = || Error::new(ErrorKind::Refused, "this session belongs to no client");
        // The node may read its own databases to answer, which makes another connection this thread's current one.
        let answer = allocator::suspended(|| question(&*directory.ok_or_else(no_client)?));
        CURRENT.set(self.context);
        answer.map_err(|error| self.fail(error))
    }

    /// Returns SQLite's last result code.
    fn run(&self, sql: &str, visit: &mut dyn FnMut(&[Value<'_>])) -> c_int {
        let db = self.with(|context| context.db);
        let Ok(length) = c_int::try_from(sql.len()) else {
            return sqlite::SQLITE_TOOBIG;
        };
        let (text, mut statement) = (sql.as_ptr().cast(), ptr::null_mut());
        // SAFETY: SQLite allows queries within a callback. A row's values are used only until the next step, and
        // a connection without a mutex may read them as it does arguments.
        unsafe {
            let code =
                sqlite::sqlite3_prepare_v2(db, text, length, &mut statement, ptr::null_mut());
            if code != sqlite::SQLITE_OK {
                return code;
            }
            let mut row = Vec::new();
            while sqlite::sqlite3_step(statement) == sqlite::SQLITE_ROW {
                let columns = 0..sqlite::sqlite3_column_count(statement);
                row.extend(columns.map(|at| read(sqlite::sqlite3_column_value(statement, at))));
                visit(&row);
                row.clear();
            }
            sqlite::sqlite3_finalize(statement)
        }
    }
}

/// A reservation, and the bytes that it is for.
type Account = Mutex<(MemoryReservation, usize)>;

impl Host for Caller {
    fn database_name(&self) -> &str {
        let name = self.with(|context| ptr::from_ref(context.view.reader().database().name()));
        // SAFETY: the name is in the store's database, which the connection keeps and never changes.
        unsafe { &*name }
    }

    fn has_temporary_database(&self) -> bool {
        let db = self.with(|context| context.db);
        // SAFETY: the connection is open. The answer is -1 for a database that is not.
        unsafe { sqlite::sqlite3_db_readonly(db, c"temp".as_ptr()) >= 0 }
    }

    fn schema(&self) -> sql::Result<Arc<Schema>> {
        if let Some(schema) = self.with(|context| context.catalog.schema()) {
            // A read makes the transaction keep the snapshot that the model is of.
            self.query("PRAGMA main.schema_version", &mut |_| ())?;
            return Ok(schema);
        }
        let schema = Arc::new(Schema::load(self)?);
        let db = self.with(|context| context.db);
        // SAFETY: the connection is open.
        let state = unsafe { sqlite::sqlite3_txn_state(db, ptr::null()) };
        self.with(|context| {
            context
                .catalog
                .keep(&schema, state == sqlite::SQLITE_TXN_WRITE)
        });
        Ok(schema)
    }

    fn query(&self, sql: &str, visit: &mut dyn FnMut(&[Value<'_>])) -> sql::Result<bool> {
        let code = self.run(sql, visit);
        let (db, failure) = self.with(|context| (context.db, context.failure.clone()));
        let error = match failure {
            Some(failure) => failure,
            None if allocator::was_refused() => {
                self.with(|it| allocator::refusal(it.view.limits()))
            }
            None if code == sqlite::SQLITE_OK => return Ok(true),
            None if code & 0xff == sqlite::SQLITE_ERROR => return Ok(false),
            None => {
                // SAFETY: the message is copied before the next call.
                let message = unsafe { optional_text(sqlite::sqlite3_errmsg(db)) };
                Error::from_sqlite(code, message.unwrap_or_default().into_owned(), None)
            }
        };
        Err(self.fail(error))
    }

    fn memory(&self) -> Box<Memory> {
        let reservation = self.with(|context| context.view.limits().memory_reservation());
        Box::new(Account::new((reservation, 0)))
    }

    fn reserve(&self, memory: &Memory, bytes: usize) -> sql::Result<()> {
        let account = memory.downcast_ref::<Account>();
        let (reservation, total) = &mut *account.expect("`memory` has made it").lock();
        (reservation.try_resize(*total + bytes)).map_err(|error| self.fail(error))?;
        *total += bytes;
        Ok(())
    }

    fn keywords(&self) -> Vec<String> {
        let keyword = |index| {
            let (mut start, mut length) = (ptr::null(), 0);
            // SAFETY: for an index below the count, SQLite gives the place of a static text.
            let bytes = unsafe {
                sqlite::sqlite3_keyword_name(index, &mut start, &mut length);
                slice::from_raw_parts(start.cast(), length as usize)
            };
            String::from_utf8_lossy(bytes).into_owned()
        };
        // SAFETY: this only returns a constant.
        Vec::from_iter((0..unsafe { sqlite::sqlite3_keyword_count() }).map(keyword))
    }

    fn users(&self) -> sql::Result<Users> {
        self.ask(|directory| directory.users())
    }

    fn databases(&self) -> sql::Result<Vec<Database>> {
        self.ask(|directory| directory.databases())
    }
}

#[repr(C)]
struct VirtualTable {
    base: sqlite3_vtab,
    table: &'static Table,
}

#[repr(C)]
struct Cursor {
    base: sqlite3_vtab_cursor,
    scan: Scan,
}

struct Scan {
    table: &'static Table,
    /// The groups are positions in what this has, so a scan keeps it even if another statement starts meanwhile.
    cache: Rc<Cache>,
    wanted: u64,
    later_groups: Groups,
    group: usize,
    /// The rows of the current group, and where the current row starts in them.
    values: Values,
    start: usize,
    memory: MemoryReservation,
}

impl Scan {
    /// Moves on to a group that has rows, unless the current one has more.
    fn settle(&mut self, caller: &Caller) -> sql::Result<()> {
        while self.start >= self.values.len()
            && let Some(group) = self.later_groups.next()
        {
            (self.group, self.start) = (group, 0);
            let catalog = Catalog::new(caller, &self.cache);
            (self.table).fill(catalog, group, self.wanted, &mut self.values)?;
            (self.memory.try_resize(self.values.size())).map_err(|error| caller.fail(error))?;
        }
        Ok(())
    }
}

unsafe extern "C" fn connect(
    db: *mut sqlite::sqlite3,
    table: *mut c_void,
    _: c_int,
    _: *const *const c_char,
    connected: *mut *mut sqlite3_vtab,
    _: *mut *mut c_char,
) -> c_int {
    // SAFETY: the module's data is the table that `install_table` gave, and SQLite wants `base` zeroed.
    unsafe {
        let table = &*table.cast::<Table>();
        let declaration = CString::new(table.declaration()).expect("a declaration has no NUL");
        let code = sqlite::sqlite3_declare_vtab(db, declaration.as_ptr());
        if code == sqlite::SQLITE_OK {
            sqlite::sqlite3_vtab_config(db, sqlite::SQLITE_VTAB_DIRECTONLY);
            let base = mem::zeroed();
            *connected = Box::into_raw(Box::new(VirtualTable { base, table })).cast();
        }
        code
    }
}

unsafe extern "C" fn disconnect(table: *mut sqlite3_vtab) -> c_int {
    // SAFETY: `connect` made it, and SQLite is done with it.
    drop(unsafe { Box::from_raw(table.cast::<VirtualTable>()) });
    sqlite::SQLITE_OK
}

/// Chooses the best key that the query gives a value for. The plan's number is that column's, from 1, and its text
/// is the mask of the columns that are used.
unsafe extern "C" fn plan(
    table: *mut sqlite3_vtab,
    info: *mut sqlite::sqlite3_index_info,
) -> c_int {
    // SAFETY: SQLite passes a table from `connect`, and `nConstraint` items in each of the two lists. It frees the text.
    unsafe {
        let table = (*table.cast::<VirtualTable>()).table;
        let keys = (0..(*info).nConstraint).filter_map(|index| {
            let constraint = &*(*info).aConstraint.add(index as usize);
            let is_equality = c_int::from(constraint.op) == sqlite::SQLITE_INDEX_CONSTRAINT_EQ;
            let column = usize::try_from(constraint.iColumn).ok()?;
            let rows =
                (table.estimate(Some(column))).filter(|_| is_equality && constraint.usable != 0)?;
            // A look-up ignores case, but not trailing spaces.
            let collation = CStr::from_ptr(sqlite::sqlite3_vtab_collation(info, index));
            (!collation.to_bytes().eq_ignore_ascii_case(b"RTRIM")).then_some((rows, index, column))
        });
        let best = keys.min();
        let info = &mut *info;
        let mut rows = table.estimate(None).unwrap_or(1);
        if let Some((found, index, column)) = best {
            (*info.aConstraintUsage.add(index as usize)).argvIndex = 1;
            (rows, info.idxNum) = (found, column as c_int + 1);
        }
        (info.estimatedRows, info.estimatedCost) = (rows.into(), f64::from(rows) + 1.0);
        info.idxStr = sqlite::sqlite3_mprintf(c"%llx".as_ptr(), info.colUsed);
        info.needToFreeIdxStr = 1;
        match info.idxStr.is_null() {
            true => sqlite::SQLITE_NOMEM,
            false => sqlite::SQLITE_OK,
        }
    }
}

unsafe extern "C" fn open(
    table: *mut sqlite3_vtab,
    opened: *mut *mut sqlite3_vtab_cursor,
) -> c_int {
    // SAFETY: SQLite passes a table from `connect`, inside `Handle::enter`.
    unsafe {
        let scan = Scan {
            table: (*table.cast::<VirtualTable>()).table,
            cache: Caller::current().with(|context| context.catalog.cache()),
            wanted: 0,
            later_groups: Box::new(0..0),
            group: 0,
            values: Values::new(),
            start: 0,
            memory: Caller::current().with(|context| context.view.limits().memory_reservation()),
        };
        let base = sqlite3_vtab_cursor { pVtab: table };
        *opened = Box::into_raw(Box::new(Cursor { base, scan })).cast();
    }
    sqlite::SQLITE_OK
}

unsafe extern "C" fn close(cursor: *mut sqlite3_vtab_cursor) -> c_int {
    // SAFETY: `open` made it, and SQLite is done with it.
    drop(unsafe { Box::from_raw(cursor.cast::<Cursor>()) });
    sqlite::SQLITE_OK
}

/// # Safety
/// `cursor` is from `open`, and the result is used only during the callback that was given it.
unsafe fn scan<'a>(cursor: *mut sqlite3_vtab_cursor) -> &'a mut Scan {
    // SAFETY: as the caller promises.
    unsafe { &mut (*cursor.cast::<Cursor>()).scan }
}

fn result_code(caller: &Caller, outcome: sql::Result<()>) -> c_int {
    outcome.map_or_else(
        |error| caller.with(|context| context.fail(error.into(), sqlite::SQLITE_ERROR)),
        |()| sqlite::SQLITE_OK,
    )
}

unsafe extern "C" fn filter(
    cursor: *mut sqlite3_vtab_cursor,
    number: c_int,
    mask: *const c_char,
    _: c_int,
    arguments: *mut *mut sqlite3_value,
) -> c_int {
    // SAFETY: SQLite passes what `plan` chose, with the value that it asked for, inside `Handle::enter`.
    let (scan, caller, mask, key) = unsafe {
        let key = (number > 0).then(|| (number as usize - 1, read(*arguments)));
        (scan(cursor), Caller::current(), optional_text(mask), key)
    };
    scan.wanted = u64::from_str_radix(&mask.unwrap_or_default(), 16).unwrap_or(u64::MAX);
    scan.values.clear();
    let groups = scan.table.groups(Catalog::new(&caller, &scan.cache), key);
    let outcome = groups.and_then(|groups| {
        scan.later_groups = groups;
        scan.settle(&caller)
    });
    result_code(&caller, outcome)
}

unsafe extern "C" fn next(cursor: *mut sqlite3_vtab_cursor) -> c_int {
    // SAFETY: SQLite passes a cursor from `open`, inside `Handle::enter`.
    let (scan, caller) = unsafe { (scan(cursor), Caller::current()) };
    scan.start += scan.table.columns().len();
    result_code(&caller, scan.settle(&caller))
}

unsafe extern "C" fn is_at_end(cursor: *mut sqlite3_vtab_cursor) -> c_int {
    // SAFETY: SQLite passes a cursor from `open`.
    let scan = unsafe { scan(cursor) };
    (scan.start >= scan.values.len()).into()
}

unsafe extern "C" fn column(
    cursor: *mut sqlite3_vtab_cursor,
    call: *mut sqlite3_context,
    index: c_int,
) -> c_int {
    // SAFETY: SQLite passes a cursor from `open` and a call in progress.
    unsafe {
        let (scan, index) = (scan(cursor), index as usize);
        let value = match index < scan.table.columns().len() {
            _ if scan.start >= scan.values.len() => Value::Null,
            true => scan.values.get(scan.start + index),
            false => Value::Integer(scan.table.oid().into()),
        };
        answer_with(call, value);
    }
    sqlite::SQLITE_OK
}

unsafe extern "C" fn rowid(cursor: *mut sqlite3_vtab_cursor, rowid: *mut i64) -> c_int {
    // SAFETY: SQLite passes a cursor from `open` and a place for the answer.
    unsafe {
        let scan = scan(cursor);
        *rowid = (scan.group as i64) << 32 | scan.start as i64;
    }
    sqlite::SQLITE_OK
}
