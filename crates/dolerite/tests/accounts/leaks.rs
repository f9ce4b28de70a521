//! What must stay hidden: from the machine's other users, from users who came later, and from those who have left.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::SystemTime;

use postgres::Client;

use crate::clients::*;
use crate::common::cluster::{Cluster, eventually};
use crate::common::{BINARY, Server, failure, rows, scratch, try_rows};

const UNAVAILABLE: &str = "57P03";

fn tree(path: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(path).into_iter().flatten();
    let below = entries.flat_map(|entry| tree(&entry.unwrap().path()));
    below.chain([path.to_owned()]).collect()
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

#[track_caller]
fn assert_private(top: &Path) {
    for path in tree(top) {
        let expected = if path.is_dir() { 0o700 } else { 0o600 };
        assert_eq!(mode(&path), expected, "{path:?}");
    }
}

fn make_world_readable(top: &Path) {
    for path in tree(top) {
        let mode = if path.is_dir() { 0o755 } else { 0o644 };
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }
}

fn run_with_umask_022(arguments: &[&str], path: &Path) {
    let mut shell = Command::new("sh");
    shell.args(["-c", "umask 022 && exec \"$0\" \"$@\"", BINARY]);
    printed(shell.args(arguments).arg(path).output().unwrap()).unwrap();
}

fn status_for(server: &Server, pair: &str) -> String {
    get(
        &format!("http://{}/v1/status", server.http),
        Login::Basic(pair),
    )
}

fn wait_for_backup(server: &Server, state: &str) -> String {
    let (admin, state) = (
        format!("admin:{ADMIN_PASSWORD}"),
        format!("\"state\":\"{state}\""),
    );
    eventually(&state, || {
        Some(status_for(server, &admin)).filter(|status| status.contains(&state))
    })
}

#[test]
fn files_are_private_whatever_the_umask_and_older_ones_become_so() {
    let outside = scratch();
    let [backup, restored, export] =
        ["backup", "restored", "app.db"].map(|name| outside.path().join(name));
    let url = format!("file://{}", backup.display());
    let mut server = Server::after(
        "umask 022",
        &["--backup", &url, "--admin-password", ADMIN_PASSWORD],
    );
    rows(
        &mut admin(&server, "app"),
        "CREATE TABLE t(a); COMMIT; CREATE DATABASE shop; BEGIN AS OF COMMIT 1; COMMIT",
    );
    wait_for_backup(&server, "shipping");
    let (address, password) = (
        format!("--server=http://{}", server.http),
        format!("--password={ADMIN_PASSWORD}"),
    );
    run_with_umask_022(&["export", &address, &password, "app"], &export);
    assert!(server.stop().success());
    fs::create_dir(&restored).unwrap();
    make_world_readable(&restored);
    run_with_umask_022(&["restore", "--from", &url, "--data"], &restored);
    for path in [&server.data(), &backup, &restored, &export] {
        assert_private(path);
    }

    make_world_readable(&server.data());
    make_world_readable(&backup);
    server.restart();
    assert!(server.stop().success());
    assert_private(&server.data());
    assert_private(&backup);

    // In a folder that is not the server's alone, the rest is left as it is.
    fs::write(server.data().join("notes.txt"), "").unwrap();
    make_world_readable(&server.data());
    server.restart();
    assert!(server.stop().success());
    assert_private(&server.data().join("databases"));
    assert_eq!(
        [mode(&server.data()), mode(&server.data().join("notes.txt"))],
        [0o755, 0o644]
    );
}

#[test]
fn the_flag_sets_the_password_only_when_its_value_is_new() {
    let (mut server, mut client) = guarded(&[]);
    rows(&mut client, "ALTER USER admin PASSWORD 'changed'");
    server.restart();
    assert_eq!(
        refusal(&server, "admin", ADMIN_PASSWORD, "app").0,
        UNAUTHENTICATED
    );
    log_in(&server, "admin", "changed", "app").unwrap();

    server.restart_with(&["--admin-password", "reset"]);
    assert_eq!(
        refusal(&server, "admin", "changed", "app").0,
        UNAUTHENTICATED
    );
    let client = &mut log_in(&server, "admin", "reset", "app").unwrap();
    rows(
        client,
        "CREATE USER root PASSWORD 'pw' SUPERUSER; DROP USER admin",
    );
    server.restart();
    assert_eq!(refusal(&server, "admin", "reset", "app").0, UNAUTHENTICATED);
}

#[test]
fn no_restart_of_a_cluster_s_node_brings_the_old_password_back() {
    let mut cluster = Cluster::with(3, &["--admin-password", ADMIN_PASSWORD, "--shards=2"]);
    rows(
        &mut admin(&cluster.nodes[0], "app"),
        "ALTER USER admin PASSWORD 'changed'",
    );
    for node in 0..3 {
        cluster.restart(node);
        cluster.nodes.iter().for_each(Server::wait_until_healthy);
        assert_eq!(
            refusal(&cluster.nodes[node], "admin", ADMIN_PASSWORD, "app").0,
            UNAUTHENTICATED
        );
        log_in(&cluster.nodes[node], "admin", "changed", "app").unwrap();
    }
}

fn now() -> String {
    format!(
        "TIME '{}'",
        humantime::format_rfc3339_micros(SystemTime::now())
    )
}

fn as_of(client: &mut Client, point: &str) -> Result<String, String> {
    let found = try_rows(
        client,
        &format!("BEGIN AS OF {point}; SELECT group_concat(a) FROM t; COMMIT"),
    );
    found
        .map(|rows| rows.concat())
        .map_err(|error| error.as_db_error().unwrap().code().code().to_owned())
}

fn check_past_begins_with_the_grant(one: &Server, other: &Server) {
    let owner = &mut admin(one, "shop");
    let commit =
        |client: &mut Client| format!("COMMIT {}", rows(client, "SHOW commit_number").concat());
    rows(
        owner,
        "CREATE USER ann PASSWORD 'pw'; CREATE TABLE t(a); INSERT INTO t VALUES ('the secret that was deleted'), ('kept')",
    );
    let before = [commit(owner), now()];
    rows(
        owner,
        "DELETE FROM t WHERE rowid = 1; COMMIT; GRANT READ ON DATABASE shop TO ann",
    );
    let after = [commit(owner), now()];
    rows(
        owner,
        "INSERT INTO t VALUES ('later'); COMMIT; GRANT WRITE ON DATABASE shop TO ann",
    );

    let ann = &mut log_in(other, "ann", "pw", "shop").unwrap();
    for (before, after) in before.iter().zip(&after) {
        assert_eq!(
            as_of(owner, before).unwrap(),
            "the secret that was deleted,kept"
        );
        assert_eq!(as_of(ann, before).unwrap_err(), DENIED);
        assert_eq!(as_of(ann, after).unwrap(), "kept");
    }
    // The file's free space has the row too.
    let file_has = |pair: &str, text: &str| {
        let url = format!("http://{}/db/shop/file", other.http);
        let (status, file) = request("GET", &url, Login::Basic(pair), b"");
        assert_eq!(status, 200, "{}", String::from_utf8_lossy(&file));
        file.windows(text.len())
            .any(|window| window == text.as_bytes())
    };
    assert!(file_has(&format!("admin:{ADMIN_PASSWORD}"), "secret"));
    assert!(file_has("ann:pw", "later") && !file_has("ann:pw", "secret"));

    rows(
        owner,
        "REVOKE ALL ON DATABASE shop FROM ann; GRANT READ ON DATABASE shop TO ann",
    );
    let ann = &mut log_in(other, "ann", "pw", "shop").unwrap();
    assert_eq!(as_of(ann, &after[0]).unwrap_err(), DENIED);
}

#[test]
fn a_reader_sees_only_the_past_since_the_grant() {
    let backup = scratch();
    let (mut server, mut client) =
        guarded(&["--backup", &format!("file://{}", backup.path().display())]);
    rows(&mut client, "CREATE DATABASE shop");
    wait_for_backup(&server, "shipping");
    check_past_begins_with_the_grant(&server, &server);
    server.restart();
    assert_eq!(
        as_of(
            &mut log_in(&server, "ann", "pw", "shop").unwrap(),
            "COMMIT 1"
        )
        .unwrap_err(),
        DENIED
    );
}

#[test]
fn the_past_begins_with_the_grant_in_another_shard_too() {
    let backup = scratch();
    let url = format!("--backup=file://{}", backup.path().display());
    let cluster = Cluster::with(3, &["--admin-password", ADMIN_PASSWORD, "--shards=2", &url]);
    let client = &mut admin(&cluster.nodes[0], "app");
    rows(
        client,
        "CREATE DATABASE shop; ALTER DATABASE shop SET SHARD 1",
    );
    for node in &cluster.nodes[..2] {
        let client = &mut admin(node, "shop");
        eventually("the shard has a backup", || {
            try_rows(client, &format!("BEGIN AS OF {}; COMMIT", now())).ok()
        });
    }
    check_past_begins_with_the_grant(&cluster.nodes[0], &cluster.nodes[1]);
}

#[test]
fn a_node_that_is_offline_too_long_stops_trusting_its_users() {
    let local = "SET read_consistency = local; SELECT count(*) FROM t";
    let mut cluster = Cluster::with(3, &["--admin-password", ADMIN_PASSWORD, "--shards=2"]);
    rows(&mut admin(&cluster.nodes[0], "app"), "CREATE TABLE t(a)");
    let ann = &mut member(&cluster.nodes[2], "ann", "READ");
    let token = rows(ann, "SELECT * FROM t; CREATE TOKEN").remove(0);
    let token = Login::Token(token.split_once('|').unwrap().1);
    let http_status = |node: &Server, route: &str, login| {
        request("GET", &format!("http://{}/{route}", node.http), login, b"").0
    };
    let restart_with_short_limit = |cluster: &mut Cluster| {
        let flags = [
            cluster.flags_of(2),
            vec!["--max-offline-time=2s".to_owned()],
        ]
        .concat();
        cluster.nodes[2].restart_with(&Vec::from_iter(flags.iter().map(String::as_str)));
    };
    let is_refused = |node: &Server| {
        let error = log_in(node, "ann", "pw", "app").err()?;
        error
            .as_db_error()?
            .message()
            .contains("--max-offline-time")
            .then_some(())
    };
    assert!(cluster.nodes[2].stop().success());
    eventually("the user is dropped", || {
        try_rows(
            &mut admin(&cluster.nodes[0], "app"),
            "DROP USER IF EXISTS ann",
        )
        .ok()
    });
    cluster.nodes[..2].iter_mut().for_each(Server::kill);

    // Within the limit, the node trusts its copy of the accounts, even after a restart.
    cluster.restart(2);
    assert_eq!(
        rows(
            &mut log_in(&cluster.nodes[2], "ann", "pw", "app").unwrap(),
            local
        ),
        ["0"]
    );
    // It cannot know that a login is wrong, and says the same whether or not it knows the user.
    let unknown = refusal(&cluster.nodes[2], "newcomer", "pw", "app");
    assert_eq!(unknown.0, UNAVAILABLE);
    assert_eq!(refusal(&cluster.nodes[2], "ann", "new", "app"), unknown);
    for login in [Login::Basic("newcomer:pw"), Login::Token("new.token")] {
        assert_eq!(http_status(&cluster.nodes[2], "v1/whoami", login), 503);
    }
    restart_with_short_limit(&mut cluster);
    eventually("the login is refused", || is_refused(&cluster.nodes[2]));
    restart_with_short_limit(&mut cluster);
    is_refused(&cluster.nodes[2]).unwrap();
    for route in ["db/app/file", "v1/status", "metrics"] {
        for login in [token, Login::Basic("ann:pw")] {
            assert_eq!(http_status(&cluster.nodes[2], route, login), 503, "{route}");
        }
    }
    assert!(status_for(&cluster.nodes[2], &format!("admin:{ADMIN_PASSWORD}")).ends_with(" 200"));

    cluster.restart(0);
    cluster.nodes[2].wait_until_healthy();
    eventually("the dropped user is refused for good", || {
        (refusal(&cluster.nodes[2], "ann", "pw", "app").0 == UNAUTHENTICATED).then_some(())
    });

    // A session that is open ends too, and comes back with the cluster.
    let open = &mut eventually("a login works", || {
        log_in(&cluster.nodes[2], "admin", ADMIN_PASSWORD, "app").ok()
    });
    cluster.nodes[0].kill();
    eventually("the session is refused", || try_rows(open, local).err());
    assert_eq!(failure(open, local).0, UNAVAILABLE);
    cluster.restart(0);
    eventually("the session works again", || try_rows(open, local).ok());
}

#[test]
fn only_a_superuser_learns_where_the_data_and_the_backup_are() {
    let outside = scratch();
    let backup = outside.path().join("the vault");
    let (server, mut client) = guarded(&["--backup", &format!("file://{}", backup.display())]);
    rows(&mut client, "CREATE USER nobody PASSWORD 'pw'");
    wait_for_backup(&server, "shipping");
    fs::rename(&backup, outside.path().join("moved")).unwrap();
    fs::write(&backup, "").unwrap();
    rows(&mut client, "CREATE TABLE t(a)");
    assert!(wait_for_backup(&server, "failing").contains("vault"));

    with_full_disk(&server, || {
        assert_fails_to_log(&mut client, "INSERT INTO t VALUES (1)");
        let data = server.data().display().to_string();
        assert!(status_for(&server, &format!("admin:{ADMIN_PASSWORD}")).contains(&data));
        let url = |route: &str| format!("http://{}/{route}", server.http);
        let (nobody, mut seen) = (
            Login::Basic("nobody:pw"),
            vec![get(&url("health"), Login::Nobody)],
        );
        seen.extend(
            ["v1/status", "metrics", "v1/whoami", "db/app/file"]
                .map(|route| get(&url(route), nobody)),
        );
        seen.push(call("POST", &url("v1/verify"), nobody, b""));
        seen.push(format!(
            "{:?}",
            server.command(&["status", "--user=nobody", "--password=pw"])
        ));
        assert!(
            seen[0].ends_with(" 503") && seen[1].contains("writes fail"),
            "{seen:?}"
        );
        for text in seen {
            assert!(
                !text.contains("vault") && !text.contains(env!("CARGO_TARGET_TMPDIR")),
                "{text}"
            );
        }
    });
}

#[test]
fn a_grant_of_the_first_release_keeps_the_whole_past_until_it_is_revoked() {
    let (folder, fixture) = (scratch(), Path::new("../../tests/releases/0.1.0/single"));
    for archive in ["n0.tar.gz", "backup.tar.gz"] {
        let mut tar = Command::new("tar");
        tar.arg("-xzf")
            .arg(fixture.join(archive))
            .arg("-C")
            .arg(folder.path());
        printed(tar.output().unwrap()).unwrap();
    }
    let backup = format!("--backup=file://{}/backup", folder.path().display());
    let keep = [
        "--backup-retention=200years",
        "--backup-snapshot-interval=200years",
    ];
    let flags = [&backup, keep[0], keep[1], "--admin-password=admin-password"];
    let server = Server::in_folder(folder, &flags);
    let [owner, clerk] = &mut ["admin", "clerk"]
        .map(|user| log_in(&server, user, &format!("{user}-password"), "shop").unwrap());
    let commit = rows(owner, "SHOW commit_number").concat();
    let read_the_past = format!(
        "BEGIN AS OF COMMIT {}; COMMIT",
        commit.parse::<u64>().unwrap() - 1
    );
    rows(owner, "GRANT READ ON DATABASE shop TO clerk");
    rows(clerk, &read_the_past);
    rows(
        owner,
        "REVOKE ALL ON DATABASE shop FROM clerk; GRANT READ ON DATABASE shop TO clerk",
    );
    assert_eq!(failure(clerk, &read_the_past).0, DENIED);
}
