//! A chart's title and legend as SVG, for a chart that is saved by itself. On a page they are text, which wraps.

use minijinja::HtmlEscape;
use plotters::style::RGBColor;

use crate::data::text::{excerpt, printable};

/// In the chart's units.
const LINE: u32 = 40;
/// A little above the mean width of a character.
const CHARACTER: u32 = 15;

/// The markup, which is drawn above the chart, and its height.
pub fn draw<'a>(
    title: &str,
    legend: impl Iterator<Item = (&'a str, RGBColor, &'a str)>,
    width: u32,
) -> (String, u32) {
    let text = |x: u32, y: u32, size: u32, words: &str| {
        format!(
            r#"<text x="{x}" y="{y}" font-size="{size}" font-family="sans-serif">{}</text>"#,
            HtmlEscape(&printable(words))
        )
    };
    let (mut markup, mut x, mut y) = (text(20, LINE, 32, &excerpt(title, 56)), 20, 2 * LINE);
    for (name, RGBColor(red, green, blue), kind) in legend {
        let name = excerpt(name, 56);
        let length = 70 + CHARACTER * name.chars().count() as u32;
        if x > 20 && x + length > width {
            (x, y) = (20, y + LINE);
        }
        let (colour, middle) = (format!("rgb({red},{green},{blue})"), y - 9);
        markup += &match kind {
            "ring" => format!(
                r#"<circle cx="{}" cy="{middle}" r="11" fill="none" stroke="{colour}" stroke-width="4"/>"#,
                x + 16
            ),
            "dot" => format!(r#"<circle cx="{}" cy="{middle}" r="9" fill="{colour}"/>"#, x + 16),
            _ => {
                let dashes = if kind == "dashed" { 7 } else { 0 };
                format!(
                    r#"<path d="M{x} {middle}h35" stroke="{colour}" stroke-width="6" stroke-dasharray="{dashes}"/>"#
                )
            }
        };
        markup += &text(x + 44, y, 26, &name);
        x += length;
    }
    (markup, y + LINE / 2)
}
