//! Which nodes the peer port accepts, and which it refuses.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::common::cluster::{Cluster, SECRET, new_peer_address};
use crate::common::{Server, failure, rows, serve_command};
use crate::harm::wait_for_words;
use crate::support::*;

/// Starts a server that tries to join, and waits for it to log `words`.
#[track_caller]
fn assert_refused_at_join(cluster: &Cluster, flags: &[&str], words: &str) {
    let (peer, mut stranger) = (new_peer_address(), Server::start());
    let log = stranger.divert_log();
    stranger.restart_with(&[&["--peer", &peer, "--join", &cluster.peers[0]], flags].concat());
    wait_for_words(&log, words);
    assert_eq!(
        cluster.nodes[0].shard_status()["members"]
            .as_array()
            .unwrap()
            .len(),
        cluster.nodes.len()
    );
}

#[test]
fn a_node_needs_the_secret_and_a_name_of_its_own() {
    let cluster = Cluster::with(1, &[SECRET]);
    assert_refused_at_join(&cluster, &[], "different secrets");
    assert_refused_at_join(&cluster, &["--cluster-secret=another"], "different secrets");
    assert_refused_at_join(&cluster, &[SECRET, "--node=n0"], "already named \"n0\"");
}

#[test]
fn a_folder_with_users_needs_a_secret_even_on_loopback() {
    let (mut server, peer) = (Server::start(), new_peer_address());
    one(&server, "CREATE USER ann SUPERUSER PASSWORD 'a password'");
    let assert_refused = |server: &mut Server| {
        assert!(server.stop().success());
        let output = serve_command(&server.data())
            .args(["--peer", &peer])
            .output()
            .unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(
            message.contains("has users") && message.contains("--cluster-secret"),
            "{message}"
        );
        assert_eq!(output.status.code(), Some(2));
    };
    assert_refused(&mut server);
    // The refusal has left it a single node.
    server.restart();
    server.restart_with(&["--peer", &peer, SECRET]);
    server.wait_until_healthy();
    assert_refused(&mut server);
}

#[test]
fn a_cluster_without_a_secret_creates_no_user() {
    let peers = [(); 2].map(|()| new_peer_address());
    let mut nodes =
        [0, 1].map(|own| Server::with(&["--peer", &peers[own], "--join", &peers[1 - own]]));
    nodes.iter().for_each(Server::wait_until_healthy);
    for server in &nodes {
        let sql = "CREATE USER ann SUPERUSER PASSWORD 'a password'";
        let (_, message) = failure(&mut server.connect(), sql);
        assert!(message.contains("--cluster-secret"), "{message}");
    }
    nodes[0].restart();
    nodes[0].wait_until_healthy();
    assert_eq!(one(&nodes[0], "SELECT 1"), "1");
}

#[test]
fn a_member_of_another_cluster_is_refused() {
    let [mut ours, mut theirs] = [(); 2].map(|()| Cluster::with(2, &[SECRET]));
    one(&ours.nodes[0], "CREATE TABLE ours (n)");
    let log = theirs.nodes[1].divert_log();
    // Their node comes back at the address of one of ours, with our other node in its --join list.
    theirs.nodes[0].kill();
    ours.nodes[1].kill();
    theirs.peers.clone_from(&ours.peers);
    theirs.restart(1);
    wait_for_words(&log, "another cluster");
    wait_until_unhealthy(&ours.nodes[0], "no leader");
    wait_until_unhealthy(&theirs.nodes[1], "no leader");
}

#[test]
fn with_a_certificate_nodes_speak_tls() {
    let folder = tempfile::tempdir().unwrap();
    let signed = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let flag = |name: &str, pem: String| {
        std::fs::write(folder.path().join(name), pem).unwrap();
        format!("--tls-{name}={}", folder.path().join(name).display())
    };
    let (certificate, key) = (
        flag("cert", signed.cert.pem()),
        flag("key", signed.signing_key.serialize_pem()),
    );
    let mut cluster = Cluster::with(3, &[SECRET, &certificate, &key]);
    let mut client = cluster.nodes[cluster.followers()[0]].connect();
    rows(&mut client, TABLE);
    insert_mebibytes(&mut client, 5);
    assert_refused_at_join(&cluster, &[&certificate, &key], "different secrets");
    // A node without a certificate makes its own.
    let (peer, seed) = (new_peer_address(), &cluster.peers[0]);
    let plain = Server::with(&[SECRET, "--peer", &peer, "--join", seed, "--read-replica"]);
    plain.wait_until_healthy();
    assert_eq!(one(&plain, "SELECT count(*) FROM t"), "5");
    assert_same_files(&mut cluster, &[0, 1, 2]);
}

#[test]
fn other_protocols_and_versions_are_refused_by_name() {
    let mut cluster = Cluster::with(1, &[]);
    let log = cluster.nodes[0].divert_log();
    cluster.restart(0);
    let greeting = |version: u32, rest: &[u8]| {
        [b"DOLERITE", &version.to_le_bytes()[..], &[0; 33], rest].concat()
    };
    for (bytes, words) in [
        (
            b"GET / HTTP/1.1\r\n\r\n".to_vec(),
            "does not speak Dolerite's peer protocol",
        ),
        (greeting(99, &[]), "it needs cluster version 99"),
        (greeting(2, &u32::MAX.to_le_bytes()), "a frame is too large"),
        (greeting(2, &[1, 0, 0, 0, 7]), "different secrets"),
    ] {
        let mut socket = TcpStream::connect(&cluster.peers[0]).unwrap();
        socket.write_all(&bytes).unwrap();
        let mut reply = Vec::new();
        // Closing on unread bytes resets the connection.
        let _ = socket.read_to_end(&mut reply);
        assert!(reply.len() <= greeting(2, &[0; 4]).len());
        wait_for_words(&log, words);
    }
    cluster.nodes[0].wait_until_healthy();
}
