"""usage: make_registries.py DIRECTORY

Writes what PyPI, npm and crates.io would serve for a package `greeting`, each file at the path of its URL.
"""

import hashlib
import io
import json
import sys
import tarfile
import zipfile
from pathlib import Path


def serve(path, content):
    file = Path(sys.argv[1], path)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else content.encode())


def tarball(directory, files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(f"{directory}/{name}")
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def pypi():
    packed, info = io.BytesIO(), "greeting-1.0.0.dist-info"
    with zipfile.ZipFile(packed, "w") as wheel:
        wheel.writestr("greeting.py", "print('hello')")
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    path = "packages/greeting-1.0.0-py3-none-any.whl"
    serve(path, packed.getvalue())
    serve("simple/greeting", f'<a href="https://files.pythonhosted.org/{path}">greeting</a>')


def npm():
    package, path = {"name": "greeting", "version": "1.0.0"}, "archives/greeting-1.0.0.tgz"
    serve(path, tarball("package", {"package.json": json.dumps(package), "index.js": "console.log('hello')"}))
    versions = {"1.0.0": package | {"dist": {"tarball": f"https://registry.npmjs.org/{path}"}}}
    serve(
        "greeting", json.dumps({"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": versions})
    )


def crates():
    manifest = '[package]\nname = "greeting"\nversion = "1.0.0"\n'
    crate = tarball("greeting-1.0.0", {"Cargo.toml": manifest, "src/lib.rs": "//! hello\n"})
    serve("crates/greeting/1.0.0/download", crate)
    serve("config.json", json.dumps({"dl": "https://static.crates.io/crates"}))
    entry = {"name": "greeting", "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    serve("gr/ee/greeting", json.dumps(entry | {"cksum": hashlib.sha256(crate).hexdigest()}))


pypi()
npm()
crates()
