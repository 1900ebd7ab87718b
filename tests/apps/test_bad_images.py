"""A bad image is an error that names it, or is skipped and counted under --skip-bad-images."""

import struct
import unittest

from image_support import IMAGES, ImageTest, png
from support import column, weights


def fixture(name):
    return (IMAGES / "odd" / name).read_bytes()


def patched(content, place, replacement):
    return content[:place] + replacement + content[place + len(replacement) :]


# The last bytes that are cut off hold pixels, so each header is whole.
WHOLE = ("jpeg-420.jpg", "jpeg-progressive.jpg", "png-rgba.png", "webp-lossy.webp", "bmp-24-bit.bmp", "bmp-rle8.bmp")
BAD = {
    "empty.jpg": b"",
    "empty.PNG": b"",
    "page.JPEG": b"<html>404 Not Found</html>",
    "page.webp": b"<html>404 Not Found</html>",
    "page.Bmp": b"<html>404 Not Found</html>",
    **{f"cut-{name}": fixture(name)[:-40] for name in WHOLE},
    "zeros.jpg": fixture("jpeg-420.jpg")[:-200] + bytes(4000),
    **{f"header-{name}": fixture(name)[:20] for name in WHOLE},
}


class BadImageTest(ImageTest):
    def setUp(self):
        super().setUp()
        self.write_colours("data/train", 2)
        self.write_colours("data/val", 1)

    def test_each_is_refused_before_the_run_starts(self):
        for name, content in BAD.items():
            with self.subTest(name):
                self.put(f"data/train/red/{name}", content)
                self.assert_rgb_refused([], f"red/{name}", "--skip-bad-images")
            (self.folder / "data/train/red" / name).unlink()

    def test_a_held_out_one_is_refused_too(self):
        start = self.train_rgb() / "model.safetensors"
        self.put("data/val/red/cut.jpg", BAD["cut-jpeg-420.jpg"])
        self.assert_rgb_refused([], "val/red/cut.jpg")
        self.assert_refused(["eval", "rgb.yaml", "--weights", start, "--data", "data"], "val/red/cut.jpg")
        self.assert_refused(["predict", "rgb.yaml", "--weights", start, "data/val/red/cut.jpg"], "val/red/cut.jpg")

    def test_a_link_to_nothing_is_named(self):
        (self.folder / "data/train/red/gone.jpg").symlink_to("absent.jpg")
        self.assert_rgb_refused([], "gone.jpg")

    def test_skipped_images_are_counted_and_leave_no_trace(self):
        flags = ["--epochs", 2, "--strategy", "data", "--skip-bad-images"]
        train = ["train", "rgb.yaml", "--data", "data", "--devices", "cpu:2", *flags]
        self.assertEqual(self.json(*train, "--out", "clean")["skipped_images"], 0)
        for name, content in BAD.items():
            self.put(f"data/train/green/{name}", content)
        self.put("data/val/blue/empty.png", b"")
        self.put("data/val/blue/notes.txt", b"not an image, so not a bad one")
        self.assertEqual(self.json(*train, "--out", "run")["skipped_images"], len(BAD) + 1)
        self.assertEqual(weights(self.folder / "run"), weights(self.folder / "clean"))
        self.assertEqual(column(self.folder / "run", "val_samples"), [3, 3])
        report = self.evaluate("run/model.safetensors", "--skip-bad-images", data="data/val")
        self.assertEqual((report["samples"], report["skipped_images"]), (3, 1))

    def test_skipping_every_image_is_refused(self):
        for name in ("a", "b", "c"):
            self.put(f"bad/{name}/empty.png", b"")
        result = self.soybean("train", "rgb.yaml", "--data", "bad", "--skip-bad-images", "--out", "run", status=2)
        self.assertRegex(result.stderr, "error: .*bad")
        self.assertFalse((self.folder / "run").exists())

    def test_too_many_pixels_are_refused_from_the_header(self):
        jpeg = fixture("jpeg-420.jpg")
        for name, content in {
            "huge.png": png(16385, 16384, []),
            "huge.jpg": patched(jpeg, jpeg.index(b"\xff\xc0") + 5, struct.pack(">2H", 65000, 65000)),
            "huge.bmp": patched(fixture("bmp-rle8.bmp"), 18, struct.pack("<2i", 65536, 65536)),
        }.items():
            with self.subTest(name):
                self.put(f"data/train/red/{name}", content)
                self.assert_rgb_refused([], name, "268,435,456")
            (self.folder / "data/train/red" / name).unlink()


if __name__ == "__main__":
    unittest.main()
