//! Finds the primaries of a Cluster, or behind Sentinels, by asking a few of its servers at once.

use redis::{AsyncConnectionConfig, ConnectionInfo, aio::MultiplexedConnection};
use std::{
    collections::{HashSet, VecDeque},
    time::Duration,
};
use tokio::{
    sync::Mutex,
    task::JoinSet,
    time::{Instant, timeout_at},
};

use super::{
    Access, RedisStore, address, classify, cluster, connection, sentinel, subscription::Sources,
};
use crate::{
    l2::{
        L2Error, L2Store,
        topology::{Layout, Topology},
    },
    node::bounded,
};

/// A deposed primary still names itself, so one opinion is not enough.
const OPINIONS: usize = 3;
/// How long the others get once one has answered.
const GRACE: Duration = Duration::from_millis(50);
/// How long a claim outranks older ones after it was last heard. Epochs start again when a
/// deployment is made anew.
const MEMORY: Duration = Duration::from_secs(10);

/// One server's opinion.
#[derive(Default)]
pub(super) struct View {
    /// By partition.
    pub claims: Vec<Option<Claim>>,
    /// Those that have not failed.
    pub primaries: Vec<String>,
    /// Who else can be asked.
    pub contacts: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Claim {
    pub address: String,
    /// Of two claims, the one with the higher epoch is the newer.
    pub epoch: u64,
}

#[derive(Clone)]
enum Kind {
    Cluster(Sources),
    /// With the primary's name.
    Sentinel(String),
}

pub(crate) struct Directory {
    kind: Kind,
    /// For any contact and any primary, but for the address.
    contact: ConnectionInfo,
    primary: ConnectionInfo,
    seeds: Vec<String>,
    patience: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Those that answered last time come first.
    idle: VecDeque<Contact>,
    /// With the number of the round that asked.
    asked: JoinSet<(u64, Contact, Result<View, L2Error>)>,
    /// The addresses of both.
    known: HashSet<String>,
    round: u64,
    /// By partition, with when it was last heard.
    claims: Vec<Option<(Claim, Instant)>>,
}

struct Contact {
    address: String,
    link: Option<MultiplexedConnection>,
}

impl Directory {
    /// `patience` is for one server's answer.
    pub fn cluster(seeds: &[String], access: &Access, patience: Duration) -> Result<Self, String> {
        let (first, seeds) = address::seeds(seeds, 6379)?;
        let info = address::info(&first, access)?;
        if info.redis_settings().db() != 0 {
            return Err("a Cluster has no database but 0".into());
        }
        let (kind, state) = (Kind::Cluster(Sources::default()), Mutex::default());
        Ok(Self { kind, contact: info.clone(), primary: info, seeds, patience, state })
    }

    pub fn sentinel(
        seeds: &[String],
        name: &str,
        access: &Access,
        patience: Duration,
    ) -> Result<Self, String> {
        let (first, seeds) = address::seeds(seeds, 26379)?;
        if name.trim().is_empty() {
            return Err("the primary's name is empty".into());
        }
        let (contact, primary) =
            (address::sentinel_info(&first, access)?, address::info(&first, access)?);
        let (kind, state) = (Kind::Sentinel(name.trim().to_owned()), Mutex::default());
        Ok(Self { kind, contact, primary, seeds, patience, state })
    }

    pub fn database(&self) -> i64 {
        self.primary.redis_settings().db()
    }

    /// Asks the next contact, in a task that may outlast the round.
    fn ask(&self, state: &mut State, mut contact: Contact) {
        let (kind, round, patience) = (self.kind.clone(), state.round, self.patience);
        let client = address::client_at(&self.contact, &contact.address);
        state.asked.spawn(async move {
            let Contact { address, link } = &mut contact;
            let asking = async {
                let client = client?;
                let view = async {
                    let mut open = match link.take() {
                        Some(open) => open,
                        None => connection::open(&client, AsyncConnectionConfig::new()).await?,
                    };
                    let host = address.rsplit_once(':').unwrap_or_default().0;
                    let view = match &kind {
                        Kind::Cluster(_) => cluster::view(&mut open, host).await?,
                        Kind::Sentinel(name) => sentinel::view(&mut open, name).await?,
                    };
                    *link = Some(open);
                    Ok(view)
                };
                view.await.map_err(|error| classify_answer(&error))
            };
            let view = bounded(patience, asking).await;
            (round, contact, view)
        });
    }

