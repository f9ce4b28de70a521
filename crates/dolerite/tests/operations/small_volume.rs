//! A real file system of a few megabytes, which needs no privileges and is gone when the test ends.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::common::scratch;

const NOT_ALLOWED: i32 = 77;

pub struct SmallVolume {
    holder: Child,
    _mount_point: TempDir,
}

impl SmallVolume {
    /// Mounts a volume. Returns `None` where the kernel allows no user namespace, as in most containers.
    pub fn of_mib(size: u64) -> Option<Self> {
        let folder = scratch();
        let program = folder.path().join("holder");
        let source = concat!(
            env!("CARGO_MANIFEST_DIR"),
            "/tests/operations/small_volume.c"
        );
        let compiled = Command::new("cc")
            .args([source, "-o"])
            .arg(&program)
            .status();
        assert!(compiled.unwrap().success());
        let mut holder = Command::new(program);
        holder.arg(folder.path()).arg(format!("size={size}m"));
        let mut holder = holder
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        if BufReader::new(holder.stdout.take().unwrap())
            .lines()
            .next()
            .is_none()
        {
            assert_eq!(holder.wait().unwrap().code(), Some(NOT_ALLOWED));
            // This bypasses the test harness, which would hide the notice.
            #[expect(
                clippy::explicit_write,
                reason = "the harness hides what `eprintln!` prints"
            )]
            writeln!(
                std::io::stderr(),
                "SKIPPED: a small volume needs user namespaces"
            )
            .unwrap();
            return None;
        }
        Some(Self {
            holder,
            _mount_point: folder,
        })
    }

    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/cwd/{name}", self.holder.id()).into()
    }

    /// A folder for a server, whose `data` is on this volume.
    pub fn server_folder(&self) -> TempDir {
        let folder = scratch();
        fs::create_dir(self.path("data")).unwrap();
        symlink(self.path("data"), folder.path().join("data")).unwrap();
        folder
    }

    /// Takes every byte that is free, as another program might.
    pub fn fill(&self) {
        let mut options = File::options();
        let mut file = options
            .create(true)
            .append(true)
            .open(self.path("filler"))
            .unwrap();
        let error = std::iter::repeat_with(|| file.write_all(&[1; 65_536])).find_map(Result::err);
        assert_eq!(error.unwrap().kind(), ErrorKind::StorageFull);
    }

    pub fn remove_filler(&self) {
        fs::remove_file(self.path("filler")).unwrap();
    }
}

impl Drop for SmallVolume {
    fn drop(&mut self) {
        // This closes its input.
        self.holder.wait().unwrap();
    }
}
