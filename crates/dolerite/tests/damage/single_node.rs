//! With no replica: an error for what is damaged and service for the rest, or else a repair from the backup.

use tempfile::TempDir;

use super::*;

#[track_caller]
fn assert_refused(server: &Server, sql: &str, page: usize) {
    let expected = format!("page {page} of {} is damaged", file_of(server).display());
    assert_eq!(
        failure(&mut server.connect(), sql),
        ("XX001".to_owned(), expected)
    );
}

#[track_caller]
fn assert_others_are_served(server: &Server) {
    rows(&mut connect(server, "other"), "INSERT INTO t VALUES (1)");
    assert_eq!(server.get("/health").unwrap().0, 200);
}

fn with_backup(more: &[&str]) -> (Server, TempDir) {
    let folder = scratch();
    let flag = format!("--backup=file://{}", folder.path().display());
    let server = saved(&[&[flag.as_str()], more].concat());
    eventually("the backup is shipping", || {
        (server.cluster_status()["backup"]["state"] == "shipping").then_some(())
    });
    (server, folder)
}

#[test]
fn only_the_statements_that_need_a_rotten_page_fail() {
    let mut server = saved(&[]);
    let page = rot(&file_of(&server));
    assert_refused(&server, BALANCE, page);
    assert_refused(
        &server,
        "UPDATE accounts SET visits = 1 WHERE id = 1500",
        page,
    );
    assert_refused(&server, "UPDATE OR FAIL accounts SET visits = 1", page);
    assert_refused(&server, "CREATE TABLE copy AS SELECT * FROM accounts", page);
    assert_refused(&server, "VACUUM", page);
    assert_refused(&server, "CREATE DATABASE branch FROM app", page);
    assert_eq!(
        one(&server, "SELECT visits FROM accounts WHERE id = 1"),
        "0"
    );
    one(&server, "UPDATE accounts SET visits = 1 WHERE id = 1");
    assert_others_are_served(&server);

    let named = format!(
        "app: page {page} of {} is damaged",
        file_of(&server).display()
    );
    for flags in [&[][..], &["--repair"]] {
        let output = problems(&server, flags);
        assert!(output.contains(&named), "{output}");
    }
    let export = server.scratch().join("export.db");
    assert!(
        !server
            .command(&["export", "app", export.to_str().unwrap()])
            .status
            .success()
    );
    assert!(log_of(&server).contains("there is no replica and no backup"));

    assert!(
        !server.stop().success(),
        "a stop must not claim that the files are whole"
    );
    server.restart();
    assert_refused(&server, BALANCE, page);
    rows(&mut connect(&server, "other"), "DROP DATABASE app");
    server.run(&["verify"]);
    assert!(server.stop().success());
}

#[test]
fn a_page_that_was_just_read_is_checked_again_once_its_file_is_written_to() {
    let server = saved(&[]);
    let mut client = server.connect();
    assert_eq!(rows(&mut client, BALANCE), [TRUE_BALANCE]);
    let page = rot(&file_of(&server));
    let message = failure(
        &mut client,
        "INSERT INTO accounts (note) SELECT note FROM accounts WHERE id = 1500",
    )
    .1;
    assert!(message.starts_with(&format!("page {page} of")), "{message}");
    eventually("reads are refused", || try_rows(&mut client, BALANCE).err());
}

#[test]
fn rot_under_a_logged_write_fails_only_its_page_after_a_kill() {
    let mut server = saved(&[]);
    one(&server, "UPDATE accounts SET visits = 1 WHERE id = 1500");
    server.kill();
    let good = fs::read(file_of(&server)).unwrap();
    let page = rot(&file_of(&server));
    server.restart();
    assert_refused(&server, BALANCE, page);
    assert_eq!(one(&server, NEIGHBOUR), "1");
    assert_others_are_served(&server);

    // An older copy of the file is enough, since the log has been kept.
    let older = server.scratch().join("older.db");
    fs::write(&older, good).unwrap();
    fs::rename(older, file_of(&server)).unwrap();
    server.run(&["verify", "--repair"]);
    assert_eq!(
        one(&server, "SELECT visits, note FROM accounts WHERE id = 1500"),
        "1|balance=1000"
    );
}

#[test]
fn a_file_that_is_missing_at_the_start_fails_only_its_database() {
    let mut server = saved(&[]);
    one(&server, "UPDATE accounts SET visits = 1");
    server.kill();
    fs::remove_file(file_of(&server)).unwrap();
    server.restart();
    assert_others_are_served(&server);
    assert_refused(&server, BALANCE, 1);
    assert!(log_of(&server).contains("app.db is missing"));
}

#[test]
fn a_file_that_is_cut_short_under_readers_fails_only_its_database() {
    const ALL: &str = "SELECT sum(length(note)) FROM accounts";
    let server = saved(&[]);
    let expected = one(&server, ALL);
    let (sender, started) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            let (mut client, sender, expected) = (server.connect(), sender.clone(), &expected);
            scope.spawn(move || {
                while let Ok(answer) = try_rows(&mut client, ALL) {
                    assert_eq!(answer.concat(), *expected);
                    let _ = sender.send(());
                }
            });
        }
        started.iter().take(30).for_each(drop);
        open(&file_of(&server)).set_len(10 * 4096).unwrap();
    });
    assert_eq!(one(&server, NEIGHBOUR), "1");
    assert_others_are_served(&server);
    let output = problems(&server, &[]);
    assert!(output.contains("app.db are damaged: 11 to "), "{output}");
}

