#!/usr/bin/env bash
# One shard of the array that `submit` makes. When it is requeued, the same command resumes it.
#SBATCH --nodes=1
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

program=$1 results=$2 run_id=$3 shards=$4
shift 4
index=$SLURM_ARRAY_TASK_ID

# Where Slurm does not bind jobs to cores, the program would take all of the node's.
threads=${SLURM_CPUS_ON_NODE:-}
for flag; do
    [[ ${flag%%=*} != --threads ]] || threads=''
done

echo "Shard $index/$shards on $HOSTNAME, job $SLURM_JOB_ID, restarts: ${SLURM_RESTART_COUNT:-0}"
report=$("$program" run --shard "$index/$shards" --results="$results" \
    --run-id="$run_id.shard-$index-of-$shards" ${threads:+"--threads=$threads"} "$@")
status=$?
[[ -n $report ]] || exit "$status"
echo "$report"

# Exit code 1 with a report is not a fault: trials are unscored, and the merge will count them.
[[ $status -eq 1 ]] || exit "$status"
echo "The shard is finished, with unscored trials."
