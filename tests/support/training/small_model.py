"""The torch model that several of the jobs train."""

import os

import reporting
import torch

WIDTH = int(os.environ.get("TRAINING_WIDTH", 256))


def build():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH)]
    model = torch.nn.Sequential(*layers)
    return model, torch.optim.AdamW(model.parameters(), lr=0.001)


def batch_of(seed):
    return torch.randn(8, WIDTH, generator=torch.Generator().manual_seed(seed))


def loss_on(model, batch):
    return (model(batch) - batch.flip(1)).square().mean()


def train_one_step(model, optimizer):
    """The batch comes from torch's generator, so a resume has to restore that too."""
    loss = loss_on(model, torch.randn(8, WIDTH))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def report_weights(model):
    reporting.weights(parameter.detach().numpy() for parameter in model.parameters())
