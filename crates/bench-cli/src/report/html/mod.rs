//! The report as one HTML file. Charts are SVG inside it, so it needs no network, and a script only for tooltips.

mod breakdown;
mod changes;
mod chart;
mod classes;
mod gpu;
mod group;
mod incident;
mod key;
mod load;
mod many;
mod requests;
mod settings;
mod template;
mod what_if;
mod windows;

use minijinja::{Value, context};

use super::document::{Document, Role};
use crate::analysis::compare::{Comparison, Ranking};
use crate::analysis::history::History;
use crate::analysis::run::Run;
use crate::data::observed::Incident;
use crate::data::slo::Slo;
use chart::Chart;
use group::Group;

/// Rows of one table and paragraphs of one section; the CSV report has no such limit.
const MOST_ROWS: usize = 2000;

/// Charts under a heading.
type Part = (&'static str, Vec<Chart>);

#[derive(Default)]
pub struct Page<'a> {
    document: Document,
    overview: Vec<Part>,
    /// These are folded away.
    details: Vec<Part>,
    /// Those whose settings are listed, by name.
    runs: Vec<(&'a str, &'a Run)>,
}

pub fn of_run(run: &Run) -> Page<'_> {
    let (document, runs, groups) = (super::content::document(run), vec![("", run)], Group::of_run(run));
    if let Some(tuning) = &run.header.tuning {
        return Page {
            document,
            overview: vec![("Ranking", many::tuning(tuning))],
            details: Vec::new(),
            runs,
        };
    }
    if let ranked @ [_, _, ..] = &run.deployments()[..] {
        return Page {
            document,
            overview: vec![("Settings", what_if::charts(ranked))],
            details: Vec::new(),
            runs,
        };
    }
    // The steps of a diagnosis differ in more than load, so they form no curve.
    let forms_a_curve = groups.len() > 1 && !run.plan().is_diagnosis();
    let mut load = load::curves(if forms_a_curve { &groups } else { &[] }, &distinct(run.plan().slos.iter()));
    load.extend(classes::charts(if forms_a_curve { &groups } else { &[] }, &run.plan().slos));
    load.extend(breakdown::charts(run));
    load.push(load::streaming(run));
    let (mut overview, mut details) =
        (vec![("Windows", windows::charts(&groups)), ("Load", load)], details(&groups));
    // A single load has no curve, and its course in time is what there is to see.
    if groups.len() == 1 && run.predicted(0).is_none_or(|step| step.autoscaling.is_none()) {
        overview.push(details.remove(0));
    }
    Page { document, overview, details, runs }
}

pub fn of_comparison<'a>(comparison: &Comparison<'a>) -> Page<'a> {
    let groups = Group::of_comparison(comparison);
    let slos = distinct(comparison.slos.iter().map(|check| &check.slo));
    let sides = comparison.baselines.iter().chain([&comparison.candidate]);
    let runs: Vec<(&str, &Run)> = if comparison.is_in_turns() {
        vec![("", comparison.candidate.run)]
    } else {
        sides.map(|side| (side.name, side.run)).collect()
    };
    let mut details = details(&groups);
    details.splice(..0, [("Load", load::curves(&groups, &slos)), ("Windows", windows::charts(&groups))]);
    let overview = vec![("Changes", changes::charts(comparison))];
    Page { document: super::comparison::document(comparison), overview, details, runs }
}

pub fn of_ranking<'a>(ranking: &Ranking<'a>) -> Page<'a> {
    let groups = Group::of_ranking(ranking);
    let slos = distinct(ranking.runs.iter().flat_map(|named| &named.run.plan().slos));
    Page {
        document: super::ranking::document(ranking),
        overview: vec![("Ranking", many::ranking(ranking)), ("Load", load::curves(&groups, &slos))],
        details: Vec::new(),
        runs: ranking.runs.iter().map(|named| (named.name, named.run)).collect(),
    }
}

pub fn of_incident(incident: &Incident) -> Page<'_> {
    let overview = vec![("Over time", incident::charts(incident))];
    Page { document: super::incident::document(incident), overview, ..Page::default() }
}

pub fn of_history(history: &History) -> Page<'_> {
    let overview = vec![("Figures", many::history(history))];
    Page { document: super::history::document(history), overview, ..Page::default() }
}

/// Those of all requests together, which alone can be drawn across their curves.
fn distinct<'a>(all: impl Iterator<Item = &'a Slo>) -> Vec<Slo> {
    itertools::Itertools::unique_by(all.filter(|slo| slo.class.is_none()), ToString::to_string)
        .cloned()
        .collect()
}

