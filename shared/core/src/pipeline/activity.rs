//! Counts the deliveries that are writing each tenant's events, so that a queue can limit them per tenant.

use std::collections::HashMap;

use parking_lot::Mutex;

#[derive(Default)]
pub(super) struct TenantActivity {
    /// By tenant key. A count is never zero.
    delivery_counts: Mutex<HashMap<String, usize>>,
}

/// Counts as one delivery for its tenant until it is dropped.
pub(super) struct ActivityGuard<'a> {
    activity: &'a TenantActivity,
    tenant: String,
}

impl TenantActivity {
    pub fn register_delivery(&self, tenant: &str) -> ActivityGuard<'_> {
        *self.delivery_counts.lock().entry(tenant.to_owned()).or_default() += 1;
        ActivityGuard { activity: self, tenant: tenant.to_owned() }
    }

    pub fn list_busy_tenants(&self, min_delivery_count: usize) -> Vec<String> {
        let delivery_counts = self.delivery_counts.lock();
        delivery_counts.iter().filter(|(_, count)| **count >= min_delivery_count).map(|(key, _)| key.clone()).collect()
    }
}

impl Drop for ActivityGuard<'_> {
    fn drop(&mut self) {
        let mut delivery_counts = self.activity.delivery_counts.lock();
        match delivery_counts.get_mut(&self.tenant) {
            Some(count @ 2..) => *count -= 1,
            _ => _ = delivery_counts.remove(&self.tenant),
        }
    }
}
