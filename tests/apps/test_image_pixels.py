"""What the model sees of an image file. tests/fixtures/images/make_fixtures.py describes the files."""

import math
import random
import statistics
import struct
import unittest
from collections import defaultdict
from pathlib import Path

from image_support import IMAGES, ImageTest, png
from support import Tensor, column, read_safetensors, weights, write_safetensors, write_samples

ODD = sorted((IMAGES / "odd").iterdir())
TWINS = [IMAGES / "clean" / f"{path.stem}.png" for path in ODD]
# Decoders may round these differently, and the last have more bits than their twins.
INEXACT = ("jpeg-", "webp-lossy", "webp-alpha", "webp-exif", "bmp-16-bit", "png-16-bit")


class PixelTest(ImageTest):
    def write_probe(self, shape, classes, settings="{}"):
        layers = f"[{{type: flatten}}, {{name: fc, type: linear, out: {classes}, bias: false}}]"
        self.write("probe.yaml", f"input: {shape}\nlayers: {layers}\ndata: {settings}\n")

    def seen(self, files, shape, settings="{}"):
        """The model's input for each file, less that for a black image.

        Each image is a class. From zero weights, one step on all n at a rate of n leaves in a class's weights its
        image less the mean image.
        """
        data, count, size = f"data{self.runs}", len(files) + 1, math.prod(shape)
        self.put(f"{data}/000/black.png", png(1, 1, [[0, 0, 0]]))
        for number, file in enumerate(files, 1):
            self.put(f"{data}/{number:03}/{file.name}", file.read_bytes())
        self.write_probe(shape, count, settings)
        write_safetensors(self.folder / "zeros", {"fc.weight": Tensor([count, size], [0] * count * size)})
        run = self.train("--weights", "zeros", "--lr", count, "--batch", count, model="probe.yaml", data=data)
        values = weights(run)["fc.weight"].values
        return [[values[row * size + i] - values[i] for i in range(size)] for row in range(1, count)]

    def assert_within_a_level(self, actual, expected):
        errors = [abs(left - right) for left, right in zip(actual, expected, strict=True)]
        self.assertLessEqual(statistics.fmean(errors), 1 / 255)

    def test_channels_are_red_green_blue_and_rows_go_down(self):
        file = self.put("image.png", png(2, 2, [[255, 0, 51, 0, 102, 0], [0, 0, 153, 204, 0, 0]]))
        self.assert_close(self.seen([file], [3, 2, 2])[0], [1, 0, 0, 0.8, 0, 0.4, 0, 0, 0.2, 0, 0.6, 0])

    def test_levels_keep_all_their_bits_and_count_up_to_the_largest_that_a_file_states(self):
        levels = struct.pack(">2H", 1000, 1100)
        files = [
            self.put("a.png", png(2, 1, [levels], bits=16, kind=0)),
            self.put("b.pgm", b"P5 2 1 65535\n" + levels),
            self.put("c.pgm", b"P5 2 1 4095\n" + levels),
            self.put("d.pgm", b"P2 2 1 15\n3 15"),
        ]
        expected = [[1000 / most, 1100 / most] for most in (65535, 65535, 4095)] + [[0.2, 1]]
        for pixels, right in zip(self.seen(files, [1, 1, 2]), expected, strict=True):
            self.assert_close(pixels, right)

    def test_a_picture_that_is_only_alpha_lies_on_white_or_on_black(self):
        files = [self.put(f"{ink}.png", png(2, 1, [[ink, 51, ink, 255]], kind=4)) for ink in (0, 255)]
        dark, light = self.seen(files, [1, 1, 2])
        self.assert_close(dark + light, [0.8, 0, 0.2, 1])

    def test_nearly_black_and_alpha_only_pictures_get_a_warning(self):
        for words, content in (
            ("12 of its bits", png(1, 1, [struct.pack(">H", 1000)], bits=16, kind=0)),
            ("alpha channel", png(2, 1, [[0, 51, 0, 255]], kind=4)),
        ):
            for name in ("a", "b"):
                self.put(f"data/{name}/odd.png", content)
            self.assertEqual(self.warnings_of_training("rgb.yaml", "--data", "data").count(words), 1)

    def test_images_are_normalised_as_tensors_would_be(self):
        mean, std, colour = [0.5, 0.25, 0], [0.5, 0.25, 2], [255, 51, 102]
        self.put("data/a/image.png", png(1, 1, [colour]))
        self.put("data/b/image.png", png(1, 1, [[0, 0, 0]]))
        samples = [[(pixel[c] / 255 - mean[c]) / std[c] for c in range(3)] for pixel in (colour, [0, 0, 0])]
        write_samples(self.folder / "tensors", [3, 1, 1], samples, [0, 1])
        self.write_probe([3, 1, 1], 2, f"{{mean: {mean}, std: {std}}}")
        images, tensors = (self.train("--lr", 1, model="probe.yaml", data=data) for data in ("data", "tensors"))
        self.assert_close(weights(images)["fc.weight"].values, weights(tensors)["fc.weight"].values)

    def test_every_oddity_trains_on_the_pixels_of_its_twin(self):
        seen = self.seen(ODD + TWINS, [3, 35, 33])
        for file, odd, twin in zip(ODD, seen[: len(ODD)], seen[len(ODD) :], strict=True):
            with self.subTest(file.name):
                self.assertGreater(max(twin) - min(twin), 0.1)
                self.assert_within_a_level(odd, twin)
                if not file.name.startswith(INEXACT):
                    self.assertLess(math.dist(odd, twin), 1e-3)

    def test_every_oddity_gets_the_predictions_of_its_twin(self):
        size, noise = 3 * 20 * 20, random.Random(0)
        self.write_probe([3, 20, 20], 5, "{mean: 0.45, std: 0.25, resize: 22}")
        values = [noise.gauss(0, size**-0.5) for _ in range(5 * size)]
        write_safetensors(self.folder / "random", {"fc.weight": Tensor([5, size], values)})
        found = {}
        for line in self.predict("random", IMAGES / "odd", IMAGES / "clean", model="probe.yaml"):
            file = Path(line["file"])
            by_index = sorted(line["top"], key=lambda guess: guess["index"])
            found[file.parent.name, file.stem] = [guess["probability"] for guess in by_index]
        self.assertEqual(len(found), 2 * len(ODD))
        for file in ODD:
            with self.subTest(file.name):
                tolerance = 0.01 if file.name.startswith(INEXACT) else 1e-5
                self.assert_close(found["odd", file.stem], found["clean", file.stem], tolerance)

    def test_random_crops_of_an_oddity_are_those_of_its_twin(self):
        self.write_probe([3, 35, 33], 2, "{augment: [random_resized_crop, flip]}")
        losses = []
        for data, files in (("odd", ODD), ("clean", TWINS)):
            for number, file in enumerate(files):
                self.put(f"{data}/{number % 2}/{number:03}{file.suffix}", file.read_bytes())
            flags = ["--batch", 1, "--lr", 0, "--no-shuffle", "--set", "init=kaiming"]
            losses.append(column(self.train(*flags, model="probe.yaml", data=data, devices=1), "loss"))
        self.assert_close(*losses, 0.02)

    def test_resizing_and_cropping_follow_torchvision(self):
        cases = defaultdict(dict)
        for key, tensor in read_safetensors(IMAGES / "photos" / "expected.safetensors").items():
            name, resize, _ = key.split("|")
            cases[int(resize.removeprefix("resize=")), *tensor.shape][name] = tensor.values
        for (resize, *shape), expected in cases.items():
            files = [IMAGES / "photos" / name for name in expected]
            seen = self.seen(files, shape, f"{{resize: {resize}}}" if resize else "{}")
            for name, pixels in zip(expected, seen, strict=True):
                with self.subTest(name=name, resize=resize):
                    self.assert_within_a_level(pixels, expected[name])

    def test_the_imagenet_models_have_the_preprocessing_of_torchvision(self):
        for model in ("alexnet", "vgg11", "vgg13", "vgg16", "vgg19"):
            text = self.soybean("show", model, "--yaml").stdout
            for part in ("[0.485, 0.456, 0.406]", "[0.229, 0.224, 0.225]", "resize: 256", "random_resized_crop, flip"):
                self.assertIn(part, text, model)


if __name__ == "__main__":
    unittest.main()
