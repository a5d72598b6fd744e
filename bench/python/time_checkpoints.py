"""Times opening, loading and saving against safetensors with PyTorch, on the CPU, with the files in the page cache.

PYTHONPATH=tests/pytorch AFFINE_LIBRARY=build/default/libaffine.so python bench/python/time_checkpoints.py

The arguments load, save and open select some of the benchmarks.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from binding import Context, get_parameters
from safetensors import safe_open
from safetensors.torch import save_file
from timing import compare_timings

SHAPES = [(64, 64), (1536, 384), (3072, 768), (14336, 4096)]
F32, BF16 = torch.float32, torch.bfloat16
LOADS = {
    "bf16 unconverted": (BF16, BF16, False),
    "bf16 to f32": (BF16, F32, False),
    "f32 to bf16": (F32, BF16, False),
    "f32 transposed": (F32, F32, True),
    "f32 to bf16 transposed": (F32, BF16, True),
}


def time_load(context: Context, path: Path, shape: tuple[int, int], case: str) -> None:
    stored_dtype, dtype, transposed = LOADS[case]
    weight = torch.randn(shape, dtype=stored_dtype)
    save_file({"weight": weight, "bias": torch.randn(shape[transposed], dtype=stored_dtype)}, path)

    def run_affine() -> None:
        with context.scope():
            context.load_layer(context.open_checkpoint(path), "", dtype=dtype, transposed=transposed)

    def run_peer() -> torch.Tensor:
        with safe_open(path, "pt") as file:
            mapped: torch.Tensor = file.get_tensor("weight")
            file.get_tensor("bias").to(dtype, copy=True)
            return (mapped.T if transposed else mapped).to(dtype, copy=True, memory_format=torch.contiguous_format)

    with context.scope():
        layer = context.load_layer(context.open_checkpoint(path), "", dtype=dtype, transposed=transposed)
        assert torch.equal(context.download(get_parameters(layer)[0]), run_peer())
    compare_timings(f"load {list(shape)} {case}", run_affine, run_peer)


def time_save(context: Context, path: Path, shape: tuple[int, int]) -> None:
    with context.scope():
        layer = context.create_layer(in_features=shape[1], out_features=shape[0], dtype=BF16)
        state = dict(zip(("weight", "bias"), map(context.download, get_parameters(layer)), strict=True))
        runs = (lambda: context.save_checkpoint(path, {"": layer})), (lambda: save_file(state, path))
        compare_timings(f"save {list(shape)} bf16, new file", *runs, setup=lambda: path.unlink(missing_ok=True))
        compare_timings(f"save {list(shape)} bf16, existing file", *runs)


def write_model(directory: Path, tensor_count: int) -> None:
    """Writes a model with DeepSeek-V3's key and shard structure and one-element tensors."""
    keys = [f"model.layers.{i // 768}.mlp.experts.{i // 3 % 256}.proj_{i % 3}.weight" for i in range(tensor_count)]
    weight_map = {key: f"model-{i // 564:05}.safetensors" for i, key in enumerate(keys)}
    for start in range(0, tensor_count, 564):
        shard = sorted(keys[start : start + 564])
        entries = {key: {"dtype": "U8", "shape": [1, 1], "data_offsets": [i, i + 1]} for i, key in enumerate(shard)}
        header = json.dumps(entries, separators=(",", ":")).encode()
        (directory / weight_map[keys[start]]).write_bytes(
            len(header).to_bytes(8, "little") + header + bytes(len(shard))
        )
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}, indent=2))


def time_open(context: Context, directory: Path, tensor_count: int) -> None:
    write_model(directory, tensor_count)

    def run_affine() -> None:
        with context.scope():
            context.open_checkpoint(directory)

    def run_peer() -> None:
        weight_map = json.loads((directory / "model.safetensors.index.json").read_text())["weight_map"]
        for name in set(weight_map.values()):
            safe_open(directory / name, "pt")

    compare_timings(f"open {tensor_count} tensors in {-(-tensor_count // 564)} shards", run_affine, run_peer)


def main() -> None:
    benchmarks = sys.argv[1:] or ["load", "save", "open"]
    with Context("cpu", threads=torch.get_num_threads()) as context, tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "layer.safetensors"
        for shape in SHAPES:
            for case in LOADS if "load" in benchmarks else []:
                time_load(context, path, shape, case)
            if "save" in benchmarks:
                time_save(context, path, shape)
        for tensor_count in (92_000, 920_000) if "open" in benchmarks else ():
            time_open(context, Path(directory), tensor_count)


if __name__ == "__main__":
    main()
