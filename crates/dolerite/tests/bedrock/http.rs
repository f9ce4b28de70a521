//! The commands as JSON.

use serde_json::{Value, json};

use crate::client::Client;
use crate::common::Server;

fn post_text(server: &Server, command: &str, body: &str) -> (u16, String) {
    let config = ureq::Agent::config_builder().http_status_as_error(false);
    let agent: ureq::Agent = config.proxy(None).build().into();
    let request = agent.post(format!("http://{}/v1/jobs/{command}", server.http));
    let mut reply = request.content_type("application/json").send(body).unwrap();
    (
        reply.status().as_u16(),
        reply.body_mut().read_to_string().unwrap(),
    )
}

fn post(server: &Server, command: &str, body: Value) -> (u16, Value) {
    let (status, text) = post_text(server, command, &body.to_string());
    (status, serde_json::from_str(&text).unwrap())
}

#[track_caller]
fn ok(server: &Server, command: &str, body: Value) -> Value {
    let (status, reply) = post(server, command, body);
    assert_eq!(status, 200, "{reply}");
    reply
}

#[test]
fn a_family_goes_through_every_command() {
    let server = &Server::start();
    let parent = ok(server, "CreateJob", json!({"name": "12", "data": {"p": 1}}))["jobID"].clone();
    let job = ok(server, "GetJob", json!({"name": "12"}));
    assert!(job["jobID"] == parent && job["name"] == "12" && job["lastRun"].is_null());
    let child =
        json!({"name": "child", "parentJobID": parent, "firstRun": "2020-01-01T02:00:00+02:00"});
    let ids = ok(server, "CreateJobs", json!({"jobs": [child, child]}))["jobIDs"].clone();
    ok(
        server,
        "FinishJob",
        json!({"jobID": parent, "leaseToken": job["leaseToken"]}),
    );

    let jobs = ok(server, "GetJobs", json!({"name": "child", "numResults": 5}))["jobs"].clone();
    assert!(jobs[1]["parentData"]["p"] == 1 && jobs[1]["nextRun"] == "2020-01-01 00:00:00");
    ok(server, "RetryJob", json!({"jobID": ids[0], "delay": 60}));
    ok(server, "FailJob", json!({"jobID": ids[1]}));
    ok(server, "RequeueJobs", json!({"jobIDs": ids}));
    ok(
        server,
        "UpdateJob",
        json!({"jobID": ids[0], "data": {"c": 2}}),
    );
    ok(server, "DeleteJob", json!({"jobID": ids[1]}));
    ok(server, "CancelJob", json!({"jobID": ids[0]}));
    assert_eq!(
        ok(server, "QueryJob", json!({"jobID": parent}))["state"],
        "QUEUED"
    );
    let again = ok(server, "GetJob", json!({"name": "*"}));
    assert_eq!(
        again["cancelledChildJobs"],
        json!([{"jobID": ids[0], "data": {"c": 2}}])
    );

    let (status, error) = post(
        server,
        "FinishJob",
        json!({"jobID": parent, "leaseToken": job["leaseToken"]}),
    );
    assert!(status == 409 && error["code"] == "LEASE_LOST");
    assert_eq!(
        ok(
            server,
            "GetJobs",
            json!({"name": "*", "numResults": 1, "wait": 50})
        ),
        json!({"jobs": []})
    );
    assert_eq!(
        post(server, "GetJob", json!({"name": "*"})).1["code"],
        "NO_JOB_DUE"
    );
}

#[test]
fn data_keeps_every_digit() {
    let server = &Server::start();
    let data = r#"{"big":123456789012345678901234567890,"text":"a\\b\u0000"}"#;
    post_text(
        server,
        "CreateJob",
        &format!("\u{feff}{{\"name\":\"a\",\"data\":{data}}}"),
    );
    assert!(
        post_text(server, "GetJob", r#"{"name":"a"}"#)
            .1
            .contains(data)
    );
}

#[test]
fn mistakes_are_named() {
    let server = &Server::start();
    for (command, body, status, cause) in [
        ("CreateJob", "[1]", 400, "JSON object"),
        ("CreateJob", "{}", 400, "Missing name"),
        (
            "CreateJob",
            r#"{"name":"a","retry_after":"+1 HOUR"}"#,
            400,
            "retry_after",
        ),
        (
            "CreateJob",
            r#"{"name":"a","firstRun":"tomorrow"}"#,
            400,
            "Malformed firstRun",
        ),
        (
            "CreateJob",
            r#"{"name":"a","unique":1}"#,
            400,
            "Malformed unique",
        ),
        ("CreateJob", r#"{"name":["a"]}"#, 400, "Malformed name"),
        (
            "CreateJob",
            r#"{"name":"a","data":[1]}"#,
            400,
            "not a valid JSON Object",
        ),
        (
            "CreateJobs",
            r#"{"jobs":[{"name":"a"},{"name":"b","dta":{}}]}"#,
            400,
            "dta",
        ),
        ("GetJob", r#"{"name":"a","wait":-1}"#, 400, "Malformed wait"),
        (
            "UpdateJob",
            r#"{"jobID":1,"data":"not JSON"}"#,
            400,
            "not a valid JSON Object",
        ),
        ("FinishJob", r#"{"jobID":1}"#, 404, "JOB_NOT_FOUND"),
        ("Enqueue", "{}", 404, "CreateJob"),
    ] {
        let reply = post_text(server, command, body);
        assert!(
            reply.0 == status && reply.1.contains(cause),
            "{body}: {reply:?}"
        );
    }
    Client::new(server).has_none("*");
    let guarded = Server::with(&["--admin-password", "secret"]);
    assert_eq!(post(&guarded, "CreateJob", json!({"name": "a"})).0, 401);
}
