"""What a server says that it hosts."""

from dataclasses import dataclass

from veilmul.net import pipeline
from veilmul.net.channel import printable
from veilmul.net.link import Link, well_formed
from veilmul.session import Session
from veilmul_common import models_pb2 as pb
from veilmul_common.manifest import MODELS_SERVICE
from veilmul_common.merkle import ROOT_BYTES


@dataclass(frozen=True)
class ModelInfo:
    name: str
    root: str
    plugin: str
    parameters: int


def list_models(session: Session, link: Link) -> list[ModelInfo]:
    with session.guarded(), well_formed():
        reply = pipeline.call(link, f"{MODELS_SERVICE}/List", pb.ListRequest(), session.meter)
        return [
            ModelInfo(printable(m.name), m.root.hex(), printable(m.plugin), m.parameters)
            for m in pb.Listing.FromString(reply).models
            if len(m.root) == ROOT_BYTES
        ]
