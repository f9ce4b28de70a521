//! Scripted sequences of faults that a random run would seldom produce.

use std::path::PathBuf;

use dolerite_cluster::{Input, LeaderRequest, MemberId, MembershipChange};
use dolerite_store::disk::Disk;
use dolerite_store::{OneShot, Receipt, WriteSet};

use crate::clients::start_waiting;
use crate::damage::Victim;
use crate::lists;
use crate::pages::has_sound_pages;
use crate::world::{InjectedBug, World};

fn stable_cluster(size: usize) -> World {
    let mut world = World::new(dolerite_seeds::seed(), size, InjectedBug::None);
    world.converge().unwrap();
    world
}

impl World {
    fn wait(&mut self, milliseconds: u64) {
        (0..milliseconds).for_each(|_| self.pass_millisecond().unwrap());
    }

    fn others(&self, node: MemberId) -> Vec<MemberId> {
        Vec::from_iter(self.running().into_iter().filter(|&other| other != node))
    }

    fn isolate(&mut self, node: MemberId) {
        for other in self.others(node) {
            self.network.cuts.extend([(node, other), (other, node)]);
        }
    }

    fn append_on(&mut self, node: MemberId) -> Receipt {
        let mut writer = self
            .server(node)
            .shard
            .database("a")
            .unwrap()
            .reader()
            .unwrap();
        writer.pin_tip().unwrap();
        lists::append(&mut writer, self.new_item(), None, &mut self.random).unwrap()
    }

    fn read_on(&self, node: MemberId) -> OneShot {
        let read = self.server(node).shard.read_barrier().unwrap();
        start_waiting(&read);
        read
    }
}

fn has_succeeded(wait: &OneShot) -> bool {
    matches!(wait.outcome(), Some(Ok(())))
}

#[test]
fn a_repeated_request_and_late_heartbeats_release_no_stale_read() {
    let mut world = stable_cluster(3);
    let old = world.leader().unwrap();
    world.network.recording = Some(Vec::new());
    let earlier_read = world.read_on(world.others(old)[0]);
    world.wait(40);
    assert!(has_succeeded(&earlier_read));
    let recording = world.network.recording.take().unwrap();

    // With its clock stopped, the old leader does not notice that it is alone.
    world.server_mut(old).next_tick = u64::MAX;
    world.isolate(old);
    world.wait(5000);
    let write = world.append_on(world.leader().unwrap());
    let stale_read = world.read_on(old);
    world.wait(500);
    assert!(has_succeeded(&write) && world.server(old).shard.writable_term().is_some());

    let to_it = recording.into_iter().filter(|message| message.to == old);
    world
        .server_mut(old)
        .inputs
        .extend(to_it.map(Input::Message));
    world.wait(500);
    assert!(stale_read.outcome().is_none());
}

#[test]
fn a_leader_that_commits_its_own_removal_grants_no_read() {
    let mut world = stable_cluster(2);
    let stays = world.leader().unwrap();
    let goes = world.others(stays)[0];
    // The entry reaches the node that it removes, whose answer is lost.
    world.network.cuts.insert((goes, stays));
    let removal =
        LeaderRequest::Change(MembershipChange::Remove(world.machines[&goes].name.clone()));
    world
        .server_mut(stays)
        .inputs
        .push(Input::Request(0, removal));
    world.wait(100);
    world.cut_power(stays);
    while !world.running().contains(&stays) {
        world.wait(1);
    }
    world.server_mut(stays).next_tick = u64::MAX;
    world.heal();
    let is_removed = |_| {
        world.wait(1);
        let membership = world.server(goes).replica.report().membership;
        membership.unwrap().has_dropped(goes)
    };
    assert!((0..5000).any(is_removed));

    // To the library, a group of one voter needs no heartbeat to grant a read.
    world.isolate(goes);
    let read = world.read_on(goes);
    world.wait(100);
    assert!(read.outcome().is_none());
}

#[test]
fn a_leader_whose_disk_hangs_is_replaced() {
    let mut world = stable_cluster(3);
    let old = world.leader().unwrap();
    world.server_mut(old).next_write = u64::MAX;
    world.append_on(old);
    world.wait(8000);
    let new = world.leader().filter(|&new| new != old).unwrap();
    let write = world.append_on(new);
    world.wait(500);
    assert!(has_succeeded(&write));
}

