//! Which of the followers invalidates. Two at once cost loads and nothing else, so this needs no consensus.

use std::time::Duration;

use crate::{
    protocol::{FeedMessage, FeedNews, Moment, Token},
    telemetry::FeedRole,
};

/// A follower gives up on another whose confirmed markers are not in its own log for this long. That one is far
/// behind, or reads another database.
const PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Election {
    own: Token,
    /// How long another follower may say nothing.
    silence: Duration,
    role: FeedRole,
    /// When another has last started a marker, and which one has last confirmed one and when.
    started_at: Moment,
    confirmed: (Token, Moment),
    /// When such a confirmation was last found to be of a marker in this follower's log.
    matched_at: Moment,
    /// The last other follower that was heard to be ready or joining, with when.
    successor: Option<(FeedMessage, Moment)>,
}

impl Election {
    pub fn new(own: Token, silence: Duration, now: Moment) -> Self {
        let (role, confirmed) = (FeedRole::Joining, (Token::NONE, now));
        Self { own, silence, role, started_at: now, confirmed, matched_at: now, successor: None }
    }

    pub fn role(&self) -> FeedRole {
        self.role
    }

    pub fn hear(&mut self, message: FeedMessage, now: Moment) {
        let FeedMessage { follower, news, .. } = message;
        match news {
            FeedNews::Started(_) => self.started_at = now,
            FeedNews::Confirmed(_) => self.confirmed = (follower, now),
            FeedNews::Joining if self.has_successor(now) => {}
            FeedNews::Joining | FeedNews::Ready => self.successor = Some((message, now)),
            FeedNews::Leaving => {
                self.successor.take_if(|(successor, _)| successor.follower == follower);
                if self.confirmed.0 == follower {
                    (self.started_at, self.confirmed) = Default::default();
                }
            }
        }
    }

    /// Another follower has confirmed a marker of this one's log, and with it all that came before the log's start.
    pub fn note_match(&mut self, now: Moment) {
        self.matched_at = now;
        if self.role != FeedRole::Active
            || self.confirmed.0.0 < self.own.0 && self.confirmed.0 != Token::NONE
        {
            self.role = FeedRole::Standby;
        }
    }

    /// A follower that is joining would have to clear the regions, so it waits for one that is only slow.
    pub fn take_over_if_due(&mut self, now: Moment) {
        let is_silent = |since: Moment| since == Moment::default() || since + self.silence <= now;
        let is_gone = is_silent(self.confirmed.1)
            && (self.role == FeedRole::Standby || is_silent(self.started_at));
        if is_gone || self.matched_at + PATIENCE <= now {
            self.role = FeedRole::Active;
        }
    }

    /// Whether another follower could take over now.
    pub fn has_successor(&self, now: Moment) -> bool {
        self.recent_successor(now) == Some(FeedNews::Ready)
    }

    pub fn expects_successor(&self, now: Moment) -> bool {
        self.recent_successor(now).is_some()
    }

    fn recent_successor(&self, now: Moment) -> Option<FeedNews> {
        self.successor.filter(|(_, at)| now < *at + self.silence).map(|(message, _)| message.news)
    }
}

#[test]
fn a_standby_takes_over_sooner_than_a_joiner_and_the_lower_of_two_stays_active() {
    use {
        FeedNews::{Confirmed, Leaving, Started},
        FeedRole::{Active, Joining, Standby},
    };
    let at = |millis: u64| Moment(1) + Duration::from_millis(millis);
    let mut election = Election::new(Token(5), Duration::from_millis(100), at(0));
    let mut role_after = |millis, follower, news, matches| {
        election.hear(FeedMessage { follower: Token(follower), partition: 0, news }, at(millis));
        if matches {
            election.note_match(at(millis));
        }
        election.take_over_if_due(at(millis));
        election.role()
    };
    let marker = Token(1);
    assert_eq!(role_after(900, 9, Started(marker), false), Joining);
    assert_eq!(role_after(910, 9, Confirmed(marker), true), Standby);
    assert_eq!(role_after(1_009, 9, Started(marker), false), Standby);
    assert_eq!(role_after(1_010, 9, Started(marker), false), Active);
    assert_eq!(role_after(1_020, 9, Confirmed(marker), true), Active);
    assert_eq!(role_after(1_030, 2, Confirmed(marker), true), Standby);
    assert_eq!(role_after(1_031, 2, Leaving, false), Active);
    assert_eq!(role_after(1_040, 3, Confirmed(marker), true), Standby);
    assert_eq!(role_after(6_040, 3, Confirmed(marker), false), Active);
}
