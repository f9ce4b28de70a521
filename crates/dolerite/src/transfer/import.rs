//! `dolerite import`: uploads a SQLite file as a database.

use std::io::{self, Read};
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use indicatif::ProgressBar;
use ureq::SendBody;
use ureq::http::header::{CONTENT_LENGTH, CONTENT_TYPE};

use super::source::Source;
use crate::output::{print, progress_bar};
use crate::remote::{RemoteArguments, file_route, successful_body};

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
    let (remote, route) = (arguments.remote.to_remote()?, file_route(&arguments.name));
    let path = Source::locate(&arguments.file)?;
    let options = if arguments.replace { "replace&" } else { "" };
    remote.accept(
        remote
            .put(&format!("{route}?{options}dry_run"))
            .send_empty(),
    )?;

    let source = Source::open(&path)?;
    let size = source.size();
    let bar = progress_bar(size, "Sending");
    let mut upload = Upload { source, bar };
    let request = remote
        .put(&format!("{route}?{options}"))
        .header(CONTENT_LENGTH, size);
    let request = request.header(CONTENT_TYPE, "application/vnd.sqlite3");
    match request.send(SendBody::from_reader(&mut upload)) {
        Ok(reply) => successful_body(reply).map(|_| size),
        Err(error) if upload.bar.position() < size => bail!("{error}; nothing was imported"),
        Err(error) if arguments.replace => {
            bail!(
                "{error}; the outcome is unknown: the database is whole, and is the old or the new"
            )
        }
        Err(error) => bail!("{error}; the outcome is unknown, so look for it with SHOW DATABASES"),
    }
}

struct Upload {
    source: Source,
    bar: ProgressBar,
}

impl Read for Upload {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.bar.inc(count as u64);
        if self.bar.position() == self.source.size() {
            self.bar.set_message("The server is checking it");
        }
        Ok(count)
    }
}
