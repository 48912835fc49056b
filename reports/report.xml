<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="llmbench" tests="10" failures="2" errors="0">
  <testsuite name="llmbench" tests="10" failures="2" errors="0" skipped="0">
    <testcase classname="#0 concurrency 4" name="measured">
      <system-out>128 of 128 requests succeeded</system-out>
    </testcase>
    <testcase classname="#0 concurrency 4" name="ttft.p90&lt;500ms">
      <system-out>58.51 ms</system-out>
    </testcase>
    <testcase classname="#1 concurrency 8" name="measured">
      <system-out>128 of 128 requests succeeded</system-out>
    </testcase>
    <testcase classname="#1 concurrency 8" name="ttft.p90&lt;500ms">
      <system-out>72.65 ms</system-out>
    </testcase>
    <testcase classname="#2 concurrency 16" name="measured">
      <system-out>128 of 128 requests succeeded</system-out>
    </testcase>
    <testcase classname="#2 concurrency 16" name="ttft.p90&lt;500ms">
      <system-out>187.4 ms</system-out>
    </testcase>
    <testcase classname="#3 concurrency 32" name="measured">
      <system-out>128 of 128 requests succeeded</system-out>
    </testcase>
    <testcase classname="#3 concurrency 32" name="ttft.p90&lt;500ms">
      <failure message="683.3 ms">683.3 ms</failure>
    </testcase>
    <testcase classname="#4 concurrency 64" name="measured">
      <system-out>128 of 128 requests succeeded</system-out>
    </testcase>
    <testcase classname="#4 concurrency 64" name="ttft.p90&lt;500ms">
      <failure message="1757 ms">1757 ms</failure>
    </testcase>
    <system-out>SLOs met at 16 users, and missed at 32 users.
At 32 users, TTFT p90 is 683 ms, 37% over the limit of 500 ms.
At 16 users: TTFT p90 187 ms, TPOT p50 15.1 ms, throughput 890 tok/s, requests 28.4 req/s, requests within the SLOs 100.0%.
Workload: 200..400 tokens in, 24..40 out
Server: builtin:simulated on the bundled engine, openai-chat (simulated: a cost model, not a measurement of hardware)
Date: 2027-01-02 12:17 UTC
warning[queueing] At concurrency 32, 32 requests were in flight and at most 16 generated at once. The server admits 16 at a time and the rest wait their turn, so the first output took from 43.53 ms to 912.3 ms. Cost: 16% of E2E at that load. Try: Raise the limit on running requests from 16 to 32 (llmbench serve: --slots 32), if memory allows. At concurrency 32, by the server&apos;s model, TTFT p90 then goes from 683.3 ms to 506.8 ms, and the mean E2E from 1008 ms to 841.8 ms.
info[unexplained] At concurrency 64, ttft.p90&lt;500ms was missed: 1757 ms. No test has shown why; it may be simply more load than the server can carry within that objective. Cost: 88% of requests. Try: `llmbench search` finds the highest load that meets it.</system-out>
  </testsuite>
</testsuites>
