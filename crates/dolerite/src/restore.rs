//! `dolerite restore`, which makes a new data folder from a backup.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use dolerite_archive::{Bucket, Point, Progress, Restored, Selection, State, Time};
use dolerite_node::{PLACEMENT_DATABASE, SYSTEM_DATABASE, ShardState, read_directory};
use dolerite_store::{CommitNumber, CopyId};
use indicatif::ProgressBar;

use crate::backup_flags::S3Arguments;
use crate::output::{print, progress_bar};
use crate::permissions::restrict_data_folder;
use crate::process::allow_many_descriptors;

#[derive(clap::Args)]
pub struct Arguments {
    /// The backup: s3://BUCKET/PREFIX or file:///PATH.
    #[arg(long, env = "DOLERITE_FROM", value_name = "URL")]
    from: String,
    /// The data folder to make. It must be missing or empty.
    #[arg(long, env = "DOLERITE_DATA", value_name = "DIR")]
    data: PathBuf,
    /// The moment to restore, such as '2026-03-01 14:30:00'. Without an offset it is UTC [default: the newest]
    #[arg(long)]
    time: Option<Time>,
    /// Restore only this database, with the users and their grants.
    #[arg(long, value_name = "NAME")]
    database: Option<String>,
    /// Restore the database to this commit, as `SHOW commit_number` gave it.
    #[arg(long, value_name = "N", requires = "database", conflicts_with = "time")]
    commit: Option<u64>,
    #[command(flatten)]
    s3: S3Arguments,
}

struct RestoreProgress {
    bar: ProgressBar,
    /// The checksums that replay found at the commits which a running server reported.
    checksums: BTreeMap<(CopyId, CommitNumber), OnceLock<u64>>,
}

impl Progress for RestoreProgress {
    fn expect(&self, size: u64) {
        self.bar.inc_length(size);
        self.bar.reset_eta();
    }

    fn advance(&self, size: u64) {
        self.bar.inc(size);
    }

    fn pass(&self, database: CopyId, state: &State) {
        if let Some(checksum) = self.checksums.get(&(database, state.commit)) {
            checksum.get_or_init(|| state.checksum);
        }
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let commit = arguments.commit.map(|commit| Point::Commit(commit.into()));
    let point = arguments.time.map(Point::Time).or(commit);
    let selection = Selection {
        point: point.unwrap_or(Point::Latest),
        database: arguments.database.clone(),
        also_restore: vec![SYSTEM_DATABASE.to_owned()],
        replay_after: BTreeMap::new(),
        directory: (PLACEMENT_DATABASE, read_directory),
    };
    let bucket = arguments.s3.open(&arguments.from)?;
    let (restored, _) = restore_available(&bucket, &arguments.data, &selection, &[])?;
    restrict_data_folder(&arguments.data);
    print(&format!(
        "Restored {} to {}",
        arguments.data.display(),
        describe_point(&restored)
    ));
    for database in &restored.databases {
        let (name, state) = (&database.name, database.state);
        let (commit, size, checksum) = (state.commit, ByteSize(state.file_size()), state.checksum);
        print(&format!(
            "  {name}: commit {commit}, {size}, checksum {checksum:016x} as recorded"
        ));
    }
    if let Some(began) = restored.unfinished_timeline {
        eprintln!("warning: {}", describe_unfinished_timeline(began));
    }
    for problem in &restored.damage {
        eprintln!("warning: {problem}; an earlier snapshot was used");
    }
    check_is_complete(&restored)
}

fn check_is_complete(restored: &Restored) -> Result<()> {
    let mut lines = String::new();
    for (name, problem) in &restored.uncopied {
        lines += &format!("\n  {name}: {problem}");
    }
    if !lines.is_empty() {
        bail!(
            "the backup lacks databases that its server could not copy; the others are whole:{lines}"
        );
    }
    Ok(())
}

/// Restores for `dolerite verify`, and so fails at any damage, even if the restore could work around it.
pub fn restore(
    bucket: &Bucket,
    data: &Path,
    selection: &Selection,
    server: &[ShardState],
) -> Result<(Restored, Vec<String>)> {
    let (restored, unmatched) = restore_available(bucket, data, selection, server)?;
    if let Some(problem) = restored.damage.first() {
        bail!("{problem}; the backup restores only from an earlier snapshot");
    }
    check_is_complete(&restored).map(|()| (restored, unmatched))
}

/// Restores as much as the backup allows. Also returns the databases of `server` whose states the replay never reached.
fn restore_available(
    bucket: &Bucket,
    data: &Path,
    selection: &Selection,
    server: &[ShardState],
) -> Result<(Restored, Vec<String>)> {
    allow_many_descriptors()?;
    let states = Vec::from_iter(server.iter().flat_map(|shard| &shard.databases));
    let progress = RestoreProgress {
        bar: progress_bar(0, "Restoring"),
        checksums: states
            .iter()
            .map(|one| ((one.id, one.commit), OnceLock::new()))
            .collect(),
    };
    let restored = dolerite_archive::restore(bucket, data, selection, &progress)?;
    for (shard, time) in &restored.shards {
        print(&format!("Shard {shard}'s last entry is of {time}"));
    }
    for (name, discrepancy) in &restored.discrepancies {
        eprintln!("warning: database \"{name}\" {discrepancy}");
    }
    let unmatched = states
        .iter()
        .filter(|one| progress.checksums[&(one.id, one.commit)].get() != Some(&one.checksum));
    let unmatched = unmatched.map(|one| format!("{} at commit {}", one.name, one.commit));
    Ok((restored, unmatched.collect()))
}

pub fn describe_point(restored: &Restored) -> String {
    format!(
        "{} (timeline {}, entry {})",
        restored.time, restored.timeline, restored.index
    )
}

pub fn describe_unfinished_timeline(began: Time) -> String {
    format!(
        "the timeline that began at {began} has no complete snapshot, so none of its commits can be restored"
    )
}
