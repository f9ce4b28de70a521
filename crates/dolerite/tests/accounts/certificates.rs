//! Renewing a certificate, and what is said of its dates.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use postgres::config::{ChannelBinding, SslMode};
use rustix::process::{Signal, kill_process};
use rustls::ClientConnection;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::clients::*;
use crate::common::cluster::eventually;
use crate::common::{Server, rows, serve_command};
use crate::tls::TestCertificate;

const DAY: Duration = Duration::from_secs(24 * 3600);
/// What `openssl x509 -req` makes when it is given no extensions.
const VERSION_1: &str = "\
-----BEGIN CERTIFICATE-----
MIIBITCByQIUDMI5BE26zUUU9U2soqM3OhLuu7wwCgYIKoZIzj0EAwIwFDESMBAG
A1UEAwwJbG9jYWxob3N0MB4XDTI3MDEwMjA3MDYwN1oXDTM2MTIzMDA3MDYwN1ow
FDESMBAGA1UEAwwJbG9jYWxob3N0MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAE
P2cP9k3C5XN8URkEkBej8dmMy3WQoIVaFAipuO/7dKVglJT1lNWeA+eKRrN+MZsn
vbsNAucLhXoMtnTzesnDbTAKBggqhkjOPQQDAgNHADBEAiBIy66YlPS9nwOx7KKF
XMTLOg7UhJBZl1y2uh3moXJ9wQIgGirVDXe5pc2VHTejYf/TbNdSK59/3N175S98
w66OYi8=
-----END CERTIFICATE-----
";

/// Starts a server with TLS, and also returns the file that has its log.
fn start_with_log(tls: &TestCertificate, flags: &[&str]) -> (Server, PathBuf) {
    let mut server = tls.serve(flags);
    let log = server.divert_log();
    server.restart();
    (server, log)
}

/// Sends SIGHUP, and waits until the log has gained `words`.
#[track_caller]
fn hang_up(server: &Server, log: &Path, words: &str) {
    let start = fs::read_to_string(log).unwrap().len();
    kill_process(server.pid(), Signal::HUP).unwrap();
    eventually(&format!("the log says {words:?}"), || {
        let text = fs::read_to_string(log).unwrap();
        text[start..].contains(words).then_some(())
    });
}

fn replace(old: &TestCertificate, new: &TestCertificate) {
    fs::copy(&new.certificate, &old.certificate).unwrap();
    fs::copy(&new.key, &old.key).unwrap();
}

/// Whether a client that trusts only `tls` gets through the handshake, on each port.
fn trusted_on(server: &Server, tls: &TestCertificate) -> [bool; 5] {
    let peer = server.shard_status()["members"][0]["address"].clone();
    let mut peer = TcpStream::connect(peer.as_str().unwrap()).unwrap();
    // Nodes greet each other before they start TLS.
    let mut greeting = [0; 45];
    peer.read_exact(&mut greeting).unwrap();
    peer.write_all(&greeting).unwrap();
    let connect = |address| TcpStream::connect(address).unwrap();
    [
        (connect(server.pg), "postgresql"),
        (connect(server.http), "http/1.1"),
        (connect(server.redis), "redis"),
        (connect(server.bedrock), "bedrock"),
        (peer, "dolerite-peer"),
    ]
    .map(|(mut socket, protocol)| {
        let (config, name) = (Arc::new(tls.client(protocol)), "localhost".try_into());
        let mut connection = ClientConnection::new(config, name.unwrap()).unwrap();
        connection.complete_io(&mut socket).is_ok()
    })
}

#[test]
fn sighup_gives_every_port_the_new_certificate() {
    let (old, new) = (TestCertificate::new(), TestCertificate::new());
    let peer = format!("--peer={}", crate::common::cluster::new_peer_address());
    // A server with data starts a cluster by itself.
    let mut server = Server::start();
    crate::common::rows(&mut server.connect(), "CREATE TABLE t (n)");
    let log = server.divert_log();
    server.restart_with(&["--tls-cert", &old.certificate, "--tls-key", &old.key, &peer]);
    server.wait_until_healthy();
    assert_eq!(trusted_on(&server, &old), [true; 5]);

    replace(&old, &new);
    assert_eq!(trusted_on(&server, &new), [false; 5]);
    hang_up(&server, &log, "reloaded the certificate");
    assert_eq!(trusted_on(&server, &new), [true; 5]);
    assert_eq!(trusted_on(&server, &old), [false; 5]);
}

