//! Where a model runs. A device holds the weights and the cache, and executes one whole step at a time.
//!
//! It knows nothing of requests or slots: the scheduler decides which pages each sequence uses.

mod cpu;
mod cuda;
mod interface;
mod limits;
mod select;
mod simulated;

#[cfg(test)]
pub use cpu::CpuDevice;
#[cfg(test)]
pub use cuda::{Card, CudaDevice};
pub use interface::{Device, Step};
pub use limits::Limits;
pub use select::open;
