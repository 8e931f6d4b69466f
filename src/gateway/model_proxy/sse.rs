//! Parses and encodes server-sent events. The sandbox gets each event encoded anew, so it cannot
//! read the stream differently from the proxy.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use futures::{Stream, StreamExt};
use sse_stream::{Sse, SseStream};

/// Parses a stream of bytes into events. Fails once more than `max_bytes` have come without an
/// event, since the parser itself has no limit.
pub fn events<E: std::error::Error + Send + Sync + 'static>(
    chunks: impl Stream<Item = Result<Bytes, E>>,
    max_bytes: usize,
) -> impl Stream<Item = Result<Sse, sse_stream::Error>> {
    let pending = Arc::new(AtomicUsize::new(0));
    let counted = pending.clone();
    let chunks = chunks.map(move |chunk| match chunk {
        Ok(chunk) if counted.fetch_add(chunk.len(), Ordering::Relaxed) > max_bytes => {
            Err(io::Error::other("an event is too large"))
        }
        chunk => chunk.map_err(io::Error::other),
    });
    SseStream::from_bytes_stream(chunks).inspect(move |_| pending.store(0, Ordering::Relaxed))
}

/// An event's name and data, in the wire format.
pub fn encode(event: &Sse) -> String {
    let name = event.event.iter().map(|name| format!("event: {name}\n"));
    let data =
        event.data.iter().flat_map(|data| data.split('\n')).map(|line| format!("data: {line}\n"));
    name.chain(data).collect::<String>() + "\n"
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;
    use futures::{TryStreamExt, stream};
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn parse(chunks: Vec<&[u8]>) -> Option<Vec<String>> {
        let chunks =
            stream::iter(chunks).map(|chunk| io::Result::Ok(Bytes::copy_from_slice(chunk)));
        block_on(events(chunks, 1000).map_ok(|event| encode(&event)).try_collect()).ok()
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn events_are_the_same_however_the_bytes_are_split(
            text in "((event: [a-z]{1,3}\r?\n)?(: é\r?\n)?(data: ?[{}é:a]{0,5}\r?\n){1,2}\r?\n){0,4}",
            size in 1..9_usize,
        ) {
            let whole = parse(vec![text.as_bytes()]).unwrap();
            prop_assert_eq!(&parse(text.as_bytes().chunks(size).collect()).unwrap(), &whole);
            prop_assert_eq!(&parse(vec![whole.concat().as_bytes()]).unwrap(), &whole);
        }
    }

    #[test]
    fn an_endless_event_is_refused() {
        let chunks = stream::repeat_with(|| io::Result::Ok(Bytes::from("data: x\n")));
        assert!(block_on(Box::pin(events(chunks, 1000)).next()).unwrap().is_err());
    }
}
