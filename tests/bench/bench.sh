#!/usr/bin/env bash
# bench.sh AFFINE-BENCH SCENARIO: uses the benchmark as a user would. Exits with 77 if a requirement is missing.
# shellcheck source=tests/bench/common.sh
source "$(dirname "$0")/common.sh"

all_case_kinds=("2x9x3" "4x64x48,bf16,relu,residual" "9x30x20,nobias,gelu" "5x16x8,f16,silu,gated,groups=3,backward"
    "7x20x30,f64,tanh,groups=2" "9x16x32x8,f16,relu" "8x20x12x10,relu,train")

# Three layers of two shapes, and an embedding table. One name is hostile to a terminal, to XML and to matplotlib.
write_checkpoint() {
    # shellcheck disable=SC2016
    local name='\u001b[2J<a>&$\\x$' header offset=0 entry
    for entry in "$name.weight 3,4 48" "$name.bias 3 12" "b.weight 2,3 24" "c.weight 2,3 24" "embed.weight 5,2 40"; do
        read -r key shape bytes <<<"$entry"
        header+="${header:+,}\"$key\":{\"dtype\":\"F32\",\"shape\":[$shape],"
        header+="\"data_offsets\":[$offset,$((offset += bytes))]}"
    done
    printf '\0\4\0\0\0\0\0\0%-1024s' "{$header}" >model.safetensors
    printf "%${offset}s" '' | tr ' ' '?' >>model.safetensors
}

test_cases() {
    assert_exit_status 0 --device cpu --quick --json results.json "${all_case_kinds[@]}"
    assert_match_count 14 '^  (affine|tuned) +[0-9.]+ .* cpu\.'
    assert_match_count 1 'tuned +against affine .* over 7'
    assert_match_count 1 '"trials":\[\{"problem":"2 x 9 -> 3 f32' results.json
    assert_exit_status 0 --threads 1 --rounds 2 --contenders affine --cache cold --with f16 1x1024x1024 cpu-tiny
    assert_match_count 1 '1x1024x1024,f16; cold'
    assert_match_count 1 '2x9x3,f16; warm'
    assert_exit_status 0 --device cpu --quick --contenders affine --with frozen 4x64x48,bf16,silu,gated 9x16x32x8,relu
    assert_match_count 2 ',frozen; '
    assert_exit_status 0 --list
    assert_match_count 1 '^gpu-chains: '
}

quantized_cases=("3x128x24,bf16,int4" "3x40x24,bf16,int8,relu,nobias" "3x40x24,f16,fp8,silu,gated" "2x64x16,q8_0,residual"
    "2x64x16,q4_0,silu,gated" "2x32x8,q5_0,f16" "2x256x16,q4_k,relu" "2x256x8,q5_k,nobias" "2x256x8,q6_k,bf16")

