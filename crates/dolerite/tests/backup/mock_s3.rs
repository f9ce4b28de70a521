//! As much of S3 as a backup uses, on loopback. It counts requests and fails on demand. Like several
//! look-alikes, it refuses `aws-chunked` uploads and trailing checksums.

use std::collections::{BTreeMap, HashMap};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use percent_encoding::percent_decode_str;

use crate::support::Archive;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    Refuse,
    /// The request takes effect, but the client is told that it failed.
    LoseReply,
    /// No reply ever comes.
    Hang,
    /// The reply stops halfway through its body.
    Stall,
    Busy,
    /// What is stored or served has one wrong bit.
    Alter,
}

/// What the store makes of `If-None-Match`.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Conditions {
    #[default]
    Honoured,
    Ignored,
    Unknown,
}

type Rule = Box<dyn FnMut(&str, &str) -> Option<Fault> + Send>;

#[derive(Default)]
pub struct State {
    pub objects: BTreeMap<String, Vec<u8>>,
    /// The method and key of each request so far.
    pub requests: Vec<(String, String)>,
    pub faults: usize,
    pub bytes_served: usize,
    pub conditions: Conditions,
    rule: Option<Rule>,
}

pub struct MockS3 {
    state: Arc<Mutex<State>>,
    pub archive: Archive,
}

struct Request {
    method: String,
    key: String,
    query: HashMap<String, String>,
    headers: HashMap<String, String>,
    body: Vec<u8>,
}

/// A status, more header lines, and a body.
type Reply = (u16, String, Vec<u8>);

impl MockS3 {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let archive = Archive::in_bucket(&format!("http://{}", listener.local_addr().unwrap()));
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = shared.clone();
                thread::spawn(move || serve(&stream, &state));
            }
        });
        Self { state, archive }
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// `rule` is given the method and the key of each request.
    pub fn fail(&self, rule: impl FnMut(&str, &str) -> Option<Fault> + Send + 'static) {
        let mut state = self.state();
        state.rule = Some(Box::new(rule));
        state.faults = 0;
    }

    pub fn heal(&self) {
        self.state().rule = None;
    }

    /// The keys of the matching objects, in order.
    pub fn keys(&self, part: &str) -> Vec<String> {
        let mut keys = Vec::from_iter(self.state().objects.keys().cloned());
        keys.retain(|key| key.contains(part));
        keys
    }

    pub fn count(&self, part: &str) -> usize {
        self.keys(part).len()
    }
}

fn serve(mut stream: &TcpStream, state: &Mutex<State>) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut input = BufReader::new(stream);
    loop {
        let mut request = read_request(&mut input)?;
        let mut state = state.lock().unwrap();
        state
            .requests
            .push((request.method.clone(), request.key.clone()));
        let fault = state
            .rule
            .as_mut()
            .and_then(|rule| rule(&request.method, &request.key));
        state.faults += usize::from(fault.is_some());
        let (status, headers, body) = match fault {
            None | Some(Fault::Stall) => answer(request, &mut state),
            Some(Fault::Busy) => plain(503),
            Some(Fault::Alter) => {
                alter(&mut request.body);
                let mut reply = answer(request, &mut state);
                alter(&mut reply.2);
                reply
            }
            Some(Fault::Refuse) => plain(403),
            Some(Fault::LoseReply) => {
                answer(request, &mut state);
                plain(500)
            }
            Some(Fault::Hang) => continue,
        };
        state.bytes_served += body.len();
        drop(state);
        let head = format!(
            "HTTP/1.1 {status} -\r\nContent-Length: {}\r\nETag: \"1\"\r\n\
             Last-Modified: Thu, 01 Jan 2026 00:00:00 GMT\r\n{headers}\r\n",
            body.len()
        );
        let sent = body.len() >> usize::from(fault == Some(Fault::Stall));
        stream
            .write_all(&[head.as_bytes(), &body[..sent]].concat())
            .ok()?;
    }
}

fn alter(body: &mut [u8]) {
    if let Some(middle) = body.get_mut(body.len() / 2) {
        *middle ^= 1;
    }
}

fn read_request(input: &mut BufReader<&TcpStream>) -> Option<Request> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut lines = input.lines().map_while(Result::ok);
    let first = lines.next()?;
    let header = |line: String| {
        line.split_once(": ")
            .map(|(a, b)| (a.to_lowercase(), b.to_owned()))
    };
    let headers: HashMap<_, _> = lines.map_while(header).collect();
    let mut words = first.split(' ');
    let (method, target) = (words.next()?.to_owned(), words.next()?);
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
    let mut body = vec![
        0;
        headers
            .get("content-length")
            .map_or(0, |size| size.parse().unwrap())
    ];
    input.read_exact(&mut body).ok()?;
    Some(Request {
        method,
        key: decode(path.trim_start_matches("/backups").trim_start_matches('/')),
        query: pairs
            .map(|(name, value)| (name.to_owned(), decode(value)))
            .collect(),
        headers,
        body,
    })
}

fn plain(status: u16) -> Reply {
    (status, String::new(), Vec::new())
}

fn answer(request: Request, state: &mut State) -> Reply {
    let (objects, conditions) = (&mut state.objects, state.conditions);
    let Request {
        method,
        key,
        query,
        headers,
        body,
    } = request;
    let is_streamed =
        |value: &String| value.contains("aws-chunked") || value.starts_with("STREAMING");
    if headers.contains_key("x-amz-trailer") || headers.values().any(is_streamed) {
        return plain(501);
    }
    let xml = |root: &str, items: Vec<String>| {
        (
            200,
            String::new(),
            format!("<{root}>{}</{root}>", items.concat()).into(),
        )
    };
    let is_conditional = headers.contains_key("if-none-match");
    match (&*method, objects.get(&key)) {
        ("PUT", _) if is_conditional && conditions == Conditions::Unknown => plain(501),
        ("PUT", Some(_)) if is_conditional && conditions == Conditions::Honoured => plain(412),
        ("PUT", _) => {
            objects.insert(key, body);
            plain(200)
        }
        ("GET", _) if key.is_empty() => {
            let after = query.get("start-after").cloned().unwrap_or_default();
            let listed = objects
                .iter()
                .filter(|(key, _)| key.starts_with(&query["prefix"]) && **key > after);
            let item = |(key, bytes): (&String, &Vec<u8>)| {
                let (size, time) = (bytes.len(), "2026-01-01T00:00:00Z");
                format!(
                    "<Contents><Key>{key}</Key><Size>{size}</Size><LastModified>{time}</LastModified></Contents>"
                )
            };
            xml("ListBucketResult", listed.map(item).collect())
        }
        ("GET", Some(bytes)) => match headers.get("range") {
            None => (200, String::new(), bytes.clone()),
            Some(range) => {
                let (first, last) = range["bytes=".len()..].split_once('-').unwrap();
                let (first, size) = (first.parse().unwrap(), bytes.len());
                let last = last.parse::<usize>().unwrap().min(size - 1);
                (
                    206,
                    format!("Content-Range: bytes {first}-{last}/{size}\r\n"),
                    bytes[first..=last].into(),
                )
            }
        },
        ("POST", _) => {
            let body = String::from_utf8(body).unwrap();
            let keys = body
                .split("<Key>")
                .filter_map(|part| part.split_once("</Key>"));
            let delete = |(key, _): (&str, &str)| {
                objects.remove(key);
                format!("<Deleted><Key>{key}</Key></Deleted>")
            };
            xml("DeleteResult", keys.map(delete).collect())
        }
        _ => plain(404),
    }
}
