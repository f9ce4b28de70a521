//! What must hold whatever the log's entries and the manifest say, as tests and as lists for `fuzz/`.
//!
//! Checksums would turn nearly every input away, so the checks put them right.

use std::sync::Arc;

use dolerite_fuzzkit::{Check, items, list};
use tempfile::TempDir;

use crate::codec::seal;
use crate::disk::OsDisk;
use crate::entry::{Action, Change, Fragment, Payload, PayloadBuilder};
use crate::folder::Folder;
use crate::history::{DatabaseFilter, EntrySummary, FileCopy, Overlay, Rebuild};
use crate::log::{LogReset, Vote};
use crate::manifest::{DatabaseRecord, Manifest};
use crate::state::page_hash;
use crate::{
    FileId, LogIndex, MembershipEntry, Options, Shard, State, delta, log, raft_snapshot, repair,
};

dolerite_fuzzkit::checks! {
    LOG {
        damaged_segments = log::fuzz::DAMAGE, 150;
        forged_segments = log::fuzz::FORGERY, 300;
        replayed_entries = ENTRIES, 3000;
        page_deltas = DELTAS, 3000;
        forged_manifests = MANIFESTS, 300;
        page_hashes = repair::fuzz::HASHES, 300;
    }
    PEER {
        snapshots = raft_snapshot::fuzz::PIECES, 1000;
        repair_replies = repair::fuzz::REPLIES, 100;
    }
}

pub(crate) const PAGE: [u8; 512] = [7; _];
/// A larger database is valid, but costs time and disk in proportion.
const LARGEST_FILE: u64 = 256 << 10;

thread_local! {
    pub(crate) static SCRATCH: (Shard, TempDir) = {
        let folder = TempDir::new().unwrap();
        let shard = Shard::open(Arc::new(OsDisk), folder.path(), 0, Options::default());
        (shard.unwrap(), folder)
    };
}

const ENTRIES: Check = Check {
    holds: entries,
    seeds: || {
        let (name, file, state) = ("app", FileId::from(1_u64), state_of(1, &[PAGE]));
        let chunk = || Action::Chunk {
            file,
            sequence: 0,
            offset: 0,
            bytes: &PAGE,
        };
        let install = Action::Install {
            parent: 1_u64.into(),
            file,
            state: state_of(2, &[PAGE]),
        };
        let start = payload([chunk(), Action::Create { name, file, state }]);
        let grown = second_commit().map(|change| {
            let change = Change::decode(&mut &change[..]).unwrap();
            payload([change.action])
        });
        vec![
            list([&start, &grown[0], &grown[1]]),
            list([start, payload([chunk(), install]), payload([Action::Drop])]),
        ]
    },
};

pub(crate) fn state_of(commit: u64, pages: &[[u8; 512]]) -> State {
    let hashes = (1..)
        .zip(pages)
        .map(|(number, page)| page_hash(number, page));
    State {
        commit: commit.into(),
        commit_id: commit.into(),
        page_size: 512,
        page_count: pages.len() as u32,
        checksum: hashes.fold(0, |sum, hash| sum ^ hash),
        ..State::default()
    }
}

/// The two fragments of a commit that changes the one [`PAGE`] of database 1, and adds another.
pub(crate) fn second_commit() -> [Vec<u8>; 2] {
    let old = [PAGE, [0; _]];
    let mut new = old;
    (new[0][100], new[1][511]) = (1, 2);
    [0, 1].map(|at| {
        let (mut deltas, mut encoded, number) = (Vec::new(), Vec::new(), at as u32 + 1);
        let hash = page_hash(number, &new[at]);
        delta::encode(&mut deltas, number, hash, &old[at], &new[at]);
        let action = Action::Pages(Fragment {
            parent: 1_u64.into(),
            state: state_of(2, &new),
            min_page_count: 1,
            sequence: at as u32,
            is_last: at == 1,
            deltas: &deltas,
        });
        Change {
            database: 1_u64.into(),
            action,
        }
        .encode(&mut encoded);
        encoded
    })
}

