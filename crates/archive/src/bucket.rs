//! The bucket or folder that holds an archive, behind blocking calls.

use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_lite::{StreamExt, stream};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{GetOptions, ObjectStore, PutMode, RetryConfig};
use tokio::runtime::{Builder, Handle};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use url::Url;

use crate::error::no_thread;
use crate::{Error, Result};

const SHARDS: &str = "shards";
const REQUEST_TIMEOUT: &str = "120s";
/// For one request. Whoever ships goes on trying after these.
const RETRIES: usize = 3;
const RETRY_TIMEOUT: Duration = Duration::from_secs(20);
/// The threads that work on a folder take turns, so with Tokio's ten seconds a trickle of requests would keep all
/// that one burst has started, and their memory.
const IDLE_THREAD_LIFE: Duration = Duration::from_millis(100);

/// What is not given here is taken from the usual `AWS_` environment variables.
#[derive(Clone, Default)]
pub struct Location {
    pub url: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key_id: Option<String>,
    pub secret_access_key: Option<String>,
    /// Whether the machine's or the container's role may be asked for, when there are no keys.
    pub uses_instance_role: bool,
}

#[derive(Clone)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: Path,
    url: Arc<str>,
    folder: Option<PathBuf>,
    runtime: Handle,
    /// The runtime's thread ends when the last of these is dropped.
    _running: Arc<oneshot::Sender<()>>,
}

/// A request that is on its way. Dropping it cancels it.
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

impl Bucket {
    /// Makes no request.
    pub fn open(location: &Location) -> Result<Self> {
        let text = location.url.trim();
        let invalid = || {
            let advice = "give s3://BUCKET/PREFIX or file:///ABSOLUTE/PATH";
            Error::Invalid(format!("that is not the URL of a backup; {advice}"))
        };
        let url = Url::parse(text).map_err(|_| invalid())?;
        if url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return Err(invalid());
        }
        let (store, prefix, folder): (Arc<dyn ObjectStore>, _, _) = match url.scheme() {
            "file" => {
                let folder = url.to_file_path().map_err(|()| invalid())?;
                let store = LocalFileSystem::new().with_fsync(true);
                (
                    Arc::new(store),
                    Path::from_absolute_path(&folder),
                    Some(folder),
                )
            }
            "s3" if url.port().is_none() => {
                let store = s3(location, url.host_str().ok_or_else(invalid)?)?;
                (store, Path::from_url_path(url.path()), None)
            }
            _ => return Err(invalid()),
        };
        let prefix = prefix.map_err(|error| Error::Invalid(format!("{text}: {error}")))?;
        let runtime = Builder::new_current_thread()
            .enable_all()
            .thread_keep_alive(IDLE_THREAD_LIFE)
            .build()
            .map_err(no_thread)?;
        let (handle, (running, stopped)) = (runtime.handle().clone(), oneshot::channel());
        let thread = std::thread::Builder::new().name("archive".to_owned());
        (thread.spawn(move || runtime.block_on(stopped))).map_err(no_thread)?;
        Ok(Self {
            store,
            prefix,
            url: text.trim_end_matches('/').into(),
            folder,
            runtime: handle,
            _running: Arc::new(running),
        })
    }

    /// The archive of one shard of the cluster that has this `layout`, if this is shard 0's.
    pub fn of_shard(&self, layout: u64, shard: u32) -> Self {
        if shard == 0 {
            return self.clone();
        }
        let name = format!("{SHARDS}/{layout:016x}/{shard}");
        Self {
            prefix: self.path(&name),
            url: self.url_of(&name).into(),
            folder: None,
            ..self.clone()
        }
    }

    /// Whether there is any archive below this one.
    pub(crate) fn has_shards(&self) -> Result<bool> {
        let (store, prefix) = (self.store.clone(), self.path(SHARDS));
        let first = async move { Ok(store.list(Some(&prefix)).try_next().await?.is_some()) };
        self.request("list", SHARDS, first).wait()
    }

    /// The shards but the first that have an archive.
    pub(crate) fn shards(&self, layout: u64) -> Result<Vec<u32>> {
        let folder = format!("{SHARDS}/{layout:016x}");
        let (store, prefix) = (self.store.clone(), self.path(&folder));
        let listing = async move { store.list_with_delimiter(Some(&prefix)).await };
        let folders = self
            .request("list", &folder, listing)
            .wait()?
            .common_prefixes;
        Ok(folders
            .iter()
            .filter_map(|one| one.filename()?.parse().ok())
            .collect())
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    pub(crate) fn runtime(&self) -> &Handle {
        &self.runtime
    }

    pub(crate) fn url_of(&self, name: &str) -> String {
        format!("{}/{name}", self.url)
    }

    pub(crate) fn damaged(&self, name: &str, problem: &str) -> Error {
        let (object, problem) = (self.url_of(name), problem.to_owned());
        Error::Damaged { object, problem }
    }

    fn path(&self, name: &str) -> Path {
        self.prefix
            .parts()
            .chain(name.split('/').map(Into::into))
            .collect()
    }

    fn request<T: Send + 'static>(
        &self,
        action: &'static str,
        name: &str,
        request: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> Pending<T> {
        let object = self.url_of(name);
        Pending(self.runtime.spawn(async move {
            request.await.map_err(|cause| match cause {
                object_store::Error::NotFound { .. } if action == "read" => Error::Missing(object),
                object_store::Error::AlreadyExists { .. } => Error::Exists(object),
                cause => Error::Unreachable {
                    action,
                    object,
                    cause: crate::error::without_echo(&cause),
                },
            })
        }))
    }

    pub(crate) fn get(&self, name: &str, range: Option<Range<u64>>) -> Pending<Bytes> {
        let (store, path) = (self.store.clone(), self.path(name));
        let options = GetOptions::new().with_range(range);
        self.request("read", name, async move {
            store.get_opts(&path, options).await?.bytes().await
        })
    }

    /// Fails with [`Error::Exists`] rather than overwrite (invariant 1).
    pub(crate) fn create(&self, name: &str, bytes: Bytes) -> Pending<()> {
        self.put(name, bytes, PutMode::Create)
    }

    /// For a name that nobody else can have chosen, so that a request which is repeated does no harm.
    pub(crate) fn put_own(&self, name: &str, bytes: Bytes) -> Pending<()> {
        self.put(name, bytes, PutMode::Overwrite)
    }

    fn put(&self, name: &str, bytes: Bytes, mode: PutMode) -> Pending<()> {
        let (store, path) = (self.store.clone(), self.path(name));
        self.request("write", name, async move {
            store
                .put_opts(&path, bytes.into(), mode.into())
                .await
                .map(drop)
        })
    }

    /// The names in `folder` that sort after `after`, in order, each with its object's size.
    pub(crate) fn list(&self, folder: &str, after: Option<&str>) -> Result<Vec<(String, u64)>> {
        let (store, prefix) = (self.store.clone(), self.path(folder));
        let after = after.map(|name| self.path(name));
        let folder_name = folder.to_owned();
        let listing = self.request("list", folder, async move {
            let mut objects = match &after {
                Some(after) => store.list_with_offset(Some(&prefix), after),
                None => store.list(Some(&prefix)),
            };
            let (depth, mut names) = (prefix.parts().count() + 1, Vec::new());
            while let Some(object) = objects.try_next().await? {
                let name = object.location.filename();
                let name = name.filter(|_| object.location.parts().count() == depth);
                names.extend(name.map(|name| (format!("{folder_name}/{name}"), object.size)));
            }
            names.sort_unstable();
            Ok(names)
        });
        listing.wait()
    }

    /// An object that is gone already is no error.
    pub(crate) fn delete(&self, folder: &str, names: impl Iterator<Item = String>) -> Result<()> {
        let paths: Vec<_> = names.map(|name| Ok(self.path(&name))).collect();
        let store = self.store.clone();
        let deletion = self.request("delete from", folder, async move {
            let mut outcomes = store.delete_stream(stream::iter(paths).boxed());
            while let Some(outcome) = outcomes.next().await {
                if !matches!(outcome, Err(object_store::Error::NotFound { .. })) {
                    outcome?;
                }
            }
            Ok(())
        });
        deletion.wait()
    }

    /// The archive's folder, opened so that it can be locked. A bucket has nothing of the kind.
    pub(crate) fn open_folder(&self) -> Option<File> {
        let folder = self.folder.as_ref()?;
        fs::create_dir_all(folder)
            .and_then(|()| File::open(folder))
            .ok()
    }
}

