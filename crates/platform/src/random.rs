//! Random numbers that cannot be guessed, except in a simulation, where they follow from its seed.

use std::io;

use crate::simulator;

pub fn fill(bytes: &mut [u8]) -> io::Result<()> {
    match simulator::current() {
        None => getrandom::fill(bytes)?,
        Some(simulator) => simulator.fill_random(bytes),
    }
    Ok(())
}

pub fn bytes<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    fill(&mut bytes)?;
    Ok(bytes)
}

pub fn u64() -> io::Result<u64> {
    bytes().map(u64::from_le_bytes)
}
