//! How a node that is in no cluster gets into one.
//!
//! It asks every address that it was given. If one is in a cluster, it joins that. A new cluster forms only
//! when all of them answer, none is in one, and all were given the same nodes. An empty node that knows of no
//! other needs `dolerite cluster init` as well. So a node that has lost its disk never starts a second cluster
//! while the first is merely out of reach.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use dolerite_store::Shard;
use serde::{Deserialize, Serialize};
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::sleep;

use crate::control::{Call, Control, call};
use crate::error::refused;
use crate::identity::{forbid_founding, is_founding_allowed};
use crate::ids::new_id;
use crate::net::{Hello, Purpose};
use crate::{
    Config, Error, LeaderRequest, Member, Membership, MembershipChange, NodeId, Result, Role, found,
};

/// How long empty nodes wait before they start a cluster. If they once belonged to one, any other members that
/// are up will have called by then.
const LISTENING_TIME: Duration = Duration::from_millis(500);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const NOT_TOLD: &str = "its data folder is empty, and it knows of no other node. To join a cluster, start a \
                        member that knows this address, or pass --join with a member's. To start a new cluster, \
                        run `dolerite cluster init --data DIR` with this node's folder";

/// What a node tells one that is looking for a cluster.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Prospect {
    pub membership: Option<Membership>,
    has_data: bool,
    is_replica: bool,
    /// `--shards` and `--replicas`.
    size: (u32, Option<u8>),
    /// The nodes that it would form a cluster with, itself included, once it has reached them all.
    founders: Vec<NodeId>,
}

impl Prospect {
    pub fn new(shard: &Shard, config: &Config) -> Self {
        let databases = shard.databases();
        Self {
            // Every new folder is given one empty database.
            has_data: databases.len() > 1 || databases.iter().any(|one| one.state().page_count > 0),
            is_replica: config.is_replica,
            size: (config.shards, config.replicas),
            ..Self::default()
        }
    }
}

pub(crate) struct Joining {
    pub control: Arc<Control>,
    pub data: PathBuf,
    pub seeds: Vec<String>,
}

/// By node, with the address at which it answered.
type Answers = BTreeMap<NodeId, (Hello, Prospect)>;

fn member(hello: &Hello, role: Role) -> Member {
    Member {
        name: hello.name.clone(),
        address: hello.address.clone(),
        ..Member::new(hello.id, role)
    }
}

impl Joining {
    /// Fails only if trying again cannot help.
    pub async fn run(&self) -> Result<()> {
        let (network, began) = (&self.control.network, Instant::now());
        loop {
            network.shard.check()?;
            match self.attempt(began).await {
                Ok(Some(cluster)) => {
                    let mut identity = network.identity.lock().clone();
                    identity.cluster = Some(cluster);
                    identity.write(&self.data)?;
                    *network.identity.lock() = identity;
                    return forbid_founding(&self.data);
                }
                Ok(None) => {}
                Err(error @ Error::Refused(_)) => return Err(error),
                Err(error) => {
                    network.complain(format!("waiting to join a cluster: {error}"));
                    *self.control.obstacle.lock() = Some(error.to_string());
                }
            }
            sleep(RETRY_DELAY).await;
        }
    }

    /// Returns the cluster's id, or `None` if it is another node's move.
    async fn attempt(&self, began: Instant) -> Result<Option<u64>> {
        let (mut answers, failure) = self.probe_all().await;
        let own = (
            self.control.network.hello(None),
            self.control.prospect.lock().clone(),
        );
        // Not always the same one, which may be cut off from its leader.
        let members = Vec::from_iter(answers.values().filter(|(_, one)| one.membership.is_some()));
        if let Some((hello, prospect)) = fastrand::choice(members) {
            let membership = prospect.membership.as_ref().expect("it was just seen");
            return self.join(&own, hello, membership).await.map(Some);
        }
        if let Some(failure) = failure {
            return Err(Error::Unavailable(format!(
                "{failure}; start a member of the cluster, or for a new one every node in --join"
            )));
        }
        answers.insert(own.0.id, own.clone());
        let founders = Vec::from_iter(answers.keys().copied());
        self.control.prospect.lock().founders.clone_from(&founders);
        let agrees = |(hello, prospect): &(Hello, Prospect)| {
            hello.cluster.is_none() && (hello.id == own.0.id || prospect.founders == founders)
        };
        if let Some((hello, prospect)) = answers.values().find(|answer| !agrees(answer)) {
            let problem = match hello.cluster {
                _ if began.elapsed() < 10 * LISTENING_TIME => return Ok(None),
                Some(_) => "is in a cluster, but has stopped serving or has never had its data",
                None if prospect.founders.is_empty() => {
                    "has not reached all of its --join addresses"
                }
                None => "has been given other nodes to form one with (--join)",
            };
            return Err(Error::Unavailable(format!("{} {problem}", hello.name)));
        }
        let differs = |(_, prospect): &&(Hello, Prospect)| {
            !own.1.is_replica && !prospect.is_replica && prospect.size != own.1.size
        };
        if let Some((hello, _)) = answers.values().find(differs) {
            let problem = "has been given other --shards or --replicas";
            return Err(Error::Unavailable(format!("{} {problem}", hello.name)));
        }
        let is_meant = own.1.has_data || is_founding_allowed(&self.data);
        match founder_among(&answers)? == own.0.id {
            true if is_meant => self.found(&answers).await.map(Some),
            true if began.elapsed() < LISTENING_TIME => Ok(None),
            true if founders.len() == 1 => Err(Error::Unavailable(NOT_TOLD.into())),
            true => self.found(&answers).await.map(Some),
            false => Ok(None),
        }
    }

