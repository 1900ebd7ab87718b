"""Trains a torchvision model on a folder with one sub-folder of photos for each class."""

import argparse

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

import soybean

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos")
parser.add_argument("--out", default="photos.pt")
parser.add_argument("--model", default="resnet18")
parser.add_argument("--size", type=int, default=224)
parser.add_argument("--batch", type=int, default=32)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

torch.manual_seed(0)
prepare = transforms.Compose([transforms.RandomResizedCrop(args.size), transforms.ToTensor()])
photos = datasets.ImageFolder(args.photos, prepare)
loader = DataLoader(photos, args.batch, shuffle=True, generator=torch.Generator())
model = models.get_model(args.model, num_classes=len(photos.classes))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.epochs)


def loss(model: torch.nn.Module, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.cross_entropy(model(x), y, label_smoothing=0.1)


example = torch.zeros(args.batch, 3, args.size, args.size), torch.zeros(args.batch, dtype=torch.long)
step = soybean.parallelize(model, optimizer, loss, example)
for epoch in range(1, args.epochs + 1):
    total = 0.0
    for x, y in loader:
        total += step(x, y) * len(x)
    scheduler.step()
    print(f"epoch {epoch}: loss {total / len(photos):.4f}")
step.sync()
if soybean.rank() == 0:
    torch.save(model.state_dict(), args.out)
