//! Every kind of broken work through every command that gives a verdict. None may pass.

use serde_json::Value;

use crate::support::{BINARY, Ran, Sandbox};

/// The bundled engine with the flags in the file `$1`. Two words are not flags: they say what befalls it, or
/// llmbench, once a request has been saved.
const SERVER: &str = r#"
flags=$(cat "$1") && began=$(mktemp "$HERE/began.XXXX")
case $flags in *--model*) ;; *) flags="$flags --model builtin:simulated --sim-step-ms 3" ;; esac
"$BINARY" serve --port "$2" $(echo "$flags" | sed 's/dies\|stalls//') &
case $flags in *dies* | *stalls*)
    until find "$HERE" -name requests.jsonl -newer "$began" -size +0 | grep -q .; do sleep 0.01; done
esac
case $flags in
    *dies*) kill -KILL $! ;;
    *stalls*) kill -STOP "$CLIENT"; sleep 2; kill -CONT "$CLIENT" ;;
esac
wait
"#;
const WORKLOAD: &str = "--input-tokens 400 --output-tokens 16";
/// Any server that does the work meets these, however busy the machine is.
const SLO: &str = "--slo 'e2e.p50<1min'";
const LIMITS: &str = "--max-regression 100000%,throughput=off,errors=100%";

struct Case {
    /// Flags of the engine, and of the load.
    server: &'static str,
    load: &'static str,
    /// In place of `load`, for the sound runs.
    sound_load: Option<&'static str>,
    /// Part of what each command must say.
    cause: &'static str,
    commands: &'static [&'static str],
}

const EVERY: &[&str] = &[
    "sweep", "report", "run", "merge", "gate", "compare", "history", "predict", "search", "tune", "ab",
    "bisect",
];
const BROKEN: Case = Case { server: "", load: "-n 16", sound_load: None, cause: "", commands: EVERY };

/// `bench` is `sweep` under vLLM's flags, and `diagnose` provokes these faults on purpose.
const WITHOUT_A_VERDICT: [&str; 9] =
    ["bench", "diagnose", "explain", "schema", "serve", "selftest", "completions", "man", "help"];

macro_rules! none_passes {
    ($($name:ident: $case:expr;)*) => {$(
        #[test]
        fn $name() {
            let (case, bench): (Case, _) = ($case, Bench::new($case));
            for command in case.commands {
                let (passed, ran) = bench.ask(command);
                assert!(!passed, "{command} passes:\n{}\n{}", ran.stdout, ran.stderr);
                ran.says(case.cause);
            }
        }
    )*};
}

none_passes! {
    garbage: Case { server: "--corrupt-above 1", cause: "answers were corrupt", ..BROKEN };
    truncated_prompts: Case { server: "--truncate-prompts 100", cause: "read 100 tokens of prompts of", ..BROKEN };
    capped_answers: Case { server: "--cap-output 4", cause: "cut short, to 4 of 16", ..BROKEN };
    capped_answers_that_may_end_by_themselves: Case {
        server: "--cap-output 4", load: "-n 16 --allow-eos", cause: "cut short, to 4 of 16", ..BROKEN
    };
    // The engine follows a schema's types, and not its patterns.
    invalid_replies: Case {
        load: r#"-n 16 --json-schema '{"type":"string","pattern":"^[0-9]+$"}'"#,
        cause: "0% of the replies were valid", ..BROKEN
    };
    users_who_sleep_after_a_refusal: Case {
        server: "--slots 2 --queue 0", cause: "users were refused and waited", ..BROKEN
    };
    a_server_that_dies: Case { server: "dies", load: "--duration 1s", cause: "went down", ..BROKEN };
    // The other commands start a server for each turn, or measure such a step again.
    a_stall_of_llmbench: Case {
        server: "stalls", load: "--duration 1s", cause: "llmbench itself stood still",
        commands: &["sweep", "report", "run", "merge", "tune"], ..BROKEN
    };
    another_number_of_requests: Case {
        load: "-n 17", sound_load: Some("-n 16"), cause: "load.requests is",
        commands: &["gate", "compare", "history"], ..BROKEN
    };
    another_session_header: Case {
        load: "-n 16 --turns 2 --session-header x-session", sound_load: Some("-n 16 --turns 2"),
        cause: "session_header is", commands: &["gate", "compare", "history"], ..BROKEN
    };
    // Two models are a fair subject for `compare` and `tune`.
    another_model: Case {
        server: "--model builtin:tiny", cause: "model is", commands: &["gate", "history", "ab", "bisect"], ..BROKEN
    };
}

