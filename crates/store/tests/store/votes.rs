//! What a restart may believe about the votes that it finds.

use dolerite_simdisk::{Action, SimDisk};
use dolerite_store::Options;
use dolerite_store::log::{BatchMetadata, Vote};

use crate::{new_disk, open, start};

#[test]
fn a_vote_that_a_restart_has_found_survives_a_power_cut() {
    let disk = new_disk();
    let (shard, _) = start(&disk);
    let vote = Vote {
        term: 3_u64.into(),
        candidate: 7,
    };
    let metadata = BatchMetadata {
        vote: Some(vote),
        committed: None,
    };
    // The vote reaches the kernel's cache, and the process dies before any sync.
    disk.fail_when(|step| step.action == Action::Sync);
    assert!(shard.log().append(&[], metadata).is_err());
    drop(shard);
    disk.fail_when(|_| false);

    let restarted = open(&disk, Options::default()).unwrap();
    assert_eq!(restarted.log().vote(), vote);
    for _ in 0..20 {
        let disk = SimDisk::new(&disk.after_power_cut(), 0).unwrap();
        assert_eq!(open(&disk, Options::default()).unwrap().log().vote(), vote);
    }
}
