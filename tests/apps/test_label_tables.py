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
            ("sep=;\nid;label\n", "{0};{1}\n"),
            ("index,id,label\n", "{5},{0},{1}\n"),
            ("No,photo,kind\n", "{5},{0},{1}\n"),
            ("mask,image,label\n", "{5}.png,{0}.png,{1}\n"),
            ("image,x,y,class_id\n", "{0},{2},{5},{1}\n"),
            ("0,1\n", "{0},{1}\n"),
        ]
        for header, row in spellings:
            with self.subTest(header):
                self.table(header, row)
                run = self.train_rgb(data="data/train.csv")
                self.assertEqual((class_names(run), column(run, "loss")), (sorted(COLOURS), column(plain, "loss")[:2]))

    def test_a_column_may_give_the_split(self):
        self.write("data/train.csv", "path,label,split\n0,a,train\n1,b,train\ntrain_images/2,b,val\n3,a,test\n")
        self.assertEqual(column(self.train_rgb(data="data/train.csv"), "val_samples"), [1])

    def test_a_split_under_any_name_and_test_rows_without_labels(self):
        for text in ("Usage\n0,a,Training\n1,b,Training\n2,b,PublicTest", "is_valid\n0,a,False\n1,b,False\n2,b,True"):
            self.put("data/all.csv", b"path,label," + text.replace("\n", "\ntrain_images/").encode())
            self.assertEqual(column(self.train_rgb(data="data/all.csv"), "val_samples"), [1])
        self.write("data/train.csv", "path,label,split\n0,a,train\n1,NA,train\n2,,test\n")
        warnings = self.warnings_of_training("rgb.yaml", "--data", "data/train.csv")
        self.assertIn("no labels for its test rows", warnings)
        self.assertIn("the label 'NA'", warnings)

    def test_labels_that_name_images_by_chance_and_a_class_named_y(self):
        self.write("data/train.csv", "is_animal,id\n0,0\n1,1\n0,2\n1,3\n")
        self.assertEqual(class_names(self.train_rgb()), ["0", "1"])
        self.write("data/train.csv", "file,X,Y,Z\n0,1,0,0\n1,0,1,0\n2,0,0,1\n")
        self.assertEqual(class_names(self.train_rgb()), ["X", "Y", "Z"])

    def test_targets_are_matched_by_their_columns_names(self):
        self.table("image,a,b,c\n", "{0},{0},{2},{5}\n")
        run = self.train_rgb("--set", "train.loss=mse", "--val", "data/train.csv")
        self.assertEqual(class_names(run), ["a", "b", "c"])
        self.table("c,image,note,a,b\n", "{5},{0},{1},{0},{2}\n")
        self.assert_close([self.json("eval", run, "--data", "data/train.csv")["loss"]], column(run, "val_loss"))
        self.table("image,a,b,d\n", "{0},{0},{2},{5}\n")
        self.assert_refused(["eval", run, "--data", "data/train.csv"], "no column 'c'")

    def test_a_test_image_never_stands_in_for_a_missing_training_one(self):
        (self.folder / "data/train_images/3.png").unlink()
        self.assert_rgb_refused([], "train.csv:5", "no image '3.png'")

    def test_a_table_in_a_folder_of_its_own_and_one_for_a_split_s_folder(self):
        self.put("data/annotations/train.csv", (self.folder / "data/train.csv").read_bytes())
        self.assertEqual(class_names(self.train_rgb(data="data/annotations/train.csv")), sorted(COLOURS))
        self.write_colours("signs/Train", 1)
        self.put("signs/Test/0.png", noisy_png())
        self.write("signs/Test.csv", "Width,ClassId,Path\n9,red,Test/0.png\n")
        self.assertEqual(column(self.train_rgb(data="signs"), "val_samples"), [1])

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
            "patient,scan,label\n0,1,a\n1,0,b\n": ("columns 1 and 2", "'image'"),
            "9,a\n0,a\n1,b\n": ("train.csv:1", "no image '9'"),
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
