//! `dolerite import`: uploads a SQLite file as a database.

use std::io::{self, Read};
use std::iter;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use futures_lite::stream;
use indicatif::ProgressBar;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE};
use reqwest::{Body, Method};

use super::MEDIA_TYPE;
use super::source::Source;
use crate::output::{print, progress_bar};
use crate::remote::{RemoteArguments, file_route};

const CHUNK_SIZE: usize = 256 << 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// The database to create.
    name: String,
    /// A SQLite file. It is not changed, and may be in use.
    file: PathBuf,
    /// If NAME exists, replace its contents in one commit. It keeps its grants.
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    remote: RemoteArguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (name, file) = (&arguments.name, arguments.file.display());
    let size = import(arguments).with_context(|| format!("cannot import {file}"))?;
    print(&format!("Imported {file} as {name} ({})", ByteSize(size)));
    Ok(())
}

fn import(arguments: &Arguments) -> Result<u64> {
    let remote = arguments.remote.to_remote()?;
    let route = file_route(&arguments.name)?;
    let path = Source::locate(&arguments.file)?;
    let options = if arguments.replace { "replace&" } else { "" };
    let dry_run = remote.request(Method::PUT, &format!("{route}?{options}dry_run"));
    remote.call(dry_run.header(CONTENT_LENGTH, 0))?;

    let source = Source::open(&path)?;
    let size = source.size();
    let bar = progress_bar(size, "Sending");
    let request = remote
        .request(Method::PUT, &format!("{route}?{options}"))
        .header(CONTENT_LENGTH, size)
        .header(CONTENT_TYPE, MEDIA_TYPE)
        .body(body_of(source, bar.clone()));
    let error = match remote.send(request) {
        Ok(response) => return remote.check_status(response).map(|_| size),
        Err(error) => error.root_cause().to_string(),
    };
    if bar.position() < size {
        bail!("{error}; nothing was imported");
    } else if arguments.replace {
        bail!("{error}; the outcome is unknown: the database is whole, and is the old or the new");
    }
    bail!("{error}; the outcome is unknown, so look for it with SHOW DATABASES")
}

/// Reads the file with blocking calls, which is harmless because the runtime has only this request to serve.
fn body_of(mut source: Source, bar: ProgressBar) -> Body {
    let mut read_chunk = move || -> io::Result<Option<Vec<u8>>> {
        let mut chunk = vec![0; CHUNK_SIZE];
        let count = source.read(&mut chunk)?;
        chunk.truncate(count);
        bar.inc(count as u64);
        if bar.position() == source.size() {
            bar.set_message("The server is checking it");
        }
        Ok((count > 0).then_some(chunk))
    };
    Body::wrap_stream(stream::iter(iter::from_fn(move || {
        read_chunk().transpose()
    })))
}
