#!/bin/sh
# One task of the job array. With exec, Slurm's signals and the exit code are enginegate's own.
python=$1 module=$2 count=$3 folder=$4
shift 4
exec "$python" -u -m "$module" run --shard "$SLURM_ARRAY_TASK_ID/$count" --out "$folder/$SLURM_ARRAY_TASK_ID" "$@"
