//! Paginated listings that S3 may return but the emulator never does.

use albireo_aws::StackClient;
use albireo_core::Event;
use albireo_tests::{
    PipelineHarness, TestNotification,
    aws::build_sdk_config,
    stub::{Stub, build_response},
};

#[tokio::test]
async fn listing_of_uncertain_writes_continues_after_an_empty_page() {
    let event = PipelineHarness::new("log:").accept(&TestNotification::build_reference()).remove(0);
    let id = Event::parse(&event).unwrap().id;
    let s3 = Stub::start(move |request| {
        let page = match request.uri().query().unwrap().contains("continuation-token=next") {
            true => format!("<Contents><Key>in-doubt/mysql/{id}</Key></Contents>"),
            false => "<IsTruncated>true</IsTruncated><NextContinuationToken>next</NextContinuationToken>".into(),
        };
        std::future::ready(build_response(200, format!("<ListBucketResult>{page}</ListBucketResult>")))
    })
    .await;
    let stack =
        StackClient::new(&build_sdk_config(s3.address.port()), &[("bucket".into(), "bucket".into())].into()).unwrap();
    let oldest = stack.find_oldest_uncertain("mysql").await.unwrap().map(|time| time.as_second() as u64);
    assert_eq!(oldest, Some(id.notification.get_timestamp().unwrap().to_unix().0));
}
