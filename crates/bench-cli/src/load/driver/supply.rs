//! Builds requests ahead of need and on other threads, so that no prompt is made on the timed path.

use std::sync::Arc;

use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinError;

use super::requests::Place;
use crate::load::endpoint::Endpoint;
use crate::load::transport::Request;
use crate::load::workload::{Conversation, Conversations};

const BATCH: usize = 16;
/// The most that waits to be sent: a 1080p image for each of over 200 users.
const MOST_BYTES_AHEAD: usize = 256 << 20;

/// A conversation whose first request is ready to send.
pub struct Job {
    pub place: Place,
    pub conversation: Conversation,
    pub request: Request,
}

impl Job {
    /// One job always fits, however large.
    fn size(&self) -> usize {
        (self.conversation.size() + self.request.body.as_ref().map_or(0, |body| body.len()))
            .min(MOST_BYTES_AHEAD)
    }
}

/// Each job comes with its share of the bytes that may wait.
type Supplied = Result<(Job, Option<OwnedSemaphorePermit>), JoinError>;

pub struct Supply(Mutex<mpsc::Receiver<Supplied>>);

struct Builder {
    conversations: Conversations,
    endpoint: Arc<Endpoint>,
    stream: bool,
    drawn: u64,
    /// How many more requests all shards together may send.
    budget: u64,
}

impl Builder {
    fn next(&mut self) -> Option<Job> {
        let (conversation, turns) =
            std::iter::from_fn(|| self.draw()).find(|(conversation, _)| !conversation.is_foreign)?;
        let index = self.drawn - 1;
        let replica = (index % self.endpoint.replica_count() as u64) as usize;
        let place = Place { index, replica, turns: (turns > 1).then_some(turns), session_id: rand::random() };
        let request = place.request(&self.endpoint, &conversation.opening, self.stream);
        Some(Job { place, conversation, request })
    }

    /// The next conversation of any shard, cut to the budget, and the requests that it had before that.
    fn draw(&mut self) -> Option<(Conversation, u32)> {
        self.budget = self.budget.checked_sub(1)?;
        let mut conversation = self.conversations.next()?;
        let turns = conversation.follow_ups.len() as u32 + 1;
        conversation.follow_ups.truncate(self.budget.try_into().unwrap_or(usize::MAX));
        self.budget -= conversation.follow_ups.len() as u64;
        self.drawn += 1;
        Some((conversation, turns))
    }

    /// Up to `count` jobs, and no more once they hold `most_bytes`.
    async fn batch(mut self, count: usize, most_bytes: usize) -> Result<(Self, Vec<Job>), JoinError> {
        let build = move || {
            let (mut jobs, mut bytes) = (Vec::new(), 0);
            while jobs.len() < count
                && bytes < most_bytes
                && let Some(job) = self.next()
            {
                bytes += job.size();
                jobs.push(job);
            }
            (self, jobs)
        };
        tokio::task::spawn_blocking(build).await
    }
}

impl Supply {
    /// Returns once `ahead` jobs are ready, or fewer large ones, and keeps about that many ready until `requests` are used up.
    pub async fn start(
        conversations: Conversations,
        endpoint: Arc<Endpoint>,
        stream: bool,
        requests: Option<u64>,
        ahead: usize,
    ) -> Self {
        let (sender, receiver) = mpsc::channel(ahead + BATCH);
        let builder =
            Builder { conversations, endpoint, stream, drawn: 0, budget: requests.unwrap_or(u64::MAX) };
        let mut batch = builder.batch(ahead, MOST_BYTES_AHEAD).await;
        let room = Arc::new(Semaphore::new(MOST_BYTES_AHEAD));
        tokio::spawn(async move {
            loop {
                let (builder, jobs) = match batch {
                    Ok((_, jobs)) if jobs.is_empty() => return,
                    Ok(built) => built,
                    Err(panic) => return drop(sender.send(Err(panic)).await),
                };
                let Ok(places) = sender.reserve_many(jobs.len()).await else { return };
                for (place, job) in places.zip(jobs) {
                    let share = room.clone().acquire_many_owned(job.size() as u32).await.ok();
                    place.send(Ok((job, share)));
                }
                batch = builder.batch(BATCH, MOST_BYTES_AHEAD / BATCH).await;
            }
        });
        Self(Mutex::new(receiver))
    }

    /// A panic in building prompts goes on here, so that it cannot pass for the end of the workload.
    pub async fn next(&self) -> Option<Job> {
        match self.0.lock().await.recv().await? {
            Ok((job, _share)) => Some(job),
            Err(error) => std::panic::resume_unwind(error.try_into_panic().ok()?),
        }
    }
}
