//! A small Hrana client that hides nothing.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use serde_json::{Value, json};
use ureq::http::Response;
use ureq::{Agent, Body};

use crate::common::Server;

pub struct Stream {
    address: SocketAddr,
    pub prefix: String,
    pub headers: Vec<(&'static str, String)>,
    pub baton: Value,
}

impl Stream {
    pub fn new(server: &Server) -> Self {
        Self {
            address: server.http,
            prefix: String::new(),
            headers: Vec::new(),
            baton: Value::Null,
        }
    }

    /// On a connection of its own, so that every baton moves between connections.
    pub fn post(&self, route: &str, body: &str) -> Response<Body> {
        let config = Agent::config_builder()
            .http_status_as_error(false)
            .proxy(None);
        let agent: Agent = config
            .timeout_global(Some(Duration::from_secs(60)))
            .build()
            .into();
        let mut request = agent.post(format!("http://{}{}{route}", self.address, self.prefix));
        for (name, value) in &self.headers {
            request = request.header(*name, value);
        }
        request.send(body.as_bytes()).unwrap()
    }

    /// The results, or the status and error with which the pipeline was refused.
    pub fn try_send(&mut self, requests: Value) -> Result<Vec<Value>, (u16, Value)> {
        let body = json!({"baton": self.baton, "requests": requests});
        let reply = self.post("/v3/pipeline", &body.to_string());
        assert_eq!(reply.headers()["content-type"], "application/json");
        let status = reply.status().as_u16();
        let mut reply: Value = serde_json::from_str(&text_of(reply)).unwrap();
        if status != 200 {
            return Err((status, reply));
        }
        self.baton = reply["baton"].take();
        Ok(serde_json::from_value(reply["results"].take()).unwrap())
    }

    #[track_caller]
    pub fn send(&mut self, requests: Value) -> Vec<Value> {
        self.try_send(requests).unwrap()
    }

    #[track_caller]
    pub fn one(&mut self, request: Value) -> Value {
        self.send(json!([request])).remove(0)
    }

    /// The status and code with which a pipeline is refused.
    #[track_caller]
    pub fn refusal(&mut self) -> String {
        let (status, error) = self.try_send(json!([execute("SELECT 1")])).unwrap_err();
        format!("{status} {}", error["code"].as_str().unwrap())
    }

    /// Runs the statements in one pipeline, and gives the [`brief`] of each.
    #[track_caller]
    pub fn run_all(&mut self, statements: &[&str]) -> Vec<String> {
        let requests = statements.iter().map(|sql| execute(sql)).collect();
        self.send(requests).iter().map(brief).collect()
    }

    #[track_caller]
    pub fn run(&mut self, sql: &str) -> String {
        self.run_all(&[sql]).remove(0)
    }

    #[track_caller]
    pub fn set_up(&mut self, script: &str) {
        assert_eq!(self.one(sequence(script))["error"], Value::Null);
    }

    /// For each step, its rows, its error's code, or `skipped`.
    #[track_caller]
    pub fn batch(&mut self, steps: Value) -> Vec<String> {
        let reply = self.one(json!({"type": "batch", "batch": {"steps": steps}}));
        let list = |name: &str| {
            reply["response"]["result"][name]
                .as_array()
                .unwrap()
                .clone()
        };
        let step =
            |(result, error): (Value, Value)| match (result.is_null(), error["code"].as_str()) {
                (true, None) => "skipped".to_owned(),
                (true, Some(code)) => code.to_owned(),
                (false, None) => rows_of(&result),
                (false, Some(_)) => panic!("a step has both a result and an error"),
            };
        assert_eq!(list("step_results").len(), list("step_errors").len());
        list("step_results")
            .into_iter()
            .zip(list("step_errors"))
            .map(step)
            .collect()
    }

    /// The lines after the first, as they are read.
    pub fn cursor(&mut self, steps: Value) -> impl Iterator<Item = Value> + use<> {
        let body = json!({"baton": self.baton, "batch": {"steps": steps}});
        let reply = self.post("/v3/cursor", &body.to_string());
        let lines =
            std::io::BufRead::lines(std::io::BufReader::new(reply.into_body().into_reader()));
        let mut lines = lines.map(|line| serde_json::from_str::<Value>(&line.unwrap()).unwrap());
        self.baton = lines.next().unwrap()["baton"].take();
        assert!(self.baton.is_string());
        lines
    }
}

pub fn text_of(reply: Response<Body>) -> String {
    std::io::read_to_string(reply.into_body().into_reader()).unwrap()
}

pub fn execute(sql: &str) -> Value {
    json!({"type": "execute", "stmt": {"sql": sql}})
}

pub fn sequence(sql: &str) -> Value {
    json!({"type": "sequence", "sql": sql})
}

pub fn step(sql: &str) -> Value {
    json!({"stmt": {"sql": sql}})
}

pub fn step_if(kind: &str, other: usize, sql: &str) -> Value {
    json!({"condition": {"type": kind, "step": other}, "stmt": {"sql": sql}})
}

/// An error's code, or else the rows, as `a|b, c|d`.
pub fn brief(result: &Value) -> String {
    match result["type"].as_str().unwrap() {
        "error" => result["error"]["code"].as_str().unwrap().to_owned(),
        _ => rows_of(&result["response"]["result"]),
    }
}

fn rows_of(result: &Value) -> String {
    let cell = |cell: &Value| match &cell["value"] {
        Value::String(text) => text.clone(),
        other => other.to_string(),
    };
    let row = |row: &Value| {
        row.as_array()
            .unwrap()
            .iter()
            .map(cell)
            .collect::<Vec<_>>()
            .join("|")
    };
    let rows = result["rows"].as_array().into_iter().flatten();
    rows.map(row).collect::<Vec<_>>().join(", ")
}

#[track_caller]
pub fn assert_mentions(error: &Value, words: &str) {
    let message = error["message"].as_str().unwrap_or_default();
    assert!(message.contains(words), "no {words:?} in {error}");
}

pub fn send_raw(server: &Server, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(server.http).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(30)))
        .unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    socket
}

/// All that the server sends before it closes the connection.
pub fn raw(server: &Server, bytes: &str) -> String {
    let mut reply = String::new();
    send_raw(server, bytes).read_to_string(&mut reply).unwrap();
    reply
}
