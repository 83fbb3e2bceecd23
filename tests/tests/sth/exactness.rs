//! Compares stored totals with a reference model under repeated, concurrent and cancelled deliveries.

use std::collections::BTreeMap;

use albireo_tests::{
    PipelineHarness, Record, TestNotification, generate_unique_name,
    notification::build_timed_attr,
    stores::mongodb::{STANDALONE, build_replica_set_url, cancel_after_wakes, connect, get_collection, read_points},
};
use futures::future::join_all;
use itertools::Itertools;
use jiff::Timestamp;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};

/// Each resolution, with the `strftime` patterns of its origin and its offset.
const RESOLUTIONS: [(&str, &str, &str); 5] = [
    ("month", "%Y-01-01T00:00:00.000Z", "%-m"),
    ("day", "%Y-%m-01T00:00:00.000Z", "%-d"),
    ("hour", "%Y-%m-%dT00:00:00.000Z", "%-H"),
    ("minute", "%Y-%m-%dT%H:00:00.000Z", "%-M"),
    ("second", "%Y-%m-%dT%H:%M:00.000Z", "%-S"),
];
/// Ten seconds before a new year, so that samples fall on both sides of every boundary.
const START_SECONDS: i64 = 1_767_225_590;

/// A sink with every resolution, the events accepted so far, and the expected values of each point.
struct ReferenceModel {
    server_url: String,
    tenant: String,
    harness: PipelineHarness,
    events: Vec<String>,
    values: BTreeMap<[String; 5], Vec<i32>>,
}

impl ReferenceModel {
    fn new(server_url: &str) -> Self {
        let (server_url, tenant) = (server_url.to_owned(), generate_unique_name("t"));
        Self {
            harness: Self::build_harness(&server_url),
            server_url,
            tenant,
            events: Vec::new(),
            values: BTreeMap::new(),
        }
    }

    fn build_harness(server_url: &str) -> PipelineHarness {
        PipelineHarness::new(&format!("sth+{server_url}&resolutions=month,day,hour,minute,second"))
    }

    /// Accepts a notification of `attr_count` attributes, the last a string. The parity of `entity` selects the path.
    fn accept(&mut self, entity: usize, attr_count: usize, rng: &mut StdRng) -> Vec<String> {
        let id = format!("Pump{entity}");
        let build_attr = |attr_number| {
            let (name, value) = (
                if attr_number == attr_count { "state".into() } else { format!("a{attr_number}") },
                rng.random_range(-4..5),
            );
            let time = Timestamp::from_second(START_SECONDS + rng.random_range(0..20)).unwrap();
            for (resolution, origin, offset) in RESOLUTIONS {
                let [origin, offset] = [origin, offset].map(|pattern| time.strftime(pattern).to_string());
                self.values
                    .entry([id.clone(), name.clone(), resolution.into(), origin, offset])
                    .or_default()
                    .push(value);
            }
            build_timed_attr(
                &name,
                if attr_number == attr_count { format!("\"s{value}\"") } else { value.to_string() },
                &time.to_string(),
            )
        };
        let notification = TestNotification::build_entity(&id, &(1..=attr_count).map(build_attr).collect_vec());
        let events = self.harness.accept(
            &notification.with_header("Fiware-ServicePath", &format!("/p{}", entity % 2)).with_tenant(&self.tenant),
        );
        self.events.extend(events.clone());
        events
    }

    async fn assert_totals(&self, case: &str) {
        let (client, mut unmatched) = (connect(&self.server_url).await, self.values.clone());
        for destination in self.harness.resolve_destinations(&self.events) {
            for point in read_points(&client, &destination).await {
                let key = ["entityId", "attrName", "resolution", "origin", "offset"].map(|field| point.get_text(field));
                let values = unmatched.remove(&key).unwrap_or_else(|| panic!("{case}: unexpected point {point:?}"));
                let iter_values = || values.iter().copied();
                let mut expected = vec![("samples".to_owned(), i32::try_from(values.len()).unwrap())];
                let mut actual = point.clone();
                if key[1] == "state" {
                    actual.0.extend(Record::from_json(&point.get_text("occur")).0);
                    expected
                        .extend(iter_values().counts().into_iter().map(|(value, n)| (format!("s{value}"), n as i32)));
                } else {
                    let aggregates = [
                        iter_values().sum(),
                        iter_values().map(|value| value * value).sum(),
                        iter_values().min().unwrap(),
                        iter_values().max().unwrap(),
                    ];
                    expected.extend(["sum", "sum2", "min", "max"].map(String::from).into_iter().zip(aggregates));
                }
                let is_equal = expected.iter().all(|(field, value)| actual.get(field).matches_json(&value.to_string()));
                assert!(is_equal, "{case}: {point:?} should have {expected:?}");
            }
        }
        assert_eq!(unmatched, BTreeMap::new(), "{case}");
    }
}

