"""Seeded inputs."""

import random
import shutil
import sysconfig
from pathlib import Path

WORDS = "sample nitrate mean inlet outlet error fit residual replicate the of and 0.25 17 3.9e-4".split()  # noqa: SIM905


def text(generator, size):
    return " ".join(generator.choices(WORDS, k=size // 3))[:size]


def small(root, files=20_000, folders=500, seed=1):
    """Files of 1 to 16 KiB, half of them text."""
    generator = random.Random(seed)
    prose = text(generator, 1 << 20).encode()
    for number in range(files):
        path = root / f"d{number % folders:03}" / f"f{number}"
        path.parent.mkdir(parents=True, exist_ok=True)
        size, start = generator.randint(1024, 16384), generator.randrange(1_000_000)
        path.write_bytes(generator.randbytes(size) if number % 2 else b"%d" % number + prose[start : start + size])
    return root


def real(root):
    """Installed Python packages, in a seeded order, up to 10,000 files."""
    packages = sorted(path for path in Path(sysconfig.get_path("purelib")).iterdir() if path.is_dir())
    random.Random(1).shuffle(packages)
    count = 0
    for package in packages:
        if count + (files := sum(path.is_file() for path in package.rglob("*"))) <= 10_000:
            shutil.copytree(package, root / package.name, symlinks=True)
            count += files
    return root


def large(root):
    root.mkdir(parents=True)
    for number in range(4):
        random_file(root / f"part{number}", 256, number)
    return root


def random_file(path, mib, seed=0):
    generator = random.Random(seed)
    with path.open("wb") as file:
        for _ in range(mib):
            file.write(generator.randbytes(1 << 20))
    return path


def change_some(root, seed):
    """Append to 1% of the files, and to at least one."""
    generator = random.Random(seed)
    files = sorted(path for path in root.rglob("*") if path.is_file() and not path.is_symlink())
    for path in generator.sample(files, max(1, len(files) // 100)):
        with path.open("ab") as file:
            file.write(generator.randbytes(64))


def exchanges(seed=1):
    """Without end: what a model says and what its tool returns, 2 KiB together."""
    generator = random.Random(seed)
    while True:
        yield generator.randbytes(512).hex(), generator.randbytes(512).hex()
