//! The time, and timers for tasks.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant, SystemTime};

use futures_timer::Delay;

#[inline]
pub fn now() -> Instant {
    Instant::now()
}

/// Use it in place of [`Instant::elapsed`], which always reads the machine's clock.
#[inline]
pub fn since(earlier: Instant) -> Duration {
    now().saturating_duration_since(earlier)
}

#[inline]
pub fn wall_time() -> SystemTime {
    SystemTime::now()
}

pub fn sleep(duration: Duration) -> Sleep {
    Sleep(Delay::new(duration))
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
pub struct Sleep(Delay);

impl Future for Sleep {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(context)
    }
}
