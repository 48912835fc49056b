//! However a run ends, what was measured is kept and no server is left behind.

use std::net::TcpStream;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::support::mock::Mock;
use crate::support::{BINARY, Engine, Ran, Running, Sandbox, wait_until};

fn saved_lines(sandbox: &Sandbox) -> usize {
    std::fs::read_to_string(sandbox.path("run/requests.jsonl")).map_or(0, |text| text.matches('\n').count())
}

/// A sweep that has saved five requests and is stuck in its sixth.
fn stuck_sweep(sandbox: &Sandbox) -> Running {
    let mock = Mock::after_probes(
        |request, wire| if request.number < 7 { wire.answer(request) } else { wire.hang() },
    );
    // SAFETY: it installs no handler. The child would inherit an ignored SIGHUP from tests run under `nohup`.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
    let client = sandbox.start(&format!("sweep --url {} -c 1,2 -n 50 --out run", mock.url));
    wait_until("five records are saved", || saved_lines(sandbox) == 5 && mock.load().len() == 6);
    client
}

#[test]
fn ctrl_c_term_and_a_closed_terminal_save_what_was_measured_and_exit_130() {
    for signal in [Signal::INT, Signal::TERM, Signal::HUP] {
        let sandbox = Sandbox::new();
        let client = stuck_sweep(&sandbox);
        client.signal(signal);
        client.finish().exits(130).says("5/6").says("interrupted");
        let run = sandbox.json("run/run.json");
        assert_eq!(
            (&run["complete"], &run["steps"][0]["requests"]),
            (&json!(false), &json!({"sent": 6, "ok": 5, "failed": 0, "cut_off": 1}))
        );
    }
}

#[test]
fn under_nohup_a_closed_terminal_ends_nothing() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let sweep = format!("sweep --url {} --rate 2/s --arrivals constant -n 4", mock.url);
    let client = sandbox.command_after("trap '' HUP;", &sweep).spawn().unwrap();
    wait_until("a request arrives", || !mock.load().is_empty());
    kill_process(Pid::from_child(&client), Signal::HUP).unwrap();
    Ran::from(client.wait_with_output().unwrap()).exits(0).says("4/4");
}

#[test]
fn a_server_that_died_for_good_exits_3() {
    let (sandbox, engine) = (Sandbox::new(), Engine::start("--model builtin:tiny"));
    let flags = "--rate 20/s --duration 100s --output-tokens 2 --input-tokens 40 --out run";
    let client = sandbox.start(&format!("sweep --url {} {flags}", engine.url));
    wait_until("a request is saved", || saved_lines(&sandbox) > 0);
    drop(engine);
    client.finish().exits(3).says("went down and did not come back").says("Saved in");
}

#[test]
fn a_server_that_hangs_for_good_exits_3() {
    let mock = Mock::after_probes(
        |request, wire| if request.number < 7 { wire.answer(request) } else { wire.hang() },
    );
    Sandbox::new()
        .run(&format!("sweep --url {} -c 2 --duration 5s", mock.url))
        .exits(3)
        .says("gave no output for the last");
}

#[test]
fn after_kill_9_the_report_opens_up_to_the_last_whole_record() {
    let sandbox = Sandbox::new();
    drop(stuck_sweep(&sandbox));
    let records = sandbox.read("run/requests.jsonl");
    sandbox.write("run/requests.jsonl", format!("{records}{}", &records[..40]));
    sandbox.run("report run").exits(0).says("5/5").says("Incomplete").says("torn line");
    sandbox.write("run/requests.jsonl", format!("{{\n{records}"));
    sandbox.run("report run").exits(2).says("requests.jsonl, line 1");
}

#[test]
fn a_full_disk_stops_the_run_and_keeps_what_fitted() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let sweep = format!("sweep --url {} -n 5000 --output-tokens 4 --out run", mock.url);
    Ran::from(sandbox.command_after("ulimit -f 100;", &sweep).output().unwrap())
        .exits(3)
        .says("cannot write run/requests.jsonl");
    let whole = saved_lines(&sandbox);
    assert!(whole > 20);
    sandbox.run("report run").exits(0).says(&format!("{whole}/{whole}")).says("Incomplete");
}

#[test]
fn a_run_never_overwrites_another() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    let sweep = format!("sweep --url {} -n 1", mock.url);
    let first = sandbox.measure(&sweep);
    sandbox.run(&format!("{sweep} --out run")).exits(2).says("already holds a run");
    assert_eq!(sandbox.json("run/run.json"), first);
    for client in [(); 3].map(|()| sandbox.start(&sweep)) {
        client.finish().exits(0);
    }
    assert_eq!(std::fs::read_dir(sandbox.path("runs")).unwrap().count(), 3);
}

#[test]
fn a_started_server_never_outlives_llmbench() {
    let behind_a_shell = format!("--serve '{BINARY} serve --model builtin:tiny --port {{port}}; true'");
    for (target, signal) in [
        ("--model builtin:tiny", Signal::KILL),
        (&*behind_a_shell, Signal::KILL),
        (&*behind_a_shell, Signal::INT),
    ] {
        let sandbox = Sandbox::new();
        let client = sandbox.start(&format!(
            "sweep {target} --rate 5/s --duration 100s --output-tokens 2 --input-tokens 40 --out run"
        ));
        wait_until("a request is saved", || saved_lines(&sandbox) > 0);
        let address = sandbox.json("run/run.json")["plan"]["targets"][0]["url"]
            .as_str()
            .unwrap()
            .replace("http://", "");
        assert!(TcpStream::connect(&address).is_ok());
        client.signal(signal);
        client.finish();
        wait_until("the server is gone", || TcpStream::connect(&address).is_err());
    }
}

#[test]
fn a_server_that_does_not_start_is_quoted() {
    Sandbox::new()
        .run("sweep --serve 'echo no GPU for {port} >&2; exit 7'")
        .exits(3)
        .says("exit status: 7")
        .says("| no GPU for");
}
