#!/usr/bin/env bash
# Train on a Slurm allocation. Install into an environment that all nodes share, from the checkout:
#
#   python -m venv /shared/ray-bpe && . /shared/ray-bpe/bin/activate && pip install '.[s3]'
#   sbatch cluster/slurm.sbatch --config /shared/settings.yaml
#
# The arguments go to `ray-bpe train`. A job that is requeued resumes from its checkpoint.
#
#SBATCH --job-name=ray-bpe
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --no-kill
set -euo pipefail

# Ray holds about two files open for each worker, so the usual limit of 1,024 allows some 480.
# srun hands the limit on to every node.
ulimit -n "$(ulimit -Hn)"

# srun hands these to every node in the environment, where no other user can read them.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token

# This script, and so the driver, runs on the first node. Slurm ends the steps when it exits.
head=$SLURMD_NODENAME
address=$head:6379
step=(srun --overlap --propagate=NOFILE --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE")
# Ray would count the machine's CPUs, and so crowd the workers onto some nodes if Slurm gives fewer.
node=(ray start --num-cpus="$SLURM_CPUS_ON_NODE" --block)

"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" "${node[@]}" --head --port=6379 &

deadline=$((SECONDS + 300))
until timeout 30 ray health-check --address="$address" &>/dev/null; do
    if ((SECONDS > deadline)); then
        echo "Error: the Ray head did not start on $head: see its messages above" >&2
        exit 1
    fi
    sleep 2
done

# Nodes join the run as they come up, and it goes on without one that is lost.
others=$((SLURM_JOB_NUM_NODES - 1))
if ((others > 0)); then
    "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" \
        --no-kill --kill-on-bad-exit=0 --wait=0 "${node[@]}" --address="$address" &
fi

ray-bpe train --address "$address" --workers "$((SLURM_JOB_NUM_NODES * SLURM_CPUS_ON_NODE))" "$@"
