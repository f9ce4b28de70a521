//! Leases, unique jobs, repeats and families, beyond what was recorded.

use serde_json::json;

use crate::client::{Client, OK};
use crate::common::Server;

const LOST: &str = "409 Lease lost";
const LEASED: (&str, &str) = ("retryAfter", "+10 MINUTES");
const UNIQUE: (&str, &str) = ("unique", "true");

fn start() -> (Server, Client) {
    let server = Server::start();
    let client = Client::new(&server);
    (server, client)
}

#[test]
fn a_worker_cannot_end_a_job_that_has_gone_to_another() {
    let (_server, mut client) = start();
    let id = client.create("a", &[LEASED]);
    let first = client.take("a");
    client.make_due(&id);
    let second = client.take("a");
    for verb in ["FinishJob", "RetryJob", "FailJob", "UpdateJob"] {
        assert_eq!(
            client.on(verb, &first, &[("data", "{\"late\":1}")]),
            LOST,
            "{verb}"
        );
    }
    assert_eq!(client.job(&id)["data"], json!({"retryAfterCount": 2}));
    assert_eq!(client.on("RetryJob", &second, &[]), OK);
    assert_eq!(client.on("FinishJob", &second, &[]), LOST);
    // A lease that has run out is good until somebody else takes the job.
    let third = client.take("a");
    client.make_due(&id);
    assert_eq!(client.on("FinishJob", &third, &[]), OK);
}

#[test]
fn a_lease_lasts_its_whole_time_and_survives_a_crash() {
    let (mut server, mut client) = start();
    client.create("a", &[LEASED]);
    let before = client.sql("SELECT strftime('%F %H:%M:%f', 'now', '+10 minutes');");
    let held = client.take("a");
    server.restart();
    let client = &mut Client::new(&server);
    assert!(client.sql("SELECT nextRun FROM jobs;") >= before);
    client.has_none("a");
    assert_eq!(client.on("FinishJob", &held, &[]), OK);
}

#[test]
fn an_id_is_never_used_again() {
    let (_server, mut client) = start();
    let first = client.create("a", &[]);
    client.ok("DeleteJob", &[("jobID", &first)]);
    client.sql("INSERT INTO jobs (name) VALUES ('a');");
    assert_ne!(client.take("a").id, first);
}