fn s3(location: &Location, bucket: &str) -> Result<Arc<dyn ObjectStore>> {
    let mut builder = AmazonS3Builder::from_env().with_bucket_name(bucket);
    for (key, value) in [
        (Key::S3Endpoint, &location.endpoint),
        (Key::Region, &location.region),
        (Key::AccessKeyId, &location.access_key_id),
        (Key::SecretAccessKey, &location.secret_access_key),
    ] {
        if let Some(value) = value {
            builder = builder.with_config(key, value.trim());
        }
    }
    let value = |key| {
        builder
            .get_config_value(&key)
            .filter(|value| !value.is_empty())
    };
    // Left to itself, the client would ask the cloud's metadata service.
    let has_keys = value(Key::AccessKeyId)
        .and(value(Key::SecretAccessKey))
        .is_some();
    if !has_keys && !location.uses_instance_role {
        return Err(Error::Invalid(format!(
            "there are no credentials for s3://{bucket}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
             or pass --s3-instance-role to use this machine's role"
        )));
    }
    let endpoint = value(Key::S3Endpoint).or(value(Key::Endpoint));
    let scheme = |endpoint: &String| Url::parse(endpoint).map(|url| url.scheme().to_owned());
    let is_plain = match endpoint.as_ref().map(scheme) {
        None => false,
        Some(Ok(scheme)) if scheme == "http" || scheme == "https" => scheme == "http",
        Some(_) => {
            let message = "the S3 endpoint must be a URL that starts with https:// or http://";
            return Err(Error::Invalid(message.to_owned()));
        }
    };
    #[expect(deprecated, reason = "the server uses ring too")]
    let provider = rustls::crypto::ring::default_provider();
    // It fails only if there is one already.
    let _ = provider.install_default();
    let store = builder
        .with_allow_http(is_plain)
        .with_config(
            Key::Client(object_store::ClientConfigKey::Timeout),
            REQUEST_TIMEOUT,
        )
        .with_retry(RetryConfig {
            max_retries: RETRIES,
            retry_timeout: RETRY_TIMEOUT,
            ..RetryConfig::default()
        })
        .build();
    let invalid = |error| Error::Invalid(format!("cannot use s3://{bucket}: {error}"));
    Ok(Arc::new(store.map_err(invalid)?))
}
