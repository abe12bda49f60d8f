//! Settings from a file or the environment.

mod values;

use serde::Deserialize;
use std::{collections::BTreeMap, fmt};

use self::values::{Count, Fraction, OrOff, Plain, Secret, Servers, Setting, Size, Span, Text};
use crate::{BuildError, Builder, node::Configured, settings::Overrides};

/// Declares the fields, each with the name of its setting. Nothing is flattened, since serde can then
/// neither refuse unknown fields nor read numbers from the environment's text.
macro_rules! config {
    (
        regions { $($regional:ident: $Regional:ty,)* }
        builder { $($general:ident: $General:ty,)* }
    ) => {
        /// Settings for [`Builder::config`], to deserialize from a file or the environment.
        ///
        /// Each field is optional and has the name of the builder's method. `regions.<name>` holds one
        /// region's. Spans of time are text such as `30s`, sizes may be too, such as `64 MiB`, and `off`
        /// turns off what can be. An unknown field is an error.
        ///
        /// ```toml
        /// redis = "redis://cache.internal:6379"
        /// ttl = "10m"
        ///
        /// [regions.user]
        /// stale_if_error = "1h"
        /// ```
        #[derive(Clone, Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct Config {
            $($regional: Option<$Regional>,)*
            $($general: Option<$General>,)*
            redis_sentinel: Option<Servers>,
            redis_sentinel_name: Option<Text>,
            regions: BTreeMap<String, RegionConfig>,
        }

        #[derive(Clone, Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        struct RegionConfig {
            $($regional: Option<$Regional>,)*
        }

        impl RegionConfig {
            fn overrides(self) -> Overrides {
                Overrides { $($regional: self.$regional.map(Setting::into_setting),)* }
            }
        }

        impl Config {
            fn apply_settings(&mut self, mut builder: Builder) -> Builder {
                $(if let Some(value) = self.$general.take() {
                    builder = builder.$general(value.into_plain());
                })*
                builder.region_defaults(&RegionConfig { $($regional: self.$regional.take(),)* }.overrides())
            }
        }
    };
}

config! {
    regions {
        enabled: bool,
        ttl: Span,
        ttl_jitter: Fraction,
        missing_ttl: OrOff<Span>,
        tombstone_ttl: Span,
        l1_ttl: Span,
        l1_idle_ttl: OrOff<Span>,
        l1_capacity: Count<u64>,
        l1_max_bytes: OrOff<Size>,
        l2_only: bool,
        max_value_size: Size,
        load_wait: Span,
        refresh_ahead: OrOff<Span>,
        stale_if_error: OrOff<Span>,
        load_deadline: OrOff<Span>,
        max_loads: OrOff<Count<u32>>,
        sliding_ttl: bool,
        audit: Fraction,
        track_hot_keys: bool,
        trace_hits: bool,
    }
    builder {
        redis: Text,
        redis_cluster: Servers,
        redis_username: Text,
        redis_password: Secret,
        key_prefix: Text,
        channel: Text,
        max_staleness: Span,
        settle: Span,
        l2_timeout: Span,
        connect_timeout: Span,
        breaker: bool,
        lease: Span,
        replay_batch: Count<usize>,
        replay_interval: Span,
        outbox_capacity: Count<usize>,
        shutdown_timeout: Span,
        share_runtime: bool,
    }
}

/// What is checked only once the builder has all its regions.
#[derive(Default)]
pub(crate) struct Deferred {
    regions: Vec<(String, Overrides)>,
    problem: Option<(&'static str, &'static str)>,
}

impl Builder {
    /// Takes every setting that `config` has, as if its method were called here. Those for one region
    /// win over the region's own, and need it to be given to [`region`](Self::region).
    pub fn config(mut self, mut config: Config) -> Self {
        let servers = [
            config.redis.is_some(),
            config.redis_cluster.is_some(),
            config.redis_sentinel.is_some(),
        ];
        if servers.into_iter().filter(|given| *given).count() > 1 {
            self.configured.problem =
                Some(("redis", "give just one of `redis`, `redis_cluster` and `redis_sentinel`"));
        }
        // A deployment often sets every variable, and leaves those empty that do not apply.
        config.redis_username.take_if(|name| name.0.is_empty());
        config.redis_password.take_if(|password| password.0.is_empty());
        self = config.apply_settings(self);
        let regions = config.regions.into_iter().map(|(name, region)| (name, region.overrides()));
        self.configured.regions.extend(regions);
        match (config.redis_sentinel, config.redis_sentinel_name) {
            (Some(sentinels), Some(name)) => {
                return self.redis_sentinel(sentinels.into_plain(), name.into_plain());
            }
            (None, None) => {}
            _ => {
                self.configured.problem =
                    Some(("redis_sentinel", "and `redis_sentinel_name` need each other"));
            }
        }
        self
    }
}

impl Deferred {
    /// Each configured region's settings, by the name that it has among those `declared`.
    pub fn resolve(&self, declared: &[&'static str]) -> Result<Configured, BuildError> {
        if let Some((name, problem)) = self.problem {
            return Err(BuildError::setting(name, problem));
        }
        let mut configured = Configured::default();
        for (name, overrides) in &self.regions {
            let known = configured.entry(find(name, declared)?).or_insert(Overrides::NONE);
            *known = overrides.or(known);
        }
        Ok(configured)
    }
}

/// The name of a variable loses case and punctuation, so those count only where they have to.
fn find(name: &str, declared: &[&'static str]) -> Result<&'static str, BuildError> {
    let fold = |name: &str| name.to_lowercase().replace(|c: char| !c.is_alphanumeric(), "_");
    let alike: std::collections::BTreeSet<_> =
        declared.iter().copied().filter(|known| fold(known) == fold(name)).collect();
    let only = alike.first().filter(|_| alike.len() == 1);
    alike.get(name).or(only).copied().ok_or_else(|| {
        let known: Vec<_> = declared.iter().map(|name| format!("`{name}`")).collect();
        let known = if known.is_empty() { "none".to_owned() } else { known.join(", ") };
        let problem =
            format!("no region is called `{name}`; the builder's `region` was given {known}");
        BuildError::setting("regions", problem)
    })
}

impl fmt::Debug for Config {
    /// Its URLs may hold passwords.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config").field("regions", &self.regions.keys()).finish_non_exhaustive()
    }
}
