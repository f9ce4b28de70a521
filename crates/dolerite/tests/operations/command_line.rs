//! `--config`, help, completions, signals and exit statuses.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpListener;
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::process::{Command, Stdio};

use rustix::process::{Signal, kill_process};

use crate::accounts::{guarded, member, printed};
use crate::common::cluster::{Cluster, eventually, new_peer_address};
use crate::common::{BINARY, Server, rows, scratch, serve_command};

fn output_of(arguments: &[&str]) -> String {
    printed(Command::new(BINARY).args(arguments).output().unwrap()).unwrap()
}

#[track_caller]
fn assert_exits(command: &mut Command, status: i32, words: &str) -> String {
    let output = command.output().unwrap();
    let told = String::from_utf8(output.stderr).unwrap();
    assert!(
        output.status.code() == Some(status) && told.contains(words),
        "{}: {told}",
        output.status
    );
    told
}

/// What a server prints until it is ready.
fn greeting(command: &mut Command) -> String {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(child.stdout.take().unwrap()).lines();
    let lines = Vec::from_iter(lines.map(Result::unwrap).take_while(|line| line != "Ready"));
    child.kill().unwrap();
    child.wait().unwrap();
    lines.join("\n")
}

fn configured(folder: &Path, text: &str) -> Command {
    let path = folder.join("dolerite.toml");
    fs::write(&path, text).unwrap();
    let mut command = Command::new(BINARY);
    command.arg("serve").env("DOLERITE_CONFIG", path);
    command
}

#[test]
fn a_flag_overrides_the_environment_which_overrides_the_file() {
    let (folder, peer) = (scratch(), new_peer_address());
    let text = format!(
        "\u{feff}# As Notepad saves it\r\ndata = 'here'\r\npg = '127.0.0.3:0'\r\nhttp = '127.0.0.3:0'\r\n\
         redis = '127.0.0.3:0'\r\nbedrock = 'off'\r\npeer = '{peer}'\r\njoin = ['{peer}']\r\ninsecure = false\r\n"
    );
    let mut command = configured(folder.path(), &text);
    // `--node` requires `--peer`, which only the file has.
    command.args(["--pg", "127.0.0.1:0", "--node", "a"]);
    command.envs([
        ("DOLERITE_PG", "127.0.0.2:0"),
        ("DOLERITE_HTTP", "127.0.0.2:0"),
    ]);
    let greeting = greeting(&mut command);
    let expected = [
        "postgres://127.0.0.1:",
        "http://127.0.0.2:",
        "redis://127.0.0.3:",
        "as node a",
    ];
    assert!(
        expected.iter().all(|part| greeting.contains(part)),
        "{greeting}"
    );
    assert!(!greeting.contains("Bedrock") && folder.path().join("here/lock").exists());
}

#[test]
fn values_of_each_kind_take_effect() {
    let folder = scratch();
    let path = folder.path().join("dolerite.toml");
    fs::write(
        &path,
        "max_connections = 1_234\nlock-timeout = \"7s\"\ninsecure = true",
    )
    .unwrap();
    let server = Server::with(&["--config", path.to_str().unwrap()]);
    assert_eq!(server.metrics().sum("max_connections"), 1234.0);
    assert_eq!(rows(&mut server.connect(), "SHOW lock_timeout"), ["7s"]);
}

