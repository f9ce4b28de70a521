//! `dolerite backups`, which lists the moments that a backup can restore.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use dolerite_archive::ranges::{BaseBackup, Contents, Interval, Range, list_contents};
use serde_json::{Value, json};

use crate::backup_flags::S3Arguments;
use crate::output::{print, table};

#[derive(clap::Args)]
pub struct Arguments {
    /// The backup: s3://BUCKET/PREFIX or file:///PATH.
    #[arg(long, env = "DOLERITE_FROM", value_name = "URL")]
    from: String,
    /// Print JSON, which also has each snapshot.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    s3: S3Arguments,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let bucket = arguments.s3.open(&arguments.from)?;
    let archives = list_contents(&bucket)?;
    if arguments.json {
        let shards = Vec::from_iter(archives.iter().map(to_json));
        let all =
            json!({"url": bucket.url(), "encrypted": bucket.is_encrypted(), "shards": shards});
        print(&format!("{all:#}"));
    } else {
        let columns = [
            "shard",
            "timeline",
            "from",
            "to",
            "snapshots",
            "size",
            "notes",
        ];
        let has_several_layouts = archives
            .iter()
            .any(|one| one.layout.is_some() && one.layout != archives[archives.len() - 1].layout);
        let rows = archives
            .iter()
            .flat_map(|one| rows(one, has_several_layouts));
        print(&table(&columns, rows));
        for problem in archives.iter().flat_map(|one| &one.problems) {
            eprintln!("warning: {problem}");
        }
    }
    let has_range = archives.iter().any(|one| !one.intervals.is_empty());
    ensure!(has_range, "nothing can be restored from {}", bucket.url());
    Ok(())
}

/// The table's rows for one shard. If several clusters have stored shards in the backup, each is shown with its layout.
fn rows(archive: &Contents, has_several_layouts: bool) -> Vec<Vec<String>> {
    let shard = match archive.layout.filter(|_| has_several_layouts) {
        Some(layout) => format!("{layout:016x}/{}", archive.shard),
        None => archive.shard.to_string(),
    };
    let row = |cells: [&str; 6]| {
        let mut row = vec![shard.clone()];
        row.extend(cells.map(str::to_owned));
        row
    };
    if archive.intervals.is_empty() {
        let note = "it has no complete snapshot";
        return vec![row(["-", "-", "-", "0", "-", note])];
    }
    let rows = archive.intervals.iter().map(|interval| match interval {
        Interval::Range(range) => {
            let last = range.base_backups.last();
            let size = last.map(|last| ByteSize(last.size).to_string());
            row([
                &range.timeline.to_string(),
                &range.from.to_string(),
                &range.to.to_string(),
                &range.base_backups.len().to_string(),
                size.as_deref().unwrap_or("-"),
                &notes(range),
            ])
        }
        Interval::Gap {
            after,
            before,
            cause,
        } => {
            let before = before.map_or("-".to_owned(), |time| time.to_string());
            row(["gap", &after.to_string(), &before, "-", "-", cause])
        }
    });
    rows.collect()
}

fn notes(range: &Range) -> String {
    let mut notes = Vec::new();
    let backups = &range.base_backups;
    let unchecked = backups.iter().filter(|one| !one.is_checked).count();
    if unchecked > 0 {
        notes.push(format!("{unchecked} unchecked"));
    }
    let missing = backups.last().map(|last| &last.missing_databases);
    if let Some(names) = missing.filter(|names| !names.is_empty()) {
        notes.push(format!("the last snapshot lacks {}", names.join(", ")));
    }
    notes.join("; ")
}

fn to_json(archive: &Contents) -> Value {
    let snapshot = |one: &BaseBackup| {
        json!({"time": one.time.to_string(), "checked": one.is_checked, "size": one.size,
               "missing_databases": one.missing_databases})
    };
    let (mut ranges, mut gaps) = (Vec::new(), Vec::new());
    for interval in &archive.intervals {
        match interval {
            Interval::Range(range) => ranges.push(json!({
                "timeline": range.timeline,
                "from": range.from.to_string(),
                "to": range.to.to_string(),
                "snapshots": Vec::from_iter(range.base_backups.iter().map(snapshot)),
            })),
            Interval::Gap {
                after,
                before,
                cause,
            } => {
                let (after, before) = (after.to_string(), before.map(|time| time.to_string()));
                gaps.push(json!({"after": after, "before": before, "cause": cause}));
            }
        }
    }
    json!({
        "shard": archive.shard,
        "layout": archive.layout.map(|layout| format!("{layout:016x}")),
        "ranges": ranges,
        "gaps": gaps,
        "problems": archive.problems,
    })
}
