use crate::outbox::{Outbox, OutboxRow};

/// Checks that an outbox keeps order, one row a subject, and a save that is newer than its
/// acknowledgement. `outbox` must be empty, with room for ten rows.
///
/// # Panics
///
/// If it does not.
pub async fn outbox(outbox: impl Outbox) {
    outbox.open("contract").expect("open");
    let fetch = async |after, limit| outbox.fetch(after, limit).await.expect("fetch");
    let content = |rows: &[OutboxRow]| -> Vec<_> {
        rows.iter().map(|row| (row.subject.clone(), row.floor)).collect()
    };
    assert_eq!(fetch(0, 10).await, []);
    let saved = [
        (b"\0'\xff".to_vec(), Some(i64::MAX)),
        (vec![7; 128], None),
        (b"c".to_vec(), Some(i64::MIN)),
    ];
    for (subject, floor) in &saved {
        outbox.save(subject, *floor).await.expect("save");
    }
    let rows = fetch(0, 10).await;
    assert_eq!(content(&rows), saved, "rows come back as they were saved, in order");
    assert!(rows.is_sorted_by(|a, b| a.sequence < b.sequence), "sequence numbers do not rise");
    assert_eq!(fetch(0, 2).await, rows[..2], "a fetch gives the first rows, and leaves them");
    assert_eq!(fetch(rows[1].sequence, 10).await, rows[2..], "a fetch starts above `after`");

    outbox.save(&saved[0].0, Some(1)).await.expect("save");
    outbox.save(&saved[2].0, None).await.expect("save");
    let reordered = [saved[1].clone(), saved[0].clone(), saved[2].clone()];
    assert_eq!(content(&fetch(0, 10).await), reordered, "a save replaces, with the higher floor");
    let sequences =
        |rows: &[OutboxRow]| -> Vec<_> { rows.iter().map(|row| row.sequence).collect() };
    outbox.acknowledge(&sequences(&rows)).await.expect("acknowledge");
    let newer = fetch(0, 10).await;
    assert_eq!(content(&newer), reordered[1..], "a newer save survives the older one's replay");

    outbox.acknowledge(&sequences(&newer)).await.expect("acknowledge");
    outbox.acknowledge(&[]).await.expect("acknowledge nothing");
    outbox.save(&saved[0].0, None).await.expect("save");
    let last = fetch(newer[1].sequence, 10).await;
    assert_eq!(content(&last), [(saved[0].0.clone(), None)], "numbers rise after it was empty");
    assert_eq!(fetch(0, 10).await, last);
    outbox.close().await;
}