#[test]
fn data_sent_to_a_running_unique_job_runs_next() {
    let (_server, mut client) = start();
    for (index, verb) in ["FinishJob", "FailJob", "RetryJob"].into_iter().enumerate() {
        for lease in [&[][..], &[LEASED]] {
            let name = format!("k{index}{}", lease.len());
            let send = |client: &mut Client, data| {
                client.create(&name, &[lease, &[UNIQUE, ("data", data)]].concat())
            };
            let id = send(&mut client, r#"{"v":1,"done":0}"#);
            let held = client.take(&name);
            assert_eq!(send(&mut client, r#"{"v":2}"#), id);
            assert_eq!(send(&mut client, r#"{"w":3}"#), id);
            client.has_none(&name);
            let stale = [("data", r#"{"v":1,"done":1}"#)];
            assert_eq!(client.on("UpdateJob", &held, &stale), OK);
            assert_eq!(client.on(verb, &held, &stale), OK);
            let again = client.take(&name);
            assert_eq!(
                again.job["data"],
                json!({"v": 2, "w": 3, "done": 1}),
                "{name}"
            );
            // What it already has is no reason to run it again.
            send(&mut client, r#"{"v":2}"#);
            assert_eq!(client.on("FinishJob", &again, &[]), OK);
            client.has_none(&name);
        }
    }
    assert_eq!(client.sql("SELECT count(*) FROM jobs;"), "0");
}

#[test]
fn a_queued_unique_job_merges_data_unless_told_not_to() {
    let (_server, mut client) = start();
    let first = [
        UNIQUE,
        ("data", r#"{"a":1,"b":1}"#),
        ("repeat", "DAILY"),
        ("jobPriority", "1000"),
    ];
    let id = client.create("k", &first);
    assert_eq!(
        client.create(
            "k",
            &[UNIQUE, ("data", r#"{"c":1}"#), ("overwrite", "false")]
        ),
        id
    );
    assert_eq!(client.job(&id)["repeat"], "DAILY");
    client.create(
        "k",
        &[UNIQUE, ("data", r#"{"a":null,"d":12345678901234567890}"#)],
    );
    let row = client.sql("SELECT data, repeat, priority FROM jobs;");
    assert_eq!(row, r#"{"b":1,"d":12345678901234567890}||500"#);
    assert_ne!(client.create("k", &[]), id);
}

#[test]
fn a_unique_job_that_has_failed_runs_when_it_is_created_again() {
    let (_server, mut client) = start();
    for (overwrite, data) in [
        ("true", json!({"a": 1, "b": 2})),
        ("false", json!({"a": 1})),
    ] {
        let id = client.create("k", &[UNIQUE, LEASED, ("data", r#"{"a":1}"#)]);
        for _ in 0..10 {
            client.take("k");
            client.make_due(&id);
        }
        client.ok("GetJobs", &[("name", "k"), ("numResults", "1")]);
        assert_eq!(client.job(&id)["state"], "FAILED");
        let again = [UNIQUE, ("overwrite", overwrite), ("data", r#"{"b":2}"#)];
        assert_eq!(client.create("k", &again), id);
        let held = client.take("k");
        assert_eq!(held.job["data"], data);
        assert_eq!(client.on("FailJob", &held, &[]), OK);

        client.create("k", &[UNIQUE, ("firstRun", "2999-01-01 00:00:00")]);
        client.has_none("k");
        client.make_due(&id);
        let held = client.take("k");
        assert_eq!(client.on("FinishJob", &held, &[]), OK);
    }
}

#[test]
fn a_unique_child_that_has_ended_runs_when_it_is_created_again() {
    let (_server, mut client) = start();
    let id = client.create("parent", &[]);
    let child = [UNIQUE, ("parentJobID", &id)];
    for _ in 0..2 {
        let parent = client.take("parent");
        client.create("child", &child);
        client.has_none("child");
        assert_eq!(client.on("FinishJob", &parent, &[]), OK);
        for verb in ["FailJob", "FinishJob"] {
            client.create("child", &child);
            let held = client.take("child");
            assert_eq!(client.on(verb, &held, &[]), OK);
        }
    }
}

#[test]
fn a_unique_job_takes_a_new_priority_without_new_data() {
    let (_server, mut client) = start();
    client.create("k", &[UNIQUE]);
    client.create("k", &[UNIQUE, ("jobPriority", "1000")]);
    assert_eq!(client.sql("SELECT priority FROM jobs;"), "1000");
}

#[test]
fn sql_may_write_a_jobs_time_in_any_usual_form() {
    let (_server, mut client) = start();
    for form in [
        "strftime('%FT%H:%M:%fZ', #)",
        "strftime('%FT%T', #)",
        "datetime(#, '+5 hours') || '+05:00'",
        "datetime(#, '-5 hours') || '-05'",
        "datetime(#) || ' UTC'",
        "unixepoch(#)",
        "unixepoch(#) * 1000",
    ] {
        let [past, future] = ["-1 minute", "+10 minutes"]
            .map(|shift| form.replace('#', &format!("'now', '{shift}'")));
        client.sql(&format!(
            "INSERT INTO jobs (name, nextRun) VALUES ('past', {past}), ('future', {future});"
        ));
        assert_eq!(client.take("*").job["name"], "past", "{form}");
        client.has_none("*");
    }
    client.sql("INSERT INTO jobs (name, nextRun) VALUES ('bad', '2020-13-45T00:00:00Z');");
    client.has_none("*");
    assert_eq!(
        client.sql("SELECT name FROM jobs WHERE state = 'FAILED';"),
        "bad"
    );
}

#[test]
fn a_job_fails_after_ten_leases_unless_it_is_manual() {
    let (_server, mut client) = start();
    for (name, state) in [("automatic", "FAILED"), ("manual/one", "RUNQUEUED")] {
        let id = client.create(name, &[LEASED]);
        for _ in 0..10 {
            client.take(name);
            client.make_due(&id);
        }
        client.ok("GetJobs", &[("name", name), ("numResults", "5")]);
        assert_eq!(client.job(&id)["state"], state);
    }
    let id = client.sql("SELECT jobID FROM jobs WHERE state = 'FAILED';");
    let requeue = [
        ("jobIDs", &*format!("1, {id}")),
        ("name", "again"),
        ("decrementFailures", "1"),
    ];
    client.ok("RequeueJobs", &requeue);
    assert_eq!(
        client.take("again").job["data"],
        json!({"retryAfterCount": 9})
    );
}

#[test]
fn a_leased_schedule_keeps_its_slots() {
    let (_server, mut client) = start();
    let schedule = [
        LEASED,
        ("firstRun", "2020-01-31 03:00:00"),
        ("repeat", "SCHEDULED, +1 DAY"),
    ];
    let id = client.create("a", &schedule);
    client.take("a");
    client.has_none("a");
    client.make_due(&id);
    let held = client.take("a");
    assert_eq!(
        client.on("UpdateJob", &held, &[("data", r#"{"step":1}"#)]),
        OK
    );
    assert_eq!(client.on("FinishJob", &held, &[("data", "{}")]), OK);
    assert_eq!(client.job(&id)["nextRun"], "2020-02-01 03:00:00");
    let held = client.take("a");
    let retry = [
        ("ignoreRepeat", "true"),
        ("nextRun", "2999-01-01"),
        ("name", "b"),
        ("jobPriority", "0"),
    ];
    assert_eq!(client.on("RetryJob", &held, &retry), OK);
    assert_eq!(
        client.sql("SELECT name, priority, nextRun FROM jobs;"),
        "b|0|2999-01-01"
    );
}

#[test]
fn steps_agree_with_sqlites_date_modifiers() {
    let (_server, mut client) = start();
    for start in [
        "2020-01-31 23:59:59",
        "2020-02-29 12:00:00",
        "2021-08-01 00:00:00",
    ] {
        for step in [
            "+1 MONTH",
            "-13 MONTHS",
            "+1 YEAR",
            "+999 HOURS",
            "-5 SECONDS",
            "WEEKDAY 0",
            "START OF YEAR",
        ] {
            let repeat = format!("SCHEDULED, {step}");
            let id = client.create(step, &[("firstRun", start), ("repeat", &repeat)]);
            let held = client.take(step);
            client.on("FinishJob", &held, &[]);
            let expected = client.sql(&format!("SELECT datetime('{start}', '{step}');"));
            assert_eq!(client.job(&id)["nextRun"], expected, "{start} {step}");
            client.ok("DeleteJob", &[("jobID", &id)]);
        }
    }
}

#[test]
fn a_failed_child_holds_its_parent_until_it_is_cancelled() {
    let (_server, mut client) = start();
    client.create("parent", &[]);
    let parent = client.take("parent");
    client.create("child", &[("parentJobID", &parent.id), UNIQUE]);
    client.has_none("child");
    client.on("FinishJob", &parent, &[]);
    let child = client.take("child");
    assert_eq!(client.on("FailJob", &child, &[("data", "not JSON")]), OK);
    client.has_none("parent");

    client.create("other", &[]);
    let other = client.take("other");
    let reply = client.call(
        "CreateJob",
        &[("name", "child"), ("parentJobID", &other.id), UNIQUE],
    );
    assert!(reply.status.ends_with("tied to a different parent"));

    client.ok("RequeueJobs", &[("jobIDs", &parent.id)]);
    let parent = client.take("parent");
    assert_eq!(
        client.on("FinishJob", &parent, &[]),
        "405 Failed to delete a job with outstanding children"
    );
    client.ok("CancelJob", &[("jobID", &child.id)]);
    client.has_none("parent");
    assert_eq!(client.on("FinishJob", &parent, &[]), OK);
    assert_eq!(client.sql("SELECT name FROM jobs;"), "other");
}

#[test]
fn bad_parameters_are_named_and_change_nothing() {
    let (_server, mut client) = start();
    client.create("a", &[]);
    let held = client.take("a");
    for (verb, header, status) in [
        (
            "RetryJob",
            ("delay", "-1"),
            "402 Must specify a non-negative delay when retrying",
        ),
        ("RetryJob", ("delay", "100000000"), "402 Malformed delay"),
        ("RetryJob", ("delay", "soon"), "402 Malformed delay"),
        (
            "RetryJob",
            ("jobPriority", "1"),
            "402 Invalid priority value",
        ),
        (
            "FinishJob",
            ("data", "{broken"),
            "402 Data is not a valid JSON Object",
        ),
        ("FinishJob", ("timeout", "0"), "555 Timeout"),
        ("RequeueJobs", ("jobIDs", "1,x"), "402 Malformed jobIDs"),
    ] {
        assert_eq!(client.on(verb, &held, &[header]), status);
    }
    assert_eq!(client.job(&held.id)["state"], "RUNNING");
}

#[test]
fn many_jobs_are_taken_only_up_to_the_size_of_a_message() {
    let server = Server::with(&["--max-message", "64KiB"]);
    let client = &mut Client::new(&server);
    let data = json!({"padding": "x".repeat(40_000)}).to_string();
    for _ in 0..3 {
        client.create("a", &[("data", &data)]);
    }
    let reply = client.ok("GetJobs", &[("name", "a"), ("numResults", "9999999999")]);
    assert_eq!(reply.json()["jobs"].as_array().unwrap().len(), 2);
    client.take("a");
}

#[test]
fn a_deletion_sent_to_a_running_unique_job_outlasts_its_workers_data() {
    let (_server, mut client) = start();
    let send =
        |client: &mut Client, data| client.create("u", &[("unique", "true"), ("data", data)]);
    let id = send(&mut client, r#"{"b":1}"#);
    let held = client.take("u");
    send(&mut client, r#"{"a":1}"#);
    send(&mut client, r#"{"b":null}"#);
    client.on("FinishJob", &held, &[("data", r#"{"b":1}"#)]);
    assert_eq!(client.job(&id)["data"], serde_json::json!({"a": 1}));
}

#[test]
fn a_stale_lease_a_bad_time_and_a_huge_request_are_refused() {
    let (_server, mut client) = start();
    let id = client.create("a", &[("retryAfter", "+1 HOUR")]);
    client.take("a");
    let mut refusal = |verb, headers: &[(&str, &str)]| client.call(verb, headers).status;
    let stale = [("jobID", &*id), ("jobIDs", &id), ("leaseToken", "stale")];
    for verb in ["DeleteJob", "CancelJob", "RequeueJobs"] {
        assert_eq!(refusal(verb, &stale), "409 Lease lost");
    }
    let in_seconds = [("jobID", &*id), ("data", "{}"), ("nextRun", "1798214000")];
    assert_eq!(refusal("UpdateJob", &in_seconds), "402 Malformed nextRun");
    let jobs = format!("[{}{{}}]", "{},".repeat(100_000));
    assert_eq!(
        refusal("CreateJobs", &[("jobs", &jobs)]),
        "413 More than 100000 jobs"
    );
    assert!(refusal("Query", &[("query", &"a;".repeat(100_001))]).starts_with("413"));
    let far = [("jobID", &*id), ("commandExecuteTime", "9999999999999999")];
    assert!(refusal("QueryJob", &far).contains("more than a day"));
}
