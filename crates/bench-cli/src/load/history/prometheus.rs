//! Reads a range of time through Prometheus's HTTP API.

use http::HeaderValue;
use itertools::Itertools;
use serde::Deserialize;

use super::selector::Selector;
use super::series::{Gathered, Labels, names, shown};
use crate::data::api::Api;
use crate::data::exit::{Failure, Result};
use crate::data::observed::{Interval, Metrics, Moment, in_words};
use crate::data::record::{Fault, FaultKind};
use crate::load::address::Address;
use crate::load::transport::{self, http::Http, http::Options};

const SECOND: Moment = 1_000_000;
/// A range is read as it was scraped, unless so many points of it would lie a minute apart. Prometheus gives no more
/// than 11,000.
const MOST_POINTS: Moment = 2000;
const COARSE: Moment = 60 * SECOND;
/// A part is halved while it is too much for one reply, down to this.
const SHORTEST_PART: Moment = 10 * SECOND;
/// Prometheus's status for a query that would load too many samples.
const TOO_MANY_SAMPLES: u16 = 422;

pub struct Prometheus {
    pub address: Address,
    pub options: Options,
    pub key: Option<HeaderValue>,
}

#[derive(Deserialize)]
struct Reply<Data> {
    data: Data,
}

#[derive(Deserialize)]
struct Matrix {
    result: Vec<Series>,
}

#[derive(Deserialize)]
struct Series {
    metric: Labels,
    /// Seconds, and a number as text.
    #[serde(default)]
    values: Vec<(f64, String)>,
}

fn seconds(at: Moment) -> String {
    format!("{:.3}", at as f64 / 1e6)
}

impl Prometheus {
    pub async fn read(&self, range: &Interval, selector: &Selector, models: &[String]) -> Result<Metrics> {
        let (query, length) = (selector.query(&names(false)), range.end - range.start);
        let step = Some(length / MOST_POINTS).filter(|step| *step >= COARSE);
        let (mut gathered, mut from, mut part) = (Gathered::default(), range.start, length);
        while from < range.end {
            let to = range.end.min(from + part);
            let reply = match step {
                Some(step) => {
                    let bounds =
                        [("start", from), ("end", to), ("step", step)].map(|(name, at)| (name, seconds(at)));
                    self.ask::<Matrix>("query_range", &[&bounds[..], &[("query", query.clone())]].concat())
                        .await?
                }
                None => {
                    let query = format!("{query}[{}ms]", (to - from) / 1000 + 1);
                    self.ask("query", &[("query", query), ("time", seconds(to))]).await?
                }
            };
            match reply {
                Ok(Matrix { result }) => {
                    for Series { metric, values } in result {
                        let point = |(at, value): &(f64, String)| {
                            Some(((at * 1e6).round() as Moment, value.parse().ok()?))
                        };
                        let points = values
                            .iter()
                            .filter_map(point)
                            .filter(|(at, _)| (range.start..=range.end).contains(at));
                        gathered.add(&metric.get("__name__").cloned().unwrap_or_default(), metric, points)?;
                    }
                    from = to;
                }
                Err(Fault {
                    kind: FaultKind::TooLarge | FaultKind::Timeout | FaultKind::Http(TOO_MANY_SAMPLES),
                    ..
                }) if part > step.unwrap_or(SHORTEST_PART) && self.answers().await => part /= 2,
                Err(fault) => return Err(self.failure(&fault)),
            }
        }
        if gathered.is_empty() {
            return Err(self.why_empty(range, selector).await?);
        }
        gathered.into_metrics(models)
    }

    /// Tells a query that is too large from a server that hangs.
    async fn answers(&self) -> bool {
        matches!(self.ask::<serde::de::IgnoredAny>("query", &[("query", "1".into())]).await, Ok(Ok(_)))
    }

    async fn ask<Data: for<'de> Deserialize<'de>>(
        &self,
        route: &str,
        query: &[(&str, String)],
    ) -> Result<Result<Data, Fault>> {
        let address = self.address.page_with_query(&format!("/api/v1/{route}"), query);
        let http = Http::new(address, self.options.clone(), self.key.clone(), Api::default())?;
        let parse = |body: Vec<u8>| {
            let reply = serde_json::from_slice::<Reply<Data>>(&body).map(|reply| reply.data);
            reply
                .map_err(|_| Fault::new(FaultKind::BadResponse, "its answer is not that of Prometheus's API"))
        };
        Ok(transport::get(&http, "").await.and_then(parse))
    }

    fn failure(&self, fault: &Fault) -> Failure {
        let advice = match fault.kind {
            FaultKind::Http(401 | 403) => {
                "; give a token with --api-key, a user and password in the URL, or a --header"
            }
            FaultKind::Http(404) | FaultKind::BadResponse => "; give the URL that stands before /api/v1",
            _ => "",
        };
        Failure::cannot_measure(format!("cannot read Prometheus at {}: {fault}{advice}", self.address))
    }

    async fn why_empty(&self, range: &Interval, selector: &Selector) -> Result<Failure> {
        const MOST_LISTED: usize = 12;
        let all = Selector::default().query(&names(true));
        let query = [("match[]", all), ("start", seconds(range.start)), ("end", seconds(range.end))];
        let others: Vec<Labels> = self.ask("series", &query).await?.unwrap_or_default();
        let labels = others.iter().flatten().filter(|(name, _)| *name != "__name__").unique().sorted();
        let labels =
            labels.dedup_by(|a, b| a.0 == b.0).map(|(name, value)| shown(&format!("{name}={value}")));
        Ok(Failure::usage(if selector.is_empty() || others.is_empty() {
            format!(
                "Prometheus has no series of vLLM, SGLang or Dynamo from {}; check --from and --to",
                in_words(range)
            )
        } else {
            format!(
                "--selector matches no series in that time; there are labels such as {}",
                labels.take(MOST_LISTED).join(", ")
            )
        }))
    }
}
