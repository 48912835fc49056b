//! Traffic classes, from `--classes` or a scenario's `[[classes]]`, each as settings of its own.

use itertools::Itertools;

use super::flags::{ClassFlags, Flags, workload_names};
use super::scenario::{Scenario, class_keys};
use super::settings::{ClassSettings, Settings};
use crate::data::class::{MOST_CLASSES, class_name};
use crate::data::exit::{Failure, Result};
use crate::data::units::number_and_unit;

/// Three times 33 is meant to be the whole.
const ROUNDING: f64 = 0.011;

impl Flags {
    pub fn settings(&self) -> Result<Settings> {
        self.settings_for(true)
    }

    /// Unless the target `may_be_bundled`, no scenario's `[bundled]` table counts.
    pub fn settings_for(&self, may_be_bundled: bool) -> Result<Settings> {
        let mut classes = self.classes.clone();
        classes.extend(self.named_classes(may_be_bundled && !self.has("url") && !self.has("serve"))?);
        if classes.is_empty() {
            return self.resolve();
        }
        if classes.len() > MOST_CLASSES {
            return Err(Failure::usage(format!("there are more than the limit of {MOST_CLASSES} classes")));
        }
        let (is_trace, of_workload) = (self.has("trace"), workload_names());
        let defaults = self.only(|name| !["slo", "header", "extra-body"].contains(&name));
        let mut settings =
            self.only(|name| is_trace || of_workload.iter().all(|own| own != name)).resolve()?;
        let shares = classes.iter().filter_map(|class| class.share.clone()).collect_vec();
        for (class, number) in classes.into_iter().zip(1..) {
            let name = class_name(&class.name)
                .map_err(|cause| Failure::usage(format!("class {number}: {cause}")))?;
            let mistake = match &class.share {
                _ if settings.classes.iter().any(|known| known.name == name) => Some("it is named twice"),
                share if is_trace && (share.is_some() || !class.flags.of_the_workload().is_empty()) => Some(
                    "a trace's rows are its workload and its share, so it takes only `slo`, `header` and `extra-body`",
                ),
                None if !is_trace => Some("it needs a `share`, such as 70"),
                _ => None,
            };
            let own = mistake
                .map_or_else(|| defaults.under(&class.flags).resolve(), |cause| Err(Failure::usage(cause)));
            let own = own.map_err(|failure| failure.within(format!("class {name}")))?;
            for mut slo in own.slo.iter().cloned() {
                slo.class.get_or_insert_with(|| name.clone());
                let is_overridden =
                    settings.slo.iter().any(|given| (&given.class, given.figure) == (&slo.class, slo.figure));
                settings.slo.extend((!is_overridden).then_some(slo));
            }
            settings.classes.push(ClassSettings { name, share: None, settings: own });
        }
        if !is_trace {
            let shares = whole_shares(&shares).map_err(Failure::usage)?;
            settings.classes.iter_mut().zip(shares).for_each(|(class, share)| class.share = Some(share));
        }
        Ok(settings)
    }

    /// Those of `--classes`. Each has its scenario's workload, headers, body and SLOs, and none of its load.
    fn named_classes(&self, is_bundled: bool) -> Result<Vec<ClassFlags>> {
        let (list, keys) =
            (self.written("classes").map(|list| list.to_string_lossy()).join(","), class_keys());
        let class = |entry: &str| {
            let (source, share) = entry.rsplit_once('=').ok_or_else(|| {
                Failure::usage("--classes: write SCENARIO=SHARE for each, such as chat=70,rag=30")
            })?;
            let scenario = Scenario::load(source.trim()).and_then(|scenario| scenario.as_class(is_bundled));
            let own = scenario.map_err(|failure| failure.within("--classes"))?;
            let name = std::path::Path::new(source.trim()).file_stem().unwrap_or_default();
            Ok(ClassFlags {
                name: name.to_string_lossy().into_owned(),
                share: Some(share.into()),
                flags: own.only(|name| keys.iter().any(|key| key == name)).under(&self.of_the_workload()),
            })
        };
        list.split(',').filter(|entry| !entry.trim().is_empty()).take(MOST_CLASSES + 1).map(class).collect()
    }
}

/// Reads 70, 70% or 0.7, whichever makes all of them the whole.
fn whole_shares(texts: &[String]) -> Result<Vec<f64>, String> {
    let read = |bare: f64| {
        let share = |text: &String| match number_and_unit(text) {
            Some((number, "%")) if number > 0.0 => Ok(number / 100.0),
            Some((number, "")) if number > 0.0 => Ok(number * bare),
            _ => Err(format!("a class's share is a number above 0, such as 70, 70% or 0.7, and not {text}")),
        };
        texts.iter().map(share).collect::<Result<Vec<f64>, String>>()
    };
    let sum = |shares: &[f64]| shares.iter().sum::<f64>();
    let shares = [read(0.01)?, read(1.0)?].into_iter().find(|shares| (sum(shares) - 1.0).abs() <= ROUNDING);
    let shares = shares.ok_or_else(|| {
        format!("the classes' shares are {}, which do not add up to 100%", texts.join(" + "))
    })?;
    Ok(shares.iter().map(|share| share / sum(&shares)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_are_read_in_any_usual_form_and_must_make_the_whole() {
        let read = |list: &str| whole_shares(&list.split(',').map(String::from).collect_vec());
        for list in ["75,25", "75%, 25", "0.75,0.25", "75 %,0.25"] {
            assert_eq!(read(list), Ok(vec![0.75, 0.25]), "{list}");
        }
        assert_eq!(read("33,33,33").unwrap().len(), 3);
        assert!(read("70,25").unwrap_err().contains("70 + 25, which do not add up"));
        assert!(read("100,0").unwrap_err().contains("above 0"));
    }
}
