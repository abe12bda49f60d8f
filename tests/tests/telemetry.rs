//! Metrics, alert rules and spans. The recorder is the process's, so each test has regions of its own.

use metrics_exporter_prometheus::PrometheusHandle;
use mtc_runtime::{Cache, Region, Tag, feed};
use mtc_tests::{Db, DbError, Mode, Rig, USERS, pass};
use parking_lot::Mutex;
use std::{
    collections::BTreeSet,
    io::Write,
    process::{Command, Stdio},
    sync::{Arc, LazyLock},
    time::Duration,
};
use tracing_subscriber::fmt::format::FmtSpan;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

static METRICS: LazyLock<PrometheusHandle> = LazyLock::new(|| mtc_blog::record_metrics().unwrap());

fn promtool(arguments: &str, input: &str) {
    let mut command = Command::new("promtool");
    command.args(arguments.split(' ')).current_dir(ROOT).stdin(Stdio::piped());
    let mut tool = command.spawn().expect("cannot run promtool");
    tool.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
    assert!(tool.wait().unwrap().success(), "promtool {arguments}");
}

fn names(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words
        .filter(|word| word.starts_with("mtc_") && !word.ends_with('_') && *word != "mtc_runtime")
        .collect()
}

fn sample(name: &str, region: &str) -> Option<f64> {
    let series = format!("mtc_{name}{{region=\"{region}\"}} ");
    METRICS.render().lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
}

