"""What a worker is built from, as bytes."""

import io
from typing import Any

import cloudpickle
import torch

from everyturn.envs.registrations import packed_registry
from everyturn.errors import UsageError
from everyturn.models.acting import Inference
from everyturn.policies.training_set import SHARED, TrainingSet


def plan_for(factory: Any, policy_set: TrainingSet) -> bytes:
    """An id that was registered here is registered there."""
    algorithm = (
        policy_set.algorithms | policy_set.frozen
        if policy_set.named
        else policy_set.algorithms[SHARED]
    )
    parts = {
        "environment": factory,
        "algorithm, model, connectors or policies": (algorithm, policy_set.settings),
    }
    for name, part in parts.items():
        try:
            pickled(part)
        except Exception as error:
            raise UsageError(
                f"The {name} cannot be sent to a worker: {error}. Open locks, files and "
                "connections inside the function or class, not before it, or give env as "
                '"module:name".'
            ) from error
    facts = policy_set.agents, policy_set.state_width, policy_set.owners.separate
    version = policy_set.model_version
    return pickled((factory, packed_registry(), algorithm, policy_set.settings, version, *facts))


class _ForWorkers(cloudpickle.Pickler):
    """Tensors travel as copies on the CPU, since a worker may have no GPU."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is torch.nn.Parameter:
            return torch.nn.Parameter, (thing.detach().to("cpu", copy=True), thing.requires_grad)
        if type(thing) is torch.Tensor and not thing.is_cpu:
            return thing.detach().cpu().__reduce_ex__(2)
        if isinstance(thing, Inference):  # of a frozen policy that another trainer still has
            return Inference, (thing.algorithm, thing.network, thing.encoder, thing.actions)
        return super().reducer_override(thing)


def pickled(value: Any) -> bytes:
    _ForWorkers(stream := io.BytesIO()).dump(value)
    return stream.getvalue()