#[test]
fn a_rotten_page_is_repaired_from_the_backup() {
    let (server, _backup) = with_backup(&[]);
    one(&server, "UPDATE accounts SET visits = 1 WHERE id = 1");
    let page = rot(&file_of(&server));
    let output = server.run(&["verify", "--repair"]);
    assert!(
        output.contains(&format!("Repaired: local: app: page {page} of")),
        "{output}"
    );
    assert!(has_true_balance(&file_of(&server)));
    assert!(log_of(&server).contains("repaired 1 page of database \"app\" from the backup"));

    rot(&file_of(&server));
    eventually("VACUUM succeeds", || {
        try_rows(&mut server.connect(), "VACUUM").ok()
    });
    assert_eq!(one(&server, BALANCE), TRUE_BALANCE);
}

#[test]
fn the_scrub_finds_what_nobody_reads() {
    let (server, _backup) = with_backup(&["--scrub-interval=100ms"]);
    rot(&file_of(&server));
    eventually("the page is repaired", || {
        has_true_balance(&file_of(&server)).then_some(())
    });
}

#[test]
fn a_lost_file_is_fetched_from_the_backup_with_or_without_its_hashes() {
    for loses_hashes in [false, true] {
        let (mut server, _backup) = with_backup(&[]);
        one(&server, "UPDATE accounts SET visits = 7 WHERE id % 100 = 0");
        server.kill();
        fs::remove_file(file_of(&server)).unwrap();
        if loses_hashes {
            fs::remove_dir_all(server.data().join("shards/0/hashes")).unwrap();
        }
        server.restart();
        assert_true_balance(&server);
        server.run(&["verify", "--repair"]);
        assert_eq!(one(&server, "SELECT sum(visits) FROM accounts"), "210");
        assert!(server.stop().success());
    }
}

#[test]
fn damage_to_the_users_is_repaired_before_the_start() {
    let (mut server, _backup) = with_backup(&[]);
    one(
        &server,
        "CREATE USER admin SUPERUSER PASSWORD 'long-enough'",
    );
    assert!(server.stop().success());
    let path = server
        .data()
        .join(format!("databases/{}.db", dolerite_node::SYSTEM_DATABASE));
    open(&path).set_len(4096).unwrap();
    server.restart();
    assert!(Client::connect(&server.url("app"), NoTls).is_err());
    let url = format!("postgres://admin:long-enough@{}/app", server.pg);
    assert_eq!(
        rows(&mut Client::connect(&url, NoTls).unwrap(), BALANCE),
        [TRUE_BALANCE]
    );
}

#[test]
fn a_cursor_that_was_left_open_checks_its_page_again() {
    let server = saved(&[]);
    let mut client = server.connect();
    let mut transaction = client.transaction().unwrap();
    let portal = transaction
        .bind(
            "SELECT CAST(note AS TEXT) FROM accounts WHERE id >= 1499",
            &[],
        )
        .unwrap();
    transaction.query_portal(&portal, 1).unwrap();
    let page = rot(&file_of(&server));
    eventually("reads are refused", || {
        try_rows(&mut server.connect(), BALANCE).err()
    });
    // The other session's refusal may come a moment before this one's checks run out.
    std::thread::sleep(std::time::Duration::from_secs(2));
    let error = transaction.query_portal(&portal, 1).unwrap_err();
    assert!(
        error
            .as_db_error()
            .unwrap()
            .message()
            .starts_with(&format!("page {page} of"))
    );
}

#[test]
fn a_good_copy_that_is_put_in_place_repairs_a_file_whose_hashes_are_lost_too() {
    for is_renamed in [false, true] {
        let mut server = saved(&[]);
        assert!(server.stop().success());
        let good = server.scratch().join("good.db");
        fs::copy(file_of(&server), &good).unwrap();
        fs::remove_dir_all(server.data().join("shards/0/hashes")).unwrap();
        rot(&file_of(&server));
        server.restart();
        assert_eq!(failure(&mut server.connect(), NEIGHBOUR).0, "XX001");
        match is_renamed {
            true => fs::rename(good, file_of(&server)).unwrap(),
            false => drop(fs::copy(good, file_of(&server))),
        }
        assert_true_balance(&server);
    }
}

#[test]
fn a_file_that_cannot_be_opened_stops_no_start() {
    let mut server = saved(&[]);
    one(&server, "UPDATE accounts SET visits = 1 WHERE id = 1");
    let hashes = fs::read_dir(server.data().join("shards/0/hashes")).unwrap();
    let hashes = Vec::from_iter(hashes.map(|entry| entry.unwrap().path()));
    for (files, is_served) in [(hashes, true), (vec![file_of(&server)], false)] {
        server.kill();
        for path in &files {
            fs::remove_file(path).unwrap();
            std::os::unix::fs::symlink(path, path).unwrap();
        }
        server.restart();
        assert_eq!(try_rows(&mut server.connect(), BALANCE).is_ok(), is_served);
        assert_others_are_served(&server);
    }
}

#[test]
fn a_file_that_cannot_be_written_again_is_tried_with_pauses() {
    let mut server = saved(&[]);
    server.limit_file_size(Some(64 << 10));
    fs::remove_file(file_of(&server)).unwrap();
    let count = || log_of(&server).matches("cannot repair").count();
    eventually("it has been tried twice", || (count() >= 2).then_some(()));
    assert!(count() < 20);
    server.limit_file_size(None);
    assert_true_balance(&server);
}
