//! Barriers that order a race.

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

/// Places in some code at which a test can hold the next passer.
pub struct Gates<P>(Mutex<Vec<(P, Signals)>>);

#[derive(Clone, Default)]
struct Signals {
    reached: CancellationToken,
    open: CancellationToken,
}

/// Holds one passer until it is opened or dropped.
pub struct Gate(Signals);

impl<P> Default for Gates<P> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<P: PartialEq> Gates<P> {
    pub fn hold(&self, place: P) -> Gate {
        let signals = Signals::default();
        self.0.lock().push((place, signals.clone()));
        Gate(signals)
    }

    pub async fn pass(&self, place: P) {
        let held = self.0.lock().extract_if(.., |gate| gate.0 == place).next();
        if let Some((_, signals)) = held {
            signals.reached.cancel();
            signals.open.cancelled().await;
        }
    }
}

impl Gate {
    pub async fn reached(&self) {
        let reached = tokio::time::timeout(crate::PATIENCE, self.0.reached.cancelled()).await;
        assert!(reached.is_ok(), "nothing came to the gate");
    }

    pub fn open(self) {}
}

impl Drop for Gate {
    fn drop(&mut self) {
        self.0.open.cancel();
    }
}
