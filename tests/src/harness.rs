//! Runs ingest and one sink's pipeline in the test process. The test acts as the queue between them.

use std::time::Duration;

use albireo_core::{
    Destination, Event, Settings, SinkSettings, notification,
    pipeline::{EventStatus, Pipeline, QueuedEvent},
    time,
};
use itertools::Itertools;
use jiff::Timestamp;
use tokio::time::Instant;
use uuid::Uuid;

use crate::{TestNotification, open_pipeline};

pub struct PipelineHarness {
    pub pipeline: Pipeline,
}

impl PipelineHarness {
    pub fn new(url: &str) -> Self {
        Self { pipeline: open_pipeline(url).unwrap() }
    }

    pub fn settings(&self) -> &SinkSettings {
        self.pipeline.settings()
    }

    /// Parses `notification` and returns its events, serialised as they are queued.
    pub fn accept(&self, notification: &TestNotification) -> Vec<String> {
        self.accept_at(notification, time::now())
    }

    pub fn accept_at(&self, notification: &TestNotification, received: Timestamp) -> Vec<String> {
        let rules = Settings::default().build_header_rules(self.settings().to_route().compat_naming);
        let headers = notification.to_header_map();
        let events = notification::parse(&rules, &headers, notification.body.as_bytes(), Uuid::now_v7(), received);
        let events = events.unwrap_or_else(|error| panic!("{} was rejected: {error}", notification.name));
        events.iter().map(|event| event.to_json().get().to_owned()).collect()
    }

    /// Delivers `events` once. `attempts` is the number of previous delivery attempts.
    pub async fn deliver_once(&self, events: &[String], attempts: u32) -> Vec<EventStatus> {
        let batch =
            events.iter().map(|text| QueuedEvent { event: Event::parse(text).unwrap(), attempts }).collect_vec();
        self.pipeline.deliver(&batch, Instant::now() + Duration::from_secs(120)).await
    }

    /// Retries like a queue until every event is stored or dead-lettered. Panics after 30 attempts.
    pub async fn deliver(&self, events: &[String]) -> Vec<EventStatus> {
        let mut statuses = vec![EventStatus::Unfinished; events.len()];
        for attempts in 0..30 {
            let pending_indices = statuses
                .iter()
                .positions(|status| !matches!(status, EventStatus::Stored | EventStatus::DeadLetter(_)))
                .collect_vec();
            if pending_indices.is_empty() {
                return statuses;
            }
            tokio::time::sleep(Duration::from_millis(100) * attempts).await;
            let pending_events = pending_indices.iter().map(|index| events[*index].clone()).collect_vec();
            pending_indices
                .into_iter()
                .zip(self.deliver_once(&pending_events, attempts).await)
                .for_each(|(index, status)| statuses[index] = status);
        }
        panic!("events are still pending after 30 attempts: {:?}", statuses.iter().max());
    }

    /// Delivers `events` and asserts that all are stored.
    pub async fn store_events(&self, events: &[String]) {
        for (status, event) in self.deliver(events).await.into_iter().zip(events) {
            assert_eq!(status, EventStatus::Stored, "{event:.400}");
        }
    }

    /// Parses `notifications`, stores them as one batch and returns their events.
    pub async fn store(&self, notifications: &[TestNotification]) -> Vec<String> {
        let events = notifications.iter().flat_map(|notification| self.accept(notification)).collect_vec();
        self.store_events(&events).await;
        events
    }

    /// Returns the distinct destinations of `events`, in order of first use.
    pub fn resolve_destinations(&self, events: &[String]) -> Vec<Destination> {
        let mut destinations = Vec::new();
        for event in events {
            self.settings()
                .layout
                .for_each_update(&Event::parse(event).unwrap(), |destination, _| destinations.push(destination))
                .unwrap();
        }
        destinations.into_iter().unique().collect()
    }
}
