//! The right to read the log. There are two seats, each a lease in L2, so that a database has few readers.

use std::{sync::Arc, time::Duration};

use crate::{
    protocol::{Id, Op, Token, millis},
    shared::{Lane, SharedCache},
};

const SEATS: u8 = 2;
const LEASE: Duration = Duration::from_millis(1_500);

pub(super) struct Seats {
    shared: Arc<SharedCache>,
    feed: Token,
    holder: Token,
    held: Option<Id>,
}

impl Seats {
    pub fn new(shared: &Arc<SharedCache>, feed: Token, holder: Token) -> Self {
        Self { shared: Arc::clone(shared), feed, holder, held: None }
    }

    /// Renews its seat or takes a free one, and tells whether it has one. `None` if L2 does not say.
    pub async fn hold(&mut self) -> Option<bool> {
        let (lease, lease_for) = (self.holder, millis(LEASE));
        if let Some(seat) = self.held
            && self.ask(seat, Op::Renew { lease, lease_for }).await?
        {
            return Some(true);
        }
        self.held = None;
        let mut outcome = Some(false);
        for number in 0..SEATS {
            let name = [&self.feed.0.to_be_bytes()[..], &[number]].concat();
            let seat = Id::tag(self.shared.app(), "mtc: followers", &name);
            match self
                .ask(
                    seat,
                    Op::Read { lease, lease_for, generation: Token::NONE, unusable: Token::NONE },
                )
                .await
            {
                Some(true) => {
                    self.held = Some(seat);
                    return Some(true);
                }
                Some(false) => {}
                None => outcome = None,
            }
        }
        outcome
    }

    pub async fn release(&mut self) {
        if let Some(seat) = self.held.take() {
            self.ask(seat, Op::Renew { lease: self.holder, lease_for: 0 }).await;
        }
    }

    async fn ask(&self, seat: Id, op: Op) -> Option<bool> {
        let command = self.shared.commands().on_entry(seat, op);
        Some(self.shared.ask_now(Lane::Upkeep, vec![command]).await.pop()??.granted)
    }
}
