#!/bin/bash
# Trains on two hosts of eight H200s, in as many allocations as it takes. From the checkout, on a shared file system:
#
#     sbatch --partition PARTITION examples/train.sbatch [more flags for the run]
#
#SBATCH --job-name=hydra
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Five minutes before the limit, SIGTERM goes to the tasks and not to this script. The run saves and exits with 143.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" .venv/bin/hydra-jax \
    --mesh "$((8 * SLURM_JOB_NUM_NODES))xH200" --out "runs/$SLURM_JOB_NAME" "$@"
status=$?

# scancel ends this script too, so a cancelled job stays cancelled.
if ((status == 143)); then
    exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
