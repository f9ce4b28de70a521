//! A recovery does not lower the cluster version, although the survivor may not have applied its last rise.

use std::sync::Arc;
use std::task::Waker;

use dolerite_cluster::{
    ClusterVersion, Input, LogWriter, Member, Membership, NextStep, Output, Replica,
    ReplicaSettings, Role, VersionGate, found,
};
use dolerite_simdisk::{Image, SimDisk};
use dolerite_store::Shard;
use dolerite_store::log::{BatchMetadata, Entry, EntryKind};

use crate::node::open_shard;
use crate::upgrades::versions_of;

/// A shard at version 2 with one voter, and a read replica that is never heard from.
fn survivor() -> (Arc<Shard>, Membership) {
    let disk = SimDisk::new(&Image::default(), 1).unwrap();
    let shard = open_shard(&disk, &mut fastrand::Rng::with_seed(1)).unwrap();
    shard.state_machine().enable(Waker::noop().clone());
    let members = vec![
        Member::new((1_u64 << 24).into(), Role::Voter),
        Member::new((2_u64 << 24).into(), Role::Replica),
    ];
    let membership = Membership::for_new_cluster(1, members, 1, None).unwrap();
    found(&shard, membership.clone()).unwrap();
    (Arc::new(shard), membership)
}

#[test]
fn a_recovery_keeps_a_rise_that_is_in_the_log_and_has_not_been_applied() {
    let (shard, applied) = survivor();
    let raised = Membership {
        version: 3.into(),
        ..applied.clone()
    };
    let entry = Entry {
        index: shard.log().indexes().end,
        term: shard.log().vote().term,
        kind: EntryKind::Membership,
        payload: postcard::to_extend(&raised, vec![2]).unwrap().into(),
    };
    let metadata = BatchMetadata {
        vote: None,
        committed: None,
    };
    shard.log().append(&[entry], metadata).unwrap();

    found(&shard, applied).unwrap();
    let recovered = Membership::of(&shard).unwrap().unwrap();
    assert_eq!(recovered.version, raised.version);
}

#[test]
fn a_recovered_leader_records_the_version_that_another_node_knows() {
    let (shard, membership) = survivor();
    let gate = Arc::new(VersionGate::new(versions_of(4)));
    let settings = ReplicaSettings {
        id: membership.members[0].id,
        seed: 1,
        retained_log: 0,
    };
    let mut replica = Replica::open(shard.clone(), settings, gate.clone()).unwrap();
    let mut writer = LogWriter::new(shard);
    let mut version_after_a_while = || {
        for _ in 0..50 {
            replica.handle(Input::Tick);
            for output in replica.advance() {
                if let Output::Log(job) = output {
                    writer.add(job);
                }
            }
            while writer.step(&mut |input| replica.handle(input)) == NextStep::Busy {}
        }
        replica.membership().unwrap().version
    };
    assert_eq!(version_after_a_while(), ClusterVersion::V2);

    // Any message from a node that has seen the rise has this effect.
    gate.activate(3.into()).unwrap();
    assert_eq!(version_after_a_while(), 3.into());
}
