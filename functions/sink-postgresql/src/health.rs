//! Verifies, without writing, that the server accepts the sink's writes.

use albireo_sql::{ErrorKind, Result, Session};
use anyhow::anyhow;

const MIN_MAJOR_VERSION: u32 = 10;

/// Each requirement is an SQL condition, and the error message if it is false.
const SERVER_REQUIREMENTS: [(&str, &str); 1] = [(
    "current_setting('transaction_read_only') = 'off'",
    "the server is read-only: it is a standby, or default_transaction_read_only is on",
)];
const SHARED_DATABASE_REQUIREMENTS: [(&str, &str); 3] = [
    ("current_setting('server_encoding') IN ('UTF8', 'SQL_ASCII')", "the database's encoding must be UTF8"),
    ("has_database_privilege(current_database(), 'CREATE')", "the user lacks CREATE on the database"),
    (
        "NOT EXISTS (SELECT FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace \
         WHERE nspname = 'albireo' AND relname = 'destinations' \
         AND NOT (has_schema_privilege(relnamespace, 'USAGE') AND has_table_privilege(pg_class.oid, 'INSERT')))",
        "the user cannot write to the schema albireo, which another role created",
    ),
];
const DATABASE_PER_TENANT_REQUIREMENTS: [(&str, &str); 1] = [(
    "(SELECT rolsuper OR rolcreatedb FROM pg_roles WHERE rolname = current_user) OR EXISTS \
     (SELECT FROM pg_database WHERE datname <> current_database() AND has_database_privilege(oid, 'CREATE'))",
    "the user lacks CREATEDB, and has CREATE on no tenant's database",
)];

/// Returns the server's product name and version.
pub async fn check_server(session: &mut dyn Session, database_per_tenant: bool) -> Result<String> {
    let version = session.fetch_all::<1>("SHOW server_version").await?.as_flattened().concat();
    let version_condition = format!("current_setting('server_version_num')::int >= {MIN_MAJOR_VERSION}0000");
    let version_message = format!("the sink needs version {MIN_MAJOR_VERSION} or later");
    let mut requirements = vec![(version_condition.as_str(), version_message.as_str())];
    requirements.extend(SERVER_REQUIREMENTS);
    match database_per_tenant {
        true => requirements.extend(DATABASE_PER_TENANT_REQUIREMENTS),
        false => requirements.extend(SHARED_DATABASE_REQUIREMENTS),
    }
    for (condition, message) in requirements {
        if session.fetch_all::<1>(format!("SELECT 'met'::text WHERE {condition}")).await?.is_empty() {
            return Err(ErrorKind::Unavailable.with_cause(anyhow!("PostgreSQL {version}: {message}")));
        }
    }
    Ok(format!("PostgreSQL {version}"))
}
