//! Managing users and tokens, without locking anyone out or giving a secret away.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::clients::*;
use crate::common::{Server, failure, rows};
use crate::raw::Raw;

#[test]
fn the_first_user_is_a_superuser_and_turns_authentication_on() {
    let server = Server::start();
    let (maker, bystander) = (&mut server.connect(), &mut server.connect());
    assert_fails(
        maker,
        "CREATE USER u PASSWORD 'pw'",
        "42000",
        "add SUPERUSER",
    );
    assert_fails(maker, "CREATE TOKEN", "42000", "--admin-password");
    rows(bystander, "BEGIN; CREATE TABLE t(n)");

    let sql = "CREATE USER root PASSWORD 'pw' SUPERUSER; CREATE USER u PASSWORD 'pw'; SHOW USERS";
    assert_eq!(rows(maker, sql), ["root|t", "u|f"]);
    assert_fails(bystander, "COMMIT", UNAUTHENTICATED, "now has users");
    assert_fails(maker, "SELECT * FROM t", "42P01", "no such table");
    assert_eq!(refusal(&server, "tester", "x", "app").0, UNAUTHENTICATED);
}

#[test]
fn the_last_superuser_stays() {
    let (server, mut admin) = guarded(&[]);
    for sql in ["DROP USER admin", "ALTER USER admin NOSUPERUSER"] {
        assert_fails(&mut admin, sql, "55006", "last superuser");
    }
    rows(
        &mut admin,
        "CREATE USER root SUPERUSER PASSWORD 'pw'; DROP USER admin",
    );
    assert_fails(&mut admin, "DROP USER root", UNAUTHENTICATED, "dropped");
    let root = &mut log_in(&server, "root", "pw", "app").unwrap();
    assert_eq!(rows(root, "SHOW USERS"), ["root|t"]);
}

#[test]
fn each_command_has_its_tag() {
    let server = Server::start();
    let sql = "create user r password 'pw' superuser; CREATE USER IF NOT EXISTS u PASSWORD 'pw';
               CREATE USER IF NOT EXISTS u PASSWORD 'other'; ALTER USER u WITH ENCRYPTED PASSWORD 'x';
               GRANT READ, WRITE ON DATABASE app TO u; SHOW GRANTS; REVOKE ALL ON DATABASE app FROM u;
               DROP TOKEN IF EXISTS tok_0; DROP USER u; DROP USER IF EXISTS u";
    let expected = "CREATE USER | CREATE USER | CREATE USER | ALTER USER | GRANT | \
                    [user:text,database:text,access:text] | (u,app,write) | SHOW | REVOKE | \
                    DROP TOKEN | DROP USER | DROP USER | I";
    assert_eq!(Raw::connect(&server).query(sql), expected);
}

#[test]
fn mistakes_are_named() {
    let (_server, mut admin) = guarded(&[]);
    for (sql, code, part) in [
        ("CREATE USER admin PASSWORD 'x'", "42P07", "already exists"),
        ("CREATE USER u", "42601", "expected PASSWORD"),
        ("CREATE USER u SUPERUSER", "42000", "needs a password"),
        ("CREATE USER u PASSWORD ''", "22023", "cannot be empty"),
        (
            "CREATE USER u PASSWORD 'SCRAM-SHA-256$x'",
            "22023",
            "verifier",
        ),
        ("CREATE USER \"a:b\" PASSWORD 'x'", "42000", "no colon"),
        ("ALTER USER u PASSWORD 'x'", "42704", "does not exist"),
        ("DROP USER u", "42704", "SHOW USERS"),
        ("GRANT SELECT ON t TO u", "42601", "READ, WRITE or ALL"),
        (
            "GRANT READ ON DATABASE b TO admin",
            UNKNOWN_DATABASE,
            "\"b\"",
        ),
        (
            "REVOKE READ ON DATABASE app FROM admin",
            "42000",
            "NOSUPERUSER",
        ),
        ("BEGIN; DROP USER u", "25001", "inside a transaction"),
    ] {
        assert_fails(&mut admin, sql, code, part);
    }
}

#[test]
fn a_user_manages_only_their_own_password_and_tokens() {
    let (server, mut admin) = guarded(&["--max-tokens", "2"]);
    let user = &mut member(&server, "u", "WRITE");
    let admins = admin.query_one("CREATE TOKEN", &[]).unwrap();
    for sql in [
        "CREATE USER v PASSWORD 'x'",
        "CREATE USER IF NOT EXISTS admin PASSWORD 'x'",
        "ALTER USER u SUPERUSER",
        "ALTER USER u PASSWORD 'x' SUPERUSER",
        "ALTER USER admin PASSWORD 'x'",
        "ALTER USER nobody PASSWORD 'x'",
        "DROP USER IF EXISTS nobody",
        "DROP USER u",
        "CREATE TOKEN FOR admin",
        "GRANT WRITE ON DATABASE missing TO u",
        "REVOKE WRITE ON DATABASE app FROM u",
        "CREATE DATABASE IF NOT EXISTS app",
        "DROP DATABASE IF EXISTS missing",
    ] {
        assert_fails(user, sql, DENIED, "only a superuser");
    }
    let sql = format!("DROP TOKEN {}", admins.get::<_, &str>("id"));
    assert_fails(user, &sql, "42704", "no token");
    assert_eq!(rows(user, "SHOW USERS; SHOW TOKENS"), ["u|f"]);

    let made = rows(user, "CREATE TOKEN; CREATE TOKEN FOR u");
    assert_fails(user, "CREATE TOKEN", "54000", "--max-tokens");
    rows(
        user,
        &format!("DROP TOKEN {}", made[0].split('|').next().unwrap()),
    );
    assert_eq!(rows(user, "SHOW TOKENS").len(), 1);
    assert_eq!(rows(&mut admin, "SHOW TOKENS").len(), 2);

    user.execute("ALTER USER u PASSWORD $1", &[&"it's new"])
        .unwrap();
    assert_eq!(refusal(&server, "u", "pw", "app").0, UNAUTHENTICATED);
    log_in(&server, "u", "it's new", "app").unwrap();
}

