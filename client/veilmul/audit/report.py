"""The findings as one HTML page that needs no other file."""

import base64
import dataclasses
import io
from collections.abc import Iterable, Sequence
from html import escape

from matplotlib.figure import Figure

from veilmul.audit.attempts import ATTEMPTS, FAILS_BELOW, SUCCEEDS_FROM
from veilmul.audit.findings import Findings
from veilmul.audit.pictures import Picture
from veilmul.audit.tampering import KINDS, TamperCounts

_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse } img { max-width: 100% }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #ddd; text-align: left }
.holds { color: #13692e } .fails { color: #b3261e; font-weight: bold }
"""


def page(findings: Findings) -> str:
    failed = sum(not claim.holds for claim in findings.claims)
    verdict = (
        f"{failed} of {len(findings.claims)} claims fail."
        if failed
        else f"All {len(findings.claims)} claims hold."
    )
    attempts = _table(
        ["what", "protection", *ATTEMPTS, "expected"],
        (
            [
                o.subject,
                o.protection,
                *(f"{s:.2f}" for s in o.scores.values()),
                "fail" if o.must_resist else "succeed",
            ]
            for o in findings.attempts
        ),
    )
    published = _table(
        ["protection", "recovered", "expected"],
        (
            [o.protection, f"{o.score:.2f}", "fail" if o.must_resist else "succeed"]
            for o in findings.published
        ),
    )
    lies = _table(
        [field.name.replace("_", " ") for field in dataclasses.fields(TamperCounts)],
        ([t.mode, *(f"{n:,}" for n in dataclasses.astuple(t)[1:])] for t in findings.tampering),
    )
    claims = "".join(
        f"<li>{_verdict(claim.holds)}: {escape(claim.text)}</li>" for claim in findings.claims
    )
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Veilmul audit</title><style>{_STYLE}</style>
<h1>Veilmul audit</h1>
<p class="{"fails" if failed else "holds"}"><strong>{verdict}</strong></p>
<p>Veilmul {escape(findings.version)}, {findings.time}. A proxy in front of a real server recorded
each request, and falsified replies. Attempts that fail are evidence, not proof: they find mistakes
in the code, and are no substitute for an outside review of the cryptography, which has not been
done.</p>
<h2>A photograph</h2>
<p>Each row of the picture is one input. Below each picture is the histogram of its values. The
wrong key has the right pads, so it shows only that α matters; it is the pads that give secrecy.</p>
<img alt="A photograph, as sent and as recovered" src="{_figure(findings.pictures)}">
<p><small>Photograph by Lav Varshney, CC0, from scikit-image.</small></p>
<h2>Recovery attempts</h2>
<p>A score of 0 is chance, and 1 is full recovery. An attempt fails below {FAILS_BELOW} and succeeds
from {SUCCEEDS_FROM}. The controls show that the attempts work: they are real unmasked recordings,
multiplied by a secret α and, for the second, given one pad for all rows. No setting of the SDK
produces either.</p>
{attempts}
<h2>Published outputs</h2>
<p>The server has a hidden matrix's ciphertext, and also reads the outputs of inputs that it chose.
It tries to solve for the key, and to open the columns that those outputs did not show. The control
is a client that leaves the encryption's noise in its results. No setting of the SDK does that.</p>
{published}
<h2>Tampered replies</h2>
<p>Each false reply is followed by an honest one for the same input, in both precisions. The lies:
{", ".join(kind.replace("_", " ") for kind in KINDS)}. A harmless lie changed only bits that are
rounded away, and the result had the honest one's bits.</p>
{lies}
<h2>Claims</h2><ul>{claims}</ul>
</html>
"""


def _verdict(holds: bool) -> str:
    return '<span class="holds">holds</span>' if holds else '<span class="fails">FAILS</span>'


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>\n"

    return f"<table>{line('th', heads)}{''.join(line('td', row) for row in rows)}</table>"


def _figure(pictures: list[Picture]) -> str:
    figure = Figure(figsize=(12, 4.4), layout="constrained")
    grid = figure.subplots(2, len(pictures), height_ratios=(2, 1))
    for picture, above, below in zip(pictures, *grid, strict=True):
        scores = (
            "" if picture.ssim is None else f"PSNR {picture.psnr:.1f} dB, SSIM {picture.ssim:.3f}"
        )
        above.imshow(picture.values, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        above.set_title(f"{picture.title}\n{scores}", fontsize=10)
        above.set_axis_off()
        below.hist(picture.values.ravel(), bins=64, range=(0, 1), color="#44618c")
        below.set_yticks([])
    figure.savefig(png := io.BytesIO(), format="png", dpi=100)
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