    /// The opinions of this round. A contact that fails makes way for the next.
    async fn poll(&self, state: &mut State) -> Result<Vec<View>, L2Error> {
        state.round += 1;
        let (mut views, mut failure) = (Vec::new(), L2Error::unavailable("no server answers"));
        let (mut untried, mut awaited) = (state.idle.len(), 0);
        let mut deadline = Instant::now() + self.patience;
        loop {
            while untried > 0
                && awaited + views.len() < OPINIONS
                && let Some(contact) = state.idle.pop_front()
            {
                self.ask(state, contact);
                (untried, awaited) = (untried - 1, awaited + 1);
            }
            let next = if awaited > 0 {
                timeout_at(deadline, state.asked.join_next()).await.ok().flatten()
            } else {
                state.asked.try_join_next()
            };
            let Some(Ok((round, contact, view))) = next else { break };
            let place = if view.is_ok() { untried } else { state.idle.len() };
            state.idle.insert(place, contact);
            match view {
                _ if round != state.round => continue,
                Ok(view) => {
                    views.push(view);
                    deadline = deadline.min(Instant::now() + GRACE);
                }
                Err(error) if !matches!(failure, L2Error::Refused(_)) => failure = error,
                Err(_) => {}
            }
            awaited -= 1;
        }
        state.idle.make_contiguous().sort_by_key(|contact| contact.link.is_none());
        for contact in state.idle.iter_mut().skip(OPINIONS) {
            contact.link = None;
        }
        if views.is_empty() { Err(failure) } else { Ok(views) }
    }
}

impl State {
    /// From now on it asks these, and no others.
    fn know<'a>(&mut self, addresses: impl Iterator<Item = &'a String> + Clone) {
        let listed: HashSet<_> = addresses.clone().collect();
        let Self { idle, known, .. } = self;
        idle.retain(|contact| listed.contains(&contact.address) || !known.remove(&contact.address));
        let new = addresses.filter(|address| known.insert((*address).clone()));
        idle.extend(new.map(|address| Contact { address: address.clone(), link: None }));
    }

    fn merge(&mut self, views: &[View], now: Instant) -> Layout {
        for view in views {
            self.claims.resize(view.claims.len(), None);
            for (held, claim) in self.claims.iter_mut().zip(&view.claims) {
                held.take_if(|(_, heard)| *heard + MEMORY <= now);
                let stands = |claim: &&Claim| {
                    held.as_ref().is_none_or(|(held, _)| claim.epoch > held.epoch || *claim == held)
                };
                if let Some(claim) = claim.as_ref().filter(stands) {
                    *held = Some((claim.clone(), now));
                }
            }
        }
        let owners: Vec<_> =
            self.claims.iter().map(|held| Some(held.as_ref()?.0.address.clone())).collect();
        let mut spares = views.first().map(|view| view.primaries.clone()).unwrap_or_default();
        spares.retain(|spare| {
            views.iter().all(|view| view.primaries.contains(spare))
                && !owners.iter().flatten().any(|owner| owner == spare)
        });
        spares.sort_unstable();
        Layout { owners, spares }
    }
}

#[async_trait::async_trait]
impl Topology for Directory {
    fn key_suffixes(&self) -> Vec<String> {
        match self.kind {
            Kind::Cluster(_) => cluster::key_suffixes(),
            Kind::Sentinel(_) => vec![String::new()],
        }
    }

    async fn locate(&self) -> Result<Layout, L2Error> {
        let state = &mut *self.state.lock().await;
        if state.known.is_empty() {
            state.know(self.seeds.iter());
        }
        let views = self.poll(state).await?;
        state.know(views.iter().flat_map(|view| &view.contacts).chain(&self.seeds));
        Ok(state.merge(&views, Instant::now()))
    }

    fn server(&self, address: &str) -> Result<Box<dyn L2Store>, L2Error> {
        let cluster =
            if let Kind::Cluster(sources) = &self.kind { Some(sources.clone()) } else { None };
        Ok(Box::new(RedisStore::of(address::client_at(&self.primary, address)?, cluster)))
    }

    async fn disconnect(&self) {
        let mut state = std::mem::take(&mut *self.state.lock().await);
        state.asked.shutdown().await;
    }
}

fn classify_answer(error: &redis::RedisError) -> L2Error {
    let mistakes = [
        ("cluster support disabled", "this server is not part of a Cluster: use `redis`"),
        ("unknown command 'CLUSTER'", "this server is a Sentinel: use `redis_sentinel`"),
        ("unknown command 'SENTINEL'", "this server is not a Sentinel"),
        ("No such master", "the Sentinel knows no primary of that name"),
    ];
    let text = error.to_string();
    match mistakes.iter().find(|(words, _)| text.contains(words)) {
        Some((_, mistake)) => L2Error::Refused(format!("Redis: {mistake}")),
        None => classify(error),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_claim_wins_and_outranks_older_ones_for_a_while() {
        let (mut state, start) = (State::default(), Instant::now());
        let mut owner = |seconds, claims: &[(&str, u64)]| {
            let view = |&(address, epoch): &(&str, u64)| View {
                claims: vec![Some(Claim { address: address.into(), epoch })],
                ..View::default()
            };
            let views: Vec<_> = claims.iter().map(view).collect();
            state.merge(&views, start + Duration::from_secs(seconds)).owners.remove(0).unwrap()
        };
        assert_eq!(owner(0, &[("old", 1), ("new", 2), ("old", 1)]), "new");
        assert_eq!(owner(9, &[("old", 1)]), "new");
        assert_eq!(owner(9, &[("new", 2), ("old", 2)]), "new");
        assert_eq!(owner(18, &[("made anew", 0)]), "new");
        assert_eq!(owner(19, &[("made anew", 0)]), "made anew");
    }
}
