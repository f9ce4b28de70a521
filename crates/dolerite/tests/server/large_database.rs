//! SQLite never uses the page at 1 GiB, where its locks live, so a larger database has a hole there.

use postgres::Client;

use crate::common::{Server, rows};
use crate::support::{one, run, series, sqlite_rows};

const GIB: u64 = 1 << 30;
const CHECK: &str = "SELECT count(*), sum(length(body)) FROM crossing JOIN copy USING (id, body)";
const INTACT: [&str; 1] = ["8|8000000"];

fn size(client: &mut Client) -> u64 {
    let product = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
    one(client, product).parse().unwrap()
}

#[test]
fn a_database_grows_past_the_lock_page() {
    let mut server = Server::start();
    let mut client = server.connect();
    let copy = format!(
        "INSERT INTO copy SELECT i, randomblob(1000000) FROM {}",
        series(8)
    );
    run(&mut client, "PRAGMA page_size = 65536");
    run(
        &mut client,
        "CREATE TABLE filler(body); CREATE TABLE copy(id INTEGER PRIMARY KEY, body);
         CREATE TABLE crossing(id INTEGER PRIMARY KEY, body)",
    );
    run(&mut client, &copy);
    // Zeros take next to no room in the log.
    while let room @ 1_000_000.. = GIB - 4_000_000 - size(&mut client) {
        let length = (room - 500_000).min(32 << 20);
        run(
            &mut client,
            &format!("INSERT INTO filler VALUES (zeroblob({length}))"),
        );
    }
    run(&mut client, "INSERT INTO crossing SELECT * FROM copy");
    assert!(size(&mut client) > GIB);

    server.restart();
    let mut client = server.connect();
    assert_eq!(rows(&mut client, CHECK), INTACT);
    run(&mut client, "VACUUM");
    assert!(size(&mut client) > GIB);

    server.restart();
    assert_eq!(rows(&mut server.connect(), CHECK), INTACT);
    assert!(server.stop().success());
    let sqlite = rusqlite::Connection::open(server.data().join("databases/app.db")).unwrap();
    assert_eq!(sqlite_rows(&sqlite, CHECK).unwrap(), INTACT);
    assert_eq!(
        sqlite_rows(&sqlite, "PRAGMA integrity_check").unwrap(),
        ["ok"]
    );
}
