#!/bin/bash
# Submits deploy/slurm.sh to Debian's Slurm on this host, and holds the merged shards against one run.
set -euo pipefail
PATH="$PATH:/usr/sbin"
if ! command -v slurmctld >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends \
        slurmctld slurmd slurm-client munge >/dev/null
fi
# Slurm's daemons listen at the host's name, so in a namespace of their own that name is made to mean loopback.
if [[ ${1:-} != --inside ]]; then
    exec unshare --uts "$0" --inside
fi
hostname localhost
# shellcheck source=.ci/daemons.sh
source .ci/daemons.sh

mkdir "$scratch/state" "$scratch/spool"
mungekey --create --keyfile "$scratch/munge.key"
daemon munged --foreground --key-file "$scratch/munge.key" --socket "$scratch/munge" \
    --pid-file "$scratch/munge.pid" --seed-file "$scratch/munge.seed"
eventually munge --no-input --socket "$scratch/munge"

export SLURM_CONF=$scratch/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=llmbench
SlurmctldHost=localhost
SlurmctldPort=$(free_port)
SlurmdPort=$(free_port)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$scratch/munge
StateSaveLocation=$scratch/state
SlurmdSpoolDir=$scratch/spool
SlurmctldPidFile=$scratch/slurmctld.pid
SlurmdPidFile=$scratch/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SlurmdParameters=config_overrides
NodeName=localhost CPUs=3
PartitionName=all Nodes=localhost Default=YES MaxTime=5
END
daemon slurmctld -D
daemon slurmd -D
node_is_idle() { [[ $(sinfo --noheader --format %T) == idle ]]; }
eventually node_is_idle
sinfo --version

cargo test --release --test e2e -- --ignored --exact shards::three_shards_under_slurm_merge_to_the_counts_of_one_run |
    tee "$scratch/test.log"
grep -q '^test result: ok. 1 passed' "$scratch/test.log"
