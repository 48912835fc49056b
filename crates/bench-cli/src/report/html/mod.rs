//! The report as one HTML file. Charts are SVG inside it, so it needs no network, and a script only for tooltips.

mod breakdown;
mod changes;
mod chart;
mod gpu;
mod group;
mod load;
mod requests;
mod settings;
mod template;
mod windows;

use minijinja::{Value, context};

use super::content::{CAPACITY, CHECKLIST};
use super::document::{Document, Section};
use crate::analysis::compare::Comparison;
use crate::analysis::run::Run;
use crate::data::slo::Slo;
use chart::Chart;
use group::Group;

/// Rows of one table and paragraphs of one section; the CSV report has no such limit.
const MOST_ROWS: usize = 2000;

pub fn of_run(run: &Run) -> String {
    let groups = Group::of_run(run);
    // The steps of a diagnosis differ in more than load, so they form no curve.
    let mut overview = load::curves(if run.plan().is_diagnosis() { &[] } else { &groups }, &run.plan().slos);
    overview.extend(breakdown::charts(run));
    overview.push(load::streaming(run));
    page(&super::content::document(run), ("Load", overview), &groups, &[("", run)])
}

pub fn of_comparison(comparison: &Comparison) -> String {
    let groups = Group::of_comparison(comparison);
    let mut slos: Vec<Slo> = Vec::new();
    for check in &comparison.slos {
        slos.extend(Some(check.slo.clone()).filter(|slo| !slos.contains(slo)));
    }
    let mut overview = changes::charts(comparison);
    overview.extend(load::curves(&groups, &slos));
    let sides = comparison.baselines.iter().chain([&comparison.candidate]);
    let runs: Vec<(&str, &Run)> = if comparison.is_in_turns() {
        vec![("", comparison.candidate.run)]
    } else {
        sides.map(|side| (side.name, side.run)).collect()
    };
    page(&super::comparison::document(comparison), ("Changes", overview), &groups, &runs)
}

fn page(
    document: &Document,
    overview: (&str, Vec<Chart>),
    groups: &[Group],
    runs: &[(&str, &Run)],
) -> String {
    let (answers, tables): (Vec<&Section>, Vec<&Section>) =
        document.sections().partition(|section| [CAPACITY, CHECKLIST].contains(&section.title.as_str()));
    let details = [
        drawn("Windows", &windows::charts(groups)),
        drawn("Over time", &requests::over_time(groups)),
        drawn("By request order", &requests::by_order(groups)),
        drawn("Waterfall", &requests::waterfalls(groups)),
        drawn("Distributions", &requests::distributions(groups)),
    ];
    template::render(context! {
        title => document.title,
        lead => document.lead,
        findings => document.findings,
        answers,
        overview => drawn(overview.0, &overview.1),
        tables,
        details,
        runs => runs.iter().map(|(name, run)| settings::of(name, run)).collect::<Vec<_>>(),
        most_rows => MOST_ROWS,
    })
}

fn drawn(title: &str, charts: &[Chart]) -> Value {
    let charts = charts.iter().filter(|chart| !chart.is_empty());
    context! { title, figures => charts.filter_map(Chart::figure).collect::<Vec<_>>() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::data::plan::StepPlan;
    use crate::data::record::Record;
    use crate::report::document::Block;
    use crate::report::grid::Grid;

    #[test]
    fn a_run_gets_its_tables_charts_and_settings_and_text_stays_text() {
        let plan = StepPlan { label: Some("a/b</script><img>\x1b".into()), ..StepPlan::default() };
        let page = of_run(&Run::of(vec![(plan, vec![Record::streamed_at(0, [50, 60])])]));
        for part in ["<th>tok/s</th>", "<h3>TTFT over time</h3>", "<svg ", "<h2>Command and settings</h2>"] {
            assert!(page.contains(part), "no {part} in {page}");
        }
        assert!(page.contains("a/b&lt;/script&gt;&lt;img&gt; ") && page.ends_with("</html>\n"));
        assert!(!page.contains("<img") && !page.contains('\x1b'));
    }

    #[test]
    fn a_long_table_says_how_much_it_leaves_out() {
        let mut grid = Grid::new(&["name"], &["verdict"]);
        (0..MOST_ROWS + 3).for_each(|_| grid.row(["pass", "fail"].map(String::from)));
        let sections = vec![Section::new("Checks", [Block::Table(grid), Block::Item("a<b".into())])];
        let document = Document { title: String::new(), lead: Vec::new(), findings: Vec::new(), sections };
        let page = page(&document, ("Load", Vec::new()), &[], &[]);
        let row = r#"<tr><td class="words">pass</td><td class="bad">fail</td></tr>"#;
        assert_eq!(page.matches(row).count(), MOST_ROWS, "{page}");
        assert!(
            page.contains("<p>3 more are in run.json.</p>") && page.contains(r#"<p class="item">a&lt;b</p>"#)
        );
        assert!(page.contains("<p>None.</p>") && !page.contains("<h2>Load</h2>"));
    }
}
