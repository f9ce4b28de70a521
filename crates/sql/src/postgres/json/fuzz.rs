//! JSON's text, and SQLite's binary form of it.

use dolerite_fuzzkit::{Check, seeds};
use serde_json::value::RawValue;

use super::document::Json;
use super::edit::{self, Change};
use super::{blob, jsonb, normalised, stored, text_of, write_key};
use crate::Code;

pub const DOCUMENTS: Check = Check {
    holds: documents,
    seeds: || {
        seeds([
            "1.10",
            " -12345678901234567890123e-2 ",
            r#"{"b": [1, 2.50, {"a": null}], "aa": "\u00e9\"\\", "b": [true, false]}"#,
            r#"[[], {}, "\ud83d\ude00", -0, 1E+2, {"0": ["]"]}]"#,
        ])
    },
};

pub const BLOBS: Check = Check {
    holds: |input| blob::to_text(input).is_some_and(|text| Json::parse(&text).is_ok()),
    seeds: || seeds([&b"\x7c\x17a\x4b\x131\x01\x00"[..], b"\xc7\x02hi"]),
};

fn documents(input: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(input) else {
        return false;
    };
    let is_valid = serde_json::from_str::<&RawValue>(text).is_ok();
    let json = match Json::parse(text) {
        Ok(json) => json,
        Err(error) => {
            assert!(!is_valid || error.code() == Code::TooComplex);
            return false;
        }
    };
    assert!(is_valid);
    assert_eq!(text_of(stored(text.to_owned()).as_value()).unwrap(), text);
    let Some(normal) = normalised(text)
        .ok()
        .filter(|normal| normal.len() < 1 << 16)
    else {
        return false;
    };
    assert_eq!(normalised(&normal).unwrap(), normal);
    let (mut key, mut normal_key) = (Vec::new(), Vec::new());
    if write_key(text, &mut key).is_ok() {
        write_key(&normal, &mut normal_key).unwrap();
        assert_eq!(key, normal_key);
    }
    let normal = Json::parse(&normal).unwrap();
    assert_ne!(jsonb::contains(normal, json), Ok(false));
    let path = ["-1".into(), "0".into()];
    let changes = [Change::Delete, Change::Set(json), Change::InsertAfter(json)];
    let changed = changes.map(|change| edit::change(json, &path, change));
    for text in changed
        .into_iter()
        .flatten()
        .chain([edit::concatenate(json, normal)])
    {
        serde_json::from_str::<&RawValue>(&text).unwrap();
    }
    true
}
