"""A hosted model that runs whole on the server, which sees its inputs and is taken at its word."""

from typing import Any

import torch
from torch import Tensor, nn

from veilmul.core.session import Session
from veilmul.net import retries
from veilmul.net.link import well_formed
from veilmul.support.stats import Tally
from veilmul_common import models_pb2 as pb
from veilmul_common.errors import InputError, IntegrityError
from veilmul_common.models.assembly import read_tensor, tensor_message
from veilmul_common.models.manifest import MODELS_SERVICE
from veilmul_common.models.signature import Outputs, Signature
from veilmul_common.protocol.params import MAX_PAYLOAD_BYTES


class UncheckedModel(nn.Module):
    """A module that sends its plain inputs to the server, and trusts what comes back."""

    def __init__(self, session: Session, root: bytes, manifest: pb.Manifest) -> None:
        super().__init__()
        self._session, self._root = session, root
        self._signature = Signature(manifest.program) if manifest.HasField("program") else None
        self._output_count = len(manifest.program.outputs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        signature, session = self._signature, self._session
        inputs = self._named(args, kwargs)
        if sum(x.nbytes for x in inputs.values()) > MAX_PAYLOAD_BYTES:
            raise InputError(f"one call takes at most {MAX_PAYLOAD_BYTES:,} bytes of inputs")
        request = pb.RunRequest(
            root=self._root, inputs=[tensor_message(*x) for x in inputs.items()]
        )
        with session.guarded(), well_formed():
            tally = Tally()
            reply = retries.call(session.link, f"{MODELS_SERVICE}/Run", request, session.meter)
            outputs = Outputs(
                {y.name: read_tensor(y) for y in pb.RunReply.FromString(reply).outputs}
            )
            if signature and len(outputs) != self._output_count:
                raise IntegrityError("a reply has the wrong number of outputs")
        tally.lap("wait")
        tally.counts["calls"] = 1
        session.meter.add(tally)
        return signature.result(list(outputs.values())) if signature else outputs

    def _named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Tensor]:
        if self._signature:
            return dict(zip(self._signature.names, self._signature.bind(args, kwargs), strict=True))
        if len(args) > 1:
            raise InputError("the model takes input_ids first, and other inputs by name")
        named = dict(zip(["input_ids"], args, strict=False)) | kwargs
        try:
            return {name: torch.as_tensor(x) for name, x in named.items() if x is not None}
        except (TypeError, ValueError, RuntimeError):
            raise InputError("the model takes tensors; its tokenizer makes them of text") from None
