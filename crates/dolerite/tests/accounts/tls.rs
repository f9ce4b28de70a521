//! TLS on each listener, and when plaintext is refused.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use postgres::Client;
use postgres::config::{ChannelBinding, SslMode, SslNegotiation};
use rcgen::{CertificateParams, KeyPair};
use rustls::pki_types::CertificateDer;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tempfile::TempDir;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::clients::*;
use crate::common::{Server, rows, serve_command};
use crate::logins::{open_scram, scram_opening, send};

const SSL_REQUEST: [u8; 4] = 80_877_103_u32.to_be_bytes();

/// A self-signed certificate for `localhost`.
pub struct TestCertificate {
    pub folder: TempDir,
    der: CertificateDer<'static>,
    pub certificate: String,
    pub key: String,
}

impl TestCertificate {
    pub fn new() -> Self {
        let (now, year) = (SystemTime::now(), Duration::from_secs(365 * 24 * 3600));
        // From 2050 on, dates have another form.
        Self::valid(now - year, now + year * 100)
    }

    pub fn valid(from: SystemTime, until: SystemTime) -> Self {
        let folder = crate::common::scratch();
        let pair = KeyPair::generate().unwrap();
        let mut parameters = CertificateParams::new(["localhost".to_owned()]).unwrap();
        (parameters.not_before, parameters.not_after) = (from.into(), until.into());
        let signed = parameters.self_signed(&pair).unwrap();
        Self {
            der: signed.der().clone(),
            certificate: write(&folder, "certificate.pem", &signed.pem()),
            key: write(&folder, "key.pem", &pair.serialize_pem()),
            folder,
        }
    }

    pub fn serve(&self, flags: &[&str]) -> Server {
        let tls = ["--tls-cert", &self.certificate, "--tls-key", &self.key];
        Server::with(&[&tls, flags, &["--admin-password", ADMIN_PASSWORD]].concat())
    }

    pub fn client(&self, protocol: &str) -> ClientConfig {
        let mut roots = RootCertStore::empty();
        roots.add(self.der.clone()).unwrap();
        #[expect(deprecated, reason = "the one provider that is built in will do")]
        let builder = ClientConfig::builder().with_root_certificates(roots);
        let mut config = builder.with_no_client_auth();
        config.alpn_protocols = vec![protocol.into()];
        config
    }

    fn encrypt(&self, socket: TcpStream, protocol: &str) -> impl Read + Write {
        let name = "localhost".try_into().unwrap();
        let connection = ClientConnection::new(Arc::new(self.client(protocol)), name);
        StreamOwned::new(connection.unwrap(), socket)
    }

    fn log_in(&self, server: &Server, mode: SslMode) -> Result<Client, postgres::Error> {
        let mut config = config(server, "admin", ADMIN_PASSWORD, "app");
        (config.ssl_mode(mode)).connect(MakeRustlsConnect::new(self.client("postgresql")))
    }

    pub fn https_health(&self, server: &Server) -> String {
        let mut stream = self.encrypt(TcpStream::connect(server.http).unwrap(), "http/1.1");
        let request = b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
        stream.write_all(request).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        format!("{body} {}", head.split(' ').nth(1).unwrap())
    }
}

fn write(folder: &TempDir, name: &str, text: &str) -> String {
    let path = folder.path().join(name);
    fs::write(&path, text).unwrap();
    path.into_os_string().into_string().unwrap()
}

fn http_health(server: &Server) -> String {
    get(&format!("http://{}/health", server.http), Login::Nobody)
}

#[test]
fn a_driver_binds_the_channel_after_either_negotiation() {
    let tls = TestCertificate::new();
    let server = tls.serve(&[]);
    for negotiation in [SslNegotiation::Postgres, SslNegotiation::Direct] {
        let mut config = config(&server, "admin", ADMIN_PASSWORD, "app");
        config
            .ssl_mode(SslMode::Require)
            .ssl_negotiation(negotiation);
        config.channel_binding(ChannelBinding::Require);
        let connector = MakeRustlsConnect::new(tls.client("postgresql"));
        let client = &mut config.connect(connector).unwrap();
        assert_eq!(rows(client, "SELECT current_user"), ["admin"]);

        // Far more than any buffer on the way, in both directions.
        let large: Vec<u8> = (0..8 << 20).map(|index| (index % 251) as u8).collect();
        let echo = client.query_one("SELECT $1::bytea", &[&large]).unwrap();
        assert!(echo.get::<_, &[u8]>(0) == large);
    }
}

#[test]
fn loopback_may_use_plaintext_unless_told_otherwise() {
    let tls = TestCertificate::new();
    let lenient = tls.serve(&[]);
    tls.log_in(&lenient, SslMode::Disable).unwrap();
    assert_eq!(http_health(&lenient), "ok\n 200");
    assert_eq!(tls.https_health(&lenient), "ok\n 200");

    let strict = tls.serve(&["--plaintext", "nowhere"]);
    let refused = refusal(&strict, "admin", ADMIN_PASSWORD, "app").1;
    assert!(refused.contains("needs TLS"), "{refused}");
    assert!(http_health(&strict).contains("needs TLS"));
    tls.log_in(&strict, SslMode::Require).unwrap();
    assert_eq!(tls.https_health(&strict), "ok\n 200");
}

#[test]
fn without_a_certificate_a_request_for_tls_is_declined() {
    let refused = TestCertificate::new().log_in(&Server::start(), SslMode::Require);
    let refused = format!("{:?}", refused.err().unwrap());
    assert!(refused.contains("does not support TLS"), "{refused}");
}

