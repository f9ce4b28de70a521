//! `dolerite tune`: reads how the machine is set up, and prints or applies a better setup for a server.
//!
//! Every change is one value written to one file under `/sys` or `/proc`, so that writing the old value
//! back undoes it, and so does a reboot.

mod machine;
mod plan;

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};

use machine::Machine;
use plan::{Change, Plan};

#[derive(clap::Args)]
pub struct Arguments {
    /// Make the changes, and print how to undo them. This needs root.
    #[arg(long)]
    apply: bool,
    /// The folder that holds the machine's `sys` and `proc`, such as the host's in a container.
    #[arg(long, env = "DOLERITE_ROOT", value_name = "DIR", default_value = "/")]
    root: PathBuf,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let machine = Machine::read(&arguments.root)?;
    let plan = Plan::new(&machine);
    let changes: Vec<&Change> = plan.changes().collect();
    let mut output = io::stdout();
    writeln!(output, "{machine}\n{plan}")?;
    match (changes.len(), arguments.apply) {
        (0, _) => writeln!(output, "There is nothing to change.")?,
        (_, false) => writeln!(output, "Nothing was changed. To do it, add --apply.")?,
        (_, true) => apply(&changes, &mut output)?,
    }
    Ok(())
}

/// Makes the changes, and continues after one is refused: the kernel manages some interrupts itself, and the other
/// changes are still useful.
fn apply(changes: &[&Change], output: &mut impl Write) -> Result<()> {
    let (mut undoing, mut refusals) = (Vec::new(), Vec::new());
    for Change { setting, new } in changes {
        let path = setting.path.to_string_lossy();
        let undo = format!(
            "  echo {} > {}",
            shlex::try_quote(&setting.value)?,
            shlex::try_quote(&path)?
        );
        let file = (File::options().write(true).truncate(true)).open(&setting.path);
        // The kernel takes each write as one value, so the value must not be split.
        match file.and_then(|mut file| file.write_all(format!("{new}\n").as_bytes())) {
            Ok(()) => undoing.push(undo),
            Err(error) => refusals.push(format!("  {path}: {error}")),
        }
    }
    if !undoing.is_empty() {
        let (made, all) = (undoing.len(), changes.len());
        writeln!(
            output,
            "Changes made: {made} of {all}. They last until the next reboot. To undo them now, run as root:\n{}",
            undoing.join("\n")
        )?;
    }
    ensure!(
        refusals.is_empty(),
        "some settings could not be written. That takes root, and a driver may keep its interrupts to \
         itself.\n{}",
        refusals.join("\n")
    );
    Ok(())
}
