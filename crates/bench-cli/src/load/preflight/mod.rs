//! Before any load: is the server there, what does it serve, and what does it accept?

mod calibrate;
pub mod deployment;
mod detect;
mod dialect;
mod discover;
mod history;
pub mod metrics;
mod notice;
mod probe;

use std::time::Duration;

use crate::data::exit::{Failure, Result};
use crate::data::record::{Fault, FaultKind, Record};
use crate::data::text;
use crate::data::units::{Micros, SECOND, Span, to_ms};
use crate::load::api_keys;
use crate::load::clock::Clock;
use crate::load::endpoint::Endpoint;
use crate::load::process::Process;
use crate::load::protocol::{ModelField, ServedModel, UNNAMED_MODEL};
use probe::{PROBE_TIMEOUT, Prober};

/// A server that fails some requests is still worth measuring, so one failed probe proves nothing.
const TRIES: u32 = 4;
/// How long each try waits for the server's first output. The first is short, since one request may just be stuck;
/// the second lets a server load its model. `--wait` allows more.
const FIRST_OUTPUT_TIMEOUTS: [Micros; 2] = [10 * SECOND, 35 * SECOND];
/// How many listed models are tried in search of one that generates text.
const MOST_MODELS: usize = 8;

/// What the preflight must know of the steps to come.
#[derive(Clone, Copy, Debug)]
pub struct Needs {
    pub streaming: bool,
    /// In tokens; it sizes the calibration probe.
    pub longest_prompt: u32,
    /// Answers may be sent back in later turns.
    pub conversations: bool,
}

pub struct Preflight<'a> {
    pub needs: Needs,
    /// Whether the user or the URL chose the API.
    pub api_is_fixed: bool,
    /// How long a server may take to come up.
    pub wait: Span,
    pub process: Option<&'a mut Process>,
    pub clock: Clock,
}

enum ProbeError {
    Fault(Fault),
    NoModel,
}

impl ProbeError {
    /// Whether nothing of the API was found at the URL.
    fn is_not_found(&self) -> bool {
        matches!(self, Self::NoModel | Self::Fault(Fault { kind: FaultKind::Http(404 | 405), .. }))
    }

    /// Whether the model is of a kind that generates no text.
    fn is_wrong_task(&self) -> bool {
        const WORDS: [&str; 3] = ["does not support", "not a chat model", "embedding"];
        let Self::Fault(Fault { kind: FaultKind::Http(_), message, .. }) = self else { return false };
        WORDS.iter().any(|words| message.to_lowercase().contains(words))
    }
}