#[test]
fn plaintext_sent_ahead_of_the_handshake_ends_the_connection() {
    let tls = TestCertificate::new();
    let server = tls.serve(&[]);
    let mut packets = Vec::new();
    send(&mut packets, b"", &SSL_REQUEST);
    send(&mut packets, b"", b"\0\x03\0\0user\0admin\0\0");
    let mut socket = TcpStream::connect(server.pg).unwrap();
    socket.write_all(&packets).unwrap();
    let mut replies = Vec::new();
    socket.read_to_end(&mut replies).unwrap();
    // Then comes a TLS alert, and no answer to the startup message.
    assert!(
        matches!(replies[..], [b'S', 0x15, _, _, _, _, _, _]),
        "{replies:?}"
    );
}

#[test]
fn a_client_that_was_kept_from_binding_or_came_for_another_protocol_is_refused() {
    let tls = TestCertificate::new();
    let server = tls.serve(&[]);
    let connect = |protocol| tls.encrypt(TcpStream::connect(server.pg).unwrap(), protocol);
    let opening = scram_opening("SCRAM-SHA-256", "y,,n=,r=nonce");
    let [offer, reply] = open_scram(&mut connect("postgresql"), "admin", &opening);
    assert_eq!(offer, "SCRAM-SHA-256-PLUS SCRAM-SHA-256");
    assert!(reply.contains("channel binding failed"), "{reply}");

    let error = connect("http/1.1").read(&mut [0]).unwrap_err();
    assert!(
        error.to_string().contains("NoApplicationProtocol"),
        "{error}"
    );
}

#[test]
fn a_handshake_that_stalls_is_closed() {
    let tls = TestCertificate::new();
    let server = tls.serve(&["--login-timeout", "300ms"]);
    for address in [server.pg, server.http] {
        let mut socket = TcpStream::connect(address).unwrap();
        socket.write_all(&[0x16, 3, 1]).unwrap();
        assert_eq!(socket.read(&mut [0]).unwrap(), 0);
    }
}

#[test]
fn one_file_saved_on_windows_may_hold_both() {
    let mut tls = TestCertificate::new();
    let [key, certificate] = [&tls.key, &tls.certificate].map(fs::read_to_string);
    let both = (certificate.unwrap() + &key.unwrap()).replace('\n', "\r\n");
    for (name, start) in [
        ("plain.pem", "Bag Attributes\r\n"),
        ("marked.pem", "\u{feff}"),
    ] {
        tls.key = write(&tls.folder, name, &format!("{start}{both}"));
        let server = Server::with(&["--tls-cert", &tls.key, "--tls-key", &tls.key]);
        assert_eq!(tls.https_health(&server), "ok\n 200");
    }
}

#[test]
fn a_bad_file_is_named_and_the_key_is_never_shown() {
    let (tls, other) = (TestCertificate::new(), TestCertificate::new());
    let (certificate, key) = (tls.certificate.as_str(), tls.key.as_str());
    let pem = fs::read_to_string(key).unwrap();
    let one_line = write(&tls.folder, "line.pem", &pem.replace('\n', ""));
    let missing = format!("{key}.missing");
    for (files, expected) in [
        ([&*missing, key], format!("cannot read {missing}")),
        (
            [key, certificate],
            format!("{key} holds no well-formed certificate"),
        ),
        (
            [certificate, certificate],
            "unencrypted private key".to_owned(),
        ),
        ([certificate, &one_line], format!("{one_line} holds no")),
        ([certificate, &other.key], "is not the key of".to_owned()),
    ] {
        let mut command = serve_command(&tls.folder.path().join("data"));
        command
            .env("DOLERITE_TLS_CERT", files[0])
            .env("DOLERITE_TLS_KEY", files[1]);
        let complaint = printed(command.output().unwrap()).unwrap_err();
        assert!(complaint.contains(&expected), "{complaint}");
        assert!(!complaint.contains(pem.lines().nth(1).unwrap()));
    }
    let mut command = serve_command(&tls.folder.path().join("data"));
    let output = command.args(["--tls-cert", certificate]).output().unwrap();
    assert!(printed(output).unwrap_err().contains("--tls-key"));
}

#[test]
fn bedrocks_port_takes_tls_and_can_refuse_plaintext() {
    let tls = TestCertificate::new();
    let server = tls.serve(&["--plaintext", "nowhere"]);
    let ping = |stream: &mut dyn ReadWrite| {
        let mut reply = String::new();
        stream.write_all(b"Ping\nConnection: close\n\n").unwrap();
        stream.read_to_string(&mut reply).unwrap();
        reply
    };
    let socket = || TcpStream::connect(server.bedrock).unwrap();
    assert!(ping(&mut tls.encrypt(socket(), "bedrock")).starts_with("200 OK"));
    assert!(ping(&mut tls.encrypt(socket(), "http/1.1")).starts_with("200 OK"));
    assert!(ping(&mut socket()).contains("--plaintext"));
}

trait ReadWrite: Read + Write {}
impl<T: Read + Write> ReadWrite for T {}

#[test]
fn a_command_that_does_not_trust_the_certificate_says_what_to_pass() {
    let tls = TestCertificate::new();
    let server = tls.serve(&[]);
    let status = |flags: &[&str]| {
        let mut command = std::process::Command::new(crate::common::BINARY);
        command
            .args(["status", "--password", ADMIN_PASSWORD])
            .args(flags);
        let url = format!("--server=https://localhost:{}", server.http.port());
        printed(command.arg(url).output().unwrap())
    };
    let refusal = status(&[]).unwrap_err();
    assert!(
        refusal.contains("is not trusted") && refusal.contains("--ca-file"),
        "{refusal}"
    );
    status(&["--ca-file", &tls.certificate]).unwrap();
}
