//! The `dolerite` command.

mod backup;
mod backups;
mod cluster;
mod config_file;
mod exit;
mod help;
mod limits;
mod logging;
mod output;
mod private;
mod process;
mod remote;
mod restore;
mod scrub;
mod security;
mod serve;
mod status;
mod transfer;
mod tune;
mod verify;

use std::io::{Write, stdout};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// A durable, fast server for SQLite databases.
#[derive(Parser)]
#[command(version, after_help = help::MAIN)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve the databases in a data folder.
    #[command(after_help = help::SERVE)]
    Serve(Box<serve::Arguments>),
    /// Make a new database on a running server from a SQLite file.
    #[command(after_help = help::IMPORT)]
    Import(transfer::import::Arguments),
    /// Save a database of a running server as a SQLite file.
    #[command(after_help = help::EXPORT)]
    Export(transfer::export::Arguments),
    /// Show how a running server and its cluster stand.
    #[command(after_help = help::STATUS)]
    Status(status::Arguments),
    /// Check the integrity of every database, and that all nodes have the same.
    #[command(after_help = help::VERIFY)]
    Verify(verify::Arguments),
    /// List and change the nodes of a cluster.
    #[command(after_help = help::CLUSTER)]
    Cluster(cluster::Arguments),
    /// List the moments that a backup can restore.
    #[command(after_help = help::BACKUPS)]
    Backups(backups::Arguments),
    /// Make a new data folder from a backup.
    #[command(after_help = help::RESTORE)]
    Restore(restore::Arguments),
    /// Let a stopped single node go on after damage to its log, at the cost of some commits.
    #[command(after_help = cluster::single::EXAMPLES)]
    Recover(cluster::single::Arguments),
    /// Print a plan to set this machine up for a server, or apply it.
    #[command(after_help = help::TUNE)]
    Tune(tune::Arguments),
    /// Print a script that completes commands and flags in a shell.
    #[command(after_help = help::COMPLETIONS)]
    Completions { shell: Shell },
}

fn main() -> ExitCode {
    let cli: Cli = config_file::parse().unwrap_or_else(|mistake| mistake.exit());
    process::tune_allocator();
    let (format, level) = match &cli.command {
        Command::Serve(serve) => (serve.logs.log_format, serve.logs.log_level),
        _ => Default::default(),
    };
    logging::start(format, level);
    // What `tune` writes are settings of the system, which everyone may read.
    if !matches!(cli.command, Command::Tune(_)) {
        private::hide_new_files();
    }
    let outcome = match cli.command {
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Import(arguments) => transfer::import::run(&arguments),
        Command::Export(arguments) => transfer::export::run(&arguments),
        Command::Status(arguments) => status::run(&arguments),
        Command::Verify(arguments) => verify::run(&arguments),
        Command::Cluster(arguments) => cluster::run(&arguments),
        Command::Backups(arguments) => backups::run(&arguments),
        Command::Restore(arguments) => restore::run(&arguments),
        Command::Recover(arguments) => cluster::single::run(&arguments),
        Command::Tune(arguments) => tune::run(&arguments),
        Command::Completions { shell } => print_completions(shell),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            exit::status(&error)
        }
    }
}

fn print_completions(shell: Shell) -> anyhow::Result<()> {
    // The generator would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "dolerite", &mut script);
    Ok(stdout().write_all(&script)?)
}
