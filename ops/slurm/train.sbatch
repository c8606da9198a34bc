#!/usr/bin/env bash
# sbatch ops/slurm/train.sbatch CONFIG RUN_DIR [key=value ...]
# One task is the learner, and each other a worker. RUN_DIR is on a shared disk. A job that is requeued resumes.
#SBATCH --job-name=asyncrl
#SBATCH --ntasks=4
#SBATCH --gpus-per-task=1
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

config=$1 run_dir=$2
shift 2
# Unlike head, sed reads to the end, so no SIGPIPE ends scontrol and with it the job.
host=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000))
# With --mem=0 the steps share the job's memory. Otherwise the first could take all of it, and the others would wait.
step=(srun --exact --nodes=1 --ntasks=1 --mem=0 --gpus-per-task=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")

[[ -e $run_dir/learner.key ]] || asyncrl keygen "$run_dir"
"${step[@]}" --nodelist="$host" asyncrl learner "$config" "$@" run_dir="$run_dir" \
  learner.listen="tcp://0.0.0.0:$port" learner.metrics_host=0.0.0.0 learner.metrics_port=$((port - 10000)) &
learner=$!
sleep 5  # so that the learner has its place on that node before the workers take theirs
work() {
  for _ in 1 2 3 4 5; do
    "${step[@]}" asyncrl rollout --learner="tcp://$host:$port" --key="$run_dir/worker.key" \
      rollout.metrics_host=0.0.0.0 && return
    sleep 30
  done
  scancel "$SLURM_JOB_ID"  # the learner saves, and the GPUs are given back
}
for _ in $(seq 2 "$SLURM_NTASKS"); do
  work &
done
wait "$learner"
