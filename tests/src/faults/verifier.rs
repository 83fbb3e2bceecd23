//! Compares the acknowledged events with the contents of a store and its dead letters.

use std::{collections::HashMap, path::Path};

use albireo_core::{
    Destination, Event,
    dead_letter::{DeadLetter, DeadLetterPayload},
    notification::parse_entity,
};
use itertools::Itertools;

use super::{
    load_generator::{ENTITY_COUNT, Expectation, LoadGenerator, SERIAL_ATTR, SentEvent, build_notification},
    monitor,
    stores::FaultStore,
};
use crate::PipelineHarness;

/// A violation of the delivery guarantee, with the event's serial number.
#[derive(Debug, PartialEq, Eq)]
pub enum Violation {
    Lost(usize),
    Duplicated(usize),
    /// Dead-lettered although the store would accept it, or without a reason.
    WronglyDeadLettered(usize),
    /// Stored although it was never sent, was sent by another tenant or had been deleted.
    Unexpected(usize),
}

/// The delivery results of one sink. Events are keyed by tenant and serial number.
pub struct DeliveryVerifier {
    stored: HashMap<(String, usize), usize>,
    dead_letter_reasons: HashMap<(String, usize), String>,
    sent: Vec<SentEvent>,
    at_least_once: bool,
}

/// Returns the destinations of the events generated for `tenant`.
pub fn resolve_destinations(harness: &PipelineHarness, tenant: &str) -> Vec<Destination> {
    harness.resolve_destinations(&harness.accept(&build_notification(tenant, 0..ENTITY_COUNT, ENTITY_COUNT, None)))
}

fn parse_serial(serial: &str) -> usize {
    serial
        .strip_prefix('n')
        .and_then(|digits| digits.parse().ok())
        .unwrap_or_else(|| panic!("serial {serial:?} is not of the form n<number>"))
}

impl DeliveryVerifier {
    /// Reads the store at `url`, and the dead letters of the server that runs in `directory`.
    pub async fn from_directory<S: FaultStore>(url: &str, directory: &Path, generator: &LoadGenerator) -> Self {
        Self::from_dead_letters::<S>(url, monitor::list_dead_letters(directory), generator).await
    }

    /// Reads the store at `url`. Entries of `dead_letters` that belong to other sinks are ignored.
    pub async fn from_dead_letters<S: FaultStore>(
        url: &str,
        dead_letters: Vec<DeadLetter>,
        generator: &LoadGenerator,
    ) -> Self {
        let (harness, sent, mut stored) = (PipelineHarness::new(url), generator.sent.lock().clone(), Vec::new());
        for tenant in sent.iter().map(|sent| &sent.tenant).unique() {
            for destination in resolve_destinations(&harness, tenant) {
                let serials = S::default().read_serials(harness.settings(), &destination).await;
                stored.extend(serials.iter().map(|serial| (tenant.clone(), parse_serial(serial))));
            }
        }
        let dead_letters = dead_letters.into_iter().filter(|dead_letter| dead_letter.sink == harness.settings().name);
        let dead_letter_reasons = dead_letters.map(|dead_letter| {
            let DeadLetterPayload::Event(event) = &dead_letter.content else {
                panic!("{dead_letter:?} does not contain an event")
            };
            let entity = parse_entity(&Event::parse(event.get()).unwrap()).unwrap();
            let serial = entity.attrs.iter().find(|attr| attr.name == SERIAL_ATTR).unwrap().value.to_unquoted();
            ((dead_letter.tenant.clone(), parse_serial(&serial)), dead_letter.reason.clone())
        });
        Self {
            stored: stored.into_iter().counts(),
            dead_letter_reasons: dead_letter_reasons.collect(),
            sent,
            at_least_once: S::AT_LEAST_ONCE,
        }
    }

    pub fn find_violations(&self) -> Vec<Violation> {
        let find_violation = |(number, SentEvent { tenant, expectation }): (usize, &SentEvent)| {
            let event = (tenant.clone(), number);
            match (expectation, self.stored.get(&event).unwrap_or(&0), self.dead_letter_reasons.get(&event)) {
                (_, 2.., _) if !self.at_least_once => Some(Violation::Duplicated(number)),
                (Expectation::DeadLettered, _, Some(reason)) if !reason.is_empty() => None,
                (.., Some(_)) => Some(Violation::WronglyDeadLettered(number)),
                (Expectation::Stored, 0, _) | (Expectation::DeadLettered, ..) => Some(Violation::Lost(number)),
                (Expectation::Deleted, 1.., _) => Some(Violation::Unexpected(number)),
                _ => None,
            }
        };
        let unexpected = self
            .stored
            .keys()
            .filter(|(tenant, number)| self.sent.get(*number).is_none_or(|sent_event| sent_event.tenant != *tenant));
        self.sent
            .iter()
            .enumerate()
            .filter_map(find_violation)
            .chain(unexpected.map(|(_, number)| Violation::Unexpected(*number)))
            .collect()
    }

    /// Returns the number of records beyond the first of each event.
    pub fn count_duplicates(&self) -> usize {
        self.stored.values().map(|count| count - 1).sum()
    }

    #[track_caller]
    pub fn assert_no_violations(&self) {
        let (violations, reasons) =
            (self.find_violations(), self.dead_letter_reasons.values().unique().take(5).collect_vec());
        let first_violations = violations.iter().take(20).collect_vec();
        assert!(
            violations.is_empty(),
            "{} violations, starting with {first_violations:?}; dead letter reasons: {reasons:?}",
            violations.len()
        );
        assert!(self.sent.iter().any(|sent| sent.expectation == Expectation::Stored), "no event was acknowledged");
    }
}
