//! What a server costs to rent, and so what its tokens cost.

use std::str::FromStr;

use crate::data::units::{micros_in, number_and_unit, to_seconds};

const SECONDS_AN_HOUR: f64 = 3600.0;
/// As clouds count a month.
const HOURS_A_MONTH: f64 = 730.0;

/// For one replica and hour, in the user's own currency.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
pub struct Price(f64);

impl Price {
    pub fn an_hour(self, replicas: f64) -> f64 {
        self.0 * replicas
    }

    pub fn a_million_tokens(self, replicas: f64, tokens_per_s: f64) -> Option<f64> {
        (tokens_per_s > 0.0).then(|| self.an_hour(replicas) / (tokens_per_s * SECONDS_AN_HOUR) * 1e6)
    }
}

impl FromStr for Price {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXAMPLE: &str = "write the price of one replica, such as 3/h or 2.49/hour";
        let (amount, unit) = number_and_unit(&text.replace(['$', '€', '£', '¥'], ""))
            .map(|(amount, unit)| (amount, unit.to_lowercase()))
            .ok_or(EXAMPLE)?;
        let hours = match unit.strip_prefix('/').map(str::trim) {
            None if unit.is_empty() => {
                return Err(format!("a price needs its unit: {amount}/h or {amount}/month?"));
            }
            None if unit.starts_with(',') => {
                return Err("write the price with a decimal point and no comma".into());
            }
            Some("d" | "day") => 24.0,
            Some("mo" | "month") => HOURS_A_MONTH,
            Some("m") => return Err(format!("{amount}/min or {amount}/month?")),
            unit => to_seconds(unit.and_then(micros_in).ok_or(EXAMPLE)?) / SECONDS_AN_HOUR,
        };
        let an_hour = Some(amount / hours).filter(|price| *price > 0.0 && *price <= 1e12);
        an_hour.map(Self).ok_or_else(|| "a price lies above 0 and below 10^12 an hour".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prices_are_read_as_people_write_them() {
        for text in ["3/h", "$3/hour", "3 € / Hr", "0.05/min", "72/day", "2190/month"] {
            assert!((text.parse::<Price>().unwrap().an_hour(1.0) - 3.0).abs() < 1e-9, "{text}");
        }
        for (text, hint) in [
            ("3", "its unit"),
            ("2,5/h", "decimal point"),
            ("0/h", "above 0"),
            ("3/m", "month"),
            ("-3/h", "such as"),
        ] {
            assert!(text.parse::<Price>().unwrap_err().contains(hint), "{text}");
        }
    }

    #[test]
    fn two_replicas_at_3_60_an_hour_and_a_thousand_tokens_a_second_cost_2_a_million() {
        assert_eq!(Price(3.6).a_million_tokens(2.0, 1000.0), Some(2.0));
        assert_eq!(Price(3.6).a_million_tokens(2.0, 0.0), None);
    }
}
