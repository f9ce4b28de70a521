//! Values and parameters arrive as they were sent.

use serde_json::{Value, json};

use crate::client::{Stream, assert_mentions, brief, execute, text_of};
use crate::common::{Server, seeded};

fn with(sql: &str, args: Value, named_args: Value) -> Value {
    json!({"type": "execute", "stmt": {"sql": sql, "args": args, "named_args": named_args}})
}

fn integer(value: i64) -> Value {
    json!({"type": "integer", "value": value.to_string()})
}

fn first_row(result: &Value) -> &Value {
    &result["response"]["result"]["rows"][0]
}

#[test]
fn every_kind_of_value_comes_back_the_same() {
    let values = json!([
        integer(9_007_199_254_740_993), integer(i64::MIN), integer(i64::MAX),
        {"type": "null"},
        {"type": "float", "value": 0.1}, {"type": "float", "value": 5e-324},
        {"type": "text", "value": "AP9B"}, {"type": "text", "value": ""},
        {"type": "text", "value": "a\0\"\\\n\u{1f600}"},
        {"type": "blob", "base64": "AP9B"}, {"type": "blob", "base64": ""},
        {"type": "blob", "base64": "AA"},
    ]);
    let server = Server::start();
    let sql = format!("SELECT {}", ["?"; 12].join(", "));
    let result = Stream::new(&server).one(with(&sql, values.clone(), Value::Null));
    assert_eq!(*first_row(&result), values);
}

#[test]
fn a_value_keeps_the_type_that_the_client_named() {
    let server = Server::start();
    let args = json!([{"type": "float", "value": 1}, {"type": "blob", "base64": "AA=="}]);
    let request = with("SELECT ?1, typeof(?1), hex(?2)", args, Value::Null);
    assert_eq!(brief(&Stream::new(&server).one(request)), "1.0|real|00");
}

/// By their text, since the JSON library of these tests rounds loosely and has no infinity.
#[test]
fn floats_keep_every_bit_and_infinity_is_a_number() {
    let (server, mut random) = (Server::start(), seeded());
    let reals = (0..500)
        .map(|_| f64::from_bits(random.u64(..)))
        .filter(|real| !real.is_nan());
    let reals: Vec<f64> = reals
        .chain([f64::INFINITY, f64::NEG_INFINITY, -0.0])
        .collect();
    let argument = |real| format!(r#"{{"type":"float","value":{real:e}}}"#).replace("inf", "2e400");
    let args: Vec<String> = reals.iter().map(argument).collect();
    let sql = format!("SELECT {}", vec!["?"; reals.len()].join(","));
    let stmt = format!(r#"{{"sql":"{sql}","args":[{}]}}"#, args.join(","));
    let body = format!(r#"{{"requests":[{{"type":"execute","stmt":{stmt}}}]}}"#);
    let reply = text_of(Stream::new(&server).post("/v2/pipeline", &body));

    serde_json::from_str::<&serde_json::value::RawValue>(&reply).expect("valid JSON");
    let bits = |rest: &str| {
        rest[..rest.find('}').unwrap()]
            .parse::<f64>()
            .unwrap()
            .to_bits()
    };
    let returned: Vec<u64> = reply
        .split(r#""float","value":"#)
        .skip(1)
        .map(bits)
        .collect();
    assert_eq!(
        returned,
        reals.iter().map(|real| real.to_bits()).collect::<Vec<_>>()
    );
}

#[test]
fn null_is_not_a_zero_value() {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    stream.set_up("CREATE TABLE z(ok BOOLEAN, day DATE); INSERT INTO z DEFAULT VALUES");
    let result = stream.one(execute("SELECT *, 2e400 - 2e400 AS nan FROM z"));
    assert_eq!(*first_row(&result), json!(vec![json!({"type": "null"}); 3]));
    let columns = json!([
        {"name": "ok", "decltype": "BOOLEAN"}, {"name": "day", "decltype": "DATE"},
        {"name": "nan", "decltype": null},
    ]);
    assert_eq!(result["response"]["result"]["cols"], columns);
}

#[test]
fn text_that_is_not_utf8_is_an_error_naming_its_column() {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    stream.set_up("CREATE TABLE t(note)");
    let read = stream.one(execute("SELECT 1, CAST(x'ff' AS TEXT) AS note"));
    assert_mentions(&read["error"], "column \"note\"");
    assert_eq!(read["error"]["advice"], "fix");

    let write = stream.one(execute(
        "INSERT INTO t VALUES (CAST(x'ff' AS TEXT)) RETURNING note",
    ));
    assert_mentions(&write["error"], "took effect");
    assert_eq!(stream.run("SELECT hex(note) FROM t"), "FF");
}

#[test]
fn names_bind_with_or_without_their_prefix_and_none_may_be_left_over() {
    let server = Server::start();
    let mut stream = Stream::new(&server);
    let mut run = |args: Value, named: &[(&str, i64)]| {
        let named = named
            .iter()
            .map(|(name, value)| json!({"name": name, "value": integer(*value)}));
        stream.one(with("SELECT :lo, @hi, $mid, :lo", args, named.collect()))
    };
    assert_eq!(
        brief(&run(json!([]), &[("mid", 2), ("hi", 3), ("lo", 1)])),
        "1|3|2|1"
    );
    assert_eq!(
        brief(&run(json!([integer(7)]), &[("$mid", 2), ("@hi", 3)])),
        "7|3|2|7"
    );
    assert_mentions(&run(json!([]), &[("mid", 2), ("hi", 3)])["error"], ":lo");
    let surplus = [("mid", 2), ("hi", 3), ("lo", 1), ("typo", 0)];
    assert_mentions(&run(json!([]), &surplus)["error"], "typo");
    for count in [0, 2, 4] {
        assert_eq!(
            brief(&run(json!(vec![integer(1); count]), &[])),
            "ARGS_INVALID"
        );
    }
}

#[test]
fn a_value_that_does_not_fit_its_type_is_refused() {
    let server = Server::start();
    for value in [
        r#"{"type":"integer","value":"9223372036854775808"}"#,
        r#"{"type":"integer","value":1.5}"#,
        r#"{"type":"float","value":null}"#,
        r#"{"type":"float","value":"NaN"}"#,
        r#"{"type":"text","value":7}"#,
        r#"{"type":"text","value":"\ud800"}"#,
        r#"{"type":"blob","base64":"!"}"#,
        r#"{"type":"blob"}"#,
    ] {
        let stmt = format!(r#"{{"sql":"SELECT ?","args":[{value}]}}"#);
        let body = format!(r#"{{"requests":[{{"type":"execute","stmt":{stmt}}}]}}"#);
        let reply = text_of(Stream::new(&server).post("/v2/pipeline", &body));
        assert!(reply.contains("parameter 1 is not"), "{value}: {reply}");
    }
}