impl World {
    /// Appends on whichever node leads, one commit after another. Returns how many succeeded.
    fn keep_writing(&mut self, milliseconds: u64) -> usize {
        let (mut count, mut pending) = (0, None::<Receipt>);
        for _ in 0..milliseconds {
            let ended = pending.take_if(|receipt| receipt.outcome().is_some());
            count += usize::from(ended.as_ref().is_some_and(|receipt| has_succeeded(receipt)));
            if pending.is_none() && self.now.is_multiple_of(100) {
                pending = self.leader().map(|leader| self.append_on(leader));
            }
            self.wait(1);
        }
        count
    }

    fn prefer(&mut self, node: MemberId) {
        let change = MembershipChange::SetPriority(self.machines[&node].name.clone(), 1);
        let leader = self.leader().unwrap();
        (self.server_mut(leader).inputs).push(Input::Request(0, LeaderRequest::Change(change)));
        self.wait(100);
    }

    fn items_on(&self, node: MemberId) -> Vec<u64> {
        lists::durable_items(&self.server(node).shard.database("a").unwrap()).unwrap()
    }

    /// Commits enough new pages that the logs have the earlier entries only on disk.
    fn push_out_of_cache(&mut self, leader: MemberId) {
        let mut numbers = 100..;
        for _ in 0..5 {
            let shard = &self.server(leader).shard;
            let mut writer = shard.database("b").unwrap().reader().unwrap();
            writer.pin_tip().unwrap();
            let mut write_set = WriteSet::new(&writer, u64::MAX);
            let noise = lists::noise(&mut self.random, 2500);
            for (page, number) in noise.chunks(lists::PAGE).zip(&mut numbers) {
                write_set.write(number, page).unwrap();
            }
            start_waiting(&writer.commit(write_set, None).unwrap());
            drop(writer);
            self.wait(200);
        }
    }

    /// Cuts the node's power, and removes its newest segment. The node stays down for `milliseconds`.
    fn lose_newest_segment(&mut self, node: MemberId, milliseconds: u64) {
        self.server(node).shard.scrub_log();
        self.cut_power(node);
        let machine = self.machines.get_mut(&node).unwrap();
        let is_segment = |path: &&PathBuf| path.extension().is_some_and(|it| it == "log");
        let newest = machine.image.0.keys().rfind(is_segment).unwrap().clone();
        machine.image.0.remove(&newest);
        machine.is_down_until = self.now + milliseconds;
    }
}

#[test]
fn a_slow_leader_hands_over_and_leads_again_only_once_it_is_fast() {
    let mut world = stable_cluster(3);
    let slow = world.leader().unwrap();
    world.prefer(slow);
    world.server_mut(slow).sync_time = 1000;
    world.keep_writing(8000);
    let leaders = world.counts["leaders"];
    assert!(world.leader().is_some_and(|leader| leader != slow));
    assert!(world.keep_writing(10_000) > 90);
    // Without writes, only the node's probes show that its disk is still slow.
    world.wait(100_000);
    assert_eq!(world.counts["leaders"], leaders);

    world.server_mut(slow).sync_time = 0;
    world.wait(45_000);
    assert_eq!(world.leader(), Some(slow));
}

#[test]
fn leadership_stays_where_it_is_when_all_disks_are_slow() {
    let mut world = stable_cluster(3);
    let (leader, leaders) = (world.leader().unwrap(), world.counts["leaders"]);
    for node in world.running() {
        world.server_mut(node).sync_time = if node == leader { 1200 } else { 800 };
    }
    assert!(world.keep_writing(60_000) > 20);
    assert_eq!(
        (world.leader(), world.counts["leaders"]),
        (Some(leader), leaders)
    );
}

#[test]
fn leadership_does_not_return_at_once_to_a_disk_that_has_failed() {
    let mut world = stable_cluster(3);
    let failing = world.leader().unwrap();
    world.prefer(failing);
    world.server(failing).disk_faults.lock().failure = Some(0);
    world.keep_writing(15_000);
    assert!(world.leader().is_some_and(|leader| leader != failing));
    world.wait(30_000);
    assert_eq!(world.leader(), Some(failing));
}

