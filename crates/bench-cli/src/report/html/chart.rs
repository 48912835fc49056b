//! A chart as data, and its drawing as SVG by plotters.

use std::ops::Range;

use plotters::coord::ranged1d::{KeyPointHint, NoDefaultFormatting, ValueFormatter};
use plotters::coord::types::RangedCoordf64;
use plotters::element::DashedPathElement;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};
use serde::Serialize;

use crate::data::observed::spelled;
use crate::data::text;

/// About twice the size on screen, since plotters draws on whole units.
const WIDTH: u32 = 1000;
const HEIGHT: u32 = 560;
const DAY_S: f64 = 86_400.0;
/// From here on, seconds are hard to read.
const LONG_S: f64 = 600.0;
/// Times of day are wider than numbers.
const MOST_CLOCK_TICKS: f64 = 5.0;
const FONT: (&str, u32) = ("sans-serif", 32);

/// Mid-tones, which show on light and dark alike.
pub const PALETTE: [RGBColor; 12] = [
    RGBColor(0x3b, 0x82, 0xf6),
    RGBColor(0xe8, 0x8a, 0x1a),
    RGBColor(0x14, 0xa3, 0x8b),
    RGBColor(0xa8, 0x62, 0xea),
    RGBColor(0xdb, 0x5a, 0x9f),
    RGBColor(0x84, 0xa3, 0x1c),
    RGBColor(0x22, 0xb0, 0xd6),
    RGBColor(0xa9, 0x76, 0x50),
    RGBColor(0x6b, 0x7f, 0x9e),
    RGBColor(0xc9, 0xa8, 0x00),
    RGBColor(0x3f, 0xae, 0x49),
    RGBColor(0xf0, 0x7f, 0x6e),
];
pub const ALARM: RGBColor = RGBColor(0xe5, 0x3e, 0x3e);
pub const GOOD: RGBColor = RGBColor(0x1f, 0xa8, 0x55);
pub const NEUTRAL: RGBColor = RGBColor(0x88, 0x90, 0x9c);

#[derive(Default)]
pub struct Chart {
    pub title: String,
    pub caption: String,
    pub x: Axis,
    pub y: Axis,
    pub series: Vec<Series>,
    /// Limits across the chart, by name and height.
    pub rules: Vec<(String, f64)>,
}

#[derive(Clone, Default)]
pub struct Axis {
    title: String,
    scale: Scale,
    /// Found from the data where it is not given.
    range: Option<Range<f64>>,
}

#[derive(Clone, Default, PartialEq)]
pub enum Scale {
    #[default]
    FromZero,
    /// From zero, with ticks at whole numbers only.
    Count,
    Tight,
    /// Logarithmic where the values span far enough for that to help.
    Wide,
    /// Seconds since 1970, with ticks at round times of day.
    Clock,
    /// Seconds from zero, with ticks at round minutes or hours where it is long.
    Elapsed,
    /// Row 0 is at the top. An empty name is not shown.
    Rows(Vec<String>),
}

pub struct Series {
    /// Series of one name share an entry in the legend.
    pub name: String,
    pub colour: RGBColor,
    pub shape: Shape,
    pub marks: Vec<Mark>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Dots,
    Line,
    /// A line with a dot at each mark.
    Curve,
    DashedCurve,
    Rings,
    /// Large dots, whose colour is a verdict.
    Verdicts,
    /// Each two marks are the ends of a bar that takes this part of its row.
    Bars(f64),
    /// Each two marks are the sides of a band as high as the chart.
    Band,
    /// Upright strokes.
    Ticks,
    /// Each mark's tip as text beside it, where there is room.
    Labels,
}

#[derive(Clone)]
pub struct Mark {
    pub x: f64,
    pub y: f64,
    /// Replaces the tooltip's two values.
    pub tip: Option<String>,
}

impl Mark {
    pub fn at(x: f64, y: f64) -> Self {
        Self { x, y, tip: None }
    }

    pub fn with_tip(x: f64, y: f64, tip: String) -> Self {
        Self { x, y, tip: Some(tip) }
    }
}

impl Series {
    pub fn new(
        name: impl Into<String>,
        colour: RGBColor,
        shape: Shape,
        marks: impl IntoIterator<Item = Mark>,
    ) -> Self {
        let marks = marks.into_iter().filter(|mark| mark.x.abs() < 1e18 && mark.y.abs() < 1e18).collect();
        Self { name: name.into(), colour, shape, marks }
    }
}

impl Axis {
    pub fn new(title: impl Into<String>, scale: Scale) -> Self {
        Self { title: title.into(), scale, range: None }
    }

    pub fn spanning(self, range: Range<f64>) -> Self {
        Self { range: Some(range), ..self }
    }

