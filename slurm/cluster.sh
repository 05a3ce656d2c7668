#!/usr/bin/env bash
# A throw-away two-node SLURM on this machine, made of Debian's daemons and listening on loopback only.
#
#   eval "$(slurm/cluster.sh start DIR)"     starts it, and points this shell at it
#   slurm/cluster.sh start DIR --strict      the same, with accounting, enforced limits and warnings of preemption
#   slurm/cluster.sh stop DIR                cancels its jobs and stops it
#
# Needs root, and the packages slurmd, slurmctld, slurm-client and munge; --strict also needs slurmdbd and
# mariadb-server. DIR is scratch space: keep its path short and free of spaces. Each node claims 4 CPUs, 8 GB
# and two stand-in GPUs, whatever the machine has.
set -euo pipefail
PATH=$PATH:/usr/sbin

await() {
    for _ in $(seq 300); do
        "$@" >/dev/null 2>&1 && return
        sleep 0.2
    done
    echo "The cluster did not come up: see the logs in $dir." >&2
    stop
    exit 1
}

configure() {
    # Ports below the range that the kernel hands out, so that no connection takes one before its daemon does.
    read -r controller first second accounts database < <(python3 -c '
import contextlib, random, socket
free = []
while len(free) < 5:
    with contextlib.suppress(OSError):
        free.append(socket.create_server(("127.0.0.1", random.randrange(10000, 30000))))
print(*(server.getsockname()[1] for server in free))')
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
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=30
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
EOF
    echo "NodeName=n[1-2] Name=gpu File=$dir/gpu[0-1]" >"$dir/gres.conf"
    echo "CgroupPlugin=cgroup/v1" >"$dir/cgroup.conf"
    for gpu in 0 1; do [ -e "$dir/gpu$gpu" ] || mknod "$dir/gpu$gpu" c 1 3; done
    mkdir -p "$dir/state" "$dir/spool-n1" "$dir/spool-n2"
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
}

start_accounting() {
    cat >>"$SLURM_CONF" <<EOF
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort=$accounts
AccountingStoragePass=$dir/munge.sock
AccountingStorageEnforce=limits
SlurmctldParameters=preempt_send_user_signal
MessageTimeout=5
EOF
    sed -i 's/^MaxArraySize=.*/MaxArraySize=6/' "$SLURM_CONF"
    local password
    password=$(head -c 12 /dev/urandom | od -An -tx1 | tr -d ' ')
    (umask 077 && cat >"$dir/slurmdbd.conf") <<EOF
AuthInfo=socket=$dir/munge.sock
CommunicationParameters=NoInAddrAny
DbdHost=localhost
DbdAddr=127.0.0.1
DbdPort=$accounts
SlurmUser=root
PidFile=$dir/slurmdbd.pid
LogFile=$dir/slurmdbd.log
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort=$database
StorageUser=slurm
StoragePass=$password
EOF
    local mariadb=(--no-defaults --user=root --datadir="$dir/database" --skip-name-resolve --innodb-log-file-size=4M)
    mariadb-install-db "${mariadb[@]}" --skip-test-db >"$dir/mariadbd.log" 2>&1
    setsid --fork mariadbd "${mariadb[@]}" --bind-address=127.0.0.1 --port="$database" \
        --socket="$dir/mariadbd.sock" --pid-file="$dir/mariadbd.pid" >>"$dir/mariadbd.log" 2>&1
    await mariadb --no-defaults --socket="$dir/mariadbd.sock" \
        --execute="GRANT ALL ON slurm_acct_db.* TO slurm@'127.0.0.1' IDENTIFIED BY '$password'"
    unshare --uts sh -ec 'hostname localhost; slurmdbd' >&2
    await sacctmgr --immediate add cluster scratch
}

nodes_are_up() {
    [ "$(sinfo --noheader --partition=low --states=idle --format=%D)" = 2 ]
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
    if [ -n "$strict" ]; then start_accounting; fi
    # SLURM listens where its host name points, so its daemons and jobs get a private name on loopback.
    unshare --uts sh -ec 'hostname localhost; slurmctld -c; slurmd -N n1; slurmd -N n2' >&2
    await nodes_are_up
    printf 'export SLURM_CONF=%q\n' "$SLURM_CONF"
}

stop() {
    scancel --user="$(id -un)" || true
    for _ in $(seq 100); do
        [ -n "$(squeue --noheader)" ] || break
        sleep 0.2
    done
    for file in "$dir"/{slurmd-n1,slurmd-n2,slurmctld,slurmdbd,mariadbd,munged}.pid; do
        [ -e "$file" ] || continue
        pid=$(cat "$file")
        kill "$pid" 2>/dev/null || true
        timeout 10 tail --pid="$pid" --sleep-interval=0.1 --follow /dev/null || true
        rm -f "$file"
    done
}

case "$#:${1-}:${3-}" in
2:start: | 2:stop: | 3:start:--strict) strict=${3-} ;;
*)
    echo "usage: $0 start DIR [--strict], or $0 stop DIR" >&2
    exit 2
    ;;
esac
dir=$(realpath --canonicalize-missing "$2")
export SLURM_CONF=$dir/slurm.conf
if [ "$1" = stop ] && [ ! -e "$SLURM_CONF" ]; then
    echo "No cluster was started in $dir." >&2
    exit 2
fi
"$1"
