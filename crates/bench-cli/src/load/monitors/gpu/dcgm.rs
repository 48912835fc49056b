//! The page of NVIDIA's DCGM exporter. No I/O.

use std::collections::BTreeMap;

use super::nvml::is_throttling;
use crate::data::gpu::GpuSample;
use crate::load::protocol::Series;

/// Turns pages into readings. Its counters of throttled time say something only against the last page's.
#[derive(Default)]
pub struct Pages {
    throttled_ns: BTreeMap<u32, f64>,
}

impl Pages {
    /// Each card by its index. A card that is split, or shared by pods, has its series several times, and counts once.
    /// Only memory is each slice's own, and adds up.
    pub fn read(&mut self, page: &str) -> BTreeMap<u32, GpuSample> {
        let (mut cards, mut violations) =
            (BTreeMap::<u32, GpuSample>::new(), BTreeMap::<u32, [f64; 2]>::new());
        let mut memory = BTreeMap::<u32, BTreeMap<Option<String>, f64>>::new();
        for series in page.lines().filter(|line| line.starts_with("DCGM_FI_DEV_")).filter_map(Series::parse) {
            let Ok(index) = series.label("gpu").unwrap_or("0").parse() else { continue };
            let (card, value) = (cards.entry(index).or_default(), series.value);
            let slice = series.label("GPU_I_ID").filter(|id| !id.is_empty());
            match series.name.trim_start_matches("DCGM_FI_DEV_") {
                "POWER_USAGE" => card.power_w = Some(value),
                "TOTAL_ENERGY_CONSUMPTION" => card.energy_j = Some(value / 1e3),
                "FB_USED" => drop(memory.entry(index).or_default().insert(slice.map(str::to_owned), value)),
                // DCGM does not measure it on a slice, and some releases publish a zero.
                "GPU_UTIL" if slice.is_none() => card.utilization = Some(value / 100.0),
                "GPU_TEMP" => card.temperature_c = Some(value),
                "CLOCK_THROTTLE_REASONS" | "CLOCKS_EVENT_REASONS" => {
                    card.throttled = Some(is_throttling(value as u64))
                }
                "POWER_VIOLATION" => violations.entry(index).or_default()[0] = value,
                "THERMAL_VIOLATION" => violations.entry(index).or_default()[1] = value,
                _ => {}
            }
        }
        for (index, slices) in memory {
            let whole_card = slices.get(&None).copied();
            cards.entry(index).or_default().memory_used_mib = whole_card.or(Some(slices.values().sum()));
        }
        for (index, [power, heat]) in violations {
            let has_grown = self.throttled_ns.insert(index, power + heat).map(|before| power + heat > before);
            cards.entry(index).and_modify(|card| card.throttled = card.throttled.or(has_grown));
        }
        cards
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_slices_of_a_card_add_up_their_memory_and_have_no_utilization() {
        let slice = |id: u32, pod: &str, mib: u32| {
            let labels = format!("{{gpu=\"0\",GPU_I_PROFILE=\"3g.40gb\",GPU_I_ID=\"{id}\",pod=\"{pod}\"}}");
            format!("DCGM_FI_DEV_FB_USED{labels} {mib}\nDCGM_FI_DEV_GPU_UTIL{labels} 0\n")
        };
        let slices = [slice(1, "a", 30_000), slice(1, "b", 30_000), slice(2, "c", 40)].concat();
        let card = Pages::default().read(&slices)[&0];
        assert_eq!((card.memory_used_mib, card.utilization), (Some(30_040.0), None));
        let with_the_card = format!("DCGM_FI_DEV_FB_USED{{gpu=\"0\"}} 30100\n{slices}");
        assert_eq!(Pages::default().read(&with_the_card)[&0].memory_used_mib, Some(30_100.0));
    }

    #[test]
    fn cards_add_up_in_our_units_and_a_split_card_counts_once() {
        let page = |violation: u32| {
            format!(
                "# HELP DCGM_FI_DEV_POWER_USAGE Power draw (in W).\n\
                 DCGM_FI_DEV_POWER_USAGE{{gpu=\"0\",GPU_I_ID=\"1\"}} 300.5\n\
                 DCGM_FI_DEV_POWER_USAGE{{gpu=\"0\",GPU_I_ID=\"2\"}} 300.5\n\
                 DCGM_FI_DEV_POWER_USAGE{{gpu=\"1\"}} 100\n\
                 DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{{gpu=\"0\"}} 2.5e+09\n\
                 DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{{gpu=\"1\"}} 1000\n\
                 DCGM_FI_DEV_GPU_UTIL{{gpu=\"0\"}} 90\nDCGM_FI_DEV_GPU_UTIL{{gpu=\"1\"}} 10\n\
                 DCGM_FI_DEV_FB_USED{{gpu=\"0\"}} 70000\n\
                 DCGM_FI_DEV_THERMAL_VIOLATION{{gpu=\"1\"}} {violation}"
            )
        };
        let mut pages = Pages::default();
        let mut read = |violation| {
            GpuSample::of_all(&pages.read(&page(violation)).into_values().collect::<Vec<_>>()).unwrap()
        };
        let all = read(5);
        assert_eq!((all.cards, all.power_w, all.energy_j), (2, Some(400.5), Some(2_500_001.0)));
        assert_eq!((all.utilization, all.memory_used_mib, all.throttled), (Some(0.5), None, None));
        assert_eq!([read(5).throttled, read(9).throttled], [Some(false), Some(true)]);
    }
}
