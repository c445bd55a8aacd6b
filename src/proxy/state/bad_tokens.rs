//! Recording callers with a wrong token, at most once a second: they belong to no run, and could fill the disk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::audit::{Kind, Record};
use crate::base::refusal::Refusal;
use crate::base::text::count;
use crate::store::Store;

/// The time of the last record, and the number of requests since.
#[derive(Default)]
pub struct BadTokenLog(parking_lot::Mutex<(Option<Instant>, u64)>);

impl BadTokenLog {
    pub fn note(&self, store: &Store, refusal: &Refusal) {
        let (last, unrecorded) = &mut *self.0.lock();
        *unrecorded += 1;
        if last.is_none_or(|last| last.elapsed() >= Duration::from_secs(1)) {
            let message =
                format!("{} with a wrong token since the last such record.", count(*unrecorded, "request"));
            let (verdict, reason) = (Some("deny".into()), Some(refusal.reason.code().into()));
            let status = Some(refusal.reason.status().as_u16());
            let record =
                Record { verdict, reason, status, message: Some(message), ..Record::new(Kind::Request) };
            store.log(record.entry(Arc::default()));
            (*last, *unrecorded) = (Some(Instant::now()), 0);
        }
    }
}
