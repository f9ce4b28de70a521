//! Blocking access to the bucket or folder that holds an archive. With a key, every object is encrypted.

mod failure;
pub(crate) mod key;
mod s3;

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use dolerite_platform::{clock, thread};
use futures_lite::{StreamExt, stream};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, PutMode};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use url::Url;

use crate::error::no_thread;
use crate::format::{MANIFESTS, MARKER, PACKS, SEGMENTS, numbers_in};
use crate::{Error, Result};
pub use failure::Cause;
pub use key::Key;
use key::Unreadable;

const SHARDS: &str = "shards";
/// A reply from S3 that makes no progress for this long has stalled.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// An upload slower than this many bytes a second counts as stalled, since the client does not report progress.
const SLOWEST_UPLOAD: usize = 50_000;
/// How long a read is retried: briefly by a server, and for long by a command such as a restore.
const SHORT_RETRY: Duration = Duration::from_secs(15);
const LONG_RETRY: Duration = Duration::from_secs(600);
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Requests on a folder rotate among the blocking threads, so with Tokio's default of ten seconds a trickle of them
/// would keep alive every thread that one burst started, and its memory.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(100);

/// Where an archive is. Settings that are not given here come from the usual `AWS_` environment variables.
#[derive(Clone, Default)]
pub struct Location {
    pub url: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
    /// Whether the machine's or the container's role may be asked for, when there are no keys.
    pub uses_instance_role: bool,
    pub key: Option<Key>,
}

#[derive(Clone)]
pub struct Bucket {
    client: Arc<Client>,
    /// The path of this shard's archive below shard 0's. It is empty or ends with a slash.
    scope: Arc<str>,
    retry_for: Duration,
}

/// The connection to the store, which all shards' archives share.
struct Client {
    store: Box<dyn ObjectStore>,
    prefix: Path,
    url: String,
    folder: Option<PathBuf>,
    key: Option<Key>,
    /// Until the store has answered once, a refused connection is taken for a wrong address and is not retried.
    has_answered: AtomicBool,
    runtime: Handle,
    /// The runtime's thread ends when this is dropped.
    _running: oneshot::Sender<()>,
}

/// A request in flight, which is cancelled when dropped.
pub(crate) struct Pending<T>(JoinHandle<Result<T>>);

