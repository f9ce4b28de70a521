//! Requests that are malformed, too large or too slow.

use serde_json::json;

use crate::client::{Stream, execute, raw, step, step_if, text_of};
use crate::common::{Server, seeded};

const POST: &str = "POST /v2/pipeline HTTP/1.1\r\nConnection: close\r\n";

#[test]
fn a_malformed_body_is_refused_with_its_cause() {
    let server = Server::start();
    let nested = r#"{"type":"not","cond":"#.repeat(100_000);
    let nested =
        format!(r#"{{"requests":[{{"type":"batch","batch":{{"steps":[{{"condition":{nested}"#);
    for (body, cause) in [
        ("", "EOF"),
        ("{}", "missing field `requests`"),
        (
            r#"{"requests":[{"type":"exec"}]}"#,
            "unknown variant `exec`",
        ),
        (r#"{"requests":[]} {}"#, "trailing characters"),
        (&nested, "recursion limit"),
    ] {
        let reply = Stream::new(&server).post("/v2/pipeline", body);
        assert_eq!(reply.status(), 400, "{cause}");
        let text = text_of(reply);
        assert!(
            text.contains(cause) && text.contains("PROTOCOL_ERROR"),
            "{text}"
        );
    }
}

#[test]
fn a_body_as_an_editor_saves_it_is_accepted() {
    let server = Server::start();
    let body = "\u{feff}{\r\n \"new\": [[{}]],\r\n \"requests\": [{\"type\": \"close\"}]\r\n}\r\n";
    assert_eq!(
        Stream::new(&server).post("/v2/pipeline", body).status(),
        200
    );
}

#[test]
fn a_large_body_is_refused_before_it_arrives() {
    let server = Server::with(&["--max-message", "64KiB"]);
    let announced = raw(
        &server,
        &format!("{POST}Content-Length: 999999999999\r\n\r\n"),
    );
    let chunk = format!("1000\r\n{}\r\n", " ".repeat(0x1000));
    let chunked = raw(
        &server,
        &format!(
            "{POST}Transfer-Encoding: chunked\r\n\r\n{}",
            chunk.repeat(17)
        ),
    );
    for reply in [announced, chunked] {
        assert!(
            reply.starts_with("HTTP/1.1 413") && reply.contains("--max-message"),
            "{reply}"
        );
    }
    let sent_whole = Stream::new(&server).post("/v2/pipeline", &" ".repeat(20 << 20));
    assert_eq!(sent_whole.status(), 413);
}

#[test]
fn a_silent_client_is_disconnected() {
    let server = Server::with(&["--http-timeout", "200ms"]);
    let half_a_body = raw(&server, &format!("{POST}Content-Length: 10\r\n\r\n{{"));
    assert!(half_a_body.starts_with("HTTP/1.1 408") && half_a_body.contains("--http-timeout"));
    assert!(raw(&server, "GET /health HTTP/1.1\r\n\r\n").ends_with("ok\n"));
    assert_eq!(raw(&Server::with(&["--login-timeout", "200ms"]), POST), "");
}

#[test]
fn damaged_requests_get_json_and_the_server_goes_on() {
    let (server, mut random) = (Server::start(), seeded());
    let named = json!([{"name": "é", "value": {"type": "blob", "base64": "AA"}}]);
    let sound = json!({"requests": [
        execute("SELECT 1"),
        {"type": "store_sql", "sql_id": 1, "sql": "SELECT :é"},
        {"type": "execute", "stmt": {"sql_id": 1, "named_args": named}},
        {"type": "batch", "batch": {"steps": [step("BEGIN"), step_if("ok", 0, "END")]}},
        {"type": "describe", "sql": "SELECT ?"},
    ]});
    let sound: Vec<char> = sound.to_string().chars().collect();
    for _ in 0..500 {
        let mut body = sound.clone();
        for _ in 0..random.usize(1..3) {
            body[random.usize(..sound.len())] = sound[random.usize(..sound.len())];
        }
        let body: String = body.into_iter().collect();
        let reply = text_of(Stream::new(&server).post("/v3/pipeline", &body));
        assert!(
            serde_json::from_str::<serde_json::Value>(&reply).is_ok(),
            "{body}: {reply}"
        );
    }
}
