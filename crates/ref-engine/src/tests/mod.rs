//! Tests that span several modules. `fixtures/record.py` makes the models and logits that they read.

mod client;
mod cuda;
mod faults;
mod formats;
mod forward;
mod limits;
mod loading;
mod peers;
mod real_model;
mod reference;
mod routes;
mod scheduling;
mod support;
