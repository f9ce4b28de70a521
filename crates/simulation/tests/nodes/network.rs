//! A network in memory that behaves like TCP. No real socket is opened.
//!
//! A connection delivers its bytes in order or fails. While a route is blocked, its bytes are held back, and a connection
//! that is blocked for longer than its peer timeout fails, which loses them.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use dolerite_cluster::transport::{
    Connecting, Listener, ReadHalf, Socket, Stream, Transport, WriteHalf,
};
use dolerite_platform::clock;
use fastrand::Rng;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;

use crate::scheduler::wake_at;

const PORT: u16 = 7000;
const LATENCY: Duration = Duration::from_micros(300);
/// The longest time before TCP sends something again, and so learns that a route is open or that its peer is gone.
const PROBE_INTERVAL: Duration = Duration::from_millis(400);

/// A machine's number.
pub type Host = u8;
/// The two endpoints of a connection have ids that differ in the lowest bit.
type EndpointId = usize;

/// Hosts have loopback addresses so that nodes do without TLS, whose randomness no seed controls.
pub fn address_of(host: Host) -> SocketAddr {
    (Ipv4Addr::new(127, 0, 1, host), PORT).into()
}

#[derive(Clone)]
pub struct Network(Arc<Mutex<State>>);

struct State {
    random: Rng,
    endpoints: Vec<Endpoint>,
    listeners: BTreeMap<Host, mpsc::UnboundedSender<Socket>>,
    /// A host without power answers nothing, where a host without a listener refuses connections.
    unpowered: Vec<Host>,
    routes: BTreeMap<(Host, Host), Route>,
}

/// The faults in one direction between two hosts.
#[derive(Clone, Copy, Default)]
struct Route {
    blocked_until: Option<Instant>,
    /// Until that time, each packet takes up to that much longer.
    slow: Option<(Instant, Duration)>,
}

struct Endpoint {
    host: Host,
    /// What the peer has sent, each with the time when it arrives. An empty packet closes the connection.
    incoming: VecDeque<(Instant, Vec<u8>)>,
    /// No packet that is sent from now on arrives before this.
    next_arrival: Instant,
    fails_at: Option<Instant>,
    peer_timeout: Duration,
    is_open: bool,
    reader: Option<Waker>,
}

impl Endpoint {
    fn fail_at(&mut self, time: Instant) {
        self.fails_at = Some(self.fails_at.map_or(time, |earlier| earlier.min(time)));
        if let Some(reader) = self.reader.take() {
            reader.wake();
        }
    }

    fn has_failed_by(&self, time: Instant) -> bool {
        self.fails_at.is_some_and(|failure| failure <= time)
    }
}

impl State {
    /// When a packet that is sent now would arrive.
    fn arrival(&mut self, from: Host, to: Host) -> Instant {
        let now = clock::now();
        let route = self.routes.get(&(from, to)).copied().unwrap_or_default();
        let sent = match route.blocked_until {
            Some(until) if until > now => until + PROBE_INTERVAL.mul_f64(self.random.f64()),
            _ => now,
        };
        let jitter = match route.slow {
            Some((until, delay)) if until > now => delay,
            _ => LATENCY,
        };
        sent + LATENCY + jitter.mul_f64(self.random.f64())
    }

    fn deliver(&mut self, to: EndpointId, arrival: Instant, packet: Vec<u8>) {
        let receiver = &mut self.endpoints[to];
        receiver.next_arrival = receiver.next_arrival.max(arrival);
        if receiver.is_open {
            receiver.incoming.push_back((receiver.next_arrival, packet));
        }
        if let Some(reader) = receiver.reader.take() {
            wake_at(receiver.next_arrival, reader);
        }
    }

    /// The endpoints on `host` that are still in use.
    fn endpoints_on(&self, host: Host) -> Vec<EndpointId> {
        let is_live = |endpoint: &Endpoint| {
            endpoint.host == host && endpoint.is_open && !endpoint.has_failed_by(clock::now())
        };
        (0..self.endpoints.len())
            .filter(|&id| is_live(&self.endpoints[id]))
            .collect()
    }

    /// Fails a connection if it cannot outlast a silence of `duration`. An endpoint with a longer timeout than its
    /// peer's fails when the silence ends, since the peer then resets the connection.
    fn silence(&mut self, id: EndpointId, duration: Duration) {
        let timeouts = [id, id ^ 1].map(|id| self.endpoints[id].peer_timeout);
        if duration > timeouts[0].min(timeouts[1]) {
            for (id, timeout) in [id, id ^ 1].into_iter().zip(timeouts) {
                self.endpoints[id].fail_at(clock::now() + timeout.min(duration));
            }
        }
    }
}

