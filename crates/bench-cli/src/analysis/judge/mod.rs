//! The one judge of whether a step's work was really done, and is the same work as its rival's.
//!
//! A step enters a run only through the judge, which limits its SLO verdicts there and then. Comparisons, rankings
//! and histories read steps only through `Point`, which asks it too. So a command cannot forget to.

mod garbage;
mod rival;
mod step;

pub use garbage::{flawed, garbage, lightest};
pub use rival::differ_beyond_chance;
pub use step::judge_newest;
