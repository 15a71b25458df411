#!/usr/bin/env bash
# The merge that `submit` queues behind the shards. It is cancelled if one of them fails.
#SBATCH --time=30
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --kill-on-invalid-dep=yes
set -euo pipefail

program=$1 results=$2 run_id=$3 shards=$4

folders=()
for ((index = 1; index <= shards; index++)); do
    folders+=("$results/$run_id.shard-$index-of-$shards")
done
exec "$program" merge --results="$results" --run-id="$run_id" "${folders[@]}"
