"""Builds and installs the programs that the benchmark runs."""

import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from .process import BenchError, Command, quote

ROOT = Path(__file__).resolve().parents[2]
WORKLOADS = ROOT / "bench" / "workloads"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
POSTGRES_MAJOR = 18
VALKEY_VERSION = "9.1"
LITESTREAM_VERSION = "0.5"
UNCHECKED_RELEASE = "0.1.0"
UNCHECKED_COMMIT = "714288f"
GO_YCSB = "github.com/pingcap/go-ycsb"
GO_YCSB_VERSION = "v1.0.3"


def build(package: str) -> Path:
    """The release binary of a package in the workspace."""
    _run_visibly(["cargo", "build", "--release", "--package", package, "--target-dir", TARGET])
    return TARGET / "release" / package


def find_unchecked_release() -> Path:
    """The last release that did not check its pages, built from this repository's history."""
    binary = TARGET / "bench" / f"dolerite-{UNCHECKED_RELEASE}"
    if not binary.exists():
        binary.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=binary.parent) as folder:
            _run_visibly(["git", "clone", "--quiet", "--no-checkout", ROOT, folder])
            _run_visibly(["git", "-C", folder, "checkout", "--quiet", UNCHECKED_COMMIT])
            places: Command = [f"--manifest-path={folder}/Cargo.toml", f"--target-dir={folder}/target"]
            _run_visibly(["cargo", "build", "--release", "--package", "dolerite", *places])
            shutil.move(Path(folder, "target/release/dolerite"), binary)
    return binary


def find_postgres(given: Path | None, scratch: Path) -> Path:
    """The folder that holds PostgreSQL's bin/."""
    prefix = given or TARGET / "bench" / f"postgresql-{POSTGRES_MAJOR}"
    if given and given.name == "bin":
        prefix = given.parent
    # Under root PostgreSQL runs as nobody, and an installation cannot be moved to where nobody can read it.
    if os.geteuid() == 0 and (closed := _closed_to_others(prefix)):
        if given:
            raise BenchError(f"under root PostgreSQL runs as nobody, who may not enter {closed}")
        prefix = scratch / "installation"
    if not given and not (prefix / "bin" / "postgres").exists():
        if not shutil.which("micromamba"):
            raise BenchError(f"install micromamba, or give PostgreSQL {POSTGRES_MAJOR} with --postgres DIR")
        _install(f"postgresql={POSTGRES_MAJOR}", prefix)
    for name in ("postgres", "pgbench"):
        program = prefix / "bin" / name
        if not program.exists():
            raise BenchError(f"{program} is missing; --postgres takes the folder that holds bin/{name}")
        if f"(PostgreSQL) {POSTGRES_MAJOR}." not in (found := version(program)):
            raise BenchError(f"the targets are ratios to PostgreSQL {POSTGRES_MAJOR}; {program} is {found}")
    return prefix


def find_valkey(given: Path | None) -> Path:
    """The folder that holds Valkey's programs."""
    if given:
        if not (given / "bin" / "valkey-server").exists():
            raise BenchError(
                f"--valkey takes the folder that holds bin/valkey-server, which {given} does not"
            )
        return given / "bin"
    prefix = TARGET / "bench" / f"valkey-{VALKEY_VERSION}"
    if not (prefix / "bin" / "valkey-server").exists():
        if not shutil.which("micromamba"):
            raise BenchError(f"install micromamba, or put Valkey {VALKEY_VERSION} in {prefix}")
        _install(f"valkey-server={VALKEY_VERSION}", prefix)
    return prefix / "bin"


def find_litestream() -> Path:
    prefix = TARGET / "bench" / f"litestream-{LITESTREAM_VERSION}"
    if not (prefix / "bin" / "litestream").exists():
        if not shutil.which("micromamba"):
            raise BenchError(f"install micromamba, or put Litestream {LITESTREAM_VERSION} in {prefix}")
        _install(f"litestream={LITESTREAM_VERSION}", prefix)
    return prefix / "bin" / "litestream"


def find_go_ycsb() -> Path:
    """The folder that holds bin/go-ycsb and its workloads/."""
    prefix = TARGET / "bench" / f"go-ycsb-{GO_YCSB_VERSION}"
    if (prefix / "bin" / "go-ycsb").exists():
        return prefix
    if not shutil.which("go"):
        raise BenchError(f"install Go, or give a built checkout of {GO_YCSB} with --go-ycsb DIR")
    with tempfile.TemporaryDirectory() as folder:
        download = ["go", "mod", "download", "-json", f"{GO_YCSB}@{GO_YCSB_VERSION}"]
        fetched = subprocess.run(download, cwd=folder, capture_output=True, text=True)
        if fetched.returncode != 0:
            raise BenchError(f"{quote(download)} failed:\n{fetched.stdout}{fetched.stderr}")
        source, module = Path(json.loads(fetched.stdout)["Dir"]), Path(folder, "module")
        _run_visibly(["cp", "-r", "--no-preserve=mode", source, module])
        # The other drivers would bring hundreds of modules with them.
        main = module / "cmd/go-ycsb/main.go"
        main.write_text(re.sub(rf'\t_ "{GO_YCSB}/db/(?!pg")\w+"\n', "", main.read_text()))
        shutil.copytree(module / "workloads", prefix / "workloads", dirs_exist_ok=True)
        _run_visibly(["go", "build", "-C", module, "-o", prefix / "bin" / "go-ycsb", "./cmd/go-ycsb"])
    return prefix


def _install(package: str, prefix: Path) -> None:
    channel = ["--override-channels", "--channel", "conda-forge"]
    _run_visibly(["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, package])


def version(program: Path) -> str:
    return subprocess.run([program, "--version"], capture_output=True, text=True).stdout.strip()


def _closed_to_others(path: Path) -> Path | None:
    folders = (folder for folder in (path, *path.parents) if folder.exists())
    return next((folder for folder in folders if not folder.stat().st_mode & stat.S_IXOTH), None)


def _run_visibly(command: Command) -> None:
    if subprocess.run([str(word) for word in command], cwd=ROOT, stdout=sys.stderr).returncode != 0:
        raise BenchError(f"{quote(command)} failed")
