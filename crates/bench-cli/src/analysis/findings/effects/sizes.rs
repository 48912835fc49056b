//! One scale for all rules. A rule that needs a threshold takes the nearest of these.

/// Factors. A controlled experiment shows the first, and the same work differs by less than the second from one
/// minute to the next. No rounding or uneven dealing gives the third, and no busy machine the fourth.
pub const SLIGHT: f64 = 1.1;
pub const NOTABLE: f64 = 1.25;
pub const CLEAR: f64 = 1.5;
pub const GROSS: f64 = 2.0;

/// The scheduler of a busy machine holds a process for up to this long.
pub const HICCUP_MS: f64 = 120.0;
/// A reader notices a pause or a delay from here.
pub const NOTICEABLE_MS: f64 = 400.0;

/// Noise only adds time, so this quantile of equal times is the truest that is no fluke.
pub const QUICK: f64 = 0.2;
/// No server repeats a time better than this share.
pub const LEAST_NOISE: f64 = 0.01;

/// The least that matters: so many times as long, and so much longer.
#[derive(Clone, Copy)]
pub struct Size {
    pub factor: f64,
    pub ms: f64,
}

impl Size {
    pub const SLOWER: Self = Self::factor(SLIGHT);
    pub const WAIT: Self = Self { factor: GROSS, ms: NOTICEABLE_MS };

    /// Less than a millisecond is a timer's jitter.
    pub const fn factor(factor: f64) -> Self {
        Self { factor, ms: 1.0 }
    }

    pub fn over(self, usual_ms: f64) -> f64 {
        (self.factor * usual_ms).max(usual_ms + self.ms)
    }
}
