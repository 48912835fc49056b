//! The report for a terminal.

use console::{Style, measure_text_width, pad_str};

use super::content::{CAPACITY, CHECKLIST, load};
use super::document::{Block, Document};
use super::grid::WIDTH;
use crate::analysis::findings::{Finding, Severity};
use crate::analysis::run::Run;
use crate::data::text;

/// Whether the table may hold a terminal's colour codes. No other format has any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Colour {
    On,
    Off,
}

/// The findings and any answer come last, just above the prompt. `chart` is shown where there is no answer.
pub fn render(document: &Document, chart: String, colour: Colour) -> String {
    let block = |block: &Block| match block {
        Block::Text(text) => paragraph("", text),
        Block::Item(text) => paragraph("  ", text),
        Block::Table(grid) => grid.render(),
    };
    let mut parts: Vec<String> = vec![document.lead.iter().map(|line| paragraph("", line)).collect()];
    let (answers, figures): (Vec<_>, Vec<_>) =
        document.sections().partition(|section| [CHECKLIST, CAPACITY].contains(&section.title.as_str()));
    for section in figures {
        let title = section.shows_title.then(|| paragraph("", &format!("{}:", section.title)));
        parts.push(title.into_iter().chain(section.blocks.iter().map(block)).collect());
    }
    parts.extend(answers.is_empty().then_some(chart));
    parts.extend(document.findings.iter().map(|found| finding(found, colour)));
    parts.extend(answers.iter().map(|section| section.blocks.iter().map(block).collect()));
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

/// Foreign text is made safe here or in `Grid`.
fn paragraph(first: &str, text: &str) -> String {
    let indent = " ".repeat(first.len().max(2));
    let options = textwrap::Options::new(WIDTH).initial_indent(first).subsequent_indent(&indent);
    textwrap::fill(&text::printable(text), options.word_splitter(textwrap::WordSplitter::NoHyphenation))
        + "\n"
}

fn finding(finding: &Finding, colour: Colour) -> String {
    let style = match finding.severity {
        Severity::Info => Style::new().cyan(),
        Severity::Warning => Style::new().yellow(),
        Severity::Error => Style::new().red(),
    };
    let name = format!("{}[{}]", finding.severity.name(), finding.code);
    format!("{}\n", style.bold().force_styling(colour == Colour::On).apply_to(name))
        + &paragraph("  ", &finding.message)
        + &paragraph("  try: ", &finding.advice)
}

/// A bar for each step's latency, all on one scale.
pub fn latency_chart(run: &Run) -> String {
    let bars: Vec<_> = (run.steps.iter())
        .filter_map(|step| {
            let latencies = step.summary.latencies;
            let (e2e, ttft) = (latencies.e2e_ms?, latencies.ttft_ms.map_or(0.0, |ttft| ttft.p50));
            Some((format!("#{} {}", step.summary.step, load(step)), [ttft.min(e2e.p50), e2e.p50, e2e.p99]))
        })
        .collect();
    let Some(name_width) = bars.iter().map(|(name, _)| measure_text_width(name)).max() else {
        return String::new();
    };
    let longest = bars.iter().map(|(_, [.., p99])| *p99).fold(f64::MIN_POSITIVE, f64::max);
    let room = WIDTH.saturating_sub(name_width + " | 1000.0 ms".len() + 1) as f64;
    let ttft = if run
        .steps
        .iter()
        .all(|step| !step.plan.workload.task.generates() && step.summary.latencies.ttft_ms.is_none())
    {
        ""
    } else {
        "# to TTFT p50, "
    };
    let mut chart = format!("Latency: {ttft}= to E2E p50, - to E2E p99\n");
    for (name, marks) in &bars {
        let mut bar = String::new();
        for (ms, mark) in marks.iter().zip(["#", "=", "-"]) {
            bar += &mark.repeat(((ms / longest * room).round() as usize).saturating_sub(bar.len()));
        }
        let name = pad_str(name, name_width, console::Alignment::Left, None);
        chart += &format!("{} |{bar} {}\n", text::printable(&name), text::milliseconds(marks[2]));
    }
    chart
}
