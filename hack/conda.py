"""conda.py PREFIX SPEC...: installs conda-forge packages with rattler, for machines without micromamba."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def create(prefix: str, specs: list[str]) -> None:
    """Solves for this machine and links the result into the prefix."""
    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(sys.argv[1], sys.argv[2:]))
    # rattler's threads can crash an interpreter that is shutting down.
    os._exit(0)