    fn fitted(&self, values: impl Iterator<Item = f64>) -> Self {
        let values = values.chain(self.range.iter().flat_map(|range| [range.start, range.end]));
        let (low, high) =
            values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)));
        let pad = ((high - low) * 0.06).max(high.abs() * 0.002).max(1e-3);
        let (scale, range) = match &self.scale {
            Scale::Rows(names) => (self.scale.clone(), -0.6..names.len() as f64 - 0.4),
            Scale::Clock => (Scale::Clock, low..high.max(low + 1.0)),
            _ if self.range.is_some() => (self.scale.clone(), low..high.max(low + pad)),
            Scale::Wide if low > 0.0 && high / low > 50.0 => (Scale::Wide, low / 1.2..high * 1.2),
            Scale::Tight => (Scale::Tight, low - pad..high + pad),
            Scale::Count => (Scale::Count, 0.0..high.max(1.0) * 1.06),
            _ => (Scale::FromZero, 0.0..(high * 1.06).max(1e-3)),
        };
        Self { title: self.title.clone(), scale, range: Some(range) }
    }
}

impl Ranged for Axis {
    type FormatOption = NoDefaultFormatting;
    type ValueType = f64;

    fn map(&self, value: &f64, (from, to): (i32, i32)) -> i32 {
        match self.scale {
            Scale::Wide => LogCoord::from(self.range().log_scale()).map(value, (from, to)),
            Scale::Rows(_) => RangedCoordf64::from(self.range()).map(value, (to, from)),
            _ => RangedCoordf64::from(self.range()).map(value, (from, to)),
        }
    }

    fn key_points<Hint: KeyPointHint>(&self, hint: Hint) -> Vec<f64> {
        if hint.max_num_points() == 0 {
            return Vec::new();
        }
        let even = |hint| RangedCoordf64::from(self.range()).key_points(hint);
        match &self.scale {
            Scale::Wide => LogCoord::from(self.range().log_scale()).key_points(hint),
            Scale::Rows(names) => {
                (0..names.len()).filter(|row| !names[*row].is_empty()).map(|row| row as f64).collect()
            }
            Scale::Elapsed if self.range().end < LONG_S => even(hint),
            Scale::Clock | Scale::Elapsed => {
                const PAUSES_S: [f64; 12] =
                    [10., 30., 60., 120., 300., 600., 1800., 3600., 7200., 21_600., 43_200., DAY_S];
                let Range { start, end } = self.range();
                let least = (end - start) / MOST_CLOCK_TICKS;
                let pause = PAUSES_S
                    .into_iter()
                    .find(|pause| *pause >= least)
                    .unwrap_or((least / DAY_S).ceil() * DAY_S);
                (0..)
                    .map(|tick| ((start / pause).ceil() + f64::from(tick)) * pause)
                    .take_while(|at| *at <= end)
                    .take(hint.max_num_points())
                    .collect()
            }
            Scale::Count => {
                even(hint).into_iter().filter(|tick| (tick - tick.round()).abs() < 1e-9).collect()
            }
            _ => even(hint),
        }
    }

    fn range(&self) -> Range<f64> {
        self.range.clone().unwrap_or(0.0..1.0)
    }
}

impl ValueFormatter<f64> for Axis {
    fn format_ext(&self, value: &f64) -> String {
        let short = |value: f64| ((value * 1e4).round() / 1e4 + 0.0).to_string();
        match &self.scale {
            Scale::Rows(names) => names.get(*value as usize).map(|name| label(name)).unwrap_or_default(),
            Scale::Clock => {
                let has_seconds = self.range().end - self.range().start <= 30.0 * MOST_CLOCK_TICKS;
                let format = if value % DAY_S == 0.0 {
                    "%b %-d"
                } else if has_seconds {
                    "%T"
                } else {
                    "%R"
                };
                spelled((value * 1e6) as i64, format)
            }
            Scale::Elapsed => match self.range().end {
                ..LONG_S => short(*value) + " s",
                end if end <= 1800.0 * MOST_CLOCK_TICKS => short(value / 60.0) + " min",
                _ => short(value / 3600.0) + " h",
            },
            Scale::Wide if self.range().end < 1e6 => short(*value),
            _ if self.range().end >= 1e7 && *value >= 1e6 => short(value / 1e6) + "M",
            _ if self.range().end >= 1e4 && *value >= 1e3 => short(value / 1e3) + "k",
            _ => short(*value),
        }
    }
}

/// plotters escapes what it draws.
fn label(text: &str) -> String {
    text::printable(&text::excerpt(text, 28))
}

/// A drawn chart, for the page's template.
#[derive(Serialize)]
pub struct DrawnChart<'a> {
    title: &'a str,
    caption: &'a str,
    legend: Vec<LegendEntry<'a>>,
    /// Markup, which the template does not escape.
    svg: String,
    /// JSON that is safe within a script element.
    tips: String,
    /// The name for saving it.
    pub file: String,
    /// Markup too: an SVG with the title and the legend, whose last element takes the chart.
    frame: String,
}

