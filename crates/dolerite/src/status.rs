//! `dolerite status`: prints the status of a running server and its cluster.

use anyhow::{Result, bail};
use bytesize::ByteSize;
use serde_json::Value;

use crate::output::{items, print, table, text};
use crate::remote::RemoteArguments;

#[derive(clap::Args)]
pub struct Arguments {
    /// Print what `GET /v1/status` gives.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    remote: RemoteArguments,
}

/// Fails if the server has a fault or cannot serve, so that a script can tell.
pub fn run(arguments: &Arguments) -> Result<()> {
    let status = arguments.remote.to_remote()?.get_json("/v1/status")?;
    print(&match arguments.json {
        true => format!("{status:#}"),
        false => summary(&status),
    });
    for shard in items(&status["shards"]) {
        match (shard["fault"].as_str(), &shard["leader"]) {
            (Some(fault), _) => bail!("{fault}"),
            (None, Value::Null) => bail!(
                "shard {} has no leader that this node can reach",
                shard["id"]
            ),
            (None, _) => {}
        }
    }
    Ok(())
}

fn summary(status: &Value) -> String {
    let [node, version, count] =
        ["node", "version", "database_count"].map(|key| text(&status[key]));
    let mut lines = vec![format!(
        "Node {node}, Dolerite {version}, databases: {count}"
    )];
    let shards = Vec::from_iter(items(&status["shards"]));
    if let [shard] = shards[..] {
        let [id, leader, term, commit, applied] =
            ["id", "leader", "term", "commit", "applied"].map(|key| text(&shard[key]));
        lines.push(format!(
            "Shard {id}: leader {leader}, term {term}, commit {commit}, applied {applied}"
        ));
    } else {
        lines.push(shards_table(&shards));
    }
    lines.extend(nodes_table(status));
    if shards.len() > 1 && status["balanced"] == false {
        lines.push("Replicas or leaders are moving".to_owned());
    }
    let disk = |key| status["disk"][key].as_u64().map(ByteSize);
    if let (Some(total), Some(room)) = (disk("total_bytes"), disk("room_bytes")) {
        lines.push(format!("Disk: room for {room} more, of {total}"));
    }
    if let Some(backup) = status["backup"].as_object() {
        let [url, state, entries] = ["url", "state", "lag_entries"].map(|key| text(&backup[key]));
        let seconds = backup["lag_seconds"].as_f64().unwrap_or_default();
        lines.push(format!(
            "Backup {url}: {state}, behind by {entries} entries and {seconds:.1} s"
        ));
        lines.extend(backup["error"].as_str().map(str::to_owned));
    }
    lines.extend(shards.iter().filter_map(|shard| gap_line(shard)));
    lines.extend(damage_lines(&status["damage"]));
    lines.extend(items(&status["faults"]).map(fault_line));
    lines.join("\n")
}

fn gap_line(shard: &Value) -> Option<String> {
    let gap = &shard["backup"]["gap"];
    let (id, after) = (&shard["id"], gap["after"].as_str()?);
    Some(match gap["before"].as_str() {
        Some(before) => {
            format!("Nothing of shard {id} can be restored between {after} and {before}")
        }
        None => format!("Nothing of shard {id} can be restored since {after}"),
    })
}

fn damage_lines(damage: &Value) -> impl Iterator<Item = String> {
    let (found, repaired) = (&damage["pages_found"], &damage["pages_repaired"]);
    let total = (found.as_u64() > Some(0))
        .then(|| format!("Damaged pages since the start: {found} found, {repaired} repaired"));
    let line = |one: &Value| {
        format!(
            "Database {}: damaged pages: {}",
            text(&one["name"]),
            one["pages"]
        )
    };
    total
        .into_iter()
        .chain(items(&damage["databases"]).map(line))
}

fn fault_line(fault: &Value) -> String {
    let message = text(&fault["message"]);
    match fault["shard"].as_u64() {
        _ if fault["severity"] == "warning" => format!("Warning: {message}"),
        Some(shard) => format!("Fault in shard {shard}: {message}"),
        None => format!("Fault: {message}"),
    }
}

fn shards_table(shards: &[&Value]) -> String {
    let row = |shard: &&Value| {
        let mut row = Vec::from(
            ["id", "database_count", "leader", "term", "commit"].map(|key| text(&shard[key])),
        );
        let member = |member: &Value| match (member["state"].as_str(), member["role"].as_str()) {
            (Some("up"), Some("voter")) => text(&member["name"]),
            (Some("up"), _) => format!("{} ({})", text(&member["name"]), text(&member["role"])),
            _ => format!("{} ({})", text(&member["name"]), text(&member["state"])),
        };
        let members = items(&shard["members"]).filter(|member| member["role"] != "learner");
        row.push(Vec::from_iter(members.map(member)).join(", "));
        row
    };
    table(
        &["shard", "databases", "leader", "term", "commit", "members"],
        shards.iter().map(row),
    )
}

/// The table of a cluster's nodes, or `None` if the server is in no cluster.
pub fn nodes_table(status: &Value) -> Option<String> {
    let (first, shards) = (&status["shards"][0], || items(&status["shards"]));
    let columns: &[&str] = match shards().count() {
        1 => &["name", "address", "role", "priority", "state", "synced"],
        _ => &["name", "address", "priority", "state", "votes", "leads"],
    };
    let row = |member: &Value| {
        let name = &member["name"];
        let cell = |&column: &&str| match column {
            "role" if *name == first["leader"] => "leader".to_owned(),
            "state" if member["is_leaving"] == true => {
                format!("{}, leaving", text(&member[column]))
            }
            "votes" if member["role"] == "replica" => "read replica".to_owned(),
            "votes" => shards()
                .filter(|shard| items(&shard["voters"]).any(|voter| voter == name))
                .count()
                .to_string(),
            "leads" => shards()
                .filter(|shard| shard["leader"] == *name)
                .count()
                .to_string(),
            column => text(&member[column]),
        };
        columns.iter().map(cell).collect()
    };
    let members = || items(&first["members"]);
    members().next().map(|_| table(columns, members().map(row)))
}
