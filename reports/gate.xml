<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="llmbench" tests="4" failures="2" errors="0">
  <testsuite name="llmbench" tests="4" failures="2" errors="0" skipped="1">
    <testcase classname="concurrency 4" name="ttft.p50">
      <skipped message="inconclusive: 46.33 to 50.47 ms: 1.081, interval 0.986..1.185, limit 1.050"/>
    </testcase>
    <testcase classname="concurrency 4" name="tpot.p50">
      <failure message="9.12 to 11.07 ms: 1.215, interval 1.183..1.248, limit 1.050">9.12 to 11.07 ms: 1.215, interval 1.183..1.248, limit 1.050</failure>
    </testcase>
    <testcase classname="concurrency 4" name="throughput">
      <failure message="357.3 to 296.5 tok/s: 0.830, interval 0.798..0.863, limit 0.950">357.3 to 296.5 tok/s: 0.830, interval 0.798..0.863, limit 0.950</failure>
    </testcase>
    <testcase classname="concurrency 4" name="errors">
      <system-out>0.00% to 0.00%: +0.00pt, interval +0.00..+0.00, limit +1.00</system-out>
    </testcase>
    <system-out>FAIL: tpot.p50 at concurrency 4; throughput at concurrency 4.
TPOT p50 at concurrency 4: 9.12 to 11.07 ms, +21.5%.
throughput at concurrency 4: 357.3 to 296.5 tok/s, -17.0%.
Workload: 200..400 tokens in, 24..40 out
Baseline: 5 repeats of builtin:simulated on http://127.0.0.1:38369, openai-chat (simulated: a cost model, not a measurement of hardware), started by llmbench serve --model builtin:simulated --port {port} --sim-step-ms 8
Candidate: 5 repeats of builtin:simulated on http://127.0.0.1:39425, openai-chat (simulated: a cost model, not a measurement of hardware), started by llmbench serve --model builtin:simulated --port {port} --sim-step-ms 10
Date: 2027-01-01 07:39 UTC</system-out>
  </testsuite>
</testsuites>
