//! `dolerite serve`: starts a node and its listeners, and stops it on a signal.

use std::io::ErrorKind;
use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use dolerite_node::{Config, FIRST_DATABASE, Frontend, Node, Socket};
use dolerite_wire::tls::{Protocol, Tls};
use dolerite_wire::{bedrock, http, postgres, redis};
use signal_hook::consts::{SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use crate::backup::BackupArguments;
use crate::cluster::flags::ClusterArguments;
use crate::limits::LimitArguments;
use crate::logging::LogArguments;
use crate::output::print;
use crate::process::{allow_many_descriptors, stop_on_panic};
use crate::security::SecurityArguments;

#[derive(clap::Args)]
pub struct Arguments {
    /// A TOML file of these flags, such as `max-connections = 500`. Flags and the environment override it.
    #[arg(long, env = "DOLERITE_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The data folder. A missing one is created, with a first database `app`.
    #[arg(
        long,
        env = "DOLERITE_DATA",
        value_name = "DIR",
        default_value = "./dolerite-data"
    )]
    data: PathBuf,
    /// Where to listen for PostgreSQL clients, or `off`.
    #[arg(
        long,
        env = "DOLERITE_PG",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:5433"
    )]
    pg: Listen,
    /// Where to listen for HTTP, or `off`.
    #[arg(
        long,
        env = "DOLERITE_HTTP",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:8433"
    )]
    http: Listen,
    /// Where to listen for Redis clients, or `off`.
    #[arg(
        long,
        env = "DOLERITE_REDIS",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:6380"
    )]
    redis: Listen,
    /// The database that holds the cache's tables.
    #[arg(long, env = "DOLERITE_CACHE_DATABASE", value_name = "NAME", default_value = FIRST_DATABASE)]
    cache_database: String,
    /// Where to listen for Bedrock's clients, or `off`.
    #[arg(
        long,
        env = "DOLERITE_BEDROCK",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:8888"
    )]
    bedrock: Listen,
    /// The database that holds the job queue, and on which Bedrock's `Query` runs.
    #[arg(long, env = "DOLERITE_JOBS_DATABASE", value_name = "NAME", default_value = FIRST_DATABASE)]
    jobs_database: String,
    /// The number of event loops [default: the CPUs it may use]
    #[arg(long, env = "DOLERITE_THREADS", value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Give each event loop a physical core of its own. --threads then defaults to the number of cores.
    #[arg(long, env = "DOLERITE_PIN", value_parser = clap::builder::BoolishValueParser::new())]
    pin: bool,
    #[command(flatten, next_help_heading = "Cluster")]
    cluster: ClusterArguments,
    #[command(flatten, next_help_heading = "Security")]
    security: SecurityArguments,
    #[command(flatten, next_help_heading = "Backup")]
    backup: BackupArguments,
    #[command(flatten, next_help_heading = "Logs")]
    pub logs: LogArguments,
    #[command(flatten, next_help_heading = "Limits")]
    limits: LimitArguments,
}

#[derive(Clone, Copy)]
struct Listen(Option<SocketAddr>);

impl FromStr for Listen {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.eq_ignore_ascii_case("off") {
            return Ok(Self(None));
        }
        let advice = |error| format!("{error}; give HOST:PORT, such as 127.0.0.1:5433, or off");
        let addresses = text.to_socket_addrs().map_err(advice)?;
        Ok(Self(addresses.min_by_key(SocketAddr::is_ipv6)))
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    stop_on_panic();
    allow_many_descriptors()?;
    // With SIGXFSZ caught, a limit on file sizes is an error like any full disk.
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGXFSZ])?;
    let threads = arguments
        .threads
        .map_or_else(std::thread::available_parallelism, Ok);
    let pinned = (arguments.pin).then(|| dolerite_node::pin_loops(arguments.threads));
    let threads = pinned.transpose()?.map_or(threads, Ok);
    let peer_tls = arguments.security.tls(Protocol::HTTP)?.config();
    let node = Node::start(&Config {
        cluster: arguments.cluster.to_config(peer_tls),
        data: arguments.data.clone(),
        threads: threads.context("cannot count the CPUs; pass --threads")?,
        cache_database: arguments.cache_database.clone(),
        limits: arguments.limits.to_limits(),
        jobs_database: arguments.jobs_database.clone(),
        backup: arguments.backup.to_config()?,
        slow_statement: arguments.logs.slow_statement.0,
    })?;

    let served = open_listeners(&node, arguments).map(|()| {
        signals.forever().find(|&signal| signal != SIGXFSZ);
    });
    let stopped = node.stop();
    served?;
    stopped.context("the last checkpoint failed; nothing is lost, and the next start finishes it")
}

