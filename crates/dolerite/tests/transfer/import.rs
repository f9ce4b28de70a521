//! Imports of SQLite files in every state: live, crashed, read-only, and in any format.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use crate::common::Server;
use crate::{ROWS, assert_fails, command, files_beside, outcome, query, sqlite_file};

const WAL: &str = "PRAGMA journal_mode = WAL; PRAGMA wal_autocheckpoint = 0;";

/// Imports a file that holds [`ROWS`], and checks that its folder is as it was.
#[track_caller]
fn import(server: &Server, name: &str, path: &Path) {
    let before = files_beside(path);
    outcome(&mut command(server, "import", name, path)).unwrap();
    assert!(
        files_beside(path) == before,
        "{name}: the source was touched"
    );
    let sql = "SELECT count(*) FROM t WHERE body LIKE 'é%'; INSERT INTO t(body) VALUES ('new'); PRAGMA integrity_check";
    assert_eq!(query(server, name, sql), ["1000", "ok"], "{name}");
}

/// Makes what a crash or a careless copy leaves: the same bytes, with no process behind them.
fn copy_with(path: &Path, folder: &str, suffixes: &[&str]) -> PathBuf {
    let copy = path
        .parent()
        .unwrap()
        .with_file_name(folder)
        .join("copy.db");
    fs::create_dir(copy.parent().unwrap()).unwrap();
    for suffix in [""].iter().chain(suffixes) {
        let [from, to] = [path, &copy].map(|path| format!("{}{suffix}", path.display()));
        fs::copy(from, to).unwrap();
    }
    copy
}

#[test]
fn every_format_is_taken_and_survives_a_kill() {
    let mut server = Server::start();
    let formats = [
        ("plain", ""),
        ("small", "PRAGMA page_size = 512;"),
        ("large", "PRAGMA page_size = 65536;"),
        ("utf16le", "PRAGMA encoding = 'UTF-16le';"),
        ("utf16be", "PRAGMA encoding = 'UTF-16be';"),
        ("vacuumed", "PRAGMA auto_vacuum = FULL;"),
        ("persisted", "PRAGMA journal_mode = PERSIST;"),
        ("wal", WAL),
    ];
    for (name, pragmas) in formats {
        let (path, _) = sqlite_file(&server, name, &format!("{pragmas} {ROWS}"));
        import(&server, name, &path);
    }
    server.restart();
    for (name, _) in formats {
        assert_eq!(
            query(&server, name, "SELECT count(*) FROM t"),
            ["1001"],
            "{name}"
        );
    }
    assert_eq!(query(&server, "large", "PRAGMA page_size"), ["65536"]);
}

#[test]
fn rows_that_are_only_in_the_wal_are_taken() {
    let server = Server::start();
    let (live, application) = sqlite_file(
        &server,
        "live",
        &format!("PRAGMA page_size = 1024; {WAL} {ROWS}"),
    );
    application.execute_batch("BEGIN; DELETE FROM t").unwrap();
    // This import comes first, while this process has its locks: closing any descriptor of the files drops them.
    outcome(&mut command(&server, "import", "locked", &live)).unwrap();
    assert_eq!(query(&server, "locked", "SELECT count(*) FROM t"), ["1000"]);

    import(
        &server,
        "crashed",
        &copy_with(&live, "crashed", &["-wal", "-shm"]),
    );
    let copied = copy_with(&live, "copied", &["-wal"]);
    import(&server, "copied", &copied);
    let link = server.scratch().join("link.db");
    symlink(&copied, &link).unwrap();
    import(&server, "linked", &link);
    application.execute_batch("COMMIT").unwrap();
}

#[test]
fn a_file_that_is_being_written_is_taken_at_one_commit() {
    let server = Server::start();
    let (path, application) = sqlite_file(
        &server,
        "busy",
        &format!("PRAGMA journal_mode = WAL; PRAGMA synchronous = OFF; {ROWS}"),
    );
    let mut importer = command(&server, "import", "busy", &path).spawn().unwrap();
    while importer.try_wait().unwrap().is_none() {
        let rotate = "BEGIN; INSERT INTO t(body) VALUES (random()); DELETE FROM t WHERE id = (SELECT min(id) FROM t); END";
        application.execute_batch(rotate).unwrap();
    }
    assert!(importer.wait().unwrap().success());
    assert_eq!(
        query(&server, "busy", "SELECT count(*), max(id) - min(id) FROM t"),
        ["1000|999"]
    );
}