/// A write reaches two nodes. Then one of them goes down, and the other loses the write. Returns whether a leader
/// was elected meanwhile, which would lack the write.
fn elects_a_node_without_the_write(bug: InjectedBug) -> bool {
    let mut world = stable_cluster(3);
    world.bug = bug;
    let leader = world.leader().unwrap();
    let [forgetful, behind] = world.others(leader)[..] else {
        unreachable!()
    };
    world.isolate(behind);
    let write = world.append_on(leader);
    world.wait(300);
    assert!(has_succeeded(&write));
    let items = world.items_on(leader);
    world.cut_power(leader);
    world.machines.get_mut(&leader).unwrap().is_down_until = world.now + 10_000;
    world.lose_newest_segment(forgetful, 0);
    world.heal();
    world.wait(9000);
    if world.leader().is_some() {
        return true;
    }
    world.wait(2000);
    world.converge().unwrap();
    assert!((world.running().into_iter()).all(|node| world.items_on(node) == items));
    false
}

#[test]
fn a_node_that_has_lost_a_write_votes_for_none_that_lacks_it() {
    assert!(!elects_a_node_without_the_write(InjectedBug::None));
    assert!(elects_a_node_without_the_write(InjectedBug::ForgottenLoss));
}

/// A write reaches two nodes, and all three lose power. One stays down for 10 s, and the other is put back to an
/// old copy. Returns the world just before the first node is back, and the items that this node has.
fn put_back_beside_a_node_without_the_write(bug: InjectedBug) -> (World, Vec<u64>) {
    let mut world = stable_cluster(3);
    world.bug = bug;
    let copied = world.others(world.leader().unwrap())[0];
    world.stop_cleanly(copied);
    world.prefer(copied);
    world.wait(10_000);
    assert_eq!(world.leader(), Some(copied));
    world.keep_writing(1000);
    world.wait(500);
    let [holder, behind] = world.others(copied)[..] else {
        unreachable!()
    };
    world.server(behind).shard.scrub_log();
    world.isolate(behind);
    let write = world.append_on(copied);
    world.wait(400);
    assert!(has_succeeded(&write));
    let items = world.items_on(copied);
    // A clean stop makes the node remember that the write was committed.
    world.stop_cleanly(holder);
    world.cut_power(copied);
    world.cut_power(behind);
    world.machines.get_mut(&holder).unwrap().is_down_until = world.now + 10_000;
    world.put_back(copied);
    world.heal();
    world.wait(9900);
    (world, items)
}

#[test]
fn an_old_copy_is_refused_by_a_follower_that_has_restarted() {
    let (mut world, items) = put_back_beside_a_node_without_the_write(InjectedBug::None);
    assert_eq!((world.leader(), world.old_copy), (None, None));
    world.converge().unwrap();
    assert!((world.running().into_iter()).all(|node| world.items_on(node) == items));
}

#[test]
fn a_node_keeps_the_writes_that_an_unnoticed_old_copy_has_lost() {
    let (mut world, _) = put_back_beside_a_node_without_the_write(InjectedBug::ForgottenPeers);
    assert!(world.leader().is_some());
    let error = world.converge().unwrap_err();
    assert!(error.contains("that the leader lacks"), "{error:.300}");
}

#[test]
fn a_follower_is_refilled_without_an_election() {
    let mut world = stable_cluster(3);
    world.keep_writing(1000);
    let (leader, leaders) = (world.leader().unwrap(), world.counts["leaders"]);
    world.lose_newest_segment(world.others(leader)[0], 100);
    world.wait(200);
    world.converge().unwrap();
    assert_eq!(world.counts["starts with lost entries"], 1);
    assert_eq!(world.counts["leaders"], leaders);
}

#[test]
fn a_follower_whose_last_write_was_lost_in_a_power_cut_gets_it_again() {
    let mut world = stable_cluster(3);
    let leader = world.leader().unwrap();
    let follower = world.others(leader)[0];
    let before = world.server(follower).disk.after_power_cut();
    world.keep_writing(500);
    world.cut_power(follower);
    let machine = world.machines.get_mut(&follower).unwrap();
    (machine.image, machine.is_down_until) = (before, 0);
    world.converge().unwrap();
    assert_eq!(world.items_on(follower), world.items_on(leader));
}

