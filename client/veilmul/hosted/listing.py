"""What a server says that it hosts."""

from dataclasses import dataclass

from veilmul.core.session import Session
from veilmul.net import retries
from veilmul.net.link import Link, well_formed
from veilmul_common import models_pb2 as pb
from veilmul_common.merkle import ROOT_BYTES
from veilmul_common.models.manifest import MODELS_SERVICE
from veilmul_common.text import server_text


@dataclass(frozen=True)
class ModelInfo:
    """What a server says of one model that it hosts."""

    name: str
    root: str
    plugin: str
    parameters: int


def list_models(session: Session, link: Link) -> list[ModelInfo]:
    with session.guarded(), well_formed():
        reply = retries.call(link, f"{MODELS_SERVICE}/List", pb.ListRequest(), session.meter)
        return [
            ModelInfo(server_text(m.name), m.root.hex(), server_text(m.plugin), m.parameters)
            for m in pb.Listing.FromString(reply).models
            if len(m.root) == ROOT_BYTES
        ]
