//! The server's side: accepts messages from other nodes and passes each to the handler of its tag.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::sync::Arc;

use bytes::Bytes;
use dolerite_cluster::Link;
use dolerite_engine::{Control, Error, ErrorKind, Result};
use dolerite_runtime::Runtime;
use parking_lot::RwLock;
use serde::Serialize;
use tokio::sync::mpsc;

use super::link::{Endpoint, MessageId, StreamId, ToClient, ToServer, decode};
use super::request::{BoxFuture, Context, Handler, Request};
use crate::clients::Clients;
use crate::error::not_leader;
use crate::shards::Shards;

/// Takes the messages of one stream, and is dropped when the stream closes. It runs on the link's task, so it
/// must not wait.
pub(crate) type Receiver = Box<dyn FnMut(Incoming) + Send>;

/// Decodes a request, runs its handler and encodes the response.
type RunHandler =
    Box<dyn for<'a> Fn(Bytes, &'a mut Context) -> BoxFuture<'a, Result<Bytes>> + Send + Sync>;

pub(super) enum Route {
    Request { needs_leader: bool, run: RunHandler },
    Stream(Box<dyn Fn(&Bytes) -> Receiver + Send + Sync>),
}

pub(super) struct Server {
    routes: RwLock<BTreeMap<&'static [u8], Arc<Route>>>,
    shards: Arc<Shards>,
    clients: Arc<Clients>,
    runtime: Arc<Runtime>,
}

impl Server {
    pub fn new(shards: Arc<Shards>, clients: Arc<Clients>, runtime: Arc<Runtime>) -> Self {
        Self {
            routes: RwLock::default(),
            shards,
            clients,
            runtime,
        }
    }

    pub fn register<R: Request>(&self, handler: &Arc<impl Handler<R>>) {
        let handler = Arc::downgrade(handler);
        let run: RunHandler = Box::new(move |body, context| {
            let handler = handler.upgrade();
            Box::pin(async move {
                let handler = handler.ok_or_else(not_leader)?;
                Ok(encode(&handler.handle(decode(&body)?.0, context).await?))
            })
        });
        let needs_leader = R::NEEDS_LEADER;
        self.add_route(R::TAG, Route::Request { needs_leader, run });
    }

    pub fn add_route(&self, tag: &'static str, route: Route) {
        let earlier = self.routes.write().insert(tag.as_bytes(), route.into());
        assert!(earlier.is_none(), "two handlers have the tag {tag}");
    }

    fn route(&self, tag: &[u8]) -> Option<Arc<Route>> {
        self.routes.read().get(tag).cloned()
    }

    /// Handles a request of this node's own, without the network.
    pub async fn call<R: Request>(&self, shard: u32, request: &R) -> Result<R::Response> {
        let body = encode(&(shard, request));
        let response = self.handle(R::TAG.as_bytes(), &body, &mut None).await?;
        Ok(decode(&response)?.0)
    }

    /// Runs one request. `earlier` is the context that the stream's previous request has left.
    async fn handle(
        &self,
        tag: &[u8],
        body: &Bytes,
        earlier: &mut Option<Context>,
    ) -> Result<Bytes> {
        let route = self.route(tag);
        let Some(Route::Request { needs_leader, run }) = route.as_deref() else {
            return Err(unknown_request(tag));
        };
        let (shard, request) = decode(body)?;
        let shard = self.shards.get(shard).ok_or_else(not_leader)?;
        if *needs_leader && shard.shard().writable_term().is_none() {
            return Err(not_leader());
        }
        let state = earlier.take().map_or_else(Vec::new, |old| old.state);
        run(request, earlier.insert(Context { shard, state })).await
    }

    /// Serves one other node's connection. All of its streams close when it ends.
    pub async fn serve(self: Arc<Self>, link: Link) {
        // The link counts as a client, so that the node does not stop before its last replies are sent.
        let control = Arc::<Control>::default();
        let Ok((_, key)) = self.clients.add(control.clone(), None) else {
            return;
        };
        let endpoint = Arc::<Endpoint>::default();
        let mut streams = BTreeMap::new();
        let receive = |message| self.receive(&message, &endpoint, &mut streams);
        let on_tick = || {
            // Every message that may still get a reply holds a reference to the endpoint.
            if control.check_stopped().is_err() && Arc::strong_count(&endpoint) == 1 {
                endpoint.send(&ToClient::ShuttingDown, &());
                endpoint.close();
            }
        };
        endpoint.run(link, receive, on_tick).await;
        self.clients.remove(key);
    }

