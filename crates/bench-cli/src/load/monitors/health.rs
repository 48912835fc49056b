//! Asks the frontend for a page that needs no engine, to see whether it still answers while streams stand still.

use std::time::Duration;

use crate::data::event::Event;
use crate::load::clock::Clock;
use crate::load::transport::{self, Connection, Request};

const PAUSE: Duration = Duration::from_millis(40);

/// Any status is an answer from the frontend, but a limiter's refusal ends the checks, which would use up its allowance.
pub async fn check(mut connection: Box<dyn Connection>, route: String, clock: Clock, keep: impl Fn(Event)) {
    let request = Request { route, body: None, headers: http::HeaderMap::new() };
    loop {
        connection.open().await;
        let from_us = clock.now();
        if matches!(connection.send(&request).await, Err(_) | Ok(429 | 503)) {
            return;
        }
        while let Some(Ok(_)) = transport::read(&mut *connection).await {}
        keep(Event::HealthCheck { from_us, at_us: clock.now() });
        tokio::time::sleep(PAUSE).await;
    }
}
