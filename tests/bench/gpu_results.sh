#!/usr/bin/env bash
# gpu_results.sh AFFINE-BENCH SCENARIO [SIMULATOR]: tests gpu-check's results file and what is made from it. Exits with
# 77 if something that the scenario requires is missing.
# shellcheck source=tests/bench/common.sh
source "$(dirname "$0")/common.sh"

affine_bench=$bench
grid=${bench%/*}/affine-grid
script=$source_root/bench/gpu_results.py
export PYTHONDONTWRITEBYTECODE=1

# write_grid RECORD...: a results file with an H100's properties.
write_grid() {
    local IFS=,
    local records="$*"
    cat >results.json <<END
{"affine_gpu_results": 1, "grid": [$records], "properties": {"processor_count": 132, "architecture": 90,
 "compute_capability": 90, "features": 1, "shared_memory_bytes": 232448, "l2_bytes": 52428800}}
END
}

# format_record CASE OUTPUT KERNELS
format_record() { printf '{"case": "%s", "output": "%s", "kernels": {%s}}' "$@"; }

# In f64 the heuristics select cuda.skinny for one row, and cuBLASLt and then cuda.general for many. The times are
# synthetic, on either side of each limit.
test_replay() {
    bench=$grid
    write_grid "$(format_record 2048x512x512,f64 y '"cublaslt": [109], "cuda.general": [100, 50, 1]')" \
        "$(format_record 1x768x768,f64 y '"cuda.skinny": [100], "cublaslt": [98]')" \
        "$(format_record 2048x512x512,f64,backward grad_weight '"cublaslt": null, "cuda.general": [100]')"
    assert_exit_status 0 --replay results.json
    assert_match_count 1 'fail on 0 of 3 problems'

    write_grid "$(format_record 2048x512x512,f64 y '"cublaslt": [111], "cuda.general": [100]')" \
        "$(format_record 1x768x768,f64 y '"cuda.skinny": [100], "cublaslt": [96]')" \
        "$(format_record 1x512x512,f64 y '"cuda.skinny": [100]')" \
        "$(format_record 2048x512x512,f64,backward grad_x '"cuda.general": [100]')"
    assert_exit_status 1 --replay results.json
    assert_match_count 1 '^2048x512x512,f64 y: cublaslt takes 111.00 us, and cuda.general 100.00 us'
    assert_match_count 1 '^1x768x768,f64 y: cuda.skinny takes 100.00 us, and cublaslt 96.00 us'
    assert_match_count 1 '^2048x512x512,f64,backward grad_x: cublaslt is selected, but has no recorded time'
    assert_match_count 1 'fail on 3 of 4 problems'
}

# assert_replay_error PATTERN
assert_replay_error() {
    assert_exit_status 1 --replay results.json
    assert_match_count 1 "cannot replay results.json: .*$1"
}

test_replay_invalid_files() {
    bench=$grid
    assert_replay_error 'No such file'
    write_grid
    assert_replay_error '"grid" is missing or empty'
    write_grid "$(format_record 1x8x8 grad_x '')"
    assert_replay_error 'has no GEMM with the output "grad_x"'
    sed -i 's/"l2_bytes"/"l3_bytes"/' results.json
    assert_replay_error 'no integer "l2_bytes"'
    sed -i 's/results": 1/results": 2/' results.json
    assert_replay_error '"affine_gpu_results" is not 1'
}

test_recorded_heuristics() {
    local files=("$source_root"/bench/results/*.json)
    [[ -f ${files[0]} ]] || { echo "bench/results/ has no recorded GPU" && exit 77; }
    "$grid" --replay "${files[@]}"
}

test_manual_is_current() {
    command -v python3 || exit 77
    "$script" check "$bench"
}

# write_bench_run FILE AFFINE_MICROSECONDS: two cases of gpu-f32, and one in which affine failed.
write_bench_run() {
    cat >"$1" <<END
{"affine_bench": 1, "machine": "mock", "quick": false, "contenders": {"affine": "affine 1", "cublaslt": "cuBLASLt 2"},
 "cases": [
  {"suite": "gpu-f32", "case": "A", "results": {"cublaslt": {"graph": {"microseconds": 80}},
   "affine": {"kernel": "k", "graph": {"microseconds": $2}, "roofline": 0.5}}},
  {"suite": "gpu-f32", "case": "B", "results": {"cublaslt": {"graph": {"microseconds": 1000}},
   "affine": {"kernel": "k", "graph": {"microseconds": 2000}}}},
  {"suite": "gpu-chains", "case": "C", "results": {"cublaslt": {"graph": {"microseconds": 5}},
   "affine": {"failed": "wrong result"}}}]}
END
}

# shellcheck disable=SC2016
test_publish() {
    python3 -c 'import matplotlib' || exit 77
    bench=$script
    mkdir bench docs && cp "$source_root/docs/performance.md" docs
    echo '{"gpu": "Mock GPU", "driver": "1", "date": "2030-01-01"}' >machine.jsonl
    write_bench_run first.json 40
    assert_exit_status 0 merge results.json machine.jsonl first.json
    assert_exit_status 0 --root . publish "$affine_bench" results.json
    assert_match_count 1 '^\| `gpu-f32` .* 3x cublaslt \| 2 of 2 \| 1.00x \| 0.50x \|$' docs/performance.md
    assert_match_count 1 '`B` .* \| 2,000 \| 1,000 \| 0.50x \|' docs/performance.md
    assert_match_count 1 '`C` .* \| failed \| 5.00 \|' docs/performance.md
    assert_match_count 1 IHDR docs/gpu.png
    assert_exit_status 0 --root . check "$affine_bench"

    write_bench_run second.json 10
    assert_exit_status 0 merge bench/results/mock-gpu.json bench/results/mock-gpu.json second.json
    assert_exit_status 1 --root . check "$affine_bench"
    assert_match_count 1 'out of date'
    assert_exit_status 0 --root . publish "$affine_bench"
    assert_match_count 1 '`A` .* \| 10.00 \| 80.00 \| 8.00x \| 50% \|' docs/performance.md
    assert_match_count 1 '2 of 2 \| 2.00x \| 0.50x' docs/performance.md

    echo '{"gpu": "Other GPU"}' >machine.jsonl
    assert_exit_status 1 merge results.json results.json machine.jsonl
    assert_match_count 1 'from two GPUs'
}

test_gpu_check() {
    local simulator=$1 build=${bench%/bin/*}
    bench=$source_root/scripts/gpu-check
    assert_exit_status 2 --stages tests,unknown
    assert_exit_status 0 --simulator "$simulator" --build "$build" report
    assert_match_count 1 '^ok +cuda.skinny$' report/report.txt
    assert_match_count 3 'ReLU epilogue loses NaN in [0-9]+ of [1-9]' <(sed -n '/^== summary/,$p' report/report.txt)
    assert_match_count 7 '^\{"suite":"cases".*"affine":.*"graph".*"cublaslt":.*"graph"' report/results.json
    assert_match_count 2 '^\{"case":.*"cuda.general":\[.*"cublaslt":\[' report/results.json
    assert_match_count 1 'fail on [0-2] of 2 problems' report/heuristics.txt
    bench=$script
    assert_exit_status 1 --root . publish "$affine_bench" report/results.json
    assert_match_count 1 'not from a run of gpu-check on hardware'
}

"test_$2" "${@:3}"
