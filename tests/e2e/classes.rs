//! Traffic classes on the wire, in the reports and in the gate.

use serde_json::{Value, json};

use crate::support::Sandbox;
use crate::support::mock::Mock;

const MIX: &str = r#"
requests = 60
concurrency = 2
output-tokens = 3
header = "X-Team: all"
[[classes]]
name = "chat"
share = 75
input-tokens = 20
shared-prefix = 10
slo = "e2e.p50<1min"
[[classes]]
name = "=batch"
share = "25%"
input-tokens = 200
shared-prefix = 10
header = ["X-Team: night", "Authorization: Bearer sk-of-the-batch-class"]
extra-body = { priority = 9 }
"#;

fn class<'a>(run: &'a Value, name: &str) -> &'a Value {
    run["steps"][0]["by_class"].as_array().unwrap().iter().find(|class| class["name"] == name).unwrap()
}

#[test]
fn each_class_sends_its_own_prompts_and_fields_and_has_its_own_figures_everywhere() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    sandbox.write("mix.toml", MIX);
    let run = sandbox.measure(&format!("run mix.toml --url {}", mock.url));
    let (batch, chat): (Vec<_>, Vec<_>) =
        mock.load().into_iter().partition(|request| request.words().len() > 100);
    assert!(batch.iter().all(|own| own.body["priority"] == 9
        && own.head.contains("x-team: night")
        && !own.head.contains("team: all")));
    assert!(chat.iter().all(|own| own.body["priority"].is_null()
        && own.head.contains("x-team: all")
        && !own.head.contains("sk-")));
    assert!(chat[0].words()[..8] == chat[1].words()[..8] && chat[0].words()[..8] != batch[0].words()[..8]);
    assert_eq!(
        ["chat", "=batch"].map(|name| class(&run, name)["requests"]["ok"].clone()),
        [chat.len(), batch.len()]
    );
    assert_eq!(
        [&class(&run, "chat")["slo"]["verdict"], &class(&run, "=batch")["slo"]],
        [&json!("pass"), &Value::Null]
    );
    assert!(
        !sandbox.read("run/run.json").contains("sk-of-the")
            && sandbox.read("run/report.html").contains("By class")
    );

    sandbox.run("report run --format csv").exits(0).says("chat:ttft_p90_ms").says("'=batch:ok");
    sandbox.run("report run --format junit").exits(0).says("chat:e2e.p50&lt;1min");
    sandbox.run("report run --format requests-csv").exits(0).says(",,chat").says(",,'=batch");
    sandbox.run("gate run --slo '=batch:e2e.p50<0.001ms'").exits(1).says("FAIL: =batch:e2e.p50");
    sandbox.run("compare run run").exits(0).says("chat:ttft.p50");
    sandbox.write("mix.toml", MIX.replace("priority = 9", "priority = 1"));
    sandbox.run(&format!("run mix.toml --url {} --out other", mock.url)).exits(0);
    sandbox.run("compare run other").exits(2).says("extra_body.priority");
}

#[test]
fn a_traces_column_names_the_classes_and_a_scenario_adds_their_fields() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    sandbox.write("day.csv", "timestamp_ms,input_tokens,output_tokens,Class\n0,20,3,chat\n10,200,3, batch\n20,20,3,chat\n30,20,3,\n");
    sandbox.write("day.toml", "trace = 'day.csv'\n[[classes]]\nname = 'batch'\nheader = 'X-Tier: flex'");
    let run = sandbox.measure(&format!("run day.toml --url {} --slo 'chat:e2e.max<1min'", mock.url));
    assert_eq!(["chat", "batch"].map(|name| class(&run, name)["requests"]["ok"].clone()), [2, 1]);
    assert!(mock.load().iter().all(|own| own.head.contains("x-tier") == (own.words().len() > 100)));
    sandbox.write("day.csv", sandbox.read("day.csv").replacen("chat", "Chat", 1));
    sandbox
        .run("run day.toml --dry-run")
        .exits(2)
        .says("line 4: its class is chat, and an earlier row's Chat");
}

#[test]
fn shards_together_send_the_classes_of_one_run() {
    let (sandbox, mock) = (Sandbox::new(), Mock::healthy());
    sandbox.write("mix.toml", MIX);
    let sent = |flags: &str| {
        class(&sandbox.measure(&format!("run mix.toml --url {} --rate 500/s {flags}", mock.url)), "chat")["requests"]["ok"].as_u64().unwrap()
    };
    assert_eq!(sent("--shard 0/2") + sent("--shard 1/2"), sent(""));
}

#[test]
fn wrong_classes_are_refused_with_their_cause() {
    let sandbox = Sandbox::new();
    sandbox
        .run("sweep --classes chat=70,rag=30 --output-tokens 7 --dry-run")
        .exits(0)
        .says("70% chat")
        .says("1500..3500 7");
    for (flags, cause) in [
        ("--classes chat=70,rag=20", "70 + 20, which do not add up"),
        ("--classes chat=50,chat=50", "class chat: it is named twice"),
        ("--classes chta=100", "Did you mean chat?"),
        ("--classes chat", "SCENARIO=SHARE"),
        ("--classes chat=70,rag=30 --slo 'rga:ttft.p90<1s'", "there is no class rga"),
        ("--slo 'chat:ttft.p90<1s'", "classes come from"),
        ("--classes chat=50,natural-text=50", "one --corpus"),
    ] {
        sandbox.run(&format!("sweep {flags} --dry-run")).exits(2).says(cause);
    }
    for (from, to, cause) in [
        ("share = 75", "", "class chat: it needs a `share`"),
        ("share = 75", "share = 75\nrate = '2/s'", "class 1: `rate` holds for all classes together"),
        ("input-tokens = 20\n", "input-tokens = [20, 30]\n", "class chat has a list of lengths"),
        ("input-tokens = 20\n", "input-tokns = 20\n", "Did you mean `input-tokens`?"),
    ] {
        sandbox.write("mix.toml", MIX.replace(from, to));
        sandbox.run("run mix.toml --dry-run").exits(2).says(cause);
    }
}
