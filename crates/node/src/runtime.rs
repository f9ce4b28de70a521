//! The runtime's types, for clients that are labelled with their [`Origin`].

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

pub use dolerite_platform::clock::timeout;
pub use dolerite_platform::topology::{Core, Cpus};
pub use dolerite_runtime::pin_loops;
pub(crate) use dolerite_runtime::{Runtime, loop_index as current_lane};

use crate::{Frontend, Origin};

pub type Socket = dolerite_runtime::Socket<Origin>;
pub type Hangup = dolerite_runtime::Hangup<Origin>;

pub(crate) struct Admission(Arc<dolerite_runtime::Admission>);

impl Admission {
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self(dolerite_runtime::Admission::new(
            limit,
            Frontend::ALL.len(),
        )))
    }

    pub fn traffic(&self, frontend: Frontend) -> &dolerite_runtime::ConnectionCounts {
        self.0.counts(frontend as usize)
    }
}

pub(crate) struct Listener(dolerite_runtime::Listener, Frontend);

impl Listener {
    pub fn bind(runtime: &Runtime, frontend: Frontend, address: SocketAddr) -> io::Result<Self> {
        let listener = dolerite_runtime::Listener::bind(runtime, frontend as usize, address)?;
        Ok(Self(listener, frontend))
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.0.address()
    }

    pub async fn run<F: Future<Output = ()> + Send + 'static>(
        self,
        runtime: &Runtime,
        admission: &Admission,
        serve: impl Fn(Socket) -> F + Sync,
    ) {
        let Self(listener, frontend) = self;
        let origin_of = |address| Origin { frontend, address };
        listener.run(runtime, &admission.0, origin_of, serve).await;
    }
}
