//! `/metrics` for Prometheus. The engine keeps the totals, so each scrape only renders its status.

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;
use hearth_engine::{CardStatus, ModelStatus};
use prometheus_client::encoding::text::encode;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;
use serde_json::Value;

use super::Managed;

pub(super) async fn metrics(State(managed): State<Managed>) -> impl IntoResponse {
    let status = managed.service.engine().status();
    let mut registry = Registry::with_prefix("hearth");
    let mut add = |kind, name: &str, help: &str, samples| registry.register(name, help, Metric { kind, samples });

    let totals = status.counters;
    let outcomes = [("finished", totals.finished), ("cancelled", totals.cancelled), ("failed", totals.failed)];
    add(Counter, "requests", "Requests that have ended", by("outcome", outcomes));
    let tokens = [("cached", totals.cached_tokens), ("read", totals.read_tokens), ("written", totals.written_tokens)];
    add(Counter, "tokens", "Prompt tokens found in the cache or read, and tokens written", by("kind", tokens));
    let guesses = [("right", totals.accepted_tokens), ("wrong", totals.guessed_tokens - totals.accepted_tokens)];
    add(Counter, "guesses", "Drafted tokens that steps have checked", by("outcome", guesses));
    let seconds = [("read", totals.read_seconds), ("write", totals.write_seconds)];
    add(Counter, "step_seconds", "Time spent in steps", by("kind", seconds));
    add(Counter, "steps", "Steps run", alone(totals.steps));
    add(Counter, "model_loads", "Models loaded", alone(totals.loads));
    add(Counter, "parked_requests", "Times that a request's state had to leave the GPU", alone(totals.parked));
    add(Counter, "cache_written_bytes", "Prompt cache written to disk", alone(totals.disk_written_bytes));

    let tiers = [("gpu", status.cache.gpu_bytes), ("ram", status.cache.ram_bytes), ("disk", status.cache.disk_bytes)];
    add(Gauge, "cache_bytes", "Size of the prompt cache", by("tier", tiers));
    add(Gauge, "requests_waiting", "Requests that have not started", alone(status.waiting));
    add(Gauge, "fault", "1 if the last load or step failed", alone(u64::from(status.fault.is_some())));
    let config_error = u64::from(managed.daemon.borrow().config_error.is_some());
    add(Gauge, "config_error", "1 if the configuration file is refused", alone(config_error));

    let models = &status.models;
    add(Gauge, "requests_running", "Requests under way", each(models, |model| alone(model.running)));
    let speed = |model: &ModelStatus| by("kind", [("read", model.read_rate), ("write", model.write_rate)]);
    add(Gauge, "tokens_per_second", "Recent speed", each(models, speed));
    let memory = |card: &CardStatus| {
        by("use", [("dense", card.dense_bytes), ("experts", card.expert_bytes), ("state", card.state_bytes)])
    };
    add(Gauge, "gpu_bytes", "GPU memory held", each(models, on_card(memory)));
    let lookups =
        |card: &CardStatus| by("from", [("gpu", card.hits), ("cpu", card.cpu_misses), ("pcie", card.link_misses)]);
    add(Counter, "experts", "Experts used in writing, since the model was loaded", each(models, on_card(lookups)));

    let mut text = String::new();
    encode(&mut text, &registry).expect("a string takes any text");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

/// Values with their labels.
type Samples = Vec<(Vec<(&'static str, String)>, Value)>;

fn alone(value: impl Into<Value>) -> Samples {
    vec![(vec![], value.into())]
}

fn by<const N: usize>(label: &'static str, values: [(&str, impl Into<Value>); N]) -> Samples {
    values.map(|(name, value)| (vec![(label, name.into())], value.into())).into()
}

fn each(models: &[ModelStatus], samples: impl Fn(&ModelStatus) -> Samples) -> Samples {
    let mut all = Samples::new();
    for model in models {
        let name = [("model", model.name.clone())];
        all.extend(samples(model).into_iter().map(|(labels, value)| ([&name[..], &labels].concat(), value)));
    }
    all
}

fn on_card(samples: impl Fn(&CardStatus) -> Samples) -> impl Fn(&ModelStatus) -> Samples {
    move |model| model.placement.card.iter().flat_map(&samples).collect()
}

#[derive(Debug)]
struct Metric {
    kind: MetricType,
    samples: Samples,
}

impl EncodeMetric for Metric {
    fn encode(&self, mut encoder: MetricEncoder) -> std::fmt::Result {
        self.samples.iter().try_for_each(|(labels, value)| {
            let (mut encoder, value) = (encoder.encode_family(labels)?, value.as_f64().unwrap_or(f64::NAN));
            match self.kind {
                Counter => encoder.encode_counter::<NoLabelSet, _, u64>(&value, None),
                _ => encoder.encode_gauge(&value),
            }
        })
    }

    fn metric_type(&self) -> MetricType {
        self.kind
    }
}
