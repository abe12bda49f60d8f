//! What operators ask of the service: `/metrics` for Prometheus, and `/ready` for a probe.

use axum::{Json, Router, http::StatusCode, routing::get};
use metrics_exporter_prometheus::{BuildError, Matcher, PrometheusBuilder, PrometheusHandle};
use mtc_runtime::Cache;
use std::time::Duration;

const SECONDS: [f64; 9] = [0.000_25, 0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0];
const BYTES: [f64; 6] = [256.0, 2_048.0, 16_384.0, 131_072.0, 524_288.0, 1_048_576.0];

/// Installs the process's recorder of metrics.
///
/// # Errors
///
/// If it has one already.
pub fn record_metrics() -> Result<PrometheusHandle, BuildError> {
    let metrics = PrometheusBuilder::new()
        .set_buckets_for_metric(Matcher::Suffix("_seconds".into()), &SECONDS)?
        .set_buckets_for_metric(Matcher::Suffix("_bytes".into()), &BYTES)?
        .install_recorder()?;
    // Samples pile up while nobody scrapes.
    let upkept = metrics.clone();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            upkept.run_upkeep();
        }
    });
    Ok(metrics)
}

/// The two routes.
pub fn operations(cache: Cache, metrics: PrometheusHandle) -> Router {
    let ready = async move || {
        let health = cache.health();
        (
            if health.running { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE },
            Json(health),
        )
    };
    Router::new().route("/metrics", get(async move || metrics.render())).route("/ready", get(ready))
}
