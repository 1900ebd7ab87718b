"""The forms of data for a language model."""

import json
import math
import struct
import unittest

from fixture_support import FIXTURES, FixtureTest
from support import Tensor, column, read_safetensors, write_safetensors

MODEL = FIXTURES / "transformers" / "gpt2"
TOKENS = [i * i % 31 for i in range(45)]
TINY = ["--set", "config.n_layer=1", "--set", "config.n_embd=32", "--context", 16]


def rows(values, length):
    return Tensor([len(values) // length, length], list(values), "I64")


def llmc(mark, code, tokens):
    return struct.pack(f"<256i{len(tokens)}{code}", mark, 1, len(tokens), *[0] * 253, *tokens)


class TokenTest(FixtureTest):
    def score(self, data, *flags, model=MODEL):
        report = self.json("eval", model, "--data", data, "--devices", "cpu:2", *flags)
        return report["loss"], report["tokens"]

    def save(self, name, **tensors):
        write_safetensors(self.folder / name, tensors)
        return name

    def test_each_file_of_tokens_is_cut_into_the_rows_of_the_safetensors(self):
        expected = self.score(self.save("rows", input_ids=rows(TOKENS[:42], 6)))
        self.assertEqual(expected[1], 35)
        files = {
            "flat.bin": struct.pack("<45H", *TOKENS),
            "narrow.bin": llmc(20240520, "H", TOKENS),
            "wide.bin": llmc(20240801, "I", TOKENS),
        }
        for name, content in files.items():
            (self.folder / name).write_bytes(content)
            self.assertEqual(self.score(name, "--context", 6), expected, name)
        for tokens in (rows(TOKENS, 45), Tensor([45], TOKENS, "I64")):
            self.assertEqual(self.score(self.save("one", input_ids=tokens), "--context", 6), expected)

    def test_raw_tokens_have_32_bits_where_the_vocabulary_needs_them(self):
        tokens = [70_000 - 1_500 * i for i in range(45)]
        flags = [*TINY[:4], "--set", "config.vocab_size=70001", "--context", 6, "--steps", 2, "--batch", 3]
        (self.folder / "wide.bin").write_bytes(struct.pack("<45I", *tokens))
        raw, stored = (
            column(self.train(*flags, model="gpt-small", data=data, devices=1), "loss")
            for data in ("wide.bin", self.save("rows", input_ids=rows(tokens[:42], 6)))
        )
        self.assertEqual(raw, stored)
        for bits, content in ((16, struct.pack("<44H", *TOKENS[:44])), (64, struct.pack("<45q", *tokens))):
            (self.folder / "other.bin").write_bytes(content)
            self.assert_train_refused(flags, "32 bits", f"may have {bits}", model="gpt-small", data="other.bin")
        (self.folder / "other.bin").write_bytes(struct.pack("<45I", 70_005, *tokens[1:]))
        self.assert_train_refused(flags, "70005", "vocabulary", model="gpt-small", data="other.bin")

    def test_json_lines_of_unequal_rows_give_the_loss_of_padded_ones(self):
        ids = [TOKENS[:7], TOKENS[7:10], TOKENS[10:15]]
        labels = [[-100, -100, *row[2:]] for row in ids]
        lines = [json.dumps({"input_ids": a, "labels": b, "source": "web"}) for a, b in zip(ids, labels, strict=True)]
        (self.folder / "rows.jsonl").write_bytes(("\ufeff" + "\r\n".join(lines) + "\r\n\r\n").encode())

        def padded(lists, fill):
            return rows([value for row in lists for value in row + [fill] * (7 - len(row))], 7)

        mask = padded([[1] * len(row) for row in ids], 0)
        stored = self.save("rows", input_ids=padded(ids, 0), labels=padded(labels, -100), attention_mask=mask)
        self.assert_close(self.score("rows.jsonl"), self.score(stored))
        self.assertIn("not used: source", self.warnings_of_training(MODEL, "--data", "rows.jsonl", "--steps", 1))

    def test_a_folder_of_shards_has_the_rows_of_all_in_order(self):
        flags = ["--context", 6, "--batch", 2, "--epochs", 1, "--no-shuffle"]
        whole = self.save("whole", input_ids=rows(TOKENS[:18] + TOKENS[20:44], 6))
        expected = column(self.train(*flags, model=MODEL, data=whole, devices=1), "loss")
        for folder, pattern in (("named", "web_train_{}.bin"), ("bare", "{}.bin"), ("nested", "train/{}.bin")):
            # The last is shorter than a row.
            for number, tokens in enumerate((TOKENS[:20], TOKENS[20:], TOKENS[:3])):
                path = self.folder / folder / pattern.format(number)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(llmc(20240520, "H", tokens))
            self.write(f"{folder}/README.txt", "Notes.")
            self.assertEqual(column(self.train(*flags, model=MODEL, data=folder, devices=1), "loss"), expected, folder)
        self.write("named/train.txt", "Text.")
        self.assert_train_refused([], "train.txt", "one kind", model=MODEL, data="named")

    def test_no_shard_is_left_out_in_silence(self):
        (self.folder / "set").mkdir()
        line = json.dumps({"input_ids": [3.0, 4, 5], "attention_mask": [True] * 3}) + "\n"
        for name in ("val_0.json", "val_1.json", "val_1.json.gz", "train.ndjson", "part-1.jsonl"):
            self.write(f"set/{name}", line)
        self.write("set/val_info.json", "{}")
        self.assertEqual(self.score("set")[1], 4)
        self.assertIn("part-1.jsonl", self.warnings_of_training(MODEL, "--data", "set", "--steps", 1))
        self.write("set/train_1.jsonl.gz", line)
        self.assert_train_refused([], "train_1.jsonl.gz", "Unpack", model=MODEL, data="set")

    def test_a_folder_of_tables_gets_the_line_that_loads_its_training_rows(self):
        for folder, names, call in (
            ("splits", ["dataset_dict.json", "test/data-0.arrow"], 'load_from_disk("splits")["train"].to_json'),
            ("single", ["state.json", "data-0.arrow", "cache-1.arrow"], 'load_from_disk("single").to_json'),
            ("hub", ["data/test-0.parquet", "data/train-0.parquet"], 'load_dataset("hub", split="train").to_json'),
        ):
            for name in names:
                (self.folder / folder / name).parent.mkdir(parents=True, exist_ok=True)
                self.write(f"{folder}/{name}", "{}")
            self.assert_train_refused([], call, model=MODEL, data=folder)

    def test_a_file_with_no_counted_label_gets_a_warning(self):
        data = self.save("void", input_ids=rows(TOKENS[:12], 4), labels=rows([3, -100, -100, -100] * 3, 4))
        self.assertIn("every label", self.warnings_of_training(MODEL, "--data", data, "--steps", 1))

    def test_a_folder_has_a_file_for_each_part(self):
        (self.folder / "set").mkdir()
        (self.folder / "set" / "train.bin").write_bytes(struct.pack("<45H", *TOKENS))
        (self.folder / "set" / "val.bin").write_bytes(struct.pack("<10H", *TOKENS[3:13]))
        report = self.json("train", MODEL, "--data", "set", "--context", 5, "--out", "run")
        self.assertEqual(report["val_samples"], 2)
        self.assert_losses([report["val_loss"]], self.score("set", model="run")[:1])

    def test_the_loss_is_one_mean_over_all_counted_tokens_and_gives_the_perplexity(self):
        labels = read_safetensors(MODEL / "data.safetensors")["labels"].values
        whole = self.json("eval", MODEL, "--data", MODEL / "data.safetensors", "--batch", 23)
        self.assertEqual(whole["tokens"], sum(label >= 0 for i, label in enumerate(labels) if i % 7 > 0))
        self.assertAlmostEqual(whole["perplexity"], math.exp(whole["loss"]))
        self.assert_losses(self.score(MODEL / "data.safetensors", "--batch", 5)[:1], [whole["loss"]])

    def test_padding_beyond_the_model_s_positions_is_cut_off(self):
        mask = rows(([1] * 6 + [0] * 5) * 2, 11)
        padded = self.save("padded", input_ids=rows(TOKENS[:22], 11), attention_mask=mask)
        plain = self.save("plain", input_ids=rows(TOKENS[:6] + TOKENS[11:17], 6))
        self.assert_close(self.score(padded), self.score(plain))

    def test_bad_tokens_name_the_row(self):
        def refuse(data, *causes, flags=()):
            self.assert_train_refused(flags, *causes, model=MODEL, data=data)

        good = rows(TOKENS[:12], 4)
        refuse(self.save("a", input_ids=rows([*TOKENS[:9], 31, 0, 0], 4)), "row 2", "31", "vocabulary")
        refuse(self.save("b", input_ids=good, labels=rows([-1] * 12, 4)), "row 0", "-1", "-100")
        refuse(self.save("c", input_ids=good, labels=rows(TOKENS[:12], 3)), "labels", "[4, 3]")
        mask = rows([1] * 9 + [0] + [1] * 10, 10)
        refuse(self.save("d", input_ids=rows(TOKENS[:20], 10), attention_mask=mask), "row 1", "10", "9 positions")
        refuse(self.save("e", x=good), "input_ids")
        refuse(self.save("f", input_ids=good), "row 0", "--context", flags=["--context", 3])
        refuse("synthetic", "--context", "9 positions", flags=["--context", 10])
        for name, content, cause in (
            ("odd.bin", b"\1\0" * 20 + b"\1", "odd"),
            ("short.bin", llmc(20240520, "H", TOKENS)[:-2], "cut short"),
            ("int32.bin", struct.pack("<45i", *TOKENS), "32 or 64 bits"),
            ("int64.bin", struct.pack("<45q", *TOKENS), "32 or 64 bits"),
            ("table.parquet", b"PAR1" + bytes(40), 'load_dataset("parquet", data_files="table.parquet"'),
            ("rows.arrow", b"\xff" * 4 + bytes(40), 'load_dataset("arrow"'),
            ("no-extension", struct.pack("<45H", *TOKENS), "named .bin"),
            ("corpus.idx", b"MMIDIDX\0\0" + bytes(41), "named .bin"),
            ("saved.bin", b"PK\3\4" + bytes(26) + b"saved/data.pkl", "PyTorch pickle"),
            ("legacy.bin", b"\x80\2\x8a\nl\xfc\x9cF" + bytes(range(40)), "PyTorch pickle"),
            ("nan.jsonl", b'{"input_ids": [1, 2], "score": NaN}', '"score": NaN'),
            ("blank.jsonl", b'{"input_ids": []}', "blank texts"),
            ("text.jsonl", b'{"text": "Hello"}\n', "tokenizer"),
            ("cut.jsonl", b'{"input_ids": [1, 2]}\n\n{"input_ids": [1,', "cut.jsonl:3"),
            ("nested.jsonl", b'{"input_ids": [[1, 2]]}', "whole numbers"),
            ("uneven.jsonl", b'{"input_ids": [1, 2]}\n{"input_ids": [1, 2], "labels": [1, 2]}', "every line"),
            ("few.bin", b"\1\0" * 3, "3 tokens"),
            ("book.txt", b"Some words. " * 9, "tokenizer"),
        ):
            (self.folder / name).write_bytes(content)
            refuse(name, name, cause)

    def test_a_model_of_bytes_learns_text(self):
        text = "Ünï said: the cat sat on the mat.\n" * 40
        self.write("book.txt", text)
        run = self.train(*TINY, "--steps", 60, "--epochs", 10, "--lr", 0.02, model="gpt-small", data="book.txt")
        losses = column(run, "loss")
        self.assertAlmostEqual(losses[0], math.log(256), delta=0.2)
        self.assertLess(losses[-1], 1)
        self.write("marked", "\ufeff" + text)
        self.assertEqual(self.score("marked", model=run), self.score("book.txt", model=run))
        (self.folder / "wide.txt").write_text(text, encoding="utf-16")
        self.assert_refused(["eval", run, "--data", "wide.txt"], "UTF-16")
        self.assert_refused(["predict", run, "--data", "book.txt"], "from_pretrained")


if __name__ == "__main__":
    unittest.main()
