"""Training loops drawn from a seed, each made once with SoyBean and once in plain PyTorch.

Usage: python drawn_loops.py FIRST_SEED COUNT
"""

import copy
import io
import random
import sys
import traceback

import torch
from drawn_programs import WIDTH, WORDS, Drawn, draw_batch, draw_loss
from torch import nn, optim
from twins import PlainStep

import soybean

# Under Adam's usual eps, a gradient that is only rounding would move its weight as far as any.
OPTIMIZERS = [
    lambda groups: optim.SGD(groups, 0.05, weight_decay=0.1),
    lambda groups: optim.SGD(groups, 0.03, momentum=0.8, dampening=0.1),
    lambda groups: optim.SGD(groups, 0.03, momentum=0.7, nesterov=True),
    lambda groups: optim.Adam(groups, 0.02, eps=0.01, weight_decay=0.05),
    lambda groups: optim.AdamW(groups, 0.02, eps=0.01, weight_decay=0.3),
]
STRATEGIES = ["auto", "data", "fsdp", "tensor", "pipeline", "random", "random", "random"]


class Loop:
    """Each method that is not private is something that a script may do next. It returns what the script saw."""

    def __init__(self, seed, parallelize):
        torch.manual_seed(seed)
        random.seed(seed)
        self.draw = draw = random.Random(seed)
        self.parallelize = parallelize
        self.microbatches = draw.choice([1, 1, 2])
        self.model = Drawn(draw, self.microbatches == 1)
        self.loss = draw_loss(draw, self.microbatches == 1)
        self.shape = 4, draw.randint(2, 5)
        self.aliases = []
        self.optimizer = self._optimizer_for(self.model.parameters())
        self.step, self.other = self._step_for(self.optimizer), None

    def _optimizer_for(self, parameters):
        parameters = list(parameters)
        groups = [{"params": parameters[::2]}, {"params": parameters[1::2], "weight_decay": 0}]
        return self.draw.choice(OPTIMIZERS)(groups)

    def _step_for(self, optimizer):
        draw, log = self.draw, list(self.model.log)
        step = self.parallelize(
            self.model,
            optimizer,
            self.loss,
            draw_batch(4, self.shape[1]),
            devices=f"cpu:{draw.randint(1, 3)}",
            threads=1,
            strategy=draw.choice(STRATEGIES).replace("random", f"random:{draw.randrange(99)}"),
            microbatches=self.microbatches,
            clip_norm=draw.choice([None, 0.5]),
        )
        self.model.log = log
        return step

    def _parameter(self):
        return self.draw.choice(list(self.model.parameters()))

    def _block(self):
        return self.draw.choice(self.model.blocks)

    def train(self):
        return self.step(*draw_batch(*self.shape)), self.step.results

    def evaluate(self):
        return self.step.evaluate(*draw_batch(self.draw.randint(2, 5), self.shape[1])), self.step.results

    def train_in_pytorch(self):
        return PlainStep(self.model, self.optimizer, self.loss)(*draw_batch(*self.shape))

    def train_with_another_step(self):
        self.other = self.other or self._step_for(self._optimizer_for(self.model.head.parameters()))
        return self.other(*draw_batch(*self.shape))

    def drop_the_step(self):
        self.step = None
        self.step = self._step_for(self.optimizer)

    def sync(self):
        self.step.sync()

    def verify(self):
        log = list(self.model.log)
        self.step.verify(*draw_batch(*self.shape))
        self.model.log = log

    def change_the_shape(self):
        self.shape = self.draw.randint(2, 5), self.draw.randint(2, 7)

    def change_a_setting(self):
        block, number = self._block(), self.draw.uniform(0.5, 1)
        block.gain, block.squash = number, self.draw.choice([torch.tanh, torch.sigmoid])
        self.model.smoothing = self.draw.choice([0, number / 5])

    def change_a_mode(self):
        self._block().train(self.draw.random() < 0.5)

    def change_a_rate(self):
        self.draw.choice(self.optimizer.param_groups)["lr"] = self.draw.choice([0, 0.01, 0.04])

    def freeze_or_thaw(self):
        self.draw.choice([self.model.words, self._block(), self._block().first]).requires_grad_(
            self.draw.random() < 0.5
        )
        self.model.head.bias.requires_grad_()

    def read_a_weight(self):
        return self.draw.choice([torch.clone, torch.sum, torch.Tensor.tolist, lambda p: p.data + 0])(self._parameter())

    def read_everything(self):
        return self.model.state_dict(), self.optimizer.state_dict()["state"], self.aliases, self.model.log

    def run_a_copy(self):
        return copy.deepcopy(self.model)(draw_batch(*self.shape)[0])

    def run_the_model(self):
        with torch.no_grad():
            return self.model(draw_batch(*self.shape)[0])

    def keep_an_alias(self):
        p = self._parameter()
        self.aliases.append(self.draw.choice([lambda: p.data, lambda: p.detach()[1:], lambda: p.detach().numpy()])())

    def write_through_an_alias(self):
        for alias in self.aliases[-1:]:
            alias *= 0.9

    def drop_the_aliases(self):
        self.aliases.clear()

    def write_a_weight(self):
        p = self._parameter()
        with torch.no_grad():
            self.draw.choice([lambda: p.data.mul_(0.9), lambda: p[0].add_(0.1), lambda: setattr(p, "data", p / 2)])()

    def write_a_buffer(self):
        self.draw.choice(list(self._block().buffers())).add_(1)

    def replace_a_layer(self):
        self._block().first = layer = nn.Linear(WIDTH, WIDTH)
        self.optimizer.add_param_group({"params": layer.parameters()})

    def restart_the_head(self):
        self.model.head.bias.data = torch.zeros(WORDS)
        self.optimizer.state.pop(self.model.head.bias, None)

    def clear_the_state(self):
        self.optimizer.state.clear()

    def write_a_state(self):
        state = self.optimizer.state.get(self._parameter(), {})
        for key in state.keys() & {"exp_avg", "momentum_buffer"}:
            state[key].mul_(0.5)

    def go_back_to_a_checkpoint(self):
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], file := io.BytesIO())
        self.train()
        for owner, saved in zip((self.model, self.optimizer), torch.load(io.BytesIO(file.getvalue())), strict=True):
            owner.load_state_dict(saved)


