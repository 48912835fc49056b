//! The report for a terminal.

use console::{Style, measure_text_width, pad_str};

use super::document::{Answer, Block, Document, Role, Section};
use super::grid::{WIDTH, verdict_of};
use super::words;
use crate::analysis::findings::{Finding, Severity};
use crate::analysis::run::Run;
use crate::data::text;
use crate::data::verdict::Verdict;

/// Whether the table may hold a terminal's colour codes. No other format has any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Colour {
    On,
    Off,
}

impl Colour {
    fn paint(self, style: Style, text: &str) -> String {
        style.force_styling(self == Self::On).apply_to(text).to_string()
    }
}

fn style_of(verdict: Option<Verdict>) -> Style {
    match verdict {
        Some(Verdict::Pass) => Style::new().green(),
        Some(Verdict::Inconclusive) => Style::new().yellow(),
        Some(Verdict::Fail) => Style::new().red(),
        None => Style::new(),
    }
}

/// The eye is at the prompt, so the least comes first and the answer last. `chart` is drawn in characters.
pub fn render(document: &Document, chart: String, colour: Colour) -> String {
    let sections = |roles| document.sections(roles).map(|part| section(part, colour));
    let mut parts: Vec<String> = sections(&[Role::Detail]).chain(sections(&[Role::Figures])).collect();
    parts.push(chart);
    parts.extend(sections(&[Role::Notes]));
    parts.extend(document.findings.iter().map(|found| finding(found, colour)));
    parts.extend(sections(&[Role::Answer]));
    parts.push(answer(&document.answer, colour));
    parts.retain(|part| !part.is_empty());
    parts.join("\n")
}

fn section(section: &Section, colour: Colour) -> String {
    let row = |line: &str| match line.rsplit_once(' ') {
        Some((rest, last)) if verdict_of(last).is_some() => {
            format!("{rest} {}\n", colour.paint(style_of(verdict_of(last)), last))
        }
        _ => format!("{line}\n"),
    };
    let block = |block: &Block| match block {
        Block::Text(text) => paragraph("", text),
        Block::Item(text) => paragraph("  ", text),
        Block::Command(command) => format!("  {}\n", text::printable(command)),
        Block::Table(grid) => grid.render().lines().map(row).collect(),
    };
    let title = section.shows_title.then(|| paragraph("", &format!("{}:", section.title)));
    title.into_iter().chain(section.blocks.iter().map(block)).collect()
}

fn answer(answer: &Answer, colour: Colour) -> String {
    let width = answer.facts.iter().map(|(name, _)| name.len() + 2).max().unwrap_or(0);
    let mut text: String = answer
        .facts
        .iter()
        .map(|(name, fact)| paragraph(&format!("{:width$}", format!("{name}:")), fact))
        .collect();
    text += if text.is_empty() { "" } else { "\n" };
    text += &colour.paint(style_of(answer.verdict).bold(), paragraph("", &answer.headline).trim_end());
    text += "\n";
    text.extend(answer.lines.iter().chain(&answer.figures_in_words()).map(|line| paragraph("", line)));
    text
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
    colour.paint(style.bold(), &format!("{}[{}]", finding.severity.name(), finding.code))
        + "\n"
        + &paragraph("  ", &finding.message)
        + &paragraph("  try: ", &finding.advice)
}

/// A bar for each step's latency, all on one scale. Empty unless the run is a sweep of several steps.
pub fn latency_chart(run: &Run) -> String {
    let bars: Vec<_> = (run.steps.iter())
        .filter_map(|step| {
            let latencies = step.summary.latencies;
            let (e2e, ttft) = (latencies.e2e_ms?, latencies.ttft_ms.map_or(0.0, |ttft| ttft.p50));
            let name = format!("#{} {}", step.summary.step, words::step(&step.plan));
            e2e.p99.is_finite().then_some((name, [ttft.min(e2e.p50), e2e.p50, e2e.p99]))
        })
        .collect();
    if bars.len() < 2 || run.header.capacity.is_some() || run.plan().is_diagnosis() {
        return String::new();
    }
    let name_width = bars.iter().map(|(name, _)| measure_text_width(name)).max().unwrap_or(0);
    let longest = bars.iter().map(|(_, [.., p99])| *p99).fold(f64::MIN_POSITIVE, f64::max);
    let room = WIDTH.saturating_sub(name_width + " | 1000.0 ms".len() + 1) as f64;
    let has_ttft = run.steps.iter().any(|step| step.summary.latencies.ttft_ms.is_some());
    let mut chart =
        format!("Latency: {}= to E2E p50, - to E2E p99\n", if has_ttft { "# to TTFT p50, " } else { "" });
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
