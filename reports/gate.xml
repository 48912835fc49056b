<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="llmbench" tests="4" failures="2" errors="0">
  <testsuite name="llmbench" tests="4" failures="2" errors="0" skipped="1">
    <testcase classname="concurrency 4" name="ttft.p50">
      <skipped message="inconclusive: 43.44 to 49.26 ms: 1.132, interval 1.059..1.211, limit 1.050"/>
    </testcase>
    <testcase classname="concurrency 4" name="tpot.p50">
      <failure message="9.39 to 11.24 ms: 1.197, interval 1.168..1.226, limit 1.050">9.39 to 11.24 ms: 1.197, interval 1.168..1.226, limit 1.050</failure>
    </testcase>
    <testcase classname="concurrency 4" name="throughput">
      <failure message="354.9 to 295.3 tok/s: 0.833, interval 0.803..0.864, limit 0.950">354.9 to 295.3 tok/s: 0.833, interval 0.803..0.864, limit 0.950</failure>
    </testcase>
    <testcase classname="concurrency 4" name="errors">
      <system-out>0.00% to 0.00%: +0.00pt, interval +0.00..+0.00, limit +1.00</system-out>
    </testcase>
    <system-out>FAIL: tpot.p50 at concurrency 4; throughput at concurrency 4.
throughput at concurrency 4: 354.9 to 295.3 tok/s, -16.7%.
TPOT p50 at concurrency 4: 9.39 to 11.24 ms, +19.7%.
Workload: 200..400 tokens in, 24..40 out
Baseline: 5 repeats of builtin:simulated on http://127.0.0.1:46735, openai-chat (simulated: a cost model, not a measurement of hardware), started by llmbench serve --model builtin:simulated --port {port} --sim-step-ms 8
Candidate: 5 repeats of builtin:simulated on http://127.0.0.1:34487, openai-chat (simulated: a cost model, not a measurement of hardware), started by llmbench serve --model builtin:simulated --port {port} --sim-step-ms 10
Date: 2027-01-02 12:18 UTC</system-out>
  </testsuite>
</testsuites>
