//! What all handlers share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use tokio::sync::Semaphore;

use super::shared_detokenizer::SharedDetokenizer;
use crate::ServeOptions;
use crate::engine::Engine;
use crate::model::Model;

pub struct App {
    pub options: ServeOptions,
    pub model: Model,
    pub context: usize,
    pub engine: Engine,
    pub detokenizer: SharedDetokenizer,
    /// One for each slot and each place in the queue, held until the response has been sent.
    pub permits: Arc<Semaphore>,
    /// One for each byte that large bodies may take while they arrive.
    pub upload_bytes: Arc<Semaphore>,
    pub requests_seen: AtomicU64,
}
