//! `diagnose` against each fault of the reference engine, over real sockets.

use super::{assert_outcome, finding, warnings};
use crate::support::Sandbox;

fn diagnose(engine: &str, flags: &str) -> serde_json::Value {
    Sandbox::new().measure(&format!("diagnose --model builtin:simulated --engine '{engine}' {flags}"))
}

#[test]
#[ignore = "needs four minutes of real time"]
fn a_healthy_engine_passes_every_check() {
    let run = diagnose("", "");
    assert_eq!(warnings(&run), [""; 0], "{:#}", run["findings"]);
    // Its 128 slots lie past its knee.
    for check in run["checklist"].as_array().unwrap().iter().filter(|check| check["code"] != "queueing") {
        assert_eq!(check["outcome"], "passed", "{check:#}");
    }
}

macro_rules! faults {
    ($($name:ident: $engine:literal => $code:literal $(, $key:literal = $value:literal)?;)*) => {$(
        #[test]
        #[ignore = "needs up to two minutes of real time"]
        fn $name() {
            let run = diagnose($engine, concat!("--only ", $code));
            assert_outcome(&run, $code, "found");
            assert!(finding(&run, $code)["evidence"].is_object());
            $(assert_eq!(finding(&run, $code)["evidence"][$key], $value);)?
        }
    )*};
}

faults! {
    few_slots: "--slots 6" => "queueing", "admitted" = 6;
    unified_cache: "--kv unified --slots 8 --sim-attention-ms 8" => "slot-pollution", "slots" = 8;
    drifting: "--sim-drift 0.2%" => "drift";
    clumps: "--buffer-tokens 16" => "buffered-stream";
    slow_detokenizer: "--detokenize-ms 1" => "streaming-penalty";
    capped_output: "--cap-output 30" => "short-output";
    no_prefix_reuse: "--no-prefix-reuse" => "prefix-cache-miss";
    whole_prefill: "--no-chunked-prefill" => "prefill-stall";
    nagle: "--nagle" => "delayed-ack";
    ignored_disconnects: "--ignore-disconnects --slots 40" => "abandoned-work";
    small_cache: "--kv-cells 20000 --ctx 8192" => "kv-pressure";
    cliff: "--cliff-above 48" => "batch-cliff", "batch_size" = 48;
    pauses: "--pause-every 3" => "periodic-pauses";
    heat: "--throttle-after 15" => "throttling";
    sleep: "--sleep-after 20" => "cold-start";
    garbage: "--corrupt-above 24" => "corrupt-output";
    blocking_tokenizer: "--blocking-tokenizer-ms 100" => "frontend-blocked";
}
