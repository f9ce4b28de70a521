//! `dolerite verify`: has a running server check its databases, and that its replicas agree.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::backup::S3Arguments;
use crate::remote::RemoteArguments;
use crate::status::{items, print, text};

#[derive(clap::Args)]
pub struct Arguments {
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
    crate::restore::verify(&bucket, &scratch, states.as_deref())
}

fn check_server(arguments: &Arguments) -> Result<Value> {
    let verdict = arguments
        .remote
        .to_remote()?
        .post_json("/v1/verify", &json!({}))?;
    let problems = Vec::from_iter(items(&verdict["problems"]).map(text));
    ensure!(
        verdict["problems"].is_array(),
        "the reply is not a verdict; check --server"
    );
    ensure!(
        problems.is_empty(),
        "the check failed:\n{}",
        problems.join("\n")
    );
    let nodes = Vec::from_iter(items(&verdict["nodes"]).map(text)).join(", ");
    print(&format!(
        "All is well. Databases checked: {}, on {nodes}",
        verdict["databases"]
    ));
    Ok(verdict)
}
