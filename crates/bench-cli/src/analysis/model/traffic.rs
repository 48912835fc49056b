//! A load as the model sees it: requests by their lengths and prefixes, and what each waits for.

use std::rc::Rc;

use super::cache::Segment;
use crate::data::class::ClassName;
use crate::data::costs::Extras;
use crate::data::units::Micros;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Call {
    pub class: Option<ClassName>,
    pub input_tokens: u32,
    pub output_tokens: u32,
    /// How much of the prompt repeats another.
    pub shared_tokens: u32,
    /// The start of the prompt, as far as other sessions may have it too.
    pub prefix: Vec<Segment>,
    /// The strand of the rest and of the answer, if later calls go on from there.
    pub history: Option<u64>,
    /// What a cache gave it, where the requests that left that there are not known.
    pub known_hit: Option<u32>,
    /// The steps that its answer took, where drafts would leave that to chance.
    pub known_steps: Option<u32>,
    /// The earlier calls of its session that must have ended.
    pub after: Vec<u32>,
    pub pause: Micros,
    /// The soonest that it is sent, counted from its session's start.
    pub not_before: Micros,
    pub hang_up_after: Option<Micros>,
    /// Who prefills and who decodes it, if no router is to choose.
    pub workers: Option<[usize; 2]>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Session {
    /// In a closed loop, this counts only for each user's first.
    pub at: Micros,
    pub calls: Rc<[Call]>,
}

pub struct Traffic<'a> {
    /// In the order of their starts.
    pub sessions: Box<dyn Iterator<Item = Session> + 'a>,
    /// Present in a closed loop.
    pub users: Option<u32>,
    pub max_concurrency: Option<u32>,
    pub deadline: Option<Micros>,
    pub extras: Extras,
    /// From each of these times on, only so many of the replicas get new requests.
    pub serving: &'a [(Micros, usize)],
}

impl Call {
    pub fn new(input_tokens: u32, output_tokens: u32) -> Self {
        Self { input_tokens, output_tokens, ..Self::default() }
    }
}

impl<'a> Traffic<'a> {
    /// Each session starts at its time, and all run to their ends.
    pub fn open(sessions: impl Iterator<Item = Session> + 'a) -> Self {
        let extras = Extras::default();
        Self {
            sessions: Box::new(sessions),
            users: None,
            max_concurrency: None,
            deadline: None,
            extras,
            serving: &[],
        }
    }
}
