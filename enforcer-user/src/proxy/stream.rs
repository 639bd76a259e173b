//! Two small wrappers around a client's stream.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::PATIENCE;

/// A stream with bytes that were read from it put back in front.
pub(super) struct Rewound<S> {
    first: Bytes,
    inner: S,
}

impl<S> Rewound<S> {
    pub(super) fn new(first: Bytes, inner: S) -> Self {
        Self { first, inner }
    }

    pub(super) fn starts_with(&self, prefix: &[u8]) -> bool {
        self.first.starts_with(prefix)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Rewound<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if self.first.is_empty() {
            return Pin::new(&mut self.inner).poll_read(cx, buffer);
        }
        let length = self.first.len().min(buffer.remaining());
        buffer.put_slice(&self.first.split_to(length));
        Poll::Ready(Ok(()))
    }
}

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
    fn lull(&self) -> Option<u64> {
        let [begun, ended] = self.0.each_ref().map(|count| count.load(Relaxed));
        (begun == ended).then_some(ended)
    }
}

impl Drop for InCall {
    fn drop(&mut self) {
        self.0.0[1].fetch_add(1, Relaxed);
    }
}

/// Fails a client that starts a request's head and does not finish it. hyper's own timeout would
/// also count the time that a kept connection lies idle.
pub(super) struct Paced<S> {
    inner: S,
    calls: Calls,
    /// The lull in which a head began.
    began_in: Option<u64>,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl<S> Paced<S> {
    pub(super) fn new(inner: S, calls: Calls) -> Self {
        Self { inner, calls, began_in: None, deadline: None }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Paced<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let (lull, read) = (self.calls.lull(), Pin::new(&mut self.inner).poll_read(cx, buffer));
        if self.began_in != lull {
            (self.began_in, self.deadline) = (lull.filter(|_| read.is_ready()), None);
        } else if read.is_pending() && lull.is_some() {
            let deadline = self.deadline.get_or_insert_with(|| Box::pin(sleep(PATIENCE)));
            return deadline.as_mut().poll(cx).map(|()| Err(io::ErrorKind::TimedOut.into()));
        }
        read
    }
}

macro_rules! write_through {
    ($wrapper:ident) => {
        impl<S: AsyncWrite + Unpin> AsyncWrite for $wrapper<S> {
            fn poll_write(
                mut self: Pin<&mut Self>,
                cx: &mut Context,
                bytes: &[u8],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.inner).poll_write(cx, bytes)
            }

            fn poll_write_vectored(
                mut self: Pin<&mut Self>,
                cx: &mut Context,
                slices: &[io::IoSlice],
            ) -> Poll<io::Result<usize>> {
                Pin::new(&mut self.inner).poll_write_vectored(cx, slices)
            }

            fn is_write_vectored(&self) -> bool {
                self.inner.is_write_vectored()
            }

            fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
                Pin::new(&mut self.inner).poll_flush(cx)
            }

            fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
                Pin::new(&mut self.inner).poll_shutdown(cx)
            }
        }
    };
}

write_through!(Rewound);
write_through!(Paced);
