//! Writes to a reader that may fall behind, such as a pager, without ever holding up a run.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// About the most memory that waiting writes may take.
const MAX_BYTES: usize = 8 << 20;
/// What each job counts for, on top of its text.
const JOB_BYTES: usize = 128;
/// How long `push` waits for its write. So a reader that keeps up gets each write before the writer
/// goes on.
const KEEP_UP_TIME: Duration = Duration::from_millis(10);
/// How long `flush` waits for a reader that takes nothing.
const STALL_TIME: Duration = Duration::from_secs(2);
/// The thread ends once it has had nothing to write for this long.
const IDLE_TIME: Duration = Duration::from_secs(5);

struct Job {
    /// What it counts for in the queue's size.
    bytes: usize,
    write: Box<dyn FnOnce() + Send>,
}

/// Runs writes in order, on a thread of its own, which lasts while they keep coming.
#[derive(Clone, Default)]
pub struct Backlog(Arc<Shared>);

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    /// Notified when a job is added to an empty queue, and when one is finished.
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    /// The size of the jobs that wait, and of the one that runs.
    bytes: usize,
    /// How many jobs have finished.
    finished: u64,
    has_thread: bool,
}

impl Backlog {
    /// Queues a job that writes `bytes` bytes. Returns false, and drops the job, if the reader is
    /// too far behind.
    pub fn push(&self, bytes: usize, job: impl FnOnce() + Send + 'static) -> bool {
        let mut queue = self.lock();
        if queue.bytes > MAX_BYTES {
            return false;
        }
        let was_idle = queue.bytes == 0;
        let bytes = bytes + JOB_BYTES;
        queue.bytes += bytes;
        queue.jobs.push_back(Job { bytes, write: Box::new(job) });
        if !queue.has_thread {
            queue.has_thread = true;
            let backlog = self.clone();
            std::thread::spawn(move || backlog.work());
        }
        if was_idle {
            self.0.changed.notify_all();
            drop(self.0.changed.wait_timeout_while(queue, KEEP_UP_TIME, |queue| queue.bytes > 0));
        }
        true
    }

    /// Waits until all is written, or the reader stalls.
    pub fn flush(&self) {
        loop {
            let queue = self.lock();
            let before = queue.finished;
            if queue.bytes == 0 {
                return;
            }
            let waited =
                self.0.changed.wait_timeout_while(queue, STALL_TIME, |now| now.finished == before);
            let (_queue, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            if wait.timed_out() {
                return;
            }
        }
    }

    /// Runs jobs until none has come for a while.
    fn work(&self) {
        let mut queue = self.lock();
        while let Some(Job { bytes, write }) = queue.jobs.pop_front() {
            drop(queue);
            write();
            queue = self.lock();
            queue.bytes -= bytes;
            queue.finished += 1;
            self.0.changed.notify_all();
            let more =
                self.0.changed.wait_timeout_while(queue, IDLE_TIME, |queue| queue.jobs.is_empty());
            queue = more.unwrap_or_else(PoisonError::into_inner).0;
        }
        queue.has_thread = false;
    }

    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.0.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_that_follow_each_other_share_a_thread() {
        let backlog = Backlog::default();
        let (sender, reader) = std::sync::mpsc::channel();
        let [first, second] = [sender.clone(), sender].map(|sender| {
            backlog.push(1, move || sender.send(std::thread::current().id()).unwrap());
            backlog.flush();
            reader.recv().unwrap()
        });
        assert_eq!(first, second);
    }

    #[test]
    fn a_stalled_reader_gets_a_bounded_part_in_order_once_it_reads() {
        let backlog = Backlog::default();
        let (sender, reader) = std::sync::mpsc::sync_channel(0);
        let push = |number: &usize| {
            let sender = sender.clone();
            let number = *number;
            backlog.push(1 << 20, move || sender.send(number).unwrap())
        };
        let taken: Vec<usize> = (0..100).filter(push).collect();
        assert_eq!(taken, Vec::from_iter(0..8));
        assert_eq!(reader.iter().take(8).collect::<Vec<_>>(), taken);
    }
}
