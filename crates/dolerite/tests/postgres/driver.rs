//! tokio-postgres, through its blocking wrapper. It describes every statement, checks the types
//! that it is told, and sends and receives in binary.

use std::io::{Read, Write};
use std::time::{Duration, SystemTime};

use postgres::Client;
use postgres::binary_copy::{BinaryCopyInWriter, BinaryCopyOutIter};
use postgres::error::SqlState;
use postgres::fallible_iterator::FallibleIterator;
use postgres::types::{FromSqlOwned, ToSql, Type};

use crate::common::Server;

fn round_trip<T>(client: &mut Client, declared: &str, value: T)
where
    T: ToSql + FromSqlOwned + Sync + PartialEq + std::fmt::Debug,
{
    client
        .batch_execute(&format!(
            "DROP TABLE IF EXISTS t; CREATE TABLE t(v {declared})"
        ))
        .unwrap();
    assert_eq!(
        client
            .execute("INSERT INTO t VALUES ($1), ($2)", &[&value, &None::<T>])
            .unwrap(),
        2
    );
    let rows = client
        .query("SELECT v FROM t WHERE v = $1 OR v IS NULL", &[&value])
        .unwrap();
    assert_eq!(
        rows.iter()
            .map(|row| row.get(0))
            .collect::<Vec<Option<T>>>(),
        [Some(value), None]
    );
}

#[test]
fn values_go_there_and_back() {
    let server = Server::start();
    let client = &mut server.connect();
    let moment = SystemTime::UNIX_EPOCH + Duration::from_micros(1_767_225_600_123_456);
    round_trip(client, "BOOLEAN", true);
    round_trip(client, "SMALLINT", i16::MIN);
    round_trip(client, "INT4", i32::MAX);
    round_trip(client, "INTEGER", i64::MIN);
    round_trip(client, "REAL", 0.1 + 0.2);
    round_trip(client, "TEXT", "naïve 'text'".to_owned());
    round_trip(client, "BLOB", vec![0_u8, 255, 65]);
    round_trip(client, "TIMESTAMP", moment);
    round_trip(client, "TIMESTAMPTZ", moment);
}

#[test]
fn aggregates_transactions_and_errors() {
    let server = Server::start();
    let mut client = server.connect();
    client
        .batch_execute("CREATE TABLE t(id INTEGER PRIMARY KEY, name TEXT)")
        .unwrap();
    let insert = client.prepare("INSERT INTO t VALUES ($2, $1)").unwrap();
    let mut transaction = client.transaction().unwrap();
    for id in [1_i64, 2, 3] {
        transaction.execute(&insert, &[&"kept", &id]).unwrap();
    }
    let mut inner = transaction.transaction().unwrap();
    let error = inner.execute(&insert, &[&"twice", &1_i64]).unwrap_err();
    assert_eq!(error.code(), Some(&SqlState::UNIQUE_VIOLATION));
    inner.rollback().unwrap();
    let portal = transaction.bind("SELECT id FROM t", &[]).unwrap();
    let batches = [(); 3].map(|()| transaction.query_portal(&portal, 2).unwrap().len());
    assert_eq!(batches, [2, 1, 0]);
    transaction.commit().unwrap();

    client.batch_execute("DISCARD ALL").unwrap();
    let row = client
        .query_one("SELECT count(*), sum(id), avg(id), max(name) FROM t", &[])
        .unwrap();
    assert_eq!(
        (row.get(0), row.get(1), row.get(2), row.get(3)),
        (3_i64, 6_i64, 2.0, "kept")
    );
}

#[test]
fn copy_in_text_and_in_binary() {
    let server = Server::start();
    let mut client = server.connect();
    client
        .batch_execute("CREATE TABLE t(id INTEGER, name TEXT)")
        .unwrap();
    let mut text = client.copy_in("COPY t FROM STDIN").unwrap();
    text.write_all(b"1\tone\n").unwrap();
    assert_eq!(text.finish().unwrap(), 1);
    let types = [Type::INT8, Type::TEXT];
    let mut binary =
        BinaryCopyInWriter::new(client.copy_in("COPY t FROM STDIN BINARY").unwrap(), &types);
    binary.write(&[&2_i64, &"two"]).unwrap();
    assert_eq!(binary.finish().unwrap(), 1);

    let mut csv = String::new();
    client
        .copy_out("COPY t TO STDOUT CSV")
        .unwrap()
        .read_to_string(&mut csv)
        .unwrap();
    assert_eq!(csv, "1,one\n2,two\n");
    let rows = BinaryCopyOutIter::new(client.copy_out("COPY t TO STDOUT BINARY").unwrap(), &types);
    let rows: Vec<(i64, String)> = rows
        .map(|row| Ok((row.get(0), row.get(1))))
        .collect()
        .unwrap();
    assert_eq!(rows, [(1, "one".to_owned()), (2, "two".to_owned())]);
}
