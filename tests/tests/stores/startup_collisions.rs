//! Single-tenant sinks in one process whose names can collide.

use crate::{assert_error_contains, run_albireo};

#[tokio::test]
async fn sinks_that_can_share_a_destination_are_refused() {
    for (first, second, is_refused) in [
        ("kafka://127.0.0.1:1?tenant=a", "kafka://127.0.0.1:2,127.0.0.1:1?tenant=a_water", true),
        ("kafka://127.0.0.1:1?tenant=a_water", "kafka://127.0.0.1:1?tenant=a", true),
        ("kafka://127.0.0.1:1?tenant=a", "kafka://127.0.0.1:2?tenant=a_water", false),
        ("kafka://127.0.0.1:1?tenant=a", "kafka://127.0.0.1:1?tenant=awater", false),
        ("kafka://127.0.0.1:1?tenant=a&naming=cygnus", "kafka://127.0.0.1:1?tenant=a_water&naming=cygnus", false),
        ("dynamodb:?tenant=a&profile=draco", "dynamodb:?tenant=b&profile=draco", true),
        ("dynamodb:?tenant=a", "dynamodb:?tenant=b&table=albireo_a", true),
        ("dynamodb:?tenant=a&profile=draco", "dynamodb:?tenant=b&profile=draco&table=history", false),
        ("dynamodb:?tenant=a&profile=draco", "dynamodb:?tenant=b&profile=draco&region=eu-west-3", false),
        ("dynamodb:?tenant=a&table=history", "dynamodb:?tenant=a&table=history", false),
    ] {
        let second = format!("{second}&name=second");
        let arguments = ["names", "--service", "a", "--entity", "P", "--type", "T", "--sink", first, "--sink", &second];
        match is_refused {
            true => assert_error_contains(run_albireo(&arguments).await, "would mix their tenants"),
            false => _ = run_albireo(&arguments).await.unwrap(),
        }
    }
}
