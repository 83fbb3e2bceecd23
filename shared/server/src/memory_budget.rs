//! Shares a fixed amount of memory among the request bodies of all tenants.
//!
//! A reservation may grow only if it could reach its maximum size from the memory that is free now. So the body that
//! grew last can always complete, and partial bodies cannot deadlock (the banker's algorithm). At that size its tenant
//! must hold no more than remains free, so one tenant holds at most half of the budget.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{Mutex as AsyncMutex, Notify};

pub struct MemoryBudget {
    state: Mutex<BudgetState>,
    release_notifier: Notify,
}

struct BudgetState {
    free_bytes: usize,
    /// Only the tenants that have a reservation.
    tenants: HashMap<String, TenantUsage>,
}

#[derive(Default)]
struct TenantUsage {
    reserved_bytes: usize,
    reservation_count: usize,
    admission_lock: Arc<AsyncMutex<()>>,
}

/// The memory of one body. Dropping it releases the memory.
pub struct Reservation<'a> {
    budget: &'a MemoryBudget,
    tenant: String,
    size: usize,
    max_size: usize,
    /// Admits the tenant's bodies in FIFO order, so that a stream of small ones cannot starve a large one.
    admission_lock: Arc<AsyncMutex<()>>,
}

impl MemoryBudget {
    pub fn new(total_bytes: usize) -> Self {
        let state = BudgetState { free_bytes: total_bytes, tenants: HashMap::new() };
        Self { state: Mutex::new(state), release_notifier: Notify::new() }
    }

    /// Returns an empty reservation that may grow to `max_size` bytes, which must not exceed half of the budget.
    pub fn create_reservation(&self, tenant: &str, max_size: usize) -> Reservation<'_> {
        let mut state = self.state.lock();
        let usage = state.tenants.entry(tenant.to_owned()).or_default();
        usage.reservation_count += 1;
        let admission_lock = usage.admission_lock.clone();
        Reservation { budget: self, tenant: tenant.to_owned(), size: 0, max_size, admission_lock }
    }
}

impl Reservation<'_> {
    /// Waits until the reservation has grown to `new_size` bytes, which must not exceed its `max_size`.
    pub async fn grow_to(&mut self, new_size: usize) {
        let admission_lock = self.admission_lock.clone();
        if self.size == 0 {
            let _guard = admission_lock.lock().await;
            return self.wait_for_memory(new_size).await;
        }
        // A partial body blocks admission while it waits, but must not itself wait for the lock: the holder may need
        // the memory that this body will release.
        let block_admission = async {
            let _guard = admission_lock.lock().await;
            std::future::pending::<()>().await;
        };
        tokio::select! {
            biased;
            () = self.wait_for_memory(new_size) => {}
            () = block_admission => {}
        }
    }

    async fn wait_for_memory(&mut self, new_size: usize) {
        loop {
            let released = self.budget.release_notifier.notified();
            if self.try_grow_to(new_size) {
                return;
            }
            released.await;
        }
    }

    fn try_grow_to(&mut self, new_size: usize) -> bool {
        let BudgetState { free_bytes, tenants } = &mut *self.budget.state.lock();
        let usage = tenants.get_mut(&self.tenant).expect("a tenant with a reservation has an entry");
        let remaining_bytes = self.max_size - self.size;
        let is_safe = usage.reserved_bytes + 2 * remaining_bytes <= *free_bytes;
        if is_safe {
            usage.reserved_bytes += new_size - self.size;
            *free_bytes -= new_size - self.size;
            self.size = new_size;
        }
        is_safe
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        let mut state = self.budget.state.lock();
        state.free_bytes += self.size;
        if let Some(usage) = state.tenants.get_mut(&self.tenant) {
            usage.reserved_bytes -= self.size;
            usage.reservation_count -= 1;
            if usage.reservation_count == 0 {
                state.tenants.remove(&self.tenant);
            }
        }
        drop(state);
        self.budget.release_notifier.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::{FutureExt, future::join_all};

    use super::*;

    #[tokio::test]
    async fn interleaved_partial_bodies_all_complete() {
        let budget = MemoryBudget::new(64);
        let read_body = async |index: usize| {
            let max_size = 16 - index % 7;
            let mut reservation = budget.create_reservation(&format!("t{}", index % 5), max_size);
            for size in 1..=max_size {
                reservation.grow_to(size).await;
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), join_all((0..200).map(read_body))).await.unwrap();
        let state = budget.state.lock();
        assert_eq!((state.free_bytes, state.tenants.len()), (64, 0));
    }

    #[test]
    fn one_tenant_cannot_exclude_a_max_size_body_of_another() {
        let budget = MemoryBudget::new(64);
        let try_reserve = |tenant, size| {
            let mut reservation = budget.create_reservation(tenant, size);
            reservation.grow_to(size).now_or_never().map(|()| reservation)
        };
        let reservations: Vec<_> = std::iter::from_fn(|| try_reserve("slow", 1)).collect();
        assert_eq!(reservations.len(), 32);
        assert!(try_reserve("other", 16).is_some());
    }
}
