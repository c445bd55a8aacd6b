"""Packs the binary as a wheel. usage: wheel.py VERSION SUMMARY ARCH BINARY NOTICES_DIR OUT_DIR"""

import base64
import hashlib
import stat
import sys
import zipfile
from pathlib import Path

NAME = "tollgate_proxy"
# A static binary fits both kinds of Linux.
PLATFORMS = ["manylinux_2_17", "musllinux_1_1"]


def record_line(path: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
    return f"{path},sha256={digest},{len(content)}\n"


def main(version: str, summary: str, arch: str, binary: str, notices: str, out: str) -> None:
    scripts, info = f"{NAME}-{version}.data/scripts", f"{NAME}-{version}.dist-info"
    platforms = [f"{platform}_{arch}" for platform in PLATFORMS]
    licences = sorted(Path(notices).iterdir())
    metadata = [
        "Metadata-Version: 2.4",
        "Name: tollgate-proxy",
        f"Version: {version}",
        f"Summary: {summary}",
        "License-Expression: Apache-2.0",
        *(f"License-File: {licence.name}" for licence in licences),
    ]
    wheel = ["Wheel-Version: 1.0", "Generator: tollgate", "Root-Is-Purelib: false"]
    wheel += [f"Tag: py3-none-{platform}" for platform in platforms]
    files = {
        f"{scripts}/tollgate": Path(binary).read_bytes(),
        f"{scripts}/tollgate-proxy": Path(__file__).with_name("tollgate-proxy").read_bytes(),
        **{f"{info}/licenses/{licence.name}": licence.read_bytes() for licence in licences},
        f"{info}/METADATA": "\n".join([*metadata, ""]).encode(),
        f"{info}/WHEEL": "\n".join([*wheel, ""]).encode(),
    }
    record = "".join(record_line(path, content) for path, content in files.items())
    files[f"{info}/RECORD"] = f"{record}{info}/RECORD,,\n".encode()

    with zipfile.ZipFile(Path(out, f"{NAME}-{version}-py3-none-{'.'.join(platforms)}.whl"), "w") as archive:
        for path, content in files.items():
            entry = zipfile.ZipInfo(path)
            entry.external_attr = (stat.S_IFREG | (0o755 if path.startswith(scripts) else 0o644)) << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


if __name__ == "__main__":
    main(*sys.argv[1:])
