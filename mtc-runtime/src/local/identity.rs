//! The ids of keys and of tags.
//!
//! An id comes from a key's bytes, so equal keys that serialize differently have different ids. Each
//! such entry also has a tag that all its equals share, and a write of any of them invalidates that tag.

use std::sync::Arc;

use super::{LocalCache, RegionState};
use crate::{
    codec::Unstorable,
    key::{Encoded, Label, Spelling},
    protocol::{Id, Target},
    settings::{RegionSpec, Role},
};

/// The most tags that an entry may have, not counting their kinds.
const MOST_TAGS: usize = 1_000;

static EQUAL_KEYS: RegionSpec = RegionSpec::new::<(), ()>("mtc: equal keys", Role::Tag);

#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub id: Id,
    /// The tag that the key shares with its equals, if they can have other ids.
    pub equals: Option<Id>,
    /// An estimate of the key's memory.
    pub size: usize,
}

/// Why a key has no [`Identity`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Uncacheable {
    /// No entry has it.
    NotEncoded,
    /// The entry of any other key may be for one that is equal to it.
    Unforeseen,
}

impl LocalCache {
    /// `key` is `None` if it has no bytes.
    pub fn identify(
        &self,
        region: &RegionState,
        key: Option<&Encoded>,
    ) -> Result<Identity, Uncacheable> {
        let id = if region.role == Role::Tag { Id::tag } else { Id::key };
        self.identity(region, key, |bytes| id(&self.app, region.name, bytes))
    }

    fn identity(
        &self,
        region: &RegionState,
        key: Option<&Encoded>,
        id: impl Fn(&[u8]) -> Id,
    ) -> Result<Identity, Uncacheable> {
        let refuse = |reason, advice: &str| {
            if region.counters.unstorable_keys.add(1) == 0 {
                tracing::warn!(region = region.name, "a key or tag is not cached: {advice}");
            }
            Err(reason)
        };
        let Some(Encoded { bytes, spelling, size }) = key else {
            return refuse(
                Uncacheable::NotEncoded,
                "it is not equal to itself once serialized and deserialized, so it could pass for \
                 another; look for `#[serde(skip)]`, `untagged` or `Some(None)`",
            );
        };
        let equals = match spelling {
            Spelling::Unique => None,
            Spelling::Several(hashed) => Some(id(hashed).as_tag(&self.app, EQUAL_KEYS.name)),
            Spelling::Unforeseen => {
                return refuse(
                    Uncacheable::Unforeseen,
                    "its `Hash` differs from what it serializes, unlike that of others of its type, \
                     so a write of it invalidates them all; normalise such keys where they are made",
                );
            }
        };
        Ok(Identity { id: id(bytes), equals, size: *size })
    }

    /// The kind of every [`Identity::equals`].
    pub fn equal_keys(&self) -> &Arc<RegionState> {
        let add =
            || self.add_region(&EQUAL_KEYS, &self.settings.regions).unwrap_or_else(|known| known);
        self.equal_keys.get_or_init(add)
    }

    /// Adds the tags that `labels` stand for to `known`. `None` if no entry can have these tags.
    pub fn tags(
        &self,
        region: &RegionState,
        known: impl IntoIterator<Item = Target>,
        labels: &[Label],
    ) -> Option<Vec<Target>> {
        if labels.len() > MOST_TAGS {
            region.count_unstorable(Unstorable::TooManyTags);
            return None;
        }
        let mut tags = Vec::from_iter(known);
        for Label { kind, key } in labels {
            let tag = self
                .identity(region, key.as_ref(), |bytes| Id::tag(&self.app, kind, bytes))
                .ok()?;
            tags.push(Target::Tag { kind: Id::tag_kind(&self.app, kind), tag: tag.id });
            tags.extend(tag.equals.map(|equals| self.equal_keys().target(equals)));
        }
        tags.sort_unstable();
        tags.dedup();
        Some(tags)
    }
}
