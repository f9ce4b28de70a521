//! The layer on a real node and real sockets, under the smallest protocol that there can be.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::num::NonZeroUsize;
use std::sync::mpsc;
use std::time::Duration;

use dolerite_node::{Config, Credentials, FIRST_DATABASE, Frontend, Limits, ReceiptSet};
use parking_lot::Mutex;

use super::socket::{Handshake, SocketProtocol, serve};
use super::*;
use crate::tls::Tls;

const MAX_MESSAGE: usize = 1 << 20;

/// Where each connection leaves its pusher, by the port of its client.
static PUSHERS: Mutex<Vec<(u16, Pusher)>> = Mutex::new(Vec::new());

/// Echoes each line. `IS_DUPLEX` chooses between the two ways to wait for the client.
struct Echo<const IS_DUPLEX: bool>;

impl<const IS_DUPLEX: bool> Protocol for Echo<IS_DUPLEX> {
    type Session = Session;
    type Reply = ();

    fn encode_loss(&mut self, (): (), error: Error, output: &mut Vec<u8>) -> AfterLoss {
        self.encode_fatal(error, output);
        AfterLoss::Continue
    }
}

impl<const IS_DUPLEX: bool> SocketProtocol for Echo<IS_DUPLEX> {
    const ANNOUNCES_STOP: bool = true;

    async fn start(handshake: Handshake) -> Option<(Self, Handshake)> {
        Some((Self, handshake))
    }

    async fn serve(connection: &mut Connection<Self>) {
        let authenticator = connection.authenticator();
        let identity = authenticator
            .authenticate(Credentials::None { user: "test" })
            .await;
        connection.set_identity(identity.ok());
        connection.open_session(FIRST_DATABASE).await.unwrap();
        let port = connection.origin().address.port();
        PUSHERS.lock().push((port, connection.pusher()));
        let mut input = InputBuffer::new(1 << 10, 1 << 10);
        loop {
            while let Some(end) = memchr::memchr(b'\n', &input) {
                connection.output().extend(&input[..=end]);
                connection.end_reply(());
                input.consume(end + 1);
            }
            let is_open = match IS_DUPLEX {
                true => connection.exchange(&mut input, 0, false).await.is_ok(),
                false => {
                    connection.flush().await.is_ok()
                        && connection.receive(&mut input, 0).await.is_ok()
                }
            };
            if !is_open {
                return;
            }
        }
    }

    fn encode_fatal(&mut self, error: Error, output: &mut Vec<u8>) {
        writeln!(output, "{:?}", error.kind()).unwrap();
    }
}

struct Client {
    socket: BufReader<TcpStream>,
    pusher: Pusher,
}

impl Client {
    fn line(&mut self) -> String {
        let mut line = String::new();
        self.socket.read_line(&mut line).unwrap();
        line
    }

    fn send(&mut self, text: &str) {
        self.socket.get_mut().write_all(text.as_bytes()).unwrap();
    }

    fn push(&self, text: &'static str, reveals: Vec<ReceiptSet>) {
        self.pusher.push(text.into(), reveals).unwrap();
    }
}

/// Runs `test` against a new node, for each of the two ways to wait.
fn with_client(test: impl Fn(&Node, Client)) {
    connect::<false>(&test);
    connect::<true>(&test);
}

fn connect<const IS_DUPLEX: bool>(test: impl Fn(&Node, Client)) {
    let folder = tempfile::tempdir().unwrap();
    let config = Config {
        data: folder.path().join("data"),
        threads: NonZeroUsize::MIN,
        cache_database: None,
        cluster: None,
        limits: Limits {
            max_message: MAX_MESSAGE,
            ..Limits::default()
        },
        jobs_database: FIRST_DATABASE.to_owned(),
        backup: None,
        scrub: Default::default(),
        slow_statement: None,
    };
    let node = Node::start(&config).unwrap();
    let serve = |node, socket| serve::<Echo<IS_DUPLEX>>(node, socket, Tls::default());
    let address = node.listen(Frontend::Redis, ([127, 0, 0, 1], 0).into(), serve);
    let mut socket = TcpStream::connect(address.unwrap()).unwrap();
    socket
        .set_read_timeout(Some(Duration::from_secs(60)))
        .unwrap();
    socket.write_all(b"\n").unwrap();
    socket.read_exact(&mut [0]).unwrap();
    let port = socket.local_addr().unwrap().port();
    let pusher = PUSHERS
        .lock()
        .extract_if(.., |(one, _)| *one == port)
        .next();
    let client = Client {
        socket: BufReader::new(socket),
        pusher: pusher.unwrap().1,
    };
    test(&node, client);
}

#[test]
fn pushes_go_out_in_order_and_between_whole_replies() {
    with_client(|node, mut client| {
        client.send("one\nthe start of ");
        assert_eq!(client.line(), "one\n");
        client.push("first\n", Vec::new());
        client.push("second\n", Vec::new());
        assert_eq!([client.line(), client.line()], ["first\n", "second\n"]);
        client.send("two\n");
        assert_eq!(client.line(), "the start of two\n");
        node.stop().unwrap();
    });
}

#[test]
fn a_push_waits_for_its_commit_and_is_dropped_if_that_is_lost() {
    with_client(|node, mut client| {
        let (lost, lose) = ReceiptSet::remote();
        let (durable, confirm) = ReceiptSet::remote();
        client.push("lost\n", vec![lost]);
        client.push("durable\n", vec![durable]);
        client.push("later\n", Vec::new());
        let (sender, lines) = mpsc::channel();
        std::thread::spawn(move || sender.send(client.line()).and(sender.send(client.line())));
        lose(Err(Error::new(ErrorKind::Io, "the disk has failed")));
        assert!(lines.recv_timeout(Duration::from_millis(200)).is_err());
        confirm(Ok(()));
        assert_eq!(Vec::from_iter(lines), ["durable\n", "later\n"]);
        node.stop().unwrap();
    });
}

#[test]
fn a_client_that_leaves_pushes_unread_loses_its_connection() {
    with_client(|node, mut client| {
        let message = bytes::Bytes::from("x".repeat(9999) + "\n");
        let accepted =
            (0..10_000).take_while(|_| client.pusher.push(message.clone(), Vec::new()).is_ok());
        assert!(accepted.count() < 10_000);
        let lines = std::iter::repeat_with(|| client.line());
        assert_eq!(
            lines.into_iter().find(|line| *line != message).unwrap(),
            "TooBig\n"
        );
        assert_eq!(client.line(), "");
        node.stop().unwrap();
    });
}

#[test]
fn the_notice_of_a_shutdown_follows_earlier_pushes() {
    with_client(|node, mut client| {
        client.push("earlier\n", Vec::new());
        node.stop().unwrap();
        assert_eq!(
            [client.line(), client.line()],
            ["earlier\n", "ShuttingDown\n"]
        );
        assert_eq!(
            client.pusher.push("late\n".into(), Vec::new()),
            Err(QueueClosed)
        );
    });
}
