//! SQLite, MySQL and PostgreSQL.

use albireo_core::{Destination, SinkSettings};
use async_trait::async_trait;

use super::{Account, FaultStore, select_password};
use crate::stores::{mysql::MySql, postgresql::PostgreSql, sql::Sql, sqlite::Sqlite};

async fn drop_table<S: Sql>(
    store: &S,
    settings: &SinkSettings,
    destination: &Destination,
    override_sql: Option<String>,
) {
    store
        .run(settings, destination, &override_sql.unwrap_or_else(|| format!("DROP TABLE {}", S::table(destination))))
        .await
        .unwrap();
}

#[async_trait]
impl FaultStore for Sqlite {
    const SERVER: Option<(&str, u16)> = None;

    async fn delete_destination(&self, settings: &SinkSettings, destination: &Destination, whole_namespace: bool) {
        if !whole_namespace {
            return drop_table(self, settings, destination, None).await;
        }
        for suffix in ["", "-wal", "-shm"] {
            _ = std::fs::remove_file(format!("{}/{}.db{suffix}", settings.address, destination.namespace));
        }
    }
}

#[async_trait]
impl FaultStore for MySql {
    const SERVER: Option<(&str, u16)> = Some(("mysql", 13306));

    async fn delete_destination(&self, settings: &SinkSettings, destination: &Destination, whole_namespace: bool) {
        drop_table(
            self,
            settings,
            destination,
            whole_namespace.then(|| format!("DROP DATABASE {}", destination.namespace)),
        )
        .await;
    }

    async fn set_access(&self, Account { admin, destination, user, .. }: &Account, has_access: bool) {
        let password = select_password(has_access);
        let sql = format!(
            "CREATE USER IF NOT EXISTS {user}; GRANT ALL ON *.* TO {user}; ALTER USER {user} IDENTIFIED BY '{password}'"
        );
        self.run(admin, destination, &sql).await.unwrap();
    }
}

#[async_trait]
impl FaultStore for PostgreSql {
    const SERVER: Option<(&str, u16)> = Some(("postgresql", 15432));

    async fn delete_destination(&self, settings: &SinkSettings, destination: &Destination, whole_namespace: bool) {
        drop_table(
            self,
            settings,
            destination,
            whole_namespace.then(|| format!("DROP SCHEMA {} CASCADE", destination.namespace)),
        )
        .await;
    }

    async fn set_access(&self, Account { admin, destination, user, .. }: &Account, has_access: bool) {
        let password = select_password(has_access);
        _ = self.run(admin, destination, &format!("CREATE USER {user} SUPERUSER")).await;
        self.run(admin, destination, &format!("ALTER USER {user} PASSWORD '{password}'")).await.unwrap();
    }
}