const FRAME_END: &str = "</g></svg>";

impl DrawnChart<'_> {
    pub fn as_file(&self) -> String {
        format!("{}{}{FRAME_END}\n", self.frame.trim_end_matches(FRAME_END), self.svg)
    }
}

#[derive(Serialize)]
struct LegendEntry<'a> {
    name: &'a str,
    kind: &'static str,
    colour: [u8; 3],
}

/// What the page's script needs to show a tooltip: each mark's place, and its values or its text.
#[derive(Serialize)]
struct Tips<'a> {
    axes: [&'a str; 2],
    series: Vec<(&'a str, Vec<Tip<'a>>)>,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Tip<'a> {
    Values(i32, i32, f32, f32),
    Text(i32, i32, &'a str),
}

impl Chart {
    pub fn is_empty(&self) -> bool {
        self.series.iter().all(|series| series.marks.is_empty())
    }

    pub fn figure(&self) -> Option<DrawnChart<'_>> {
        let mut svg = String::new();
        let (tips, height) = self.draw(&mut svg)?;
        // JSON has `<` only inside strings, where the escape keeps the script element from ending.
        let tips = serde_json::to_string(&tips).ok()?.replace('<', "\\u003c");
        let legend = self.legend();
        let entries = legend
            .iter()
            .map(|LegendEntry { name, kind, colour: [r, g, b] }| (*name, RGBColor(*r, *g, *b), *kind));
        let (key, top) = super::key::draw(&self.title, entries, WIDTH);
        let frame = format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {}"><rect width="100%" height="100%" fill="white"/>{key}<g transform="translate(0 {top})">{FRAME_END}"#,
            top + height
        );
        let words = self.title.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
        let name: String = words.collect::<Vec<_>>().join("-").to_lowercase().chars().take(80).collect();
        Some(DrawnChart {
            title: &self.title,
            caption: &self.caption,
            legend,
            svg,
            tips,
            file: name + ".svg",
            frame,
        })
    }

    fn legend(&self) -> Vec<LegendEntry<'_>> {
        let mut legend: Vec<LegendEntry> = Vec::new();
        for series in self.series.iter().filter(|series| !series.marks.is_empty() && !series.name.is_empty())
        {
            if legend.iter().all(|entry| entry.name != series.name) {
                let RGBColor(red, green, blue) = series.colour;
                let kind = match series.shape {
                    Shape::DashedCurve => "dashed",
                    Shape::Rings => "ring",
                    Shape::Verdicts | Shape::Dots => "dot",
                    _ => "solid",
                };
                legend.push(LegendEntry { name: &series.name, kind, colour: [red, green, blue] });
            }
        }
        legend
    }

    /// Drawing into a string has no way to fail, so its errors are dropped. Gives the height too.
    fn draw(&self, svg: &mut String) -> Option<(Tips<'_>, u32)> {
        let marks = || self.series.iter().flat_map(|series| &series.marks);
        let x = self.x.fitted(marks().map(|mark| mark.x));
        let lines =
            self.series.iter().filter(|series| series.shape != Shape::Band).flat_map(|series| &series.marks);
        let y = self.y.fitted(lines.map(|mark| mark.y).chain(self.rules.iter().map(|(_, y)| *y)));
        let (rows, name_width) = match &y.scale {
            Scale::Rows(names) => {
                (names.len() as u32, names.iter().map(|name| label(name).chars().count()).max()?)
            }
            _ => (0, 0),
        };
        let height = if name_width > 0 { (130 + 52 * rows).max(300) } else { HEIGHT };
        let area = SVGBackend::with_string(svg, (WIDTH, height)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin_top(18)
            .margin_right(34)
            .x_label_area_size(90)
            .y_label_area_size(if rows > 0 { 24 + 17 * name_width as u32 } else { 120 })
            .build_cartesian_2d(x.clone(), y.clone())
            .ok()?;
        let mut mesh = chart.configure_mesh();
        if !y.title.is_empty() {
            mesh.y_desc(&y.title);
        }
        (mesh.x_labels(7).y_labels(7).max_light_lines(0).set_all_tick_mark_size(6))
            .light_line_style(TRANSPARENT)
            .bold_line_style(NEUTRAL.mix(0.2).stroke_width(2))
            .axis_style(NEUTRAL.stroke_width(2))
            .label_style(FONT)
            .x_desc(&x.title)
            .draw()
            .ok()?;
        let row_height = f64::from(height - 108) / f64::from(rows.max(1));
        let mut tips = Tips { axes: [&self.x.title, &self.y.title], series: Vec::new() };
        for series in &self.series {
            let places: Vec<(i32, i32)> = series
                .marks
                .iter()
                .zip([y.range().start, y.range().end].into_iter().cycle())
                .map(|(mark, edge)| {
                    chart.backend_coord(&(mark.x, if series.shape == Shape::Band { edge } else { mark.y }))
                })
                .collect();
            series.draw(&area, &places, row_height)?;
            if series.shape == Shape::Labels {
                continue;
            }
            let has_values = !matches!(series.shape, Shape::Bars(_) | Shape::Band | Shape::Ticks);
            let marks = series.marks.iter().zip(places).filter_map(|(mark, (x, y))| match &mark.tip {
                Some(tip) => Some(Tip::Text(x, y, tip)),
                None => has_values.then_some(Tip::Values(x, y, mark.x as f32, mark.y as f32)),
            });
            tips.series.push((&series.name, marks.collect()));
        }
        for (name, height) in &self.rules {
            let [from, to] = [x.range().start, x.range().end].map(|x| chart.backend_coord(&(x, *height)));
            area.draw(&DashedPathElement::new([from, to], 4, 8, ALARM.stroke_width(3))).ok()?;
            let style = TextStyle::from(FONT).pos(Pos::new(HPos::Left, VPos::Bottom));
            area.draw(&Text::new(label(name), (from.0 + 10, from.1 - 4), style)).ok()?;
        }
        area.present().ok()?;
        Some((tips, height))
    }
}

