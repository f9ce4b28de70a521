//! Pins the bytes of what nodes send each other. A node of another release reads the same bytes, so a test that
//! fails here means that the change needs a new tag and a new cluster version, and not a new expectation.

use std::fmt::Debug;

use dolerite_cluster::{
    Call, CopyStatus, DatabaseCheck, Error, LeaderRequest, Member, MemberId, Membership,
    MembershipChange, NodeId, PeerMessage, Purpose, Refusal, Role,
};
use dolerite_store::{Ownership, PageBatch, RepairReply, RepairRequest};
use serde::Serialize;
use serde::de::DeserializeOwned;

#[track_caller]
fn assert_bytes<T: Serialize + DeserializeOwned + Debug>(value: T, bytes: &[u8]) {
    assert_eq!(postcard::to_stdvec(&value).unwrap(), bytes, "{value:?}");
    let decoded: T = postcard::from_bytes(bytes).unwrap();
    assert_eq!(format!("{decoded:?}"), format!("{value:?}"));
}

/// For a message whose fields are private: `bytes` must decode to a value that shows all of `fields`.
#[track_caller]
fn assert_fields<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8], fields: &[&str]) {
    let message: T = postcard::from_bytes(bytes).unwrap();
    let text = format!("{message:?}");
    for field in fields {
        assert!(text.contains(field), "{field} is not in {text}");
    }
    assert_bytes(message, bytes);
}

fn name() -> String {
    "a".to_owned()
}

#[test]
fn requests_keep_their_tags() {
    use MembershipChange::*;
    let node = NodeId::from(9_u64);
    let member = Member::new(MemberId::from(9_u64), Role::Joining);
    assert_bytes(Join(member, 3.into()), &[0, 9, 0, 0, 1, 0, 0, 3]);
    assert_bytes(Remove(name()), b"\x01\x01a");
    assert_bytes(SetVoting(name(), true), b"\x02\x01a\x01");
    assert_bytes(SetPriority(name(), 7), b"\x03\x01a\x07");
    assert_bytes(
        Resize {
            shards: Some(8),
            replicas: None,
        },
        &[4, 1, 8, 0],
    );
    assert_bytes(
        Assign {
            node,
            role: Some(Role::Learner),
            epoch: 6,
        },
        &[5, 9, 1, 3, 6],
    );

    assert_bytes(LeaderRequest::Change(Remove(name())), b"\x00\x01\x01a");
    assert_bytes(LeaderRequest::HandOver(None), &[1, 0]);
    assert_bytes(LeaderRequest::Appoint(node), &[2, 9]);
    assert_bytes(
        PeerMessage::BalancerStep(4, LeaderRequest::Appoint(node)),
        &[2, 4, 2, 9],
    );
}

#[test]
fn calls_keep_their_tags() {
    assert_bytes(Call::Probe, &[0]);
    assert_bytes(Call::Relay(LeaderRequest::HandOver(None)), &[1, 1, 0]);
    assert_bytes(
        Call::Request(7, LeaderRequest::HandOver(None)),
        &[2, 7, 1, 0],
    );
    assert_bytes(Call::Report, &[3]);
    assert_bytes(Call::Check(true), &[4, 1]);
    assert_fields::<Call>(
        &[5, 7, 8, 9, 1, 3],
        &["Pages(7, 8, RepairRequest { commit: 9, wanted: HashesAfter(3) })"],
    );
    assert!(postcard::from_bytes::<Call>(&[6]).is_err());
}

#[test]
fn the_purposes_and_refusals_of_a_handshake_keep_their_tags() {
    let snapshot = Purpose::Snapshot {
        shard: 6,
        from: 7_u64.into(),
        to: 8_u64.into(),
        term: 9_u64.into(),
    };
    assert_bytes(Purpose::Messages, &[0]);
    assert_bytes(snapshot, &[1, 6, 7, 8, 9]);
    assert_bytes(Purpose::Requests, &[2]);
    assert_bytes(Purpose::Control, &[3]);

    assert_bytes(Refusal::OtherCluster, &[0]);
    assert_bytes(Refusal::NotJoined, &[1]);
    assert_bytes(Refusal::Removed, &[2]);
}

#[test]
fn roles_and_errors_keep_their_tags() {
    for (tag, role) in (0..).zip([Role::Voter, Role::Joining, Role::Replica, Role::Learner]) {
        assert_bytes(role, &[tag]);
    }
    assert_bytes(Error::Refused(name()), b"\x00\x01a");
    assert_bytes(Error::Unavailable(name()), b"\x01\x01a");
    assert_bytes(Error::NotLeader, &[2]);
    assert!(postcard::from_bytes::<Error>(&[3]).is_err());
}

