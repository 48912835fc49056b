//! What all handlers share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use tokio::sync::{RwLock, Semaphore};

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
    /// Stands for the one thread of a frontend that `--blocking-tokenizer-ms` blocks.
    pub event_loop: RwLock<()>,
}

impl App {
    pub async fn block_frontend(&self, prompt_tokens: usize) {
        let Some(ms) = self.options.faults.blocking_tokenizer_ms else { return };
        let _held = self.event_loop.write().await;
        tokio::time::sleep(Duration::from_secs_f64(ms * prompt_tokens as f64 / 1e6)).await;
    }

    pub async fn await_frontend(&self) {
        if self.options.faults.blocking_tokenizer_ms.is_some() {
            drop(self.event_loop.read().await);
        }
    }
}