#[test]
fn everything_outlasts_a_kill_and_a_clean_stop() {
    const LISTINGS: &str = "SHOW USERS; SHOW GRANTS; SHOW TOKENS";
    let (mut server, mut client) = guarded(&[]);
    member(&server, "reader", "ALL");
    member(&server, "gone", "WRITE");
    let sql =
        "REVOKE WRITE ON DATABASE app FROM reader; CREATE TOKEN FOR reader; CREATE TOKEN FOR gone;
               ALTER USER reader PASSWORD 'new'; DROP USER gone; CREATE USER gone PASSWORD 'pw'";
    rows(&mut client, sql);
    let before = rows(&mut client, LISTINGS);
    assert_eq!(
        before[..4],
        ["admin|t", "gone|f", "reader|f", "reader|app|read"]
    );
    assert_eq!(before.len(), 5, "{before:?}");
    for is_clean in [false, true] {
        assert!(!is_clean || server.stop().success());
        server.restart();
        assert_eq!(rows(&mut admin(&server, "app"), LISTINGS), before);
        log_in(&server, "reader", "new", "app").unwrap();
    }
}

#[test]
fn a_change_that_cannot_be_logged_takes_no_effect() {
    let (server, mut admin) = guarded(&[]);
    let user = &mut member(&server, "u", "READ");
    with_full_disk(&server, || {
        for sql in [
            "GRANT WRITE ON DATABASE app TO u",
            "CREATE USER v PASSWORD 'x'",
        ] {
            assert_fails_to_log(&mut admin, sql);
        }
    });
    assert_fails(user, "CREATE TABLE t(n)", DENIED, "permission denied");
    rows(&mut admin, "CREATE USER v PASSWORD 'x'");
}

#[test]
fn a_server_that_cannot_read_its_users_does_not_start() {
    let (mut server, _) = guarded(&[]);
    assert!(server.stop().success());
    fs::remove_file(server.data().join("databases/_system.db")).unwrap();
    let output = crate::common::serve_command(&server.data()).output();
    let complaint = printed(output.unwrap()).unwrap_err();
    assert!(complaint.contains("_system.db"), "{complaint}");
}

fn contents(path: &Path) -> String {
    match fs::read_dir(path) {
        Ok(entries) => entries.map(|one| contents(&one.unwrap().path())).collect(),
        Err(_) => String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned(),
    }
}

#[test]
fn no_secret_is_kept_logged_or_repeated() {
    let mut server = Server::start();
    let log = server.divert_log();
    server.restart_with(&["--admin-password", ADMIN_PASSWORD, "--slow-statement=0s"]);
    let client = &mut admin(&server, "app");
    rows(client, "CREATE USER findable PASSWORD 'sesame1'");
    rows(client, "ALTER USER findable PASSWORD 'sesame2'");
    let token: String = client.query_one("CREATE TOKEN", &[]).unwrap().get("token");
    let (id, secret) = token.split_once('.').unwrap();

    let sql = "ALTER USER findable PASSWORD $1";
    client.execute(sql, &[&"sesame3"]).unwrap();

    let mut said = rows(client, "SHOW USERS; SHOW TOKENS").concat();
    for sql in [
        "CREATE USER u PASSWORD sesame",
        "CREATE USER u PASSWORD \"sesame\"",
        "CREATE USER u PASSWORD 'sesame",
        "CREATE USER u PASSWORD 'open' 'sesame'",
        "CREATE USER u 'sesame'",
        "CREATE USER PASSWORD 'sesame'",
        "CREATE USER findable PASSWORD 'sesame'",
        "ALTER USER u PASSWORD 'SCRAM-SHA-256$sesame'",
        &format!("DROP TOKEN {token}"),
        &format!("DROP TOKEN '{secret}'"),
    ] {
        said += &failure(client, sql).1;
    }
    said += &refusal(&server, "sesame", "sesame", "app").1;
    let mut help = Command::new(crate::common::BINARY);
    help.env("DOLERITE_ADMIN_PASSWORD", "sesame");
    said += &printed(help.args(["serve", "--help"]).output().unwrap()).unwrap();

    let running = contents(&server.data());
    assert!(server.stop().success());
    let stopped = contents(&server.data());
    assert!(stopped.contains("findable") && stopped.contains(id));
    let logged = contents(&log);
    assert!(logged.contains("ALTER USER") && logged.contains("login failed"));
    for text in [said, running, stopped, logged] {
        for secret in [ADMIN_PASSWORD, "sesame", secret] {
            assert!(!text.contains(secret), "{secret}");
        }
    }
}

#[test]
fn a_password_may_be_any_of_postgresqls_strings() {
    let server = Server::with(&["--admin-password", "secret"]);
    let admin = &mut log_in(&server, "admin", "secret", "app").unwrap();
    rows(admin, r"CREATE USER ann PASSWORD E'it\'s\x21' SUPERUSER");
    log_in(&server, "ann", "it's!", "app").unwrap();
    rows(admin, "ALTER USER ann PASSWORD $$a';b$$");
    log_in(&server, "ann", "a';b", "app").unwrap();
}
