"""Version 1 of the protocol: the paths, and what a client may send to each."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from everyturn.errors import EnvError

BEGIN, STEP, ACT = "/v1/begin", "/v1/step", "/v1/act"
Id = Annotated[str, Field(max_length=256)] | int
LARGEST = 1e15  # of what a loss squares
_Message = TypeVar("_Message", bound=BaseModel)


class Message(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


class Begin(Message):
    nonce: Annotated[str, Field(min_length=16, max_length=256)] | None = None  # marks a repeat


class Act(Message):
    call: Literal["act"]
    agent: Id
    obs: Any
    mask: Any = None
    info: dict[str, Any] | None = None
    time: float | None = None


class Reward(Message):
    call: Literal["reward"]
    agent: Id
    amount: float
    time: float | None = None


class End(Message):
    call: Literal["end"]
    agent: Id | None = None
    obs: Any = None
    truncated: bool = False
    info: dict[str, Any] | None = None
    time: float | None = None


class Step(Message):
    episode: str
    step: int
    calls: list[Annotated[Act | Reward | End, Field(discriminator="call")]]
    done: bool = False


class Sender(BaseModel):
    """As much of a bad `Step` as tells whose it is."""

    episode: str
    step: int


class Alone(Message):
    """One decision that belongs to no episode."""

    obs: Any
    agent: Id | None = None
    mask: Any = None


def parsed(kind: type[_Message], body: bytes) -> _Message:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        place = ".".join(map(str, first["loc"]))
        raise EnvError(
            f"The message is malformed{f' at {place:.100}' * bool(place)}: {first['msg']:.200}."
        ) from None
