//! One file a finding: its rule, its wording and its tests.

pub mod abandoned_work;
pub mod buffered_stream;
pub mod client_limited;
pub mod delayed_ack;
pub mod drift;
pub mod implausible_counts;
pub mod overloaded;
pub mod poor_overlap;
pub mod prefill_stall;
pub mod prefix_cache_hit;
pub mod prefix_cache_miss;
pub mod queueing;
pub mod short_output;
pub mod slot_pollution;
pub mod streaming_penalty;
pub mod stuck_requests;
pub mod truncated_prompt;
pub mod unequal_output;
