//! The run's clock: microseconds from its origin, and waits that end on time.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::data::units::{MILLISECOND, Micros};

#[derive(Clone, Copy, Debug)]
pub struct Clock {
    origin: Instant,
    real: bool,
}

impl Clock {
    pub fn real() -> Self {
        Self { origin: Instant::now(), real: true }
    }

    /// Follows tokio's paused time, which jumps ahead whenever every task waits.
    #[cfg(test)]
    pub fn simulated() -> Self {
        Self { origin: Instant::now(), real: false }
    }

    pub fn is_real(self) -> bool {
        self.real
    }

    pub fn now(self) -> Micros {
        self.origin.elapsed().as_micros() as Micros
    }

    /// Places a recent time of the system's clock on this one. `None` if it is not in the run's past, as after the
    /// system's clock was set.
    pub fn convert(self, time: SystemTime) -> Option<Micros> {
        /// Reading both clocks takes under a microsecond, unless the thread is descheduled in between.
        const LONGEST_READING: Micros = 50;
        let read_both = || (self.now(), SystemTime::now(), self.now());
        let (now, system_now, _) = std::iter::repeat_with(read_both)
            .take(3)
            .find(|(before, _, after)| after - before <= LONGEST_READING)?;
        now.checked_sub(system_now.duration_since(time).ok()?.as_micros().try_into().ok()?)
    }

    pub fn instant(self, at: Micros) -> Instant {
        const A_CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);
        self.origin + Duration::from_micros(at).min(A_CENTURY)
    }

    /// Wakes within microseconds of `at`. tokio's own timers run up to 2 ms late, which would count as TTFT.
    pub async fn sleep_until(self, at: Micros) {
        const LAST_STRETCH: Micros = 3 * MILLISECOND;
        if self.real && at > self.now() + LAST_STRETCH {
            tokio::time::sleep_until(self.instant(at - LAST_STRETCH)).await;
        }
        if at > self.now() {
            self.timer().until(at).await;
        }
    }

    /// For waiting again and again; it holds a file descriptor.
    pub fn timer(self) -> Timer {
        Timer { clock: self, precise: self.real.then(precise::Timer::new).flatten() }
    }
}

pub struct Timer {
    clock: Clock,
    precise: Option<precise::Timer>,
}

impl Timer {
    pub fn is_precise(&self) -> bool {
        self.precise.is_some()
    }

    pub async fn until(&mut self, at: Micros) {
        while let wait @ 1.. = at.saturating_sub(self.clock.now()) {
            match &self.precise {
                Some(timer) if timer.wait(Duration::from_micros(wait)).await.is_ok() => {}
                _ => tokio::time::sleep_until(self.clock.instant(at)).await,
            }
        }
    }
}

#[cfg(target_os = "linux")]
mod precise {
    use std::os::fd::OwnedFd;
    use std::time::Duration;

    use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;

    /// A timerfd, which wakes its task through the same poll as a socket does.
    pub struct Timer(AsyncFd<OwnedFd>);

    impl Timer {
        pub fn new() -> Option<Self> {
            let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
            let descriptor = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags).ok()?;
            // SAFETY: an `OwnedFd` stays open and keeps its number until it is dropped, which only `AsyncFd` does.
            unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }.ok().map(Self)
        }

        pub async fn wait(&self, time: Duration) -> std::io::Result<()> {
            let it_value = Timespec::try_from(time).map_err(std::io::Error::other)?;
            // Arming clears the last expiry, so the descriptor is never read.
            let once = Itimerspec { it_interval: Timespec::default(), it_value };
            rustix::time::timerfd_settime(self.0.get_ref(), TimerfdTimerFlags::empty(), &once)?;
            self.0.readable().await?.clear_ready();
            Ok(())
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod precise {
    /// Other systems make do with tokio's timers.
    pub enum Timer {}

    impl Timer {
        pub fn new() -> Option<Self> {
            None
        }

        pub async fn wait(&self, _: std::time::Duration) -> std::io::Result<()> {
            match *self {}
        }
    }
}
