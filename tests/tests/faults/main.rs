//! The fault suite. `docs/testing.md` describes how to run its long form.

mod broken_log;
mod disk;
mod isolation;
mod leases;
mod noisy_tenant;
mod outages;
mod retry_actions;
mod scenarios;
mod spool_damage;
mod verifier;
mod volume;

use std::path::Path;

use albireo_tests::{
    faults::{load_generator::LoadGenerator, verifier::DeliveryVerifier},
    stores::sqlite::Sqlite,
};

/// Returns the verifier for the sink `sqlite:store` in `directory`.
async fn verify_sqlite_store(directory: &Path, generator: &LoadGenerator) -> DeliveryVerifier {
    DeliveryVerifier::from_directory::<Sqlite>(&format!("sqlite:{}/store", directory.display()), directory, generator)
        .await
}
