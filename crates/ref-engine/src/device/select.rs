//! Chooses between the GPU, the CPU and the cost model.

use kernels::{Cpu, Isa, PAGE_CELLS};

use super::cpu::CpuDevice;
use super::cuda::{Card, CudaDevice};
use super::simulated::SimulatedDevice;
use super::{Device, Limits};
use crate::host::{cores, note};
use crate::model::{Model, Weights};
use crate::options::DeviceChoice;
use crate::{Error, ServeOptions};

const DEFAULT_CACHE_BYTES: usize = 8 << 30;
/// How much of a default cache in main memory may hold prefixes that no request uses.
const IDLE_CACHE_BYTES: usize = 512 << 20;

/// Loads the model onto the device that the options choose. Also returns the limits that it is set up for.
pub fn open(
    options: &ServeOptions,
    model: &Model,
    draft: Option<&Model>,
) -> Result<(Box<dyn Device>, Limits), Error> {
    let limits = Limits::new(options, model)?;
    let draft = draft.map(|draft| weights_of_draft(draft, model)).transpose()?;
    let card = match (&model.weights, options.device) {
        (None, _) | (_, DeviceChoice::Cpu) => None,
        (Some(weights), DeviceChoice::Cuda) => {
            Some(Card::find(options, weights, limits).map_err(|cause| {
                Error::runtime(format!("cannot use --device cuda: {cause}; --device cpu needs no GPU"))
            })?)
        }
        (Some(weights), DeviceChoice::Auto) => Card::find(options, weights, limits)
            .inspect(|_| note("--device auto chose the GPU: the model fits its free memory"))
            .inspect_err(|reason| note(format_args!("--device auto chose the CPU: {reason}")))
            .ok(),
    };
    let limits = card.as_ref().map_or(limits, |card| card.limits);
    let device: Box<dyn Device> = match (&model.weights, card) {
        (None, _) => Box::new(SimulatedDevice::new(options.cost, limits.pages(1, DEFAULT_CACHE_BYTES / 8))),
        (Some(weights), Some(card)) => Box::new(CudaDevice::new(card, weights, &model.end_tokens)?),
        (Some(weights), None) => {
            let cpu = Cpu::new(options.threads.unwrap_or_else(cores), Isa::detect())
                .map_err(Error::while_trying_to("start as many compute threads as --threads asks for"))?;
            let pages =
                limits.pages(weights.config.heads.cell_bytes(weights.config.layers), DEFAULT_CACHE_BYTES);
            let mut device = CpuDevice::new(cpu, weights, &model.end_tokens, pages)?;
            draft.map_or(Ok(()), |weights| device.add_draft(weights, &model.end_tokens))?;
            if limits.cells.is_none() {
                device.keep_idle_prefixes_within(IDLE_CACHE_BYTES);
            }
            device.warm_up(limits);
            if options.drafts.are_on() {
                device.time_rows(limits);
            }
            Box::new(device)
        }
    };
    note(format_args!(
        "{} on {}: {} slots of {} tokens, and {} prompt tokens a step",
        options.model,
        device.describe(),
        limits.slots,
        limits.context,
        limits.prefill_rows
    ));
    let cells = device.pages() * PAGE_CELLS;
    if cells < limits.slots * limits.context && options.kv_cells.is_none() {
        note(format_args!(
            "The cache holds {cells} tokens; beyond that, requests wait or are preempted. --kv-cells raises it."
        ));
    }
    Ok((device, limits))
}

fn weights_of_draft<'a>(draft: &'a Model, model: &Model) -> Result<&'a Weights, Error> {
    let weights = draft.weights.as_ref().filter(|_| model.weights.is_some());
    let weights = weights
        .ok_or(Error::usage("--draft-model needs weights in both models; builtin:simulated has none"))?;
    if draft.vocabulary != model.vocabulary {
        return Err(Error::usage(format!(
            "--draft-model has {} tokens and the model {}; take one with the same tokenizer",
            draft.vocabulary, model.vocabulary
        )));
    }
    Ok(weights)
}
