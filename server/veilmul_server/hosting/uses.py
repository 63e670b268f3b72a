"""Reading an exported graph: what each op is called, and which of them multiply by a weight."""

import operator

from torch import Tensor
from torch.fx import Node

from veilmul_common.models.operations import PARTING
from veilmul_common.models.sites import Site


def op_name(node: Node) -> str:
    if node.target is operator.getitem:
        return "getitem"
    name = str(node.target)
    if name.startswith(("aten.", "veilmul.")):
        return name.partition(".")[2].removesuffix(".default")
    return f"size.{getattr(node.target, '__name__', name).removeprefix('sym_')}"


def multiplying_uses(node: Node, weight: Tensor) -> tuple[Site | None, list[Node]]:
    """The uses of a stored tensor that a server can serve, and the weight as it would hold it."""
    if not weight.is_floating_point() or weight.dim() < 2 or not weight.numel():
        return None, []
    sites = {user: site for user in node.users if (site := _site(node, user, weight))}
    first = next(iter(sites.values()), None)
    if first is None:
        return None, []
    form = first.flipped, first.groups
    return first, [user for user, site in sites.items() if (site.flipped, site.groups) == form]


def _site(node: Node, user: Node, weight: Tensor) -> Site | None:
    op, args = op_name(user), user.args
    if op.startswith("conv") and args[1] is node and args[0] is not node:
        groups = args[6] if len(args) > 6 else 1
        is_depthwise = groups != 1 and weight.shape[1] == 1  # cheaper to compute than to mask
        return None if is_depthwise else Site(weight, "convolution", groups=int(groups))  # type: ignore[arg-type]
    if weight.dim() != 2:
        return None
    if op in ("addmm", "matmul", "mm") and args[-1] is node and node not in args[:-1]:
        return None if user.kwargs else Site(weight, "dense", flipped=True)
    return Site(weight, "dense") if _only_multiplies(node, user) else None


def _only_multiplies(node: Node, user: Node) -> bool:
    op, args = op_name(user), user.args
    if op == "linear":
        return args[1] is node and args[0] is not node
    if op in ("lstm", "gru"):
        return node in args[2]  # type: ignore[operator]
    by_rows = op in PARTING and args[2:] in ((), (0,))
    return by_rows and all(_only_multiplies(user, after) for after in user.users)
