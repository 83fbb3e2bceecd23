//! The S3 operations on a stack's bucket.

use std::sync::OnceLock;

use anyhow::Context;
use aws_config::SdkConfig;
use aws_sdk_s3::Client;

pub(crate) struct Bucket {
    name: String,
    sdk_config: SdkConfig,
    /// Created lazily, because most invocations do not use S3.
    client: OnceLock<Client>,
}

impl Bucket {
    pub fn new(sdk_config: &SdkConfig, name: &str) -> Self {
        Self { name: name.to_owned(), sdk_config: sdk_config.clone(), client: OnceLock::new() }
    }

    fn get_client(&self) -> &Client {
        self.client.get_or_init(|| Client::new(&self.sdk_config))
    }

    fn format_error(&self, operation: &str, key: &str) -> String {
        format!("cannot {operation} s3://{}/{key}", self.name)
    }

    pub async fn put(&self, key: &str, bytes: Vec<u8>) -> anyhow::Result<()> {
        let request = self.get_client().put_object().bucket(&self.name).key(key).body(bytes.into());
        request.send().await.map(drop).with_context(|| self.format_error("write", key))
    }

    pub async fn get(&self, key: &str) -> anyhow::Result<Option<String>> {
        let read = async {
            match self.get_client().get_object().bucket(&self.name).key(key).send().await {
                Err(error) if error.as_service_error().is_some_and(|error| error.is_no_such_key()) => anyhow::Ok(None),
                object => Ok(Some(String::from_utf8(object?.body.collect().await?.to_vec())?)),
            }
        };
        read.await.with_context(|| self.format_error("read", key))
    }

    /// Returns the ETag of the object at `key`, or `None` if it does not exist.
    pub async fn get_etag(&self, key: &str) -> anyhow::Result<Option<String>> {
        match self.get_client().head_object().bucket(&self.name).key(key).send().await {
            Err(error) if error.as_service_error().is_some_and(|error| error.is_not_found()) => Ok(None),
            object => Ok(object.with_context(|| self.format_error("read", key))?.e_tag),
        }
    }

    /// Deletes the object at `key`, unless `etag` is set and no longer matches. Returns whether the object is now
    /// absent.
    pub async fn delete(&self, key: &str, etag: Option<String>) -> anyhow::Result<bool> {
        let result = self.get_client().delete_object().bucket(&self.name).key(key).set_if_match(etag).send().await;
        match result.as_ref().err().and_then(|error| Some(error.raw_response()?.status().as_u16())) {
            Some(409 | 412) => Ok(false),
            Some(404) => Ok(true),
            _ => result.map(|_| true).with_context(|| self.format_error("delete", key)),
        }
    }

    /// Lists keys under `prefix` in order, until there are `max_count`. A page can be empty although more follow.
    pub async fn list_keys(&self, prefix: &str, max_count: usize) -> anyhow::Result<Vec<String>> {
        let request = self.get_client().list_objects_v2().bucket(&self.name).prefix(prefix);
        let (mut pages, mut keys) = (request.max_keys(max_count.min(1000) as i32).into_paginator().send(), Vec::new());
        while keys.len() < max_count
            && let Some(page) = pages.try_next().await.with_context(|| self.format_error("list", prefix))?
        {
            keys.extend(page.contents.into_iter().flatten().filter_map(|object| object.key));
        }
        Ok(keys)
    }
}
