//! Whether the dependencies that an entry from L2 lists are still as they were. One round trip asks for all.

use std::{sync::Arc, time::Duration};

use super::{Fetch, lookup::tag_life};
use crate::{
    protocol::{Dependency, Envelope, Id, Target},
    shared::{Lane, SharedCache},
    store::{Command, PlainLookup, Reply},
};

/// Why an entry's dependencies have made it void.
#[derive(Clone, Copy)]
pub(super) struct Outdated {
    /// The first that has changed.
    pub cause: Target,
    /// Whether L2 has only lost or dropped the records of those that have, so that no write is known of.
    pub is_lost: bool,
}

pub(super) fn listed(reply: &Reply) -> Vec<Dependency> {
    Envelope::open(&reply.record.body)
        .map(|(envelope, _)| envelope.dependencies)
        .unwrap_or_default()
}

/// Whether the call has yet to ask for the id. One whose write is pending here is never asked for, so that no
/// entry which depends on it counts as valid.
pub(super) fn is_unknown(fetch: &Fetch, id: Id) -> bool {
    fetch.l2.token(id).is_none() && !fetch.reader.writes.is_pending(id)
}

/// Gives the ids that L2 did not answer for, in order.
pub(super) async fn ask_for(
    fetch: &mut Fetch,
    shared: &Arc<SharedCache>,
    lane: Lane,
    dependencies: Vec<Dependency>,
) -> Vec<Id> {
    let partitions = fetch.reader.local.partitions();
    let with_ids =
        |dependency: Dependency| partitions.ids(dependency.target).map(|id| (id, dependency));
    let mut wanted: Vec<_> = dependencies.into_iter().flat_map(with_ids).collect();
    if wanted.is_empty() {
        return Vec::new();
    }
    wanted.sort_unstable_by_key(|(id, _)| *id);
    wanted.dedup_by_key(|(id, _)| *id);
    wanted.retain(|(id, _)| is_unknown(fetch, *id));
    let (make, life) = (shared.commands(), tag_life(fetch, Duration::ZERO));
    let command = |&(id, Dependency { target, etag }): &(Id, Dependency)| match target {
        // The script keeps a tag's generation alive. A region's far outlasts its entries.
        Target::Tag { .. } => make.tag(id, life),
        _ if id == target.id() => make.check(id, etag.is_large()),
        _ => Command { plain_lookup: Some(PlainLookup::Get), ..make.tag(id, life) },
    };
    let commands: Vec<_> = wanted.iter().map(command).collect();
    if !commands.is_empty() {
        let replies = Box::pin(fetch.l2.send(shared, &fetch.region, lane, commands)).await;
        wanted.iter().zip(replies).for_each(|((id, _), reply)| fetch.l2.note(*id, reply.as_ref()));
    }
    wanted.into_iter().map(|(id, _)| id).filter(|id| fetch.l2.token(*id).is_none()).collect()
}

/// [`ask_for`] the dependencies of these entries.
pub(super) async fn ask_for_listed(
    fetch: &mut Fetch,
    shared: &Arc<SharedCache>,
    entries: &[Option<Reply>],
) -> Vec<Id> {
    let dependencies = entries.iter().flatten().flat_map(listed).collect();
    ask_for(fetch, shared, Lane::for_lookup(entries.len()), dependencies).await
}

pub(super) fn is_current(fetch: &Fetch, dependency: Dependency) -> bool {
    fetch.etag(dependency.target).is_some_and(|etag| etag.matches(dependency.etag))
}

pub(super) fn check(fetch: &Fetch, list: &[Dependency]) -> Result<(), Outdated> {
    let mut changed = list.iter().filter(|dependency| !is_current(fetch, **dependency)).peekable();
    let Some(cause) = changed.peek().map(|first| first.target) else { return Ok(()) };
    Err(Outdated { cause, is_lost: changed.all(|it| fetch.l2.is_absent(it.target.id())) })
}

/// Has this node drop what it built on the states that have gone, before the entry is built again.
pub(super) fn drop_outdated_copies(fetch: &Fetch, reply: &Reply) {
    let has_changed =
        |it: &Dependency| fetch.etag(it.target).is_some_and(|now| !now.matches(it.etag));
    for dependency in listed(reply).into_iter().filter(has_changed) {
        fetch.reader.local.drop_copies_of(dependency);
    }
}
