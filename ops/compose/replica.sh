#!/bin/sh
# Starts one of the $REPLICAS replicas on this machine, with its share of the cores and the memory.
# Each would otherwise plan as if it had the machine to itself.
set -eu

cores=$(($(nproc) / REPLICAS))
# A tenth is left for the fronts, nginx and the monitoring.
memory=$(($(awk '$1 == "MemTotal:" {print $2}' /proc/meminfo) * 9 / 10 / REPLICAS))KiB

export GAVEL_THREADS="${REPLICA_THREADS:-$((cores > 1 ? cores : 1))}"
export GAVEL_MEMORY_CAP="${REPLICA_MEMORY:-$memory}"
exec gavel serve "$@"
