//! Writes this release's fixtures. Whatever a release learns to store belongs in them.

use rustix::process::{Signal, kill_process};
use serde_json::json;

use super::*;

const CLERK: &str = "clerk:clerk-password";
const ANALYST: &str = "analyst:analyst-password";
const ORDERS: &str = "SELECT id, item, price, hex(picture) FROM orders";
/// A table that is made after the last checkpoint.
const ONLY_IN_THE_LOG: &str = "recent_notes";

#[test]
#[ignore = "it adds files to the repository, once for each release"]
fn write_the_fixtures_of_this_release() {
    fs::create_dir_all(releases()).unwrap();
    fs::create_dir(of_this_release()).expect("fixtures that have been released never change");
    for kind in [SINGLE, CLUSTER] {
        let backup = scratch();
        let url = backup_url(&backup);
        let flags = ["--admin-password=admin-password", "--backup", &url];
        let mut servers = match kind {
            SINGLE => vec![Server::with(&flags)],
            _ => Cluster::with(NODES, &[&flags[..], &["--shards=2"]].concat()).nodes,
        };
        let told = fill(&mut servers, &url);

        // All at once, as in a power cut.
        for server in &servers {
            kill_process(server.pid(), Signal::KILL).unwrap();
        }
        let folder = of_this_release().join(kind);
        fs::create_dir(&folder).unwrap();
        let home = if kind == SINGLE { "." } else { "shards/1" };
        for (node, server) in servers.iter_mut().enumerate() {
            server.kill();
            let base_file = fs::read(server.data().join(home).join("databases/shop.db")).unwrap();
            assert!(!String::from_utf8_lossy(&base_file).contains(ONLY_IN_THE_LOG));
            pack(server.scratch(), "data", &folder.join(name(node)));
        }
        pack(backup.path(), "backup", &folder.join("backup"));
        fs::write(folder.join("told.json"), format!("{told:#}\n")).unwrap();
    }
}

fn pack(parent: &Path, folder: &str, archive: &Path) {
    let mut tar = Command::new("tar");
    tar.args(["--owner=0", "--group=0", "--numeric-owner", "--sparse"]);
    tar.arg("-czf").arg(archive.with_extension("tar.gz"));
    succeed(tar.arg("-C").args([parent, folder.as_ref()]));
}

fn run(server: &Server, database: &str, sql: &str) -> Vec<String> {
    rows(&mut log_in(server, ADMIN, database).unwrap(), sql)
}

fn ask(server: &Server, mut question: Value) -> Value {
    question["answer"] = answer(server, &question);
    question
}

fn in_sql(login: &str, database: &str, sql: &str) -> Value {
    json!({"login": login, "database": database, "sql": sql})
}

/// Returns the contents of `told.json`.
fn fill(servers: &mut [Server], backup: &str) -> Value {
    let token = write_before_the_checkpoint(&servers[0]);
    verify(&servers[0], &["--backup", backup]);
    run(&servers[0], "shop", "UPDATE orders SET price = price + 1");
    let mut earlier = ask(&servers[0], in_sql(ADMIN, "shop", ORDERS));
    let commit = run(&servers[0], "shop", "SHOW commit_number").remove(0);
    replace_files(&servers[0]);
    if servers.len() > 1 {
        for shard in [0, 1] {
            let sql = format!("ALTER DATABASE shop SET SHARD {shard}");
            run(&servers[0], "app", &sql);
        }
    }
    for server in &mut *servers {
        assert!(server.stop().success());
        server.restart();
        server.wait_until_healthy();
    }

    let server = &servers[0];
    write_after_the_checkpoint(server);
    let job = write_jobs_and_keys(server, &token);
    verify(server, &["--backup", backup]);
    let past = format!("BEGIN AS OF COMMIT {commit}; {ORDERS}; COMMIT");
    let past = ask(server, in_sql(ADMIN, "shop", &past));
    assert_eq!(past["answer"], earlier["answer"]);
    earlier["commit"] = commit.into();
    let present = Vec::from_iter(questions(&token).map(|question| ask(server, question)));
    json!({"present": present, "past": [past], "earlier": earlier, "job": job})
}

