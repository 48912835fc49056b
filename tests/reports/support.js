"use strict";
// Runs the built binary in a folder of its own. `.ci/reports.sh` installs what these tests need.
const assert = require("node:assert/strict");
const { spawnSync } = require("node:child_process");
const fs = require("node:fs");
const os = require("node:os");
const path = require("node:path");

const root = path.join(__dirname, "..", "..");
const binary = path.resolve(root, process.env.LLMBENCH ?? "target/release/llmbench");
const folder = fs.mkdtempSync(path.join(os.tmpdir(), "llmbench-reports-"));
process.on("exit", () => fs.rmSync(folder, { recursive: true, force: true }));

const file = (name) => path.join(folder, name);
const read = (name) => fs.readFileSync(file(name), "utf8");
const lines = (name) =>
  read(name)
    .trimEnd()
    .split("\n")
    .map((line) => JSON.parse(line));
const writeLines = (name, items) =>
  fs.writeFileSync(file(name), items.map((item) => JSON.stringify(item) + "\n").join(""));

/** `line` is split at spaces, and `more` are further arguments. Gives standard output. */
function llmbench(line, { more = [], exits = [0] } = {}) {
  const ran = spawnSync(binary, [...line.split(" "), ...more], {
    cwd: folder,
    encoding: "utf8",
    maxBuffer: 1 << 26,
  });
  assert.ok(exits.includes(ran.status), `llmbench ${line} gave ${ran.status}\n${ran.stdout}\n${ran.stderr}`);
  return ran.stdout;
}

/** A command that starts the simulated engine. */
const engine = (flags) => `${binary} serve --model builtin:simulated ${flags} --port {port}`;

module.exports = { engine, file, folder, lines, llmbench, binary, read, root, writeLines };
