//! `Ping`, `Status`, and the two checks that load balancers make.

use dolerite_node::{CommitNumber, Status};
use serde_json::json;

use super::action::Action;
use super::reply::Reply;

const LEADING: &str = "LEADING";
const FOLLOWING: &str = "FOLLOWING";
const SEARCHING: &str = "SEARCHING";

pub async fn answer(
    node: &Status,
    node_name: &str,
    commit_count: CommitNumber,
    action: Action,
) -> Reply {
    if action == Action::Ping {
        return Reply::ok();
    }
    let is_healthy = node.check_health().await.is_ok();
    let shard = node.cluster().await.shards.remove(0);
    let state_of = |name: &str, is_up: bool| match is_up {
        true if shard.leader.as_deref() == Some(name) => LEADING,
        true => FOLLOWING,
        false => SEARCHING,
    };
    let state = state_of(node_name, is_healthy);
    match (action, state) {
        (Action::IsFollower, FOLLOWING) => Reply::new("HTTP/1.1 200 Following"),
        (Action::IsFollower, _) => Reply::new(format!("HTTP/1.1 500 Not Following. State={state}")),
        (Action::HandlingCommands, SEARCHING) => Reply::new("HTTP/1.1 503 SEARCHING"),
        (Action::HandlingCommands, _) => Reply::new(format!("HTTP/1.1 200 {state}")),
        _ => {
            let (own, others): (Vec<_>, Vec<_>) =
                (shard.members.iter()).partition(|member| member.name == node_name);
            let peers = others.iter().map(|peer| {
                let state = state_of(&peer.name, peer.state == "up");
                json!({"host": peer.address, "name": peer.name, "priority": peer.priority, "state": state})
            });
            let status = json!({
                "CommitCount": commit_count,
                "host": own.first().map_or("", |member| &member.address),
                "isDetached": false,
                "isLeader": state == LEADING,
                "peerList": Vec::from_iter(peers),
                "plugins": [{"name": "Cache"}, {"name": "DB"}, {"name": "Jobs"}],
                "priority": own.first().map_or(0, |member| member.priority),
                "state": state,
                "syncNodeAvailable": is_healthy,
                "version": env!("CARGO_PKG_VERSION"),
            });
            Reply::ok().body(status.to_string())
        }
    }
}
