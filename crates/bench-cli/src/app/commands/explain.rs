//! `llmbench explain`: why production was slow.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::measure::with_context;
use crate::analysis::incident::{Explained, explain, with_surroundings};
use crate::app::{cli, terminal};
use crate::data::api::Api;
use crate::data::exit::{Exit, Failure, Result};
use crate::data::folder::Folder;
use crate::data::header::FORMAT;
use crate::data::observed::{Interval, Metrics, Moment};
use crate::data::secrets;
use crate::data::units::{Span, unix_now};
use crate::load::address::Address;
use crate::load::api_keys::ApiKeys;
use crate::load::history::{Prometheus, Selector, watch};
use crate::load::protocol::METRICS_PATH;
use crate::load::transport::Transport;
use crate::load::transport::http::{Http, Options};
use crate::load::workload::{moment, read_logs};
use crate::report::{self, Colour, IncidentFormat};

/// Prometheus keeps 15 days by default, and few keep more than this.
const LONGEST_RANGE: Moment = 400 * 86_400_000_000;

#[derive(clap::Args)]
#[command(
    arg_required_else_help = true,
    after_help = "\
It sends no request to a model. It exits with 4 if it was slow and the sources cannot tell why.

Examples:
  llmbench explain spend-logs.jsonl.gz
  llmbench explain --prometheus localhost:9090 --selector namespace=chat --from '2026-03-14 14:00' --to '2026-03-14 14:20'
  llmbench explain --url localhost:8000 --duration 30min"
)]
pub struct Explain {
    /// Logs of requests, or folders of them: LiteLLM, OpenTelemetry, Langfuse, or CSV, JSONL or Parquet
    #[arg(value_name = "LOG", required_unless_present_any = ["prometheus", "url"])]
    logs: Vec<PathBuf>,
    /// A Prometheus that scrapes vLLM, SGLang or Dynamo; it needs --from, or a LOG
    #[arg(long, value_name = "URL", conflicts_with = "url")]
    prometheus: Option<String>,
    /// The labels of one deployment among many: namespace=chat,pod=~llama.*
    #[arg(long, value_name = "LABELS", requires = "prometheus")]
    selector: Vec<Selector>,
    /// Watch this server's /metrics; repeat for each worker
    #[arg(long, requires = "duration", conflicts_with_all = ["logs", "from", "to"])]
    url: Vec<String>,
    /// How long to watch; Ctrl-C ends it early
    #[arg(long, value_name = "TIME", requires = "url", value_parser = Span::positive)]
    duration: Option<Span>,
    /// Look for the slow stretch from here: a date, which is UTC without a zone, a Unix time, or '2h ago'
    #[arg(long, value_name = "TIME", value_parser = time)]
    from: Option<Moment>,
    /// and until here [default: the end of the log, or now]
    #[arg(long, value_name = "TIME", value_parser = time)]
    to: Option<Moment>,
    /// The models of one deployment [default: a log's slowest]
    #[arg(long, value_delimiter = ',')]
    model: Vec<String>,
    /// A token for Prometheus or the watched page [default: $LLMBENCH_API_KEY]
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,
    /// A header for them, as 'Name: value'; repeat for more
    #[arg(long, short = 'H')]
    header: Vec<String>,
    /// A PEM file of certificates to trust besides the system's
    #[arg(long, value_name = "FILE")]
    ca_cert: Option<PathBuf>,
    /// Accept any TLS certificate
    #[arg(long)]
    insecure: bool,
    /// The form of the answer
    #[arg(long, default_value = "table", ignore_case = true)]
    format: IncidentFormat,
    /// The folder to save in [default: a new one below runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

fn time(text: &str) -> Result<Moment, String> {
    let now = unix_now().cast_signed();
    match text.trim().strip_suffix("ago") {
        Some(length) => Ok(now - length.trim().parse::<Span>()?.0.cast_signed()),
        None if text == "now" => Ok(now),
        // A bare length of time would count from 1970.
        None => moment(text).and_then(|at| {
            Some(at)
                .filter(|at| *at > LONGEST_RANGE)
                .ok_or("write a date such as '2026-03-14 14:00', or '2h ago'".into())
        }),
    }
}

impl Explain {
    pub fn execute(self) -> Result<Exit> {
        if self.from.zip(self.to).is_some_and(|(from, to)| from >= to) {
            return Err(Failure::usage("--from must lie before --to"));
        }
        Folder::check(self.out.as_deref())?;
        let options = Options {
            headers: cli::headers(&self.header)?,
            ca_cert: self.ca_cert.clone(),
            insecure: self.insecure,
            http2: false,
        };
        let mut sources: Vec<String> =
            self.logs.iter().map(|path| secrets::redact_in_name(&path.display().to_string())).collect();
        let log = (!self.logs.is_empty()).then(|| read_logs(&self.logs)).transpose()?;
        let starts =
            log.as_ref().and_then(|log| Some(log.requests.first()?.start..log.requests.last()?.start + 1));
        let metrics = self.metrics(options, starts, &mut sources)?;
        let asked = self.from.or(self.to).map(|_| self.from.unwrap_or(0)..self.to.unwrap_or(Moment::MAX));
        let Explained { mut incident, server } = explain(log, metrics, asked, &self.model)?;
        (incident.format, incident.llmbench, incident.sources) =
            (FORMAT, env!("CARGO_PKG_VERSION").into(), sources);

        let folder = Folder::create(self.out.as_deref())?;
        let path = folder.path().to_owned();
        folder.documents.save_run(&incident)?;
        let documents = folder.remove_records();
        server.map_or(Ok(()), |server| documents.save_server(&server))?;
        documents.save_report(&report::render_incident(&incident, IncidentFormat::Html, Colour::Off))?;
        terminal::print(&report::render_incident(&incident, self.format, terminal::colour()))?;
        terminal::say(&format!("\nSaved in {}", path.display()));
        Ok(if incident.is_open() { Exit::Inconclusive } else { Exit::Success })
    }

