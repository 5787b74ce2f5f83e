"""What a worker or a learner is built from, as bytes."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cloudpickle
import torch

from everyturn.core.envs.registrations import packed_registry, unpack_registry
from everyturn.core.models.acting import Inference
from everyturn.core.policies.builder import SHARED, Findings, PolicyBuilder
from everyturn.errors import UsageError


class _Plan(NamedTuple):
    factory: Any
    registry: Any
    algorithm: Any
    settings: Any
    findings: Findings


def plan_for(factory: Any, builder: PolicyBuilder, role: str = "worker") -> bytes:
    """An id that was registered here is registered there."""
    algorithm = (
        builder.algorithms | builder.policy_set.frozen
        if builder.named
        else builder.algorithms[SHARED]
    )
    parts = {
        "environment": factory,
        "algorithm, model, connectors or policies": (algorithm, builder.settings),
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
    plan = _Plan(factory, packed_registry(), algorithm, builder.settings, builder.findings())
    return pickled(plan)


def built_from(sent: bytes, role: str) -> tuple[Any, PolicyBuilder]:
    """The factory of the environments, and a builder that has no policies yet."""
    with imports_reported(role):
        plan: _Plan = cloudpickle.loads(sent)
        unpack_registry(plan.registry)
        device = plan.settings.device if role == "learner" else "cpu"
        builder = PolicyBuilder(plan.algorithm, plan.settings, device)
    builder.take_on(plan.findings)
    return plan.factory, builder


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
