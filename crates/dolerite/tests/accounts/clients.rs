//! Logging in with each client.

use std::process::Output;

use base64::prelude::{BASE64_STANDARD, Engine};
use postgres::{Client, Config, NoTls};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use crate::common::{Server, failure, rows};

pub const ADMIN_PASSWORD: &str = "admin's own secret";
pub const DENIED: &str = "42501";
pub const UNAUTHENTICATED: &str = "28P01";
pub const UNKNOWN_DATABASE: &str = "3D000";

/// Starts a server with the user `admin`, and logs in as that user.
pub fn guarded(flags: &[&str]) -> (Server, Client) {
    let server = Server::with(&[&["--admin-password", ADMIN_PASSWORD], flags].concat());
    let client = admin(&server, "app");
    (server, client)
}

pub fn admin(server: &Server, database: &str) -> Client {
    log_in(server, "admin", ADMIN_PASSWORD, database).unwrap()
}

/// Creates a user with the password `pw`, grants `rights` on `app`, and logs in.
pub fn member(server: &Server, name: &str, rights: &str) -> Client {
    let sql = format!("CREATE USER {name} PASSWORD 'pw'; GRANT {rights} ON DATABASE app TO {name}");
    rows(&mut admin(server, "app"), &sql);
    log_in(server, name, "pw", "app").unwrap()
}

pub fn config(server: &Server, user: &str, password: &str, database: &str) -> Config {
    let mut config = Config::new();
    config.hostaddr(server.pg.ip()).port(server.pg.port());
    config.host("localhost").dbname(database);
    config.user(user).password(password);
    config
}

pub fn log_in(
    server: &Server,
    user: &str,
    password: &str,
    database: &str,
) -> Result<Client, postgres::Error> {
    config(server, user, password, database).connect(NoTls)
}

/// The SQLSTATE and message of a login that must fail.
#[track_caller]
pub fn refusal(server: &Server, user: &str, password: &str, database: &str) -> (String, String) {
    let error = log_in(server, user, password, database).err().unwrap();
    let error = error.as_db_error().unwrap();
    (error.code().code().to_owned(), error.message().to_owned())
}

#[track_caller]
pub fn assert_fails(client: &mut Client, sql: &str, code: &str, part: &str) {
    let (actual, message) = failure(client, sql);
    let is_expected = actual == code && message.contains(part);
    assert!(is_expected, "{sql}: {actual} {message}");
}

/// Expects `sql` to fail because the log cannot be written: the outcome is unknown, the disk is full, or it met
/// another client's change that then failed.
#[track_caller]
pub fn assert_fails_to_log(client: &mut Client, sql: &str) {
    let (code, message) = failure(client, sql);
    let is_expected = ["08007", "53100", "40001"].contains(&code.as_str());
    assert!(is_expected, "{sql}: {code} {message}");
}

/// What an HTTP request logs in with.
#[derive(Clone, Copy)]
pub enum Login<'a> {
    Nobody,
    /// The text is `user:password`.
    Basic(&'a str),
    Token(&'a str),
}

/// Makes an HTTP request, and returns the status and the body of the reply.
pub fn request(method: &str, url: &str, login: Login, body: &[u8]) -> (u16, Vec<u8>) {
    let mut request = ureq::http::Request::builder().method(method).uri(url);
    if method == "POST" {
        request = request.header("Content-Type", "application/json");
    }
    request = match login {
        Login::Nobody => request,
        Login::Basic(pair) => {
            let encoded = BASE64_STANDARD.encode(pair);
            request.header("Authorization", format!("Basic {encoded}"))
        }
        Login::Token(token) => request.header("Authorization", format!("Bearer {token}")),
    };
    let config = ureq::Agent::config_builder().http_status_as_error(false);
    let agent = config.proxy(None).build().new_agent();
    let reply = match body {
        [] => agent.run(request.body(()).unwrap()),
        _ => agent.run(request.body(body).unwrap()),
    };
    let mut reply = reply.unwrap();
    let body = reply.body_mut().read_to_vec().unwrap();
    (reply.status().as_u16(), body)
}

/// Makes an HTTP request, and returns the body of the reply, a space and the status.
pub fn call(method: &str, url: &str, login: Login, body: &[u8]) -> String {
    let (status, body) = request(method, url, login, body);
    format!("{} {status}", String::from_utf8_lossy(&body))
}

pub fn get(url: &str, login: Login) -> String {
    call("GET", url, login, b"")
}

pub fn printed(output: Output) -> Result<String, String> {
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    match output.status.success() {
        true => Ok(text(&output.stdout)),
        false => Err(text(&output.stderr)),
    }
}

/// While `action` runs, the server can write to no file.
pub fn with_full_disk(server: &Server, action: impl FnOnce()) {
    let usual = getrlimit(Resource::Fsize);
    let current = Some(0);
    let set = |limit| prlimit(Some(server.pid()), Resource::Fsize, limit).unwrap();
    set(Rlimit { current, ..usual });
    action();
    set(usual);
}
