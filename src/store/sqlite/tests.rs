use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, mpsc};

use futures_util::FutureExt;
use futures_util::future::join_all;

use crate::base::redact::RedactedJson;
use crate::store::chain::Entry;
use crate::store::job::Operation;
use crate::store::sql::params;
use crate::store::{Lock, Result, Store, StoreError, Tx};

/// Adds a row and a record, and returns the number of rows. With a negative number it then fails.
struct Add(i64, Arc<AtomicUsize>);

impl Operation for Add {
    type Output = i64;

    fn run(&mut self, tx: &mut Tx<'_>) -> Result<i64> {
        self.1.fetch_add(1, Relaxed);
        tx.defer("INSERT INTO numbers VALUES (?1)", params![self.0])?;
        let record = RedactedJson::new(&self.0)?;
        tx.log(Entry { runs: [].into(), record, tallies: Vec::new(), arguments: None });
        match self.0 {
            -1 => Err(StoreError::new("minus one")),
            -2 => tx.defer("INSERT INTO numbers VALUES (NULL)", &[]).map(|()| 0),
            _ => Ok(tx.value("SELECT COUNT(*) FROM numbers", &[])?.unwrap_or(0)),
        }
    }
}

#[tokio::test]
async fn a_job_that_fails_under_a_shared_savepoint_undoes_only_itself() {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path(), None).unwrap();
    // The writer is kept busy until all the jobs are queued, so that they make one group.
    let ((busy, is_busy), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel());
    let mut blocker = Box::pin(store.write(Lock::Nothing, move |tx| {
        busy.send(()).unwrap();
        may_go_on.recv().unwrap();
        tx.defer("CREATE TABLE numbers (n INTEGER NOT NULL)", &[])
    }));
    assert!(blocker.as_mut().now_or_never().is_none());
    is_busy.recv().unwrap();
    let runs = Arc::new(AtomicUsize::new(0));
    let add = |n| store.commit(Lock::Nothing, Some(Add(n, runs.clone())), None);
    let mut jobs = Box::pin(join_all([10, 20, -1, 30, -2, 40].map(add)));
    assert!(jobs.as_mut().now_or_never().is_none());
    go_on.send(()).unwrap();

    blocker.await.unwrap();
    let outcomes = jobs.await;

    let counts = Vec::from_iter(outcomes.iter().map(|outcome| outcome.clone().ok()));
    assert_eq!(counts, [Some(1), Some(2), None, Some(3), None, Some(4)]);
    for (failed, why) in [(2, "minus one"), (4, "NOT NULL")] {
        assert!(outcomes[failed].clone().unwrap_err().to_string().contains(why), "{outcomes:?}");
    }
    assert_eq!(runs.load(Relaxed), 3 + 6, "together up to the first failure, and then each alone");
    for sql in
        ["SELECT n FROM numbers ORDER BY rowid", "SELECT CAST(record AS INTEGER) FROM audit_log ORDER BY seq"]
    {
        let found = store.read(move |tx| tx.all(sql, &[], |row| row.take::<i64>())).await.unwrap();
        assert_eq!(found, [10, 20, 30, 40], "{sql}");
    }
}
