#!/bin/sh
# One task of the job array. With exec, Slurm's signals and the exit code are enginegate's own.
python=$1 count=$2 folder=$3
shift 3
exec "$python" -u -m enginegate run --shard "$SLURM_ARRAY_TASK_ID/$count" --out "$folder/$SLURM_ARRAY_TASK_ID" "$@"
