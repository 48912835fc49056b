#!/bin/bash
# Runs a sweep or a scenario as one shard a task, and merges the shards.
#
#   sbatch --nodes=3 --ntasks-per-node=1 --cpus-per-task=4 deploy/slurm.sh sweep --url node1:8000 -c 3000 --duration 1min
#
# OUT must be a folder that all nodes see. LEAD_SECONDS must cover starting the tasks and their preflights.
set -euo pipefail

llmbench=${LLMBENCH:-llmbench}
out=${OUT:-runs/slurm-$SLURM_JOB_ID}
start=$(($(date +%s) + ${LEAD_SECONDS:-30}))

# A shard that fails must not keep the others from being merged, or from being named as missing.
srun --label --kill-on-bad-exit=0 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    "$llmbench" "$@" --shard auto --start-at "$start" --out "$out" >/dev/null || true
"$llmbench" merge "$out" --out "$out/merged"