#[test]
fn a_follower_that_cannot_read_what_it_has_to_apply_gets_a_snapshot() {
    let mut world = stable_cluster(3);
    let leader = world.leader().unwrap();
    let follower = world.others(leader)[0];
    world.server_mut(follower).next_work = u64::MAX;
    world.keep_writing(300);
    world.push_out_of_cache(leader);
    let (server, snapshots) = (world.server(follower), world.counts["snapshots"]);
    let folder = server.shard.folder().join("log");
    for name in server.disk.list(&folder).unwrap() {
        server
            .disk
            .overwrite(&folder.join(name), 4096, &[0; 64 << 10])
            .unwrap();
    }
    world.server_mut(follower).next_work = 0;
    world.converge().unwrap();
    assert!(world.counts["snapshots"] > snapshots);
    assert_eq!(world.items_on(follower), world.items_on(leader));
}

#[test]
fn a_follower_catches_up_although_an_idle_leaders_read_hangs() {
    let mut world = stable_cluster(3);
    let leader = world.leader().unwrap();
    let behind = world.others(leader)[0];
    // The follower is away so briefly that the leader keeps the entries that it lacks.
    world.isolate(behind);
    world.keep_writing(300);
    world.push_out_of_cache(leader);
    world.wait(2000);
    let items = world.items_on(leader);

    world.counts.remove("reads of old entries");
    world.server_mut(leader).next_write = u64::MAX;
    world.network.cuts.clear();
    world.wait(2000);
    assert_eq!(world.counts["reads of old entries"], 1);
    assert_ne!(world.items_on(behind), items);
    world.wait(10_000);
    assert_eq!(world.items_on(behind), items);
}

#[test]
fn a_leader_with_damaged_pages_hands_over_only_to_a_voter_that_has_none() {
    let mut world = stable_cluster(3);
    let (leader, nodes) = (world.leader().unwrap(), world.running());
    let spared = world.others(leader)[1];
    let mut good = None;
    // With the same page damaged everywhere, no repair can succeed.
    for &node in &nodes {
        let server = world.server(node);
        server.shard.checkpoint().unwrap();
        let path = server.disk.root().join("databases/b.db");
        good = Some((path.clone(), std::fs::read(&path).unwrap()))
            .filter(|_| node == spared)
            .or(good);
        server.disk.rot(&path, 0).unwrap();
        assert!(!has_sound_pages(&server.shard));
    }
    // The leader hears of the others' damage before it next considers a handover.
    world.append_on(leader);
    world.server_mut(leader).next_tick += 300;
    assert!(world.keep_writing(5000) > 40);
    assert_eq!(world.leader(), Some(leader));

    world.victim = Some(Victim::new(spared));
    world.repairs_only = Some(spared);
    let (path, bytes) = good.unwrap();
    world
        .server(spared)
        .disk
        .overwrite(&path, 0, &bytes)
        .unwrap();
    world.keep_writing(5000);
    assert_eq!(world.leader(), Some(spared));
}

#[test]
fn the_cluster_version_waits_for_a_member_without_a_vote() {
    let mut world = stable_cluster(3);
    let leader = world.leader().unwrap();
    let [voter, replica] = world.others(leader)[..] else {
        unreachable!()
    };
    let demotion = MembershipChange::SetVoting(world.machines[&replica].name.clone(), false);
    let request = Input::Request(0, LeaderRequest::Change(demotion));
    world.server_mut(leader).inputs.push(request);
    world.wait(500);
    let upgrade = |world: &mut World, node, release| {
        world.machines.get_mut(&node).unwrap().release = release;
        world.stop_cleanly(node);
        world.wait(10_000);
        u32::from(world.cluster_version)
    };
    assert_eq!(upgrade(&mut world, voter, 4), 2);
    assert_eq!(upgrade(&mut world, leader, 4), 2);
    assert_eq!(upgrade(&mut world, replica, 3), 3);

    // The last word of a member that has since fallen silent does not count.
    assert_eq!(upgrade(&mut world, voter, 5), 3);
    assert_eq!(upgrade(&mut world, replica, 5), 4);
    world.server_mut(replica).is_stalled_until = u64::MAX;
    assert_eq!(upgrade(&mut world, leader, 5), 4);
    world.server_mut(replica).is_stalled_until = 0;
    world.converge().unwrap();
    assert_eq!(u32::from(world.cluster_version), 5);
}
