"""Uses all of a thin install: `thin_client.py SERVER DEALER COMPRESSING_SERVER`."""

import re
import sys
from pathlib import Path

import numpy as np

import veilmul
from veilmul.secret import masking


def peak_bytes():
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main(server, dealer, compressing):
    before = peak_bytes()
    try:
        veilmul.connect(compressing, insecure=True, timeout=1)
    except veilmul.UnavailableError:
        assert peak_bytes() - before < 200 << 20, "a compressed reply was inflated past the limit"
    else:
        raise AssertionError("an oversized reply was taken")

    rng = np.random.default_rng(0)
    w, x = rng.standard_normal((70, 50), np.float32), rng.standard_normal((300, 50), np.float32)
    for level in range(4):
        with veilmul.connect(server, insecure=True, level=level, dealer=dealer) as client:
            for pads in ("lattice", "precomputed", "dealer"):
                for precision, tolerance in (("standard", 5e-3), ("high", 2e-5)):
                    found = client.upload(w, pads=pads, precision=precision)(x)
                    np.testing.assert_allclose(found, x @ w.T, atol=tolerance)
    print("compiled" if masking._apply.stats.cache_misses else "cached")


if __name__ == "__main__":
    main(*sys.argv[1:])
