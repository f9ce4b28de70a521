//! The properties of the parsers of booleans, numbers, UUIDs and `bytea`, and of the functions on them.

use dolerite_fuzzkit::{Check, random_of, seeds};

use crate::postgres::value::{cast, parse, print};
use crate::postgres::{Type, Zone, decimal};
use crate::{Body, Datum, Value};

fn kinds() -> impl Iterator<Item = Type> + Clone {
    let sized = Type::from_name("numeric", &[12, 4]);
    Type::scalars()
        .filter(|&kind| super::takes(kind))
        .chain([Type::DECIMAL])
        .chain(sized)
}

/// What is read from a text is read again from what is shown for it, and no cast of it panics.
pub const TEXTS: Check = Check {
    holds: |input| {
        let (Ok(text), zone) = (str::from_utf8(input), Zone::default()) else {
            return false;
        };
        let mut is_read = false;
        for kind in kinds().filter(|kind| !kind.is_text()) {
            let Ok(datum) = parse(text, kind, &zone) else {
                continue;
            };
            let show = |datum: &Datum| {
                let mut shown = Vec::new();
                print(datum.as_value(), kind, &zone, &mut shown)
                    .expect("a value fits its own type");
                String::from_utf8(shown).unwrap()
            };
            let shown = show(&datum);
            assert_eq!(show(&parse(&shown, kind, &zone).unwrap()), shown, "{kind}");
            kinds().for_each(|to| drop(cast(datum.as_value(), Some(kind), to, &zone)));
            is_read |= kind != Type::Bytea || text.contains('\\');
        }
        is_read
    },
    seeds: || {
        seeds([
            "-12345.6789",
            "1.5e-7",
            "0x7f_ff",
            " yes",
            r"\x00 ff",
            r"a\\\001",
            "{a0ee-bc99-9c0b4ef8bb6d6bb9bd380a11}",
        ])
    },
};

/// Two decimals, with a space between them, obey the laws of arithmetic. No function panics on any arguments.
pub const ARITHMETIC: Check = Check {
    holds: |input| {
        let (one, other) = input.split_at(input.iter().position(|&byte| byte == b' ').unwrap_or(0));
        let (one, other) = (Value::Text(one), Value::Text(other.trim_ascii()));
        let mut random = random_of(input);
        let odd = [
            one,
            other,
            Value::Integer(i64::MIN),
            Value::Integer(i64::MAX),
            Value::Integer(-3),
            Value::Real(f64::INFINITY),
            Value::Real(5e-324),
            Value::Blob(input),
        ];
        for function in decimal::FUNCTIONS.iter().chain(super::FUNCTIONS) {
            if let Body::Strict(run) | Body::Scalar(run) = function.body {
                let count = function.arity.unwrap_or(3);
                drop(run(&Vec::from_iter(
                    (0..count).map(|_| random.choice(odd).unwrap()),
                )));
            }
        }
        arithmetic_holds(one, other).is_some()
    },
    seeds: || {
        seeds([
            "10.00 3",
            "-0.000001 123456789012345678901234567890.5",
            "9007199254740993.5 1e-30",
            "1e300 0.1",
        ])
    },
};

fn arithmetic_holds(one: Value<'_>, other: Value<'_>) -> Option<()> {
    let call = |name: &str, arguments: &[Value<'_>]| {
        let function = decimal::FUNCTIONS
            .iter()
            .find(|function| function.name.strip_prefix("pg_decimal_") == Some(name));
        match function.unwrap().body {
            Body::Strict(run) => run(arguments).ok(),
            _ => unreachable!(),
        }
    };
    let assert_same = |one: Value<'_>, other: Value<'_>| {
        assert_eq!(call("trim_scale", &[one]), call("trim_scale", &[other]))
    };
    let sum = call("add", &[one, other])?;
    assert_same(call("subtract", &[sum.as_value(), other])?.as_value(), one);
    let (whole, rest) = (call("div", &[one, other])?, call("mod", &[one, other])?);
    let product = call("multiply", &[whole.as_value(), other])?;
    assert_same(
        call("add", &[product.as_value(), rest.as_value()])?.as_value(),
        one,
    );
    for (bound, wrong_side) in [("at_most", "1"), ("at_least", "-1")] {
        let gap = call("subtract", &[call(bound, &[one])?.as_value(), one])?;
        assert_ne!(
            call("sign", &[gap.as_value()])?.as_value().as_str(),
            Some(wrong_side)
        );
    }
    Some(())
}
