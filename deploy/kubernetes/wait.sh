#!/usr/bin/env bash
# usage: wait.sh [JOB]   Waits until the Job has ended. If a shard failed, shows the end of each log and exits with 1.
# `kubectl wait` takes one condition, so waiting for `complete` would last its whole timeout after a failure.
set -euo pipefail
job=${1:-llmbench}

while true; do
  conditions=$(kubectl get job "$job" --output 'jsonpath={.status.conditions[?(@.status=="True")].type}')
  case " $conditions " in
  *" Complete "*) exit 0 ;;
  *" Failed "*) break ;;
  *) sleep 2 ;;
  esac
done

echo "These shards failed: $(kubectl get job "$job" --output 'jsonpath={.status.failedIndexes}')" >&2
kubectl logs --selector "batch.kubernetes.io/job-name=$job" --prefix --tail 10 >&2 || true
exit 1
