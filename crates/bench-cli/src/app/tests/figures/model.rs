//! A model with a prefix cache of blocks of 16 words. A prompt counts as its words and five more.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};

use crate::analysis::run::Run;
use crate::app::session::Session;
use crate::load::monitors::server_metrics::Source;
use crate::load::preflight::Needs;
use crate::load::target::TargetSpec;
use crate::load::transport::scripted::{Script, Scripted};

const BLOCK: usize = 16;
const TEMPLATE: u64 = 5;

/// What the model did for a request, or what it says of that.
#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub input: u64,
    pub cached: Option<u64>,
    pub output: u64,
    pub reasoning: u64,
    pub prompt_chars: u64,
}

/// Takes a request's number among all, and the truth.
pub type Usage = Arc<dyn Fn(usize, Work) -> Work + Send + Sync>;
/// Takes the reading's number among all, and the truth of every request so far.
pub type Metrics = Arc<dyn Fn(usize, &[Work]) -> String + Send + Sync>;

#[derive(Default)]
pub struct History {
    prompts: Vec<Vec<String>>,
    pub served: Vec<Work>,
    readings: usize,
}

#[derive(Clone)]
pub struct Model {
    pub usage: Usage,
    pub metrics: Option<Metrics>,
    pub tokens_a_chunk: u64,
    /// The quarters of each answer that are reasoning.
    pub reasoning_quarters: u64,
    /// The template keeps so many tokens of each earlier answer's reasoning.
    pub kept_reasoning: usize,
    pub history: Arc<Mutex<History>>,
}

pub fn total(served: &[Work], part: impl Fn(&Work) -> u64) -> u64 {
    served.iter().map(part).sum()
}

pub fn input_and_cached(served: &[Work]) -> (u64, u64) {
    (total(served, |work| work.input), total(served, |work| work.cached.unwrap_or(0)))
}

/// The page of an ordinary vLLM engine.
pub fn lookups((queries, hits): (u64, u64)) -> String {
    format!("vllm:prefix_cache_queries_total {queries}\nvllm:prefix_cache_hits_total {hits}\n")
}

impl Model {
    pub fn telling(usage: impl Fn(usize, Work) -> Work + Send + Sync + 'static) -> Self {
        Self {
            usage: Arc::new(usage),
            metrics: None,
            tokens_a_chunk: 1,
            reasoning_quarters: 0,
            kept_reasoning: 0,
            history: Arc::default(),
        }
    }

    pub fn truthful() -> Self {
        Self::telling(|_, work| work)
    }

    /// As with vLLM's defaults, no reply has a count of cached tokens.
    pub fn silent() -> Self {
        Self::telling(|_, work| Work { cached: None, ..work })
    }

    pub fn publishing(self, metrics: impl Fn(usize, &[Work]) -> String + Send + Sync + 'static) -> Self {
        Self { metrics: Some(Arc::new(metrics)), ..self }
    }

    fn texts(&self, body: &Value) -> Vec<String> {
        let text = |one: &Value| {
            let thoughts =
                if one["role"] == "assistant" { " hmm".repeat(self.kept_reasoning) } else { String::new() };
            thoughts + one.as_str().or(one["content"].as_str()).unwrap_or_default()
        };
        let lists = ["tools", "messages", "input"].map(|name| body[name].as_array().into_iter().flatten());
        let [tools, messages, inputs] = lists;
        let tools = tools.map(|tool| tool["function"]["description"].as_str().unwrap_or_default().to_owned());
        tools
            .chain(messages.chain(inputs).chain(body.get("input").filter(|one| one.is_string())).map(text))
            .collect()
    }

    fn answer(&self, number: usize, body: &Value) -> Script {
        let texts = self.texts(body);
        let mut words: Vec<String> =
            texts.iter().flat_map(|text| text.split_whitespace()).map(str::to_owned).collect();
        let mut history = self.history.lock().unwrap();
        let common = |other: &Vec<String>| other.iter().zip(&words).take_while(|(a, b)| a == b).count();
        let cached = (history.prompts.iter().map(common).max().unwrap_or(0) / BLOCK * BLOCK) as u64;
        let output = body["max_tokens"].as_u64().unwrap_or(0);
        let reasoning = output * self.reasoning_quarters / 4;
        let work = Work {
            reasoning,
            input: words.len() as u64 + if output > 0 { TEMPLATE } else { 0 },
            cached: Some(cached),
            output,
            prompt_chars: texts.iter().map(|text| text.len() as u64).sum(),
        };
        words.extend(std::iter::repeat_n("hmm".into(), self.kept_reasoning));
        words.extend(std::iter::repeat_n("pear".into(), (output - reasoning) as usize));
        history.prompts.push(words);
        history.served.push(work);

        let told = (self.usage)(number, work);
        let usage = json!({
            "prompt_tokens": told.input,
            "completion_tokens": told.output,
            "prompt_tokens_details": told.cached.map(|cached| json!({"cached_tokens": cached})),
            "completion_tokens_details": {"reasoning_tokens": told.reasoning},
        });
        if output == 0 {
            let data: Vec<Value> =
                (0..texts.len()).map(|index| json!({"index": index, "embedding": [0.5]})).collect();
            return Script::ok().raw(100, json!({"data": data, "usage": usage}).to_string());
        }
        // A cached prompt starts up to 80 ms sooner.
        let at = |token: u64| 100 - 80 * cached / work.input + 10 * token;
        let mut script = Script::ok();
        for (field, word, tokens) in
            [("reasoning_content", " hmm", 0..reasoning), ("content", " pear", reasoning..output)]
        {
            for first in tokens.clone().step_by(self.tokens_a_chunk as usize) {
                let count = self.tokens_a_chunk.min(tokens.end - first);
                script = script.delta(at(first + count - 1), json!({field: word.repeat(count as usize)}));
            }
        }
        script.event(at(output - 1), json!({"choices": [], "usage": usage})).done()
    }

    /// Runs a sweep, with its preflight, on the simulated clock.
    pub async fn measure(&self, flags: &str) -> Run {
        let (model, flags) = (self.clone(), format!("--warmup 0 {flags}"));
        let server = Scripted::new(move |number, body| model.answer(number, body));
        let mut session = Session::simulated(&flags, server.clone());
        let needs =
            Needs { streaming: !flags.contains("embeddings"), longest_prompt: 200, conversations: false };
        let mut endpoint =
            TargetSpec::connect_for_test(&flags, server.clone(), needs, session.clock).await.unwrap();
        endpoint.metrics = self.metrics.clone().map(|metrics| {
            let history = self.history.clone();
            let page = move || {
                let mut history = history.lock().unwrap();
                history.readings += 1;
                metrics(history.readings, &history.served)
            };
            Source::new("metrics".into(), Arc::new(server.with_page(page)))
        });
        session.run.header.plan.targets[0] = endpoint.plan.clone();
        session.set_target(0, endpoint);
        session.measure_planned().await.unwrap();
        session.run
    }

    /// The truth of the run's last step.
    pub fn served_in(&self, run: &Run) -> Vec<Work> {
        let served = &self.history.lock().unwrap().served;
        served[served.len() - run.steps.last().unwrap().summary.requests.sent as usize..].to_vec()
    }
}
