"""Times a backbone's forward and backward pass with and without Winograd's algorithm, in CPU seconds on one thread.

python -m benchmarks.winograd
"""

import sys
import time
from unittest.mock import patch

import torch

from auxbench.model.nn import convolution
from auxbench.report.tables import format_table
from auxbench.runtime.registry import BACKBONES

# Backbone, width, image size and batch size: those of the `quick`, `long` and `paper` presets.
CASES = (("resnet-lite", 0.4, 32, 256), ("resnet-lite", 1.0, 32, 256), ("resnet12", 1.0, 32, 64))
REPEAT_COUNT = 4


def time_step(backbone, images, min_channels):
    with patch.object(convolution, "MIN_CHANNELS", min_channels):
        start_time = time.process_time()
        backbone(images).sum().backward()
        return time.process_time() - start_time


def main():
    torch.set_num_threads(1)
    rows = []
    for name, width, image_size, batch_size in CASES:
        backbone = BACKBONES.load(name)(image_size, width).to(memory_format=torch.channels_last)
        images = torch.randn(batch_size, 3, image_size, image_size).to(memory_format=torch.channels_last)
        timings = [
            [time_step(backbone, images, min_channels) for min_channels in (convolution.MIN_CHANNELS, sys.maxsize)]
            for _ in range(REPEAT_COUNT)
        ]
        winograd_seconds, torch_seconds = map(min, zip(*timings, strict=True))
        rows.append(
            {
                "backbone": f"{name}, width {width}, batch {batch_size}",
                "Winograd": f"{winograd_seconds:.2f} s",
                "torch": f"{torch_seconds:.2f} s",
                "speed-up": f"{torch_seconds / winograd_seconds:.2f}x",
            }
        )
    print(format_table(rows))


if __name__ == "__main__":
    main()
