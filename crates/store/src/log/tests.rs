use std::cell::RefCell;
use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::format::BLOCK;
use super::*;
use crate::disk::OsDisk;

thread_local! {
    /// Each opening of a log gets another seed, as it does in a server.
    static RANDOM: RefCell<fastrand::Rng> = RefCell::new(dolerite_seeds::seeded());
}

fn indexes(range: Range<u64>) -> Range<LogIndex> {
    range.start.into()..range.end.into()
}

fn open(folder: &Path, needed: Range<u64>) -> Result<Log> {
    let options = LogOptions {
        segment_size: 5 * BLOCK,
        spare_segments: 2,
        seed: RANDOM.with_borrow_mut(|random| random.u64(..)),
    };
    fs::create_dir_all(folder).unwrap();
    let folder = Folder::new(Arc::new(OsDisk), folder);
    Log::open(&folder, options, indexes(needed), None)
}

fn entry(index: u64, term: u64) -> Entry {
    let kinds = [EntryKind::Empty, EntryKind::Changes, EntryKind::Membership];
    Entry {
        index: index.into(),
        term: term.into(),
        kind: kinds[index as usize % 3],
        payload: format!("entry {index} of term {term}").into(),
    }
}

fn append(log: &Log, indexes: Range<u64>, term: u64) {
    for index in indexes {
        log.append(&[entry(index, term)], BatchMetadata::default())
            .unwrap();
    }
}

fn segment(folder: &Path, sequence: u64) -> std::path::PathBuf {
    folder.join("log").join(segment_name(sequence))
}

fn flip_byte(folder: &Path, sequence: u64, offset: u64) {
    let path = segment(folder, sequence);
    let byte = fs::read(&path).unwrap()[offset as usize];
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(&[!byte], offset).unwrap();
}

#[test]
fn a_truncated_suffix_and_a_purged_prefix_stay_gone() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path(), 1..1).unwrap();
    let vote = Vote {
        term: 2_u64.into(),
        candidate: 7,
    };
    let metadata = BatchMetadata {
        vote: Some(vote),
        committed: None,
    };
    log.append(&[entry(1, 1)], metadata).unwrap();
    append(&log, 2..15, 1);
    log.truncate(7_u64.into()).unwrap();
    append(&log, 7..9, 2);
    log.purge(6_u64.into()).unwrap();

    let reopened = open(folder.path(), 6..9).unwrap();
    for log in [log, reopened] {
        assert_eq!((log.indexes(), log.vote()), (indexes(5..9), vote));
        let terms: Vec<_> = (3_u64..10)
            .map(|index| log.term(index.into()).map_or(0, u64::from))
            .collect();
        assert_eq!(terms, [0, 1, 1, 1, 2, 2, 0]);
        for (index, term) in [(5, 1), (6, 1), (7, 2), (8, 2)] {
            assert_eq!(log.read(index.into()).unwrap(), entry(index, term));
        }
    }
}

#[test]
fn what_a_reused_segment_held_before_is_not_read() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path(), 1..1).unwrap();
    append(&log, 1..9, 1);
    log.purge(9_u64.into()).unwrap();
    append(&log, 9..10, 1);
    let reused = fs::read(segment(folder.path(), 3)).unwrap();
    assert!(reused.windows(8).any(|bytes| bytes == b"entry 4 "));
    assert_eq!(open(folder.path(), 9..9).unwrap().indexes(), indexes(9..10));
}

#[test]
fn a_damaged_last_batch_is_a_torn_tail_unless_it_is_known_to_have_been_synced() {
    let folder = tempfile::tempdir().unwrap();
    let (log, watermark) = (
        open(folder.path(), 1..1).unwrap(),
        folder.path().join("watermark"),
    );
    append(&log, 1..3, 1);
    let before_the_last = fs::read(&watermark).unwrap();
    append(&log, 3..4, 1);
    flip_byte(folder.path(), 1, 3 * BLOCK + 50);
    assert!(matches!(
        open(folder.path(), 1..1),
        Err(Error::Damaged { .. })
    ));
    fs::write(watermark, before_the_last).unwrap();
    assert_eq!(open(folder.path(), 1..1).unwrap().indexes(), indexes(1..3));
    let refused = open(folder.path(), 1..4).err().unwrap();
    assert!(matches!(refused, Error::Damaged { offset, .. } if offset == 3 * BLOCK));
}

