//! The text of arrays.

use dolerite_fuzzkit::{Check, seeds};

use super::{Array, Builder};

pub const ARRAYS: Check = Check {
    holds,
    seeds: || {
        seeds([
            "{}",
            "{1,2,NULL}",
            r#" { a b , "NULL", \"é\ , "", "\\{,}" } "#,
            "[0:1]={x,y}",
        ])
    },
};

/// The canonical text has the same elements and bounds, and is its own canonical text.
fn holds(input: &[u8]) -> bool {
    let Some(array) = (str::from_utf8(input).ok()).and_then(|text| Array::parse(text).ok()) else {
        return false;
    };
    assert_eq!(array.elements().count(), array.length());
    let write = |array: Array<'_>| Builder::from_iter(array.elements()).finish_from(array.lower());
    let canonical = write(array);
    let again = Array::parse(&canonical).unwrap();
    assert!(again.elements().eq(array.elements()));
    assert_eq!((again.lower(), &write(again)), (array.lower(), &canonical));
    true
}
