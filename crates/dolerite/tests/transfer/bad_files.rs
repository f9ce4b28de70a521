//! An import that cannot succeed says why, and leaves nothing.

use std::fs;
use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use crate::common::{Server, seeded};
use crate::{ROWS, assert_fails, command, outcome, query, sqlite_file};

/// Counts bytes and not files, since the empty file of `app` may still be there.
fn staged_bytes(server: &Server) -> u64 {
    let files = fs::read_dir(server.data().join("shards/0/staging")).unwrap();
    files
        .map(|file| file.unwrap().metadata().map_or(0, |file| file.len()))
        .sum()
}

#[test]
fn each_kind_of_bad_file_is_refused_by_name() {
    let server = Server::start();
    let sound = fs::read(sqlite_file(&server, "sound", ROWS).0).unwrap();
    let with = |at: usize, bytes: &[u8]| [&sound[..at], bytes, &sound[at + bytes.len()..]].concat();
    let in_a_row = sound.windows(4).position(|bytes| bytes == b" 777").unwrap();
    for (bytes, cause) in [
        (
            "id,name\n".repeat(1 << 20).into_bytes(),
            "not a SQLite database",
        ),
        (b"x".to_vec(), "not a SQLite database"),
        (sound[..50].to_vec(), "cut short"),
        (sound[..sound.len() - 4096].to_vec(), "cut short"),
        (sound[..sound.len() - 1].to_vec(), "cut short"),
        (with(16, &[0, 3]), "not a page size"),
        (with(18, &[4, 4]), "format version"),
        (with(100, &[0xff; 200]), "is corrupt"),
        (with(20 * 4096, &[0; 4096]), "is corrupt"),
        (with(in_a_row, b" 778"), "is corrupt"),
    ] {
        let path = server.scratch().join("bad.db");
        fs::write(&path, bytes).unwrap();
        let message = outcome(&mut command(&server, "import", "bad", &path)).expect_err(cause);
        assert!(
            message.contains("bad.db") && message.contains(cause),
            "{cause}: {message}"
        );
    }
    assert_eq!(query(&server, "app", "SHOW DATABASES").len(), 1);
    assert_eq!(staged_bytes(&server), 0);
}

#[test]
fn random_damage_is_refused_or_harmless() {
    let (server, mut random) = (Server::start(), seeded());
    let sound =
        fs::read(sqlite_file(&server, "sound", &format!("PRAGMA page_size = 512; {ROWS}")).0)
            .unwrap();
    for round in 0..40 {
        let mut bytes = sound.clone();
        let reach = if random.bool() { 512 } else { sound.len() };
        bytes[random.usize(..reach)] = random.u8(..);
        let (name, path) = (format!("d{round}"), server.scratch().join("damaged.db"));
        fs::write(&path, bytes).unwrap();
        match outcome(&mut command(&server, "import", &name, &path)) {
            Ok(()) => assert_eq!(query(&server, &name, "PRAGMA integrity_check"), ["ok"]),
            Err(message) => assert!(message.contains("the file "), "{message}"),
        }
    }
}

#[test]
fn wrong_names_and_paths_are_refused() {
    let mut server = Server::start();
    let (path, _) = sqlite_file(&server, "sound", ROWS);
    for name in ["../escape", "..", "a b", "a?replace", ""] {
        assert_fails(
            &mut command(&server, "import", name, &path),
            "not a database name",
        );
    }
    assert_fails(
        &mut command(&server, "import", "b", server.scratch()),
        "not a regular file",
    );
    let missing = server.scratch().join("missing.db");
    assert_fails(
        &mut command(&server, "import", "b", &missing),
        "missing.db: No such file",
    );
    assert!(!missing.exists());
    server.kill();
    assert_fails(&mut command(&server, "import", "b", &path), "--server");
}

#[test]
fn an_upload_that_breaks_off_leaves_nothing_and_frees_its_permit() {
    let server = Server::with(&["--max-transfers", "1"]);
    let (path, _) = sqlite_file(&server, "sound", ROWS);
    let bytes = fs::read(&path).unwrap();
    let mut socket = TcpStream::connect(server.http).unwrap();
    let length = bytes.len() + 1;
    let head = format!(
        "PUT /db/b/file HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: {length}\r\n\r\n"
    );
    socket.write_all(head.as_bytes()).unwrap();
    socket
        .read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()])
        .unwrap();
    socket.write_all(&bytes).unwrap();
    assert_fails(
        &mut command(&server, "import", "c", &path),
        "--max-transfers",
    );

    socket.shutdown(Shutdown::Write).unwrap();
    socket.read_to_end(&mut Vec::new()).unwrap();
    assert_eq!(staged_bytes(&server), 0);
    outcome(&mut command(&server, "import", "b", &path)).unwrap();
}