#[tokio::test(start_paused = true)]
async fn the_rules_and_the_docs_name_only_what_is_exported() {
    static ROWS: Region<i64, i64> = Region::new("a \"row\"\n").audit(1.0);
    static FOLLOWED: Region<i64, i64> = Region::new("followed");
    LazyLock::force(&METRICS);
    let rig = Rig::paused_with(Mode::Both, beside_the_blog).await;
    for _ in 0..2 {
        rig.a.cache.scope(ROWS.get_or_load(1, async || 1)).await;
    }
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let feed = feed::Postgres::new(format!("postgres://test@{}", silent.local_addr().unwrap()));
    let builder = beside_the_blog(Cache::builder("test")).share_runtime(true);
    let _following = builder.follow(feed.all("rows", &FOLLOWED)).build().await.unwrap();
    pass(2_001).await;
    let exported = METRICS.render();
    assert!(exported.contains("\nmtc_feed_behind 1\n"));
    promtool("check metrics", &exported);
    promtool("check rules ops/alerts.yml", "");
    promtool("test rules ops/alerts.test.yml", "");

    let (rules, page) =
        (include_str!("../../ops/alerts.yml"), include_str!("../../docs/operations.md"));
    assert!(names(rules).len() > 8);
    let known = names(&exported);
    assert_eq!(&(&names(rules) | &names(page)) - &known, BTreeSet::new());
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(
            page.contains(alert) && include_str!("../../ops/alerts.test.yml").contains(alert),
            "{alert}"
        );
    }
    for line in exported.lines().filter(|line| !line.starts_with('#') && line.contains('{')) {
        assert!(
            line.contains("{region=")
                && line.matches("=\"").count() <= 1 + usize::from(line.contains(",le="))
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_caches_of_a_process_add_up_and_report_at_their_end() {
    static ROWS: Region<i64, String> = Region::new("counted");
    static KIND: Tag<i64> = Tag::new("counted");
    LazyLock::force(&METRICS);
    let rig = Rig::paused_with(Mode::Both, beside_the_blog).await;
    let slowly = async || {
        pass(40).await;
        "x".repeat(1_000)
    };
    for node in [&rig.a, &rig.b].repeat(3) {
        node.cache.scope(ROWS.get_or_load(1, slowly)).await;
    }
    rig.a.cache.scope(KIND.invalidate(1)).await;
    pass(1_001).await;
    let counted = |names: [&str; 3]| names.map(|name| sample(name, "counted").unwrap());
    assert_eq!(counted(["l1_hits_total", "l2_hits_total", "loads_value_total"]), [4.0, 1.0, 1.0]);
    assert_eq!(
        counted(["l1_size", "load_duration_seconds_sum", "l2_duration_seconds_count"]),
        [2.0, 0.04, 3.0]
    );
    assert!((1_000.0..1_100.0).contains(&sample("value_size_bytes_sum", "counted").unwrap()));
    assert_eq!(sample("l2_writes_accepted_total", "tag:counted"), Some(1.0));

    rig.b.cache.scope(ROWS.get_or_load(1, slowly)).await;
    rig.b.cache.shutdown().await;
    assert_eq!(counted(["l1_hits_total", "l1_size", "outbox_depth"]), [5.0, 1.0, 0.0]);
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_span_names_the_tier_that_answered_and_the_cause_of_a_miss_and_holds_the_body() {
    LazyLock::force(&METRICS);
    let log = Log::default();
    let writer = log.clone();
    let subscriber = tracing_subscriber::fmt()
        .with_span_events(FmtSpan::CLOSE)
        .with_max_level(tracing::Level::DEBUG);
    // Another thread may be the first to reach a span, which then goes by the global subscriber.
    tracing::subscriber::set_global_default(
        subscriber.with_writer(move || writer.clone()).finish(),
    )
    .unwrap();
    let tiers = || {
        let text = String::from_utf8(std::mem::take(&mut log.0.lock())).unwrap();
        let spans = text.lines().filter_map(|line| line.split_once("mtc.read{region=\"user\""));
        Vec::from_iter(spans.map(|(_, rest)| rest.split('"').nth(1).unwrap_or("body").to_owned()))
    };
    let traced = async |db: &Db| {
        tracing::info!("in the body");
        pass(1).await;
        db.select(1).await
    };
    for trace_hits in [false, true] {
        let rig = Rig::paused_with(Mode::Both, |builder| {
            beside_the_blog(builder).trace_hits(trace_hits).stale_if_error(Duration::from_hours(1))
        })
        .await;
        let read = |cache: &Cache| cache.scope(USERS.get_or_load(1, || traced(&rig.db)));
        let _: (Result<_, DbError>, _) = tokio::join!(read(&rig.a.cache), read(&rig.a.cache));
        assert_eq!(tiers(), ["body", "load", "shared"]);
        for _ in 0..2 {
            rig.b.version(1).await;
        }
        assert_eq!(tiers(), ["l2", "l1"][..=usize::from(trace_hits)]);
        rig.db.fail(true);
        pass(301_000).await;
        rig.b.version(1).await;
        assert_eq!(tiers(), ["stale"]);
    }
    for mode in [Mode::L1Only, Mode::L2Only] {
        static VIEWS: Region<(), [Option<i64>; 2]> = Region::new("traced view");
        let Rig { a, .. } = &Rig::paused_with(mode, beside_the_blog).await;
        let read = || {
            a.cache.scope(VIEWS.get_or_load((), async || [a.version(1).await, a.version(2).await]))
        };
        read().await;
        a.save(2, "new").await.unwrap();
        read().await;
        let id = a.cache.scope(USERS.inspect(2)).await.unwrap().id;
        let text = String::from_utf8(std::mem::take(&mut log.0.lock())).unwrap();
        assert!(text.contains(&format!(
            "region=\"traced view\" dependency=\"user\" dependency_id=\"{id}\""
        )));
    }
}

#[tokio::test(start_paused = true)]
async fn an_outage_shows_in_the_gauges_that_its_alerts_use() {
    LazyLock::force(&METRICS);
    let rig = Rig::paused_with(Mode::Both, beside_the_blog).await;
    for down in [true, false] {
        rig.a.faults.partition(down);
        pass(3_001).await;
        let exported = METRICS.render();
        for gauge in ["mtc_l2_down", "mtc_l1_untrusted"] {
            assert!(exported.contains(&format!("\n{gauge} {}\n", u8::from(down))), "{gauge}");
        }
    }
}

/// The blog is linked in, and it has a region called `user` as the harness does.
fn beside_the_blog(builder: mtc_runtime::Builder) -> mtc_runtime::Builder {
    builder.discover_regions(false)
}
