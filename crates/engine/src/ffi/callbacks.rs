//! The hooks and SQL functions that every connection gets.

use std::ffi::{CStr, c_char, c_int, c_void};

use libsqlite3_sys as sqlite;

use super::allocator;
use super::{Context, optional_text};
use crate::authorizer::Verdict;

/// How many of SQLite's instructions run between two checks for a cancel or a timeout.
const PROGRESS_INTERVAL: c_int = 100;

type Function =
    unsafe extern "C" fn(*mut sqlite::sqlite3_context, c_int, *mut *mut sqlite::sqlite3_value);

const ANYWHERE: c_int = sqlite::SQLITE_INNOCUOUS;
/// Other SQLites lack the function, so no stored definition may call it.
const NOT_STORED: c_int = sqlite::SQLITE_DIRECTONLY;

/// The functions whose results a replay repeats. The first two give what SQLite's own do. The others are behind
/// PostgreSQL's `now()` and `clock_timestamp()`, and give seconds since 1970.
const FUNCTIONS: [(&CStr, c_int, c_int, Function); 4] = [
    (c"random", 0, ANYWHERE, random),
    (c"randomblob", 1, ANYWHERE, random_blob),
    (
        c"pg_now",
        0,
        NOT_STORED | sqlite::SQLITE_DETERMINISTIC,
        time::<true>,
    ),
    (c"pg_clock", 0, NOT_STORED, time::<false>),
];

/// # Safety
/// `db` is open, and `context` outlives it.
pub(super) unsafe fn install(db: *mut sqlite::sqlite3, context: *mut Context) -> c_int {
    let context = context.cast();
    // SAFETY: as the caller promises.
    unsafe {
        sqlite::sqlite3_progress_handler(db, PROGRESS_INTERVAL, Some(progress), context);
        let mut code = sqlite::sqlite3_set_authorizer(db, Some(authorize), context);
        for (name, arguments, flags, function) in FUNCTIONS {
            let flags = flags | sqlite::SQLITE_UTF8;
            let (name, function) = (name.as_ptr(), Some(function));
            code |= sqlite::sqlite3_create_function_v2(
                db, name, arguments, flags, context, function, None, None, None,
            );
        }
        code
    }
}

unsafe extern "C" fn progress(context: *mut c_void) -> c_int {
    // SAFETY: this is the context that `install` gave, and nothing else refers to it during a call.
    let context = unsafe { &mut *context.cast::<Context>() };
    // An aggregate such as `group_concat` would keep the failure to itself until its input ends.
    if allocator::was_refused() && !context.view.has_committed() {
        return context.fail(allocator::refusal(context.view.limits()), 1);
    }
    match context.progress.check(&mut context.view) {
        // `integrity_check` takes a page that it was refused for a damaged one, and goes on.
        Ok(()) => (context.failure.is_some() && !context.view.has_committed()).into(),
        Err(error) => context.fail(error, 1),
    }
}

unsafe extern "C" fn authorize(
    context: *mut c_void,
    action: c_int,
    first: *const c_char,
    second: *const c_char,
    schema: *const c_char,
    _trigger: *const c_char,
) -> c_int {
    // SAFETY: as in `progress`.
    let context = unsafe { &mut *context.cast::<Context>() };
    // SAFETY: a read names its table.
    let is_plain_read = action == sqlite::SQLITE_READ
        && unsafe { sqlite::sqlite3_strnicmp(first, c"pragma_".as_ptr(), 7) } != 0;
    if context.is_trusted || is_plain_read || action == sqlite::SQLITE_SELECT {
        return sqlite::SQLITE_OK;
    }
    // SAFETY: each is null or a C string, for the length of this call.
    let texts = [first, second, schema].map(|text| unsafe { optional_text(text) });
    let arguments = texts.each_ref().map(Option::as_deref);
    match context
        .authorizer
        .authorize(action, arguments, context.view.is_vacuuming)
    {
        Verdict::Allow => sqlite::SQLITE_OK,
        Verdict::AllowWithoutPageCheck => {
            context.view.invalidate_read_set();
            sqlite::SQLITE_OK
        }
        Verdict::AllowSchemaEdit => {
            context.has_edited_schema = true;
            context.authorizer.edits_schema = true;
            sqlite::SQLITE_OK
        }
        Verdict::Ignore => sqlite::SQLITE_IGNORE,
        Verdict::Refuse(error) => context.fail(error, sqlite::SQLITE_DENY),
    }
}

/// # Safety
/// `call` is a call of one of [`FUNCTIONS`].
unsafe fn draw_random(call: *mut sqlite::sqlite3_context, buffer: &mut [u8]) {
    // SAFETY: its user data is the context that `install` gave.
    let context = unsafe { &mut *sqlite::sqlite3_user_data(call).cast::<Context>() };
    // This generator is as unpredictable as SQLite's, which is behind a global mutex.
    context
        .inputs
        .random
        .draw(buffer, |buffer| rand::fill(buffer));
}

unsafe extern "C" fn time<const STOPS_CLOCK: bool>(
    call: *mut sqlite::sqlite3_context,
    _: c_int,
    _: *mut *mut sqlite::sqlite3_value,
) {
    // SAFETY: SQLite passes the call in progress, whose user data is the context that `install` gave.
    unsafe {
        let inputs = &mut (*sqlite::sqlite3_user_data(call).cast::<Context>()).inputs;
        let millis = if STOPS_CLOCK {
            inputs.stop_clock()
        } else {
            inputs.running_time()
        };
        sqlite::sqlite3_result_double(call, millis as f64 / 1000.0);
    }
}

unsafe extern "C" fn random(
    call: *mut sqlite::sqlite3_context,
    _: c_int,
    _: *mut *mut sqlite::sqlite3_value,
) {
    let mut bytes = [0; 8];
    // SAFETY: SQLite passes the call in progress.
    unsafe {
        draw_random(call, &mut bytes);
        // The result is never the lowest integer, on which `abs()` fails.
        sqlite::sqlite3_result_int64(call, i64::from_le_bytes(bytes).max(-i64::MAX));
    }
}

unsafe extern "C" fn random_blob(
    call: *mut sqlite::sqlite3_context,
    _: c_int,
    arguments: *mut *mut sqlite::sqlite3_value,
) {
    // SAFETY: SQLite passes the call in progress and its one argument, and takes over the blob.
    unsafe {
        let length = sqlite::sqlite3_value_int64(*arguments).max(1);
        let db = sqlite::sqlite3_context_db_handle(call);
        if length > sqlite::sqlite3_limit(db, sqlite::SQLITE_LIMIT_LENGTH, -1).into() {
            return sqlite::sqlite3_result_error_toobig(call);
        }
        let blob = sqlite::sqlite3_malloc64(length as u64);
        if blob.is_null() {
            return sqlite::sqlite3_result_error_nomem(call);
        }
        draw_random(
            call,
            std::slice::from_raw_parts_mut(blob.cast(), length as usize),
        );
        sqlite::sqlite3_result_blob64(call, blob, length as u64, Some(sqlite::sqlite3_free));
    }
}
