//! Manages tenants' PostgreSQL roles.

use albireo_core::Destination;
use albireo_sql::{Dialect, Result, Session, Statement, USER_COMMENT, UserAdmin};
use async_trait::async_trait;

use crate::{
    database::{LIST_SCHEMAS_QUERY, PostgreSqlDatabase},
    dialect::PostgreSqlDialect,
    visibility,
};

#[async_trait]
impl UserAdmin for PostgreSqlDatabase {
    fn get_max_name_length(&self) -> usize {
        63
    }

    async fn fetch_user_comment(&self, session: &mut dyn Session, user: &str) -> Result<Option<String>> {
        let query = "SELECT shobj_description(oid, 'pg_authid') FROM pg_roles WHERE rolname = $1";
        Ok(session.fetch_all(Statement::with_parameters(query, [user])).await?.pop().map(|[comment]| comment))
    }

    fn build_create_user(&self, user: &str, password: &str) -> String {
        format!("CREATE ROLE {user} LOGIN PASSWORD '{password}'; COMMENT ON ROLE {user} IS '{USER_COMMENT}'")
    }

    async fn check_isolation(&self, tenant_root: &Destination) -> anyhow::Result<()> {
        visibility::check_isolation(self, self.data_model, tenant_root).await
    }

    async fn build_grants(
        &self,
        _session: &mut dyn Session,
        user: &str,
        tenant_root: &Destination,
        allow_write: bool,
    ) -> Result<Vec<String>> {
        let write_privileges = if allow_write {
            ("GRANT INSERT, UPDATE, DELETE", "TO")
        } else {
            ("REVOKE INSERT, UPDATE, DELETE", "FROM")
        };
        let privileges = [("GRANT SELECT", "TO"), write_privileges];
        let build_schema_grants = |schema: &str| {
            let table_grants = privileges
                .map(|(action, preposition)| format!("{action} ON ALL TABLES IN SCHEMA {schema} {preposition} {user}"));
            [format!("GRANT USAGE ON SCHEMA {schema} TO {user}")].into_iter().chain(table_grants)
        };
        let build_default_grants = |scope: &str| {
            privileges.map(|(action, preposition)| {
                format!("ALTER DEFAULT PRIVILEGES{scope} {action} ON TABLES {preposition} {user}")
            })
        };

        let mut statements = Vec::new();
        if let Some(database) = &tenant_root.container {
            let database = PostgreSqlDialect.quote_identifier(database);
            statements.push(format!("GRANT CONNECT ON DATABASE {database} TO {user}"));
        }
        if self.data_model.schema_per_path() {
            let grants = build_schema_grants("%1$I").collect::<Vec<_>>().join("; ");
            statements.extend([
                // Created first, so that the default privilege on schemas does not apply to it.
                "CREATE SCHEMA IF NOT EXISTS albireo".to_owned(),
                format!("ALTER DEFAULT PRIVILEGES GRANT USAGE ON SCHEMAS TO {user}"),
            ]);
            statements.extend(build_default_grants(""));
            statements.push(format!(
                "DO $$ DECLARE path_schema text; BEGIN FOR path_schema IN {LIST_SCHEMAS_QUERY} \
                 LOOP EXECUTE format('{grants}', path_schema); END LOOP; END $$"
            ));
        } else {
            let schema = PostgreSqlDialect.quote_identifier(&tenant_root.namespace);
            statements.push(format!("CREATE SCHEMA IF NOT EXISTS {schema}"));
            statements.extend(build_default_grants(&format!(" IN SCHEMA {schema}")));
            statements.extend(build_schema_grants(&schema));
        }
        Ok(statements)
    }
}
