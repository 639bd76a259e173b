//! A reply's body on its way to the client. It is read only as fast as the client takes it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::StatusCode;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::calls::InCall;
use super::room::Share;
use super::session::Session;
use super::tab::Tab;
use super::upstream::Sender;
use super::{LARGE, patiently};
use crate::provider::Reader;

/// What a call needs until its reply has ended.
pub(super) struct Flight {
    pub(super) tab: Tab,
    pub(super) reader: Reader,
    pub(super) status: StatusCode,
    pub(super) received: usize,
    pub(super) share: Share,
    /// There was no room to read the reply, so the tools that it calls are not known.
    pub(super) is_crowded_out: bool,
    pub(super) sender: Sender,
    pub(super) session: Arc<Session>,
}

impl Flight {
    /// Takes the next bytes of the body, and returns those to forward now.
    pub(super) fn feed(&mut self, piece: Bytes) -> Bytes {
        self.received += piece.len();
        let piece = self.reader.feed(piece);
        if !self.share.resize(self.reader.size()) {
            self.is_crowded_out = true;
            self.reader.give_up();
            self.share.resize(0);
        }
        piece
    }

    /// Settles the call. Returns any bytes that were still withheld, and the tool calls not yet taken.
    pub(super) fn land(self, is_complete: bool) -> (Bytes, Vec<String>) {
        let Self { tab, mut reader, status, received, sender, session, .. } = self;
        let rest = reader.rest();
        let mut statement =
            patiently(is_complete && reader.size() > LARGE, || reader.finish(is_complete));
        tab.close(status, &statement, received);
        if is_complete {
            session.upstream.give_back(sender);
        }
        (rest, statement.take_calls())
    }
}

pub(super) struct Metered {
    body: Incoming,
    flight: Option<Box<Flight>>,
    is_shortened: bool,
    pub(super) is_crowded_out: bool,
    last_calls: Vec<String>,
    _in_call: InCall,
}

impl Metered {
    pub(super) fn new(body: Incoming, flight: Flight, in_call: InCall) -> Self {
        let is_shortened = flight.reader.shortens();
        let mut metered = Self {
            body,
            flight: Some(Box::new(flight)),
            is_shortened,
            is_crowded_out: false,
            last_calls: Vec::new(),
            _in_call: in_call,
        };
        if metered.body.is_end_stream() {
            metered.land(true);
        }
        metered
    }

    /// Whether more is to come, of which nothing can be said before its end.
    pub(super) fn is_read_whole(&self) -> bool {
        self.flight.as_ref().is_some_and(|flight| flight.reader.reads_it_whole())
    }

    /// The tools that the model has called in what has been read since this was last asked.
    pub(super) fn take_calls(&mut self) -> Vec<String> {
        let so_far = self.flight.as_mut().map(|flight| flight.reader.take_calls());
        so_far.unwrap_or_else(|| std::mem::take(&mut self.last_calls))
    }

    fn land(&mut self, is_complete: bool) -> Bytes {
        let Some((rest, calls)) = self.flight.take().map(|flight| flight.land(is_complete)) else {
            return Bytes::new();
        };
        self.last_calls = calls;
        rest
    }
}

impl Body for Metered {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { body, flight, is_crowded_out, .. } = &mut *self;
        let Some(flight) = flight else {
            return Poll::Ready(None);
        };
        loop {
            let mut piece = match ready!(Pin::new(&mut *body).poll_frame(cx))
                .map(|f| f.map(Frame::into_data))
            {
                Some(Ok(Ok(piece))) => piece,
                Some(Ok(Err(trailers))) => {
                    self.land(true);
                    return Poll::Ready(Some(Ok(trailers)));
                }
                // Passed on as an error, since a clean end would pass for a whole reply.
                Some(Err(error)) => {
                    self.land(false);
                    return Poll::Ready(Some(Err(error)));
                }
                None => {
                    return Poll::Ready(
                        Some(self.land(true))
                            .filter(|rest| !rest.is_empty())
                            .map(|rest| Ok(Frame::data(rest))),
                    );
                }
            };
            piece = flight.feed(piece);
            *is_crowded_out = flight.is_crowded_out;
            // Before the client has its last bytes, so that its next call finds the hold gone.
            if body.is_end_stream() {
                let rest = self.land(true);
                let last = if rest.is_empty() { piece } else { [piece, rest].concat().into() };
                return Poll::Ready(Some(Ok(Frame::data(last))));
            } else if !piece.is_empty() {
                return Poll::Ready(Some(Ok(Frame::data(piece))));
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        self.flight.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        if self.is_shortened { SizeHint::default() } else { self.body.size_hint() }
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        self.land(false);
    }
}
