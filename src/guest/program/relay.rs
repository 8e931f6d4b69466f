//! Carries loopback connections to the controller and from it, without looking at them.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use crate::guest::mux::{MAX_STREAMS, Opener, Stream};
use crate::guest::protocol::{self, Reply};

/// The most connections that one port relays at a time. More wait in the backlog, so that no port
/// starves another and some streams stay free for requests.
const CONNECTIONS_PER_PORT: usize = MAX_STREAMS / 4;
static CONNECTIONS: Semaphore = Semaphore::const_new(MAX_STREAMS * 3 / 4);
const BUFFER_BYTES: usize = 64 << 10;

/// Listens on a loopback port, and relays each connection as a stream that starts with `header`.
pub async fn listen(port: u16, header: Vec<u8>, opener: &Opener) -> io::Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?;
    // Node takes `localhost` for ::1, if the container has that address.
    let listener_6 = TcpListener::bind((Ipv6Addr::LOCALHOST, port)).await;
    let slots = Arc::new(Semaphore::new(CONNECTIONS_PER_PORT));
    for listener in [listener].into_iter().chain(listener_6) {
        tokio::spawn(accept(listener, header.clone(), opener.clone(), slots.clone()));
    }
    Ok(())
}

async fn accept(listener: TcpListener, header: Vec<u8>, opener: Opener, slots: Arc<Semaphore>) {
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(50)).await;
            continue;
        };
        let slots = (slots.clone().acquire_owned().await, CONNECTIONS.acquire().await);
        let header = header.clone();
        let opener = opener.clone();
        tokio::spawn(async move {
            let _slots = slots;
            let mut stream = opener.open().await?;
            stream.write_all(&header).await?;
            join(socket, stream).await
        });
    }
}

/// Connects to a loopback port, replies whether that worked, and then relays `stream` to it.
pub async fn dial(port: u16, mut stream: Stream) -> io::Result<()> {
    let socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await;
    let reply: Reply<()> = socket.as_ref().map(drop).map_err(ToString::to_string);
    protocol::send(&mut stream, &reply).await?;
    join(socket?, stream).await
}

/// Copies in both directions until both have ended.
async fn join(mut socket: TcpStream, mut stream: Stream) -> io::Result<()> {
    socket.set_nodelay(true)?;
    copy_bidirectional_with_sizes(&mut socket, &mut stream, BUFFER_BYTES, BUFFER_BYTES)
        .await
        .map(drop)
}
