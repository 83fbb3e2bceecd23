//! Runs every store under the faults that apply to it, in each deployment.

use albireo_tests::{
    faults::{
        deployment::{Deployment, Lambda, Serve},
        fault::Fault::{self, *},
        scenario::FaultScenario,
        select_by_length,
    },
    stores::{
        ckan::Ckan,
        dynamodb::DynamoDb,
        hdfs::Hdfs,
        kafka::Kafka,
        mongodb::{MongoDb, Sth},
        mysql::MySql,
        postgresql::PostgreSql,
        sqlite::Sqlite,
    },
};

const PROCESS_FAULTS: &[Fault] = &[Kill, Kill, Stop];
const NETWORK_FAULTS: &[Fault] = &[Disconnect, Stall];
const COMMIT_FAULTS: &[Fault] = &[LostReply, KillAfterCommit];
const DROP_FAULTS: &[Fault] = &[DropTable, DropNamespace];
const RESTART_FAULTS: &[Fault] = &[StoreRestart, StoreCrash];

const FUNCTIONS: [&str; 8] = ["mysql", "postgresql", "mongodb", "sth", "kafka", "hdfs", "ckan", "dynamodb"];

fn select_if_long(faults: &[Fault]) -> &[Fault] {
    select_by_length(&[], faults)
}

/// Each entry of `FUNCTIONS` uses ten ports, starting at `first_port`.
async fn run_scenario<D: Deployment>(store: &str, first_port: u16) {
    let index = FUNCTIONS
        .iter()
        .position(|known| *known == store)
        .unwrap_or_else(|| panic!("no fault scenario for store {store:?}"));
    let port = first_port + 10 * index as u16;
    let add_common_faults = |store_faults: &[&[Fault]]| {
        [&[PROCESS_FAULTS, NETWORK_FAULTS, COMMIT_FAULTS, &[RevokeAccess]], store_faults].concat().concat()
    };
    let database_faults = add_common_faults(&[DROP_FAULTS, &[StoreCrash], select_if_long(&[StoreRestart, Blackhole])]);
    match store {
        "mysql" => FaultScenario::<D, MySql>::run(port, &database_faults).await,
        "postgresql" => FaultScenario::<D, PostgreSql>::run(port, &database_faults).await,
        "mongodb" => FaultScenario::<D, MongoDb>::run(port, &database_faults).await,
        "sth" => FaultScenario::<D, Sth>::run(port, &database_faults).await,
        "kafka" => {
            FaultScenario::<D, Kafka>::run(
                port,
                &add_common_faults(&[&[DropTable], select_if_long(RESTART_FAULTS), select_if_long(&[Blackhole])]),
            )
            .await
        }
        "hdfs" => {
            FaultScenario::<D, Hdfs>::run(port, &add_common_faults(&[DROP_FAULTS, select_if_long(RESTART_FAULTS)]))
                .await
        }
        "ckan" => {
            FaultScenario::<D, Ckan>::run(port, &add_common_faults(&[DROP_FAULTS, select_if_long(RESTART_FAULTS)]))
                .await
        }
        _ => {
            FaultScenario::<D, DynamoDb>::run(port, &add_common_faults(&[&[DropTable], select_if_long(&[Blackhole])]))
                .await
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn sqlite() {
    FaultScenario::<Serve, Sqlite>::run(24600, &[PROCESS_FAULTS, PROCESS_FAULTS, PROCESS_FAULTS, DROP_FAULTS].concat())
        .await;
}

macro_rules! define_serve_tests {
    ($($store:ident: $ignore_reason:literal),+) => {$(
        #[tokio::test(flavor = "multi_thread")]
        #[ignore = $ignore_reason]
        async fn $store() {
            run_scenario::<Serve>(stringify!($store), 24610).await;
        }
    )+};
}

define_serve_tests!(
    mysql: "needs MySQL", postgresql: "needs PostgreSQL", mongodb: "needs MongoDB", sth: "needs MongoDB",
    kafka: "needs Kafka", hdfs: "needs HDFS", ckan: "needs CKAN", dynamodb: "needs MiniStack"
);

/// A superuser's access cannot be revoked, so the `hdfs` scenario has an ordinary user. Only this scenario changes the
/// owner of directories.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs HDFS"]
async fn hdfs_as_superuser() {
    FaultScenario::<Serve, Hdfs>::run(24880, &[Kill, Disconnect, KillAfterCommit, DropNamespace]).await;
}

/// Each store needs a deployment, so they run sequentially. `FAULTS_FUNCTIONS` overrides the comma-separated list.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MiniStack and the stores"]
async fn lambda() {
    let default_stores = select_by_length(&["postgresql", "mongodb"][..], &FUNCTIONS).join(",");
    for store in std::env::var("FAULTS_FUNCTIONS").unwrap_or(default_stores).split(',') {
        run_scenario::<Lambda>(store, 24800).await;
    }
}
