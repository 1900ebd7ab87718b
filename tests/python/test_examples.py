"""The scripts in examples/pytorch."""

import difflib
import os
import re
import runpy
import sys
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import torchvision
import transformers
from launch import run_python
from twins import PlainStep, assert_same_changes

import soybean

EXAMPLES = Path(__file__).parents[2] / "examples" / "pytorch"


@pytest.fixture
def run(monkeypatch, capsys):
    def in_this_process(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name))
        return capsys.readouterr().out

    return in_this_process


def test_the_transformer_learns_to_count(run):
    with pytest.raises(SystemExit) as ended:
        run("transformer.py")
    assert ended.value.code is None


def test_the_engine_makes_no_python_object_without_the_gil(monkeypatch):
    # This allocator aborts on what crashes Python 3.12, and is only a race in 3.11.
    monkeypatch.setenv("PYTHONMALLOC", "debug")
    assert "the loss went" in run_python(EXAMPLES / "transformer.py", ranks=2)


def test_the_photo_loop_is_a_short_diff_with_the_same_result(run, tmp_path):
    texts = [(EXAMPLES / name).read_text().splitlines() for name in ("photos_serial.py", "photos.py")]
    assert sum(line.startswith("+ ") and line != "+ " for line in difflib.ndiff(*texts)) <= 7
    for i in range(10):
        (folder := tmp_path / "photos" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        torchvision.utils.save_image(torch.rand(3, 50, 50), folder / f"{i}.png")
    # It has no ReLU, whose corner would make rounding count.
    arguments = [tmp_path / "photos", "--model", "efficientnet_b0", "--size", 40, "--batch", 6, "--epochs", 1, "--out"]
    run("photos.py", *arguments, tmp_path / "ours.pt")
    run_python(EXAMPLES / "photos.py", *arguments, tmp_path / "ranks.pt", ranks=2)
    torch.manual_seed(0)
    start = torchvision.models.efficientnet_b0(num_classes=2).state_dict()
    assert_same_changes(start, torch.load(tmp_path / "ranks.pt"), torch.load(tmp_path / "ours.pt"))
    # One batch of ResNet-18, which has no dropout, has the same loss as in the serial script.
    arguments = [tmp_path / "photos", "--size", 40, "--epochs", 1, "--out", tmp_path / "resnet.pt"]
    serial, ours = (float(run(name, *arguments).split()[-1]) for name in ("photos_serial.py", "photos.py"))
    assert ours == pytest.approx(serial, abs=2e-4)


def test_the_plain_loop_under_torchrun_follows_pytorch_alone(run, monkeypatch):
    ours = run_python(EXAMPLES / "loop.py", ranks=2, launcher="torchrun")
    monkeypatch.setattr(soybean, "prepare", lambda *given, **named: given)
    losses = [[float(loss) for loss in re.findall(r"loss (\S+)", output)] for output in (ours, run("loop.py"))]
    assert len(losses[0]) == 3 and losses[0] == pytest.approx(losses[1], rel=1e-3)


def save_tiny_llama(folder, text):
    vocabulary = {word: number for number, word in enumerate(sorted({*text.split()}))}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "."))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=".").save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=10, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(folder)


def test_lora_logs_generates_and_saves_as_plain_pytorch_would(run, tmp_path, monkeypatch):
    """SOYBEAN_LORA_MODEL names a real model to do that with."""
    words = "the quick brown fox jumps over a lazy dog ."
    text = tmp_path / "book.txt"
    text.write_text("\n\n".join(" ".join((words.split() * 3)[i % 5 : 9 + i // 2]) for i in range(30)))
    save_tiny_llama(base := tmp_path / "base", words)
    if "SOYBEAN_LORA_MODEL" in os.environ:
        text, base = EXAMPLES.parents[1] / "docs" / "contributing/architecture.md", os.environ["SOYBEAN_LORA_MODEL"]
    ours = run("lora.py", text, "--model", base, "--dtype", "float32", "--out", tmp_path / "ours")
    monkeypatch.setattr(soybean, "parallelize", PlainStep)
    theirs = run("lora.py", text, "--model", base, "--dtype", "float32", "--out", tmp_path / "theirs")

    losses = [[float(loss) for loss in re.findall(r"loss (\S+),", output)] for output in (ours, theirs)]
    print(ours, "The losses differ by at most", max(abs(a - b) for a, b in zip(*losses, strict=True)))
    assert len(set(re.findall(r"length (\d+)", ours))) > 3
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
    assert re.sub(r"loss \S+", "", ours) == re.sub(r"loss \S+", "", theirs) and "a sample: " in ours
    adapters = [peft.load_peft_weights(tmp_path / name) for name in ("ours", "theirs")]
    for name, expected in adapters[1].items():
        assert (adapters[0][name] - expected).norm() < 0.01 * expected.norm()


def test_sft_with_qlora_follows_the_script_without_its_one_line(run, tmp_path, monkeypatch):
    words = "the quick brown fox jumps over a lazy dog ."
    (text := tmp_path / "book.txt").write_text("\n".join(" ".join(words.split()[i % 4 :]) for i in range(24)))
    save_tiny_llama(base := tmp_path / "base", words)
    ours = run("sft.py", text, "--model", base, "--out", tmp_path / "ours")
    monkeypatch.setattr(soybean, "prepare", lambda trainer: trainer)
    theirs = run("sft.py", text, "--model", base, "--out", tmp_path / "theirs")
    logs = [[float(x) for x in re.findall(r"'(?:loss|grad_norm)': '?([\d.]+)", output)] for output in (ours, theirs)]
    # Both multiply in BF16.
    assert len(logs[0]) == 6 and logs[0] == pytest.approx(logs[1], rel=0.03)
    assert peft.load_peft_weights(tmp_path / "ours").keys() == peft.load_peft_weights(tmp_path / "theirs").keys()


def test_a_language_model_is_tuned_on_text(run, tmp_path):
    text = "the quick brown fox jumps over a lazy dog . " * 26
    (tmp_path / "book.txt").write_text(text)
    save_tiny_llama(tmp_path / "base", text)

    flags = ["--context", 8, "--batch", 6, "--epochs", 3, "--lr", 0.01, "--devices", "cpu:2"]
    output = run(
        "fine_tune_text.py", tmp_path / "book.txt", "--model", tmp_path / "base", "--out", tmp_path / "tuned", *flags
    )
    first, *_, last = map(float, re.findall(r"held-out loss.*: (.*)", output))
    assert last < first / 2
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(tmp_path / "tuned")(text)["input_ids"][:48]).view(
        6, 8
    )
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned(ids, labels=ids).loss.item() == pytest.approx(last, abs=1e-3)
