"""usage: make_registries.py DIRECTORY

Writes what PyPI, npm and crates.io would serve for the packages `greeting` and `farewell`, each file at the
path of its URL.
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


def pypi(name, word):
    packed, info = io.BytesIO(), f"{name}-1.0.0.dist-info"
    with zipfile.ZipFile(packed, "w") as wheel:
        wheel.writestr(f"{name}.py", f"print('{word}')")
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    path = f"packages/{name}-1.0.0-py3-none-any.whl"
    serve(path, packed.getvalue())
    serve(f"simple/{name}", f'<a href="https://files.pythonhosted.org/{path}">{name}</a>')


def npm(name, word):
    package, path = {"name": name, "version": "1.0.0"}, f"archives/{name}-1.0.0.tgz"
    files = {"package.json": json.dumps(package), "index.js": f"console.log('{word}')"}
    serve(path, tarball("package", files))
    versions = {"1.0.0": package | {"dist": {"tarball": f"https://registry.npmjs.org/{path}"}}}
    serve(name, json.dumps({"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": versions}))


def crates(name, word):
    manifest = f'[package]\nname = "{name}"\nversion = "1.0.0"\n'
    crate = tarball(f"{name}-1.0.0", {"Cargo.toml": manifest, "src/lib.rs": f"//! {word}\n"})
    serve(f"crates/{name}/1.0.0/download", crate)
    serve("config.json", json.dumps({"dl": "https://static.crates.io/crates"}))
    entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    serve(f"{name[:2]}/{name[2:4]}/{name}", json.dumps(entry | {"cksum": hashlib.sha256(crate).hexdigest()}))


for registry in pypi, npm, crates:
    registry("greeting", "hello")
    registry("farewell", "goodbye")
