//! Parameters and results in text and in binary. An input is a type, a format, and a value's bytes.

use dolerite_fuzzkit::Check;
use dolerite_node::{Value, Values};
use dolerite_sql::postgres::{Type, Zone};

use crate::postgres::codec::{Decoder, Format, encode, fits};

const FORMATS: [Format; 2] = [Format::Text, Format::Binary];

pub const VALUES: Check = Check {
    holds: values,
    seeds,
};

fn kinds() -> impl Iterator<Item = Type> + Clone {
    use Type::*;
    let elements = [Bool, Int4, Float8, Numeric, Text, Bytea, TimestampTz, Jsonb];
    // Only the catalog makes values of these types, and some are sent only as text.
    let scalars = Type::scalars()
        .filter(|kind| !kind.is_reference() && !matches!(kind, Int2Vector | OidVector));
    scalars.chain(elements.map(Type::array))
}

fn seeds() -> Vec<Vec<u8>> {
    use Type::*;
    let texts = [
        (Bool, " yes"),
        (Int2, "-32768"),
        (Int4, "+7"),
        (Int8, "9223372036854775807"),
        (Float4, "0.5"),
        (Float8, "-1.25e-300"),
        (Float8, "Infinity"),
        (Numeric, "-12345.678"),
        (Numeric, "1e20"),
        (Text, "é"),
        (Bytea, r"\x00ff"),
        (Bytea, r"a\\b\001"),
        (Date, "2026-01-31"),
        (Date, "infinity"),
        (Timestamp, "9999-12-31T23:59:59.999999"),
        (TimestampTz, "0001-01-01 12:00:00.25+01:30"),
        (Uuid, "A0EEBC999C0B4EF8BB6D6BB9BD380A11"),
        (Jsonb, "{}"),
        (Json, "1.10"),
        (Int4.array(), "[0:2]={1,NULL,-3}"),
        (Numeric.array(), "{1.50}"),
        (Text.array(), r#"{a,"b \"c"}"#),
        (TimestampTz.array(), "{2026-01-31T12:00+01}"),
    ];
    let both = |(kind, text): (Type, &str)| {
        let place = kinds().position(|one| one == kind).unwrap() as u8;
        let value = decode(Decoder::Named(kind), text.as_bytes(), Format::Text).unwrap();
        let mut binary = vec![place, 1];
        encode(
            value.get(0),
            Some(kind),
            Format::Binary,
            &Zone::default(),
            &mut binary,
        )
        .unwrap();
        [[&[place, 0], text.as_bytes()].concat(), binary]
    };
    texts.into_iter().flat_map(both).collect()
}

fn values(input: &[u8]) -> bool {
    let [kind, format, bytes @ ..] = input else {
        return false;
    };
    let kind = kinds().cycle().nth(usize::from(*kind)).unwrap();
    let format = FORMATS[usize::from(format % 2)];
    let others = [Decoder::Untyped, Decoder::Inferred(kind), Decoder::Digits];
    let mut stored: Vec<_> = (others.iter())
        .filter_map(|&decoder| decode(decoder, bytes, format))
        .collect();
    if let Some(&word) = bytes.first_chunk() {
        let real = Some(f64::from_be_bytes(word)).filter(|real| !real.is_nan());
        stored.extend(real.map(|real| Values::from_iter([Value::Real(real)])));
        stored.push(Values::from_iter([Value::Integer(i64::from_be_bytes(
            word,
        ))]));
    }
    for values in &stored {
        formats_agree(values.get(0), kind);
    }
    let named = decode(Decoder::Named(kind), bytes, format);
    // SQLite keeps a `float4`'s text as a double, which may have more digits.
    if let Some(named) = named.as_ref().filter(|_| kind != Type::Float4) {
        let again = formats_agree(named.get(0), kind).expect("a value fits its own type");
        assert_same(again.get(0), named.get(0));
    }
    named.is_some()
}

fn decode(decoder: Decoder, bytes: &[u8], format: Format) -> Option<Values> {
    let mut values = Values::new();
    let is_valid = decoder
        .push(bytes, format, &Zone::default(), &mut values)
        .is_ok();
    assert_eq!(values.len(), usize::from(is_valid));
    is_valid.then_some(values)
}

/// A client that sends back what it was sent means the same value in either format. Returns that.
fn formats_agree(value: Value<'_>, kind: Type) -> Option<Values> {
    let [text, binary] = FORMATS.map(|format| {
        let mut sent = Vec::new();
        let is_sent = encode(value, Some(kind), format, &Zone::default(), &mut sent).is_some();
        assert_eq!(is_sent, fits(value, kind), "{value:?} as {kind}");
        let refused = || panic!("{value:?} is sent as {}", sent.escape_ascii());
        is_sent.then(|| decode(Decoder::Named(kind), &sent, format).unwrap_or_else(refused))
    });
    let (text, binary) = text.zip(binary)?;
    if kind != Type::Float4 {
        assert_same(text.get(0), binary.get(0));
    }
    Some(text)
}

/// Whether two values are equal as SQLite compares them.
fn assert_same(one: Value<'_>, other: Value<'_>) {
    match (one, other) {
        (Value::Integer(integer), Value::Real(real))
        | (Value::Real(real), Value::Integer(integer)) => {
            assert_eq!((real as i128, real.fract()), (integer.into(), 0.0));
        }
        _ => assert_eq!(one, other),
    }
}
