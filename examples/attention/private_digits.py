"""Train a small model on handwritten digits, serve it, and classify in private with a dealer."""

import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from public_data import write_digits

from veilmul_common.tables import read_table

TRAIN = (
    "veilmul-server train user-attention train.csv --image image --image-size 8 --patch 4 --grey "
    "--epochs 40 --seed 0 --models models --name digits"
)
PREDICT = "veilmul predict digits test.csv --models models --dealer local --keep label"


def run(command: str, folder: Path) -> str:
    print(f"\n$ {command}", flush=True)
    program, *arguments = command.split()
    # Beside this Python if its environment is not active, and on the PATH after `pip --user`.
    installed = shutil.which(program, path=sysconfig.get_path("scripts")) or program
    return subprocess.check_output([installed, *arguments], cwd=folder, text=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_digits(folder)
        root = run(TRAIN, folder).strip()
        print(root)
        run(f"{PREDICT} --root {root} --output found.csv", folder)
        found = read_table(folder / "found.csv")
        wanted, predicted = (found.texts(found.column(name)) for name in ("label", "prediction"))
    right = sum(map(str.__eq__, wanted, predicted))
    print(f"\n{right} of {len(wanted)} unseen digits are right. The server saw none of them.")


if __name__ == "__main__":
    main()
