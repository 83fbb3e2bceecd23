//! Reproduces deterministically a lease state that an HDFS crash leaves only occasionally.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use albireo_core::pipeline::EventStatus;
use albireo_tests::{
    PipelineHarness,
    faults::load_generator::build_notification,
    stores::hdfs::{Hdfs, NAME_NODE},
    stub::{Stub, build_response, forward_request},
    suite::SinkFixture,
};

#[tokio::test]
#[ignore = "needs HDFS"]
async fn append_recovers_the_lease_of_an_unreadable_file() {
    const UNREADABLE_BLOCK_ERROR: &str = r#"{"RemoteException":{"exception":"CannotObtainBlockLengthException"}}"#;
    let fixture = SinkFixture::<Hdfs>::new("");
    fixture.store([build_notification("", [0], 1, None)]).await;
    let recovered = AtomicBool::new(false);
    let name_node = Stub::start(move |request| {
        let has_operation = |operation| request.uri().query().unwrap().contains(operation);
        let is_rejected = !recovered.fetch_or(has_operation("op=APPEND"), SeqCst) && has_operation("op=OPEN");
        async move {
            if is_rejected {
                build_response(403, UNREADABLE_BLOCK_ERROR)
            } else {
                forward_request(request, NAME_NODE).await
            }
        }
    })
    .await;
    let events = fixture.accept([build_notification("", [1], 1, None)]);
    let statuses =
        PipelineHarness::new(&format!("webhdfs://hdfs@{}", name_node.address)).deliver_once(&events, 0).await;
    assert_eq!(statuses, [EventStatus::Stored]);
    assert_eq!(fixture.read(&events).await.len(), 2);
}
