//! `dolerite export`: downloads a database as a SQLite file, which gets its name only once it is complete and synced.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use reqwest::Method;
use reqwest::header::CONTENT_TYPE;
use tempfile::{TempDir, TempPath};

use super::MEDIA_TYPE;
use super::source::sidecar;
use crate::output::{print, progress_bar};
use crate::process::remove_if_interrupted;
use crate::remote::{RemoteArguments, file_route};

#[derive(clap::Args)]
pub struct Arguments {
    /// The database to copy.
    name: String,
    /// The SQLite file to create.
    file: PathBuf,
    /// Replace FILE if it exists.
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    remote: RemoteArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (name, file) = (&arguments.name, arguments.file.display());
    let size = export(arguments).with_context(|| format!("cannot export {name} to {file}"))?;
    print(&format!("Exported {name} to {file} ({})", ByteSize(size)));
    Ok(())
}

fn export(arguments: &Arguments) -> Result<u64> {
    let remote = arguments.remote.to_remote()?;
    let target = std::path::absolute(&arguments.file)?;
    check_target(&target, arguments.force)?;
    let parent = target.parent().context("it is not a file")?;
    let folder = TempDir::with_prefix_in(".dolerite-export-", parent)?;
    remove_if_interrupted(folder.path())?;

    let response = remote.call(remote.request(Method::GET, &file_route(&arguments.name)?))?;
    let media_type = response.headers().get(CONTENT_TYPE);
    let is_database = media_type.is_some_and(|value| value == MEDIA_TYPE);
    ensure!(is_database, "the reply is not a database; check --server");
    let bar = progress_bar(response.content_length().unwrap_or_default(), "Receiving");
    let partial = folder.path().join("partial");
    let file = File::create_new(&partial)?;

    let size = remote
        .download(response, bar.wrap_write(&file))
        .context("the copy was broken off")?;
    file.sync_all()?;

    let partial = TempPath::try_from_path(partial)?;
    match arguments.force {
        true => partial.persist(&target)?,
        false => partial.persist_noclobber(&target)?,
    }
    File::open(parent)?.sync_all()?;
    Ok(size)
}

fn check_target(target: &Path, may_replace: bool) -> Result<()> {
    if let Ok(existing) = target.symlink_metadata() {
        ensure!(existing.is_file(), "it exists, and is not a regular file");
        ensure!(may_replace, "it exists; pass --force to replace it");
    }
    let sidecars = ["-wal", "-journal"].map(|suffix| sidecar(target, suffix));
    if let Some(stale) = sidecars.iter().find(|path| path.exists()) {
        let stale = stale.display();
        bail!(
            "SQLite would apply {stale} to it; close the program that uses that, or move it away"
        );
    }
    Ok(())
}
