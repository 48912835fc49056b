//! The thread that runs the model: take requests, plan a step, execute it, hand out its tokens.

use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Instant;

use tokio::sync::{oneshot, watch};

use crate::Error;
use crate::delays::Delays;
use crate::device::{Device, Step};
use crate::scheduler::{Request, Scheduler, Stats};

/// The thread ends once this is dropped and its requests are done.
pub struct Engine {
    requests: Sender<Request>,
    stats: watch::Receiver<Stats>,
}

impl Engine {
    /// Also returns where the thread's result arrives.
    pub fn start(
        scheduler: Scheduler,
        device: Box<dyn Device>,
        delays: Delays,
    ) -> Result<(Self, oneshot::Receiver<Result<(), Error>>), Error> {
        let (requests, inbox) = mpsc::channel();
        let (publish, stats) = watch::channel(Stats::default());
        let (report, result) = oneshot::channel();
        thread::Builder::new()
            .name("engine".into())
            .spawn(move || report.send(run(scheduler, device, delays, &inbox, &publish)))
            .map_err(Error::while_trying_to("start the engine's thread"))?;
        Ok((Self { requests, stats }, result))
    }

    /// If the engine has stopped, the request's sink is dropped.
    pub fn submit(&self, request: Request) {
        let _ = self.requests.send(request);
    }

    pub fn stats(&self) -> Stats {
        *self.stats.borrow()
    }
}

fn run(
    mut scheduler: Scheduler,
    mut device: Box<dyn Device>,
    mut delays: Delays,
    inbox: &Receiver<Request>,
    stats: &watch::Sender<Stats>,
) -> Result<(), Error> {
    device.enter_thread();
    let mut step = Step::default();
    loop {
        if scheduler.is_idle() {
            stats.send_replace(scheduler.stats());
            let Ok(request) = inbox.recv() else { return Ok(()) };
            scheduler.submit(request);
        }
        inbox.try_iter().for_each(|request| scheduler.submit(request));
        scheduler.guess(&mut *device, &mut step);
        scheduler.plan(&mut step, Instant::now());
        stats.send_replace(scheduler.stats());
        if !step.tokens.is_empty() {
            let began = Instant::now();
            device.execute(&step)?;
            thread::sleep(delays.after_step(scheduler.running(), began, began.elapsed()));
            scheduler.advance(&*device);
        }
    }
}
