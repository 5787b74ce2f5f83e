"""Random nested spaces of changing size, values of them that are often empty, and their check."""

import numpy as np
from gymnasium import spaces

from everyturn.core.spaces.layout import Layout
from tests.toys import Toy

FIXED = [
    lambda: spaces.Box(-2, 2, (2,)),
    lambda: spaces.Box(0, 9, (), np.int32),
    lambda: spaces.Discrete(3, start=1),
    lambda: spaces.MultiBinary(2),
]
EVERYTHING = spaces.Dict(
    units=spaces.Sequence(
        spaces.Dict(at=FIXED[0](), bag=spaces.Sequence(FIXED[2]()), name=spaces.Text(3))
    ),
    map=spaces.Graph(FIXED[0](), FIXED[2]()),
    event=spaces.OneOf([FIXED[2](), spaces.Sequence(FIXED[0](), stack=True)]),
    said=spaces.Text(6, charset="aé✓ '"),
    clock=FIXED[0](),
)


def drawn_space(rng, depth=3, kind=None):
    def inner():
        return drawn_space(rng, depth - 1)

    def fixed(kinds=4):
        return FIXED[rng.integers(kinds)]()

    kinds = [
        lambda: spaces.Sequence(inner()),
        lambda: spaces.Sequence(spaces.Dict(b=fixed(), a=fixed()), stack=True),
        lambda: spaces.Graph(fixed(3), fixed(3)),
        lambda: spaces.OneOf([inner(), inner()]),
        lambda: spaces.Text(5, charset="ab é\"'"),
        lambda: spaces.Dict(y=inner(), x=inner()),
        lambda: spaces.Tuple([inner(), fixed()]),
        lambda: spaces.Sequence(fixed(), stack=True),
    ]
    return kinds[rng.integers(len(kinds)) if kind is None else kind]() if depth else fixed()


def drawn_value(space, rng, most=3):
    def stacked(space, count):
        if isinstance(space, spaces.Dict):
            return {key: stacked(part, count) for key, part in space.items()}
        items = [drawn_value(space, rng) for _ in range(count)]
        return np.array(items, space.dtype).reshape(count, *space.shape)

    count = int(rng.integers(most + 1))
    match space:
        case spaces.Dict():
            return {key: drawn_value(part, rng, most) for key, part in space.items()}
        case spaces.Tuple():
            return tuple(drawn_value(part, rng, most) for part in space)
        case spaces.Sequence() if space.stack:
            return stacked(space.feature_space, count)
        case spaces.Sequence():
            return tuple(drawn_value(space.feature_space, rng) for _ in range(count))
        case spaces.Graph():
            nodes, edges = stacked(space.node_space, count), int(rng.integers(2 * count + 1))
            if not edges:
                return spaces.GraphInstance(nodes, None, None)
            links = rng.integers(count, size=(edges, 2), dtype=np.int32)
            return spaces.GraphInstance(nodes, stacked(space.edge_space, edges), links)
        case spaces.OneOf():
            case = int(rng.integers(len(space.spaces)))
            return case, drawn_value(space.spaces[case], rng, most)
        case spaces.Text():
            return "".join(rng.choice(sorted(space.character_set), count))
    space.seed(int(rng.integers(2**31)))
    return space.sample()


def value_at(space, t):
    return drawn_value(space, np.random.default_rng(t))


def showing(space, actions=None, length=6):
    """A function that makes an environment whose observation at step t is `value_at(space, t)`."""
    return lambda: Toy(space, actions, length, lambda t: value_at(space, t))


def described(value):
    """Equal for values of equal structure, dtypes and numbers."""
    if isinstance(value, dict):
        return {key: described(part) for key, part in value.items()}
    if isinstance(value, tuple):
        return type(value).__name__, [described(part) for part in value]
    if value is None or isinstance(value, str):
        return value
    return np.asarray(value).dtype.name, np.shape(value), np.asarray(value).tolist()


def assert_exact(batch, space):
    layout, steps = Layout(space), batch["t"].tolist()
    assert steps
    for name, shift in (("obs", 0), ("new_obs", 1)):
        found = layout.unstack(layout.split(batch[name]))
        assert [*map(described, found)] == [described(value_at(space, t + shift)) for t in steps]
