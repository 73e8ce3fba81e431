"""Eager PyTorch, alone and under DistributedDataParallel, as the judge of training."""

import copy
import multiprocessing
import os
import sys
import tempfile
from datetime import timedelta

import cloudpickle
import numpy as np
import torch

import npulab

OPTIMIZERS = {
    "sgd": torch.optim.SGD,
    "momentum": lambda parameters, lr: torch.optim.SGD(parameters, lr, momentum=0.9),
    "adamw": torch.optim.AdamW,
}


def descend(module, batch, steps=3, lr=0.1, loss="mse", optimizer="sgd"):
    """Trains `module` in place, and gives each step's loss."""
    method, losses = OPTIMIZERS[optimizer](module.parameters(), lr), []
    for _ in range(steps):
        method.zero_grad()
        output = module(**{name: tensor.clone() for name, tensor in batch.items() if name != "target"})
        output = output if isinstance(output, torch.Tensor) else output[0]
        if loss == "mse":
            value = torch.nn.functional.mse_loss(output, batch["target"])
        else:
            value = torch.nn.functional.cross_entropy(output.flatten(0, -2), batch["target"].flatten())
        value.backward()
        method.step()
        losses.append(value.item())
    return losses


def _descend_on_rank(rank, ranks, folder, job):
    module, batch, how = cloudpickle.loads(job)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), ranks, rank)
    parallel = torch.nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
    descend(parallel, {name: tensor.chunk(ranks)[rank] for name, tensor in batch.items()}, **how)
    torch.save(module.state_dict(), f"{folder}/{rank}.pt")
    torch.distributed.barrier()


def descend_in_parallel(module, batch, ranks, **how):
    """Each rank's copy of `module`, after training under DistributedDataParallel."""
    multiprocessing.set_forkserver_preload(["torch._dynamo"])  # autograd does not survive a plain fork
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, folder, cloudpickle.dumps((module, batch, how))
        torch.multiprocessing.start_processes(_descend_on_rank, arguments, ranks, start_method="forkserver")
        copies = [copy.deepcopy(module) for _ in range(ranks)]
        for rank, own in enumerate(copies):
            own.load_state_dict(torch.load(f"{folder}/{rank}.pt"))
    return copies


def assert_holds_state(weights, module, tolerance=2e-5):
    expected = module.state_dict()
    assert sorted(weights) == sorted(expected)
    for name, tensor in expected.items():
        assert weights[name].shape == tensor.shape, name
        np.testing.assert_allclose(weights[name], tensor.numpy(), rtol=10 * tolerance, atol=tolerance, err_msg=name)


def assert_trains_alike(module, batch, *, ranks=1, steps=3, lr=0.1, loss="mse", optimizer="sgd", **options):
    """npulab goes first, so that this also fails if it leaves the module changed."""
    how = {"steps": steps, "lr": lr, "loss": loss, "optimizer": optimizer}
    run = npulab.train(module, batch, ranks=ranks, **how, **options)
    losses = descend(module, batch, **how)
    assert_holds_state(run.weights, module)
    np.testing.assert_allclose(run.summary["loss"], losses, rtol=1e-4)
    assert run.summary["violations"] == []
    return run


class Holding(torch.nn.Module):
    """Its `forward` is `how(self, x)`. A plain tensor among `parts` becomes a buffer."""

    def __init__(self, how, **parts):
        super().__init__()
        self.how = how
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, x):
        return self.how(self, x)
