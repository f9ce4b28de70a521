//! Lets SQLite call the functions of the `sql` crate.

use std::ffi::{CString, c_int, c_void};
use std::{ptr, slice};

use dolerite_sql::{Aggregate, Body, Datum, Function, Value};
use libsqlite3_sys::{self as sqlite, sqlite3_context, sqlite3_value};

use super::CURRENT;

/// Calls with no more arguments than this allocate nothing.
const USUAL_ARGUMENTS: usize = 6;

/// What SQLite keeps for one group of an aggregate. Its zeroed memory is `None`.
type State = Option<Box<Box<dyn Aggregate>>>;

/// # Safety
/// `db` is open.
pub(super) unsafe fn install(db: *mut sqlite::sqlite3, function: &'static Function) -> c_int {
    let name = CString::new(function.name).expect("a function's name has no NUL");
    let (name, arity) = (name.as_ptr(), function.arity.map_or(-1, c_int::from));
    let flags = sqlite::SQLITE_UTF8 | sqlite::SQLITE_DETERMINISTIC | sqlite::SQLITE_DIRECTONLY;
    let body = ptr::from_ref(&function.body).cast_mut().cast();
    // SAFETY: SQLite copies the name, and the body is static and only read.
    unsafe {
        match function.body {
            Body::Aggregate(_) => sqlite::sqlite3_create_window_function(
                db,
                name,
                arity,
                flags,
                body,
                Some(add),
                Some(finish),
                Some(current),
                Some(remove),
                None,
            ),
            Body::Collation(_) => sqlite::sqlite3_create_collation_v2(
                db,
                name,
                sqlite::SQLITE_UTF8,
                body,
                Some(collate),
                None,
            ),
            _ => sqlite::sqlite3_create_function_v2(
                db,
                name,
                arity,
                flags,
                body,
                Some(scalar),
                None,
                None,
                None,
            ),
        }
    }
}

unsafe extern "C" fn scalar(
    call: *mut sqlite3_context,
    count: c_int,
    list: *mut *mut sqlite3_value,
) {
    // SAFETY: SQLite passes the call in progress and its arguments.
    unsafe {
        let result = with_arguments(count, list, |arguments| match body(call) {
            Body::Strict(_) if arguments.contains(&Value::Null) => Ok(Datum::Null),
            Body::Strict(run) | Body::Scalar(run) => run(arguments),
            Body::Aggregate(_) | Body::Collation(_) => {
                unreachable!("each is installed as what it is")
            }
        });
        answer(call, result);
    }
}

unsafe extern "C" fn collate(
    body: *mut c_void,
    length: c_int,
    text: *const c_void,
    other_length: c_int,
    other: *const c_void,
) -> c_int {
    // SAFETY: SQLite passes the body that `install` gave it, and two texts with their lengths.
    unsafe {
        let bytes = |start: *const c_void, length: c_int| match length {
            0 => &[][..],
            _ => slice::from_raw_parts(start.cast(), length as usize),
        };
        let Body::Collation(compare) = *body.cast::<Body>() else {
            unreachable!("only a collation is installed as one");
        };
        compare(bytes(text, length), bytes(other, other_length)) as c_int
    }
}

unsafe extern "C" fn add(call: *mut sqlite3_context, count: c_int, list: *mut *mut sqlite3_value) {
    // SAFETY: as in `scalar`.
    unsafe {
        update(call, |state| {
            with_arguments(count, list, |row| state.add(row))
        })
    }
}

unsafe extern "C" fn remove(
    call: *mut sqlite3_context,
    count: c_int,
    list: *mut *mut sqlite3_value,
) {
    // SAFETY: as in `scalar`.
    unsafe {
        update(call, |state| {
            with_arguments(count, list, |row| state.remove(row))
        })
    }
}

unsafe extern "C" fn current(call: *mut sqlite3_context) {
    // SAFETY: as in `scalar`.
    unsafe {
        update(call, |state| {
            answer(call, state.result());
            Ok(())
        });
    }
}

/// SQLite calls this once for each group, even if the statement fails.
unsafe extern "C" fn finish(call: *mut sqlite3_context) {
    // SAFETY: as in `scalar`. The state is null or was made by `update`.
    unsafe {
        current(call);
        let state = sqlite::sqlite3_aggregate_context(call, 0).cast::<State>();
        drop(state.as_mut().and_then(Option::take));
    }
}

