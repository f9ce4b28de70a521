//! `dolerite serve`: starts a node and its listeners, and stops it on a signal.

pub mod preflight;
mod signals;

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use dolerite_node::{Config, ErrorKind, FIRST_DATABASE, Frontend, Node, Socket};
use dolerite_wire::bedrock::Bedrock;
use dolerite_wire::connection::socket::serve;
use dolerite_wire::http;
use dolerite_wire::postgres::Postgres;
use dolerite_wire::redis::Redis;
use dolerite_wire::tls::{Protocol, Tls};

use crate::backup_flags::BackupArguments;
use crate::cluster::flags::ClusterArguments;
use crate::exit::mistake;
use crate::limits::LimitArguments;
use crate::logging::LogArguments;
use crate::output::print;
use crate::permissions;
use crate::process::{allow_many_descriptors, stop_on_panic};
use crate::scrub::ScrubArguments;
use crate::security::{Security, SecurityArguments};
use preflight::{Listener, database_name};
use signals::Signals;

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
    /// The database that holds the cache's tables [default: cache, or app if the cache is there already]
    #[arg(long, env = "DOLERITE_CACHE_DATABASE", value_name = "NAME", value_parser = database_name)]
    cache_database: Option<String>,
    /// Where to listen for Bedrock's clients, or `off`.
    #[arg(
        long,
        env = "DOLERITE_BEDROCK",
        value_name = "ADDRESS",
        default_value = "127.0.0.1:8888"
    )]
    bedrock: Listen,
    /// The database that holds the job queue, and on which Bedrock's `Query` runs.
    #[arg(long, env = "DOLERITE_JOBS_DATABASE", value_name = "NAME", value_parser = database_name,
          default_value = FIRST_DATABASE)]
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
    #[command(flatten, next_help_heading = "Damage")]
    scrub: ScrubArguments,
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

impl Arguments {
    /// Validates the flags without creating anything, so that a mistake leaves no half-made data folder behind.
    fn check(&self) -> Result<(Config, Security<'_>)> {
        let mut listeners = self.listeners();
        let security = (self.security).load(&listeners, preflight::is_new(&self.data))?;
        let cluster = self.cluster.to_config(security.peer_tls());
        listeners.extend(cluster.as_ref().map(preflight::check_cluster).transpose()?);
        security.check_cluster(cluster.as_ref())?;
        preflight::check_folder(&self.data)?;
        preflight::check_listeners(&listeners)?;
        let threads = match (self.pin, self.threads) {
            (true, threads) => dolerite_runtime::pin_loops(threads).map_err(mistake)?,
            (false, Some(threads)) => threads,
            (false, None) => crate::limits::default_threads(),
        };
        let config = Config {
            cluster,
            data: self.data.clone(),
            threads,
            cache_database: self.cache_database.clone(),
            limits: self.limits.to_limits(),
            jobs_database: self.jobs_database.clone(),
            scrub: self.scrub.to_config(),
            backup: self.backup.to_config(&self.data)?,
            slow_statement: self.logs.slow_statement.0,
        };
        Ok((config, security))
    }

    /// The client listeners that are not turned off.
    fn listeners(&self) -> Vec<Listener> {
        let all = [
            ("pg", self.pg),
            ("http", self.http),
            ("redis", self.redis),
            ("bedrock", self.bedrock),
        ];
        let open = |(flag, Listen(address))| Some((flag, address?));
        all.into_iter().filter_map(open).collect()
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    stop_on_panic();
    allow_many_descriptors()?;
    let mut signals = Signals::catch()?;
    let (config, security) = arguments.check()?;
    permissions::restrict_data_folder(&config.data);
    if let Some(folder) = (config.backup.as_ref()).and_then(|backup| backup.bucket.folder()) {
        permissions::restrict_folder(folder, &dolerite_archive::Bucket::ENTRIES);
    }
    let node = Node::start(&config).map_err(|error| match error.kind() {
        // The flags do not fit the folder, as when they name another node.
        ErrorKind::Invalid => mistake(error),
        _ => error.into(),
    })?;

    let served = open_listeners(&node, arguments, &security)
        .map(|()| signals.wait_for_stop(|| security.reload_certificate(&node)));
    let stopped = node.stop();
    served?;
    let damaged = node.status().damaged_databases().join(", ");
    ensure!(
        damaged.is_empty(),
        "stopped, but the files of these databases are damaged or incomplete: {damaged}"
    );
    stopped.context("the last checkpoint failed; nothing is lost, and the next start finishes it")
}

fn open_listeners(node: &Arc<Node>, arguments: &Arguments, security: &Security) -> Result<()> {
    security.protect(node, &arguments.data)?;
    security.watch_certificate(node)?;
    let Arguments {
        pg, http, redis, ..
    } = arguments;
    let pg_tls = security.tls(Protocol::POSTGRES);
    let http_tls = security.tls(Protocol::HTTP);
    let redis_tls = security.tls(Protocol::REDIS);
    let bedrock_tls = security.tls(Protocol::BEDROCK);
    let requires_login = node.authenticator().requires_login();
    let user = if requires_login { "admin@" } else { "" };
    let scheme = if http_tls.is_on() { "https" } else { "http" };

    let mut lines = vec![format!("Serving {}", arguments.data.display())];
    if let Some(address) = listen(node, Frontend::Postgres, *pg, pg_tls, serve::<Postgres>)? {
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
    if let Some(address) = listen(node, Frontend::Redis, *redis, redis_tls, serve::<Redis>)? {
        let login = match requires_login {
            true => " --user admin --askpass",
            false => "",
        };
        lines.push(format!("  redis-cli -u {scheme}://{address}/0{login}"));
    }
    if let Some(address) = listen(
        node,
        Frontend::Bedrock,
        arguments.bedrock,
        bedrock_tls,
        serve::<Bedrock>,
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
        let bound = node.listen(frontend, address, serve);
        bound.map_err(|error| preflight::cannot_listen((flag, address), &error))
    };
    address.map(bind).transpose()
}