fn payload<const N: usize>(actions: [Action<'_>; N]) -> Vec<u8> {
    let mut builder = PayloadBuilder::default();
    for action in actions {
        builder.add(
            &Change {
                database: 1_u64.into(),
                action,
            },
            &[9],
        );
    }
    builder.finish(77)
}

pub(crate) fn is_large(change: &Change<'_>) -> bool {
    match &change.action {
        Action::Pages(Fragment { state, .. })
        | Action::Create { state, .. }
        | Action::Install { state, .. } => state.file_size() > LARGEST_FILE,
        _ => false,
    }
}

/// An entry reads back as it was, and a restore makes the same pages of it as recovery's way of replay.
fn entries(input: &[u8]) -> bool {
    for bytes in items(input) {
        let decoded = Payload::decode(bytes);
        assert_eq!(EntrySummary::of(bytes).is_some(), decoded.is_ok());
        for change in decoded.iter().flat_map(|payload| &payload.changes) {
            let mut encoded = Vec::new();
            change.encode(&mut encoded);
            assert_eq!(Change::decode(&mut &encoded[..]).as_ref(), Ok(change));
            assert!(Change::decode(&mut &encoded[..encoded.len() - 1]).is_err());
            if is_large(change) {
                return false;
            }
        }
    }
    SCRATCH.with(|(scratch, _)| {
        let mut copy = Rebuild::<FileCopy>::new(
            scratch,
            DatabaseFilter::Id(1_u64.into()),
            LogIndex::MIN,
            None,
        );
        let mut overlay = Rebuild::<Overlay>::new(
            scratch,
            DatabaseFilter::Id(1_u64.into()),
            LogIndex::MIN,
            None,
        );
        for (index, bytes) in (1_u64..).zip(items(input)) {
            let is_applied = copy.apply(index.into(), bytes, "").is_ok();
            assert_eq!(overlay.apply(index.into(), bytes, "").is_ok(), is_applied);
            if !is_applied {
                return false;
            }
        }
        let past = overlay.into_past(1_u64.into());
        if let Ok(Some(past)) = &past {
            let mut reader = past.database().reader().unwrap();
            reader.pin().unwrap();
            let numbers = 1..=past.database().state().page_count;
            let pages = numbers.flat_map(|number| reader.page(number).unwrap());
            let file = std::fs::read(copy.path_of(1_u64.into()).unwrap()).unwrap();
            assert!(pages.eq(&file));
        }
        past.is_ok()
    })
}

const DELTAS: Check = Check {
    holds: deltas,
    seeds: || vec![list([&[1; 200][..], &[1; 70]]), list([&PAGE[..], b"new"])],
};

/// The delta between two pages gives the new one, also where it has been applied before (invariant 3).
fn deltas(input: &[u8]) -> bool {
    let mut pages = items(input).map(|bytes| [bytes, &[0; 1024]].concat()[..1024].to_vec());
    let Some((mut old, new)) = pages.next().zip(pages.next()) else {
        return false;
    };
    let mut encoded = Vec::new();
    delta::encode(&mut encoded, 1, 0, &old, &new);
    let delta = delta::Delta::decode(&mut &encoded[..], 1024).unwrap();
    for _ in 0..2 {
        delta.apply(&mut old);
        assert_eq!(old, new);
    }
    true
}

const MANIFESTS: Check = Check {
    holds: manifests,
    seeds: || vec![manifest().encode()],
};

fn manifest() -> Manifest {
    let record = DatabaseRecord {
        id: 1_u64.into(),
        name: "app".to_owned(),
        file: 2_u64.into(),
        checkpointed: state_of(1, &[PAGE]),
    };
    Manifest {
        needed: 3_u64.into()..5_u64.into(),
        databases: vec![record],
        dropped: vec!["old".to_owned()],
        kept_from: 2_u64.into(),
        membership: Some(MembershipEntry {
            index: 1_u64.into(),
            payload: b"members"[..].into(),
        }),
        log_reset: Some(LogReset {
            sequence: 4,
            previous_term: 1_u64.into(),
            vote: Vote::default(),
        }),
    }
}

/// A manifest reads back as it was, and its names stay inside their folder.
fn manifests(body: &[u8]) -> bool {
    let read = |body: &[u8]| {
        SCRATCH.with(|(_, folder)| {
            std::fs::write(folder.path().join("manifest"), seal(b"DOLERMAN", body)).unwrap();
            Manifest::read(&Folder::new(Arc::new(OsDisk), folder.path()))
        })
    };
    let Ok(manifest) = read(body) else {
        return false;
    };
    let names = manifest.databases.iter().map(|record| &record.name);
    assert!(
        names
            .chain(&manifest.dropped)
            .all(|name| !name.contains(['/', '\0']))
    );
    let encoded = manifest.encode();
    assert_eq!(read(&encoded).unwrap().encode(), encoded);
    true
}

#[test]
fn a_fragment_that_contradicts_its_commit_is_refused() {
    let seed = (ENTRIES.seeds)().remove(0);
    let [start, first, last] = Vec::from_iter(items(&seed)).try_into().unwrap();
    let edits: [fn(&mut Fragment<'_>); 3] = [
        |fragment| (fragment.min_page_count, fragment.state.page_size) = (0, 1024),
        |fragment| fragment.state.page_count = 3,
        |fragment| {
            (
                fragment.min_page_count,
                fragment.state.page_count,
                fragment.state.page_size,
            ) = (0, 0, u32::MAX)
        },
    ];
    for edit in edits {
        let mut action = Payload::decode(last).unwrap().changes.remove(0).action;
        if let Action::Pages(fragment) = &mut action {
            edit(fragment);
        }
        assert!(!ENTRIES.run(&list([start, first, &payload([action])])));
    }
}

#[test]
fn a_commit_number_without_room_to_count_on_is_refused() {
    use crate::COUNT_LIMIT;
    for (commit, is_valid) in [
        (COUNT_LIMIT - 1, true),
        (COUNT_LIMIT, false),
        (u64::MAX, false),
    ] {
        let (name, file, state) = ("app", FileId::from(1_u64), state_of(commit, &[]));
        let entry = payload([Action::Create { name, file, state }]);
        assert_eq!(ENTRIES.run(&list([entry])), is_valid, "{commit}");
    }
}

#[test]
fn a_manifest_without_room_to_count_on_is_refused() {
    let fields: [fn(&mut Manifest, u64); 8] = [
        |it, value| it.needed.start = value.into(),
        |it, value| it.needed.end = value.into(),
        |it, value| it.kept_from = value.into(),
        |it, value| it.databases[0].checkpointed.commit = value.into(),
        |it, value| it.membership.as_mut().unwrap().index = value.into(),
        |it, value| it.log_reset.as_mut().unwrap().sequence = value,
        |it, value| it.log_reset.as_mut().unwrap().previous_term = value.into(),
        |it, value| it.log_reset.as_mut().unwrap().vote.term = value.into(),
    ];
    for (at, set_field) in fields.iter().enumerate() {
        let mut manifest = manifest();
        set_field(&mut manifest, u64::MAX);
        assert!(!MANIFESTS.run(&manifest.encode()), "field {at}");
        set_field(&mut manifest, 0);
        let is_index = at < 3;
        assert_eq!(MANIFESTS.run(&manifest.encode()), !is_index, "field {at}");
    }
}
