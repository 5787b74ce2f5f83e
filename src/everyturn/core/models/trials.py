"""What a network reads and gives for a policy's two rows of example inputs."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
import optree
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from everyturn.core.experience.columns import STATE_IN
from everyturn.core.models.acting import Decision, Inference
from everyturn.core.models.modules import copy_of
from everyturn.core.models.policy import Policy
from everyturn.core.spaces.layout import Array
from everyturn.core.spaces.masks import MASK
from everyturn.errors import UsageError

_ROWS = 2


def read_by_actor(policy: Policy) -> set[str]:
    """The names of the parameters and buffers that a greedy choice reads."""
    inference = _inference(policy, policy.network)
    with _Reads() as reads:
        _choices(policy, inference)
    tensors = policy.network.state_dict(keep_vars=True)
    return {name for name, each in tensors.items() if id(each) in reads.seen}


def choices(policy: Policy, network: nn.Module) -> list[Array]:
    """The greedy choices of the policy's actor with `network`, and any outputs that it read."""
    return _choices(policy, _inference(policy, network))


def _choices(policy: Policy, inference: Inference) -> list[Array]:
    seen = _seen(policy, inference.network)
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        rng = np.random.default_rng(0)
        decision = Decision(inference, seen, _ROWS, rng, False, policy.scheduled)
        return optree.tree_leaves((decision._made(), decision._outputs))  # type: ignore[arg-type]


def values(policy: Policy, network: nn.Module) -> list[Array]:
    """The values that the policy's algorithm reads from `network`. Empty if it has none."""
    inference = _inference(policy, network)
    with suppress(UsageError), torch.no_grad():
        batch = inference.batch(_seen(policy, network))
        return [inference.array(policy.algorithm.value(network, batch))]
    return []


def _inference(policy: Policy, network: nn.Module) -> Inference:
    encoder = policy.encoder
    if encoder.standardizers():  # which give only zeros before training, and so hide differences
        encoder = copy_of(encoder)
        for each in encoder.standardizers():
            each.set_moments(np.ones_like(each.moments) * [[0], [1], [1]])
    inference = Inference(policy.algorithm, network, encoder, policy.actions)
    inference.device = next(network.parameters()).device
    return inference


def _seen(policy: Policy, network: nn.Module) -> dict[str, Any]:
    seen = copy.deepcopy(policy.example)
    if width := policy.spaces.masks.width:
        seen[MASK] = np.ones((_ROWS, width), bool)
    if size := getattr(network, "state_size", 0):
        seen[STATE_IN] = np.zeros((_ROWS, size), np.float32)
    return seen | {name: np.zeros(_ROWS, np.int64) for name in policy.identity}


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[int, Tensor] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        arguments: Any = args, kwargs
        self.seen |= {id(x): x for x in optree.tree_leaves(arguments) if isinstance(x, Tensor)}
        return function(*args, **kwargs or {})
