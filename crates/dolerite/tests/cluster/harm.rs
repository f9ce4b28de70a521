//! Ways to damage a shard's log and manifest, for the tests of single nodes, clusters and shards.

#![allow(dead_code, reason = "each test program uses a part of this")]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::common::cluster::eventually;

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    RemoveSegment,
    /// Truncates the newest segment at the start of its last batch but one.
    CutSegment,
    /// Flips a bit in the newest segment's last batch but one.
    RotSegment,
    RotHeader,
    RemoveLog,
    RemoveManifest,
    RotManifest,
}

pub const TO_THE_LOG: [Harm; 5] = [
    Harm::RemoveSegment,
    Harm::CutSegment,
    Harm::RotSegment,
    Harm::RotHeader,
    Harm::RemoveLog,
];
pub const TO_THE_MANIFEST: [Harm; 2] = [Harm::RemoveManifest, Harm::RotManifest];

pub fn newest_segment(shard: &Path) -> PathBuf {
    let files = fs::read_dir(shard.join("log")).unwrap();
    let paths = files.map(|file| file.unwrap().path());
    let is_segment = |path: &PathBuf| path.extension().is_some_and(|it| it == "log");
    paths.filter(is_segment).max().unwrap()
}

/// The offset of the segment's last batch but one, or of its only batch. A batch is recognized by its header,
/// which holds the batch's own offset.
fn late_batch(segment: &Path) -> u64 {
    let bytes = fs::read(segment).unwrap();
    let blocks = bytes.chunks_exact(4096).zip((0u64..).step_by(4096));
    let starts = blocks.filter(|(block, offset)| block[8..16] == offset.to_le_bytes());
    let starts = Vec::from_iter(starts.map(|(_, offset)| offset));
    starts[starts.len().saturating_sub(2)]
}

impl Harm {
    /// Damages the files in the folder `shard`.
    pub fn strike(self, shard: &Path) {
        let (segment, manifest) = (newest_segment(shard), shard.join("manifest"));
        let open = |path| File::options().read(true).write(true).open(path).unwrap();
        let rot = |path, offset| {
            let (file, mut byte) = (open(path), [0]);
            file.read_exact_at(&mut byte, offset).unwrap();
            file.write_all_at(&[byte[0] ^ 1], offset).unwrap();
        };
        match self {
            Self::RemoveSegment => fs::remove_file(&segment).unwrap(),
            Self::CutSegment => open(&segment).set_len(late_batch(&segment)).unwrap(),
            Self::RotSegment => rot(&segment, late_batch(&segment) + 30),
            Self::RotHeader => rot(&segment, 20),
            Self::RemoveLog => fs::remove_dir_all(shard.join("log")).unwrap(),
            Self::RemoveManifest => fs::remove_file(&manifest).unwrap(),
            Self::RotManifest => rot(&manifest, 20),
        }
    }
}

/// Waits until the server's log, from [`crate::common::Server::divert_log`], has `words`.
#[track_caller]
pub fn wait_for_words(log: &Path, words: &str) {
    eventually(&format!("the log says {words:?}"), || {
        (fs::read_to_string(log).unwrap().contains(words)).then_some(())
    });
}
