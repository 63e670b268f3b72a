"""The tenants file: each tenant's allowance, and the hashes of its tokens."""

import contextlib
import fcntl
import hashlib
import os
import secrets
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)

from veilmul_common.errors import InputError
from veilmul_common.files import replacing
from veilmul_common.sizes import parse_size

Size = Annotated[int, BeforeValidator(lambda value: parse_size(value, "it")), Field(gt=0, lt=2**63)]
Urgency = Literal["urgent", "normal", "batch"]

_ID_DIGITS = 12


class Tenant(BaseModel):
    """One customer of the server: its allowance and its tokens' hashes."""

    model_config = ConfigDict(extra="forbid")

    name: str = Field(pattern=r"^[\w.@ -]{1,64}$")
    priority: Urgency = "urgent"
    """The highest that its calls are given."""
    stored_bytes: Size = 64 << 30
    streams: PositiveInt = 256
    token_hashes: list[Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]] = []


class Tenants(BaseModel):
    """The contents of a tenants file."""

    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    tenants: list[Tenant] = []

    @model_validator(mode="after")
    def _refuse_repeats(self) -> Self:
        """A repeated name would join two tenants, and a repeated token outlive its revocation."""
        listed = Counter(f"tenant {tenant.name}" for tenant in self.tenants)
        listed.update(f"token {token_id(h)}" for t in self.tenants for h in t.token_hashes)
        if repeated := [what for what, times in listed.items() if times > 1]:
            raise ValueError(f"{repeated[0]} is listed twice")
        return self

    @classmethod
    def read(cls, path: Path) -> "Tenants":
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(f"cannot read the tenants file {path}: {error}") from None
        except ValidationError as error:
            raise InputError(f"{path}: {describe_errors(error)}") from None

    def by_token(self) -> dict[str, Tenant]:
        return {digest: tenant for tenant in self.tenants for digest in tenant.token_hashes}

    def add_token(self, name: str, **allowance: object) -> str:
        """A new token for a new or known tenant. It is not kept, so it can be shown only once."""
        known = next((tenant for tenant in self.tenants if tenant.name == name), None)
        try:
            tenant = Tenant.model_validate(
                {**(dict(known) if known else {"name": name}), **allowance}
            )
        except ValidationError as error:
            raise InputError(describe_errors(error)) from None
        token = f"vm_{secrets.token_urlsafe(32)}"
        tenant.token_hashes.append(token_hash(token))
        self.tenants = [*(other for other in self.tenants if other is not known), tenant]
        return token

    def revoke(self, wanted_id: str) -> Tenant:
        for tenant in self.tenants:
            for digest in tenant.token_hashes:
                if token_id(digest) == wanted_id:
                    tenant.token_hashes.remove(digest)
                    return tenant
        raise InputError("no token has that id; `veilmul-server token list` shows the ids")


@contextlib.contextmanager
def editing(path: Path) -> Iterator[Tenants]:
    """Change the file in one step. Under a lock, or one edit could undo another's revocation."""
    path = path.resolve()  # or a link would be replaced, and the file behind it left as it was
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        tenants = Tenants.read(path) if path.exists() else Tenants()
        yield tenants
        with replacing(path, private=True) as draft:
            draft.write_text(tenants.model_dump_json(indent=2) + "\n", encoding="utf-8")
            if path.exists():  # the server may run as another user, and must still read it
                before = path.stat()
                os.chown(draft, before.st_uid, before.st_gid)
    finally:
        os.close(folder)


def token_hash(token: str) -> str:
    """Tokens have 256 random bits, so a plain hash is as good as a slow one."""
    return hashlib.sha256(token.encode()).hexdigest()


def token_id(digest: str) -> str:
    return digest[:_ID_DIGITS]


def describe_errors(error: ValidationError) -> str:
    problems = (
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg'].removeprefix('Value error, ')}"
        for problem in error.errors()
    )
    return "; ".join(problem.removeprefix(": ") for problem in problems)
