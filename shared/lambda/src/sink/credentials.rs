//! Caches a sink's pipeline across invocations, and reopens it when its secret in Secrets Manager changes.

use std::{sync::Arc, time::Duration};

use albireo_core::{Registry, SinkSettings, pipeline::Pipeline};
use anyhow::{Context, anyhow};
use aws_config::SdkConfig;
use serde::Deserialize;
use tokio::{sync::Mutex, time::Instant};

/// How long a secret is cached while the store accepts it.
const SECRET_CACHE_TTL: Duration = Duration::from_secs(300);

pub(super) enum CredentialSource {
    Static(Arc<Pipeline>),
    Secret(Box<RotatingSecret>),
}

pub(super) struct RotatingSecret {
    settings: SinkSettings,
    registry: Registry,
    client: aws_sdk_secretsmanager::Client,
    secret_id: String,
    /// The pipeline, and when its secret was last fetched.
    cache: Mutex<Option<(Arc<Pipeline>, Instant)>>,
}

impl CredentialSource {
    /// The secret is first fetched with the first batch, so that a failed fetch is an outage and not a crash.
    pub fn new(
        settings: SinkSettings,
        registry: Registry,
        sdk_config: &SdkConfig,
        secret_id: Option<&String>,
    ) -> anyhow::Result<Self> {
        let Some(secret_id) = secret_id.cloned() else { return open_pipeline(settings, registry).map(Self::Static) };
        let client = aws_sdk_secretsmanager::Client::new(sdk_config);
        Ok(Self::Secret(Box::new(RotatingSecret { settings, registry, client, secret_id, cache: Mutex::default() })))
    }

    pub async fn get_pipeline(&self) -> anyhow::Result<Arc<Pipeline>> {
        match self {
            Self::Static(pipeline) => Ok(pipeline.clone()),
            Self::Secret(secret) => secret.get_pipeline().await,
        }
    }
}

impl RotatingSecret {
    async fn get_pipeline(&self) -> anyhow::Result<Arc<Pipeline>> {
        let mut cached = self.cache.lock().await;
        // An authentication failure is reported as an outage.
        if let Some((pipeline, fetch_time)) = &*cached
            && fetch_time.elapsed() < SECRET_CACHE_TTL
            && pipeline.outage().is_none()
        {
            return Ok(pipeline.clone());
        }
        let pipeline = match (self.fetch_settings().await, cached.as_ref().map(|(pipeline, _)| pipeline.clone())) {
            (Ok(settings), Some(cached_pipeline)) if has_same_credentials(&settings, cached_pipeline.settings()) => {
                cached_pipeline
            }
            (Ok(settings), _) => open_pipeline(settings, self.registry)?,
            (Err(error), Some(cached_pipeline)) => {
                tracing::warn!(error = format!("{error:#}"), "failed to refresh the secret; using the cached one");
                cached_pipeline
            }
            (Err(error), None) => return Err(error),
        };
        *cached = Some((pipeline.clone(), Instant::now()));
        Ok(pipeline)
    }

    async fn fetch_settings(&self) -> anyhow::Result<SinkSettings> {
        let fetch = async {
            let secret = self.client.get_secret_value().secret_id(&self.secret_id).send().await?;
            apply_secret(&self.settings, secret.secret_string().context("the secret is binary; expected text")?)
        };
        fetch.await.with_context(|| format!("cannot read the secret {}", self.secret_id))
    }
}

fn open_pipeline(settings: SinkSettings, registry: Registry) -> anyhow::Result<Arc<Pipeline>> {
    registry.open_pipeline(settings).map(Arc::new)
}

fn has_same_credentials(left: &SinkSettings, right: &SinkSettings) -> bool {
    (&left.user, left.password()) == (&right.user, right.password())
}

/// `secret` is a plain password, or JSON in the RDS format. A JSON `username` overrides the URL's, because rotation may
/// alternate between two users.
fn apply_secret(settings: &SinkSettings, secret: &str) -> anyhow::Result<SinkSettings> {
    #[derive(Deserialize)]
    struct SecretFields {
        username: Option<String>,
        password: String,
    }
    let fields = match serde_json::from_str(secret) {
        // The parser's message could quote the password.
        Ok(object @ serde_json::Value::Object(_)) => SecretFields::deserialize(object)
            .map_err(|_| anyhow!(r#"the secret is JSON but has no string field "password""#))?,
        _ => SecretFields { username: None, password: secret.to_owned() },
    };
    let mut settings = settings.clone();
    settings.user = fields.username.or(settings.user);
    settings.password = Some(fields.password.into());
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_credentials(secret: &str) -> anyhow::Result<String> {
        let settings = apply_secret(&albireo_core::testing::TEST_REGISTRY.parse_sink("test://root@db")?, secret)?;
        Ok(format!("{}/{}", settings.user.as_deref().unwrap(), settings.password().unwrap()))
    }

    #[test]
    fn a_secret_is_a_plain_password_or_rds_json() {
        assert_eq!(parse_credentials("12345").unwrap(), "root/12345");
        assert_eq!(parse_credentials("{not json").unwrap(), "root/{not json");
        assert_eq!(
            parse_credentials(r#"{"engine":"mysql","username":"clone","password":"p\"w"}"#).unwrap(),
            "clone/p\"w"
        );
        assert!(!format!("{:#}", parse_credentials(r#"{"password":987654}"#).unwrap_err()).contains("987654"));
    }
}
