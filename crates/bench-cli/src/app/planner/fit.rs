//! Whether a workload fits its task, the server's API and the server's context.

use crate::data::api::{Api, Task};
use crate::data::data_file::Contents;
use crate::data::exit::{Failure, Result};
use crate::data::plan::{Mode, StepPlan, Workload};
use crate::data::units::Lengths;
use crate::load::endpoint::Endpoint;
use crate::load::protocol::Accepts;

/// Leaves room for the chat template, and for lengths that are met only roughly.
const USABLE_CONTEXT: f64 = 0.97;

fn contents(workload: &Workload) -> Contents {
    workload.dataset.as_ref().map(|file| file.sample.holds).unwrap_or_default()
}

/// What can be told without the server.
pub fn check_settings(step: &StepPlan) -> Result<()> {
    let (workload, holds) = (&step.workload, contents(&step.workload));
    let path = workload.dataset.as_ref().map_or("", |file| &file.path);
    Err(Failure::usage(
        if workload.cancel.is_some_and(|cancel| cancel.after.is_none()) && step.mode == Mode::NonStream {
            "without a stream there is no half of an answer to hang up in; add --cancel-after, such as 500ms"
                .into()
        } else if workload.scale_lengths.is_some() && !holds.lengths {
            format!(
                "--scale-lengths changes lengths that are given as numbers, and {path} holds text; --turns shortens its sessions"
            )
        } else if workload.task == Task::Transcribe && holds.rows_without_audio {
            format!("{path} has rows without a file in `audio`, so there is nothing to transcribe")
        } else if holds.documents && workload.task != Task::Rerank {
            format!(
                "{path} has a `query` and its documents, which only --api rerank sends; remove the documents to send the query alone"
            )
        } else {
            return Ok(());
        },
    ))
}

/// Refuses what the API cannot carry, and gives warnings of what it carries in part.
pub fn check_api(workload: &Workload, endpoint: &Endpoint) -> Result<Vec<String>> {
    type Needed = fn(Accepts) -> bool;
    let (target, holds) = (&endpoint.plan, contents(workload));
    if workload.task != target.api.task() {
        return Err(Failure::usage(format!(
            "this command is for servers that generate text; measure --api {} with sweep or search",
            target.api
        )));
    }
    let accepts = |api: Api| api.protocol().accepts(&target.dialect);
    let is_constrained_by =
        |flag: &str| workload.constraints.as_ref().is_some_and(|name| name.starts_with(flag));
    let needs: [(&str, bool, Needed); 5] = [
        ("tools", is_constrained_by("tools") || holds.tools, |api| api.tools),
        ("a JSON schema", is_constrained_by("json-schema") || holds.schemas, |api| api.schema),
        ("images", workload.images.is_some() || holds.images, |api| api.images),
        ("audio", workload.audio.is_some() || holds.audio, |api| api.audio),
        ("images or audio by URL", holds.links, |api| api.links),
    ];
    if let Some((what, _, has)) =
        needs.into_iter().find(|(_, is_needed, has)| *is_needed && !has(accepts(target.api)))
    {
        let others: Vec<String> =
            Api::all().filter(|api| has(accepts(*api))).map(|api| api.to_string()).collect();
        return Err(Failure::usage(format!(
            "--api {} cannot carry {what}; these can: {}",
            target.api,
            others.join(", ")
        )));
    }
    let warnings = [
        (
            is_constrained_by("tools") && target.api == Api::Ollama,
            "Ollama's API cannot demand a tool call, so the model may make none",
        ),
        (
            endpoint.words.are_estimates_of_a_corpus(),
            "without --tokenizer, prompts cut from --corpus have their length only on average",
        ),
    ];
    Ok(warnings.into_iter().filter(|(holds, _)| *holds).map(|(_, warning)| warning.into()).collect())
}

/// Says which requests will be too long for the server, and how to make them fit.
pub fn outgrown_context(workload: &Workload, context: u32) -> Option<String> {
    let by_turn = context_by_turn(workload);
    let longest = by_turn.iter().copied().reduce(f64::max)?;
    let first_too_long = by_turn.iter().position(|tokens| *tokens > context.into())?;
    let fewer_turns = if first_too_long > 0 {
        format!("--turns {first_too_long} stops before that; ")
    } else {
        String::new()
    };
    let remedy = match &workload.dataset {
        Some(file) if file.sample.holds.lengths => {
            let fits = workload.scale_lengths.unwrap_or(1.0) * USABLE_CONTEXT * f64::from(context) / longest;
            // Two significant figures, rounded down.
            let decimals = (1.0 - fits.log10().floor()).clamp(0.0, 6.0);
            let rounded = (fits * 10_f64.powf(decimals)).floor() / 10_f64.powf(decimals);
            format!("--scale-lengths {rounded} makes every request fit")
        }
        Some(_) => format!("{fewer_turns}a lower --output-tokens leaves more room"),
        None if first_too_long > 0 => {
            format!("{fewer_turns}a lower --turn-tokens or --output-tokens leaves more room")
        }
        None => "lower --input-tokens or --output-tokens".into(),
    };
    let when = if by_turn.len() > 1 {
        format!(" from request {} of a session", first_too_long + 1)
    } else {
        String::new()
    };
    Some(format!(
        "the workload outgrows the server's context of {context} tokens{when}: a prompt and its answer take up to \
         about {longest:.0}, and such requests will fail or be cut. To scale it down, {remedy}"
    ))
}

/// For each turn, its prompt and answer together: a file's longest, or the mean of synthetic ones.
fn context_by_turn(workload: &Workload) -> Vec<f64> {
    let turns = workload.turns.map(|turns| turns as usize);
    if let Some(file) = &workload.dataset {
        let scale = workload.scale_lengths.unwrap_or(1.0);
        let output =
            workload.output_tokens.map(Lengths::mean).or((!workload.task.generates()).then_some(0.0));
        let by_turn = file.sample.longest_by_turn.iter().take(turns.unwrap_or(usize::MAX));
        return by_turn
            .map(|turn| output.map_or(turn.with_answer * scale, |output| turn.prompt * scale + output))
            .collect();
    }
    let [input, output] =
        [workload.input_tokens, workload.output_tokens].map(|lengths| lengths.map_or(0.0, Lengths::mean));
    let own = input - f64::from(workload.shared_prefix.map_or(0, |prefix| prefix.tokens));
    let added = workload.turn_tokens.map_or(own, Lengths::mean) + output;
    (0..turns.unwrap_or(1)).map(|turn| input + output + added * turn as f64).collect()
}
