//! Injects faults in a seeded order into one deployment and one store, under continuous load.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use itertools::Itertools;
use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use tokio::{
    task::block_in_place,
    time::{sleep, timeout},
};

use super::{
    deployment::Deployment,
    fault::Fault,
    fixture::StoreFixture,
    get_seed,
    load_generator::{ENTITY_COUNT, Expectation, LoadGenerator, RunningLoad},
    proxy::WithheldReply,
    select_by_length,
    stores::FaultStore,
    verifier::DeliveryVerifier,
};
use crate::{parse_sink, wait_until};

const STORED_COUNTER: &str = "albireo_events_stored_total";
const RETRIED_COUNTER: &str = "albireo_events_retried_total";

pub struct FaultScenario<D: Deployment, S> {
    load: Option<RunningLoad>,
    deployment: D,
    fixture: StoreFixture<S>,
    generator: LoadGenerator,
    rng: StdRng,
}

impl<D: Deployment, S: FaultStore> FaultScenario<D, S> {
    /// Uses ten consecutive ports, starting at `port`.
    pub async fn run(port: u16, faults: &[Fault]) {
        let mut deployment = block_in_place(|| D::new(port + 9));
        let mut fixture = StoreFixture::<S>::new(port, faults, deployment.emulator_port()).await;
        let login = fixture.create_login(faults).await;
        let password = parse_sink(&login.url).unwrap().password().map(str::to_owned);
        let generator = deployment.start(&fixture.settings().name, login).await;
        fixture.account.role = block_in_place(|| deployment.get_role());
        let rng = StdRng::seed_from_u64(get_seed() ^ u64::from(port));
        let mut scenario = Self { load: None, deployment, fixture, generator, rng };
        scenario.inject_faults(faults).await;
        let log = block_in_place(|| scenario.deployment.read_log());
        assert!(!log.contains("panicked") && password.is_none_or(|password| !log.contains(&password)));
    }

    async fn inject_faults(&mut self, faults: &[Fault]) {
        for tenant in &self.fixture.tenants {
            assert_eq!(self.generator.send_events(tenant, ENTITY_COUNT, None).await, Some(200));
        }
        self.deployment.wait_until_drained().await;
        self.load = Some(self.generator.start_load(&self.fixture.tenants, D::SEND_INTERVAL));
        if let Some(poison) = self.fixture.store.build_poison_attr() {
            assert_eq!(self.generator.send_events(&self.fixture.tenants[0], 1, Some(&poison)).await, Some(200));
        }

        // Slow faults are injected once. The long form repeats the others.
        let is_slow = |fault: &Fault| matches!(fault, Fault::Blackhole | Fault::StoreRestart | Fault::StoreCrash);
        let mut plan = faults
            .iter()
            .flat_map(|fault| vec![*fault; if is_slow(fault) { 1 } else { select_by_length(1, 4) }])
            .collect_vec();
        plan.shuffle(&mut self.rng);
        for fault in &plan {
            self.sleep_random(300).await;
            println!("seed {}: {fault:?} at {:.0}", get_seed(), jiff::Timestamp::now());
            self.inject_fault(*fault).await;
            self.wait_for_recovery().await;
        }

        let duplicate_count = self.stop_load_and_verify().await.count_duplicates();
        let [stored, deleted, unacknowledged] =
            [Expectation::Stored, Expectation::Deleted, Expectation::Unacknowledged]
                .map(|expectation| self.generator.count_events(expectation));
        let (name, fault_count) = (format!("{} under {}", self.fixture.settings().name, D::NAME), plan.len());
        println!(
            "{name}: {fault_count} faults, {} acknowledged, {unacknowledged} unacknowledged, {duplicate_count} duplicates",
            stored + deleted
        );
    }

    /// Sleeps for a random duration of less than `max_millis` milliseconds.
    async fn sleep_random(&mut self, max_millis: u64) {
        sleep(Duration::from_millis(self.rng.random_range(0..max_millis))).await;
    }

