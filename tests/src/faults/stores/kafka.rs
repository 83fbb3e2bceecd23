//! Kafka.

use albireo_core::{Destination, SinkSettings};
use async_trait::async_trait;
use tokio::task::block_in_place;

use super::{Account, FaultStore, Login, SERIAL_ATTR, select_password};
use crate::{servers, stores::kafka::Kafka};

/// Relative to the broker's plaintext port.
const SASL_PORT_OFFSET: u16 = 2;

fn parse_port(settings: &SinkSettings) -> u16 {
    settings.address.rsplit_once(':').unwrap().1.parse().unwrap()
}

#[async_trait]
impl FaultStore for Kafka {
    const SERVER: Option<(&str, u16)> = Some(("kafka", 19092));
    const COMMIT_PATTERN: &str = SERIAL_ATTR;
    const PORT_OFFSETS: &[u16] = &[0, SASL_PORT_OFFSET];

    /// Disables compression, so that the proxy can recognise requests that contain events.
    fn build_url_for_port(&self, port: u16, tenant: &str) -> String {
        format!("kafka://127.0.0.1:{port}?tenant={tenant}&compression=none")
    }

    async fn delete_destination(&self, settings: &SinkSettings, destination: &Destination, _: bool) {
        Self::delete_topic(&settings.address, &destination.name).await;
    }

    async fn create_account(&self, account: &Account, url: &str) -> Login {
        self.set_access(account, true).await;
        let login = format!(
            "{}:{}@127.0.0.1:{}",
            account.user,
            select_password(true),
            parse_port(&account.admin) + SASL_PORT_OFFSET
        );
        format!("{}&sasl_mechanism=scram-sha-512&tls=false", url.replace(&account.admin.address, &login)).into()
    }

    async fn set_access(&self, Account { admin, user, .. }: &Account, has_access: bool) {
        let port = parse_port(admin).to_string();
        block_in_place(|| servers::run_script(&["kafka-password", user, select_password(has_access), "--port", &port]));
    }
}