    async fn probe_all(&self) -> (Answers, Option<Error>) {
        let mut probes = JoinSet::new();
        let caller = self.control.network.last_caller.lock().clone();
        for seed in self.seeds.iter().cloned().chain(caller) {
            let network = self.control.network.clone();
            probes.spawn(async move {
                let (mut link, hello) = network.dial(&seed, Purpose::Control).await?;
                Ok((hello, call::<Prospect>(&mut link, &Call::Probe).await?))
            });
        }
        let (mut answers, mut failure) = (Answers::new(), None);
        for probe in probes.join_all().await {
            match probe {
                Ok((hello, prospect)) => drop(answers.insert(hello.id, (hello, prospect))),
                Err(error) => failure = Some(error),
            }
        }
        (answers, failure)
    }

    async fn join(
        &self,
        (own, prospect): &(Hello, Prospect),
        via: &Hello,
        membership: &Membership,
    ) -> Result<u64> {
        if prospect.has_data {
            return refused(format!(
                "it has databases of its own, which joining the cluster of {} would replace; start it \
                 with an empty data folder, and import them",
                via.name
            ));
        }
        let network = &self.control.network;
        if membership.member(own.id).is_none() {
            let role = if prospect.is_replica {
                Role::Replica
            } else {
                Role::Joining
            };
            let request = Call::Relay(LeaderRequest::Change(MembershipChange::Join(member(
                own, role,
            ))));
            match self.control.ask::<Result<()>>(via.id, &request).await? {
                Err(Error::Unavailable(cause)) => {
                    return Err(Error::Unavailable(format!(
                        "the cluster of {} cannot take it in yet: {cause}. If a majority of that is lost \
                         for good, see `dolerite cluster recover --help`",
                        via.name
                    )));
                }
                outcome => outcome?,
            }
        }
        // Its own first entries must not pass for the cluster's.
        let shard = network.shard.clone();
        let clear = move || shard.install_snapshot(&mut shard.empty_snapshot());
        match spawn_blocking(clear)
            .await
            .map_err(std::io::Error::other)??
        {
            true => Ok(membership.cluster),
            false => Err(Error::Unavailable("its databases are in use".into())),
        }
    }

    async fn found(&self, answers: &Answers) -> Result<u64> {
        let role = |prospect: &Prospect| {
            if prospect.is_replica {
                Role::Replica
            } else {
                Role::Voter
            }
        };
        let members = answers
            .values()
            .map(|(hello, prospect)| member(hello, role(prospect)));
        let (mut members, cluster) = (Vec::from_iter(members), new_id()?);
        members.sort_by_key(|member| (member.id != self.control.network.id(), member.name.clone()));
        let names = Vec::from_iter(members.iter().map(|member| &*member.name));
        if let Some(name) = names
            .iter()
            .find(|name| names.iter().filter(|other| other == name).count() > 1)
        {
            return refused(format!("two nodes are named \"{name}\" (--node)"));
        }
        tracing::info!("forming a cluster of {}", names.join(", "));
        let shard = self.control.network.shard.clone();
        let (shards, replicas) = self.control.prospect.lock().size;
        let membership = Membership::for_new_cluster(cluster, members, shards, replicas)?;
        let founded = spawn_blocking(move || found(&shard, membership)).await;
        // The log may have the roster although writing it failed, so there is no second attempt.
        let founded = founded.map_err(|error| error.to_string());
        let founded = founded.and_then(|outcome| outcome.map_err(|error| error.to_string()));
        founded.map(|()| cluster).map_err(Error::Refused)
    }
}

/// The one that has data, or else any that all agree on.
fn founder_among(answers: &Answers) -> Result<NodeId> {
    let with_data = Vec::from_iter(answers.values().filter(|(_, prospect)| prospect.has_data));
    let mut voters = answers
        .values()
        .filter(|(_, prospect)| !prospect.is_replica);
    match (&with_data[..], voters.next()) {
        ([(first, _), (second, _), ..], _) => refused(format!(
            "both {} and {} have databases, and a cluster can start from only one data folder",
            first.name, second.name
        )),
        ([(hello, prospect)], _) if !prospect.is_replica => Ok(hello.id),
        ([], Some((hello, _))) => Ok(hello.id),
        _ => {
            refused("a read replica cannot start a cluster; give it --join with a voter's address")
        }
    }
}
