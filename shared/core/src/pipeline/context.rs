//! The parts of a pipeline that a delivery borrows.

use super::{activity::TenantActivity, cost::CostEstimator, health::HealthTracker};
use crate::{Sink, SinkSettings};

#[derive(Clone, Copy)]
pub(super) struct DeliveryContext<'a> {
    pub settings: &'a SinkSettings,
    pub sink: &'a dyn Sink,
    pub health: &'a HealthTracker,
    pub activity: &'a TenantActivity,
    pub costs: &'a CostEstimator,
}
