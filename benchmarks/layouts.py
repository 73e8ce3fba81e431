"""How many conversions the networks that ship with onnx keep, and what blocked layouts cost the simulator's host."""

import time
from collections import Counter
from pathlib import Path

import onnx

import npulab

NETWORKS = Path(onnx.__file__).parent / "backend" / "test" / "data" / "light"
REPEATS = 7


def step_seconds(precision: str, disabled: str | tuple[()]) -> float:
    """The least processor time of a full-value step of ResNet-50, once its weights are in memory."""
    model = npulab.compile(NETWORKS / "light_resnet50.onnx", precision=precision, disable_passes=disabled)
    loaded, times = npulab.Runtime().load(model), []
    for _ in range(REPEATS):
        start = time.process_time()
        npulab.run(loaded)
        times.append(time.process_time() - start)
    return min(times)


def main() -> None:
    for path in sorted(NETWORKS.glob("*.onnx")):
        counts = Counter(conversion.op for conversion in npulab.compile(path, precision="fp16").conversions)
        print(f"{path.stem}: {counts['TransData']} TransData, {counts['Cast']} Cast")
    for precision in ("keep", "fp16"):
        blocked, plain = step_seconds(precision, ()), step_seconds(precision, "layouts")
        print(f"ResNet-50, {precision}: {blocked:.2f} s against {plain:.2f} s without layouts, {blocked / plain:.2f}x")


if __name__ == "__main__":
    main()
