//! How often a whole diagnosis is right, by the strength of the fault and by the server's setting.

use std::sync::Mutex;

use super::case::{Case, Marks};
use crate::analysis::stats::quantile;
use crate::app::tests::simulator::profile::{FAULTS, Strength, Surroundings};

const STRENGTHS: [Strength; 3] = [Strength::Mild, Strength::Moderate, Strength::Gross];
const SETTINGS: [Surroundings; 5] = [
    Surroundings::Plain,
    Surroundings::Replicas,
    Surroundings::SlowLink,
    Surroundings::OtherTraffic,
    Surroundings::NoisyMachine,
];
/// The documented figures are of four rounds from this one.
const FIRST_PUBLISHED_ROUND: usize = 5000;

/// Each fault at each strength on its own, and once more in another setting; some pairs; and healthy servers.
fn round(number: usize) -> Vec<Case> {
    let mut cases = Vec::new();
    let mut add = |faults: &[&'static str], strength, setting| {
        cases.push(Case {
            faults: faults.to_vec(),
            strength,
            setting,
            seed: (1000 * number + cases.len()) as u64,
        })
    };
    for (place, fault) in FAULTS.into_iter().enumerate() {
        STRENGTHS.into_iter().for_each(|strength| add(&[fault], strength, Surroundings::Plain));
        add(&[fault], Strength::Moderate, SETTINGS[1 + (place + number) % 4]);
        if (place + number).is_multiple_of(3) {
            let other = FAULTS[(place + 1 + (7 * place + number) % (FAULTS.len() - 1)) % FAULTS.len()];
            add(&[fault, other], Strength::Moderate, Surroundings::Plain);
        }
    }
    (0..4).flat_map(|_| SETTINGS).for_each(|setting| add(&[], Strength::Mild, setting));
    cases
}

fn in_parallel(cases: Vec<Case>) -> Vec<Marks> {
    let queue = Mutex::new(cases);
    let work = || std::iter::from_fn(|| queue.lock().unwrap().pop()).map(Case::marks).collect::<Vec<_>>();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    std::thread::scope(|scope| {
        let workers: Vec<_> = (0..cores).map(|_| scope.spawn(work)).collect();
        workers.into_iter().flat_map(|worker| worker.join().unwrap()).collect()
    })
}

/// The faults that were named, and all that the servers had.
fn named<'a>(marks: impl Iterator<Item = &'a Marks>) -> (usize, usize) {
    marks.fold((0, 0), |(named, all), one| (named + one.named.len(), all + one.case.faults.len()))
}

fn is_alone(marks: &Marks, strength: Strength) -> bool {
    marks.case.faults.len() == 1
        && (marks.case.strength, marks.case.setting) == (strength, Surroundings::Plain)
}

fn print_tables(all: &[Marks]) {
    println!("\n| fault | mild | moderate | gross |\n|---|--:|--:|--:|");
    for fault in FAULTS {
        let cell = |strength| {
            let (named, all) =
                named(all.iter().filter(|one| is_alone(one, strength) && one.case.faults == [fault]));
            format!("{named}/{all}")
        };
        println!("| `{fault}` | {} |", STRENGTHS.map(cell).join(" | "));
    }
    println!(
        "\n| servers | count | faults named | wrongly passed | with a false alarm |\n|---|--:|--:|--:|--:|"
    );
    let row = |name: String, belongs: &dyn Fn(&Marks) -> bool| {
        let own = || all.iter().filter(|one| belongs(one));
        let ((named, faults), passed) = (named(own()), own().map(|one| one.passed.len()).sum::<usize>());
        let alarms = own().filter(|one| !one.false_alarms.is_empty()).count();
        println!("| {name} | {} | {named}/{faults} | {passed} | {alarms} |", own().count());
    };
    for strength in STRENGTHS {
        row(format!("one fault, {strength:?}"), &|one| is_alone(one, strength));
    }
    row("two faults".into(), &|one| one.case.faults.len() == 2);
    for setting in &SETTINGS[1..] {
        row(format!("one fault, {setting:?}"), &|one| {
            one.case.faults.len() == 1 && one.case.setting == *setting
        });
    }
    row("healthy, in all settings".into(), &|one| one.case.faults.is_empty());
    let seconds = |share| quantile(all.iter().map(|one| one.seconds), share).unwrap_or(0.0);
    let tokens = quantile(all.iter().map(|one| one.tokens as f64), 0.5).unwrap_or(0.0);
    println!(
        "\nA diagnosis took a median of {:.0} s and {tokens} tokens, and at most {:.0} s.",
        seconds(0.5),
        seconds(1.0)
    );
}

/// `LLMBENCH_ROUNDS=0..2` takes other rounds, and `LLMBENCH_FAULTS=drift,healthy` only some servers of each.
#[test]
#[ignore = "hundreds of diagnoses take minutes"]
fn confusion_table() {
    let rounds =
        std::env::var("LLMBENCH_ROUNDS").map_or(FIRST_PUBLISHED_ROUND..FIRST_PUBLISHED_ROUND + 4, |text| {
            let (from, to) = text.split_once("..").unwrap();
            from.parse().unwrap()..to.parse().unwrap()
        });
    let is_published = ["LLMBENCH_ROUNDS", "LLMBENCH_FAULTS"].iter().all(|name| std::env::var(name).is_err());
    let mut cases: Vec<Case> = rounds.flat_map(round).collect();
    if let Ok(wanted) = std::env::var("LLMBENCH_FAULTS") {
        cases.retain(|case| wanted.split(',').any(|name| name == *case.faults.first().unwrap_or(&"healthy")));
    }
    let all = in_parallel(cases);
    print_tables(&all);
    assert!(all.iter().all(|one| one.seconds < 300.0));
    // The figures of docs/findings.md, which are of these rounds.
    if is_published {
        let (named, faults) = named(all.iter());
        let passed: usize = all.iter().map(|one| one.passed.len()).sum();
        let alarms = all.iter().filter(|one| !one.false_alarms.is_empty()).count();
        assert!(faults == 430 && named >= 398, "{named} of {faults} faults were named");
        assert!(passed <= 6 && alarms == 0, "{passed} faults passed, and {alarms} servers had a false alarm");
    }
}
