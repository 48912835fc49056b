//! A file plays the load that it recorded, against a scripted server on a simulated clock.

mod field;
mod generated;
mod limits;
mod played;
mod rows;
mod spans;