#[test]
fn a_membership_begins_with_the_cluster_version() {
    let members = vec![Member::new(MemberId::from(9_u64), Role::Voter)];
    let membership = Membership::for_new_cluster(7, members, 1, Some(3)).unwrap();
    let bytes = [
        &[2, 7, 0, 0][..],
        &[1, 9, 0, 0, 0, 0, 0],
        &[0],
        &[1, 7, 1, 3, 0],
    ];
    assert_bytes(membership, &bytes.concat());
}

/// What a replica says about itself: two versions, where its group was founded, its health, and what is durable.
const SENDER: &[u8] = &[2, 3, 4, 0, 1, 5, 6, 7, 8];
const SENDER_FIELDS: &str = "active_version: ClusterVersion(2), newest_version: ClusterVersion(3), founded_at: 4, \
    health: Health { is_failing: false, has_damage: true, sync_ticks: 5 }, \
    durable: PeerProgress { term: 6, entry: EntryId { term: 7, index: 8 } }";

#[test]
fn a_raft_message_keeps_its_layout() {
    let rest = [
        0, 1, 30, 31, 6, 11, 12, 13, 14, 15, 1, 16, 0, 1, 17, 1, 1, b'p',
    ];
    assert_fields::<PeerMessage>(
        &[&[0, 1, 20, 21], SENDER, &rest].concat(),
        &[
            "Raft(1, RaftMessage { to: 20, from: 21,",
            SENDER_FIELDS,
            "seen: None, refill: Some(RefillNotice { nonce: 30, last_index: 31 }), kind: 6, term: 11, index: 12",
            "log_term: 13, commit: 14, commit_term: 15, reject_hint: Some(16), context: b\"\"",
            "term: 17, is_membership: true, payload: b\"p\"",
        ],
    );
}

#[test]
fn a_heartbeat_keeps_its_layout() {
    let rest = [11, 1, 22, 12, 13, 14, 1, 0, 15, 16, 0, 1, 0];
    assert_fields::<PeerMessage>(
        &[&[1, 0, 1, 1, 9, 21], SENDER, &rest].concat(),
        &[
            "is_stopping: false, has_disk_trouble: true, replicas: {9: ReplicaStatus { member: 21,",
            SENDER_FIELDS,
            "term: 11, leader: Some(22), committed: 12, synced: 13, synced_commit: 14, is_working: true, seen: []",
            "growth: 15, log: 16 }, is_full: false }, is_backup_behind: true, membership: None",
        ],
    );
}

#[test]
fn an_ownership_keeps_its_tag() {
    use Ownership::*;
    for (tag, ownership) in (0..).zip([Owned, Arriving, Departed]) {
        assert_bytes(ownership, &[tag]);
        // Log entries and Raft snapshots hold the discriminant.
        assert_eq!(ownership as u8, tag);
    }
    assert!(postcard::from_bytes::<Ownership>(&[3]).is_err());
    let status = CopyStatus {
        ownership: Some(Departed),
        commit: 7_u64.into(),
        index: 8_u64.into(),
    };
    assert_bytes(status, &[1, 2, 7, 8]);
}

#[test]
fn the_messages_of_a_repair_keep_their_layout() {
    assert_fields::<RepairRequest>(&[7, 0, 2, 3, 4], &["commit: 7, wanted: Pages([3, 4])"]);
    assert_fields::<RepairRequest>(&[7, 1, 3], &["commit: 7, wanted: HashesAfter(3)"]);
    assert!(postcard::from_bytes::<RepairRequest>(&[7, 2, 0]).is_err());
    assert_fields::<RepairReply>(
        &[7, 1, 3, 1, b'p', 1, 9],
        &["commit: 7, pages: [(3, b\"p\")], hashes: [9]"],
    );
    assert_fields::<DatabaseCheck>(
        &[5, 1, b'a', 0, 6, 7, 0],
        &["id: 5, name: \"a\", outcome: Ok((6, 7)), repaired: None"],
    );
}

#[test]
fn a_batch_of_a_move_keeps_its_layout() {
    let bytes = [4, 5, 1, 6, 2, b'p', b'q', 0, 1, 7, 8];
    let batch: PageBatch = postcard::from_bytes(&bytes).unwrap();
    // JSON shows the names of the private fields.
    assert_eq!(
        serde_json::to_string(&batch).unwrap(),
        r#"{"page_size":4,"page_count":5,"numbers":[6],"pages":[112,113],"is_time_to_depart":false,"end":[7,8]}"#
    );
    assert_eq!(postcard::to_stdvec(&batch).unwrap(), bytes);
}
