#!/usr/bin/env bash
# A throw-away two-node SLURM on this machine, made of Debian's daemons and listening on loopback only.
#
#   eval "$(slurm/cluster.sh start DIR)"     starts it, and points this shell at it
#   slurm/cluster.sh stop DIR                cancels its jobs and stops it
#
# Needs root, and the packages slurmd, slurmctld, slurm-client and munge. DIR is scratch space: keep its
# path short and free of spaces. Each node claims 4 CPUs, 8 GB and two stand-in GPUs, whatever the machine has.
set -euo pipefail
PATH=$PATH:/usr/sbin

configure() {
    local controller first second
    read -r controller first second < <(python3 -c '
import socket
servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
print(*(server.getsockname()[1] for server in servers))')
    local node="NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000 Gres=gpu:2"
    cat >"$SLURM_CONF" <<EOF
ClusterName=scratch
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$controller
SlurmUser=root
# A requeued job waits for its old credential to expire, which takes two minutes by default.
AuthInfo=socket=$dir/munge.sock,cred_expire=10
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd-%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=500
SlurmdParameters=config_overrides
GresTypes=gpu
ReturnToService=2
KillWait=10
MaxArraySize=101
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1,bf_interval=2,batch_sched_delay=0
NodeName=n1 Port=$first $node
NodeName=n2 Port=$second $node
PartitionName=low Nodes=ALL Default=YES PriorityTier=1 MaxTime=2-0
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
EOF
    echo "NodeName=n[1-2] Name=gpu File=$dir/gpu[0-1]" >"$dir/gres.conf"
    echo "CgroupPlugin=cgroup/v1" >"$dir/cgroup.conf"
    for gpu in 0 1; do [ -e "$dir/gpu$gpu" ] || mknod "$dir/gpu$gpu" c 1 3; done
    mkdir -p "$dir/state" "$dir/spool-n1" "$dir/spool-n2"
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
}

start() {
    if [ -e "$dir/munged.pid" ]; then
        echo "A cluster was already started in $dir: stop it first." >&2
        exit 1
    fi
    mkdir -p "$dir"
    configure
    munged --force --key-file="$dir/munge.key" --socket="$dir/munge.sock" --pid-file="$dir/munged.pid" \
        --log-file="$dir/munged.log" --seed-file="$dir/munged.seed"
    # SLURM listens where its host name points, so its daemons and jobs get a private name on loopback.
    unshare --uts sh -ec 'hostname localhost; slurmctld -c; slurmd -N n1; slurmd -N n2' >&2
    for _ in $(seq 100); do
        if [ "$(sinfo --noheader --partition=low --states=idle --format=%D)" = 2 ]; then
            printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
            return
        fi
        sleep 0.2
    done
    echo "The nodes did not come up: see the logs in $dir." >&2
    stop
    exit 1
}

stop() {
    scancel --user="$(id -un)" || true
    for _ in $(seq 100); do
        [ -n "$(squeue --noheader)" ] || break
        sleep 0.2
    done
    for file in "$dir"/{slurmd-n1,slurmd-n2,slurmctld,munged}.pid; do
        [ -e "$file" ] || continue
        pid=$(cat "$file")
        kill "$pid" 2>/dev/null || true
        timeout 10 tail --pid="$pid" --sleep-interval=0.1 --follow /dev/null || true
        rm -f "$file"
    done
}

if [ $# -ne 2 ] || { [ "$1" != start ] && [ "$1" != stop ]; }; then
    echo "usage: $0 start|stop DIR" >&2
    exit 2
fi
dir=$(realpath --canonicalize-missing "$2")
export SLURM_CONF=$dir/slurm.conf
if [ "$1" = stop ] && [ ! -e "$SLURM_CONF" ]; then
    echo "No cluster was started in $dir." >&2
    exit 2
fi
"$1"
