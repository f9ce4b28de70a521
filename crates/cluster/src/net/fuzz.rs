//! Fuzz properties for the frames of a link whose other end has proved nothing yet.

use std::io::{Cursor, ErrorKind};
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use dolerite_fuzzkit::{Check, however_cut, seeds};
use tokio::io::{AsyncRead, AsyncReadExt, empty, sink};

use super::Link;

const MAX_FRAME: usize = 1000;

pub const FRAMES: Check = Check {
    holds: frames,
    seeds: || seeds([b"\x05\0\0\0first\0\0\0\0\x01\0\0\0\xff"]),
};

/// The frames are the input's own bytes, and the first that is missing is unfinished or too large.
fn frames(input: &[u8]) -> bool {
    let (taken, error) = however_cut(input, read);
    let rest = input.strip_prefix(&taken[..]).unwrap();
    let length = (rest.first_chunk()).map(|&bytes| u32::from_le_bytes(bytes) as usize);
    assert_eq!(error == ErrorKind::InvalidData, length > Some(MAX_FRAME));
    assert!(length.is_none_or(|length| length > MAX_FRAME || 4 + length > rest.len()));
    rest.is_empty()
}

fn read(pieces: &[&[u8]]) -> (Vec<u8>, ErrorKind) {
    let mut link = Link::new(chained(pieces), Box::new(sink()), MAX_FRAME);
    let (mut taken, mut context) = (Vec::new(), Context::from_waker(Waker::noop()));
    loop {
        match pin!(link.reader.receive()).poll(&mut context) {
            Poll::Ready(Ok(frame)) => {
                taken.extend([&(frame.len() as u32).to_le_bytes(), &*frame].concat())
            }
            Poll::Ready(Err(error)) => return (taken, error.kind()),
            Poll::Pending => unreachable!("the bytes are in memory"),
        }
    }
}

/// Gives at most one piece to a read.
fn chained(pieces: &[&[u8]]) -> Box<dyn AsyncRead + Send + Unpin> {
    match pieces {
        [] => Box::new(empty()),
        [piece] => Box::new(Cursor::new(piece.to_vec())),
        _ => {
            let (first, rest) = pieces.split_at(pieces.len() / 2);
            Box::new(chained(first).chain(chained(rest)))
        }
    }
}
