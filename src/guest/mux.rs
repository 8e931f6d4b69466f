//! Multiplexes many flow-controlled streams over a container's one byte stream.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::task::Poll;

use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};
use tokio_util::compat::{Compat, FuturesAsyncReadCompatExt, TokioAsyncReadCompatExt};
pub use yamux::Mode;

pub type Stream = Compat<yamux::Stream>;

/// The most streams that may be open. One more ends the connection, so the guest relays far fewer
/// at a time.
pub const MAX_STREAMS: usize = 256;

/// Opens streams. The connection ends when the last clone is dropped.
#[derive(Clone)]
pub struct Opener(mpsc::UnboundedSender<oneshot::Sender<yamux::Stream>>);

impl Opener {
    pub async fn open(&self) -> io::Result<Stream> {
        let (reply, stream) = oneshot::channel();
        self.0.send(reply).map_err(|_| io::ErrorKind::BrokenPipe)?;
        Ok(stream.await.map_err(|_| io::ErrorKind::BrokenPipe)?.compat())
    }
}

/// Runs a connection in the background. The receiver yields the streams that the peer opens, and
/// closes when the connection ends.
pub fn start(
    io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    mode: Mode,
) -> (Opener, mpsc::Receiver<Stream>) {
    let mut config = yamux::Config::default();
    let min_window = MAX_STREAMS * yamux::DEFAULT_CREDIT as usize;
    config
        .set_max_num_streams(MAX_STREAMS)
        .set_max_connection_receive_window(Some(min_window + (8 << 20)))
        .set_split_send_size(64 << 10);
    let mut connection = yamux::Connection::new(io.compat(), config, mode);
    let (opener, mut requests) = mpsc::unbounded_channel::<oneshot::Sender<_>>();
    let (accepted, inbound) = mpsc::channel(MAX_STREAMS);
    let mut waiting = VecDeque::new();

    tokio::spawn(poll_fn(move |cx| {
        while let Poll::Ready(request) = requests.poll_recv(cx) {
            let Some(reply) = request else { return Poll::Ready(()) };
            waiting.push_back(reply);
        }
        while !waiting.is_empty() {
            match connection.poll_new_outbound(cx) {
                Poll::Ready(Ok(stream)) => drop(waiting.pop_front().map(|to| to.send(stream))),
                Poll::Ready(Err(_)) => return Poll::Ready(()),
                Poll::Pending => break,
            }
        }
        while let Poll::Ready(next) = connection.poll_next_inbound(cx) {
            let Some(Ok(stream)) = next else { return Poll::Ready(()) };
            // A stream that nobody takes is dropped, which resets it.
            let _ = accepted.try_send(stream.compat());
        }
        Poll::Pending
    }));
    (Opener(opener), inbound)
}