/// Returns the clerk's token.
fn write_before_the_checkpoint(server: &Server) -> String {
    let accounts =
        "CREATE DATABASE shop; CREATE DATABASE gone; CREATE DATABASE packed; CREATE DATABASE large;
        CREATE USER clerk PASSWORD 'clerk-password';
        GRANT WRITE ON DATABASE shop TO clerk; GRANT WRITE ON DATABASE app TO clerk";
    run(server, "app", accounts);
    let orders = "CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT UNIQUE, price REAL, picture BLOB);
        INSERT INTO orders VALUES (1, 'crème brûlée', 4.5, x'00ff'), (2, 'tea', 2, NULL), (3, '玄武岩', 0.25, x'');
        CREATE VIRTUAL TABLE search USING fts5(body);
        INSERT INTO search VALUES ('a dark, fine-grained rock'), ('a pale one')";
    run(server, "shop", orders);
    let numbers = "CREATE TABLE numbers AS
        WITH n(i) AS (VALUES (1) UNION ALL SELECT i + 1 FROM n LIMIT 500) SELECT i FROM n";
    run(server, "packed", numbers);
    let row = run(server, "app", "CREATE TOKEN FOR clerk").remove(0);
    row.split_once('|').unwrap().1.to_owned()
}

/// These start checkpoints of their own, so only the backup is sure to have them as entries.
fn replace_files(server: &Server) {
    run(
        server,
        "app",
        "DROP DATABASE gone; CREATE DATABASE branch FROM shop",
    );
    let vacuum = "DELETE FROM numbers WHERE i % 2 = 0; PRAGMA page_size = 1024; VACUUM";
    run(server, "packed", vacuum);
}

/// One commit is large enough to be split into parts.
fn write_after_the_checkpoint(server: &Server) {
    let changes = format!(
        "DELETE FROM orders WHERE id = 2;
        CREATE TABLE {ONLY_IN_THE_LOG} AS SELECT 'latest' AS body"
    );
    run(server, "shop", &changes);
    let analyst =
        "CREATE USER analyst PASSWORD 'analyst-password'; GRANT READ ON DATABASE shop TO analyst";
    run(server, "app", analyst);
    let large = "CREATE TABLE letters AS SELECT printf('%.*c', 1200000, 'x') AS body";
    run(server, "large", large);
}

/// Returns the headers with which to finish the job that is running.
fn write_jobs_and_keys(server: &Server, token: &str) -> Value {
    Redis::new(server).run([
        &format!("AUTH {token}"),
        "SET greeting hello",
        "SET lasting yes PXAT 9000000000000",
        "INCRBY visits 41",
        "HSET user:7 name Zoë city Oslo",
        "SELECT 3",
        "SET elsewhere three",
    ]);
    let (worker, bearer) = (&mut bedrock::Client::new(server), format!("Bearer {token}"));
    let login = ("Authorization", &*bearer);
    let later = ("firstRun", "2999-01-01 00:00:00");
    worker.create("report", &[login, later, ("repeat", "DAILY")]);
    let lease = ("retryAfter", "+500 YEARS");
    worker.create("mail", &[login, lease, ("data", r#"{"to": 7}"#)]);
    let held = worker.call("GetJob", &[login, ("name", "mail")]).held();
    json!({"Authorization": bearer, "jobID": held.id, "leaseToken": held.lease})
}

fn questions(token: &str) -> impl Iterator<Item = Value> {
    let jobs = "SELECT jobID, name, state, data, repeat, retryAfter, nextRun FROM jobs";
    let letters = "SELECT length(body), length(trim(body, 'x')) FROM letters";
    let numbers = "SELECT count(*), sum(i) FROM numbers; PRAGMA page_size";
    let in_sql = [
        (CLERK, "shop", ORDERS),
        (CLERK, "shop", "SELECT body FROM search('rock')"),
        (CLERK, "app", jobs),
        (ANALYST, "shop", &format!("SELECT * FROM {ONLY_IN_THE_LOG}")),
        (ANALYST, "shop", "DELETE FROM orders"),
        (ANALYST, "large", "SELECT 1"),
        ("clerk:wrong", "shop", "SELECT 1"),
        (ADMIN, "gone", "SELECT 1"),
        (ADMIN, "branch", ORDERS),
        (ADMIN, "large", letters),
        (ADMIN, "packed", numbers),
    ]
    .map(|(login, database, sql)| in_sql(login, database, sql));
    let keys = json!({"redis": [
        format!("AUTH {token}"), "MGET greeting visits", "PEXPIRETIME lasting", "HMGET user:7 name city",
        "DBSIZE", "SELECT 3", "GET elsewhere",
    ]});
    in_sql.into_iter().chain([keys])
}