impl Network {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            random: Rng::with_seed(seed),
            endpoints: Vec::new(),
            listeners: BTreeMap::new(),
            unpowered: Vec::new(),
            routes: BTreeMap::new(),
        })))
    }

    pub fn interface(&self, host: Host) -> Arc<dyn Transport> {
        Arc::new(Interface {
            network: self.clone(),
            host,
        })
    }

    /// Lets nothing pass in one direction.
    pub fn block(&self, from: Host, to: Host, duration: Duration) {
        let state = &mut *self.0.lock();
        let route = state.routes.entry((from, to)).or_default();
        route.blocked_until = route.blocked_until.max(Some(clock::now() + duration));
        for id in state.endpoints_on(from) {
            if state.endpoints[id ^ 1].host == to {
                state.silence(id, duration);
            }
        }
    }

    pub fn slow_down(&self, from: Host, to: Host, delay: Duration, duration: Duration) {
        self.0.lock().routes.entry((from, to)).or_default().slow =
            Some((clock::now() + duration, delay));
    }

    /// Resets about half of a host's connections, and loses what is on its way through them. Returns how many.
    pub fn break_connections(&self, host: Host) -> usize {
        let state = &mut *self.0.lock();
        let mut chosen = state.endpoints_on(host);
        chosen.retain(|_| state.random.bool());
        for &id in &chosen {
            state.endpoints[id].fail_at(clock::now());
            let noticed = clock::now() + PROBE_INTERVAL.mul_f64(state.random.f64().powi(4));
            state.endpoints[id ^ 1].fail_at(noticed);
        }
        chosen.len()
    }

    /// Holds back what about half of a host's connections receive, while its others go on. Returns how many.
    pub fn stall_connections(&self, host: Host, duration: Duration) -> usize {
        let state = &mut *self.0.lock();
        let mut chosen = state.endpoints_on(host);
        chosen.retain(|_| state.random.bool());
        for &id in &chosen {
            let endpoint = &mut state.endpoints[id];
            endpoint.next_arrival = endpoint.next_arrival.max(clock::now() + duration);
            state.silence(id, duration);
        }
        chosen.len()
    }

    /// The host's peers hear nothing more from it, not even that its connections are closed.
    pub fn power_off(&self, host: Host) {
        let state = &mut *self.0.lock();
        state.unpowered.push(host);
        for id in state.endpoints_on(host) {
            state.endpoints[id].is_open = false;
            state.endpoints[id].fail_at(clock::now() + LATENCY);
            let peer = &mut state.endpoints[id ^ 1];
            peer.fail_at(clock::now() + peer.peer_timeout);
        }
    }

    /// The host resets the connections that it had before it lost power.
    pub fn power_on(&self, host: Host) {
        let state = &mut *self.0.lock();
        if !state.unpowered.contains(&host) {
            return;
        }
        state.unpowered.retain(|&other| other != host);
        for id in 0..state.endpoints.len() {
            if state.endpoints[id].host == host && state.endpoints[id ^ 1].is_open {
                let noticed = state.arrival(host, state.endpoints[id ^ 1].host) + PROBE_INTERVAL;
                state.endpoints[id ^ 1].fail_at(noticed);
            }
        }
    }

    async fn connect(self, from: Host, to: Host) -> io::Result<Socket> {
        for (sender, receiver) in [(from, to), (to, from)] {
            let arrival = self.0.lock().arrival(sender, receiver);
            clock::sleep(arrival - clock::now()).await;
        }
        if self.0.lock().unpowered.contains(&to) {
            return std::future::pending().await;
        }
        let mut state = self.0.lock();
        let listener = state
            .listeners
            .get(&to)
            .cloned()
            .ok_or(ErrorKind::ConnectionRefused)?;
        let [near, far] = [from, to].map(|host| {
            state.endpoints.push(Endpoint {
                host,
                incoming: VecDeque::new(),
                next_arrival: clock::now(),
                fails_at: None,
                peer_timeout: Duration::from_secs(3600),
                is_open: true,
                reader: None,
            });
            Box::new(Connection {
                network: self.clone(),
                id: state.endpoints.len() - 1,
            })
        });
        drop(state);
        listener
            .send(far)
            .map_err(|_| ErrorKind::ConnectionRefused)?;
        Ok(near)
    }
}

struct Interface {
    network: Network,
    host: Host,
}