impl Preflight<'_> {
    /// Completes an endpoint that holds only what the user gave.
    pub async fn run(mut self, mut draft: Endpoint) -> Result<Endpoint> {
        let (give_up_at, mut tries, mut waiting) = (self.clock.now() + self.wait.0, 0, false);
        let (mut served, mut silences) = (Vec::new(), 0);
        loop {
            let still_starting = give_up_at.saturating_sub(self.clock.now()).min(PROBE_TIMEOUT);
            let timeout = FIRST_OUTPUT_TIMEOUTS[silences].max(still_starting);
            let error = match self.attempt_both_bases(&mut draft, &mut served, timeout).await {
                Ok(mut endpoint) => {
                    let given_up: Micros = FIRST_OUTPUT_TIMEOUTS[..silences].iter().sum();
                    endpoint.notes.test_ttft_ms.iter_mut().take(1).for_each(|ms| *ms += to_ms(given_up));
                    return Ok(endpoint);
                }
                Err(error) => error,
            };
            // A command that ends well may have left its server running in the background.
            if let Some(process) = &mut self.process
                && let Some(status) = process.exit_status().filter(|status| !status.success())
            {
                return Err(Failure::cannot_measure(format!(
                    "the server {}",
                    process.exit_report(status).await
                )));
            }
            match &error {
                ProbeError::Fault(fault) if is_starting(fault) && self.clock.now() < give_up_at => {
                    if !std::mem::replace(&mut waiting, true) {
                        // That a server which was just started does not answer yet is no news.
                        let why =
                            if self.process.is_some() { " to start".into() } else { format!(" ({fault})") };
                        log::info!("Waiting up to {} for {}{why}", self.wait, draft.plan.url);
                    }
                }
                ProbeError::Fault(fault)
                    if is_silence(fault) && silences + 1 < FIRST_OUTPUT_TIMEOUTS.len() =>
                {
                    silences += 1
                }
                ProbeError::Fault(fault) if is_transient(fault) && tries + 1 < TRIES => tries += 1,
                // The server speaks the protocol and answers badly; how often is what the run will show.
                ProbeError::Fault(fault) if is_broken_answer(fault) => {
                    log::info!(
                        "warning: every test request failed ({fault}); measuring without calibration."
                    );
                    let mut endpoint = with_model(draft, &served).unwrap_or_else(|draft| *draft);
                    let described = discover::configure(&mut endpoint, self.needs.streaming).await;
                    return described
                        .map(|()| endpoint.clone())
                        .map_err(|fault| explain(&ProbeError::Fault(fault), &endpoint, &served));
                }
                _ => return Err(explain(&error, &draft, &served)),
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// OpenAI's clients take a base URL that the routes lie directly below, and not every such URL has a `/v1`.
    async fn attempt_both_bases(
        &self,
        draft: &mut Endpoint,
        served: &mut Vec<ServedModel>,
        timeout: Micros,
    ) -> Result<Endpoint, ProbeError> {
        let (mut other, mut other_served) = (draft.clone(), Vec::new());
        other.plan.dialect.without_v1 = true;
        let error = match self.attempt(draft, served, timeout).await {
            Err(error) if error.is_not_found() && has_v1(draft) && !draft.plan.dialect.without_v1 => error,
            result => return result,
        };
        match self.attempt(&mut other, &mut other_served, timeout).await {
            Ok(endpoint) => Ok(endpoint),
            // The first error is the one to show, unless only the second try found anything.
            Err(second) if served.is_empty() && (is_from_an_api(&second) || !other_served.is_empty()) => {
                (*draft, *served) = (other, other_served);
                Err(second)
            }
            Err(_) => Err(error),
        }
    }

    /// Leaves in `draft` and `served` what it learnt, even where it then fails.
    async fn attempt(
        &self,
        draft: &mut Endpoint,
        served: &mut Vec<ServedModel>,
        timeout: Micros,
    ) -> Result<Endpoint, ProbeError> {
        let notice = format!("Waiting for {} to list its models", draft.plan.url);
        let listing = async {
            if self.api_is_fixed { discover::models(draft).await } else { detect::by_listing(draft).await }
        };
        let listed = notice::if_slow(notice, listing).await;
        *served = match listed {
            // A key may be good for generating and not for listing.
            Err(Fault { kind: FaultKind::Http(_), .. }) if !draft.plan.model.is_empty() => Vec::new(),
            listed => listed.map_err(ProbeError::Fault)?,
        };
        served.sort_by_key(|model| discover::task_by_name(model) != Some(draft.plan.api.task()));
        let (mut prober, short) = match self.probe_listed(draft, served, timeout).await {
            Err(error) if !self.api_is_fixed => {
                self.probe_others(draft, served, &error, timeout).await.ok_or(error)?
            }
            Err(error) => self.probe_same_route(draft, served, &error, timeout).await.ok_or(error)?,
            Ok(probed) => probed,
        };
        if self.needs.conversations {
            history::settle(&mut prober, &short).await;
        }
        calibrate::calibrate(&mut prober, &short, self.needs.longest_prompt).await;
        discover::after_first_use(&mut prober.endpoint).await;
        let plan = &prober.endpoint.plan;
        if plan.dialect.ignore_eos && plan.dialect.lacks_ignore_eos {
            log::info!(
                "note: {} over {} has no ignore_eos, so answers may end before the length asked for.",
                plan.model,
                plan.api
            );
        }
        Ok(prober.endpoint)
    }

    /// Unless a model was named, passes over those that the server says cannot generate text.
    async fn probe_listed(
        &self,
        draft: &Endpoint,
        served: &[ServedModel],
        timeout: Micros,
    ) -> Result<(Prober, Record), ProbeError> {
        let first = self.probe(draft.clone(), served, timeout).await;
        if draft.plan.model.is_empty() && first.as_ref().is_err_and(ProbeError::is_wrong_task) {
            for place in 1..served.len().min(MOST_MODELS) {
                match self.probe(draft.clone(), &served[place..], timeout).await {
                    Err(error) if error.is_wrong_task() => {}
                    probed => return probed,
                }
            }
        }
        first
    }

    async fn probe(
        &self,
        draft: Endpoint,
        served: &[ServedModel],
        timeout: Micros,
    ) -> Result<(Prober, Record), ProbeError> {
        let mut endpoint = with_model(draft, served).map_err(|_| ProbeError::NoModel)?;
        discover::configure(&mut endpoint, self.needs.streaming).await.map_err(ProbeError::Fault)?;
        let mut prober = Prober::new(endpoint, self.needs.streaming, self.clock, timeout).await;
        let short = dialect::settle(&mut prober).await.map_err(ProbeError::Fault)?;
        Ok((prober, short))
    }

    /// A route does not always tell its API, and a server refuses a request in the other's shape.
    async fn probe_same_route(
        &self,
        draft: &Endpoint,
        served: &[ServedModel],
        error: &ProbeError,
        timeout: Micros,
    ) -> Option<(Prober, Record)> {
        let is_refusal = matches!(error, ProbeError::Fault(fault) if dialect::is_rejection(fault));
        let api = draft.plan.api.protocol().shares_route_with().filter(|_| is_refusal)?;
        let mut other = draft.speaking(api);
        other.plan.dialect.without_v1 = true;
        let probed = self.probe(other, served, timeout).await.ok()?;
        log::info!("The server refuses {} at this route, and takes {api}.", draft.plan.api);
        Some(probed)
    }

    /// The first other API in which the server produces output.
    async fn probe_others(
        &self,
        draft: &Endpoint,
        served: &[ServedModel],
        error: &ProbeError,
        timeout: Micros,
    ) -> Option<(Prober, Record)> {
        let fault = if let ProbeError::Fault(fault) = error { Some(fault) } else { None };
        for api in detect::alternatives(draft.plan.api, fault, is_unlisted(&draft.plan.model, served)) {
            let other = draft.speaking(api);
            // The first pass has tried those that have no `/v1` to leave out.
            if other.plan.dialect.without_v1 && !has_v1(&other) {
                continue;
            }
            match self.probe(other, served, timeout).await {
                // The fallback has the same shape of reply, so even an empty answer shows that it is spoken.
                Ok((prober, short))
                    if Some(api) == draft.plan.api.protocol().fallback() || !short.chunks_us.is_empty() =>
                {
                    return Some((prober, short));
                }
                _ => {}
            }
        }
        None
    }
}

fn has_v1(endpoint: &Endpoint) -> bool {
    endpoint.plan.api.protocol().routes().iter().any(|route| route.starts_with("/v1/"))
}

/// Whether the error is one that an API gives, and not the answer of a web server to an unknown route.
fn is_from_an_api(error: &ProbeError) -> bool {
    matches!(error, ProbeError::Fault(Fault { kind: FaultKind::Http(400..), .. })) && !error.is_not_found()
}

fn is_unlisted(model: &str, served: &[ServedModel]) -> bool {
    !model.is_empty() && !served.is_empty() && !served.iter().any(|served| served.answers_to(model))
}

/// Takes the first served model unless one was named. Gives the endpoint back as an error if there is none.
fn with_model(mut endpoint: Endpoint, served: &[ServedModel]) -> Result<Endpoint, Box<Endpoint>> {
    endpoint.notes.software = served.iter().find_map(|model| model.software);
    let plan = &mut endpoint.plan;
    if let Some(model) = served.iter().find(|model| plan.model.is_empty() || model.answers_to(&plan.model)) {
        (plan.model, plan.context_tokens, plan.simulated) =
            (model.name.clone(), model.context_tokens, model.simulated);
    }
    // The engine's Triton routes take any name.
    plan.simulated |= matches!(served, [only] if only.simulated);
    if plan.model.is_empty() && plan.api.protocol().model_field() != ModelField::Required {
        plan.model = UNNAMED_MODEL.into();
    }
    if plan.model.is_empty() { Err(Box::new(endpoint)) } else { Ok(endpoint) }
}

fn is_starting(fault: &Fault) -> bool {
    matches!(
        fault.kind,
        FaultKind::Connect | FaultKind::Reset | FaultKind::Timeout | FaultKind::Http(502..=504)
    )
}

fn is_broken_answer(fault: &Fault) -> bool {
    matches!(
        fault.kind,
        FaultKind::StreamError | FaultKind::Truncated | FaultKind::Stall | FaultKind::TooLarge
    )
}

fn is_silence(fault: &Fault) -> bool {
    matches!(fault.kind, FaultKind::Timeout | FaultKind::Stall)
}

/// Worth another try that costs little time.
fn is_transient(fault: &Fault) -> bool {
    is_broken_answer(fault) && !is_silence(fault)
        || matches!(fault.kind, FaultKind::Reset | FaultKind::Http(429 | 500..))
}

fn explain(error: &ProbeError, draft: &Endpoint, served: &[ServedModel]) -> Failure {
    let (url, model) = (&draft.plan.url, &draft.plan.model);
    let ProbeError::Fault(fault) = error else {
        return Failure::cannot_measure(format!(
            "{url} lists no model. Check --url, or name the model with --model."
        ));
    };
    const CHECK_URL: &str = "Check --url (http or https, and the path) and --api.";
    let advice = match fault.kind {
        FaultKind::Connect => {
            "Is the server running there? Check --url, or add --wait 5min if it is still starting.".into()
        }
        FaultKind::Tls => {
            "Pass its authority's certificate with --ca-cert, or skip the check with --insecure. \
                           If it does not speak TLS, use http://."
                .into()
        }
        FaultKind::Http(401 | 403) => api_keys::advice(draft.plan.api),
        FaultKind::Http(502..=504) => "If it is still loading, add --wait 5min.".into(),
        FaultKind::Http(429) => "It is refusing single requests; try again when it has room.".into(),
        FaultKind::Http(_) if is_unlisted(model, served) => {
            let names: Vec<&str> = served.iter().map(|model| model.name.as_str()).collect();
            format!("It does not list --model {model}. It serves: {}", text::excerpt(&names.join(", "), 600))
        }
        FaultKind::Http(400 | 422) => "Check --model and --extra-body.".into(),
        FaultKind::Timeout => {
            "It may be overloaded or stuck. If it is still loading its model, add --wait 5min.".into()
        }
        FaultKind::Reset | FaultKind::BadResponse => {
            draft.plan.api.protocol().wrong_port_advice().unwrap_or(CHECK_URL).into()
        }
        _ => CHECK_URL.into(),
    };
    // It is the reply to a prompt of llmbench's own.
    let fault = fault.clone().with_reply();
    Failure::cannot_measure(format!("cannot measure {url}: {fault} [{}]\n{advice}", fault.kind))
}
