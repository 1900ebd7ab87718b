"""Fills a folder with classes of JPEGs that cost as much to decode as ImageNet's: about 500x375 and 110 KB."""

# mypy: disable-error-code="import-not-found"

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

CLASSES = 8
SIZES = {(500, 375): 0.42, (500, 333): 0.22, (375, 500): 0.12, (333, 500): 0.06, (320, 240): 0.12, (800, 600): 0.06}
FIELD = 1024


def natural_field(noise: Any) -> Any:
    """RGB noise about 0 whose amplitude falls as 1 / frequency, as in photographs, and whose colour is smoother."""
    frequency = np.hypot(np.fft.fftfreq(FIELD)[:, None], np.fft.rfftfreq(FIELD)).clip(4 / FIELD)
    planes = []
    for power, deviation in ((1.0, 48), (1.3, 16), (1.3, 16)):
        plane = np.fft.irfft2(np.fft.rfft2(noise.normal(size=(FIELD, FIELD))) / frequency**power)
        planes.append(deviation * plane / plane.std())
    luma, blue, red = planes
    return np.dstack([luma + 1.402 * red, luma - 0.344 * blue - 0.714 * red, luma + 1.772 * blue]).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("count", type=int)
    args = parser.parse_args()

    noise = np.random.default_rng(0)
    field = natural_field(noise)
    for number in range(args.count):
        size = noise.choice(list(SIZES), p=list(SIZES.values()))
        width, height = size if noise.random() < 0.7 else (size * noise.uniform(0.8, 1.2, 2)).astype(int)
        left, top = noise.integers(FIELD - width), noise.integers(FIELD - height)
        pixels = field[top : top + height, left : left + width] * np.float32(noise.uniform(0.5, 1.3)) + 120
        path = args.folder / f"class{number % CLASSES}" / f"{number}.JPEG"
        path.parent.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
        image.save(path, quality=int(noise.integers(82, 92)), subsampling=("4:4:4", "4:2:0")[number % 3 == 0])


if __name__ == "__main__":
    main()