#[test]
fn damage_below_a_sync_mark_names_the_file_and_offset() {
    // In the last segment a later batch gives it away; in an earlier one, the next segment does.
    for (sequence, block) in [(2, 1), (1, 4)] {
        for byte in [0, 50] {
            let folder = tempfile::tempdir().unwrap();
            append(&open(folder.path(), 1..1).unwrap(), 1..8, 1);
            flip_byte(folder.path(), sequence, block * BLOCK + byte);
            let message = open(folder.path(), 1..1).err().unwrap().to_string();
            let (name, offset) = (segment_name(sequence), block * BLOCK);
            let expected = format!("{name} is damaged at offset {offset}");
            assert!(message.contains(&expected), "{message}");
        }
    }
}

#[test]
fn a_missing_segment_is_noticed() {
    for sequence in [1, 2, 3] {
        let folder = tempfile::tempdir().unwrap();
        append(&open(folder.path(), 1..1).unwrap(), 1..12, 1);
        fs::remove_file(segment(folder.path(), sequence)).unwrap();
        let opened = open(folder.path(), 1..1);
        assert!(matches!(opened, Err(Error::Damaged { .. })));
    }
}

#[test]
fn a_batch_that_finds_no_segment_counts_as_a_failure() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path(), 1..1).unwrap();
    folder.close().unwrap();
    log.append(&[entry(1, 1)], BatchMetadata::default())
        .unwrap_err();
    assert_eq!(log.metrics().failed_syncs.load(SeqCst), 1);
}

#[test]
fn damage_before_what_is_needed_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    append(&open(folder.path(), 1..1).unwrap(), 1..5, 1);
    flip_byte(folder.path(), 1, 2 * BLOCK + 50);
    let log = open(folder.path(), 3..3).unwrap();
    assert_eq!(
        (log.indexes(), log.term(2_u64.into())),
        (indexes(3..5), Some(1_u64.into()))
    );
    assert_eq!(log.read(3_u64.into()).unwrap(), entry(3, 1));
    assert!(open(folder.path(), 2..2).is_err());
}

#[test]
fn a_vote_outlasts_damage_to_its_batch_and_a_misplaced_earlier_one() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path(), 1..1).unwrap();
    let votes = [1_u64, 2].map(|term| Vote {
        term: term.into(),
        candidate: 7,
    });
    for vote in votes.map(Some) {
        let committed = None;
        log.append(&[], BatchMetadata { vote, committed }).unwrap();
    }
    append(&log, 1..2, 2);
    let (path, block) = (segment(folder.path(), 1), BLOCK as usize);
    let mut bytes = fs::read(&path).unwrap();
    bytes.copy_within(block..2 * block, 2 * block);
    fs::write(path, bytes).unwrap();
    assert_eq!(open(folder.path(), 1..1).unwrap().vote(), votes[1]);
    fs::remove_file(folder.path().join("watermark")).unwrap();
    assert!(open(folder.path(), 1..1).is_err());
}

#[test]
fn voided_entries_do_not_come_back_when_the_segment_that_voided_them_is_missing() {
    let folder = tempfile::tempdir().unwrap();
    let log = open(folder.path(), 1..1).unwrap();
    append(&log, 1..5, 1);
    log.truncate(3_u64.into()).unwrap();
    append(&log, 3..5, 2);
    append(&open(folder.path(), 1..1).unwrap(), 5..6, 2);
    fs::remove_file(segment(folder.path(), 2)).unwrap();
    assert!(matches!(
        open(folder.path(), 1..1),
        Err(Error::Damaged { .. })
    ));
}
