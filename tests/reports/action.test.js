"use strict";
// The GitHub Action's script, given what a runner would give it.
const assert = require("node:assert/strict");
const { execFile, execSync, spawnSync } = require("node:child_process");
const fs = require("node:fs");
const http = require("node:http");
const { test } = require("node:test");
const { binary, file, folder, read, root } = require("./support");

const SWEEP = "sweep --model builtin:simulated --input-tokens 60 --output-tokens 4 --requests 12";

function action(inputs) {
  for (const name of ["summary", "output"]) fs.writeFileSync(file(name), "");
  const runner = { GITHUB_STEP_SUMMARY: file("summary"), GITHUB_OUTPUT: file("output") };
  const env = { ...process.env, ...runner, LLMBENCH: binary, FAIL_ON_INCONCLUSIVE: "true", ...inputs };
  const { status } = spawnSync(`${root}/action/gate.sh`, { cwd: folder, env });
  return [status, read("output").trim()];
}

test("each verdict reaches the exit code, the output and the summary", () => {
  const label = "--label '$(touch ran) a'";
  assert.deepEqual(
    action({ MEASURE: `${SWEEP} ${label} --engine '--error-rate 0.1'`, RUN_FOLDER: "bad", SLO: "errors<1%" }),
    [1, "verdict=fail"],
  );
  assert.match(read("summary"), /^## llmbench gate: fail/);
  assert.match(read("bad/gate.xml"), /failures="1"/);
  assert.ok(read("bad/gate.html").includes("$(touch ran) a") && !fs.existsSync(file("ran")));

  const once = { RUN_FOLDER: "a run", BASELINE: "\na run\n", MAX_REGRESSION: "10%" };
  assert.deepEqual(action({ ...once, MEASURE: SWEEP }), [4, "verdict=inconclusive"]);
  assert.deepEqual(action({ ...once, FAIL_ON_INCONCLUSIVE: "false" }), [0, "verdict=inconclusive"]);

  // Without the client's own samples, a busy machine cannot keep the run from passing.
  const steady = (line) =>
    JSON.stringify({ ...JSON.parse(line), stalls_us: [], busy: 0, start_us: JSON.parse(line).planned_us });
  for (const name of ["a run/timeline.jsonl", "a run/requests.jsonl"])
    fs.writeFileSync(file(name), read(name).replace(/.+/g, steady));
  assert.deepEqual(action({ ...once, NOISE: "1%" }), [0, "verdict=pass"]);
});

test("a mistake ends the step without a verdict", () => {
  assert.deepEqual(action({ MEASURE: "sweep --no-such-flag", RUN_FOLDER: "none" }), [2, ""]);
  assert.deepEqual(action({ MEASURE: "sweep --label 'open", RUN_FOLDER: "none" }), [1, ""]);
});

test("the client is built with llmbench's compiler, not with the caller's", () => {
  for (const name of ["caller", "tools", "temp"]) fs.mkdirSync(file(name));
  fs.writeFileSync(file("caller/rust-toolchain.toml"), '[toolchain]\nchannel = "1.70"\n');
  fs.writeFileSync(file("tools/rustup"), '#!/bin/sh\necho "$(pwd -P) [$RUSTFLAGS] $*"\n', { mode: 0o755 });
  const runner = { RUNNER_TEMP: file("temp"), GITHUB_ACTION_PATH: root };
  const env = { ...runner, PATH: `${file("tools")}:/usr/bin:/bin`, RUSTFLAGS: "-Dwarnings" };
  const { status, stdout } = spawnSync(`${root}/action/build.sh`, { cwd: file("caller"), env, encoding: "utf8" });
  const [, version] = fs.readFileSync(`${root}/Cargo.toml`, "utf8").match(/rust-version = "(.*)"/);
  const [install, build] = stdout.split("\n");
  const start = `${fs.realpathSync(file("temp"))} []`;
  assert.equal(status, 0);
  assert.ok(install.startsWith(`${start} toolchain install ${version} `), install);
  assert.ok(build.startsWith(`${start} run ${version} cargo install `), build);
});

test("a version's tag gets its release's binary, and anything else a build", async (context) => {
  const name = `llmbench-${execSync("uname -m").toString().trim()}-linux`;
  for (const made of [name, "source/action"]) fs.mkdirSync(file(made), { recursive: true });
  fs.writeFileSync(file(`${name}/llmbench`), "released");
  fs.writeFileSync(file("source/action/build.sh"), "#!/bin/sh\necho built\n", { mode: 0o755 });
  execSync(`tar -czf ${name}.tar.gz ${name} && sha256sum ${name}.tar.gz >${name}.tar.gz.sha256`, { cwd: folder });
  const forge = http.createServer((request, response) => {
    const [, asset] = request.url.match(/^\/owner\/name\/releases\/download\/(?:v1\.2\.3|main)\/([^/]+)$/) ?? [];
    response.writeHead(asset ? 200 : 404).end(asset && fs.readFileSync(file(asset)));
  });
  await new Promise((resolve) => forge.listen(0, "127.0.0.1", resolve));
  context.after(() => forge.close());
  const install = (ref) => {
    const temp = fs.mkdtempSync(file("runner-"));
    const runner = { RUNNER_TEMP: temp, GITHUB_SERVER_URL: `http://127.0.0.1:${forge.address().port}` };
    const action = { GITHUB_ACTION_PATH: file("source"), ACTION_REPOSITORY: "owner/name", ACTION_REF: ref };
    return new Promise((resolve) =>
      execFile(`${root}/action/install.sh`, { env: { PATH: "/usr/bin:/bin", ...runner, ...action } }, (error, out) => {
        if (error) resolve("refused");
        else resolve(out.endsWith("built\n") ? "built" : fs.readFileSync(`${temp}/llmbench/bin/llmbench`, "utf8"));
      }),
    );
  };
  const results = await Promise.all(["v1.2.3", "v9.9.9", "main", ""].map(install));
  assert.deepEqual(results, ["released", "built", "built", "built"]);
  fs.appendFileSync(file(`${name}.tar.gz`), "damage");
  assert.equal(await install("v1.2.3"), "refused");
});
