#!/bin/bash
# GPT pretraining on SageMaker HyperPod, in any PRECISION or with SDC_RECIPE=own. See docs/cluster.md.
#   CHECKPOINT_DIR=... sbatch [OPTIONS] gpt_hyperpod.sbatch [MEGATRON ARGUMENTS]
#SBATCH --job-name=gpt-hyperpod
#SBATCH --nodes=3
#SBATCH --gpus-per-node=8
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -euo pipefail

# Slurm runs a copy of this file. It knows the original's path, and shows the arguments after it.
original=${BASH_SOURCE[0]}
[[ -f $(dirname "$original")/core.sh ]] || original=$(scontrol show job "$SLURM_JOB_ID" | sed -n '0,/^ *Command=/s///p')
core=${SDC_SCRIPTS:-$(dirname "${original%" $*"}")}/core.sh
[[ -f $core ]] || { echo "error: there is no ${core@Q}; set SDC_SCRIPTS to the folder of core.sh" >&2; exit 2; }
# shellcheck source=launch_scripts/core.sh
source "$core"

# HyperPod repeats the step after a fault that its own checks find. The supervisor acts on silent ones.
srun_options=(--auto-resume=1)
train_under_slurm "$@"
