<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="llmbench" tests="15" failures="2" errors="0" skipped="0">
  <testsuite name="llmbench" tests="15" failures="2" errors="0" skipped="0">
    <testcase classname="#0 concurrency 4" name="measured"><system-out>128 of 128 requests succeeded</system-out></testcase>
    <testcase classname="#0 concurrency 4" name="ttft.p90&lt;500ms"><system-out>60.97 ms</system-out></testcase>
    <testcase classname="#1 concurrency 4, non-stream" name="measured"><system-out>128 of 128 requests succeeded</system-out></testcase>
    <testcase classname="#2 concurrency 8, non-stream" name="measured"><system-out>128 of 128 requests succeeded</system-out></testcase>
    <testcase classname="#3 concurrency 8" name="measured"><system-out>128 of 128 requests succeeded</system-out></testcase>
    <testcase classname="#3 concurrency 8" name="ttft.p90&lt;500ms"><system-out>78.30 ms</system-out></testcase>
    <testcase classname="#4 concurrency 16" name="measured"><system-out>128 of 128 requests succeeded</system-out></testcase>
    <testcase classname="#4 concurrency 16" name="ttft.p90&lt;500ms"><system-out>248.2 ms</system-out></testcase>
    <testcase classname="#5 concurrency 16, non-stream" name="measured"><system-out>128 of 128 requests succeeded</system-out></testcase>
    <testcase classname="#6 concurrency 32, non-stream" name="measured"><system-out>128 of 128 requests succeeded</system-out></testcase>
    <testcase classname="#7 concurrency 32" name="measured"><system-out>128 of 128 requests succeeded</system-out></testcase>
    <testcase classname="#7 concurrency 32" name="ttft.p90&lt;500ms"><failure message="733.5 ms">733.5 ms</failure></testcase>
    <testcase classname="#8 concurrency 64" name="measured"><system-out>128 of 128 requests succeeded</system-out></testcase>
    <testcase classname="#8 concurrency 64" name="ttft.p90&lt;500ms"><failure message="1762 ms">1762 ms</failure></testcase>
    <testcase classname="#9 concurrency 64, non-stream" name="measured"><system-out>128 of 128 requests succeeded</system-out></testcase>
    <system-out>builtin:simulated on the bundled engine, openai-chat (simulated: a cost model, not a measurement of hardware)
warning[queueing] At concurrency 64, 64 requests were in flight and at most 16 were ever between first and last token. The server admits 16 at a time and the rest wait their turn, so the first output took from 43.95 ms to 2044 ms. Try: Keep to 16 in flight, or raise the limit if memory allows (vLLM: --max-num-seqs; llama.cpp: --parallel; Ollama: OLLAMA_NUM_PARALLEL; TensorRT-LLM: max_batch_size; SGLang: --max-running-requests).</system-out>
  </testsuite>
</testsuites>
