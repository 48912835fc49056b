<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="llmbench" tests="4" failures="3" errors="0" skipped="0">
  <testsuite name="llmbench" tests="4" failures="3" errors="0" skipped="0">
    <testcase classname="concurrency 1" name="ttft.p50"><failure message="55.63 to 108.4 ms: 1.928, interval 1.655..2.246, limit 1.050">55.63 to 108.4 ms: 1.928, interval 1.655..2.246, limit 1.050</failure></testcase>
    <testcase classname="concurrency 1" name="tpot.p50"><failure message="0.34 to 0.53 ms: 1.531, interval 1.409..1.664, limit 1.050">0.34 to 0.53 ms: 1.531, interval 1.409..1.664, limit 1.050</failure></testcase>
    <testcase classname="concurrency 1" name="throughput"><failure message="463.2 to 248.6 tok/s: 0.542, interval 0.460..0.637, limit 0.950">463.2 to 248.6 tok/s: 0.542, interval 0.460..0.637, limit 0.950</failure></testcase>
    <testcase classname="concurrency 1" name="errors"><system-out>0.00% to 0.00%: +0.00pt, interval +0.00..+0.00, limit +1.00</system-out></testcase>
    <system-out>FAIL: ttft.p50 at concurrency 1; tpot.p50 at concurrency 1; throughput at concurrency 1.
Baseline: 5 repeats of builtin:tiny on http://127.0.0.1:34751, openai-chat, started by llmbench serve --model builtin:tiny --slots 8 --threads 1 --port {port} --kv isolated
Candidate: 5 repeats of builtin:tiny on http://127.0.0.1:42287, openai-chat, started by llmbench serve --model builtin:tiny --slots 8 --threads 1 --port {port} --kv unified</system-out>
  </testsuite>
</testsuites>
