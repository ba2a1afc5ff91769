#!/usr/bin/env bash
# usage: scripts/gpu_check.sh [-n RANKS] [flags for the benchmark]
#
# Tries tfglow on this host's GPUs, one rank on each: Horovod's build, doctor and its allreduces, --device,
# the golden cases, every permutation and coupling against the CPU, several ranks against one, clipping,
# overlap, float16 gradients, a skipped step, a profile, and the benchmark (by default, of the cifar10 preset).
# All steps run even if one fails. The report goes to a new logs/gpu-check-*.txt.
set -euo pipefail
# shellcheck source=scripts/lib.sh
source "$(dirname "$(readlink -f "$0")")/lib.sh"
case "${1:-}" in -h | --help) usage && exit ;; esac

ranks=$(visible_gpu_count)
device=gpu
((ranks)) || device=cpu
if [[ ${1:-} == -n ]]; then
    [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || fail "-n needs a number of ranks, not '${2:-}'"
    ranks=$2
    shift 2
fi
((ranks)) || fail "found no NVIDIA GPU" "Run this on a GPU host. To try the other steps on the CPU, pass -n 2."
(($#)) || set -- --preset cifar10 --global_batch $((64 * ranks))
if ! have tfglow; then
    "$root/scripts/setup.sh"
    use_venv
fi
cd "$root"
mkdir -p logs
report=$(mktemp "$root/logs/gpu-check-$(date +%F)-XXX.txt")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

sees_gpu() {
    nvidia-smi || true
    python -c '
import tensorflow as tf
from tfglow.cluster import cuda
gpus = tf.config.list_physical_devices("GPU")
print(f"TensorFlow {tf.__version__} sees {len(gpus)} GPUs")
if not gpus:
    raise SystemExit(1)
print(f"It may take {cuda.free_memory() / 2**30:.1f} GiB of the first")'
}

# train NAME RANKS FLAGS...: ten steps. TF32 is off: it would round far more than what is compared.
train() {
    NVIDIA_TF32_OVERRIDE=0 tfglow launch -n "$2" -- "${tiny_run[@]}" --device "$device" --flow_coupling 1 \
        --global_batch $((8 * ranks)) --max_steps 10 --sample_grid 2 --logdir "$work/$1" "${@:3}"
}

# same_losses TOLERANCE NAME NAME
same_losses() {
    python -c '
import json, sys, numpy
tolerance, work, *names = sys.argv[1:]
first, second = ([json.loads(line)["loss"] for line in open(f"{work}/{name}/metrics.jsonl")] for name in names)
print(f"{names[0]}: {first}\n{names[1]}: {second}")
sys.exit(not (len(first) == len(second) == 10 and numpy.allclose(first, second, rtol=float(tolerance))))
' "$1" "$work" "$2" "$3"
}

values_of() {
    python -c '
import dataclasses, sys
from tfglow.config.settings import Settings
print(*next(each.metadata["choices"] for each in dataclasses.fields(Settings) if each.name == sys.argv[1]))' "$1"
}

device_is_obeyed() {
    expect 0 '^device: CPU' train on-cpu 1 --device cpu &&
        CUDA_VISIBLE_DEVICES='' expect 2 'needs a GPU' train hidden 1 --device gpu &&
        expect 0 "^device: ${device^^}" train on-auto 1 --device auto
}

agrees_with_cpu() {
    local name=layers-$1-$2 flags=(--flow_permutation "$1" --flow_coupling "$2")
    train "$name" 1 "${flags[@]}" && train "$name-cpu" 1 "${flags[@]}" --device cpu &&
        same_losses 1e-3 "$name" "$name-cpu"
}

ranks_agree() {
    train alone 1 && train together "$ranks" && same_losses 1e-3 alone together
}

overlap_agrees() {
    local name=xla-$1-overlap flags=(--xla "$1" --deterministic --micro_batch 4)
    train "$name-0" "$ranks" "${flags[@]}" --overlap 0 && train "$name-1" "$ranks" "${flags[@]}" --overlap 1 &&
        same_losses 1e-5 "$name-0" "$name-1"
}

# A save compares the ranks' weights, bit for bit.
clipping_agrees() {
    train clipped "$ranks" --xla 1 --clip_norm 0.01 --width 128 --checkpoint_steps 1
}

compression_agrees() {
    train float16 "$ranks" --gradient_compression float16 && same_losses 1e-2 together float16
}

# The first step ruins the weights, so the next ones are skipped until the run gives up.
skips_a_step() {
    expect 4 'was skipped' train skipping "$ranks" --deterministic --lr 1e20 --epochs_warmup 0 --max_skipped_steps 3
}

verdicts=()
step() {
    local title=$1 verdict=pass
    shift
    { printf '\n== %s\n' "$title" && "$@"; } </dev/null 2>&1 | tee -a "$report" || verdict=FAIL
    verdicts+=("$verdict  $title")
}
step "TensorFlow sees a GPU" sees_gpu
step "Horovod has NCCL, with every symbol bound" scripts/check_horovod.sh --gpu
step "doctor, alone" tfglow doctor --device "$device"
step "--device" device_is_obeyed
step "the golden cases" python -m pytest -q tests/model/test_golden.py
permutations=$(values_of flow_permutation)
couplings=$(values_of flow_coupling)
for permutation in $permutations; do
    for coupling in $couplings; do
        step "--flow_permutation $permutation --flow_coupling $coupling agrees with the CPU" \
            agrees_with_cpu "$permutation" "$coupling"
    done
done
step "a step that is not finite is skipped, with --deterministic" skips_a_step
step "a profile" expect 0 '^profile: ' train profiled 1 --profile_steps 2
step "benchmark, 1 rank" tfglow bench --device "$device" "$@"
step "benchmark, 1 rank, with Triton's products in place of cuBLAS's" \
    env XLA_FLAGS=--xla_gpu_enable_triton_gemm=true tfglow bench --device "$device" "$@"
if ((ranks == 1)); then
    verdicts+=("skip  allreduce, overlap and float16 gradients, which need two GPUs")
else
    step "doctor, with grouped allreduces of float32 and float16" \
        tfglow launch -n "$ranks" -- doctor --device "$device"
    step "1 rank and $ranks agree" ranks_agree
    step "the ranks keep the same weights, with --clip_norm" clipping_agrees
    step "--overlap 0 and 1 agree, with --xla 0" overlap_agrees 0
    step "--overlap 0 and 1 agree, with --xla 1" overlap_agrees 1
    step "--gradient_compression float16 stays close" compression_agrees
    step "benchmark, $ranks ranks" tfglow launch -n "$ranks" -- bench --device "$device" "$@"
fi

printf '%s\n' "" "== summary" "${verdicts[@]}" | tee -a "$report"
say "the report is $report"
[[ ${verdicts[*]} != *FAIL* ]]