ACTIONS = [name for name in vars(Loop) if not name.startswith("_")]


def as_lists(seen):
    """A copy that keeps no tensor's memory in use."""
    if isinstance(seen, dict):
        return {key: as_lists(item) for key, item in seen.items()}
    if isinstance(seen, (list, tuple)):
        return [as_lists(item) for item in seen]
    return None if seen is None else torch.tensor(seen.tolist() if hasattr(seen, "tolist") else seen).double()


def run_loop(seed, parallelize):
    loop, draw = Loop(seed, parallelize), random.Random(-seed)
    names = [name for _ in range(7) for name in ("train", *draw.sample(ACTIONS, draw.randint(0, 2)))]
    return [(name, as_lists(getattr(loop, name)())) for name in (*names, "read_everything")]


def check_loop(seed):
    theirs, ours = (run_loop(seed, parallelize) for parallelize in (PlainStep, soybean.parallelize))
    for number, ((_, seen), (_, expected)) in enumerate(zip(ours, theirs, strict=True)):
        actions = ", ".join(name for name, _ in ours[: number + 1])
        torch.testing.assert_close(seen, expected, rtol=1e-4, atol=2e-5, msg=lambda text, a=actions: f"{a}: {text}")


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed = []
    for seed in range(first, first + count):
        try:
            check_loop(seed)
        except Exception:
            print(f"seed {seed}: {traceback.format_exc(-3)}", flush=True)
            failed.append(seed)
    sys.exit(f"seeds {failed} failed" if failed else print(f"{count} seeds found nothing"))
