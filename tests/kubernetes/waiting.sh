#!/usr/bin/env bash
# Checks wait.sh against the Job controller. The Job's pods exist; having no kubelet, they are given their phases here.
set -euo pipefail

pods() { kubectl get pods --selector "batch.kubernetes.io/job-name=$1" --output name; }

# usage: end_pods JOB PHASE PHASE PHASE
end_pods() {
  local job=$1 pod
  shift
  for _ in {1..120}; do
    if [[ $(pods "$job" | wc -l) == "$#" ]]; then break; fi
    sleep 1
  done
  for pod in $(pods "$job"); do
    kubectl patch "$pod" --subresource status --type merge --patch "{\"status\": {\"phase\": \"$1\"}}"
    shift
  done
}

end_pods llmbench Succeeded Succeeded Succeeded
timeout 120 deploy/kubernetes/wait.sh

sed 's/^  name: llmbench$/  name: failing/' deploy/kubernetes/job.yaml | kubectl apply -f -
end_pods failing Succeeded Failed Succeeded
status=0
said=$(timeout 120 deploy/kubernetes/wait.sh failing 2>&1) || status=$?
echo "$said"
[[ $status == 1 && $said == "These shards failed: 1"* ]]
