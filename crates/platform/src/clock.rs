//! The time, and timers for tasks.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant, SystemTime};

use futures_timer::Delay;

use crate::simulator;

#[inline]
pub fn now() -> Instant {
    match simulator::current() {
        None => Instant::now(),
        Some(simulator) => simulator.now(),
    }
}

/// Replaces [`Instant::elapsed`], which always reads the machine's clock.
#[inline]
pub fn since(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}

#[inline]
pub fn wall_time() -> SystemTime {
    match simulator::current() {
        None => SystemTime::now(),
        Some(simulator) => simulator.wall_time(),
    }
}

/// The time since 1970, or zero if the clock is set earlier.
pub fn unix_time() -> Duration {
    let since_epoch = wall_time().duration_since(SystemTime::UNIX_EPOCH);
    since_epoch.unwrap_or_default()
}

/// The time counts from this call, not from the first poll.
pub fn sleep(duration: Duration) -> Sleep {
    Sleep(match simulator::current() {
        None => Timer::Real(Delay::new(duration)),
        Some(simulator) => Timer::Simulated(Box::new(SimulatedTimer {
            deadline: simulator.now().checked_add(duration),
            waker: None,
        })),
    })
}

/// Gives `None` if `future` takes longer than `limit`.
pub async fn timeout<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    let expiry = async {
        sleep(limit).await;
        None
    };
    futures_lite::future::or(async { Some(future.await) }, expiry).await
}

#[must_use]
pub struct Sleep(Timer);

enum Timer {
    Real(Delay),
    /// Boxed, to keep the real server's futures small.
    Simulated(Box<SimulatedTimer>),
}

struct SimulatedTimer {
    /// `None` if the deadline is too far away to be represented.
    deadline: Option<Instant>,
    /// The waker that the simulator has been given.
    waker: Option<Waker>,
}

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        match &mut self.0 {
            Timer::Real(delay) => Pin::new(delay).poll(context),
            Timer::Simulated(timer) => timer.poll(context.waker()),
        }
    }
}

impl SimulatedTimer {
    fn poll(&mut self, waker: &Waker) -> Poll<()> {
        let (Some(simulator), Some(deadline)) = (simulator::current(), self.deadline) else {
            return Poll::Pending;
        };
        if simulator.now() >= deadline {
            return Poll::Ready(());
        }
        if !self
            .waker
            .as_ref()
            .is_some_and(|known| known.will_wake(waker))
        {
            self.waker = Some(waker.clone());
            simulator.wake_at(deadline, waker.clone());
        }
        Poll::Pending
    }
}
