"""Labels in a CSV file, as people and spreadsheets write it."""

import unittest

from image_support import COLOURS, ImageTest, class_names, noisy_png
from support import column

LABELS = sorted(COLOURS) * 2
ROWS = list(enumerate(LABELS))


class TableTest(ImageTest):
    def setUp(self):
        super().setUp()
        for number, label in ROWS:
            self.put(f"data/train_images/{number}.png", noisy_png(COLOURS[label], number))
            self.put(f"data/test_images/{number}.png", noisy_png())
        self.write("data/sample_submission.csv", "image,label\n0.png,red\n")
        self.write("data/test.csv", "image\n0.png\n")
        self.table("image,label\n", "{0}.png,{1}\n")

    def table(self, header, row):
        text = header + "".join(row.format(n, label, *(int(label == c) for c in COLOURS), 5 - n) for n, label in ROWS)
        (self.folder / "data/train.csv").write_bytes(text.encode())

    def test_every_spelling_gives_the_plain_table_s_run(self):
        plain = self.train_rgb("--epochs", 20, "--val", "data/train.csv")
        self.assertEqual((class_names(plain), column(plain, "val_accuracy")[-1]), (sorted(COLOURS), 1))
        spellings = [
            ("\ufeffid;Class;\r\n", "{0};{1};\r\n;;\r\n"),
            ("", "train_images/{0}.png\t{1}\n"),
            (",label,file name,width\n", '{5}, {1} ,"C:\\photos\\train_images\\{0}.png",9\r'),
            ("filename, blue, green, red\n", "{0}.png, {2}, {3}, {4}\n"),
        ]
        for header, row in spellings:
            with self.subTest(header):
                self.table(header, row)
                run = self.train_rgb(data="data/train.csv")
                self.assertEqual((class_names(run), column(run, "loss")), (sorted(COLOURS), column(plain, "loss")[:2]))

    def test_a_column_may_give_the_split(self):
        self.write("data/train.csv", "path,label,split\n0,a,train\n1,b,train\ntrain_images/2,b,val\n3,a,test\n")
        self.assertEqual(column(self.train_rgb(data="data/train.csv"), "val_samples"), [1])

    def test_numbers_are_classes_in_their_own_order_or_else_targets(self):
        self.write("data/train.csv", "image,age\n0,10\n1,9.0\n2,2\n")
        self.assertEqual(class_names(self.train_rgb()), ["2", "9", "10"])
        run = self.train_rgb("--set", "train.loss=l1", "--classes", "auto", "--lr", 0, "--set", "init=default")
        self.assert_close(column(run, "loss"), [7], 0.05)

    def test_faults_name_their_line(self):
        faults = {
            "image,label\n0.png,a\n9.png,b\n": ("train.csv:3", "9.png"),
            "image,label\n0.png,a\n1.png,\n": ("train.csv:3", "missing"),
            "image,label\n0.png,a\n0.png,b\n": ("train.csv:3", "line 2"),
            'image,label\n0.png,"a\n': ("train.csv:2", "quote"),
            "My photos\nimage,label\n0.png,a\n": ("train.csv:2", "title"),
            "image,size,kind\n0.png,3,a\n": ("train.csv:2", "'label'"),
            "image,label\nnone/0.png,a\n": ("train.csv:2", "none/0.png"),
            "i\0m\0": ("UTF-16",),
        }
        for text, causes in faults.items():
            with self.subTest(text):
                self.write("data/train.csv", text)
                self.assert_rgb_refused([], *causes)

    def test_a_table_beside_class_folders_is_pointed_out(self):
        self.write_colours("both", 1)
        self.write("both/labels.csv", "image,label\nred/0.png,warm\n")
        self.assertIn("labels.csv", self.warnings_of_training("rgb.yaml", "--data", "both"))


if __name__ == "__main__":
    unittest.main()
