//! Builds an S3 client from flags and `AWS_` variables. Values are validated first, because the client panics at one
//! that cannot be put in a header or a URL.

use std::time::Duration;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use url::Url;

use super::Location;
use super::failure::describe;
use crate::{Error, Result};

const REQUEST_TIMEOUT: &str = "300s";
/// The client retries only briefly by itself. A longer outage is left to the caller.
const RETRIES: usize = 3;
const RETRY_TIMEOUT: Duration = Duration::from_secs(20);

/// Collects the settings, each with the name of its variable or flag. Flags override variables.
fn settings(location: &Location) -> Vec<(String, Setting, String)> {
    let variables = std::env::vars_os().filter_map(|(name, value)| {
        let name = name
            .into_string()
            .ok()
            .filter(|it| it.starts_with("AWS_"))?;
        let setting = name.to_ascii_lowercase().parse().ok()?;
        Some((name, setting, value.to_string_lossy().into_owned()))
    });
    let flags = [
        ("endpoint", Setting::S3Endpoint, &location.endpoint),
        ("region", Setting::Region, &location.region),
        (
            "access-key-id",
            Setting::AccessKeyId,
            &location.access_key_id,
        ),
        (
            "secret-access-key",
            Setting::SecretAccessKey,
            &location.secret_access_key,
        ),
    ];
    let flags = flags.into_iter().filter_map(|(name, setting, value)| {
        Some((format!("--s3-{name}"), setting, value.clone()?))
    });
    let mut all = Vec::new();
    for (name, setting, value) in variables.chain(flags) {
        if !value.trim().is_empty() {
            all.retain(|(_, earlier, _)| *earlier != setting);
            all.push((name, setting, value.trim().to_owned()));
        }
    }
    all
}

fn is_name(text: &str) -> bool {
    (text.bytes()).all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte))
}

/// Returns the value in the form that the client needs, or else a description of a valid one.
fn checked(setting: Setting, value: String) -> std::result::Result<String, &'static str> {
    match setting {
        Setting::Region | Setting::DefaultRegion if !is_name(&value) => {
            Err("a region such as eu-west-1, without quotes")
        }
        Setting::Endpoint | Setting::S3Endpoint => {
            let is_plain = |url: &Url| {
                let is_bare = url.query().is_none() && url.fragment().is_none();
                let has_login = !url.username().is_empty() || url.password().is_some();
                let has_host = url.domain().is_none_or(is_name);
                matches!(url.scheme(), "http" | "https") && has_host && is_bare && !has_login
            };
            let url = Url::parse(&value).ok().filter(is_plain);
            url.map(|url| url.as_str().trim_end_matches('/').to_owned())
                .ok_or("a URL that starts with https:// or http://, with no login or query")
        }
        // These values are never put in a header.
        Setting::SecretAccessKey
        | Setting::WebIdentityTokenFile
        | Setting::ContainerAuthorizationTokenFile
        | Setting::Client(ClientConfigKey::ProxyCaCertificate) => Ok(value),
        _ if value.bytes().all(|byte| matches!(byte, b' '..=b'~')) => Ok(value),
        _ => Err("one line of ASCII text"),
    }
}

pub(super) fn connect(location: &Location, bucket: &str) -> Result<Box<dyn ObjectStore>> {
    if !is_name(bucket) {
        let problem = format!("\"{bucket}\" is not the name of a bucket; give s3://BUCKET/PREFIX");
        return Err(Error::Invalid(problem));
    }
    let mut builder = AmazonS3Builder::new();
    for (name, setting, value) in settings(location) {
        // The value is not shown, since it may be a secret.
        let value = checked(setting, value);
        let value = value.map_err(|form| Error::Invalid(format!("{name} must be {form}")))?;
        builder = builder.with_config(setting, value);
    }
    let value = |setting| builder.get_config_value(&setting);
    // Left to itself, the client would ask the cloud's metadata service.
    let has_keys = (value(Setting::AccessKeyId).and(value(Setting::SecretAccessKey))).is_some();
    if !has_keys && !location.uses_instance_role {
        return Err(Error::Invalid(format!(
            "there are no credentials for s3://{bucket}; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
             or pass --s3-instance-role to use this machine's role"
        )));
    }
    let endpoint = value(Setting::S3Endpoint).or(value(Setting::Endpoint));
    let is_plain = endpoint.is_some_and(|endpoint| endpoint.starts_with("http:"));
    if is_plain && has_keys {
        // The client would fail without system certificates, although plain HTTP needs none.
        let setting = Setting::Client(ClientConfigKey::NoSystemCertificates);
        builder = builder.with_config(setting, "true");
    }
    #[expect(deprecated, reason = "the server uses ring too")]
    let provider = rustls::crypto::ring::default_provider();
    // Installing fails only if a provider is installed already.
    let _ = provider.install_default();
    let store = builder
        .with_bucket_name(bucket)
        .with_allow_http(is_plain)
        .with_config(Setting::Client(ClientConfigKey::Timeout), REQUEST_TIMEOUT)
        .with_retry(RetryConfig {
            max_retries: RETRIES,
            retry_timeout: RETRY_TIMEOUT,
            ..RetryConfig::default()
        })
        .build();
    let invalid = |error| Error::Invalid(format!("cannot use s3://{bucket}: {}", describe(&error)));
    Ok(Box::new(store.map_err(invalid)?))
}