    fn receive(
        self: &Arc<Self>,
        message: &Bytes,
        endpoint: &Arc<Endpoint>,
        streams: &mut BTreeMap<StreamId, Receiver>,
    ) -> Result<()> {
        let (stream, tag, id, body) = match decode(message)? {
            // This node has announced its stop, so its peer takes unanswered requests as never run. No more may run.
            _ if endpoint.is_closed() => return Ok(()),
            (ToServer::Message { stream, tag, id }, body) => (stream, tag.as_bytes(), id, body),
            (ToServer::Close(stream), _) => {
                streams.remove(&stream);
                return Ok(());
            }
        };
        let receiver = match streams.entry(stream) {
            Entry::Occupied(open) => open.into_mut(),
            Entry::Vacant(new) => match self.route(tag).as_deref() {
                Some(Route::Stream(open)) => {
                    new.insert(open(&body));
                    return Ok(());
                }
                _ => new.insert(self.clone().open_request_stream()),
            },
        };
        receiver(Incoming {
            tag: message.slice_ref(tag),
            body,
            responder: Responder(id.map(|id| (endpoint.clone(), id))),
        });
        Ok(())
    }

    /// Starts a task that handles a stream's requests one at a time.
    fn open_request_stream(self: Arc<Self>) -> Receiver {
        let (sender, mut queue) = mpsc::unbounded_channel::<Incoming>();
        let runtime = self.runtime.clone();
        let task = async move {
            let mut context = None;
            while let Some(mut request) = queue.recv().await {
                let responder = request.accept();
                responder.reply(&self.handle(&request.tag, &request.body, &mut context).await);
            }
        };
        runtime.spawn(task).detach();
        Box::new(move |request| _ = sender.send(request))
    }
}

fn encode(value: &impl Serialize) -> Bytes {
    let bytes = postcard::to_stdvec(value).expect("a vector takes any write");
    bytes.into()
}

pub(crate) fn unknown_request(tag: &[u8]) -> Error {
    let tag = String::from_utf8_lossy(tag);
    let message =
        format!("another node does not know the request \"{tag:.64}\"; upgrade that node");
    Error::new(ErrorKind::Invalid, message)
}

/// A message that has not been acted on. Dropping it declines it, so that the client tries another node.
pub(crate) struct Incoming {
    pub tag: Bytes,
    pub body: Bytes,
    responder: Responder,
}

impl Incoming {
    /// Makes the caller responsible for replying. Call it before the message has any effect that could last.
    pub fn accept(&mut self) -> Responder {
        Responder(self.responder.0.take())
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        if self.responder.0.is_some() {
            self.accept().decline(not_leader());
        }
    }
}

/// Sends the replies to one message. It does nothing for a message that wants none.
pub(crate) struct Responder(Option<(Arc<Endpoint>, MessageId)>);

impl Responder {
    pub fn reply(&self, body: &impl Serialize) {
        if let Some((endpoint, id)) = &self.0 {
            endpoint.send(&ToClient::Reply(*id), body);
        }
    }

    /// Tells the client that the message has had no effect.
    pub fn decline(self, reason: Error) {
        if let Some((endpoint, id)) = self.0 {
            endpoint.send(&ToClient::Declined(id, reason), &());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use dolerite_cluster::ClusterVersion;
    use dolerite_platform::thread::block_on;
    use dolerite_store::disk::OsDisk;
    use serde::Deserialize;

    use super::*;
    use crate::config::Config;
    use crate::rpc::Retry;

    /// Adds to a total that the stream keeps.
    #[derive(Serialize, Deserialize)]
    struct Add(u32);

    impl Request for Add {
        type Response = u32;
        const TAG: &str = "test.add";
        const SINCE: ClusterVersion = ClusterVersion::V2;
        const RETRY: Retry = Retry::AtMostOnce;
    }

    impl Handler<Add> for () {
        async fn handle(self: Arc<Self>, request: Add, context: &mut Context) -> Result<u32> {
            *context.state::<u32>() += request.0;
            Ok(*context.state())
        }
    }

    #[test]
    fn an_unknown_or_malformed_request_gets_an_error_and_leaves_its_stream_intact() {
        let folder = tempfile::tempdir().unwrap();
        let config = Config {
            data: folder.path().to_owned(),
            threads: NonZeroUsize::MIN,
            cache_database: None,
            cluster: None,
            limits: Default::default(),
            jobs_database: String::new(),
            backup: None,
            scrub: Default::default(),
            slow_statement: None,
        };
        let shards = Arc::new(Shards::open(&config, Arc::new(OsDisk)).unwrap());
        shards.system().shard().start().unwrap();
        let runtime = Arc::new(Runtime::start(1, &config.limits.engine).unwrap());
        let server = Server::new(shards, Arc::default(), runtime);
        let handler = Arc::new(());
        server.register::<Add>(&handler);

        let mut stream = None;
        let mut send = |tag: &str, body: Bytes| {
            let response = block_on(server.handle(tag.as_bytes(), &body, &mut stream))?;
            decode::<u32>(&response).map(|(total, _)| total)
        };
        let add = || encode(&(0_u32, Add(2)));
        assert_eq!(send(Add::TAG, add()).unwrap(), 2);
        let unknown = send("test.subtract", add()).unwrap_err();
        assert!(unknown.message().contains("test.subtract"), "{unknown}");
        assert!(
            !crate::rpc::may_retry_elsewhere(&unknown),
            "it must not be retried"
        );
        assert!(send(Add::TAG, encode(&0_u32)).is_err());
        assert_eq!(send(Add::TAG, add()).unwrap(), 4);
    }
}
