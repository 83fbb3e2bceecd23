//! Writes metrics as log lines in CloudWatch's embedded metric format (EMF).
//!
//! CloudWatch bills each combination of dimensions as a separate metric, so only the stack and the sink are dimensions.
//! Other labels, such as the tenant, are fields of the line, which Logs Insights can query.

use std::{collections::BTreeMap, io::Write, sync::Arc};

use anyhow::anyhow;
use metrics::{
    Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn, Key, KeyName, Label, Metadata, Recorder, SharedString,
    Unit,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

/// Also reported per stack, for the template's single dead-letter alarm.
const DEAD_LETTER_METRIC: &str = "albireo_events_parked_total";
/// The EMF limit on the values of one metric in a line.
const MAX_VALUES_PER_LINE: usize = 100;

type SeriesKey = (KeyName, Vec<Label>);
/// The samples recorded since the last flush.
type SampleBuffer = Arc<Mutex<BTreeMap<SeriesKey, Vec<f64>>>>;

#[derive(Clone, Default)]
pub(crate) struct EmfRecorder {
    stack: String,
    samples: SampleBuffer,
}

impl EmfRecorder {
    pub fn install(stack: String) -> anyhow::Result<Self> {
        let recorder = Self { stack, ..Self::default() };
        metrics::set_global_recorder(recorder.clone()).map_err(|error| anyhow!("{error}"))?;
        Ok(recorder)
    }

    pub fn flush(&self) {
        let text: String = self.take_lines().iter().map(|line| format!("{line}\n")).collect();
        _ = std::io::stdout().write_all(text.as_bytes());
    }

    fn take_lines(&self) -> Vec<Value> {
        let samples = std::mem::take(&mut *self.samples.lock());
        let lines = samples
            .iter()
            .flat_map(|(key, values)| values.chunks(MAX_VALUES_PER_LINE).map(|chunk| self.build_line(key, chunk)));
        lines.collect()
    }

    fn build_line(&self, (name, labels): &SeriesKey, values: &[f64]) -> Value {
        let name = name.as_str();
        let dimensions = match labels.iter().any(|label| label.key() == "sink") {
            true if name == DEAD_LETTER_METRIC => json!([["stack", "sink"], ["stack"]]),
            true => json!([["stack", "sink"]]),
            false => json!([["stack"]]),
        };
        let unit = if name.ends_with("_seconds") { "Seconds" } else { "Count" };
        let metric =
            json!({"Namespace": "Albireo", "Dimensions": dimensions, "Metrics": [{"Name": name, "Unit": unit}]});
        let mut line = json!({
            "_aws": {"Timestamp": jiff::Timestamp::now().as_millisecond(), "CloudWatchMetrics": [metric]},
            "stack": self.stack,
            name: values,
        });
        labels.iter().for_each(|label| line[label.key()] = label.value().into());
        line
    }

    fn create_series(&self, key: &Key) -> Arc<Series> {
        Arc::new(Series { key: key.clone().into_parts(), samples: self.samples.clone() })
    }
}

impl Recorder for EmfRecorder {
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata) -> Counter {
        self.create_series(key).into()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata) -> Gauge {
        self.create_series(key).into()
    }

    fn register_histogram(&self, key: &Key, _: &Metadata) -> Histogram {
        self.create_series(key).into()
    }
}

struct Series {
    key: SeriesKey,
    samples: SampleBuffer,
}

impl Series {
    fn update(&self, compute_value: impl FnOnce(f64) -> f64) {
        let mut samples = self.samples.lock();
        let value = &mut samples.entry(self.key.clone()).or_insert_with(|| vec![0.0])[0];
        *value = compute_value(*value);
    }
}

impl CounterFn for Series {
    fn increment(&self, count: u64) {
        self.update(|sum| sum + count as f64);
    }

    fn absolute(&self, count: u64) {
        self.update(|_| count as f64);
    }
}

impl GaugeFn for Series {
    fn increment(&self, delta: f64) {
        self.update(|value| value + delta);
    }

    fn decrement(&self, delta: f64) {
        self.update(|value| value - delta);
    }

    fn set(&self, value: f64) {
        self.update(|_| value);
    }
}

impl HistogramFn for Series {
    fn record(&self, value: f64) {
        self.samples.lock().entry(self.key.clone()).or_default().push(value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_are_summed_per_flush_and_tenant_is_not_a_dimension() {
        let recorder = EmfRecorder { stack: "prod".into(), ..EmfRecorder::default() };
        metrics::with_local_recorder(&recorder, || {
            for count in [2, 3] {
                metrics::counter!("stored_total", "sink" => "mysql", "tenant" => "acme").increment(count);
            }
        });
        let [line] = &recorder.take_lines()[..] else { panic!("expected exactly one line") };
        assert_eq!(line["_aws"]["CloudWatchMetrics"][0]["Dimensions"], json!([["stack", "sink"]]));
        let fields = ["stack", "sink", "tenant", "stored_total"].map(|field| &line[field]);
        assert_eq!(json!(fields), json!(["prod", "mysql", "acme", [5.0]]));
        assert!(recorder.take_lines().is_empty());
    }

    #[test]
    fn histogram_samples_are_split_across_lines() {
        let recorder = EmfRecorder::default();
        metrics::with_local_recorder(&recorder, || {
            (0..250).for_each(|n| metrics::histogram!("write_seconds").record(n))
        });
        let counts: Vec<_> =
            recorder.take_lines().iter().map(|line| line["write_seconds"].as_array().unwrap().len()).collect();
        assert_eq!(counts, [100, 100, 50]);
    }
}
