//! The `dolerite` command.

mod backup_flags;
mod backups;
mod cluster;
mod config_file;
mod exit;
mod help;
mod limits;
mod logging;
mod output;
mod permissions;
mod process;
mod recover;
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
    /// Show the status of a running server and its cluster.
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
    /// Let a stopped single node start again after damage to its log, at the cost of some commits.
    #[command(after_help = help::RECOVER)]
    Recover(recover::Arguments),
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
    // `tune` writes system settings, which everyone may read.
    if !matches!(cli.command, Command::Tune(_)) {
        permissions::restrict_new_files();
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
        Command::Recover(arguments) => recover::run(&arguments),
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
    // The script is buffered because the generator panics if it writes to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "dolerite", &mut script);
    Ok(stdout().write_all(&script)?)
}
