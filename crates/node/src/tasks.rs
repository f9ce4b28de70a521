//! Work that goes on when its caller stops waiting, as a session does when its client disconnects.

use dolerite_engine::Result;
use dolerite_platform::thread;
use dolerite_runtime::Runtime;
use tokio::sync::oneshot;

use crate::error::no_thread;

/// Runs `work` as a task of its own, so that dropping the caller cannot leave it half done.
pub(crate) async fn run_to_completion<T: Send + 'static>(
    runtime: &Runtime,
    work: impl Future<Output = T> + Send + 'static,
) -> T {
    let (sender, output) = oneshot::channel();
    runtime
        .spawn(async { _ = sender.send(work.await) })
        .detach();
    output.await.expect("the loops run until the process ends")
}

/// Runs blocking `work` on a new thread, so that the caller can be cancelled or time out meanwhile.
pub(crate) async fn run_on_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    thread::spawn_blocking(name, work).map_err(no_thread)?.await
}