#[test]
fn sound_work_passes() {
    let bench = Bench::new(BROKEN);
    // Whether a model fits so short a run depends on how busy the machine is.
    for command in EVERY.iter().filter(|command| **command != "predict") {
        let (passed, ran) = bench.ask(command);
        assert!(passed, "{command} does not pass:\n{}\n{}", ran.stdout, ran.stderr);
    }
}

#[test]
fn no_command_is_left_out() {
    let help = Sandbox::new().run("--help").stdout;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let mut commands: Vec<&str> = listed
        .filter(|line| !line.starts_with("   "))
        .filter_map(|line| line.split_whitespace().next())
        .collect();
    let mut known = [EVERY, &WITHOUT_A_VERDICT].concat();
    commands.sort_unstable();
    known.sort_unstable();
    assert_eq!(commands, known);
}

/// A repository whose first commit is a sound server and whose second is the case's, with a run of each.
struct Bench {
    case: Case,
    sandbox: Sandbox,
}

impl Bench {
    fn new(case: Case) -> Self {
        let bench = Self { case, sandbox: Sandbox::new() };
        for (name, content) in
            [("server.sh", SERVER), ("sound", ""), ("broken", bench.case.server), ("s.toml", "")]
        {
            bench.sandbox.write(name, content);
        }
        let commit = "git add flags && git -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m x";
        let history = format!(
            "export GIT_CONFIG_GLOBAL=/dev/null; git init -q && cp sound flags && {commit} && cp broken flags && {commit};"
        );
        Ran::from(bench.sandbox.command_after(&history, "--version").output().unwrap()).exits(0);
        for out in ["old", "older"] {
            let load = bench.case.sound_load.unwrap_or(bench.case.load);
            bench.run(&format!(
                "sweep --serve {} -c 4 {WORKLOAD} {load} --repeats 2 --out {out}",
                server("sound")
            ));
        }
        bench.run(&format!("sweep {} --repeats 2 --out new", bench.measuring()));
        bench
    }

    fn run(&self, line: &str) -> Ran {
        let prelude = format!("export BINARY='{BINARY}' CLIENT=$$ HERE=$PWD TMPDIR=$PWD;");
        self.sandbox.command_after(&prelude, line).output().unwrap().into()
    }

    fn load(&self) -> String {
        format!("-c 4 {WORKLOAD} {}", self.case.load)
    }

    fn measuring(&self) -> String {
        format!("--serve {} {}", server("broken"), self.load())
    }

