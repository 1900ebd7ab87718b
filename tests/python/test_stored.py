"""Weights in 16 and 4 bits, against PyTorch on the same values in float32."""

import copy
import mmap
from pathlib import Path

import bitsandbytes as bnb
import peft
import pytest
import torch
import transformers
from families import gpt2, resnet18
from launch import run_python
from narrow import FORMS, Pair, dequantised, lora_llama, packed
from safetensors.torch import load_file
from torch import nn
from twins import Twins, assert_same_changes, classify, mlp, own_loss, pytorch_step, sgd, vectors, with_norm

import soybean
from soybean import _native, _pages
from soybean._stored import Nf4, Weight


@pytest.mark.parametrize("workers", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("form", FORMS)
def test_lora_follows_pytorch_under_any_plan(form, workers):
    seed = 10 * FORMS.index(form) + 2 * workers
    strategies = [
        "auto",
        f"random:{seed}",
        f"random:{seed + 1}",
        ["fsdp", "pipeline", "tensor"][(seed // 10 + workers) % 3],
    ]
    for strategy in strategies[: 1 if workers == 1 else None]:
        lora_llama(form, devices=f"cpu:{workers}", strategy=strategy).check()


def test_two_ranks(tmp_path):
    run_python(Path(__file__).with_name("stored_on_ranks.py"), tmp_path, ranks=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(7, 128), (16, 96), (9, 20), (6, 34)])
def test_nf4_has_the_values_of_bitsandbytes(shape, dtype):
    x = (torch.randn(shape) * torch.logspace(-4, 1, shape[0])[:, None]).to(dtype)
    x[1] = 0
    assert torch.equal(Weight(x, Nf4(*shape)).as_seen(), dequantised(x))
    assert torch.equal(Weight(x.T.contiguous(), Nf4(*shape, is_transposed=True)).as_seen(), dequantised(x).T)


def test_gpt2_whose_layers_lie_by_inputs():
    model, loss, batch = gpt2()
    config = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(model.bfloat16(), config)
    twin = copy.deepcopy(model).float()
    for layer in twin.modules():
        if isinstance(layer, transformers.Conv1D):
            layer.weight.data = dequantised(layer.weight.T.contiguous()).T.contiguous()
    Pair(model, twin, loss, batch, quantize="nf4", devices="cpu:2", strategy="tensor").check()


@pytest.mark.parametrize("form", FORMS)
def test_verify_agrees(form):
    pair = lora_llama(form, clip_norm=0.1)
    assert pair.step.verify(*pair.batch()).verdict == "agrees"
    pair.check()


@pytest.mark.parametrize("form", ["float16", "nf4", "bitsandbytes, doubly"])
def test_bf16_products_are_near(form):
    pair = lora_llama(form, precision="bf16", devices="cpu:2", strategy="fsdp")
    pair.check(tolerance=0.1)


def test_the_default_precision_follows_the_weights_and_the_devices():
    def graph(model, **options):
        return soybean.plan(model, sgd(model), classify, vectors(), **options).graph

    assert "bfloat16" in graph(mlp().half(), topology="nvlink-8")
    assert "bfloat16" not in graph(mlp(), topology="nvlink-8")
    assert "bfloat16" not in graph(mlp().half(), topology="nvlink-8", precision="fp32")
    has_it = torch.cpu._is_avx512_bf16_supported()
    assert ("bfloat16" in graph(mlp().bfloat16(), devices="cpu")) == has_it


def test_frozen_weights_take_their_own_size_and_a_tied_table_is_not_sent():
    def plan(dtype, **options):
        with torch.device("meta"):
            config = transformers.LlamaConfig(
                hidden_size=512, intermediate_size=2048, num_hidden_layers=4, num_attention_heads=4, vocab_size=1000
            )
            config.tie_word_embeddings = True
            model = peft.get_peft_model(transformers.LlamaForCausalLM(config).to(dtype), peft.LoraConfig(r=1))
        ids = torch.zeros(2, 2, dtype=torch.long)
        batch = {"input_ids": ids, "labels": ids}
        return soybean.plan(model, sgd(model), own_loss, [batch], precision="fp32", **{"devices": "cpu"} | options)

    whole = plan(torch.float32).peak_memory_bytes
    assert plan(torch.float16).peak_memory_bytes < 0.51 * whole
    assert plan(torch.bfloat16, quantize="nf4").peak_memory_bytes < 0.17 * whole
    assert plan(torch.bfloat16, devices="cpu:2", strategy="pipeline").bytes_per_step < 1000 * 512 // 4
    sent = [
        plan(torch.float32, devices="cpu:2", strategy="fsdp", quantize=each).bytes_per_step for each in (None, "nf4")
    ]
    assert sent[1] < 0.2 * sent[0]
    with pytest.raises(
        soybean.InputError, match=r"MiB more on each device.* by themselves.* quantize='nf4' .* saves 23 MiB"
    ):
        plan(torch.bfloat16, memory_limit="16MiB")


def adam(model):
    return torch.optim.Adam(model.parameters(), 1e-5)


@pytest.mark.parametrize("looks", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_trained_weight_keeps_updates_that_its_type_would_round_away(dtype, looks, tmp_path):
    model = with_norm().to(dtype)
    twin, start, batch = copy.deepcopy(model).float(), copy.deepcopy(model).float().state_dict(), vectors()
    batch = (batch[0].to(dtype), batch[1])
    optimizer, twins_optimizer = adam(model), adam(twin)
    step = soybean.parallelize(model, optimizer, classify, batch, devices="cpu:2", precision="fp32")
    for number in range(30):
        step(*batch)
        pytorch_step(twin, twins_optimizer, classify, (batch[0].float(), batch[1]))
        if looks:
            copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        if number == 10:
            model[2].weight.data[0] = twin[2].weight.data[0] = start["2.weight"][0] = 0.5
    assert step.verify(*batch).verdict == "agrees"
    step.save(tmp_path, wait=True)
    saved = load_file(tmp_path / "checkpoint.safetensors")
    names = ["0.weight", "1.weight", "2.weight", "2.bias"]
    assert_same_changes({name: start[name] for name in names}, saved, twin.state_dict())
    assert all(torch.equal(model.state_dict()[name], saved[name].to(dtype)) for name in names)

    other = with_norm().to(dtype)
    resumed = soybean.parallelize(other, adam(other), classify, batch, devices="cpu:2", precision="fp32")
    resumed.load(tmp_path)
    assert [resumed(*batch) for _ in range(3)] == [step(*batch) for _ in range(3)]


def test_further_bits_outlive_a_step_and_adam_refuses_to_go_on_without_them():
    model, batch = mlp().half(), (0.01 * vectors()[0], vectors()[1])
    twin, optimizer = copy.deepcopy(model).float(), adam(model)
    twins_optimizer = adam(twin)
    steps = [soybean.parallelize(model, optimizer, classify, batch, precision="fp32") for _ in range(2)]
    for number in range(12):
        steps[number % 2](*batch)
        pytorch_step(twin, twins_optimizer, classify, batch)
        if number == 6:
            steps[0].sync()
            steps[0](*batch)
            steps[0].discard()
    assert steps[0].evaluate(*batch) == pytest.approx(classify(twin, *batch).item(), abs=1e-6)
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with pytest.raises(soybean.InputError, match="lost its small values in float16"):
        steps[0](*batch)


def test_dora_on_bitsandbytes_layers_plans_once():
    model = frozen_mlp()
    model[2], model.is_loaded_in_4bit = packed(model[2]), True
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["2"], use_dora=True, init_lora_weights=False))
    step = soybean.parallelize(model, sgd(model), classify, vectors(), precision="fp32")
    plan = step.plan
    for _ in range(2):
        step(*vectors())
    assert step.plan is plan and step.verify(*vectors())


def test_images_in_16_bits():
    model, loss, batch = resnet18()
    model.half().requires_grad_(False).fc.requires_grad_(True).float()
    model.eval()
    Pair(
        model, copy.deepcopy(model).float(), lambda m, x, y: loss(m, x.half().to(m.conv1.weight.dtype), y), batch
    ).check()


class Mixed(nn.Module):
    """It names 16-bit types in the ways that scripts do."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 9), nn.Linear(9, 4)
        self.register_buffer("turn", torch.eye(6).flip(0))
        self.register_buffer("seen", torch.zeros(9))

    def forward(self, x):
        h = self.first((37 * x.to(self.turn.dtype)).sin().to(self.first.weight.dtype) @ self.turn)
        self.seen.copy_(h.detach().mean(0))
        h = h.float().tanh().to(self.turn.dtype) + self.first.bias.new_ones(9).type_as(self.turn)
        return self.last(h + torch.zeros_like(self.first.bias))


def test_a_loss_that_names_the_narrow_type():
    model = Mixed().bfloat16()
    model.last.float()
    model.first.requires_grad_(False)

    def batch():
        x, y = vectors()
        return x.bfloat16(), y

    pair = Pair(model, copy.deepcopy(model).float(), classify, batch)
    assert pair.step.verify(*batch()).verdict == "agrees"
    pair.check()
    assert model.seen.dtype == torch.bfloat16
    torch.testing.assert_close(model.seen, pair.twin.seen.bfloat16())


def test_a_frozen_weight_that_changes_or_thaws():
    model = mlp().bfloat16()
    model[0].requires_grad_(False)
    twin = copy.deepcopy(model).float()
    pair = Pair(model, twin, classify, vectors, lambda each: torch.optim.SGD(each.parameters(), 0.1))
    for change in (lambda layer: layer.weight.data.mul_(2), lambda layer: layer.requires_grad_(True)):
        pair.train()
        change(model[0])
        change(twin[0])
    pair.train()


def frozen_mlp():
    model = nn.Sequential(nn.Linear(6, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))
    model[2].requires_grad_(False)
    return model


def test_a_loss_reads_the_quantised_values_and_the_model_keeps_its_own():
    model = frozen_mlp()
    before = model[2].weight.clone()

    def loss(model, x, y):
        return classify(model, x, y) + (model[2].weight * model[0].bias).sum(), {
            "sorted": model[2].weight.sort().values
        }

    twin = copy.deepcopy(model)
    twin[2].weight.data = dequantised(before)
    pair = Pair(model, twin, lambda *given: loss(*given)[0], vectors, quantize="nf4")
    pair.check()
    step = soybean.parallelize(model, sgd(model), loss, vectors(), quantize="nf4")
    step(*vectors())
    assert torch.equal(step.results["sorted"], twin[2].weight.sort().values)
    assert torch.equal(model[2].weight, before)


def test_generating_between_steps_on_bitsandbytes_layers():
    pair = lora_llama("bitsandbytes", inner=64)
    pair.train()
    with torch.no_grad():
        pair.model.eval().generate(torch.tensor([[1, 2]]), max_new_tokens=2)
    pair.model.train()
    # On some CPUs bitsandbytes has now rounded its scales.
    assert abs(pair.step(*(batch := pair.batch())) / pair.loss(pair.twin, *batch).item() - 1) < 5e-3


def test_what_cannot_be_quantised_is_named():
    def refusal(model, optimizer=None, **options):
        with pytest.raises(soybean.InputError) as caught:
            soybean.parallelize(model, optimizer or sgd(model), classify, vectors(), **options)(*vectors())
        return str(caught.value)

    assert "'nf4' or None" in refusal(frozen_mlp(), quantize="int4")
    assert "frozen linear layers" in refusal(mlp(), quantize="nf4")
    model = frozen_mlp()
    model[2].weight[40, 3] = torch.inf
    assert "2.weight cannot be quantised" in refusal(model, quantize="nf4", devices="cpu:2", strategy="tensor")
    model[2] = packed(nn.Linear(64, 64), quant_type="fp4")
    assert "2 is quantised with bitsandbytes' FP4" in refusal(model)
    model[2] = bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
    assert "8-bit" in refusal(model)
    model = frozen_mlp()
    model.hf_quantizer = type("Quantizer", (), {"quantization_config": transformers.GPTQConfig(bits=4)})
    assert "quantised with gptq" in refusal(model)

    model = frozen_mlp()
    step = soybean.parallelize(model, torch.optim.SGD(model.parameters(), 0.1), classify, vectors(), quantize="nf4")
    step(*vectors())
    model.requires_grad_(True)
    with pytest.raises(soybean.InputError, match=r"training 2\.weight, which is quantised"):
        step(*vectors())


def test_a_mapped_file_is_let_go_but_for_what_the_script_has_changed(tmp_path):
    config = transformers.LlamaConfig(
        hidden_size=512, intermediate_size=2048, num_hidden_layers=2, num_attention_heads=4, vocab_size=1000
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), peft.LoraConfig())
    changed = model.get_input_embeddings().weight
    changed[500] = 7
    assert not _pages.is_as_in_file(changed)
    ids = torch.tensor([[500, 3, 4]])
    step = soybean.parallelize(model, sgd(model), own_loss, [{"input_ids": ids, "labels": ids}], quantize="nf4")
    step({"input_ids": ids, "labels": ids})
    mappings = Path("/proc/self/smaps").read_text().split(str(tmp_path))[1:]
    resident = sum(int(each.split("Rss:")[1].split()[0]) * 1024 for each in mappings)
    assert mappings and resident < 0.3 * (tmp_path / "model.safetensors").stat().st_size
    assert (changed[500] == 7).all()
    assert step.plan.host_bytes > changed.nbytes and "on its host" in str(step.plan)


def test_verify_checks_what_fits_and_says_so(monkeypatch):
    model = nn.Sequential(nn.Linear(6, 50), *(nn.Linear(50, 50) for _ in range(6)), nn.Linear(50, 4))
    batch = vectors(2000)
    step = soybean.parallelize(model, adam(model), classify, batch, clip_norm=0.01)
    step(*batch)
    before = copy.deepcopy(model.state_dict())
    assert step.verify(*batch).left_out == ""
    monkeypatch.setattr(_native, "available_memory", lambda: 900_000)
    found = step.verify(*batch)
    assert found and "of the 16 trained tensors and the first" in str(found) and "of the 2000 samples" in str(found)
    assert 1 < sum(name.startswith("the gradient of") for name in found.errors) < 16
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    monkeypatch.setattr(_native, "available_memory", lambda: 100_000)
    with pytest.raises(soybean.InputError, match="to undo its step"):
        step.verify(*batch)


def frozen_stack(width=8):
    model = nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 4))
    model[2].requires_grad_(False)
    return model


CHANGES = {
    "in place": lambda layer: layer.weight.data.mul_(-2),
    "other memory": lambda layer: setattr(layer.weight, "data", layer.weight.data.flip(0)),
    "transposed memory": lambda layer: setattr(layer.weight, "data", layer.weight.data.T),
    "shared memory": lambda layer: layer.weight.share_memory_(),
    "another parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight + 1, requires_grad=False)),
    "trained": lambda layer: layer.requires_grad_(True),
}


@pytest.mark.parametrize("strategy", ["data", "model", "pipeline"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_frozen_weight_that_is_read_in_place_may_change(change, strategy):
    def of_all(model):
        return torch.optim.SGD(model.parameters(), 0.1)

    twins = Twins(frozen_stack(), classify, vectors(), of_all, strategy=strategy)
    twins.train(vectors(), vectors(5))
    for model, _ in twins.pairs():
        CHANGES[change](model[2])
    twins.train(vectors(5), vectors(), vectors(40))
    twins.check()


def test_the_memory_that_a_frozen_weight_had_is_never_written():
    twins = Twins(frozen_stack(), classify, vectors())
    twins.train(vectors())
    weight = twins.model[2].weight
    before, expected = weight.data, weight.data.clone()
    for model, _ in twins.pairs():
        model[2].weight.data = model[2].weight.data.T.contiguous().T * 2
    twins.train(vectors())
    assert torch.equal(before, expected)


def test_a_frozen_weight_is_held_once():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    model, batch = frozen_stack(8192), vectors()
    before = resident()
    step = soybean.parallelize(model, sgd(model), classify, batch, devices="cpu")
    step(*batch)
    assert resident() - before < model[2].weight.nbytes / 2
