//! What the fuzzer and its property test call: each takes any bytes, as they might come from outside,
//! and checks what the decoder makes of them.

use bytes::Bytes;
use std::collections::BTreeMap;

use crate::{
    codec::{AnyCodec, Measure, Sealer},
    protocol::{
        Answer, Change, Dependency, Envelope, Id, Intent, IntentChanges, IntentSet, Message, Op,
        Record, Since, State, Target, Token, step,
    },
};

type Sample = BTreeMap<String, Vec<Option<i64>>>;

/// An entry, a message and an outbox subject to start from.
#[must_use]
pub fn samples() -> [Vec<u8>; 3] {
    let (value, id) = (Sample::from([("a".into(), vec![Some(1), None])]), Id::region("a", "b"));
    let sealed = (Sealer::NEW.seal)(&AnyCodec::default(), &value, Measure::default(), usize::MAX);
    let target = Target::Key { region: id, key: Id::key("a", "b", b"c") };
    let envelope = Envelope {
        not_after: Some(1),
        grace: 1,
        dependencies: vec![Dependency::unshared(target); 2],
        kinds: [1].into_iter().collect(),
        ..Envelope::default()
    };
    let body = envelope.around(&sealed.unwrap().bytes);
    let (state, version) = (State::Value, Some(1));
    let record = Record {
        state,
        version,
        answers_until: 9_000,
        expires_at: 9_000,
        body,
        ..Record::default()
    };
    let message = Message::Written { sender: Token(1), target, generation: Token(2) };
    [record.encode().into(), message.encode(), target.to_subject()]
}

/// Every transition takes it, and a value that is served is the one that was stored.
pub fn entry(bytes: &[u8]) {
    let (stored, lease) = (Bytes::copy_from_slice(bytes), Token(1));
    let answer =
        Answer { version: Some(1), ttl: 1, serial: lease, generation: lease, body: Bytes::new() };
    let write = |change| Op::Write { id: lease, change, fence_for: 1, settle: 1 };
    for op in [
        Op::Read { lease, lease_for: 1, generation: lease, unusable: lease },
        Op::Fill { lease, found: bytes.len().is_multiple_of(2), answer: answer.clone(), settle: 1 },
        write(Change::Put(answer.clone(), Since::Time { at: 1, age: 1 })),
        write(Change::Delete(answer, Since::UNKNOWN)),
        Op::Begin { fresh: lease, keep_for: 1 },
        Op::Generation { fresh: lease, keep_for: 1 },
    ] {
        let record = step(Some(stored.clone()), &op, 5_000).record;
        assert_eq!(Record::decode(record.encode()), Some(record));
    }
    assert!(Intent::claimed(bytes).count() <= bytes.len());
    let as_set = [&b"mtc\x02"[..], bytes.get(4..).unwrap_or_default()].concat();
    if let Some(mut set) = IntentSet::decode(as_set.into()) {
        set.apply(&IntentChanges { claim: Some(lease), ..IntentChanges::default() }, 5_000);
        assert!(IntentSet::decode(set.encode()).is_some());
    }
    let Some(record) = Record::decode(stored) else { return };
    let Some((envelope, sealed)) = Envelope::open(&record.body) else { return };
    assert_eq!(envelope.around(sealed), record.body);
    let (codec, Sealer { seal, open, .. }) = (AnyCodec::default(), Sealer::<Sample>::NEW);
    if let Some((value, _)) = open(&codec, sealed) {
        assert_eq!(seal(&codec, &value, Measure::default(), usize::MAX).unwrap().bytes, sealed);
    }
}

/// Only a message's own bytes decode to it.
pub fn message(bytes: &[u8]) {
    if let Ok(message) = Message::decode(bytes) {
        assert_eq!(message.encode(), bytes);
    }
}

/// Only a subject's own bytes decode to it.
pub fn outbox_row(bytes: &[u8]) {
    if let Some(target) = Target::from_subject(bytes) {
        assert_eq!(target.to_subject(), bytes);
    }
}
