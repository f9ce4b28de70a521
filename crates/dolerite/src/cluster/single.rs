//! `dolerite recover`: what `dolerite cluster recover` is to a cluster, for a node that is in none.

use std::path::PathBuf;

use anyhow::Result;
use dolerite_node::Node;

use crate::output::print;

pub const EXAMPLES: &str = "\
Restoring a backup may lose less. Copy the data folder first if its log may still be of use.

Examples:
  dolerite recover --data ./dolerite-data                  # say what would be lost
  dolerite recover --data ./dolerite-data --accept-loss";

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
    let last = Node::recover_folder(data, *accept_loss)?;
    print(&format!(
        "{} has every commit up to entry {last} of its log, and can be served.",
        data.display()
    ));
    Ok(())
}