    /// Whether the command passes, ranks, sizes or prices the case's work.
    fn ask(&self, command: &str) -> (bool, Ran) {
        let (load, measuring) = (self.load(), self.measuring());
        let in_turns = format!("{load} {LIMITS} --repeats 2 --max-repeats 8");
        let ran = self.run(&match command {
            "sweep" => format!("sweep {measuring} {SLO} --out swept"),
            "report" => "report swept --format junit".into(),
            "run" => format!("run s.toml {measuring} {SLO}"),
            "merge" => {
                self.run(&format!("sweep {measuring} {SLO} --shard 0/1 --out shard"));
                "merge shard".into()
            }
            "gate" => format!("gate new --baseline old {LIMITS}"),
            "compare" => "compare new old older --format json".into(),
            "history" => "history old older new --format json".into(),
            "predict" => {
                format!("predict new {WORKLOAD} {SLO} --target-rate 1/s --price 1/h --out predicted")
            }
            "search" => format!("search {measuring} {SLO} --max 4 --out searched"),
            "tune" => {
                format!("tune --serve {} --try flags=broken {load} {SLO} --out tuned", server("{flags}"))
            }
            "ab" => format!("ab --baseline {} --candidate {} {in_turns}", server("sound"), server("broken")),
            "bisect" => format!("bisect --good HEAD~ --bad HEAD --serve {} {in_turns}", server("flags")),
            _ => unreachable!("{command}"),
        });
        let json = || serde_json::from_str::<Value>(&ran.stdout).unwrap();
        let passed = match command {
            "report" => ran.stdout.contains(r#"<system-out>16 of 16 requests succeeded</system-out>"#),
            "compare" => {
                let loads = json()["loads"].as_array().unwrap().clone();
                let mut runs = loads.iter().flat_map(|load| load["runs"].as_array().unwrap());
                runs.any(|run| run["run"] == "new" && !run["rank"].is_null())
            }
            "history" => {
                let newest = &json()["builds"][2];
                newest["not_compared"].is_null() && newest["broken_work"][0].is_null()
            }
            "predict" => {
                ran.code == Some(0)
                    || !self.sandbox.json("predicted/run.json")["capacity"]["replicas"].is_null()
            }
            "search" => self.sandbox.json("searched/run.json")["capacity"]["concurrency"] == 4,
            "bisect" => ran.stderr.contains("--bad is no worse"),
            _ => ran.code == Some(0),
        };
        (passed, ran)
    }
}

fn server(flags_file: &str) -> String {
    format!("'sh \"$HERE/server.sh\" {flags_file} {{port}}'")
}

#[test]
fn a_search_counts_a_refusal_in_the_lead_in_and_ends_with_a_server_that_dies() {
    let bench = Bench::new(Case { server: "--slots 3 --queue 0", ..BROKEN });
    bench.run(&format!("search --serve {} {WORKLOAD} {SLO} --out run", server("broken"))).exits(0);
    let run = bench.sandbox.json("run/run.json");
    let too_many = &run["steps"][run["capacity"]["failing_step"].as_u64().unwrap() as usize];
    assert!(
        run["capacity"]["concurrency"].as_u64() <= Some(3) && too_many["errors"]["http_503"].is_u64(),
        "{run}"
    );

    bench.sandbox.write("broken", "dies");
    bench
        .run(&format!("search --serve {} {WORKLOAD} {SLO}", server("broken")))
        .exits(3)
        .says("No capacity was found");
}

#[test]
fn a_stall_across_the_end_of_a_step_is_no_fault_of_the_servers() {
    let sandbox = Sandbox::new();
    sandbox.write("server.sh", SERVER.replace("sleep 2", "sleep 5"));
    sandbox.write("broken", "stalls");
    let bench = Bench { case: BROKEN, sandbox };
    for load in ["-c 4 --slo 'ttft.p50<1min'", "--rate 50/s --slo 'throughput>780'"] {
        bench.run(&format!("sweep --serve {} {WORKLOAD} {load} --duration 4s", server("broken"))).exits(4);
    }
}

#[test]
fn allow_accepts_a_kind_of_broken_work_in_every_command() {
    let bench = Bench::new(Case { server: "--cap-output 4", load: "-n 16 --allow short-output", ..BROKEN });
    for command in ["sweep", "gate", "compare", "history", "search", "tune", "ab"] {
        let (passed, ran) = bench.ask(command);
        assert!(passed, "{command} does not pass:\n{}\n{}", ran.stdout, ran.stderr);
    }
}

#[test]
fn users_who_all_hang_up_are_a_measurement() {
    let sandbox = Sandbox::new();
    let run = sandbox.measure("sweep --model builtin:simulated -c 2 -n 6 --output-tokens 40 --cancel 100%");
    assert_eq!(
        (&run["steps"][0]["requests"]["cancelled"], &run["steps"][0]["ttft_ms"]["count"]),
        (&6.into(), &6.into())
    );
}
