#!/bin/bash
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# SIGTERM here means that SLURM is ending the job itself. Wait for the save, and do not requeue.
trap 'ending=yes' TERM

srun python slurm_train.py
status=$?
[[ $status == 75 && -z $ending ]] || exit $status

# One task of a job array has the array's own id, which would requeue them all.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
scontrol requeue "${job:-$SLURM_JOB_ID}"