impl Transport for Interface {
    fn listen(&self, _address: &str) -> io::Result<Box<dyn Listener>> {
        let (sender, backlog) = mpsc::unbounded_channel();
        let previous = self.network.0.lock().listeners.insert(self.host, sender);
        drop(previous);
        Ok(Box::new(Backlog {
            host: self.host,
            backlog,
        }))
    }

    fn connect(&self, address: &str) -> Connecting {
        let Ok(SocketAddr::V4(address)) = address.parse() else {
            panic!("{address} is not a simulated address");
        };
        Box::pin(
            self.network
                .clone()
                .connect(self.host, address.ip().octets()[3]),
        )
    }
}

struct Backlog {
    host: Host,
    backlog: mpsc::UnboundedReceiver<Socket>,
}

impl Listener for Backlog {
    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(address_of(self.host))
    }

    fn poll_accept(&mut self, context: &mut Context<'_>) -> Poll<io::Result<Socket>> {
        let socket = self.backlog.poll_recv(context);
        socket.map(|socket| Ok(socket.expect("a host has one listener at a time")))
    }
}

struct Connection {
    network: Network,
    id: EndpointId,
}

impl Stream for Connection {
    fn local_addr(&self) -> io::Result<SocketAddr> {
        Ok(address_of(self.network.0.lock().endpoints[self.id].host))
    }

    fn peer_addr(&self) -> io::Result<SocketAddr> {
        Ok(address_of(
            self.network.0.lock().endpoints[self.id ^ 1].host,
        ))
    }

    fn set_peer_timeout(&self, timeout: Duration) -> io::Result<()> {
        let state = &mut *self.network.0.lock();
        state.endpoints[self.id].peer_timeout = timeout;
        if !state.endpoints[self.id ^ 1].is_open {
            state.endpoints[self.id].fail_at(clock::now() + timeout);
        }
        Ok(())
    }

    fn into_split(self: Box<Self>) -> (ReadHalf, WriteHalf) {
        let (reader, writer) = tokio::io::split(*self);
        (Box::new(reader), Box::new(writer))
    }
}

impl AsyncRead for Connection {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let now = clock::now();
        let state = &mut *self.network.0.lock();
        let [endpoint, peer] = state
            .endpoints
            .get_disjoint_mut([self.id, self.id ^ 1])
            .unwrap();
        let is_lost =
            |arrival: Instant| endpoint.has_failed_by(arrival) || peer.has_failed_by(arrival);
        let arrival = endpoint
            .incoming
            .front()
            .map(|(arrival, _)| *arrival)
            .filter(|&arrival| !is_lost(arrival));
        if arrival.is_some_and(|arrival| arrival <= now) {
            let packet = &mut endpoint.incoming[0].1;
            let count = packet.len().min(buffer.remaining());
            buffer.put_slice(&packet[..count]);
            packet.drain(..count);
            if packet.is_empty() && count > 0 {
                endpoint.incoming.pop_front();
            }
            return Poll::Ready(Ok(()));
        }
        if endpoint.has_failed_by(now) {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        if let Some(next_change) = arrival.or(endpoint.fails_at) {
            wake_at(next_change, context.waker().clone());
        }
        endpoint.reader = Some(context.waker().clone());
        Poll::Pending
    }
}

impl AsyncWrite for Connection {
    fn poll_write(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let state = &mut *self.network.0.lock();
        let endpoint = &state.endpoints[self.id];
        if !endpoint.is_open || endpoint.has_failed_by(clock::now()) {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let arrival = state.arrival(endpoint.host, state.endpoints[self.id ^ 1].host);
        // Now and then a write is split, so that a failure can fall in the middle of a message.
        let count = match state.random.u8(..16) {
            0 => bytes.len().div_ceil(2),
            _ => bytes.len(),
        };
        if count > 0 {
            state.deliver(self.id ^ 1, arrival, bytes[..count].to_vec());
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let state = &mut *self.network.0.lock();
        let endpoint = &mut state.endpoints[self.id];
        endpoint.incoming = VecDeque::new();
        endpoint.reader = None;
        if std::mem::take(&mut endpoint.is_open) {
            // No random number is drawn here, because connections may be dropped in the order of a hash table.
            let route = (endpoint.host, state.endpoints[self.id ^ 1].host);
            let blocked_until = state
                .routes
                .get(&route)
                .and_then(|route| route.blocked_until);
            let sent = blocked_until.map_or(clock::now(), |until| until.max(clock::now()));
            state.deliver(self.id ^ 1, sent + LATENCY, Vec::new());
        }
    }
}
