//! Users and grants. `accounts/tls.rs` has this port's TLS.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::client::{Client, OK};
use crate::common::Server;

fn basic(pair: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(pair))
}

#[test]
fn each_request_needs_credentials_once_there_are_users() {
    let server = Server::with(&["--admin-password", "secret"]);
    let admin = basic("admin:secret");
    for verb in [
        "Status",
        "Query: SELECT 1;",
        "CreateJob",
        "ReadCache",
        "WriteCache",
        "Nonsense",
    ] {
        for credentials in ["", "Bearer wrong", "garbage", &basic("admin:wrong")] {
            let client = &mut Client::new(&server);
            client.ok("Ping", &[]);
            client.ok("Status", &[("Authorization", &admin)]);
            let headers = [
                ("Authorization", credentials),
                ("name", "a"),
                ("value", "v"),
                ("Connection", "forget"),
            ];
            assert_eq!(
                client.call(verb, &headers).status,
                "401 Unauthorized",
                "{verb}"
            );
            assert!(client.is_closed());
        }
    }
    let count = "Query: SELECT count(*) n FROM sqlite_schema;";
    assert_eq!(
        Client::new(&server)
            .ok(count, &[("Authorization", &admin)])
            .text(),
        "n\n0\n"
    );
}

#[test]
fn grants_apply_to_each_request_and_to_a_worker_that_waits() {
    let server = Server::with(&["--admin-password", "secret"]);
    let (admin, user) = (basic("admin:secret"), basic("u:p"));
    let (client, worker) = (&mut Client::new(&server), &mut Client::new(&server));
    let as_admin = |client: &mut Client, line: &str| {
        client.ok(line, &[("Authorization", &admin), ("name", "a")])
    };
    as_admin(client, "Query: CREATE USER u PASSWORD 'p';");
    as_admin(client, "Query: GRANT READ ON DATABASE app TO u;");
    as_admin(client, "Query: GRANT READ ON DATABASE cache TO u;");
    let id = as_admin(client, "CreateJob").json()["jobID"].to_string();
    let headers = [
        ("Authorization", &*user),
        ("jobID", &id),
        ("name", "a"),
        ("value", "v"),
    ];
    assert_eq!(client.call("QueryJob", &headers).status, OK);
    for verb in [
        "GetJob",
        "CreateJob",
        "DeleteJob",
        "WriteCache",
        "Query: DROP TABLE jobs;",
    ] {
        assert_eq!(
            client.call(verb, &headers).status,
            "403 Forbidden",
            "{verb}"
        );
    }

    as_admin(client, "GetJob");
    as_admin(client, "Query: GRANT WRITE ON DATABASE app TO u;");
    let credentials = format!("Authorization: {user}\n");
    worker.send(format!(
        "Ping\n{credentials}\nGetJob\nname: a\nConnection: wait\n{credentials}\n"
    ));
    assert_eq!(worker.receive().status, OK);
    as_admin(client, "Query: REVOKE WRITE ON DATABASE app FROM u;");
    as_admin(client, "CreateJob");
    assert_eq!(worker.receive().status, "403 Forbidden");
    as_admin(client, "GetJob");
}

#[test]
fn a_token_works_until_its_user_is_dropped() {
    let server = Server::with(&["--admin-password", "secret"]);
    let (admin, client) = (&mut Client::new(&server), &mut Client::new(&server));
    let headers = [
        ("Authorization", &*basic("admin:secret")),
        ("SQLiteArgs", "-json"),
    ];
    admin.ok("Query: CREATE USER u PASSWORD 'p';", &headers);
    admin.ok("Query: GRANT WRITE ON DATABASE app TO u;", &headers);
    let created = admin.ok("Query: CREATE TOKEN FOR u;", &headers).json();
    let bearer = format!("Bearer {}", created[0]["token"].as_str().unwrap());
    let create = [("Authorization", &*bearer), ("name", "a")];
    client.ok("CreateJob", &create);
    admin.ok("Query: DROP USER u;", &headers);
    for verb in ["CreateJob", "ReadCache", "Status"] {
        assert_eq!(client.call(verb, &create).status, "401 Unauthorized");
    }
}

#[test]
fn a_client_that_never_logs_in_is_dropped() {
    let server = Server::with(&["--admin-password", "secret", "--login-timeout", "100ms"]);
    assert!(Client::new(&server).send("Ping\n").is_closed());
}