fn details(groups: &[Group]) -> Vec<Part> {
    vec![
        ("Over time", requests::over_time(groups)),
        ("By request order", requests::by_order(groups)),
        ("Waterfall", requests::waterfalls(groups)),
        ("Distributions", requests::distributions(groups)),
    ]
}

fn figures(charts: &[Chart]) -> Vec<chart::DrawnChart<'_>> {
    charts.iter().filter(|chart| !chart.is_empty()).filter_map(Chart::figure).collect()
}

impl Page<'_> {
    pub fn render(&self) -> String {
        let document = &self.document;
        let sections = |role: Role| Value::from_serialize(document.sections(&[role]).collect::<Vec<_>>());
        let drawn = |parts: &[Part]| -> Vec<Value> {
            parts.iter().map(|(title, charts)| context! { title, figures => figures(charts) }).collect()
        };
        template::render(context! {
            title => document.title,
            answer => document.answer,
            answers => sections(Role::Answer),
            findings => document.findings,
            overview => drawn(&self.overview),
            tables => sections(Role::Figures),
            more_tables => sections(Role::Detail),
            more_charts => drawn(&self.details),
            runs => self.runs.iter().map(|(name, run)| settings::of(name, run)).collect::<Vec<_>>(),
            notes => sections(Role::Notes),
            most_rows => MOST_ROWS,
        })
    }

    /// Each chart's file name and content. The names are numbered in the page's order, which also keeps them apart.
    pub fn chart_files(&self) -> Vec<(String, String)> {
        let figures = self.overview.iter().chain(&self.details).flat_map(|(_, charts)| figures(charts));
        figures
            .zip(1..)
            .map(|(figure, number)| (format!("{number:02}-{}", figure.file), figure.as_file()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::findings::{Finding, Severity};
    use crate::data::plan::StepPlan;
    use crate::data::record::Record;
    use crate::report::document::{Block, Section};
    use crate::report::grid::Grid;

    #[test]
    fn a_run_gets_its_tables_charts_and_settings_and_text_stays_text() {
        let plan = StepPlan { label: Some("a/b</script><img>\x1b".into()), ..StepPlan::default() };
        let page = of_run(&Run::of(vec![(plan, vec![Record::streamed_at(0, [50, 60])])])).render();
        for part in ["<th>tok/s</th>", "<h3>TTFT over time</h3>", "<svg ", "<h2>Command and settings</h2>"] {
            assert!(page.contains(part), "no {part} in {page}");
        }
        assert!(page.contains("a/b&lt;/script&gt;&lt;img&gt; ") && page.ends_with("</html>\n"));
        assert!(!page.contains("<img") && !page.contains('\x1b'));
    }

    #[test]
    fn advice_shows_its_commands_as_code_and_as_text() {
        for (advice, shown) in
            [("Set `<a>` <b>.", "Set <code>&lt;a&gt;</code> &lt;b&gt;."), ("One ` <b>", "One ` &lt;b&gt;")]
        {
            let finding = Finding {
                code: "errors",
                cost: None,
                severity: Severity::Info,
                message: String::new(),
                evidence: ().into(),
                advice: advice.into(),
                steps: Vec::new(),
            };
            let document = Document { findings: vec![finding], ..Document::default() };
            let page = Page { document, ..Page::default() }.render();
            assert!(page.contains(&format!("<b>Try:</b> {shown}</p>")), "{page}");
        }
    }

    #[test]
    fn a_long_table_says_how_much_it_leaves_out() {
        let mut grid = Grid::new(&["name"], &["verdict"]);
        (0..MOST_ROWS + 3).for_each(|_| grid.row(["pass", "fail"].map(String::from)));
        let sections = vec![Section::new("Checks", [Block::Table(grid), Block::Item("a<b".into())])];
        let page =
            Page { document: Document { sections, ..Document::default() }, ..Page::default() }.render();
        let row = r#"class="words">pass</td><td data-name="verdict" class="fail">fail</td></tr>"#;
        assert_eq!(page.matches(row).count(), MOST_ROWS, "{page}");
        assert!(
            page.contains("<p>3 more are in run.json.</p>") && page.contains(r#"<p class="item">a&lt;b</p>"#)
        );
        assert!(!page.contains("Findings") && !page.contains("<h2>Load</h2>"));
    }
}
