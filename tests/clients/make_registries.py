"""usage: make_registries.py DIRECTORY

Writes what the public registries would serve for the packages `greeting` and `farewell`, each file at the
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
    history = {"dist-tags": {"latest": "1.0.0"}, "time": {"1.0.0": "2020-01-01T00:00:00Z"}}
    serve(name, json.dumps({"name": name, "versions": versions} | history))


def crates(name, word):
    manifest = f'[package]\nname = "{name}"\nversion = "1.0.0"\n'
    crate = tarball(f"{name}-1.0.0", {"Cargo.toml": manifest, "src/lib.rs": f"//! {word}\n"})
    serve(f"crates/{name}/1.0.0/download", crate)
    serve("config.json", json.dumps({"dl": "https://static.crates.io/crates"}))
    entry = {"name": name, "vers": "1.0.0", "deps": [], "features": {}, "yanked": False}
    serve(f"{name[:2]}/{name[2:4]}/{name}", json.dumps(entry | {"cksum": hashlib.sha256(crate).hexdigest()}))


def go(name, word):
    packed, module = io.BytesIO(), f"example.com/{name}"
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(f"{module}@v1.0.0/word", f"{word}\n")
        archive.writestr(f"{module}@v1.0.0/main.go", f"package {name}\n")
    files = {"zip": packed.getvalue(), "mod": f"module {module}\n", "info": '{"Version": "v1.0.0"}'}
    for ending, content in files.items():
        serve(f"{module}/@v/v1.0.0.{ending}", content)
    serve(f"{module}/@v/list", "v1.0.0\n")


def maven(name, _):
    fields = f"<groupId>example</groupId><artifactId>{name}</artifactId><version>1.0.0</version>"
    pom = f"<project><modelVersion>4.0.0</modelVersion>{fields}<packaging>pom</packaging></project>"
    path = f"maven2/example/{name}/1.0.0/{name}-1.0.0.pom"
    serve(path, pom)
    serve(f"{path}.sha1", hashlib.sha1(pom.encode()).hexdigest())


def rubygems(name, _):
    info = "---\n1.0.0 |\n"
    serve(f"info/{name}", info)
    digest = hashlib.md5(info.encode()).hexdigest()
    serve("versions", f"---\ngreeting 1.0.0 {digest}\nfarewell 1.0.0 {digest}\n")


for registry in pypi, npm, crates, go, maven, rubygems:
    registry("greeting", "hello")
    registry("farewell", "goodbye")
