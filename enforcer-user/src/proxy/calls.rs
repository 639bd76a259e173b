//! Counts the calls that are under way on a connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use tokio::time::sleep;

/// How many of a connection's calls have begun, and how many have ended.
#[derive(Clone, Default)]
pub(super) struct Calls(Arc<[AtomicU64; 2]>);

pub(super) struct InCall(Calls);

impl Clone for InCall {
    fn clone(&self) -> Self {
        self.0.begin()
    }
}

impl Calls {
    pub(super) fn begin(&self) -> InCall {
        self.0[0].fetch_add(1, Relaxed);
        InCall(self.clone())
    }

    pub(super) fn is_idle(&self) -> bool {
        self.lull().is_some()
    }

    /// Returns once no call has been under way for between one and two times `time`.
    pub(super) async fn until_idle_for(&self, time: Duration) {
        loop {
            let before = self.lull();
            sleep(time).await;
            if before.is_some() && before == self.lull() {
                return;
            }
        }
    }

    /// The number of the pause between calls that the connection is in, if it is in one.
    pub(super) fn lull(&self) -> Option<u64> {
        let [begun, ended] = self.0.each_ref().map(|count| count.load(Relaxed));
        (begun == ended).then_some(ended)
    }
}

impl Drop for InCall {
    fn drop(&mut self) {
        self.0.0[1].fetch_add(1, Relaxed);
    }
}
