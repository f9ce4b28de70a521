//! `dolerite verify`: asks a running server to check its databases and replicas, or test-restores a backup.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use dolerite_archive::{Bucket, Point, Selection};
use dolerite_node::{PLACEMENT_DATABASE, ShardState, inspect, read_directory};
use serde_json::{Value, json};

use crate::backup_flags::S3Arguments;
use crate::output::{items, print, text};
use crate::process::remove_if_interrupted;
use crate::remote::RemoteArguments;
use crate::restore::{describe_point, describe_unfinished_timeline, restore};

#[derive(clap::Args)]
pub struct Arguments {
    /// Repair damaged pages from a replica or the backup, and fail only if some are left.
    #[arg(long, conflicts_with = "backup")]
    repair: bool,
    /// Restore this backup into a scratch folder and check it. With --server, compare the two as well.
    #[arg(long, value_name = "URL")]
    backup: Option<String>,
    /// Where to make that folder [default: TMPDIR, or /tmp]
    #[arg(long, value_name = "DIR", requires = "backup")]
    scratch: Option<PathBuf>,
    #[command(flatten)]
    remote: RemoteArguments,
    #[command(flatten)]
    s3: S3Arguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Some(url) = &arguments.backup else {
        return check_server(arguments).map(drop);
    };
    let bucket = arguments.s3.open(url)?;
    let states: Option<Vec<_>> = match arguments.remote.server {
        Some(_) => Some(serde_json::from_value(
            check_server(arguments)?["states"].take(),
        )?),
        None => None,
    };
    let scratch = arguments.scratch.clone().unwrap_or_else(std::env::temp_dir);
    check_backup(&bucket, &scratch, states.as_deref())
}

fn check_server(arguments: &Arguments) -> Result<Value> {
    let report = arguments
        .remote
        .to_remote()?
        .post_json("/v1/verify", &json!({"repair": arguments.repair}))?;
    let problems = Vec::from_iter(items(&report["problems"]).map(text));
    ensure!(
        report["problems"].is_array(),
        "the reply is not a report of a check; check --server"
    );
    for damage in items(&report["repaired"]) {
        print(&format!("Repaired: {}", text(damage)));
    }
    ensure!(
        problems.is_empty(),
        "the check failed:\n{}",
        problems.join("\n")
    );
    items(&report["skipped"]).for_each(|table| print_skipped(&text(table)));
    let nodes = Vec::from_iter(items(&report["nodes"]).map(text)).join(", ");
    print(&format!(
        "All is well. Databases checked: {}, on {nodes}",
        report["databases"]
    ));
    Ok(report)
}

/// Restores into a folder in `scratch`, has SQLite check each file, and compares with the server's states.
fn check_backup(bucket: &Bucket, scratch: &Path, server: Option<&[ShardState]>) -> Result<()> {
    let shards = server.unwrap_or_default();
    for state in shards {
        let archive = bucket.of_shard(state.layout, state.shard);
        match dolerite_archive::wait_for_entry(&archive, state.before_index - 1) {
            // If the backup is behind, the comparison below reports what it lacks.
            Ok(()) | Err(dolerite_archive::Error::Behind(_)) => {}
            Err(error) => return Err(error.into()),
        }
    }
    let unusable = || format!("cannot make a folder in {} (--scratch)", scratch.display());
    let folder =
        tempfile::TempDir::with_prefix_in("dolerite-verify-", scratch).with_context(unusable)?;
    remove_if_interrupted(folder.path())?;
    let selection = Selection {
        point: Point::Latest,
        database: None,
        also_restore: Vec::new(),
        replay_after: shards
            .iter()
            .map(|state| (state.shard, state.after_index))
            .collect(),
        directory: (PLACEMENT_DATABASE, read_directory),
    };
    let (restored, unmatched) = restore(bucket, folder.path(), &selection, shards)?;
    if let Some(began) = restored.unfinished_timeline {
        bail!("{}", describe_unfinished_timeline(began));
    }
    ensure!(
        unmatched.is_empty(),
        "the backup does not have what the server has: {}",
        unmatched.join(", ")
    );
    for name in restored.databases.iter().map(|database| &database.name) {
        let path = folder.path().join(format!("databases/{name}.db"));
        let corrupt = || format!("database \"{name}\" is corrupt in the backup");
        let found = inspect::check_file(&path).with_context(corrupt)?;
        if let Some(problem) = found.problems.first() {
            bail!("{}: {problem}", corrupt());
        }
        for table in found.skipped {
            print_skipped(&format!("{name}: {table}"));
        }
    }
    let comparison = match server {
        Some(_) => "and has what the server has",
        None => "as recorded. To compare it with a running server too, pass --server",
    };
    print(&format!(
        "The backup restores to {}, {comparison}",
        describe_point(&restored)
    ));
    Ok(())
}

fn print_skipped(table: &str) {
    print(&format!("Not fully checked by SQLite: {table}"));
}
