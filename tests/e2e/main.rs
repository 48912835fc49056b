//! End-to-end tests that drive the built binary.

mod bench_serve;
mod bisect;
mod cuda_stand_ins;
mod damage;
mod endings;
mod engine_limits;
mod faults;
mod findings;
mod formats;
mod gating;
mod lateness;
mod layers;
mod network;
mod predict;
mod protocols;
mod readme;
mod real;
mod replicas;
mod secrets;
mod shards;
mod support;
mod sweep;
mod tasks;
mod telemetry;
mod workloads;
