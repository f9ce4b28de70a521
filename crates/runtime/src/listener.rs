//! Accepts clients' connections, and distributes them over the loops.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use dolerite_platform::clock;
use futures_lite::future::{or, yield_now};
use mio::net::TcpListener;
use socket2::SockRef;

use crate::reactor::Readiness;
use crate::{Admission, Runtime, Socket};

const BACKLOG: i32 = 4096;
const RETRY_DELAY: Duration = Duration::from_millis(100);

pub struct Listener {
    listener: TcpListener,
    protocol: usize,
    readiness: Arc<Readiness>,
}

impl Listener {
    /// `protocol` says which of the [`Admission`]'s counts the connections go to.
    pub fn bind(runtime: &Runtime, protocol: usize, address: SocketAddr) -> io::Result<Self> {
        let mut listener = TcpListener::bind(address)?;
        SockRef::from(&listener).listen(BACKLOG)?;
        let (_, readiness) = runtime.loops[0].reactor().register(&mut listener)?;
        Ok(Self {
            listener,
            protocol,
            readiness,
        })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Runs `serve` as a task for each connection, whose socket is labelled with `origin_of` the client's address.
    pub async fn run<Origin: Copy, F: Future<Output = ()> + Send + 'static>(
        self,
        runtime: &Runtime,
        admission: &Arc<Admission>,
        origin_of: impl Fn(SocketAddr) -> Origin + Sync,
        serve: impl Fn(Socket<Origin>) -> F + Sync,
    ) {
        loop {
            let accepted = async {
                let (stream, address) = self.listener.accept()?;
                let permit = admission.permit(self.protocol, &stream).await;
                let is_admitted = permit.check().is_ok();
                let event_loop = runtime.least_loaded_loop();
                let served = serve(Socket::new(stream, event_loop, permit, origin_of(address))?);
                let task = match is_admitted {
                    true => event_loop.spawn(served),
                    false => event_loop.spawn(or(served, admission.clone().eviction())),
                };
                task.detach();
                io::Result::Ok(())
            };
            match accepted.await {
                Ok(()) => yield_now().await,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    poll_fn(|context| self.readiness.read.poll_take(context)).await;
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    // The process has most likely run out of descriptors, which closing connections will free.
                    tracing::warn!("cannot accept a connection: {error}");
                    clock::sleep(RETRY_DELAY).await;
                }
            }
        }
    }
}