    async fn inject_fault(&mut self, fault: Fault) {
        match fault {
            Fault::Kill => self.deployment.kill().await,
            Fault::Stop => self.deployment.stop().await,
            Fault::Disconnect => {
                for _ in 0..5 {
                    self.fixture.proxy.disconnect_all();
                    self.sleep_random(150).await;
                }
            }
            Fault::Stall => {
                self.fixture.proxy.set_stalled(true);
                self.sleep_random(select_by_length(1500, 10_000)).await;
                self.fixture.proxy.set_stalled(false);
            }
            Fault::Blackhole => self.fixture.proxy.blackhole(),
            Fault::LostReply => drop(self.intercept_next_commit().await),
            Fault::KillAfterCommit => {
                let _reply = self.intercept_next_commit().await;
                self.deployment.kill().await;
            }
            Fault::StoreRestart => self.restart_store("stop").await,
            Fault::StoreCrash => self.restart_store("kill").await,
            Fault::DropTable => self.delete_tenant_data(false).await,
            Fault::DropNamespace => self.delete_tenant_data(true).await,
            Fault::RevokeAccess => {
                self.fixture.store.set_access(&self.fixture.account, false).await;
                self.wait_for_lockout().await;
                self.fixture.store.set_access(&self.fixture.account, true).await;
            }
        }
    }

    async fn intercept_next_commit(&self) -> WithheldReply {
        timeout(Duration::from_secs(120), self.fixture.proxy.withhold_reply(S::COMMIT_PATTERN))
            .await
            .expect("timed out after 120 s waiting for a commit")
    }

    async fn restart_store(&mut self, stop_action: &str) {
        self.fixture.control_server(stop_action);
        self.sleep_random(1000).await;
        self.fixture.control_server("start");
    }

    /// Waits for four failures with no successful write between them, which a disconnect alone cannot cause.
    /// Authenticated connections survive a password change, so they are closed for as long as writes succeed.
    async fn wait_for_lockout(&self) {
        let (mut previous_counts, mut failure_count) = ([f64::NAN; 2], 0);
        wait_until("the sink is locked out", async || {
            let [stored, retried] =
                [self.deployment.get_counter(STORED_COUNTER).await, self.deployment.get_counter(RETRIED_COUNTER).await];
            if stored != previous_counts[0] {
                failure_count = 0;
                self.fixture.proxy.disconnect_all();
            } else if retried > previous_counts[1] {
                failure_count += 1;
            }
            previous_counts = [stored, retried];
            (failure_count == 4).then_some(())
        })
        .await;
    }

    /// Deletes one destination or the whole namespace of a random tenant. The load is paused meanwhile, because the set
    /// of deleted events would otherwise be unknown.
    async fn delete_tenant_data(&mut self, whole_namespace: bool) {
        let tenant = &self.fixture.tenants[self.rng.random_range(0..self.fixture.tenants.len())].clone();
        // Recreate the tenant's tables, which an earlier fault may have dropped.
        let send_accepted =
            async || self.generator.send_events(tenant, ENTITY_COUNT, None).await.filter(|status| *status == 200);
        wait_until("the gateway accepts notifications", send_accepted).await;
        self.stop_load_and_verify().await;
        let destinations = self.fixture.resolve_destinations(tenant);
        self.fixture.store.delete_destination(self.fixture.settings(), &destinations[0], whole_namespace).await;
        for (number, sent) in self.generator.sent.lock().iter_mut().enumerate() {
            let is_deleted = whole_namespace || number % destinations.len() == 0;
            if is_deleted && sent.tenant == *tenant && sent.expectation == Expectation::Stored {
                sent.expectation = Expectation::Deleted;
            }
        }
        self.load = Some(self.generator.start_load(&self.fixture.tenants, D::SEND_INTERVAL));
    }

    /// Waits until events are stored again, so that the next fault is injected into an active sink.
    async fn wait_for_recovery(&self) {
        let stored_before = self.deployment.get_counter(STORED_COUNTER).await;
        wait_until("events are stored again", async || {
            (self.deployment.get_counter(STORED_COUNTER).await > stored_before).then_some(())
        })
        .await;
    }

    /// Stops the load, drains the queue and verifies every event sent so far.
    async fn stop_load_and_verify(&mut self) -> DeliveryVerifier {
        self.load.take().unwrap().stop().await;
        self.deployment.wait_until_drained().await;
        let dead_letters = block_in_place(|| self.deployment.list_dead_letters());
        let verifier = DeliveryVerifier::from_dead_letters::<S>(&self.fixture.url, dead_letters, &self.generator).await;
        verifier.assert_no_violations();
        verifier
    }
}

impl<D: Deployment, S> Drop for FaultScenario<D, S> {
    fn drop(&mut self) {
        // A second panic that escaped `drop` would abort the test process and leave its servers running.
        if std::thread::panicking()
            && let Ok(log) = catch_unwind(AssertUnwindSafe(|| self.deployment.read_log()))
        {
            println!("{log}");
        }
    }
}
