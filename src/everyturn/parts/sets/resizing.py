"""A policy with pointers, for sets and masks of other sizes than it was trained on."""

from __future__ import annotations

import copy
import functools
import operator
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete

from everyturn.core.models.policy import Policy
from everyturn.core.spaces.agent import AgentSpaces
from everyturn.core.spaces.codec import encode_space, signature
from everyturn.core.spaces.layout import Path
from everyturn.core.spaces.masks import MASK


def takes_other_sizes(policy: Policy, spaces: AgentSpaces) -> bool:
    """Whether `spaces` are the policy's, apart from the sizes of its pointers and masks."""
    mine, theirs = (
        [(x.path, encode_space(x.space)) for x in each.obs.leaves if x.path[:1] != (MASK,)]
        for each in (policy.spaces, spaces)
    )
    counts = spaces.masks.entries.counts
    if mine != theirs or len(counts) != len(policy.actions.counts):
        return False
    return signature(reaching(policy, counts)) == signature(spaces.actions.space)


def reaching(policy: Policy, counts: Any) -> Any:
    """Its action space, in which each pointer has its entry of `counts` [K] as its size."""
    layout, leaves = policy.spaces.actions, []
    for leaf, entries in zip(layout.leaves, policy.spaces.masks.entries.of_leaf, strict=True):
        leaves.append(space := copy.deepcopy(leaf.space))
        for entry in policy.actions.pointers.keys() & set(entries):
            if isinstance(space, Discrete):
                space.n = space.dtype.type(counts[entry])
            elif isinstance(space, MultiDiscrete):
                space.nvec.flat[entry - entries.start] = counts[entry]
    return layout.with_leaves(leaves)


def spaces_for_masks(policy: Policy, obs: Any, info: Any, batched: bool) -> AgentSpaces:
    """Its spaces, with each pointer as large as the masks of an observation or info say."""
    masks, counts = policy.spaces.masks, policy.spaces.masks.entries.counts.copy()
    leaves, of_leaf = policy.spaces.obs.leaves, masks.entries.of_leaf
    source = obs if masks.in_obs else info
    for leaf, entries in zip(policy.spaces.actions.leaves, of_leaf, strict=True):
        if len(shape := _shape_at(source, (MASK, *leaf.path))[batched:]) == 1 and len(entries) == 1:
            counts[[x for x in entries if x in policy.actions.pointers]] = shape[0]
    for table in masks.tables:
        shape, part = _shape_at(obs, leaves[table.source].path)[batched:], of_leaf[table.part]
        for entry, size in zip([*table.parents, *part[: len(part) == 1]], shape, strict=False):
            if entry in policy.actions.pointers:
                counts[entry] = size
    if not counts.all() or np.array_equal(counts, masks.entries.counts):
        return policy.spaces
    parts = [leaf.space for leaf in leaves]
    for i in masks.in_obs:
        parts[i] = MultiBinary(_shape_at(obs, leaves[i].path)[batched:] or leaves[i].shape)
    return AgentSpaces.shared(policy.spaces.obs.with_leaves(parts), reaching(policy, counts))


def _shape_at(tree: Any, path: Path) -> tuple[int, ...]:
    """Empty where there is no array, which the checks of an observation then report."""
    try:
        return np.shape(functools.reduce(operator.getitem, path, tree))
    except (LookupError, TypeError, ValueError):
        return ()
