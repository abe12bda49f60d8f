//! What becomes of the answers that a read's body found.

use bytes::Bytes;
use std::{sync::Arc, time::Duration};

use super::{Fetch, Stage};
use crate::{
    call::{Options, seal, tag_ids},
    clock::{Moment, millis},
    codec::Unstorable,
    l1::{Held, Row, SharedRow},
    l2::Command,
    node::{Link, Pulse, stripes},
    protocol::{Answer, Envelope, Id, Op, State},
};

/// One key's answer from the body.
#[derive(Clone)]
pub(super) struct Loaded {
    row: SharedRow,
    state: State,
    version: Option<i64>,
    until: Moment,
    /// Whether `until` comes from the attribute, and so has to be kept to exactly.
    timed: bool,
    tags: Option<Vec<Id>>,
    fate: Fate,
}

#[derive(Clone)]
enum Fate {
    /// For L2, as these bytes, if there is a lease.
    Send(Bytes),
    /// L2 has no say, so the claim alone decides about L1.
    Keep,
    /// For the key's waiters, but for neither tier.
    Share,
    /// For this call alone.
    Withhold,
}

impl<K: Clone + Eq + Send + Sync, V: Clone + Send + Sync> Fetch<K, V> {
    /// Takes what the body found for a key. `with_ret` sets the options that depend on the value.
    pub fn loaded(
        &mut self,
        place: usize,
        value: Option<V>,
        with_ret: impl FnOnce(&V, &mut Options),
    ) {
        let (node, state) = (&self.node, &self.state);
        let mut options = self.options.clone();
        if let Some(value) = &value {
            with_ret(value, &mut options);
            options.start_ttl(self.load_ended);
        }
        let (now, found) = (node.now(), value.is_some());
        let ttl = options.ttl_left(now).unwrap_or(state.settings.ttl);
        let ttl =
            if found { node.jittered(state, ttl) } else { ttl.min(state.settings.missing_ttl) };
        let tags = match &options.tags {
            Some(labels) => tag_ids(node, state, self.tags.as_deref().unwrap_or_default(), labels),
            None => self.tags.clone(),
        };
        // It may have ended long before, and so before a waiter came.
        let ended = found && ttl.is_zero();
        let fate = if !options.when || ended || (options.tags.is_some() && tags.is_none()) {
            Fate::Withhold
        } else {
            match value
                .as_ref()
                .map_or(Ok(Bytes::new()), |value| seal(node, state, self.region, value))
            {
                _ if ttl.is_zero() => Fate::Share,
                Ok(sealed) => Fate::Send(sealed),
                Err(Unstorable::TooLarge) => Fate::Share,
                Err(_) => Fate::Keep,
            }
        };
        if found { &state.counters.loads_value } else { &state.counters.loads_none }.bump();
        let wanted = &mut self.wanted[place];
        wanted.loaded = Some(Loaded {
            state: if found { State::Value } else { State::Missing },
            version: options.version_of(self.region, value.as_ref()).filter(|_| found),
            row: Arc::new(Row { key: wanted.key.clone(), value }),
            until: now + ttl,
            timed: options.ttl_left(now).is_some(),
            tags,
            fate,
        });
    }

    /// What the body found, even if a write overtook it.
    #[expect(clippy::option_option, reason = "no answer is not the answer that there is no row")]
    pub fn own_answer(&self, place: usize) -> Option<Option<V>> {
        Some(self.wanted[place].loaded.as_ref()?.row.downcast_ref::<Row<K, V>>()?.value.clone())
    }

    /// Leaves every key answered, and ends the flights.
    pub async fn store(&mut self) {
        let node = Arc::clone(&self.node);
        if let (Some(link), Some(lead)) = (&node.link, &self.lead) {
            let pulse = Arc::clone(&lead.crew.pulse);
            let sent = Pulse::watch(Some(&pulse), self.send(link)).await;
            if sent.is_none() {
                self.state.counters.l2_stores_failed.add(self.sendable().count() as u64);
            }
        }
        for place in self.places(|stage| matches!(stage, Stage::Load(_))) {
            let Some((mut held, fate)) = self.own(place, Moment::NEVER) else { continue };
            match fate {
                Fate::Send(_) if node.link.is_some() && self.region.sealer.is_some() => {
                    // L2 had no chance to refuse a row from a lagging replica.
                    held.expires = held.expires.min(node.now() + node.settings.settle);
                    self.keep(place, held);
                }
                Fate::Send(_) | Fate::Keep => self.keep(place, held),
                Fate::Share => self.share(place, Arc::new(held)),
                Fate::Withhold => self.wanted[place].stage = Stage::Answered(held.row),
            }
        }
        self.give_up();
    }

    /// The body's answer for a key, as L1 would hold it until `limit` at the latest.
    fn own(&self, place: usize, limit: Moment) -> Option<(Held, Fate)> {
        let wanted = &self.wanted[place];
        let Loaded { row, state, version, until, timed, tags, fate } = wanted.loaded.clone()?;
        let expires = limit.min(until).min(self.node.now() + self.state.settings.l1_ttl);
        let claim = wanted.flight.as_ref()?.claim.clone();
        Some((Held { claim, expires, state, version, row, timed, tags: tags.map(stripes) }, fate))
    }

