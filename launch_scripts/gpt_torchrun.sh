#!/usr/bin/env -S bash
# GPT pretraining without Slurm, in any PRECISION. Run it on each node. docs/cluster.md lists the settings.
#   CHECKPOINT_DIR=... [NNODES=... NODE_RANK=... MASTER_ADDR=...] gpt_torchrun.sh [MEGATRON ARGUMENTS]
# The comment at the end of the next line lets it run even if this file has Windows line ends.
[[ $(<"$0") != *$'\r'* ]] || { echo "error: $0 has Windows line ends; run dos2unix on it" >&2; exit 2; } #
set -euo pipefail

core=${SDC_SCRIPTS:-$(dirname "$0")}/core.sh
[[ -f $core ]] || { echo "error: there is no ${core@Q}; set SDC_SCRIPTS to the folder of core.sh" >&2; exit 2; }
# shellcheck source=launch_scripts/core.sh
source "$core"

train_on_this_node "$@"
