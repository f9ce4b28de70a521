//! What must hold whatever pieces of a snapshot another node sends.

use dolerite_fuzzkit::{Check, items, list};

use super::{BYTES, DATABASE, DELTAS, END, START};
use crate::codec::{FORMAT_VERSION, checksum, put_name};
use crate::entry::Change;
use crate::fuzz::{PAGE, SCRATCH, is_large, second_commit, state_of};

pub const PIECES: Check = Check {
    holds: pieces,
    seeds: || {
        let mut database = 1_u64.to_le_bytes().to_vec();
        put_name(&mut database, "app");
        state_of(1, &[PAGE]).encode(&mut database);
        let [first, last] = second_commit();
        let pieces = [
            (
                START,
                [&FORMAT_VERSION.to_le_bytes()[..], &[0; 28]].concat(),
            ),
            (DATABASE, database),
            (BYTES, PAGE.to_vec()),
            (DELTAS, first),
            (DELTAS, last),
            (END, 1_u32.to_le_bytes().to_vec()),
        ];
        vec![list(pieces.map(|(kind, body)| [vec![kind], body].concat()))]
    },
};

/// The files are as large as their listings say, and none is left behind.
fn pieces(input: &[u8]) -> bool {
    let grows_large = |piece: &[u8]| match piece {
        [DELTAS, change @ ..] => Change::decode(&mut &*change).is_ok_and(|it| is_large(&it)),
        _ => false,
    };
    if items(input).any(grows_large) {
        return false;
    }
    SCRATCH.with(|(shard, _)| {
        let staging = &shard.shared.staging;
        let mut receiver = shard.state_machine().receive_snapshot();
        let mut sealed = items(input).map(|it| [&checksum(0, it).to_le_bytes(), it].concat());
        let added = sealed.try_for_each(|piece| receiver.add(&piece).map(drop));
        let received = added.and_then(move |()| receiver.finish());
        let is_valid = received.is_ok_and(|received| {
            let size = |name: &String| staging.open(name).unwrap().size().unwrap();
            let listed = received
                .databases
                .values()
                .map(|it| it.checkpointed.file_size());
            let stored: u64 = staging.list().unwrap().iter().map(size).sum();
            assert_eq!(stored, listed.sum());
            true
        });
        assert_eq!(staging.list().unwrap(), [""; 0]);
        is_valid
    })
}

#[test]
fn a_database_that_comes_twice_is_refused_and_leaves_no_file() {
    let seed = (PIECES.seeds)().remove(0);
    let mut twice = Vec::from_iter(items(&seed));
    twice.insert(1, twice[1]);
    assert!(!pieces(&list(twice)));
}

#[test]
fn a_position_without_room_to_count_on_is_refused() {
    let seed = (PIECES.seeds)().remove(0);
    // The index, the term and the membership's index follow the piece's kind and the version.
    for offset in [5, 13, 21] {
        let mut all = Vec::from_iter(items(&seed).map(<[u8]>::to_vec));
        all[0][offset..][..8].fill(0xff);
        assert!(!pieces(&list(all)), "offset {offset}");
    }
}
