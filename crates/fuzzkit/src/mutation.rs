//! Makes an input that is nearly valid out of one that is.

use std::ops::Range;

use fastrand::Rng;

use crate::LONGEST;

/// The ends of ranges, in the ways that lengths and numbers are written, and bytes that delimit.
const EDGES: [&[u8]; 24] = [
    b"\0",
    b"\0\0\0\0",
    b"\x7f\xff\xff\xff",
    b"\xff\xff\xff\x7f",
    b"\xff\xff\xff\xff",
    b"\xff\xff\xff\xff\x0f",
    b"\x80\0\0\0\0\0\0\0",
    b"\xff\xff\xff\xff\xff\xff\xff\xff",
    b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01",
    b"0",
    b"-1",
    b"4294967296",
    b"9223372036854775807",
    b"-9223372036854775808",
    b"1e999",
    b"\r",
    b"\n",
    b"\r\n",
    b" ",
    b"\\",
    b"'",
    b"\"",
    "\u{feff}".as_bytes(),
    "\u{1f980}".as_bytes(),
];

/// Makes one change to `input`, which may bring in a piece of one of `seeds`.
pub fn mutate(input: &mut Vec<u8>, seeds: &[Vec<u8>], random: &mut Rng) {
    let place = stretch(input, random);
    let donor = &seeds[random.usize(..seeds.len())];
    let edge = EDGES[random.usize(..EDGES.len())];
    let (start, length) = (place.start, input.len());
    let overwritten = |size: usize| start..length.min(start + size);
    let (place, bytes) = match random.u8(..10) {
        0 => (start..length, Vec::new()),
        1 => (place, Vec::new()),
        2 => (start..start, input[place].repeat(1 << random.u8(..7))),
        3 => (overwritten(1), vec![random.u8(..)]),
        4 => (overwritten(edge.len()), edge.to_vec()),
        5 => (place, edge.to_vec()),
        6 => (start..start, edge.to_vec()),
        7 => (start..start, donor[stretch(donor, random)].to_vec()),
        _ => (place, donor[stretch(donor, random)].to_vec()),
    };
    input.splice(place, bytes);
    input.truncate(LONGEST);
}

/// A few bytes, or as often a few whole words.
fn stretch(bytes: &[u8], random: &mut Rng) -> Range<usize> {
    let (mut start, longest) = (random.usize(..=bytes.len()), 1 << random.u8(..6));
    let mut end = bytes.len().min(start + random.usize(..=longest));
    if random.bool() {
        let is_in_word = |byte: &&u8| byte.is_ascii_alphanumeric() || **byte == b'_';
        start -= bytes[..start].iter().rev().take_while(is_in_word).count();
        end += bytes[end..].iter().take_while(is_in_word).count();
    }
    start..end
}