#[test]
fn a_hot_journal_is_rolled_back_in_the_copy() {
    let server = Server::start();
    let (path, application) = sqlite_file(&server, "live", ROWS);
    let committed = fs::read(&path).unwrap();
    application
        .execute_batch("PRAGMA cache_size = 2; BEGIN; UPDATE t SET body = 'uncommitted'")
        .unwrap();
    let crashed = copy_with(&path, "crashed", &["-journal"]);
    assert!(
        fs::read(&crashed).unwrap() != committed,
        "nothing was spilled"
    );
    import(&server, "crashed", &crashed);
}

#[test]
fn a_read_only_folder_will_do() {
    let server = Server::start();
    let (live, _application) = sqlite_file(&server, "live", &format!("{WAL} {ROWS}"));
    for (name, suffixes) in [("with_shm", &["-wal", "-shm"][..]), ("without", &["-wal"])] {
        let path = copy_with(&live, name, suffixes);
        let set_mode =
            |path: &Path, mode| fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
        files_beside(&path)
            .keys()
            .for_each(|file| set_mode(file, 0o444));
        set_mode(path.parent().unwrap(), 0o555);
        import(&server, name, &path);
        set_mode(path.parent().unwrap(), 0o755);
    }
}

#[test]
fn a_schema_that_needs_its_own_application_is_taken() {
    let server = Server::start();
    let foreign = "CREATE TABLE names(name TEXT COLLATE NOCASE UNIQUE); CREATE TABLE f(x CHECK (abs(x)));
        CREATE INDEX by_call ON f(abs(x)); INSERT INTO f VALUES (1); INSERT INTO names VALUES ('a');
        CREATE VIRTUAL TABLE words USING fts5(body, tokenize = porter);
        PRAGMA writable_schema = ON;
        UPDATE sqlite_schema
        SET sql = replace(replace(replace(sql, 'NOCASE', 'LOCALIZED'), 'abs', 'own'), 'porter', 'icu')";
    let (path, _) = sqlite_file(&server, "foreign", &format!("{ROWS} {foreign}"));
    outcome(&mut command(&server, "import", "foreign", &path)).unwrap();
    assert_eq!(
        query(&server, "foreign", "SELECT count(*) FROM t"),
        ["1000"]
    );
}

#[test]
fn an_existing_database_is_replaced_only_on_request_and_only_by_a_sound_file() {
    let server = Server::start();
    query(
        &server,
        "app",
        "CREATE TABLE t(x); INSERT INTO t VALUES (1)",
    );
    let (path, _) = sqlite_file(&server, "new", ROWS);
    assert_fails(&mut command(&server, "import", "app", &path), "--replace");
    let bad = server.scratch().join("bad.db");
    fs::write(&bad, &fs::read(&path).unwrap()[..8192]).unwrap();
    assert_fails(
        command(&server, "import", "app", &bad).arg("--replace"),
        "cut short",
    );
    assert_eq!(query(&server, "app", "SELECT count(*) FROM t"), ["1"]);
    outcome(command(&server, "import", "app", &path).arg("--replace")).unwrap();
    assert_eq!(query(&server, "app", "SELECT count(*) FROM t"), ["1000"]);
}

#[test]
fn importing_needs_a_superuser_and_exporting_the_right_to_read() {
    let server = Server::start();
    let (path, _) = sqlite_file(&server, "source", ROWS);
    let users = "CREATE USER admin PASSWORD 'one' SUPERUSER; CREATE USER reader PASSWORD 'two';
                 GRANT READ ON DATABASE app TO reader";
    query(&server, "app", users);
    let reader = ["--user", "reader", "--password", "two"];
    assert_fails(
        &mut command(&server, "import", "b", &path),
        "needs a user name",
    );
    assert_fails(
        command(&server, "import", "app", &path)
            .args(reader)
            .arg("--replace"),
        "permission denied",
    );
    outcome(command(&server, "import", "b", &path).env("DOLERITE_PASSWORD", "one")).unwrap();

    let copy = server.scratch().join("copy.db");
    assert_fails(
        command(&server, "export", "b", &copy).args(reader),
        "does not exist",
    );
    outcome(command(&server, "export", "app", &copy).args(reader)).unwrap();
}