fn open_listeners(node: &Arc<Node>, arguments: &Arguments) -> Result<()> {
    let Arguments {
        pg,
        http,
        redis,
        security,
        ..
    } = arguments;
    let (pg_tls, http_tls) = (
        security.tls(Protocol::POSTGRES)?,
        security.tls(Protocol::HTTP)?,
    );
    let redis_tls = security.tls(Protocol::REDIS)?;
    let bedrock_tls = security.tls(Protocol::BEDROCK)?;
    security.protect(
        node,
        [pg, http, redis, &arguments.bedrock]
            .into_iter()
            .flat_map(|one| one.0),
    )?;
    let user = if node.requires_login() { "admin@" } else { "" };
    let scheme = if http_tls.is_on() { "https" } else { "http" };

    let mut lines = vec![format!("Serving {}", arguments.data.display())];
    if let Some(address) = listen(node, Frontend::Postgres, *pg, pg_tls, postgres::serve)? {
        lines.push(format!(
            "  psql postgres://{user}{address}/{FIRST_DATABASE}"
        ));
    }
    let service = http::Service::new(node);
    let serve_http = move |_, socket, tls| service.clone().serve(socket, tls);
    if let Some(address) = listen(node, Frontend::Http, *http, http_tls, serve_http)? {
        lines.push(format!("  curl {scheme}://{address}/health"));
        lines.push(format!("  console {scheme}://{address}/"));
    }
    let scheme = if redis_tls.is_on() { "rediss" } else { "redis" };
    if let Some(address) = listen(node, Frontend::Redis, *redis, redis_tls, redis::serve)? {
        let password = if user.is_empty() {
            ""
        } else {
            " --user admin --askpass"
        };
        lines.push(format!("  redis-cli -u {scheme}://{address}/0{password}"));
    }
    if let Some(address) = listen(
        node,
        Frontend::Bedrock,
        arguments.bedrock,
        bedrock_tls,
        bedrock::serve,
    )? {
        lines.push(format!("  Bedrock's clients: {address}"));
    }
    if let Some(address) = node.peer_address() {
        lines.push(format!("  peer {address} as node {}", node.name()));
    }
    if let Err(error) = sd_notify::notify(&[sd_notify::NotifyState::Ready]) {
        tracing::warn!("cannot tell systemd that the server is ready: {error}");
    }
    lines.push("Ready".to_owned());
    print(&lines.join("\n"));
    Ok(())
}

fn listen<F: Future<Output = ()> + Send + 'static>(
    node: &Arc<Node>,
    frontend: Frontend,
    Listen(address): Listen,
    tls: Tls,
    serve: impl Fn(Arc<Node>, Socket, Tls) -> F + Send + Sync + 'static,
) -> Result<Option<SocketAddr>> {
    let serve = move |node, socket| serve(node, socket, tls.clone());
    let flag = match frontend {
        Frontend::Postgres => "pg",
        other => other.name(),
    };
    let bind = |address| {
        node.listen(frontend, address, serve).map_err(|error| {
            let first = match error.kind() {
                ErrorKind::AddrInUse => "stop the program that has the port, ",
                _ => "",
            };
            anyhow!(
                "cannot listen on {address}: {error}; {first}choose another address with --{flag}, \
                 or pass --{flag} off"
            )
        })
    };
    address.map(bind).transpose()
}
