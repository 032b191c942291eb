"""Muon for the hidden layers and Adam for the rest."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_TURN_RATE, _ADAM_RATE = 0.009, 0.003
_MOMENTUM = 0.92
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # from Jordan et al., "Muon", 2024
_WARM_UP, _DECAY_FROM = 0.02, 0.25


def schedule(progress: float) -> float:
    """The share of the peak learning rate: a short rise, a plateau, then a straight fall."""
    return max(min(0.1 + 0.9 * progress / _WARM_UP, 1, (1 - progress) / (1 - _DECAY_FROM)), 0.005)


class Optimizer:
    """Each hidden weight keeps its norm and turns by a set angle, along its orthogonalised momentum.

    So one learning rate suits new networks and imported ones, whatever the scale of their weights. Adam's steps have
    a fixed size, so they are divided by `input_scales`: by parameter, how large the values are that it multiplies.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        hidden: list[nn.Parameter],
        input_scales: Mapping[Tensor, float],
        dtype: torch.dtype,
    ) -> None:
        self._hidden, self._dtype = hidden, dtype
        self._momenta = [torch.zeros_like(weight) for weight in hidden]
        apart = {*hidden, *input_scales}
        groups: list[tuple[list[Tensor], float]]
        groups = [([value for value in parameters if value.requires_grad and value not in apart], 1.0)]
        groups += [([value], max(scale, 1.0)) for value, scale in input_scales.items()]
        scaled = [{"params": values, "input_scale": scale} for values, scale in groups]
        self._adam = torch.optim.AdamW(scaled, betas=(0.9, 0.98), weight_decay=0.01, fused=True)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        for group in self._adam.param_groups:
            group["lr"] = rate * _ADAM_RATE / group["input_scale"]
        self._adam.step()
        for weight, momentum in zip(self._hidden, self._momenta, strict=True):
            if weight.grad is not None:
                ahead = weight.grad.lerp(momentum.lerp_(weight.grad, 1 - _MOMENTUM), _MOMENTUM)
                update = _orthogonalise(ahead.flatten(1), self._dtype).view(weight.shape)
                norm = weight.norm()
                weight.sub_(update * (rate * _TURN_RATE * norm / (update.norm() + 1e-12)))
                weight.mul_(norm / (weight.norm() + 1e-12))

    def state_dict(self) -> dict[str, Any]:
        return {"adam": self._adam.state_dict(), "momenta": self._momenta}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._adam.load_state_dict(state["adam"])
        for momentum, stored in zip(self._momenta, state["momenta"], strict=True):
            momentum.copy_(stored)


def _orthogonalise(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T, dtype).T.contiguous()
    a, b, c = _NEWTON_SCHULZ
    x = (matrix / (matrix.norm() + 1e-12)).to(dtype)
    for _ in range(4):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.float()