type Area<'a> = DrawingArea<SVGBackend<'a>, plotters::coord::Shift>;

impl Series {
    fn draw_labels(&self, area: &Area, places: &[(i32, i32)]) -> Option<()> {
        const SIZE: i32 = 26;
        /// Clear of a ring around the dot.
        const GAP: i32 = 24;
        let mut taken: Vec<(Range<i32>, i32)> = Vec::new();
        for (mark, &(x, y)) in self.marks.iter().zip(places) {
            let text = label(mark.tip.as_ref()?);
            let width = text.chars().count() as i32 * SIZE * 3 / 5;
            let left = if x + GAP + width > WIDTH as i32 { x - GAP - width } else { x + GAP };
            let is_free = |row: &i32| {
                taken.iter().all(|(span, own)| {
                    (own - row).abs() >= SIZE || span.end < left || left + width < span.start
                })
            };
            let Some(row) = [y, y + SIZE, y + 2 * SIZE].into_iter().find(is_free) else { continue };
            let style = TextStyle::from((FONT.0, SIZE)).pos(Pos::new(HPos::Left, VPos::Center));
            area.draw(&Text::new(text, (left, row), style)).ok()?;
            taken.push((left..left + width, row));
        }
        Some(())
    }

    fn draw(&self, area: &Area, places: &[(i32, i32)], row_height: f64) -> Option<()> {
        let (stroke, fill) = (self.colour.stroke_width(4), self.colour.filled());
        let dots =
            |size, style| places.iter().try_for_each(|place| area.draw(&Circle::new(*place, size, style)));
        let line = || area.draw(&PathElement::new(places, stroke));
        match self.shape {
            _ if places.is_empty() => Ok(()),
            Shape::Dots => dots(if places.len() > 40 { 4 } else { 7 }, self.colour.mix(0.75).filled()),
            Shape::Line if places.len() == 1 => dots(5, fill),
            Shape::Line => line(),
            Shape::Curve => line().and(dots(7, fill)),
            Shape::DashedCurve => {
                area.draw(&DashedPathElement::new(places.to_vec(), 10, 10, stroke)).and(dots(5, fill))
            }
            Shape::Band => places.chunks_exact(2).try_for_each(|corners| {
                area.draw(&Rectangle::new([corners[0], corners[1]], self.colour.mix(0.2).filled()))
            }),
            Shape::Labels => return self.draw_labels(area, places),
            Shape::Rings => dots(20, stroke),
            Shape::Verdicts => dots(10, fill),
            Shape::Bars(part) => places.chunks_exact(2).try_for_each(|ends| {
                let half = (row_height.min(60.0) * part / 2.0).max(1.0) as i32;
                let ((left, y), (right, _)) = (ends[0], ends[1]);
                area.draw(&Rectangle::new([(left, y - half), (right.max(left + 2), y + half)], fill))
            }),
            // A row's strokes are one path along the row, which is far smaller than an element for each.
            Shape::Ticks => places.chunk_by(|a, b| a.1 == b.1).try_for_each(|row| {
                let half = (row_height.min(50.0) * 0.38) as i32;
                let path = row.iter().flat_map(|&(x, y)| [(x, y + half), (x, y - half), (x, y + half)]);
                area.draw(&PathElement::new(path.collect::<Vec<_>>(), self.colour.stroke_width(2)))
            }),
        }
        .ok()
    }
}
