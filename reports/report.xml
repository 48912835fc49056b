<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="llmbench" tests="10" failures="2" errors="0">
  <testsuite name="llmbench" tests="10" failures="2" errors="0" skipped="0">
    <testcase classname="#0 concurrency 4" name="measured">
      <system-out>128 of 128 requests succeeded</system-out>
    </testcase>
    <testcase classname="#0 concurrency 4" name="ttft.p90&lt;500ms">
      <system-out>57.96 ms</system-out>
    </testcase>
    <testcase classname="#1 concurrency 8" name="measured">
      <system-out>128 of 128 requests succeeded</system-out>
    </testcase>
    <testcase classname="#1 concurrency 8" name="ttft.p90&lt;500ms">
      <system-out>72.48 ms</system-out>
    </testcase>
    <testcase classname="#2 concurrency 16" name="measured">
      <system-out>128 of 128 requests succeeded</system-out>
    </testcase>
    <testcase classname="#2 concurrency 16" name="ttft.p90&lt;500ms">
      <system-out>190.3 ms</system-out>
    </testcase>
    <testcase classname="#3 concurrency 32" name="measured">
      <system-out>128 of 128 requests succeeded</system-out>
    </testcase>
    <testcase classname="#3 concurrency 32" name="ttft.p90&lt;500ms">
      <failure message="650.2 ms">650.2 ms</failure>
    </testcase>
    <testcase classname="#4 concurrency 64" name="measured">
      <system-out>128 of 128 requests succeeded</system-out>
    </testcase>
    <testcase classname="#4 concurrency 64" name="ttft.p90&lt;500ms">
      <failure message="1738 ms">1738 ms</failure>
    </testcase>
    <system-out>SLOs met at 16 users, and missed at 32 users.
At 32 users, TTFT p90 is 650 ms, 31% over the limit of 500 ms.
At 16 users: TTFT p90 190 ms, TPOT p50 14.9 ms, throughput 899 tok/s, requests 28.7 req/s, attainment 100.0%.
Workload: 200..400 tokens in, 24..40 out
Server: builtin:simulated on the bundled engine, openai-chat (simulated: a cost model, not a measurement of hardware)
Date: 2027-01-01 07:38 UTC
warning[queueing] At concurrency 64, 64 requests were in flight and at most 16 were generating at once. The server admits 16 at a time and the rest wait their turn, so the first output took from 43.52 ms to 2035 ms. Cost: 83% of TTFT at that load. Try: Keep to 16 in flight, or raise the limit if memory allows (llmbench serve: --slots).</system-out>
  </testsuite>
</testsuites>