    fn sendable(&self) -> impl Iterator<Item = (usize, &Loaded)> {
        self.wanted.iter().enumerate().filter_map(|(place, wanted)| {
            match (&wanted.stage, &wanted.loaded) {
                (Stage::Load(Some(_)), Some(loaded @ Loaded { fate: Fate::Send(_), .. })) => {
                    Some((place, loaded))
                }
                _ => None,
            }
        })
    }

    /// One round trip, and one before it if the values have tags that the call did not know of.
    async fn send(&mut self, link: &Link) -> Option<()> {
        self.ask_for_late_tags(link).await?;
        let fills: Vec<_> = self
            .sendable()
            .map(|(place, loaded)| (place, self.fill(link, place, loaded)))
            .collect();
        let (mut places, mut commands) = (Vec::new(), Vec::new());
        for (place, fill) in fills {
            match fill {
                Some(command) => {
                    places.push(place);
                    commands.push(command);
                }
                None => self.rejected(place, None),
            }
        }
        if commands.is_empty() {
            return Some(());
        }
        let asked = self.node.now();
        let replies = self.node.ask(commands, &mut self.budget).await?;
        for (place, reply) in places.into_iter().zip(replies) {
            // Stored or refused, the lease has ended.
            self.wanted[place].flight.as_ref()?.lease.lock().take();
            if reply.granted {
                self.state.counters.l2_stores_accepted.bump();
                let left =
                    Duration::from_millis(reply.record.answers_until.saturating_sub(reply.now));
                self.keep(place, self.own(place, asked + left)?.0);
            } else {
                self.rejected(place, self.open(place, &reply, asked));
            }
        }
        Some(())
    }

    /// A rejected load fills no L1. It answers with what L2 has `instead` only if that is newer by its
    /// version: L2 may by now be a replica that has gone back in time.
    fn rejected(&mut self, place: usize, instead: Option<Held>) {
        self.state.counters.l2_stores_rejected.bump();
        self.state.count_fill(false);
        let Some((own, _)) = self.own(place, Moment::NEVER) else { return };
        let newer = |other: &Held| match other.state {
            State::Tombstone => own.version.is_some() && other.version >= own.version,
            _ => own.version.is_some() && other.version > own.version,
        };
        self.share(place, Arc::new(instead.filter(newer).unwrap_or(own)));
    }

    /// A generation that is asked for after the body counts only if it is from before the body: it
    /// is older than the call, or else no tag at all has been written meanwhile.
    async fn ask_for_late_tags(&mut self, link: &Link) -> Option<()> {
        let node = Arc::clone(&self.node);
        let tags = self.sendable().flat_map(|(_, loaded)| loaded.tags.iter().flatten().copied());
        let tags = self.unknown(tags);
        if tags.is_empty() {
            return Some(());
        }
        let life = self.sendable().map(|(_, loaded)| loaded.until.since(self.began)).max()?;
        let mut commands: Vec<_> =
            tags.iter().map(|tag| node.tag_command(link, *tag, life)).collect();
        commands.push(node.any_tag_command(link));
        let replies = node.ask(commands, &mut self.budget).await?;
        let quiet = self.generations.get(&Id::any_tag(&node.app))
            == Some(&replies.last()?.record.generation);
        // Both clocks are cut to whole milliseconds.
        let elapsed = millis(node.now().since(self.load_began)) + 2;
        for (tag, reply) in tags.into_iter().zip(replies) {
            if quiet || reply.now.saturating_sub(reply.record.answers_until) > elapsed {
                self.generations.insert(tag, reply.record.generation);
            }
        }
        Some(())
    }

    /// `None` if one of the answer's tags may have been written while the body ran.
    fn fill(&self, link: &Link, place: usize, loaded: &Loaded) -> Option<Command> {
        let (node, wanted) = (&self.node, &self.wanted[place]);
        let (Stage::Load(Some(lease)), Fate::Send(sealed)) = (&wanted.stage, &loaded.fate) else {
            return None;
        };
        let stamp = |id: &Id| Some((*id, *self.generations.get(id)?));
        let tags = match &loaded.tags {
            Some(tags) => Some(tags.iter().map(stamp).collect::<Option<_>>()?),
            None => None,
        };
        let (wall, ttl) = (node.executor.clock.wall(), millis(loaded.until.since(node.now())));
        let answer = Answer {
            version: loaded.version,
            ttl,
            serial: *lease,
            generation: stamp(&self.state.id)?.1,
            body: Envelope { not_after: loaded.timed.then_some(wall + ttl), tags }.around(sealed),
        };
        let (found, settle) = (loaded.state == State::Value, millis(node.settings.settle));
        Some(link.on_entry(wanted.id, Op::Fill { lease: *lease, found, answer, settle }))
    }
}
