//! A method's one round trip before its body, for all its writes.

use futures_util::future::join_all;
use smallvec::SmallVec;
use std::sync::Arc;

use super::{
    OpenIntent, OpenWrite, WriteQueue,
    intents::{Changes, Term},
};
use crate::{
    protocol::{Moment, Target},
    shared::{Call, Lane},
};

/// A write with more targets names their regions.
const MOST_TARGETS: usize = 1_000;

/// Declares the writes' intents, and has those that may store an answer look at their keys. If L2 cannot be
/// reached, the body runs all the same.
pub fn begin<const N: usize>(writes: [Option<&mut OpenWrite>; N]) -> impl Future<Output = ()> {
    // Boxed, so that it is not part of every method's future.
    Box::pin(begin_all(writes.into_iter().flatten().collect()))
}

type Writes<'a> = SmallVec<[&'a mut OpenWrite; 4]>;

/// A method may write to several caches. Each is asked once, and all at the same time.
async fn begin_all(mut writes: Writes<'_>) {
    let same_cache =
        |one: &&mut OpenWrite, next: &&mut OpenWrite| Arc::ptr_eq(one.queue(), next.queue());
    if writes.iter().all(|write| same_cache(write, &writes[0])) {
        in_one_cache(&mut writes).await;
    } else {
        writes.sort_by_key(|write| Arc::as_ptr(write.queue()));
        join_all(writes.chunk_by_mut(same_cache).map(in_one_cache)).await;
    }
    writes.into_iter().for_each(OpenWrite::start);
}

async fn in_one_cache(writes: &mut [&mut OpenWrite]) {
    let Some(queue) = writes.first().map(|write| Arc::clone(write.queue())) else { return };
    let Some(shared) = &queue.shared else { return };
    let (now, mut changes, mut is_placed) = (queue.runtime.now(), Changes::default(), true);
    let (mut commands, mut counts) = (Vec::new(), SmallVec::<[usize; 4]>::new());
    let mut declared = Declared(SmallVec::new(), &queue, now);
    for write in &mut *writes {
        let before = commands.len();
        write.add_lookups(shared, &mut commands);
        counts.push(commands.len() - before);
        let mut targets = write.intended();
        let scope = write.scope().filter(|scope| scope.narrow(&queue, &mut targets));
        let Some(intent) = open_intent(&queue, targets) else { continue };
        is_placed &= queue.intents.declare(&intent, shared, now, &mut changes);
        declared.0.push(intent.number());
        match scope {
            Some(scope) => scope.keep(&queue, intent),
            None => write.keep(intent),
        }
    }
    let lookups = commands.len();
    commands.extend(changes.into_commands(shared));
    let (replies, has_timed_out) = if commands.is_empty() {
        (Vec::new(), false)
    } else if queue.runtime.is_closed() {
        let count = commands.len();
        let replies =
            shared.ask_after_shutdown(commands).await.unwrap_or_else(|_| vec![None; count]);
        let has_timed_out = replies.iter().all(Option::is_none);
        (replies, has_timed_out)
    } else {
        let (replies, timing) = shared.ask_timed(Call::new(Lane::Begins, now), commands).await;
        (replies, timing.has_timed_out)
    };
    drop(declared);
    let is_protected = is_placed && replies[lookups..].iter().all(Option::is_some);
    let mut replies = &replies[..];
    for (write, count) in writes.iter_mut().zip(counts) {
        write.begun(replies.split_off(..count).unwrap_or_default(), has_timed_out);
        write.region().counters.unprotected_writes.add((!is_protected).into());
    }
}

/// Intents whose declaration waits for its turn. Upkeep renews them once it has had that, or is given up.
struct Declared<'a>(SmallVec<[u64; 4]>, &'a WriteQueue, Moment);

impl Drop for Declared<'_> {
    fn drop(&mut self) {
        self.1.intents.keep_up(&self.0, self.2);
    }
}

fn open_intent(queue: &WriteQueue, mut targets: SmallVec<[Target; 1]>) -> Option<OpenIntent> {
    if targets.len() > MOST_TARGETS {
        targets = targets.iter().map(|target| target.whole()).collect();
        targets.dedup();
    }
    (!targets.is_empty())
        .then(|| queue.intents.open(queue.runtime.random().token(), targets, Term::Running))
}
