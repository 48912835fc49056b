"use strict";
// Real runs against docs/run.schema.json.
const assert = require("node:assert/strict");
const { test } = require("node:test");
const Ajv = require("ajv/dist/2020");
const { engine, llmbench, read, root, writeLines } = require("./support");

const ajv = new Ajv({ allowUnionTypes: true }).addSchema(require(`${root}/docs/run.schema.json`), "run");
const SIZE = "--input-tokens 60 --output-tokens 6";
const SMALL = `--model builtin:simulated ${SIZE}`;

function measured(name, line, options) {
  llmbench(`${line} --out ${name}`, options);
  const run = JSON.parse(read(`${name}/run.json`));
  assert.ok(ajv.validate("run", run), `${name}: ${ajv.errorsText()}`);
  return run;
}

test("sweeps of every shape are valid", () => {
  measured("both", `sweep ${SMALL} --concurrency 2 --requests 12 --mode both --turns 2 --slo e2e.p99<1s`, {
    exits: [1, 4],
  });
  measured("rate", `sweep ${SMALL} --rate 100/s --duration 300ms --max-concurrency 2 --mix a=1,b=1`, {
    exits: [0, 3],
  });
  const faulty = measured("faulty", `sweep ${SMALL} --requests 12`, {
    more: ["--engine", "--error-rate 0.1 --cap-output 2"],
  });
  assert.ok(faulty.findings.length > 0 && faulty.steps[0].requests.failed > 0);
});

test("a prediction is valid", () => {
  measured("source", `sweep ${SMALL} --concurrency 1,4 --price 3/h`);
  measured("predicted", "predict source --concurrency 8 --target-rate 5/s --price 3/h", { exits: [0, 4] });
  const mix = "predict source --classes chat=70,rag=30 --slo chat:ttft.p90<1s --price 3/h";
  const swept = measured("swept", `${mix} --rate 1/s --duration 1min --set replicas=1,2`, { exits: [1, 4] });
  assert.deepEqual([swept.steps[1].settings, swept.steps[1].by_class.length], [{ replicas: "2" }, 2]);
  const day = measured("day", `${mix} --shape 1/s:10min --autoscale 1min`, { exits: [1, 4] });
  assert.ok(day.steps[0].windows[0].replicas >= 1);
});

test("a search, a diagnosis and a trace are valid, and their answers reach the reports", () => {
  const reports = (name) =>
    ["table", "html", "markdown", "junit"].map((format) => llmbench(`report ${name} --format ${format}`));
  const search = measured("search", `search ${SMALL} --max 2 --slo e2e.p50<1min`, { exits: [0, 4] });
  for (const report of reports("search"))
    assert.ok(report.includes(search.capacity.summary.slice(0, 20)), report);

  const fast = "--sim-step-ms 1 --sim-prefill-ms 0.005 --sim-attention-ms 0";
  const diagnosis = measured("diagnosis", "diagnose --model builtin:simulated", { more: ["--engine", fast] });
  for (const report of reports("diagnosis")) {
    assert.deepEqual(
      diagnosis.checklist.filter(({ code }) => !report.includes(code)),
      [],
    );
  }

  const rows = [0, 10, 20].map((timestamp) => ({ timestamp, input_length: 60, output_length: 4 }));
  for (const name of ["here", "there"]) {
    writeLines(`${name}.jsonl`, rows);
    measured(name, `sweep --model builtin:simulated --trace ${name}.jsonl`);
  }
  assert.ok(read("here/report.html").includes("here.jsonl"));
  // The same rows under another name are the same workload, and no difference.
  assert.deepEqual(llmbench("compare here there").match(/.*jsonl.*/g), ["Workload:  there.jsonl"]);
});

test("the other workloads are valid", () => {
  for (const name of ["tools", "embeddings", "transcription"]) measured(name, `run ${name} --concurrency 2 --requests 6`);
  const shape = "--shape 40/s:1s --window 250ms --cancel 30% --slo ttft.p50<1ms";
  assert.ok(measured("shape", `sweep ${SMALL} ${shape}`, { exits: [1, 4] }).steps[0].windows.length >= 4);
});

test("shards and their merge are valid", () => {
  for (const index of [0, 1]) measured(`part-${index}`, `sweep ${SMALL} --concurrency 2 --requests 4 --shard ${index}/2`);
  assert.equal(measured("merged", "merge part-0 part-1").steps[0].by_shard.length, 2);
});

test("comparisons are valid", () => {
  const sides = ["--baseline", engine("--sim-step-ms 2"), "--candidate", engine("--sim-step-ms 4")];
  const run = measured("ab", `ab ${SIZE} --requests 3 --max-repeats 2`, { more: sides, exits: [1, 4] });
  assert.equal(run.comparison.checks.length, 4);
  measured("plain", `sweep ${SMALL} --requests 3`);
  assert.ok(
    ajv.validate("run#/$defs/comparison", JSON.parse(llmbench("compare plain plain --format json"))),
    ajv.errorsText(),
  );
});

test("a tuning is valid", () => {
  const more = ["--engine", "--slots {slots}"];
  const run = measured("tuning", `tune ${SMALL} -c 2 -n 4 --slo e2e.p50<1min --try slots=none,1,2 --confirm 1`, { more });
  assert.equal(run.tuning.turns.length, 2);
});

test("the schema refuses a wrong run", () => {
  const run = measured("sound", `sweep ${SMALL} --requests 3`);
  for (const spoil of [
    (run) => (run.format = 2),
    (run) => delete run.steps[0].requests.ok,
    (run) => (run.steps[0].ttft_ms.p99 = "fast"),
    (run) => (run.steps[0].mode = "streaming"),
  ]) {
    const spoilt = structuredClone(run);
    spoil(spoilt);
    assert.equal(ajv.validate("run", spoilt), false, spoil.toString());
  }
});