#[test]
fn sessions_outlast_a_reload_and_new_logins_bind_to_the_new_certificate() {
    let (old, new) = (TestCertificate::new(), TestCertificate::new());
    let (server, log) = start_with_log(&old, &[]);
    let log_in = |tls: &TestCertificate| {
        let mut config = config(&server, "admin", ADMIN_PASSWORD, "app");
        config.ssl_mode(SslMode::Require);
        config.channel_binding(ChannelBinding::Require);
        let connector = MakeRustlsConnect::new(tls.client("postgresql"));
        config.connect(connector).unwrap()
    };
    let mut earlier = log_in(&old);
    rows(&mut earlier, "BEGIN; CREATE TABLE t AS SELECT 7");
    replace(&old, &new);
    hang_up(&server, &log, "reloaded the certificate");
    rows(&mut earlier, "COMMIT");
    assert_eq!(rows(&mut log_in(&new), "SELECT * FROM t"), ["7"]);
}

#[test]
fn a_bad_new_file_leaves_the_old_certificate_in_use() {
    let (old, new) = (TestCertificate::new(), TestCertificate::new());
    let (server, log) = start_with_log(&old, &[]);
    let stays = |cause: &str| {
        hang_up(&server, &log, cause);
        assert_eq!(old.https_health(&server), "ok\n 200");
    };
    // The renewal has so far written only one of the two files.
    fs::copy(&new.certificate, &old.certificate).unwrap();
    stays("is not the key of the first certificate");
    fs::write(&old.certificate, "").unwrap();
    stays("it is empty");
    fs::remove_file(&old.certificate).unwrap();
    stays("the old certificate stays in use: cannot read");

    replace(&old, &new);
    hang_up(&server, &log, "reloaded the certificate");
    assert_eq!(new.https_health(&server), "ok\n 200");
}

#[test]
fn the_log_warns_of_a_certificate_near_or_outside_its_dates() {
    let now = SystemTime::now();
    let tls = TestCertificate::valid(now - DAY * 80, now + DAY * 10);
    let (server, log) = start_with_log(&tls, &[]);
    let warnings = || {
        fs::read_to_string(&log)
            .unwrap()
            .matches("WARN the certificate")
            .count()
    };
    assert_eq!(warnings(), 1);
    // A certificate that lives six days is not overdue on its first.
    for (from, until) in [(now - DAY, now + DAY * 89), (now - DAY, now + DAY * 5)] {
        replace(&tls, &TestCertificate::valid(from, until));
        hang_up(&server, &log, "reloaded the certificate");
    }
    for (from, until, words) in [
        (now - DAY * 5, now + DAY, "expires at"),
        (now - DAY * 5, now - DAY, "expired at"),
        (now + DAY, now + DAY * 90, "is not valid before"),
    ] {
        replace(&tls, &TestCertificate::valid(from, until));
        hang_up(&server, &log, words);
    }
    assert_eq!(warnings(), 4);
}

#[test]
fn the_metric_has_the_first_expiry_of_the_chain_and_follows_a_reload() {
    // Certificates spell the years before 2050 with two digits, and later ones with four.
    let (in_2049, in_2050) = (2_524_607_999, 2_524_608_000);
    let until =
        |seconds| TestCertificate::valid(UNIX_EPOCH, UNIX_EPOCH + Duration::from_secs(seconds));
    let (own, issuer) = (until(in_2050), until(in_2049));
    let server = Server::with(&["--tls-cert", &own.certificate, "--tls-key", &own.key]);
    let expiry = || server.metrics().sum("certificate_expiry_timestamp_seconds") as u64;
    assert_eq!(expiry(), in_2050);

    let chain = [&own, &issuer].map(|one| fs::read_to_string(&one.certificate).unwrap());
    fs::write(&own.certificate, chain.concat()).unwrap();
    kill_process(server.pid(), Signal::HUP).unwrap();
    eventually("the metric follows", || (expiry() == in_2049).then_some(()));
}

#[test]
fn a_certificate_of_version_1_is_refused_with_an_explanation() {
    let tls = TestCertificate::new();
    fs::write(&tls.certificate, VERSION_1).unwrap();
    let mut command = serve_command(&tls.folder.path().join("data"));
    command.args(["--tls-cert", &tls.certificate, "--tls-key", &tls.key]);
    let complaint = printed(command.output().unwrap()).unwrap_err();
    assert!(
        complaint.contains("X.509 version 1") && complaint.contains("subjectAltName"),
        "{complaint}"
    );
}
