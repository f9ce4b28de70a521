//! A server that speaks just enough of the PostgreSQL protocol for pgbench, and answers every statement
//! with the same row. What it costs is the kernel's share of a request, which no database can go below.

use std::io::{ErrorKind, Read, Write};
use std::net::SocketAddr;

use anyhow::{Result, bail, ensure};
use bytes::{Buf, BufMut, BytesMut};
use mio::net::{TcpListener, TcpStream};
use mio::{Events, Interest, Poll, Token};
use slab::Slab;

const LISTENER: Token = Token(usize::MAX);
/// One column `v` of type `int8`, as text.
const DESCRIPTION: &[u8] = b"\0\x01v\0\0\0\0\0\0\0\0\0\0\x14\0\x08\xff\xff\xff\xff\0\0";
const ROW: &[u8] = b"\0\x01\0\0\0\x0512345";
/// Replies that leave together wake a sleeping client once. With more, it would wait for the last.
const REPLIES_PER_BURST: usize = 16;

struct Client {
    socket: TcpStream,
    has_started: bool,
    input: BytesMut,
    output: BytesMut,
}

/// Prints its address, and serves until it is killed.
pub fn serve(address: SocketAddr) -> Result<()> {
    let (mut poll, mut listener) = (Poll::new()?, TcpListener::bind(address)?);
    (poll.registry()).register(&mut listener, LISTENER, Interest::READABLE)?;
    println!("{}", listener.local_addr()?);
    let (mut clients, mut buffer) = (Slab::<Client>::new(), vec![0; 64 << 10]);
    let mut events = Events::with_capacity(REPLIES_PER_BURST);
    loop {
        poll.poll(&mut events, None)?;
        for Token(key) in events.iter().map(|event| event.token()) {
            if Token(key) == LISTENER {
                accept(&listener, &poll, &mut clients)?;
            } else if !clients[key].receive(&mut buffer)? {
                clients.remove(key);
            }
        }
        for Token(key) in events.iter().map(|event| event.token()) {
            if let Some(Client { socket, output, .. }) = clients.get_mut(key) {
                // A client that waits for its replies never fills the socket's buffer.
                socket.write_all(output)?;
                output.clear();
            }
        }
    }
}

fn accept(listener: &TcpListener, poll: &Poll, clients: &mut Slab<Client>) -> Result<()> {
    loop {
        let mut socket = match listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            accepted => accepted?.0,
        };
        socket.set_nodelay(true)?;
        let token = Token(clients.vacant_key());
        (poll.registry()).register(&mut socket, token, Interest::READABLE)?;
        clients.insert(Client {
            socket,
            has_started: false,
            input: BytesMut::new(),
            output: BytesMut::new(),
        });
    }
}

impl Client {
    /// Returns whether the client is still there.
    fn receive(&mut self, buffer: &mut [u8]) -> Result<bool> {
        loop {
            let length = match self.socket.read(buffer) {
                Ok(0) => return Ok(false),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                received => received?,
            };
            self.input.extend_from_slice(&buffer[..length]);
            if length < buffer.len() {
                break;
            }
        }
        while let Some(kind) = self.take_message()? {
            let replies: &[(u8, &[u8])] = match kind {
                0 => &[
                    (b'R', &[0; 4]),
                    (b'S', b"server_version\x0018.0\0"),
                    (b'Z', b"I"),
                ],
                b'P' => &[(b'1', b"")],
                b'B' => &[(b'2', b"")],
                b'D' => &[(b'T', DESCRIPTION)],
                b'E' => &[(b'D', ROW), (b'C', b"SELECT 1\0")],
                b'S' => &[(b'Z', b"I")],
                b'X' => return Ok(false),
                other => bail!("it does not know the message {:?}", char::from(other)),
            };
            for (kind, body) in replies {
                self.output.put_u8(*kind);
                self.output.put_u32(4 + body.len() as u32);
                self.output.put_slice(body);
            }
        }
        Ok(true)
    }

    /// The kind of the next message, if all of it has come. The first has none, and gives 0.
    fn take_message(&mut self) -> Result<Option<u8>> {
        let start = usize::from(self.has_started);
        let Some(mut length) = self.input.get(start..start + 4) else {
            return Ok(None);
        };
        let length = length.get_u32() as usize;
        ensure!(length >= 4, "a message has the length {length}");
        if self.input.len() < start + length {
            return Ok(None);
        }
        let kind = if self.has_started { self.input[0] } else { 0 };
        self.input.advance(start + length);
        self.has_started = true;
        Ok(Some(kind))
    }
}