    /// `logged` is the time of the logs, which stands in for --from and --to.
    fn metrics(
        &self,
        options: Options,
        logged: Option<Interval>,
        sources: &mut Vec<String>,
    ) -> Result<Option<Metrics>> {
        let keys = ApiKeys::new(self.api_key.as_deref(), |name| std::env::var(name).ok())?;
        if let Some(url) = &self.prometheus {
            let address = Address::of_page(url, "--prometheus", "/")?;
            let from = self.from.or(logged.as_ref().map(|own| own.start));
            let from = from.ok_or(Failure::usage("--prometheus needs --from, such as --from '2h ago'"))?;
            let asked = from..self.to.or(logged.map(|own| own.end)).unwrap_or(unix_now().cast_signed());
            if !(1..=LONGEST_RANGE).contains(&(asked.end - asked.start)) {
                return Err(Failure::usage(
                    "the range for Prometheus must lie in the past, and be at most 400 days long; check --from and --to",
                ));
            }
            sources.push(format!("Prometheus at {address}"));
            let prometheus = Prometheus { key: keys.for_server(&address, Api::default())?, address, options };
            let (range, selector) = (with_surroundings(&asked), Selector::joined(&self.selector));
            return with_context(async |context| {
                let read =
                    context.interrupt.run_until_cancelled(prometheus.read(&range, &selector, &self.model));
                read.await.ok_or_else(Failure::interrupted)?.map(Some)
            });
        }
        let Some(duration) = self.duration else { return Ok(None) };
        let mut pages = Vec::new();
        for url in &self.url {
            let address =
                Address::of_page(url.trim_end_matches('/').trim_end_matches("/v1"), "--url", METRICS_PATH)?;
            let key = keys.for_server(&address, Api::default())?;
            sources.push(address.to_string());
            pages.push((
                address.to_string(),
                Arc::new(Http::new(address, options.clone(), key, Api::default())?) as Arc<dyn Transport>,
            ));
        }
        terminal::say(&format!("Watching for {duration}; Ctrl-C ends it early."));
        with_context(async |context| {
            watch(&pages, Duration::from_micros(duration.0), &self.model, &context.interrupt).await.map(Some)
        })
    }
}
