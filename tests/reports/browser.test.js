"use strict";
// The reports in headless Chromium. With SCREENSHOTS set to a folder, pictures of them are left there.
const assert = require("node:assert/strict");
const fs = require("node:fs");
const { after, before, test } = require("node:test");
const { marked } = require("marked");
const puppeteer = require("puppeteer-core");
const { file, lines, llmbench, read, writeLines } = require("./support");

const HOSTILE =
  "=1</script><img src=x onerror=alert(1)>\"'&amp; | **b** [a](http://127.0.0.1/) @all \u001b[2J 漢字";
const SHOWN = HOSTILE.replace("\u001b[2J 漢字", "").trim();
const SWEEP = "sweep --model builtin:simulated --input-tokens 60 --output-tokens 12";

let browser;
before(async () => {
  browser = await puppeteer.launch({ executablePath: process.env.CHROMIUM, args: ["--no-sandbox"] });
  llmbench(`${SWEEP} --concurrency 2,4,16 --requests 24 --mode both --slo ttft.mean<5s --allow short-output --out run`, {
    more: ["--engine", "--slots 4 --cap-output 8"],
  });
});
after(() => browser.close());

/** Opens a file offline, and notes every error, dialog and request for something else. */
async function open(name, width = 1200) {
  const page = await browser.newPage();
  const incidents = [];
  page.on("pageerror", (error) => incidents.push(error.message));
  page.on("console", (message) => incidents.push(message.text()));
  page.on("dialog", (dialog) => (incidents.push("a dialog"), dialog.dismiss()));
  page.on("request", (request) => request.isNavigationRequest() || incidents.push(request.url()));
  await page.setOfflineMode(true);
  await page.setViewport({ width, height: 900 });
  await page.goto(`file://${file(name)}`);
  return { page, incidents };
}

function saved(name, text) {
  fs.writeFileSync(file(name), text);
  return name;
}

const unfold = (page) => page.$$eval("details", (all) => all.forEach((part) => (part.open = true)));

/** What reaches past the edge of the screen, or of a box that hides it. */
const clipped = (page) =>
  page.$$eval("h1, p, dd, td, pre, .scroll, .plot text", (all) =>
    all
      .filter((element) => {
        const { left, right } = element.getBoundingClientRect();
        return left < -1 || right > innerWidth + 1 || (element.matches(".scroll") && element.scrollWidth > element.clientWidth);
      })
      .map((element) => element.textContent),
  );

const texts = (page, selector) => page.$$eval(selector, (all) => all.map((element) => element.textContent));

async function picture(page, name) {
  if (process.env.SCREENSHOTS)
    await page.screenshot({ path: `${process.env.SCREENSHOTS}/${name}.png`, fullPage: true });
}

