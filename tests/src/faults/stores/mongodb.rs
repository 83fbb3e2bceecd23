//! MongoDB, and the STH aggregates stored in it.

use albireo_core::{Destination, SinkSettings};
use async_trait::async_trait;
use itertools::Itertools;
use mongodb::bson::doc;
use serde_json::{Map, Value};

use super::{Account, FaultStore, SERIAL_ATTR, select_password};
use crate::{
    Record,
    stores::mongodb::{MongoDb, Sth, connect, get_collection},
    suite::TestStore,
};

async fn connect_as_root(settings: &SinkSettings) -> mongodb::Client {
    connect(&format!("mongodb://root:secret@{}", settings.address)).await
}

#[async_trait]
impl FaultStore for MongoDb {
    const SERVER: Option<(&str, u16)> = Some(("mongodb", 17017));
    const COMMIT_PATTERN: &str = SERIAL_ATTR;

    async fn delete_destination(&self, settings: &SinkSettings, destination: &Destination, whole_namespace: bool) {
        let client = connect_as_root(settings).await;
        if whole_namespace {
            client.database(&destination.namespace).drop().await
        } else {
            get_collection(&client, destination).drop().await
        }
        .unwrap();
    }

    async fn set_access(&self, Account { admin, user, .. }: &Account, has_access: bool) {
        let (admin, password) = (connect_as_root(admin).await.database("admin"), select_password(has_access));
        _ = admin.run_command(doc! { "createUser": user, "pwd": password, "roles": ["root"] }).await;
        admin.run_command(doc! { "updateUser": user, "pwd": password }).await.unwrap();
    }
}

#[async_trait]
impl FaultStore for Sth {
    const SERVER: Option<(&str, u16)> = MongoDb::SERVER;
    const COMMIT_PATTERN: &str = "occur";

    /// Repeats each serial by its occurrence count, which must be equal at every resolution.
    async fn read_serials(&self, settings: &SinkSettings, destination: &Destination) -> Vec<String> {
        let expand_counts = |point: Record| {
            let (occur, resolution) = (point.get_text("occur"), point.get_text("resolution"));
            let counts = serde_json::from_str::<Map<String, Value>>(&occur).unwrap().into_iter();
            counts.flat_map(move |(text, count)| vec![(resolution.clone(), text); count.as_f64().unwrap() as usize])
        };
        let resolutions =
            self.read(settings, destination).await.into_iter().flat_map(expand_counts).sorted().into_group_map();
        assert!(resolutions.values().all_equal(), "the resolutions of {destination} disagree");
        resolutions.into_values().next().unwrap_or_default()
    }

    async fn delete_destination(&self, settings: &SinkSettings, destination: &Destination, whole_namespace: bool) {
        MongoDb.delete_destination(settings, destination, whole_namespace).await;
    }

    async fn set_access(&self, account: &Account, has_access: bool) {
        MongoDb.set_access(account, has_access).await;
    }
}
