//! What each tier holds for a key, without a flight or a lease.

use serde::Serialize;
use std::{sync::Arc, time::Duration};

use super::{
    Fetch,
    found::{self, FromL2},
    l1::usable_until,
    lookup::peek,
    validate,
};
use crate::{
    local::{Dependencies, LocalCache},
    protocol::{Dependency, State, Target},
    shared::SharedCache,
};

/// What each tier holds for one key. From [`Region::inspect`](crate::Region::inspect). It has neither the key nor its value.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Inspection {
    /// On this node.
    pub l1: TierEntry,
    /// In Redis.
    pub l2: TierEntry,
    /// The name under which Redis has the entry. `None` without an L2.
    pub redis_key: Option<String>,
    /// The hash that stands for the key in Redis, in traces and in other entries' dependencies.
    pub id: String,
    /// The entry's tags, and the keys and tags of every read that built it. They are those of the entry in
    /// Redis if that has any, and otherwise those of the entry on this node.
    pub dependencies: Vec<EntryDependency>,
}

/// Something whose write invalidates an entry.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct EntryDependency {
    /// What it is.
    pub kind: DependencyKind,
    /// The name of its region or kind of tag. `None` if this node has no such declaration.
    pub name: Option<&'static str>,
    /// Its hash. For a key, that is the [`id`](Inspection::id) of the key's own inspection.
    pub id: String,
    /// Whether it is known to have changed, which has made the entry void.
    pub has_changed: bool,
}

/// The kind of an [`EntryDependency`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DependencyKind {
    /// One key of a region.
    Key,
    /// One tag.
    Tag,
    /// Every key of a region or every tag of a kind, because the entry was built from too many of them.
    All,
}

impl EntryDependency {
    fn new(local: &LocalCache, target: Target, has_changed: bool) -> Self {
        let kind = match target {
            _ if target == target.whole() => DependencyKind::All,
            Target::Tag { .. } => DependencyKind::Tag,
            _ => DependencyKind::Key,
        };
        let name = local.region(target.region()).map(|region| region.name);
        Self { kind, name, id: target.id().to_text(), has_changed }
    }

    fn all_of(local: &LocalCache, all: &Dependencies) -> Vec<Self> {
        let cause = all.cause();
        let own = all.list().iter().map(|it| Self::new(local, it.target, Some(it.target) == cause));
        let foreign = all.foreign().iter();
        let foreign =
            foreign.filter_map(|(cache, all)| Some(Self::all_of(&*cache.local.upgrade()?, all)));
        own.chain(foreign.flatten()).collect()
    }
}

/// What one tier holds for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct TierEntry {
    /// What a read makes of it.
    pub state: EntryState,
    /// The row's version; for a fence, the lowest that a load may store.
    pub version: Option<i64>,
    /// How long it stays in this state, unless it is written.
    pub remaining: Option<Duration>,
}

/// The state of a [`TierEntry`]. Only the first three answer a read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum EntryState {
    /// The row.
    Value,
    /// The row is gone.
    Tombstone,
    /// A load found no row.
    Missing,
    /// A write has left it in doubt, until a load fills it.
    Fence,
    /// A value that only `stale_if_error` would serve.
    Stale,
    /// An answer of no use: expired, cleared, of another shape, or one that the node cannot vouch for.
    Void,
    /// There is nothing, or no such tier.
    Absent,
    /// Redis did not answer.
    Unknown,
}

impl TierEntry {
    fn bare(state: EntryState) -> Self {
        Self { state, version: None, remaining: None }
    }
}

impl EntryState {
    fn of(state: State) -> Self {
        match state {
            State::Value => Self::Value,
            State::Tombstone => Self::Tombstone,
            State::Missing => Self::Missing,
            State::Fence => Self::Fence,
            State::Absent | State::Generation => Self::Absent,
        }
    }
}

impl Inspection {
    pub(crate) fn has_answer(&self) -> bool {
        use EntryState::{Missing, Tombstone, Value};
        [self.l1, self.l2].iter().any(|tier| matches!(tier.state, Value | Tombstone | Missing))
    }
}

/// For a fetch of one key.
pub(crate) async fn inspect(fetch: &mut Fetch) -> Inspection {
    let absent = TierEntry::bare(EntryState::Absent);
    let l1 = in_l1(fetch).unwrap_or(absent);
    let mut found = Inspection {
        l1,
        l2: absent,
        redis_key: None,
        id: fetch.id(0).to_text(),
        dependencies: dependencies_in_l1(fetch).unwrap_or_default(),
    };
    if let Some(shared) = fetch.reader.shared.clone() {
        let l2 = in_l2(fetch, &shared, &mut found.dependencies).await;
        found.l2 = l2.unwrap_or(TierEntry::bare(EntryState::Unknown));
        found.redis_key = Some(shared.commands().entry_key(fetch.id(0)));
    }
    found
}

fn dependencies_in_l1(fetch: &Fetch) -> Option<Vec<EntryDependency>> {
    let wanted = &fetch.wanted[0];
    let all = fetch
        .region
        .l1
        .entries()?
        .lend(wanted.slot, &*wanted.key, |meta, _| meta.dependencies().cloned())?;
    Some(EntryDependency::all_of(&fetch.reader.local, &all))
}

fn in_l1(fetch: &Fetch) -> Option<TierEntry> {
    let (wanted, trust, now) = (&fetch.wanted[0], fetch.reader.local.trust(), fetch.now());
    fetch.region.l1.entries()?.lend(wanted.slot, &*wanted.key, |meta, _| {
        let ends = meta.expires().min(meta.idle_at());
        let (state, until) = match usable_until(&fetch.region, meta, &fetch.options, &trust) {
            Some(trusted) if now < ends.min(trusted) => (
                EntryState::of(meta.traits().state),
                Some(if now < trust.until_for(fetch.region.own(meta.stamp())) {
                    ends
                } else {
                    ends.min(trusted)
                }),
            ),
            Some(trusted) if Some(now) < meta.stale_until(trusted) => {
                (EntryState::Stale, meta.stale_until(trusted))
            }
            _ => (EntryState::Void, None),
        };
        Some(TierEntry {
            state,
            version: meta.version(),
            remaining: until.map(|until| until.since(now)),
        })
    })
}

async fn in_l2(
    fetch: &mut Fetch,
    shared: &Arc<SharedCache>,
    dependencies: &mut Vec<EntryDependency>,
) -> Option<TierEntry> {
    let asked = fetch.now();
    let replies = peek(fetch, shared, &[0]).await;
    fetch.l2.token(fetch.part(0))?;
    validate::ask_for_listed(fetch, shared, &replies).await.is_empty().then_some(())?;
    let reply = replies.first()?.as_ref()?;
    let (record, listed) = (&reply.record, validate::listed(reply));
    if !listed.is_empty() {
        let describe = |it: Dependency| {
            EntryDependency::new(&fetch.reader.local, it.target, !validate::is_current(fetch, it))
        };
        *dependencies = listed.into_iter().map(describe).collect();
    }
    let (state, remaining) = match found::open(fetch, 0, reply, asked) {
        Ok(FromL2 { expired: true, entry, .. }) => (EntryState::Stale, Some(entry.grace)),
        Ok(FromL2 { entry, .. }) => (EntryState::of(record.state), Some(entry.ends.since(asked))),
        Err(_) if record.state.answers() => (EntryState::Void, None),
        Err(_) => {
            let left = record.expires_at.checked_sub(reply.now).map(Duration::from_millis);
            (EntryState::of(record.state), left.filter(|left| !left.is_zero()))
        }
    };
    Some(TierEntry { state, version: record.version, remaining })
}
