#!/usr/bin/env bash
# Trains under Slurm until the run is done, however many time limits that takes:
#
#   source .venv/bin/activate
#   sbatch --nodes 5 --ntasks-per-node 8 --gpus-per-node 8 --exclusive \
#       scripts/slurm.sh --preset celeba256 --logdir runs/faces
#
# A node's ranks share the cores that the job has there: ask for them with --exclusive or --cpus-per-task.
# Five minutes before the limit Slurm sends the ranks SIGUSR1. They save and exit with 75, and the job
# returns to the queue. It also does after a crash or a hang, up to TFGLOW_RESTARTS times (default 3).
# A node that computes wrongly, or was at fault twice, is excluded until the job is next requeued.
# Set SLURM_MPI_TYPE=pmi2 for MPICH.
#
#SBATCH --job-name=tfglow
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# scancel and pre-emption send SIGTERM. Stay while the ranks save; Slurm decides whether the job returns.
terminated=false
trap 'terminated=true' TERM
trap : USR1

if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
  export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # some releases of srun do not take it from the job
else
  export SLURM_CPU_BIND=${SLURM_CPU_BIND:-none} # the ranks divide the job's cores among themselves
  if ((SLURM_CPUS_ON_NODE <= ${SLURM_TASKS_PER_NODE%%[^0-9]*})); then
    echo "warning: this job has one core for each rank. Give sbatch --exclusive or --cpus-per-task." >&2
  fi
fi

# NCCL needs a node's ranks to see each other's GPUs, so ask for the step's GPUs as a whole.
# --gpu-bind=none will not do: Slurm 22.05 then unsets CUDA_VISIBLE_DEVICES, which shows other jobs' GPUs.
if [[ -n ${SLURM_GPUS_PER_TASK:-} ]]; then
  export SLURM_GPUS=${SLURM_GPUS:-$((SLURM_NTASKS * ${SLURM_GPUS_PER_TASK##*:}))}
elif [[ -n ${SLURM_NTASKS_PER_GPU:-} ]]; then
  export SLURM_GPUS=${SLURM_GPUS:-$((SLURM_NTASKS / SLURM_NTASKS_PER_GPU))}
fi
unset SLURM_GPUS_PER_TASK SLURM_NTASKS_PER_GPU SLURM_GPU_BIND SLURM_TRES_PER_TASK SLURM_TRES_BIND

restarts=${TFGLOW_RESTARTS:-3}
if [[ ! $restarts =~ ^[0-9]{1,9}$ ]]; then
  printf 'error: TFGLOW_RESTARTS is %s\n  Give a whole number from 0 to 999,999,999.\n' "$restarts" >&2
  exit 2
fi
# What must outlast a requeue is kept in files: each fault's status, and the nodes that the ranks blamed.
faults=$PWD/.tfglow-faults-$SLURM_JOB_ID
export TFGLOW_BLAME_FILE=$faults-nodes
blamed() { [[ ! -f $TFGLOW_BLAME_FILE ]] || cat "$TFGLOW_BLAME_FILE"; }
mapfile -t blamed_before < <(blamed)

srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=0 --wait=60 python -m tfglow train "$@"
status=$?

should_requeue() {
  $terminated && return 1
  case $status in
    0 | 2 | 4) return 1 ;;
    75) return 0 ;;
  esac
  echo "$status" >>"$faults" && (($(wc -l <"$faults") <= 10#$restarts))
}

# The nodes that were blamed in this run, and twice in all.
bad_nodes() {
  blamed | awk -v before="${#blamed_before[@]}" '++times[$0] >= 2 && NR > before && !said[$0]++' | paste -sd,
}

requeue() {
  local bad own=$faults-excluded # the job's own --exclude, kept while we add to it
  bad=$(bad_nodes)
  echo "tfglow ended with status $status; requeueing job $SLURM_JOB_ID${bad:+ without $bad}" >&2
  if [[ $bad ]]; then
    echo "If too few nodes remain, it waits with the reason BadConstraints. To let it use any node again:" \
      "scontrol update JobId=$SLURM_JOB_ID ExcNodeList=" >&2
    [[ -f $own ]] || scontrol --oneliner show job "$SLURM_JOB_ID" | sed -n 's/.* ExcNodeList=\([^ (]*\).*/\1/p' >"$own"
  fi
  # Only a pending job's nodes can be changed. Requeueing sends this script SIGTERM, and Slurm then waits
  # before it starts the job again, by default for two minutes.
  trap '' TERM
  scontrol requeue "$SLURM_JOB_ID" || return
  if [[ -f $own ]]; then
    scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$(printf '%s\n' "$(<"$own")" "$bad" | grep . | paste -sd,)"
    [[ $bad ]] || rm "$own"
  fi
}

if should_requeue; then
  requeue
else
  rm -f "$faults" "$faults-nodes" "$faults-excluded"
fi
exit "$status"
