//! Properties that must hold whatever another node sends. They run as tests, and as targets in `fuzz/`.

use std::collections::BTreeSet;

use dolerite_fuzzkit::{Check, items, list};
use raft::eraftpb::{self, MessageType};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::control::Call;
use crate::joining::ProbeReply;
use crate::net::{self, Hello, Purpose, decode};
use crate::{
    LeaderRequest, Member, Membership, MembershipChange, NodeCheck, NodeId, PeerMessage,
    RaftMessage, ReplicaReport, Role, member_of,
};

dolerite_fuzzkit::checks! {
    PEER {
        frames = net::fuzz::FRAMES, 5000;
        messages = MESSAGES, 10_000;
        changes_of_membership = CHANGES, 3000;
    }
}

const MESSAGES: Check = Check {
    holds: |input| {
        let others = [
            decoded::<(Hello, Purpose)>(input).is_some(),
            decoded::<Call>(input).is_some(),
            decoded::<ProbeReply>(input).is_some(),
            decoded::<ReplicaReport>(input).is_some(),
            decoded::<NodeCheck>(input).is_some(),
            Membership::decode(input).is_ok(),
        ];
        peer_message(input) || others.contains(&true)
    },
    seeds: || {
        let entry = eraftpb::Entry {
            data: b"packed"[..].into(),
            ..Default::default()
        };
        let append = eraftpb::Message {
            msg_type: MessageType::MsgAppend,
            index: 7,
            entries: vec![entry; 2].into(),
            ..Default::default()
        };
        let hello = Hello {
            id: node(1),
            name: "a".to_owned(),
            cluster: Some(1),
            address: "127.0.0.1:1".to_owned(),
        };
        vec![
            encoded(&PeerMessage::Raft(
                0,
                RaftMessage::from_raft(append, Default::default()).unwrap(),
            )),
            encoded(&(hello, Purpose::Requests)),
            encoded(&Call::Relay(LeaderRequest::HandOver(Some("a".to_owned())))),
            membership().encode(),
        ]
    },
};

fn encoded(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).unwrap()
}

/// Decodes `input`, and checks that the message survives a round trip and that a truncated copy is rejected.
fn decoded<T: Serialize + DeserializeOwned>(input: &[u8]) -> Option<T> {
    let message: T = decode(input).ok()?;
    let bytes = encoded(&message);
    assert_eq!(encoded(&decode::<T>(&bytes).unwrap()), bytes);
    assert!(decode::<T>(&bytes[..bytes.len() - 1]).is_err());
    Some(message)
}

/// Checks that the `raft` crate gets entries with consecutive indexes, and that converting loses nothing.
fn peer_message(input: &[u8]) -> bool {
    let sent = decoded::<PeerMessage>(input);
    if let Some(PeerMessage::Raft(_, message)) = sent.clone()
        && let Some(message) = message.into_raft()
    {
        let distances = message.entries.iter().map(|it| it.index - message.index);
        assert!(distances.eq(1..=message.entries.len() as u64));
        let again = RaftMessage::from_raft(message.clone(), Default::default())
            .unwrap()
            .into_raft();
        assert_eq!(again, Some(message));
    }
    sent.is_some()
}

const CHANGES: Check = Check {
    holds: changes,
    seeds: || {
        let name = |name: &str| name.to_owned();
        let resize = MembershipChange::Resize {
            shards: Some(3),
            replicas: Some(3),
        };
        let assign = MembershipChange::Assign {
            node: node(4),
            role: Some(Role::Voter),
            epoch: 0,
        };
        let changes = [
            MembershipChange::Join(member(4, Role::Joining), crate::ClusterVersion::V2),
            MembershipChange::SetPriority(name("n1"), 5),
            assign,
            MembershipChange::Remove(name("n2")),
            resize,
            MembershipChange::SetVoting(name("n3"), false),
        ];
        vec![list(changes.iter().map(encoded))]
    },
};

fn node(number: u64) -> NodeId {
    NodeId::from(number << 24)
}

fn member(number: u64, role: Role) -> Member {
    Member {
        name: format!("n{number}"),
        ..Member::new(member_of(node(number)), role)
    }
}

fn membership() -> Membership {
    let members = (1..=3).map(|number| member(number, Role::Voter));
    Membership::for_new_cluster(1, members.collect(), 1, None).unwrap()
}

/// Checks that after any series of changes a membership has a voter, has no member twice, and keeps invariant 6.
fn changes(input: &[u8]) -> bool {
    let (mut membership, mut is_valid) = (membership(), true);
    for item in items(input) {
        let next =
            decode(item).map(|change| membership.after(&change, |id| id != member_of(node(2))));
        let Ok(Ok(next)) = next else {
            is_valid = false;
            continue;
        };
        membership.assert_may_precede(&next);
        assert!(next.voters().count() > 0);
        let ids = BTreeSet::from_iter(next.members.iter().map(|member| member.id));
        assert_eq!(ids.len(), next.members.len());
        assert_eq!(Membership::decode(&next.encode()).unwrap(), next);
        membership = next;
    }
    is_valid
}

#[test]
fn a_message_whose_indexes_overflow_is_dropped() {
    let append = eraftpb::Message {
        msg_type: MessageType::MsgAppend,
        index: u64::MAX - 1,
        entries: vec![eraftpb::Entry::default(); 2].into(),
        ..Default::default()
    };
    assert_eq!(
        RaftMessage::from_raft(append, Default::default())
            .unwrap()
            .into_raft(),
        None
    );
}

#[test]
fn a_message_whose_term_could_overflow_is_dropped() {
    let is_message = |term, entry_term| {
        let entry = eraftpb::Entry {
            term: entry_term,
            ..Default::default()
        };
        let append = eraftpb::Message {
            msg_type: MessageType::MsgAppend,
            term,
            entries: vec![entry].into(),
            ..Default::default()
        };
        RaftMessage::from_raft(append, Default::default())
            .unwrap()
            .into_raft()
            .is_some()
    };
    assert!(is_message(1, 1) && !is_message(u64::MAX, 1) && !is_message(1, u64::MAX));
}

#[test]
fn a_membership_whose_numbers_could_overflow_is_refused() {
    let (mut founded, mut edited) = (membership(), membership());
    founded.founded_at = dolerite_store::LogIndex::MAX;
    edited.epoch = u64::MAX;
    for membership in [founded, edited] {
        let error = Membership::decode(&membership.encode()).unwrap_err();
        assert!(error.to_string().contains("damaged"), "{error}");
    }
}

#[test]
fn a_membership_of_release_0_1_0_is_at_version_2() {
    // That release wrote format 1, and no version after it.
    let old = [&[1], &membership().encode()[2..]].concat();
    let decoded = Membership::decode(&old).unwrap();
    assert_eq!(decoded.version, crate::ClusterVersion::V2);
    assert_eq!(decoded.members, membership().members);
}