test_quantized() {
    local -x TMPDIR=$PWD/temporary
    mkdir "$TMPDIR"
    assert_exit_status 0 --device cpu --quick --contenders affine "${quantized_cases[@]}"
    assert_match_count ${#quantized_cases[@]} '^  affine +[0-9.]+ .* cpu\.'
    assert_exit_status 0 --device cpu --quick --contenders affine --with quantize_activations "${quantized_cases[@]}"
    assert_exit_status 0 --device cpu --quick --contenders affine,custom 9x16x8,experts=4,repeat=2 2x8x8,batch_invariant
    assert_match_count 1 'against custom .* in all [0-9]+ us against [0-9]+'
    assert_exit_status 2 1x100x8,q4_k
    assert_match_count 1 'q4_k needs IN to be a multiple of 256'
    rmdir "$TMPDIR" # fails if a checkpoint is left
}

# ggml reads the same file with its own code, so this also checks affine's reader.
test_ggml() {
    [[ -x $bench-ggml ]] || exit 77
    assert_exit_status 0 --device cpu --quick --contenders ggml "${quantized_cases[@]}" 5x16x8,bf16,relu
    assert_match_count 7 '^  ggml +[0-9.]+ .* mul_mat'
}

require_gpu() {
    "$bench" --device cuda --quick --contenders affine 1x1x1 &>out || ! grep 'cannot use the GPU' out || exit 77
    assert_match_count 1 '^  affine +[0-9.]+ '
}

test_gpu() {
    require_gpu
    assert_exit_status 0 --device cuda --quick --contenders affine,custom "${all_case_kinds[@]}"
    assert_match_count 14 '^  (affine|custom) +[0-9.]+ .* (cuda\.|cublaslt)'
}

# The driver verifies each result, so a line with a time is a correct result.
test_cublaslt() {
    require_gpu
    local forward=(3x16x24 "1x16x2056,bf16,gelu" "3x9x7,f16,silu,residual" "3x16x24,bf16,residual" "3x8x7,groups=3"
        "3x16x16,f16,silu,gated,groups=2" "3x8x5,f64,gated,nobias" "3x16x16,f16,relu,residual"
        "5x8x16x8x8,f16,gelu,gated")
    local backward=("5x16x8,nobias,backward" "300x8x16,bf16,backward" "70x3x33,relu,backward,groups=2"
        "9x8x8,silu,gated,backward" "1x8x40,f64,gated,backward")
    for activation in relu sigmoid tanh gelu gelu_tanh silu; do
        forward+=("4x16x8,$activation") backward+=("4x16x8,$activation,backward")
    done
    assert_exit_status 0 --device cuda --quick --contenders cublaslt "${forward[@]}" "${backward[@]}" 4x8x8x8,train
    assert_match_count $((${#forward[@]} + ${#backward[@]})) '^  cublaslt +[0-9.]+ .* algorithm [0-9]'
    assert_match_count 1 'cublaslt +skipped: .* pytorch'
    assert_exit_status 0 --device cuda --quick --contenders affine,cublaslt 2x16x8,relu,interleaved,frozen
    assert_match_count 1 '2x16x8,f32,relu,frozen,interleaved; '
    assert_match_count 1 'against cublaslt +plain .* graph .* host '
}

# A default contender that cannot be loaded is skipped, and one that was asked for fails the run.
test_missing_library() {
    cp "$bench" .
    bench=$PWD/${bench##*/}
    printf '#!/bin/sh\nexit 127\n' >"$bench-mkl" && chmod +x "$bench-mkl"
    assert_exit_status 0 --device cpu --quick 2x9x3
    assert_match_count 1 'skipping mkl: .* cannot be loaded'
    assert_match_count 2 '^  (affine|tuned) +[0-9.]+ '
    assert_exit_status 1 --device cpu --quick --contenders affine,mkl 2x9x3
}

# Mock contenders that report success without computing, crash, or hang.
test_faults() {
    cp "$bench" .
    bench=$PWD/${bench##*/}
    cat >"$bench-mock" <<'END'
#!/usr/bin/env bash
read -r <&3 && echo '{"version": "mock"}' >&3
while read -r <&3; do
    [[ $1 != dies ]] || kill -KILL $$
    [[ $1 == hangs ]] || echo '{"kernel": "mock", "seconds": 1e-9}' >&3
done
END
    chmod +x "$bench-mock"
    assert_exit_status 1 --device cpu --quick --threads 1 --timeout 3 \
        --contenders mock:idle,mock:dies,mock:hangs,affine 2x9x3 3x9x3 cpu-tiny
    assert_match_count 3 'mock:idle +FAILED: "wrong result'
    assert_match_count 3 'mock:dies +FAILED: "its process died'
    assert_match_count 2 'mock:hangs +FAILED: "no reply in 3 seconds'
    assert_match_count 1 'mock:hangs +FAILED: "skipped for'
    assert_match_count 3 '^  affine +[0-9.]+ '
}

test_checkpoint() {
    write_checkpoint
    assert_exit_status 0 --device cpu --quick --contenders affine --checkpoint model.safetensors --rows 1,5 \
        --json results.json
    assert_match_count 4 '^\[./4\] checkpoint'
    assert_match_count 2 'x3x2,f32,nobias; .* 2 like "b"'
    assert_match_count 2 'x4x3,f32; .* 1 like "\\u001B\[2J<a>'
    assert_match_count 0 $'\e'
    assert_match_count 1 '"layers":\["b","c"\]' results.json
    assert_exit_status 1 --device cpu --quick --contenders affine --checkpoint model.safetensors --rows 2 --transposed
    assert_match_count 1 'FAILED'
    assert_match_count 1 '^  affine +[0-9.]+ '
    assert_match_count 0 $'\e'
}

test_usage_errors() {
    for argument in 2x9 0x9x3 2x9x3x 2x9x3,fp6 2x9x3,fp8,backward 2x9x3,fp8,experts=2 2x9x3,groups=0 2x9x3x4,backward 2x9x3x4,residual 2x9x3,frozen,train \
        2x9999999999x3 \
        2000000000x2000000000x2 no-suite --rounds=0 --device=tpu --contenders=nobody; do
        assert_exit_status 2 --device cpu "$argument"
        assert_match_count 1 '^affine-bench: '
    done
    assert_exit_status 1 --checkpoint absent.safetensors
    assert_exit_status 1 --device cpu --json no/such/directory.json 2x9x3
    assert_match_count 0 '^\[1/1\]'
    assert_exit_status 1 --device cpu --contenders affine:no.such 2x9x3
    assert_match_count 1 'no kernel is named'
    assert_exit_status 1 --device cpu --contenders affine 500000x500000x1
    assert_match_count 1 'over half of the machine'
}

test_pytorch() {
    python3 -c 'import torch' || exit 77
    assert_exit_status 0 --device cpu --quick --threads 1 --contenders affine --pytorch "${all_case_kinds[@]}"
    assert_match_count 7 '^  pytorch +[0-9.]+ .* eager'
    assert_exit_status 0 --device cpu --quick --threads 1 --contenders pytorch,pytorch:quantized --with bf16 \
        3x256x32,int4 3x64x16,int8,relu 9x16x8,nobias,experts=4
    assert_match_count 3 '^  pytorch +[0-9.]+ .* eager'
    assert_match_count 2 '^  pytorch:quantized +[0-9.]+ '
}

test_plot() {
    python3 -c 'import matplotlib' || exit 77
    write_checkpoint
    assert_exit_status 0 --device cpu --quick --contenders affine,reference --checkpoint model.safetensors --rows 1 \
        --json results.json
    "$bench-plot" results.json plot.svg
    python3 -c 'import xml.dom.minidom; xml.dom.minidom.parse("plot.svg")'
    assert_match_count 1 '\[2J&lt;a&gt;&amp;' plot.svg
    bench=$bench-plot assert_exit_status 1 model.safetensors plot.svg
    assert_match_count 1 '^cannot plot'
    "$bench-plot" "$source_root/tests/released/0.1.0/bench.json" released.svg
    assert_match_count 1 '16x8x8x4,f32,train' released.svg
}

"test_$2"