#[test]
fn a_mistake_in_the_file_is_named_with_its_line_and_nothing_is_made() {
    let folder = scratch();
    for (line, words) in [
        (
            "max-conections = 5",
            r#"unknown key "max-conections"; did you mean "max-connections"?"#,
        ),
        (
            "DOLERITE_PG = 'off'",
            r#"unknown key "DOLERITE_PG"; did you mean "pg"?"#,
        ),
        ("zzz = 5", r#"unknown key "zzz"; the keys are"#),
        ("config = 'other.toml'", r#"unknown key "config""#),
        ("[limits]", r#""limits" is a section"#),
        ("threads = 0", "invalid value '0' for '--threads"),
        (
            "log-format = 'xml'",
            "invalid value 'xml' for '--log-format",
        ),
        (
            "lock-timeout = 30",
            "invalid value '30' for '--lock-timeout",
        ),
        ("insecure = 'no'", "insecure takes true or false"),
        ("pg = false", "pg takes text in quotes"),
        ("pg = ['off']", "pg takes one value"),
        ("max_prepared = 6", "max_prepared is also set on line 2"),
        (
            "admin-password = 31337",
            "admin-password takes text in quotes",
        ),
        ("admin-password = x31337", ""),
    ] {
        let text = format!("data = 'here'\nmax-prepared = 5\n{line}\n");
        let words = format!("dolerite.toml, line 3: {words}");
        let told = assert_exits(&mut configured(folder.path(), &text), 2, &words);
        assert!(!told.contains("31337"), "{told}");
    }
    let mut lacks_key = configured(folder.path(), "data = 'here'\ntls-cert = 'cert.pem'");
    assert_exits(&mut lacks_key, 2, "--tls-key");
    let mut missing = serve_command(&folder.path().join("here"));
    assert_exits(
        missing.arg("--config=missing.toml"),
        2,
        "cannot read missing.toml",
    );
    assert!(!folder.path().join("here").exists());
}

#[test]
fn the_examples_in_the_help_use_only_flags_that_exist() {
    let commands = [
        "serve", "import", "export", "status", "verify", "cluster", "restore", "tune",
    ];
    for command in commands {
        let help = output_of(&[command, "--help"]);
        let (flags, examples) = help.split_once("Examples:").expect(command);
        for flag in examples
            .split_whitespace()
            .filter(|word| word.starts_with("--"))
        {
            let is_defined = |line: &str| line.split_whitespace().next() == Some(flag);
            assert!(flags.lines().any(is_defined), "{command} has no {flag}");
        }
    }
}

#[test]
fn bash_completes_commands_flags_and_values() {
    let script = output_of(&["completions", "bash"]);
    let complete = |line: &str| {
        let words = Vec::from_iter(line.split(' '));
        let (last, before) = (words.len() - 1, words.len() - 2);
        let call = format!(
            "{script}\nCOMP_WORDS=({line}) COMP_CWORD={last}\n_dolerite dolerite {} {}\necho \"${{COMPREPLY[@]}}\"",
            words[last], words[before]
        );
        let mut file = tempfile::NamedTempFile::new().unwrap();
        std::io::Write::write_all(&mut file, call.as_bytes()).unwrap();
        printed(Command::new("bash").arg(file.path()).output().unwrap()).unwrap()
    };
    assert_eq!(complete("dolerite imp").trim(), "import");
    assert_eq!(complete("dolerite serve --slow").trim(), "--slow-statement");
    assert_eq!(complete("dolerite serve --log-format j").trim(), "json");
}

#[test]
fn each_kind_of_failure_has_its_status_and_says_what_to_do() {
    let (mut server, _admin) = guarded(&[]);
    member(&server, "ann", "READ");
    let (folder, url) = (scratch(), format!("--server=http://{}", server.http));
    let dolerite = |arguments: &[&str]| {
        let mut command = Command::new(BINARY);
        command.args(arguments).arg(&url);
        command
    };
    assert_exits(
        &mut dolerite(&["status", "--user=ann", "--password=pw"]),
        0,
        "",
    );
    assert_exits(
        &mut dolerite(&["status", "--no-such-flag"]),
        2,
        "--no-such-flag",
    );
    assert_exits(
        &mut dolerite(&["status", "--ca-file=/no/such.pem"]),
        2,
        "--ca-file",
    );
    assert_exits(&mut dolerite(&["status", "--token=a\nb"]), 2, "--token");
    assert_exits(&mut dolerite(&["status"]), 4, "DOLERITE_PASSWORD");
    assert_exits(
        &mut dolerite(&["verify", "--user=ann", "--password=pw"]),
        4,
        "superuser",
    );
    assert_exits(
        &mut serve_command(&server.data()),
        1,
        "stop that one, or choose another folder",
    );

    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let text = format!("data = 'here'\npg = '{}'", taken.local_addr().unwrap());
    assert_exits(
        &mut configured(folder.path(), &text),
        1,
        "stop the program that has the port",
    );
    let peer = format!("--peer={}", taken.local_addr().unwrap());
    assert_exits(
        serve_command(&folder.path().join("node")).arg(peer),
        1,
        "whose port is free",
    );

    assert_eq!(server.stop().code(), Some(0));
    let copy = folder.path().join("copy.db");
    assert_exits(&mut dolerite(&["status"]), 3, "is it running?");
    assert_exits(dolerite(&["export", "app"]).arg(copy), 3, "no reply");
}

#[test]
fn a_mistake_in_the_configuration_has_status_2_and_creates_nothing() {
    let folder = scratch();
    let (data, file) = (folder.path().join("data"), folder.path().join("file"));
    fs::write(&file, "").unwrap();
    let under_a_file = format!("--data={}/data", file.display());
    let a_file = format!("--data={}", file.display());
    // With the port taken, not even a server that lacks the check listens beyond loopback.
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port();
    let [open_pg, open_peer] = ["pg", "peer"].map(|flag| format!("--{flag}=0.0.0.0:{port}"));
    let twice = new_peer_address();
    let [pg, http, peer] = ["pg", "http", "peer"].map(|flag| format!("--{flag}={twice}"));
    for (flags, words) in [
        (
            &["--tls-cert=/no/such.pem", "--tls-key=/no/such.key"][..],
            "cannot read /no/such.pem",
        ),
        (
            &["--admin-password="],
            "--admin-password: a password cannot be empty",
        ),
        (&["--admin-password=SCRAM-SHA-256$x"], "must be a verifier"),
        (&[&open_pg], "set --admin-password"),
        (&[&open_peer], "set --cluster-secret"),
        (
            &["--peer=127.0.0.1:0", "--node=two words"],
            "is not a node name",
        ),
        // RFC 5737 keeps this address for examples, so no machine can listen on it.
        (
            &["--http=203.0.113.254:0", "--insecure"],
            "another address with --http",
        ),
        (
            &["--peer=203.0.113.254:0", "--cluster-secret=s"],
            "an address of this machine",
        ),
        (&[&pg, &http], "--pg and --http both have port"),
        (&[&pg, &peer], "--pg and --peer both have port"),
        (&["--cache-database=a/b"], "--cache-database"),
        (&["--jobs-database=_system"], "reserved"),
        (&["--pin", "--threads=60000"], "lower --threads"),
        (&[&under_a_file], "choose another with --data"),
        (&[&a_file], "choose another with --data"),
    ] {
        let mut command = Command::new(BINARY);
        command.arg("serve").args(flags).env("DOLERITE_DATA", &data);
        command
            .envs(["PG", "HTTP", "REDIS", "BEDROCK"].map(|one| (format!("DOLERITE_{one}"), "off")));
        assert_exits(&mut command, 2, words);
        assert!(!data.exists(), "{flags:?}");
    }
}

#[test]
fn flags_that_do_not_fit_the_data_folder_have_status_2() {
    let mut cluster = Cluster::with(1, &[]);
    let (node, peer) = (
        &mut cluster.nodes[0],
        format!("--peer={}", cluster.peers[0]),
    );
    assert!(node.stop().success());
    assert_exits(&mut serve_command(&node.data()), 2, "pass --peer");
    let mut renamed = serve_command(&node.data());
    assert_exits(renamed.args([&peer, "--node=other"]), 2, "(--node)");
}

#[test]
fn a_signal_is_harmless_or_stops_the_server_cleanly() {
    for stopping in [Signal::INT, Signal::QUIT, Signal::XCPU] {
        let mut server = Server::start();
        let log = server.divert_log();
        server.restart();
        let mut client = server.connect();
        for (signal, words) in [
            (Signal::HUP, "no certificate to reload"),
            (Signal::USR1, "ignoring SIGUSR1"),
            (Signal::USR2, "ignoring SIGUSR2"),
            (Signal::ALARM, "ignoring SIGALRM"),
        ] {
            kill_process(server.pid(), signal).unwrap();
            eventually(words, || {
                fs::read_to_string(&log)
                    .unwrap()
                    .contains(words)
                    .then_some(())
            });
            assert_eq!(rows(&mut client, "SELECT 1"), ["1"]);
        }
        assert_eq!(server.stop_by(stopping).code(), Some(0));
    }
}

#[test]
fn systemd_is_notified_when_the_server_is_ready() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("notify");
    let systemd = UnixDatagram::bind(&path).unwrap();
    systemd.set_nonblocking(true).unwrap();
    greeting(serve_command(&folder.path().join("data")).env("NOTIFY_SOCKET", path));
    let mut message = [0; 64];
    let length = systemd.recv(&mut message).unwrap();
    assert_eq!(&message[..length], b"READY=1\n");
}

#[test]
fn data_from_a_newer_release_is_refused_and_left_as_it_is() {
    let mut server = Server::start();
    assert!(server.stop().success());
    let path = server.data().join("shards/0/manifest");
    let mut manifest = fs::read(&path).unwrap();
    manifest[8..12].copy_from_slice(&99_u32.to_le_bytes());
    let (sealed, checksum) = manifest.split_last_chunk_mut().unwrap();
    *checksum = twox_hash::XxHash3_64::oneshot(sealed).to_le_bytes();
    fs::write(&path, &manifest).unwrap();
    let advice =
        "version 99, which needs a newer Dolerite; run the release that last used this folder";
    assert_exits(&mut serve_command(&server.data()), 1, advice);
    assert_eq!(fs::read(&path).unwrap(), manifest);
}
