//! Whole runs against a model whose true work is known, and which tells of it in many ways.

mod cases;
mod generated;
mod model;
