#!/usr/bin/env bash
# Runs `train run` under SLURM, and resumes it after each time limit until it finishes. With the environment active:
#
#   sbatch --gpus=1 --cpus-per-task=16 --mem=64G examples/train.sbatch STORE --out RUN --preset gpu
#
# Options before the script's name go to SLURM, and override those below. Arguments after it go to `train run`.
#SBATCH --job-name=survpfn-train
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

train run "$@" &
trainer_pid=$!

# SLURM sends USR1 about 120 seconds before the time limit. On TERM, the trainer saves a checkpoint and exits with 1.
time_limit_reached=false
trap 'time_limit_reached=true; kill -TERM $trainer_pid' USR1
# On cancellation or preemption, SLURM sends TERM to the trainer too. This script must outlive it while it saves.
trap : TERM

while kill -0 $trainer_pid 2>/dev/null; do
  wait $trainer_pid  # returns early on a trapped signal
done
wait $trainer_pid
exit_status=$?

# Any other failure, such as a corrupt store or a diverged run, would only recur, so it ends the job.
if $time_limit_reached && ((exit_status != 0)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $exit_status
