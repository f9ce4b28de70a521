//! Runs each `slt/*.slt` file against a server of its own. A case that is only statements, with the rows or errors
//! that they give, belongs in such a file.
//!
//! The format is that of the `sqllogictest` crate. An error reads `SQLSTATE: message`, with ` HINT: …` if it has one.

use std::future::ready;
use std::{fs, io};

use postgres::{Client, SimpleQueryMessage};
use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};

use crate::common::Server;

struct Connection(Client);

impl DB for Connection {
    type Error = io::Error;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, sql: &str) -> io::Result<DBOutput<DefaultColumnType>> {
        let mut rows = Vec::new();
        for message in self.0.simple_query(sql).map_err(describe)? {
            if let SimpleQueryMessage::Row(row) = message {
                let values = (0..row.len()).map(|index| row.get(index).unwrap_or("NULL"));
                rows.push(Vec::from_iter(values.map(str::to_owned)));
            }
        }
        let types = vec![DefaultColumnType::Any; rows.first().map_or(0, Vec::len)];
        Ok(DBOutput::Rows { types, rows })
    }
}

fn describe(error: postgres::Error) -> io::Error {
    let error = error.as_db_error().unwrap_or_else(|| panic!("{error:?}"));
    let hint = error
        .hint()
        .map(|hint| format!(" HINT: {hint}"))
        .unwrap_or_default();
    io::Error::other(format!(
        "{}: {}{hint}",
        error.code().code(),
        error.message()
    ))
}

#[test]
fn every_file_gives_its_expected_results() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/slt");
    let mut failures = Vec::new();
    for file in fs::read_dir(folder).unwrap() {
        let server = Server::start();
        let mut runner = Runner::new(|| ready(Ok(Connection(server.connect()))));
        if let Err(error) = runner.run_file(file.unwrap().path()) {
            failures.push(error.to_string());
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
