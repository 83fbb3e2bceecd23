//! The interface to a store's users and privileges.

use albireo_core::Destination;
use async_trait::async_trait;

use crate::{Result, Session};

/// The comment that identifies a user as managed by Albireo.
pub const USER_COMMENT: &str = "created by albireo grant";

/// Generates the statements that manage a tenant's user. User names, passwords and [`USER_COMMENT`] contain only
/// letters, digits, spaces and `_`, so they need no escaping.
#[async_trait]
pub trait UserAdmin: Send + Sync {
    fn get_max_name_length(&self) -> usize;

    /// Returns the comment of `user`, which may be empty, or `None` if the user does not exist.
    async fn fetch_user_comment(&self, session: &mut dyn Session, user: &str) -> Result<Option<String>>;

    /// Returns SQL that creates `user` with [`USER_COMMENT`] as its comment.
    fn build_create_user(&self, user: &str, password: &str) -> String;

    /// Fails if a user of the tenant at `tenant_root` could see another tenant's entity ids despite its privileges.
    async fn check_isolation(&self, tenant_root: &Destination) -> anyhow::Result<()>;

    /// Returns statements that set the privileges of `user` on the current and future tables of the tenant at
    /// `tenant_root` to read-write if `allow_write` is set, and to read-only otherwise. They run in the tenant's shard,
    /// to which `session` need not be connected.
    async fn build_grants(
        &self,
        session: &mut dyn Session,
        user: &str,
        tenant_root: &Destination,
        allow_write: bool,
    ) -> Result<Vec<String>>;
}
