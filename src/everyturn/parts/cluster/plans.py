"""What a worker or a learner is built from, as bytes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cloudpickle
import torch

from everyturn.core.envs.registrations import packed_registry, unpack_registry
from everyturn.core.models.acting import Inference
from everyturn.core.policies.training_set import SHARED, TrainingSet
from everyturn.errors import UsageError

_FACTS = ("agents", "_played", "state_width", "model_version")


def plan_for(factory: Any, policy_set: TrainingSet, role: str = "worker") -> bytes:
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
                f"The {name} cannot be sent to a {role}: {error}. Open locks, files and "
                "connections inside the function or class, not before it, or give env as "
                '"module:name".'
            ) from error
    facts = {name: getattr(policy_set, name) for name in _FACTS}
    separate = policy_set.owners.separate
    return pickled((factory, packed_registry(), algorithm, policy_set.settings, facts, separate))


def built_from(plan: bytes, role: str) -> tuple[Any, TrainingSet]:
    """The factory of the environments, and the set of policies, which has none yet."""
    with imports_reported(role):
        factory, registry, algorithm, settings, facts, separate = cloudpickle.loads(plan)
        unpack_registry(registry)
        policy_set = TrainingSet(
            algorithm, settings, settings.device if role == "learner" else "cpu"
        )
    vars(policy_set).update(facts)
    policy_set.owners.separate = separate
    return factory, policy_set


@contextmanager
def imports_reported(role: str) -> Iterator[None]:
    try:
        yield
    except (ImportError, UsageError) as error:
        missing = error if isinstance(error, ImportError) else error.__cause__
        if not isinstance(missing, ImportError):
            raise
        raise UsageError(
            f"A {role} cannot import what the environment or the model needs ({missing}). "
            "Install that on every node, or send your own code along with "
            'ray.init(runtime_env={"working_dir": "."}).'
        ) from None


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
