//! The memory that all clients hold together.
//!
//! Whatever holds memory for a client has a [`MemoryReservation`], which draws on the process's one budget in steps. The
//! first step is free, so small requests write nothing that other cores share.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytesize::ByteSize;
use crossbeam_utils::CachePadded;

use crate::{Error, ErrorKind, Result, Row, Value};

const STEP: usize = 256 << 10;
/// Larger reservations leave an eighth of the budget to those up to this size, so that ordinary work goes on while
/// they are being refused.
const SMALL_RESERVATION: usize = 8 << 20;

static DRAWN: CachePadded<AtomicUsize> = CachePadded::new(AtomicUsize::new(0));

/// A share of the budget, which is returned when the reservation is dropped.
#[derive(Debug)]
pub struct MemoryReservation {
    drawn: usize,
    limit: usize,
}

impl MemoryReservation {
    /// `limit` is that of the whole budget.
    pub fn new(limit: usize) -> Self {
        Self { drawn: 0, limit }
    }

    /// The bytes that all reservations have drawn.
    pub fn total() -> usize {
        DRAWN.load(Relaxed)
    }

    /// How much may be held without drawing more.
    #[inline]
    pub(crate) fn ceiling(&self) -> usize {
        self.drawn + STEP - 1
    }

    /// The margin keeps a holder that stays near the edge of a step from drawing and giving back each time.
    #[inline]
    fn fits(&self, bytes: usize) -> bool {
        bytes <= self.ceiling() && self.drawn <= bytes + STEP / 2
    }

    /// Reserves `bytes` in all. Only growing can fail, and then nothing changes.
    #[inline]
    pub fn try_resize(&mut self, bytes: usize) -> Result<()> {
        match self.fits(bytes) || self.try_draw(bytes) {
            true => Ok(()),
            false => Err(refusal(self.limit, bytes)),
        }
    }

    /// Reserves `bytes` even past the limit, for memory that is allocated already. Other reservations are refused instead.
    #[inline]
    pub fn resize(&mut self, bytes: usize) {
        if !self.fits(bytes) {
            self.draw(bytes, usize::MAX);
        }
    }

    /// As [`MemoryReservation::try_resize`], without making an error.
    pub(crate) fn try_draw(&mut self, bytes: usize) -> bool {
        self.draw(bytes, room_for(self.limit, bytes))
    }

    #[cold]
    fn draw(&mut self, bytes: usize, room: usize) -> bool {
        let (old, new) = (self.drawn, bytes / STEP * STEP);
        let resized = |total: usize| Some(total - old + new).filter(|&it| new <= old || it <= room);
        let is_resized = DRAWN.fetch_update(Relaxed, Relaxed, resized).is_ok();
        if is_resized {
            self.drawn = new;
        }
        is_resized
    }
}

impl Drop for MemoryReservation {
    #[inline]
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// Memory for a protocol's encoding of a large row, reserved while the statement can still be refused.
pub(crate) struct RowCopies(MemoryReservation);

impl RowCopies {
    pub fn new(reservation: MemoryReservation) -> Self {
        Self(reservation)
    }

    #[inline]
    pub fn cover(&mut self, row: &Row<'_>) -> Result<()> {
        self.0.try_resize(row.iter().map(encoded_size).sum())
    }

    #[inline]
    pub fn release(&mut self) {
        self.0.resize(0);
    }
}

/// A blob doubles in hexadecimal, and in JSON a quote does too, while a control character takes six bytes.
#[inline]
fn encoded_size(value: Value<'_>) -> usize {
    const MIN_SCANNED: usize = 4 << 10;
    match value {
        Value::Text(text) if text.len() >= MIN_SCANNED => {
            2 * text.len() + 4 * text.iter().filter(|&&byte| byte < b' ').count()
        }
        Value::Text(bytes) | Value::Blob(bytes) => 2 * bytes.len(),
        _ => 0,
    }
}

fn room_for(limit: usize, bytes: usize) -> usize {
    limit
        - if bytes > SMALL_RESERVATION {
            limit / 8
        } else {
            0
        }
}

#[cold]
pub(crate) fn refusal(limit: usize, bytes: usize) -> Error {
    let shown = ByteSize(limit as u64);
    if bytes > room_for(limit, bytes) {
        let message = format!(
            "the request needs too much of the {shown} that all clients share (--max-total-memory)"
        );
        return Error::new(ErrorKind::OutOfMemory, message);
    }
    let message = format!("clients are using the {shown} that they share (--max-total-memory)");
    Error::new(ErrorKind::MemoryFull, message)
}
