//! The flags that say where a backup is, and how it is kept.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use dolerite_archive::{Bucket, Error, Key, Location, Options};
use dolerite_node::BackupConfig;

use crate::exit::mistake;
use crate::limits::{MAX_SIZE, size, time};

#[derive(clap::Args)]
pub struct S3Arguments {
    /// The key that the backup is encrypted with. Make one with `openssl rand -hex 32`, and keep a copy elsewhere.
    #[arg(long, env = "DOLERITE_BACKUP_KEY_FILE", value_name = "FILE")]
    backup_key_file: Option<PathBuf>,
    /// For a service other than Amazon's [default: AWS_ENDPOINT_URL]
    #[arg(long, env = "DOLERITE_S3_ENDPOINT", value_name = "URL")]
    s3_endpoint: Option<String>,
    /// The bucket's region [default: AWS_REGION, or us-east-1]
    #[arg(long, env = "DOLERITE_S3_REGION", value_name = "NAME")]
    s3_region: Option<String>,
    /// The id of the key [default: AWS_ACCESS_KEY_ID]
    #[arg(long, env = "DOLERITE_S3_ACCESS_KEY_ID", value_name = "ID")]
    s3_access_key_id: Option<String>,
    /// Other users of this machine can see a flag, but not the environment [default: AWS_SECRET_ACCESS_KEY]
    #[arg(
        long,
        env = "DOLERITE_S3_SECRET_ACCESS_KEY",
        value_name = "KEY",
        hide_env_values = true
    )]
    s3_secret_access_key: Option<String>,
    /// Without keys, use the role of this machine, container or pod.
    #[arg(long, env = "DOLERITE_S3_INSTANCE_ROLE", value_parser = BoolishValueParser::new())]
    s3_instance_role: bool,
}

impl S3Arguments {
    /// Opens the backup at `url` for a command that reads it, and checks the encryption key.
    pub fn open(&self, url: &str) -> Result<Bucket> {
        let bucket = self.locate(url).map_err(mistake)?.with_long_retries();
        match dolerite_archive::check_key(&bucket) {
            Err(error @ Error::Key(_)) => Err(mistake(error)),
            checked => Ok(checked.map(|()| bucket)?),
        }
    }

    fn locate(&self, url: &str) -> Result<Bucket> {
        Ok(Bucket::open(&Location {
            key: self.backup_key_file.as_deref().map(Key::read).transpose()?,
            url: url.to_owned(),
            endpoint: self.s3_endpoint.clone(),
            region: self.s3_region.clone(),
            access_key_id: self.s3_access_key_id.clone(),
            secret_access_key: self.s3_secret_access_key.clone(),
            uses_instance_role: self.s3_instance_role,
        })?)
    }
}

#[derive(clap::Args)]
pub struct BackupArguments {
    /// Keep every commit in s3://BUCKET/PREFIX or file:///PATH. Time travel needs it too.
    #[arg(long, env = "DOLERITE_BACKUP", value_name = "URL")]
    backup: Option<String>,
    /// How far back every moment can be restored.
    #[arg(long, env = "DOLERITE_BACKUP_RETENTION", value_name = "TIME", value_parser = period,
          default_value_t = Options::default().retention.into())]
    backup_retention: humantime::Duration,
    /// How often new commits are shipped. Each time is one request.
    #[arg(long, env = "DOLERITE_BACKUP_INTERVAL", value_name = "TIME", value_parser = time,
          default_value_t = Options::default().interval.into())]
    backup_interval: humantime::Duration,
    /// How often the databases are copied whole, while there are writes.
    #[arg(long, env = "DOLERITE_BACKUP_SNAPSHOT_INTERVAL", value_name = "TIME", value_parser = period,
          default_value_t = Options::default().snapshot_interval.into())]
    backup_snapshot_interval: humantime::Duration,
    /// The log that is kept while it cannot be shipped. Past it, the backup gets a gap.
    #[arg(long, env = "DOLERITE_MAX_BACKUP_BACKLOG", value_name = "SIZE", value_parser = size(MAX_SIZE),
          default_value_t = ByteSize(Options::default().max_backlog))]
    max_backup_backlog: ByteSize,
    /// Disk for the past states that AS OF reads.
    #[arg(long, env = "DOLERITE_HISTORY_CACHE_SIZE", value_name = "SIZE", value_parser = size(MAX_SIZE),
          default_value_t = ByteSize(Options::default().cache_size))]
    history_cache_size: ByteSize,
    /// Start a new timeline in a backup that is another server's, such as the one that this folder was restored
    /// from. That server stops backing up. The flag acts once, and again only after a start without it.
    #[arg(long, env = "DOLERITE_BACKUP_TAKE_OVER", value_parser = BoolishValueParser::new(), requires = "backup")]
    backup_take_over: bool,
    #[command(flatten)]
    s3: S3Arguments,
}

fn period(text: &str) -> Result<humantime::Duration, String> {
    let period = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if period < Duration::from_millis(100) {
        return Err("give a time of at least 100ms, such as 30days".to_owned());
    }
    Ok(period.into())
}

impl BackupArguments {
    /// Builds the backup's configuration, and checks that a server on the folder `data` can use the store.
    pub fn to_config(&self, data: &Path) -> Result<Option<BackupConfig>> {
        let Some(url) = &self.backup else {
            let problem = "--backup-key-file encrypts a backup, but there is no --backup";
            return match self.s3.backup_key_file {
                Some(_) => Err(mistake(anyhow!(problem))),
                None => Ok(None),
            };
        };
        let bucket = self.s3.locate(url).map_err(mistake)?;
        dolerite_archive::check_before_serving(&bucket, data).map_err(mistake)?;
        Ok(Some(BackupConfig {
            bucket,
            options: Options {
                interval: *self.backup_interval,
                snapshot_interval: *self.backup_snapshot_interval,
                retention: *self.backup_retention,
                max_backlog: self.max_backup_backlog.0,
                takes_over: self.backup_take_over,
                cache_size: self.history_cache_size.0,
            },
        }))
    }
}