/// # Safety
/// `call` is a call in progress of an aggregate that [`install`] gave.
unsafe fn update(
    call: *mut sqlite3_context,
    change: impl FnOnce(&mut dyn Aggregate) -> dolerite_sql::Result<()>,
) {
    // SAFETY: SQLite gives the same aligned memory for each call of a group, zeroed at first.
    unsafe {
        let state = sqlite::sqlite3_aggregate_context(call, size_of::<State>() as c_int);
        let (Some(state), Body::Aggregate(new)) = (state.cast::<State>().as_mut(), body(call))
        else {
            return sqlite::sqlite3_result_error_nomem(call);
        };
        if let Err(error) = change(&mut ***state.get_or_insert_with(|| Box::new(new()))) {
            answer(call, Err(error));
        }
    }
}

/// # Safety
/// `call` is a call in progress of a function that [`install`] gave.
unsafe fn body(call: *mut sqlite3_context) -> Body {
    // SAFETY: that function's user data is its body.
    unsafe { *sqlite::sqlite3_user_data(call).cast::<Body>() }
}

/// # Safety
/// `list` has `count` arguments of a call in progress.
pub(super) unsafe fn with_arguments<T>(
    count: c_int,
    list: *mut *mut sqlite3_value,
    run: impl FnOnce(&[Value<'_>]) -> T,
) -> T {
    let count = count as usize;
    // SAFETY: as the caller promises.
    let argument = |index| unsafe { read(*list.add(index)) };
    if count > USUAL_ARGUMENTS {
        return run(&Vec::from_iter((0..count).map(argument)));
    }
    let mut arguments = [Value::Null; USUAL_ARGUMENTS];
    (0..count).for_each(|index| arguments[index] = argument(index));
    run(&arguments[..count])
}

/// # Safety
/// `value` is an argument of a call that outlasts the result.
pub(super) unsafe fn read<'a>(value: *mut sqlite3_value) -> Value<'a> {
    // SAFETY: as the caller promises. SQLite wants the length to be asked for after the bytes.
    unsafe {
        let bytes = |start: *const u8| match start.is_null() {
            true => &[][..],
            false => slice::from_raw_parts(start, sqlite::sqlite3_value_bytes(value) as usize),
        };
        match sqlite::sqlite3_value_type(value) {
            sqlite::SQLITE_INTEGER => Value::Integer(sqlite::sqlite3_value_int64(value)),
            sqlite::SQLITE_FLOAT => Value::Real(sqlite::sqlite3_value_double(value)),
            sqlite::SQLITE_TEXT => Value::Text(bytes(sqlite::sqlite3_value_text(value))),
            sqlite::SQLITE_BLOB => Value::Blob(bytes(sqlite::sqlite3_value_blob(value).cast())),
            _ => Value::Null,
        }
    }
}

/// # Safety
/// `call` is a call in progress, inside `Handle::enter`.
pub(super) unsafe fn answer(call: *mut sqlite3_context, result: dolerite_sql::Result<Datum>) {
    // SAFETY: as the caller promises.
    unsafe {
        match result {
            Ok(datum) => answer_with(call, datum.as_value()),
            Err(error) => {
                let code = (*CURRENT.get()).fail(error.into(), sqlite::SQLITE_ERROR);
                sqlite::sqlite3_result_error_code(call, code);
            }
        }
    }
}

/// # Safety
/// `call` is a call in progress.
pub(super) unsafe fn answer_with(call: *mut sqlite3_context, value: Value<'_>) {
    let (copy, utf8) = (sqlite::SQLITE_TRANSIENT(), sqlite::SQLITE_UTF8 as u8);
    // SAFETY: as the caller promises. SQLite copies the bytes.
    unsafe {
        match value {
            Value::Null => sqlite::sqlite3_result_null(call),
            Value::Integer(integer) => sqlite::sqlite3_result_int64(call, integer),
            Value::Real(real) => sqlite::sqlite3_result_double(call, real),
            Value::Text(text) => {
                let (start, length) = (text.as_ptr().cast(), text.len() as u64);
                sqlite::sqlite3_result_text64(call, start, length, copy, utf8);
            }
            Value::Blob(blob) => {
                sqlite::sqlite3_result_blob64(call, blob.as_ptr().cast(), blob.len() as u64, copy);
            }
        }
    }
}