impl<T> Pending<T> {
    pub fn wait(mut self) -> Result<T> {
        futures_lite::future::block_on(&mut self.0).map_err(|_| Error::Cancelled)?
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// A read in flight. The thread that waits for it decrypts it, so that several reads are decrypted in parallel.
pub(crate) struct PendingRead {
    stored: Pending<Bytes>,
    bucket: Bucket,
    name: String,
    range: Option<Range<u64>>,
}

impl PendingRead {
    pub fn wait(self) -> Result<Bytes> {
        let (stored, bucket, name) = (self.stored.wait()?, self.bucket, &self.name);
        let mismatch = |problem| Error::Key(format!("{} {problem}", bucket.url_of(name)));
        let Some(key) = &bucket.client.key else {
            let is_at_start = self.range.is_none_or(|range| range.start == 0);
            return match is_at_start && key::is_encrypted(&stored) {
                true => Err(mismatch(
                    "is encrypted; give its key with --backup-key-file",
                )),
                false => Ok(stored),
            };
        };
        let contents = key.decrypt(&bucket.scoped(name), &stored, self.range.as_ref());
        contents.map(Bytes::from).map_err(|problem| match problem {
            Unreadable::NotEncrypted => mismatch(
                "is not encrypted, but --backup-key-file was given. Leave that out for this backup; to \
                 start encrypting, give the server a new, empty --backup",
            ),
            Unreadable::WrongKey => {
                mismatch("was encrypted with another key than the one in --backup-key-file")
            }
            Unreadable::NewerFormat(version) => {
                let object = bucket.url_of(name);
                Error::NewerFormat { object, version }
            }
            Unreadable::Damaged => bucket.damaged(name, "it is cut short, altered, or renamed"),
        })
    }
}

impl Client {
    /// Applies a timeout to `step`, except on a folder, where I/O cannot be cancelled.
    async fn within<T>(
        &self,
        limit: Duration,
        step: impl Future<Output = object_store::Result<T>>,
    ) -> object_store::Result<T> {
        if self.folder.is_some() {
            return step.await;
        }
        let outcome = tokio::time::timeout(limit, step).await;
        outcome.unwrap_or_else(|_| {
            let problem = format!("no reply for {} s", limit.as_secs());
            Err(object_store::Error::Generic {
                store: "S3",
                source: io::Error::new(io::ErrorKind::TimedOut, problem).into(),
            })
        })
    }

    async fn get(&self, path: &Path, range: Option<Range<u64>>) -> object_store::Result<Bytes> {
        let request = (self.store).get_opts(path, GetOptions::new().with_range(range));
        let reply = self.within(STALL_TIMEOUT, request).await?;
        if self.folder.is_some() {
            return reply.bytes().await;
        }
        let (mut pieces, mut body) = (Vec::new(), reply.into_stream());
        while let Some(piece) = self.within(STALL_TIMEOUT, body.try_next()).await? {
            pieces.push(piece);
        }
        Ok(pieces.concat().into())
    }
}

impl Bucket {
    /// Validates the location and starts the I/O thread, without making a request.
    pub fn open(location: &Location) -> Result<Self> {
        let text = location.url.trim();
        let invalid = || {
            let advice = "give s3://BUCKET/PREFIX or file:///ABSOLUTE/PATH";
            Error::Invalid(format!("that is not the URL of a backup; {advice}"))
        };
        let url = Url::parse(text).map_err(|_| invalid())?;
        let has_login = !url.username().is_empty() || url.password().is_some();
        if has_login || url.query().is_some() || url.fragment().is_some() {
            return Err(invalid());
        }
        let (store, prefix, folder): (Box<dyn ObjectStore>, _, _) = match url.scheme() {
            "file" => {
                let folder = url.to_file_path().map_err(|()| invalid())?;
                if let Some(file) = folder.ancestors().find(|path| path.is_file()) {
                    let file = file.display();
                    return Err(Error::Invalid(format!(
                        "{text} cannot be a backup's folder, since {file} is a file"
                    )));
                }
                let store = LocalFileSystem::new().with_fsync(true);
                let prefix = Path::from_absolute_path(&folder);
                (Box::new(store), prefix, Some(folder))
            }
            "s3" if url.port().is_none() => {
                let store = s3::connect(location, url.host_str().ok_or_else(invalid)?)?;
                (store, Path::from_url_path(url.path()), None)
            }
            _ => return Err(invalid()),
        };
        let prefix = prefix.map_err(|error| Error::Invalid(format!("{text}: {error}")))?;
        // The archive does not share the cluster's runtime. That one has a single thread, and signing, encrypting for
        // TLS or copying a segment of megabytes on it would delay Raft's heartbeats. A single node and a restore have
        // no cluster runtime at all.
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_keep_alive(IDLE_THREAD_LIFE)
            .build()
            .map_err(no_thread)?;
        let (handle, (running, stopped)) = (runtime.handle().clone(), oneshot::channel());
        thread::spawn("archive", move || _ = runtime.block_on(stopped)).map_err(no_thread)?;
        let client = Client {
            store,
            prefix,
            url: text.trim_end_matches('/').to_owned(),
            folder,
            key: location.key.clone(),
            has_answered: false.into(),
            runtime: handle,
            _running: running,
        };
        Ok(Self {
            client: Arc::new(client),
            scope: "".into(),
            retry_for: SHORT_RETRY,
        })
    }

    /// Retries reads for minutes after a transient failure. This is for commands, which nobody would start again.
    pub fn with_long_retries(self) -> Self {
        let retry_for = LONG_RETRY;
        Self { retry_for, ..self }
    }

    /// The archive of one shard of the cluster that has this `layout`.
    pub fn of_shard(&self, layout: u64, shard: u32) -> Self {
        let scope = match shard {
            0 => "".into(),
            _ => format!("{SHARDS}/{layout:016x}/{shard}/").into(),
        };
        Self {
            scope,
            ..self.clone()
        }
    }

    /// Whether there is any archive below this one.
    pub(crate) fn has_shards(&self) -> Result<bool> {
        self.any_in(SHARDS).map(|name| name.is_some())
    }

    /// Lists the layout ids of the clusters that have stored shards' archives below this one.
    pub(crate) fn layouts(&self) -> Result<Vec<u64>> {
        let names = self.folders_in(SHARDS)?.into_iter();
        let layouts = names.filter_map(|name| numbers_in(&format!("{SHARDS}/{name}")));
        Ok(layouts.map(|[layout]| layout).collect())
    }

    /// Lists the shards other than shard 0 that have an archive, in order.
    pub(crate) fn shards(&self, layout: u64) -> Result<Vec<u32>> {
        let names = self.folders_in(&format!("{SHARDS}/{layout:016x}"))?;
        let mut shards = Vec::from_iter(names.iter().filter_map(|name| name.parse().ok()));
        shards.sort_unstable();
        Ok(shards)
    }

    fn folders_in(&self, folder: &str) -> Result<Vec<String>> {
        let listing = self.request("list", folder, |client, prefix| async move {
            let listing = client.store.list_with_delimiter(Some(&prefix));
            client.within(STALL_TIMEOUT, listing).await
        });
        let folders = listing.wait()?.common_prefixes;
        let names = folders.iter().filter_map(Path::filename);
        Ok(names.map(str::to_owned).collect())
    }

    pub fn url(&self) -> String {
        self.url_of("").trim_end_matches('/').to_owned()
    }

    pub fn is_encrypted(&self) -> bool {
        self.client.key.is_some()
    }

    /// The names of the objects and folders at the top of a backup.
    pub const ENTRIES: [&str; 5] = [MARKER, SEGMENTS, MANIFESTS, PACKS, SHARDS];

    /// The archive's folder, or `None` if the archive is in S3.
    pub fn folder(&self) -> Option<&std::path::Path> {
        self.client.folder.as_deref()
    }

    pub(crate) fn is_folder(&self) -> bool {
        self.client.folder.is_some()
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.client.runtime
    }

    pub(crate) fn url_of(&self, name: &str) -> String {
        format!("{}/{}", self.client.url, self.scoped(name))
    }

    /// An object's name within the whole backup. Encryption binds the object to this name, which survives moving the
    /// backup.
    fn scoped(&self, name: &str) -> String {
        format!("{}{name}", self.scope)
    }

    /// The stored size of an object whose contents have `size` bytes.
    pub(crate) fn stored_size(&self, size: u64) -> u64 {
        if self.is_encrypted() {
            key::stored_size(size)
        } else {
            size
        }
    }

    pub(crate) fn damaged(&self, name: &str, problem: &str) -> Error {
        let (object, problem) = (self.url_of(name), problem.to_owned());
        Error::Damaged { object, problem }
    }

    fn path(&self, name: &str) -> Path {
        let name = self.scoped(name);
        let parts = name.split('/').map(Into::into);
        self.client.prefix.parts().chain(parts).collect()
    }

    /// Starts a request. Reads and listings are retried here; a failed write is left to the caller.
    fn request<T, F>(
        &self,
        action: &'static str,
        name: &str,
        attempt: impl Fn(Arc<Client>, Path) -> F + Send + 'static,
    ) -> Pending<T>
    where
        T: Send + 'static,
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let (client, path, object) = (self.client.clone(), self.path(name), self.url_of(name));
        let is_repeated = matches!(action, "read" | "list") && !self.is_folder();
        let (retry_for, began, mut pause) = (self.retry_for, clock::now(), FIRST_PAUSE);
        Pending(self.runtime().spawn(async move {
            loop {
                let outcome = attempt(client.clone(), path.clone()).await;
                let error = match outcome {
                    Ok(value) => {
                        client.has_answered.store(true, Relaxed);
                        return Ok(value);
                    }
                    Err(object_store::Error::NotFound { .. }) if action == "read" => {
                        return Err(Error::Missing(object));
                    }
                    Err(object_store::Error::AlreadyExists { .. }) => {
                        return Err(Error::Exists(object));
                    }
                    Err(error) => error,
                };
                let cause = Cause::of(&error);
                let error = Error::Unreachable {
                    action,
                    object: object.clone(),
                    problem: failure::describe(&error),
                    cause,
                };
                let may_pass = cause == Cause::Transient
                    || cause == Cause::NoConnection && client.has_answered.load(Relaxed);
                if !is_repeated || !may_pass || clock::since(began) >= retry_for {
                    return Err(error);
                }
                if retry_for == LONG_RETRY {
                    tracing::warn!("{error}; trying again");
                }
                tokio::time::sleep(pause).await;
                pause = LONGEST_PAUSE.min(2 * pause);
            }
        }))
    }

    fn get_stored(&self, name: &str, range: Option<Range<u64>>) -> Pending<Bytes> {
        self.request("read", name, move |client, path| {
            let range = range.clone();
            async move { client.get(&path, range).await }
        })
    }

    /// A `range` that passes the object's end gives what there is.
    pub(crate) fn get(&self, name: &str, range: Option<Range<u64>>) -> PendingRead {
        let stored = match &range {
            Some(range) if self.is_encrypted() => Some(key::stored_range(range)),
            range => range.clone(),
        };
        PendingRead {
            stored: self.get_stored(name, stored),
            bucket: self.clone(),
            name: name.to_owned(),
            range,
        }
    }

    /// Fails with [`Error::Missing`] unless the object is there.
    pub(crate) fn probe(&self, name: &str) -> Result<()> {
        self.get_stored(name, Some(0..1)).wait().map(drop)
    }

    /// Fails with [`Error::Exists`] rather than overwrite (invariant 1).
    pub(crate) fn create(&self, name: &str, bytes: Bytes) -> Pending<()> {
        self.put(name, bytes, PutMode::Create)
    }

    /// Writes unconditionally, so that a retry succeeds. Use this only for a name that no other server can have chosen.
    pub(crate) fn put_unique(&self, name: &str, bytes: Bytes) -> Pending<()> {
        self.put(name, bytes, PutMode::Overwrite)
    }

    fn put(&self, name: &str, bytes: Bytes, mode: PutMode) -> Pending<()> {
        let bytes = match &self.client.key {
            Some(key) => key.encrypt(&self.scoped(name), &bytes).into(),
            None => bytes,
        };
        let limit = 2 * STALL_TIMEOUT + Duration::from_secs((bytes.len() / SLOWEST_UPLOAD) as u64);
        self.request("write", name, move |client, path| {
            let (bytes, mode) = (bytes.clone(), mode.clone());
            async move {
                let request = client.store.put_opts(&path, bytes.into(), mode.into());
                client.within(limit, request).await.map(drop)
            }
        })
    }

    /// The name of one of the objects in `folder`, without listing them all.
    pub(crate) fn any_in(&self, folder: &str) -> Result<Option<String>> {
        let first = self.request("list", folder, |client, prefix| async move {
            let mut objects = client.store.list(Some(&prefix));
            client.within(STALL_TIMEOUT, objects.try_next()).await
        });
        let first = first.wait()?;
        Ok(first.and_then(|object| Some(format!("{folder}/{}", object.location.filename()?))))
    }

    /// The names in `folder` that sort after `after`, in order, each with its object's stored size.
    pub(crate) fn list(&self, folder: &str, after: Option<&str>) -> Result<Vec<(String, u64)>> {
        let (after, folder_name) = (after.map(|name| self.path(name)), folder.to_owned());
        let listing = self.request("list", folder, move |client, prefix| {
            let (after, folder_name) = (after.clone(), folder_name.clone());
            async move {
                let mut objects = match &after {
                    Some(after) => client.store.list_with_offset(Some(&prefix), after),
                    None => client.store.list(Some(&prefix)),
                };
                let (depth, mut names) = (prefix.parts().count() + 1, Vec::new());
                while let Some(object) = client.within(STALL_TIMEOUT, objects.try_next()).await? {
                    let name = object.location.filename();
                    let name = name.filter(|_| object.location.parts().count() == depth);
                    names.extend(name.map(|name| (format!("{folder_name}/{name}"), object.size)));
                }
                names.sort_unstable();
                Ok(names)
            }
        });
        listing.wait()
    }

    /// Deletes objects, and ignores those that no longer exist.
    pub(crate) fn delete(&self, folder: &str, names: impl Iterator<Item = String>) -> Result<()> {
        let paths = Vec::from_iter(names.map(|name| self.path(&name)));
        let deletion = self.request("delete from", folder, move |client, _| {
            let paths = stream::iter(paths.clone()).map(Ok).boxed();
            async move {
                let mut outcomes = client.store.delete_stream(paths);
                while let Some(outcome) = outcomes.next().await {
                    if !matches!(outcome, Err(object_store::Error::NotFound { .. })) {
                        outcome?;
                    }
                }
                Ok(())
            }
        });
        deletion.wait()
    }

    /// Opens shard 0's folder so that it can be locked. Returns `None` for other shards and for S3.
    pub(crate) fn open_folder(&self) -> Option<File> {
        let folder = (self.client.folder.as_ref()).filter(|_| self.scope.is_empty())?;
        fs::create_dir_all(folder)
            .and_then(|()| File::open(folder))
            .ok()
    }
}
