//! `dolerite recover`: truncates a single node's damaged log, so that the node can start again.

use std::path::PathBuf;

use anyhow::Result;

use crate::output::print;

#[derive(clap::Args)]
pub struct Arguments {
    /// The stopped server's data folder.
    #[arg(long, env = "DOLERITE_DATA", value_name = "DIR")]
    data: PathBuf,
    /// Give up the commits from the damage on, although they were acknowledged. The earlier ones stay whole.
    #[arg(long)]
    accept_loss: bool,
}

pub fn run(Arguments { data, accept_loss }: &Arguments) -> Result<()> {
    let last = dolerite_node::recover_folder(data, *accept_loss)?;
    print(&format!(
        "{} has every commit up to entry {last} of its log, and can be served.",
        data.display()
    ));
    Ok(())
}
