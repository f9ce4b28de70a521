//! A timer for deadlines that are set all the time and almost never reached.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Instant;

use dolerite_platform::clock::{self, Sleep};

/// Setting a real timer wakes another thread. So one that is already set to go off early enough is left
/// alone, and is set again only if it goes off too early.
#[derive(Default)]
pub struct LazyTimer(Option<(Instant, Sleep)>);

impl LazyTimer {
    pub fn poll(&mut self, context: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        loop {
            let left = deadline.saturating_duration_since(clock::now());
            if left.is_zero() {
                return Poll::Ready(());
            }
            self.0.take_if(|(set_for, _)| *set_for > deadline);
            let (_, delay) = self.0.get_or_insert_with(|| (deadline, clock::sleep(left)));
            std::task::ready!(Pin::new(delay).poll(context));
            self.0 = None;
        }
    }
}
