//! Builds requests ahead of need and on other threads, so that no prompt is made on the timed path.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinError;

use crate::load::endpoint::Endpoint;
use crate::load::transport::Request;
use crate::load::workload::{Conversation, Conversations};

const BATCH: usize = 16;

/// A conversation whose first request is ready to send.
pub struct Job {
    pub index: u64,
    /// Replicas take conversations in turn.
    pub replica: usize,
    pub conversation: Conversation,
    pub request: Request,
}

pub struct Supply(Mutex<mpsc::Receiver<Result<Job, JoinError>>>);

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
        let mut conversation = self.draw()?;
        while conversation.is_foreign {
            conversation = self.draw()?;
        }
        let index = self.drawn - 1;
        let replica = (index % self.endpoint.replica_count() as u64) as usize;
        let request = self.endpoint.replica(replica).request(&conversation.opening, self.stream);
        Some(Job { index, replica, conversation, request })
    }

    /// The next conversation of any shard, cut to the budget.
    fn draw(&mut self) -> Option<Conversation> {
        self.budget = self.budget.checked_sub(1)?;
        let mut conversation = self.conversations.next()?;
        conversation.follow_ups.truncate(self.budget.try_into().unwrap_or(usize::MAX));
        self.budget -= conversation.follow_ups.len() as u64;
        self.drawn += 1;
        Some(conversation)
    }

    async fn batch(mut self, size: usize) -> Result<(Self, Vec<Job>), JoinError> {
        let build = move || {
            let jobs = std::iter::from_fn(|| self.next()).take(size).collect();
            (self, jobs)
        };
        tokio::task::spawn_blocking(build).await
    }
}

impl Supply {
    /// Returns once `ahead` jobs are ready, and keeps about that many ready until `requests` are used up.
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
        let mut batch = builder.batch(ahead).await;
        tokio::spawn(async move {
            loop {
                let (builder, jobs) = match batch {
                    Ok((_, jobs)) if jobs.is_empty() => return,
                    Ok(built) => built,
                    Err(panic) => return drop(sender.send(Err(panic)).await),
                };
                let Ok(places) = sender.reserve_many(jobs.len()).await else { return };
                places.zip(jobs).for_each(|(place, job)| place.send(Ok(job)));
                batch = builder.batch(BATCH).await;
            }
        });
        Self(Mutex::new(receiver))
    }

    /// A panic in building prompts goes on here, so that it cannot pass for the end of the workload.
    pub async fn next(&self) -> Option<Job> {
        match self.0.lock().await.recv().await? {
            Ok(job) => Some(job),
            Err(error) => std::panic::resume_unwind(error.try_into_panic().ok()?),
        }
    }
}