/// Three writers each deliver a shuffled subset of the events and cancel some writes, which only the final
/// delivery repeats.
async fn assert_totals_match_model(server_url: &str, seed: u64) {
    let (mut model, mut rng) = (ReferenceModel::new(server_url), StdRng::seed_from_u64(seed));
    for entity in 0..120 {
        model.accept(entity % 4, 3, &mut rng);
    }
    let run_writer = async |mut rng: StdRng| {
        let (harness, mut events) = (ReferenceModel::build_harness(server_url), model.events.clone());
        events.shuffle(&mut rng);
        let mut unacknowledged = events.split_off(90);
        for batch in events.chunks(rng.random_range(4..15)) {
            if cancel_after_wakes(harness.store_events(batch), rng.random_range(1..25)).await.is_none() {
                unacknowledged.extend_from_slice(batch);
            }
        }
        unacknowledged
    };
    let unacknowledged = join_all((0..3).map(|_| run_writer(StdRng::seed_from_u64(rng.random())))).await;
    // An event that was acknowledged to any writer is not redelivered.
    let redelivered = model.events.iter().filter(|event| unacknowledged.iter().all(|events| events.contains(event)));
    model.harness.store_events(&redelivered.cloned().collect_vec()).await;
    model.assert_totals(&format!("seed {seed}")).await;
    model.harness.store_events(&model.events).await;
    model.assert_totals(&format!("seed {seed}, redelivered")).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB"]
async fn totals_match_the_model_on_a_standalone_server() {
    for seed in 0..5 {
        assert_totals_match_model(STANDALONE, seed).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB's replica set"]
async fn totals_match_the_model_on_a_replica_set() {
    for seed in 5..7 {
        assert_totals_match_model(&build_replica_set_url("tls/ca.pem"), seed).await;
    }
}

#[tokio::test]
#[ignore = "needs MongoDB"]
async fn a_write_can_be_cancelled_at_any_await_point() {
    let (mut model, mut rng) = (ReferenceModel::new(STANDALONE), StdRng::seed_from_u64(0));
    for wake_count in 1.. {
        let [first, second, third] = [0, 1, 0].map(|entity| model.accept(entity, 2, &mut rng));
        let is_complete =
            cancel_after_wakes(model.harness.store_events(&[&first[..], &second].concat()), wake_count).await.is_some();
        model.harness.store_events(&[first, third].concat()).await;
        model.harness.store_events(&second).await;
        if is_complete {
            assert!(wake_count > 3, "the write was never cancelled");
            break;
        }
    }
    model.assert_totals("cancelled writes").await;
}

/// The delivery is too large for one stored batch.
#[tokio::test]
#[ignore = "needs MongoDB"]
async fn totals_are_exact_for_a_large_delivery() {
    let (mut model, mut rng) = (ReferenceModel::new(STANDALONE), StdRng::seed_from_u64(0));
    for event in 0..500 {
        model.accept(event % 100 * 2, 10, &mut rng);
    }
    model.harness.store_events(&model.events).await;
    model.assert_totals("large delivery").await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs MongoDB"]
async fn concurrent_redeliveries_refill_only_the_dropped_collection() {
    let (mut model, mut rng) = (ReferenceModel::new(STANDALONE), StdRng::seed_from_u64(0));
    for entity in 0..12 {
        model.accept(entity % 4, 2, &mut rng);
    }
    model.harness.store_events(&model.events).await;
    let collection = get_collection(&connect(STANDALONE).await, &model.harness.resolve_destinations(&model.events)[0]);
    for has_new_event in [false, true] {
        collection.drop().await.unwrap();
        if has_new_event {
            let events = model.accept(0, 2, &mut rng);
            model.harness.store_events(&events).await;
        }
        let store_in_batches = async |batch_size| {
            for batch in model.events.chunks(batch_size) {
                model.harness.store_events(batch).await;
            }
        };
        join_all([3, 4, 5].map(store_in_batches)).await;
        model.assert_totals(&format!("has_new_event = {has_new_event}")).await;
    }
}