/** WCAG's contrast between the charts' text and the page. */
function contrast() {
  const luminance = (colour) => {
    const [r, g, b] = colour.match(/\d+/g).map((part) => ((part / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const ink = luminance(getComputedStyle(document.querySelector("svg text")).fill);
  const paper = luminance(getComputedStyle(document.body).backgroundColor);
  return { ratio: Math.max(ink / paper, paper / ink), isDark: paper < ink };
}

test("a run's own report shows its answer first, then findings, then every chart, offline", async () => {
  const { page, incidents } = await open("run/report.html");
  assert.deepEqual(await texts(page, "h1"), ["SLOs met at every load, up to 16 users."]);
  assert.deepEqual(await texts(page, ".facts dt"), ["Workload", "Server", "Date"]);
  assert.equal((await texts(page, ".key-figures dt"))[0], "TTFT mean");
  assert.equal((await texts(page, "h2"))[0], "Findings");
  assert.match((await texts(page, ".finding")).join(), /short-output/);
  const titles = (await texts(page, "figure h3")).join("\n");
  for (const title of [
    "TTFT against throughput",
    "Throughput against tokens a second per user",
    "Streaming against non-streaming",
    "E2E over time",
    "Requests in the server",
    "TPOT by request order",
    "Requests at concurrency 2",
    "ITL distribution",
  ]) {
    assert.ok(titles.includes(title), `${title} is not among\n${titles}`);
  }
  assert.ok((await texts(page, "svg text")).some((text) => text.includes("SLO ttft.mean<5s")));
  const legend = await texts(page, ".legend li");
  assert.ok(["knee", "stream mean", "meets the SLO"].every((name) => legend.includes(name)), legend.join());
  assert.match((await texts(page, "pre"))[0], /^llmbench sweep .* --engine '--slots 4 --cap-output 8'$/);
  assert.deepEqual(incidents, []);
});

test("a tooltip gives the figures of run.json", async () => {
  const { page } = await open("run/report.html");
  await (await page.$("figure circle")).hover();
  const [tip] = await texts(page, ".tip");
  const [, throughput, ttft] = tip.match(/concurrency 2\n([\d.]+) output tok\/s, TTFT ([\d.]+) ms/);
  const [step] = JSON.parse(read("run/run.json")).steps;
  assert.ok(
    Math.abs(throughput - step.output_tokens_per_s) < 0.51 && Math.abs(ttft - step.ttft_ms.mean) < 0.51,
    tip,
  );
});

test("it is readable in light and dark, on a phone and in print", async () => {
  const { page } = await open("run/report.html");
  for (const [scheme, media, isDark] of [
    ["light", "screen", false],
    ["dark", "screen", true],
    ["dark", "print", false],
  ]) {
    const session = await page.createCDPSession();
    await session.send("Emulation.setEmulatedMedia", {
      media,
      features: [{ name: "prefers-color-scheme", value: scheme }],
    });
    const seen = await page.evaluate(contrast);
    assert.ok(seen.ratio >= 4.5 && seen.isDark === isDark, `${scheme} ${media}: ${JSON.stringify(seen)}`);
    await picture(page, `${scheme}-${media}`);
  }
  const phone = (await open("run/report.html", 375)).page;
  await picture(phone, "phone");
  await unfold(phone);
  assert.deepEqual(await clipped(phone), []);
  assert.equal(await phone.evaluate(() => document.documentElement.scrollWidth), 375);
  const sizes = await phone.$$eval(".plot text", (all) =>
    all.map((text) => parseFloat(getComputedStyle(text).fontSize) * text.ownerSVGElement.getScreenCTM().a),
  );
  assert.ok(Math.min(...sizes) >= 10, `the smallest text is ${Math.min(...sizes)} px`);
});

test("a comparison gets its changes and both sides' charts", async () => {
  llmbench(`${SWEEP} --concurrency 4 --requests 8 --repeats 3 --out old`);
  llmbench(`${SWEEP} --concurrency 4 --requests 8 --repeats 3 --out new`, {
    more: ["--engine", "--sim-step-ms 12"],
  });
  const { page, incidents } = await open(saved("compare.html", llmbench("compare old new --format html")));
  await picture(page, "comparison");
  const titles = await texts(page, "figure h3");
  for (const title of [
    "Changes at concurrency 4",
    "E2E distribution",
    "Requests at candidate, concurrency 4",
  ]) {
    assert.ok(titles.includes(title), `${title} is not among ${titles}`);
  }
  assert.equal(
    (await texts(page, "h2")).filter((title) => title.startsWith("Command and settings")).length,
    2,
  );
  assert.deepEqual(incidents, []);
});

test("a ranking, a history and a tuning each open with their answer, and fit a phone", async () => {
  llmbench(`${SWEEP} --concurrency 4 --requests 8 --repeats 3 --out third`, { more: ["--engine", "--sim-step-ms 30"] });
  saved("ranking.html", llmbench("compare old new third --format html"));
  saved("history.html", llmbench("history old old old old third third third --format html"));
  llmbench(`${SWEEP.replace("sweep", "tune")} -c 2,8 -n 16 --slo e2e.p50<1min --try slots=2,8 --confirm 0 --out tuned`, {
    more: ["--engine", "--slots {slots}"],
  });
  for (const [name, headline, chart] of [
    ["ranking.html", /^old (is first|and new share first)/, "throughput at concurrency 4"],
    ["history.html", /^Worse from third/, "TPOT p50 at concurrency 4"],
    ["tuned/report.html", /^Best: slots=8/, "Throughput against tokens a second per user"],
  ]) {
    const { page, incidents } = await open(name, 375);
    await picture(page, name.split(/\W/)[0]);
    assert.match((await texts(page, "h1"))[0], headline);
    assert.ok((await texts(page, "figure h3")).includes(chart), name);
    assert.deepEqual([await clipped(page), incidents], [[], []], name);
  }
});

test("a saved chart stands alone, by the button and by the command", async () => {
  const { page } = await open("run/report.html");
  const session = await page.createCDPSession();
  await session.send("Browser.setDownloadBehavior", { behavior: "allow", downloadPath: file("."), eventsEnabled: true });
  const done = new Promise((resolve) => session.on("Browser.downloadProgress", ({ state }) => state === "completed" && resolve()));
  await page.click("figure button");
  await done;
  const [first] = llmbench("report run --charts charts").split("\n");
  for (const name of ["ttft-against-throughput.svg", first]) {
    const chart = (await open(name, 700)).page;
    await picture(chart, "chart");
    const words = await texts(chart, "text");
    assert.deepEqual(await texts(chart, "parsererror"), []);
    for (const part of ["TTFT against throughput", "stream mean", "output tok/s"])
      assert.ok(words.some((text) => text.includes(part)), `${name} lacks ${part}`);
  }
});

test("foreign text stays text in every format", async () => {
  llmbench(`${SWEEP} --requests 4 --mode both --slo errors<1% --out foreign`, { more: ["--label", HOSTILE] });
  const run = JSON.parse(read("foreign/run.json"));
  run.plan.model = run.plan.targets[0].model = HOSTILE;
  saved("foreign/run.json", JSON.stringify(run));
  const records = lines("foreign/requests.jsonl");
  Object.assign(records[0], {
    outcome: "failed",
    error: { kind: "http_500", message: HOSTILE + "\uffff\0" },
  });
  writeLines("foreign/requests.jsonl", records);

  for (const command of ["report foreign", "gate foreign --baseline foreign"]) {
    const report = (format) => llmbench(`${command} --format ${format}`, { exits: [0, 1] });
    const rendered = `<meta charset="utf-8">${marked.parse(report("markdown"))}`;
    for (const name of [saved("foreign.html", report("html")), saved("markdown.html", rendered)]) {
      const { page, incidents } = await open(name);
      await unfold(page);
      for (const plot of await page.$$(".plot")) await plot.hover();
      assert.ok((await page.evaluate(() => document.body.innerText)).includes(SHOWN), `${command}: ${name}`);
      assert.deepEqual([await page.$$("img, a"), incidents], [[], []], `${command}: ${name}`);
    }
    const { page } = await open("markdown.html");
    const junit = await page.evaluate((xml) => {
      const parsed = new DOMParser().parseFromString(xml, "application/xml");
      const count = (selector) => parsed.querySelectorAll(selector).length;
      const suite = parsed.querySelector("testsuite");
      return {
        strays: count("parsererror, img"),
        counted: [count("testcase"), count("failure"), count("skipped")],
        stated: ["tests", "failures", "skipped"].map((name) => Number(suite.getAttribute(name))),
        group: parsed.querySelector("testcase").getAttribute("classname"),
      };
    }, report("junit"));
    assert.deepEqual([junit.strays, junit.counted], [0, junit.stated]);
    assert.ok(junit.group.includes(SHOWN) && junit.counted[1] > 0);
    assert.doesNotMatch(report("csv"), /(^|,)"?=|\u001b/m);
    const table = report("table");
    assert.doesNotMatch(table, /\u001b/);
    assert.deepEqual(
      table.split("\n").filter((line) => line.length > 80),
      [],
    );
  }
});

test("a million requests make a report under 5 MB that keeps their one spike", async () => {
  fs.cpSync(file("run"), file("million"), { recursive: true });
  const run = JSON.parse(read("million/run.json"));
  run.steps.forEach(({ requests }, step) => (requests.sent = requests.ok = Math.min(166_667, 1e6 - step * 166_667)));
  saved("million/run.json", JSON.stringify(run));
  const out = fs.openSync(file("million/requests.jsonl"), "w");
  for (let thousand = 0; thousand < 1000; thousand++) {
    let text = "";
    for (let index = thousand * 1000; index < (thousand + 1) * 1000; index++) {
      const start = index * 1000;
      const first = start + (index === 567_891 ? 7_654_000 : 20_000 + ((index * 7919) % 30_000));
      text +=
        `{"step":${Math.floor(index / 166_667)},"index":${index},"planned_us":${start},"start_us":${start},` +
        `"end_us":${first + 9000},"streamed":true,"output_tokens":3,"chunks_us":[${first},${first + 4000},${first + 9000}]}\n`;
    }
    fs.writeSync(out, text);
  }
  fs.closeSync(out);
  const html = llmbench("report million --format html");
  console.log(`a million requests: ${Buffer.byteLength(html)} bytes`);
  assert.ok(Buffer.byteLength(html) < 5e6);
  // A long run has a dot for the slowest request of each window, at the middle of the window.
  const spikes = [...html.matchAll(/([\d.]+),7654\.0\]/g)].map((found) => Number(found[1]));
  assert.ok(spikes.some((at) => Math.abs(at - 567.891) < 2), `the spike is at ${spikes}`);
  const { page, incidents } = await open(saved("million.html", html));
  await picture(page, "million");
  assert.deepEqual(incidents, []);
});
