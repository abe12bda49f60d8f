use parking_lot::Mutex;
use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    ops::Bound::{Excluded, Unbounded},
};

use super::{Outbox, OutboxError, OutboxRow};

/// The default outbox. Its rows end with the process.
pub struct MemoryOutbox {
    capacity: usize,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    last_sequence: u64,
    rows: BTreeMap<u64, OutboxRow>,
    sequences: HashMap<Vec<u8>, u64>,
}

impl MemoryOutbox {
    /// An outbox of up to `capacity` rows.
    #[must_use]
    pub fn new(capacity: usize) -> Self {
        Self { capacity, queue: Mutex::default() }
    }
}

#[async_trait::async_trait]
impl Outbox for MemoryOutbox {
    async fn save(&self, subject: &[u8], floor: Option<i64>) -> Result<(), OutboxError> {
        let queue = &mut *self.queue.lock();
        let replaced = queue.sequences.get(subject).and_then(|earlier| queue.rows.remove(earlier));
        if queue.rows.len() >= self.capacity {
            return Err("the outbox is full".into());
        }
        queue.last_sequence += 1;
        let sequence = queue.last_sequence;
        let floor = floor.max(replaced.and_then(|row| row.floor));
        queue.sequences.insert(subject.to_vec(), sequence);
        queue.rows.insert(sequence, OutboxRow { sequence, subject: subject.to_vec(), floor });
        Ok(())
    }

    async fn fetch(&self, after: u64, limit: usize) -> Result<Vec<OutboxRow>, OutboxError> {
        let queue = self.queue.lock();
        let later = queue.rows.range((Excluded(after), Unbounded));
        Ok(later.take(limit).map(|(_, row)| row.clone()).collect())
    }

    async fn acknowledge(&self, sequences: &[u64]) -> Result<(), OutboxError> {
        let queue = &mut *self.queue.lock();
        for row in sequences.iter().filter_map(|sequence| queue.rows.remove(sequence)) {
            queue.sequences.remove(&row.subject);
        }
        Ok(())
    }
}

impl fmt::Debug for MemoryOutbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryOutbox")
            .field("rows", &self.queue.lock().rows.len())
            .finish_non_exhaustive()
    }
}
