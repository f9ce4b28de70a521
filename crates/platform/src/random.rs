//! Random numbers that cannot be guessed, except in a simulation, where they follow from its seed.

use std::io;

use crate::simulator;

pub fn bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    match simulator::current() {
        None => getrandom::fill(&mut bytes)?,
        Some(simulator) => simulator.fill_random(&mut bytes),
    }
    Ok(bytes)
}

pub fn u64() -> io::Result<u64> {
    bytes().map(u64::from_le_bytes)
}
