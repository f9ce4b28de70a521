//! What the server says of itself: `HELLO`, `INFO`, `CONFIG GET` and `COMMAND`. Every node takes writes, so
//! each calls itself a primary.

use bytes::Bytes;
use dolerite_node::Limits;
use dolerite_node::cache::{Batch, Command, DATABASES, Reply, matches_pattern};

use super::commands::{Role, Spec};
use super::encoder::Encoder;

/// The version whose forms of these commands are understood. Clients choose among forms by it.
const REDIS_VERSION: &str = "7.2.0";
const EVICTION_POLICY: &str = "allkeys-lru";

pub fn hello(client_id: i64, mut output: Encoder<'_>) {
    output.map(7);
    for text in ["server", "dolerite", "version", REDIS_VERSION, "proto"] {
        output.bulk(text);
    }
    output.integer(output.protocol_version());
    output.bulk("id");
    output.integer(client_id);
    for text in ["mode", "standalone", "role", "master", "modules"] {
        output.bulk(text);
    }
    output.array(0);
}

/// The names of the sections that an `INFO` asks for.
pub struct Sections<'a>(pub &'a [Bytes]);

impl Sections<'_> {
    fn names(&self, name: &str) -> bool {
        (self.0.iter()).any(|one| one.eq_ignore_ascii_case(name.as_bytes()))
    }

    fn includes(&self, name: &str) -> bool {
        let names = [name, "default", "all", "everything"];
        self.0.is_empty() || names.into_iter().any(|name| self.names(name))
    }

    /// Counting the keys that expire takes too long for the `INFO` that clients send as they connect.
    fn counts_expiring(&self) -> bool {
        self.names("keyspace")
    }

    /// The commands whose replies [`Self::render`] needs, if it needs any.
    pub fn usage_query(&self) -> Option<Batch> {
        let counts_expiring = self.counts_expiring();
        let usage = |database| (database, Command::Usage { counts_expiring });
        (self.includes("memory") || self.includes("keyspace")).then(|| Batch {
            commands: (0..DATABASES).map(usage).collect(),
            ..Batch::default()
        })
    }

    pub fn render(&self, limits: &Limits, usage: &[Reply]) -> String {
        let (mut bytes, mut keyspace) = (0_i64, String::new());
        for (database, reply) in usage.iter().enumerate() {
            use Reply::{Integer, List};
            if let List(counts) = reply
                && let [Integer(keys), Integer(expiring), Integer(size)] = counts[..]
            {
                bytes = bytes.saturating_add(size);
                keyspace += &match (keys, self.counts_expiring()) {
                    (0, _) => continue,
                    (_, true) => format!("db{database}:keys={keys},expires={expiring}\n"),
                    (_, false) => format!("db{database}:keys={keys}\n"),
                };
            }
        }
        let (version, limit) = (env!("CARGO_PKG_VERSION"), limits.cache_max);
        let sections = [
            (
                "Server",
                format!(
                    "redis_version:{REDIS_VERSION}\nserver_name:dolerite\ndolerite_version:{version}\n\
                     redis_mode:standalone\n"
                ),
            ),
            (
                "Memory",
                format!(
                    "used_memory:{bytes}\nmaxmemory:{limit}\nmaxmemory_policy:{EVICTION_POLICY}\n"
                ),
            ),
            ("Persistence", "loading:0\n".to_owned()),
            ("Replication", "role:master\n".to_owned()),
            ("Cluster", "cluster_enabled:0\n".to_owned()),
            ("Keyspace", keyspace),
        ];
        let wanted = sections.iter().filter(|(name, _)| self.includes(name));
        let wanted: Vec<_> = wanted
            .map(|(name, lines)| format!("# {name}\n{lines}"))
            .collect();
        wanted.join("\n").replace('\n', "\r\n")
    }
}

/// The settings that match `patterns`, under Redis's names for them.
pub fn settings(limits: &Limits, patterns: &[Bytes], mut output: Encoder<'_>) {
    let mut settings = vec![
        ("appendfsync", "always".to_owned()),
        ("appendonly", "yes".to_owned()),
        ("databases", DATABASES.to_string()),
        ("maxclients", limits.max_connections.to_string()),
        ("maxmemory", limits.cache_max.to_string()),
        ("maxmemory-policy", EVICTION_POLICY.to_owned()),
        ("proto-max-bulk-len", limits.max_message.to_string()),
        ("save", String::new()),
        ("timeout", "0".to_owned()),
    ];
    settings.retain(|(name, _)| {
        let matches =
            |pattern: &Bytes| matches_pattern(&pattern.to_ascii_lowercase(), name.as_bytes());
        patterns.iter().any(matches)
    });
    output.map(settings.len());
    for (name, value) in settings {
        output.bulk(name);
        output.bulk(value);
    }
}

pub fn describe(specs: &[Option<&Spec>], mut output: Encoder<'_>) {
    output.array(specs.len());
    for spec in specs {
        let Some(spec) = spec else {
            output.nil(b'$');
            continue;
        };
        let flags: &[&str] = match spec.role {
            Role::Reads => &["readonly"],
            Role::Writes => &["write"],
            Role::Server => &[],
            Role::NoAuth => &["no_auth"],
        };
        output.array(10);
        output.bulk(spec.name);
        output.integer(spec.arity.into());
        output.array(flags.len());
        flags.iter().for_each(|flag| output.status(flag));
        spec.keys
            .iter()
            .for_each(|&place| output.integer(place.into()));
        // Categories, tips, specifications of keys, and subcommands.
        (0..4).for_each(|_| output.array(0));
    }
}
