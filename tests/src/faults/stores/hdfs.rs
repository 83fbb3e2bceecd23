//! HDFS.

use albireo_core::{Destination, SinkSettings};
use async_trait::async_trait;

use super::{Account, FaultStore, Login, SERIAL_ATTR, extract_serials};
use crate::{
    Record,
    stores::hdfs::{self, Hdfs},
    stub,
};

fn build_webhdfs_url(settings: &SinkSettings, path: &str, operation: &str) -> String {
    format!("http://{}/webhdfs/v1{path}?user.name={}&op={operation}", settings.address, hdfs::SUPERUSER)
}

#[async_trait]
impl FaultStore for Hdfs {
    const SERVER: Option<(&str, u16)> = Some(("hdfs", 19870));
    const COMMIT_PATTERN: &str = SERIAL_ATTR;
    /// The NameNode and the DataNode.
    const PORT_OFFSETS: &[u16] = &[0, 1];

    async fn read_serials(&self, settings: &SinkSettings, destination: &Destination) -> Vec<String> {
        let get = async |url: &str| stub::build_client().get(url).send().await.unwrap();
        let redirect = get(&build_webhdfs_url(settings, &hdfs::get_file_path(destination), "OPEN")).await;
        let Some(data_node) = redirect.headers().get("location") else { return Vec::new() };
        extract_serials(get(data_node.to_str().unwrap()).await.text().await.unwrap().lines().map(Record::from_json))
    }

    async fn delete_destination(&self, settings: &SinkSettings, destination: &Destination, whole_namespace: bool) {
        let path =
            if whole_namespace { format!("/user/{}", destination.namespace) } else { hdfs::get_file_path(destination) };
        let delete = stub::build_client().delete(build_webhdfs_url(settings, &path, "DELETE&recursive=true"));
        delete.send().await.unwrap().error_for_status().unwrap();
    }

    async fn create_account(&self, account: &Account, _: &str) -> Login {
        self.set_access(account, true).await;
        format!("webhdfs://{}@{}", account.user, account.admin.address).into()
    }

    /// HDFS has no passwords, so access is controlled by the user's entry in the ACL of `/user`.
    async fn set_access(&self, Account { admin, user, .. }: &Account, has_access: bool) {
        let permissions = if has_access { "rwx" } else { "---" };
        for operation in ["MKDIRS", &format!("MODIFYACLENTRIES&aclspec=user:{user}:{permissions}")] {
            stub::build_client()
                .put(build_webhdfs_url(admin, "/user", operation))
                .send()
                .await
                .unwrap()
                .error_for_status()
                .unwrap();
        }
    }
}
